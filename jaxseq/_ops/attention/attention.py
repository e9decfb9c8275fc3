"""Attention within each sequence."""

from __future__ import annotations

from typing import Any, Literal, TypedDict, Unpack, overload

from jax import Array, lax
from jax.typing import ArrayLike

from jaxseq._base import checks, coerce, dtypes
from jaxseq._base.coerce import Values
from jaxseq._base.tracing.transforms import PyTree, jit
from jaxseq._core import levels as level_checks
from jaxseq._core.ragged import Ragged, repack
from jaxseq._kernels.offsets import validity
from jaxseq._ops.attention import cudnn, splash, xla
from jaxseq._ops.attention.caches import (
    contiguous_cache,
    mark_overruns,
    paged_cache,
    unpack_with_data,
)
from jaxseq._ops.attention.options import (
    ScoreMod,
    as_rate,
    as_window,
    check_limits,
    trace_score_mod,
)


@jit("capacity", "limit")
def _invalidate_longer(offsets: Array, capacity: int, lengths: Array, limit: int) -> Array:
    return validity.invalidate(offsets, capacity, lengths > limit)


def _check_max_length(offsets: Array, capacity: int, lengths: Any, limit: int, name: str) -> Array:
    """Raises for a sequence that is too long, or if traced makes `offsets` invalid there."""
    known = checks.concrete(lengths)
    if known is None:
        return _invalidate_longer(offsets, capacity, lengths, limit)
    if known.max(initial=0) > limit:
        raise ValueError(
            f"max_length is {limit}, but sequence {known.argmax()} of {name} has {known.max()} "
            "elements. Raise max_length."
        )
    return offsets


def _check_shapes(*qkv: Array) -> None:
    got = "got q {}, k {} and v {}".format(*(x.shape for x in qkv))
    for x, name in zip(qkv, "qkv", strict=True):
        checks.check_real(x.dtype, name)
        if x.ndim not in (2, 3):
            raise ValueError(f"{name} must be [N, heads, features] or [N, features]; {got}.")
    heads, groups, value_groups = (x.shape[1] if x.ndim == 3 else 1 for x in qkv)
    if groups != value_groups:
        raise ValueError(f"k and v must have the same number of heads; {got}.")
    if groups == 0 or heads % groups:
        raise ValueError(
            f"The {groups} heads of k and v must divide the {heads} heads of q; {got}. "
            "The layout is [N, heads, features]."
        )
    if qkv[0].shape[-1] != qkv[1].shape[-1]:
        raise ValueError(f"q and k must have the same number of features in a head; {got}.")


class _Options(TypedDict, total=False):
    causal: bool
    window: tuple[int | None, int | None] | None
    scale: ArrayLike | None
    score_mod: ScoreMod | None
    dropout: float
    key: Array | None
    precision: lax.PrecisionLike
    key_lengths: Values | None
    page_table: Values | None
    q_data: PyTree
    k_data: PyTree
    implementation: Literal["xla", "cudnn", "splash"] | None
    max_length: int | None


@overload
def attention(
    q: Ragged,
    k: Ragged | Values,
    v: Ragged | Values,
    *,
    return_residual: Literal[False] = False,
    **options: Unpack[_Options],
) -> Ragged: ...
@overload
def attention(
    q: Ragged,
    k: Ragged | Values,
    v: Ragged | Values,
    *,
    return_residual: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Ragged, Ragged]: ...
def attention(
    q: Ragged,
    k: Ragged | Values,
    v: Ragged | Values,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    scale: ArrayLike | None = None,
    score_mod: ScoreMod | None = None,
    dropout: float = 0.0,
    key: Array | None = None,
    precision: lax.PrecisionLike = None,
    key_lengths: Values | None = None,
    page_table: Values | None = None,
    q_data: PyTree = None,
    k_data: PyTree = None,
    return_residual: bool = False,
    implementation: Literal["xla", "cudnn", "splash"] | None = None,
    max_length: int | None = None,
) -> Ragged | tuple[Ragged, Ragged]:
    """Scaled dot-product attention within each sequence, by the FlashAttention algorithm.

    Time follows the number of pairs that are allowed, and memory is linear, backward too. The mask
    is aligned bottom-right: of Lq queries against Lk keys, query `i` has position `i + Lk - Lq`.

    Args:
        q: `[Nq, H, D]`. Values `[N, D]`, here and below, are one head.
        k: `[Nk, G, D]`, with as many sequences as `q`. Head `h` uses key head `h // (H // G)`.
        v: `[Nk, G, E]`, with the offsets of `k`.
        causal: Allow no key after the query's position.
        window: Allow the keys from `position - left` to `position + right` only, both included.
            None leaves a side open.
        scale: A factor for the products of `q` and `k`. Defaults to `D ** -0.5`.
        score_mod: A pure `f(score, head, q_position, k_position) -> score` on scalars, applied
            after `scale`. It may return -inf to mask, and close over weights that are trained.
        dropout: The fraction of weights to drop. The others are rescaled.
        key: The random key for `dropout`.
        precision: Of the matrix products.
        key_lengths: `[B]`. Only this many keys at the start of each sequence count, as in a cache
            that `update_slice` fills. The others are inert and cost no time, and Lk is this length.
            A traced one that exceeds its sequence, or `max_length`, gives NaN there alone.
        page_table: int32 `[B, P]`, for a paged cache. `k`, `v` and `k_data` are then plain arrays
            `[pages, page_size, ...]`, and `key_lengths` is required. Key `j` of sequence `i` is
            `k[page_table[i, j // page_size], j % page_size]`. Sequences may share pages. Entries
            and rows beyond a length are inert. A traced entry in use that is out of range gives
            NaN in its sequence alone.
        q_data: A batch with the offsets of `q`, or a pytree of them, such as times or coordinates.
            `score_mod` then takes two more arguments: the query's row of it, and the key's row of
            `k_data`. Floats get gradients, and half precision arrives as float32.
        k_data: The same with the offsets of `k`. Give both or neither.
        return_residual: Also return the logsumexp of each query's scores, by which results over
            parts of the keys merge.
        implementation: None or `"xla"` for jaxseq's own kernel. `"cudnn"` pads to `max_length` and
            calls cuDNN's fused kernel on an NVIDIA GPU, in half precision. `"splash"` calls JAX's
            fused kernel on a TPU, for `q` and `k` with equal offsets. Both need `max_length`, have
            first-order reverse gradients only, and refuse the options that they lack.
        max_length: A static bound on each sequence's queries, and on its keys that count.

    Returns:
        `[Nq, H, E]` with the offsets of `q`; zeros for a query with no allowed key. The logsumexp
        is `[Nq, H]`, in at least float32, and -inf for such a query.

    Example:
        >>> v = js.from_list([[[2.0], [4.0], [8.0]], [[5.0]]])
        >>> js.attention(0 * v, v, v, window=(1, 0))
        Ragged([[[2.], [3.], [6.]], [[5.]]], dtype=float32, capacity=4)
    """
    if (q_data is None) != (k_data is None):
        raise ValueError("Give both q_data and k_data, or neither. They may be the same batch.")
    if q_data is not None and score_mod is None:
        raise ValueError(
            "q_data and k_data are only read by score_mod, which is missing. Pass "
            "score_mod=lambda score, head, i, j, q_row, k_row: ..."
        )
    (queries,), q_data, offsets = unpack_with_data([q], "q", q_data)
    is_paged = page_table is not None
    cache = (
        paged_cache(k, v, k_data, key_lengths, offsets, page_table)
        if is_paged
        else contiguous_cache(k, v, k_data, key_lengths, offsets)
    )
    _check_shapes(queries, cache.like.k, cache.like.v)
    limit = checks.MAX_SIZE if max_length is None else checks.as_size(max_length, "max_length")
    if max_length is not None:
        offsets = _check_max_length(offsets, len(queries), q.lengths, limit, "q")
        if cache.lengths is None or checks.concrete(cache.lengths) is not None:
            counts = cache.places.lengths if cache.lengths is None else cache.lengths
            offsets = _check_max_length(offsets, len(queries), counts, limit, "k")
    q, qkv = repack(queries, [offsets]), (queries, cache.keys.k, cache.keys.v)
    most_keys = cache.places.shape[1] * cache.keys.k.shape[1] if is_paged else len(cache.keys.k)
    bounds = as_window(window, causal, len(queries), most_keys)
    rate, wide = as_rate(dropout, key), dtypes.accumulator(dtypes.promote_to_float(*qkv))
    scale = max(queries.shape[-1], 1) ** -0.5 if scale is None else scale
    chosen = "xla" if implementation is None else implementation
    kernel = checks.as_choice(chosen, "implementation", ["xla", "cudnn", "splash"])
    if kernel != "xla":
        given = {"score_mod": score_mod is not None, "dropout": rate > 0, "page_table": is_paged}
        given["key_lengths"] = kernel == "splash" and key_lengths is not None
        given["return_residual"] = return_residual
        given["precision"] = precision not in (None, "default", lax.Precision.DEFAULT)
        limits = {f"takes no {name}": is_given for name, is_given in given.items()}
        limits["needs max_length, a static bound on the lengths"] = max_length is None
        limits |= cudnn.limits(qkv, bounds, scale) if kernel == "cudnn" else splash.limits(qkv)
        check_limits(kernel, limits)
    if kernel == "splash":
        names = 'With implementation="splash", q and k'
        shared = level_checks.common_levels(
            q.levels, cache.places.levels, (len(queries), len(cache.keys.k)), names
        )
        q = repack(queries, shared)
    if kernel == "cudnn" and len(q) and queries.size:
        results = [cudnn.attend(q, cache.places, cache.keys.v, cache.lengths, limit, bounds, scale)]
    elif kernel == "splash" and len(q) and queries.size:
        results = [splash.attend(q, *qkv[1:], limit, bounds, coerce.as_fill(scale, wide, "scale"))]
    else:
        data = q_data, cache.like.data
        scoring = xla.Scoring(
            coerce.as_fill(scale, wide, "scale"),
            None if score_mod is None else trace_score_mod(score_mod, wide, data),
            key if rate else None,
        )
        static = xla.Static(bounds, rate, precision, bool(return_residual))
        attend = xla.attend_to_pages if is_paged else xla.attend
        results = attend(q, q_data, cache.places, cache.keys, cache.lengths, scoring, static=static)
    if cache.capacities is not None:
        results = [mark_overruns(x, cache.lengths, cache.capacities, limit=limit) for x in results]
    return (results[0], results[1]) if return_residual else results[0]
