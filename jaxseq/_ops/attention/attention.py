"""Attention within each sequence."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from typing import Any, Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxseq._base import checks, coerce, dtypes
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import where_rows
from jaxseq._base.jaxprs import callables, hazards
from jaxseq._base.jaxprs.meshless import meshless
from jaxseq._base.tracing.transforms import PyTree, auto_sharded, jit
from jaxseq._core import levels as level_checks
from jaxseq._core import unpacking
from jaxseq._core.concrete import host_lengths
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, repack, unpack_together
from jaxseq._core.roles import PerSequence, PerSlot, Shared
from jaxseq._kernels.blockwise.attention import attend
from jaxseq._kernels.blockwise.tiles import Window
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.rearrange import ranges
from jaxseq._ops.attention import cudnn

ScoreMod = Callable[..., ArrayLike]


def _dtype(*qkv: Array) -> np.dtype:
    return dtypes.mean_dtype(dtypes.promote(*qkv))


@op
def _attention(
    queries: Ragged,
    q_data: PerSlot[PyTree],
    keys: Ragged,
    values: PerSlot[Array],
    k_data: PerSlot[PyTree],
    key_lengths: PerSequence[Array | None],
    scale: Shared[Array],
    score_mod: Shared[callables.TracedFunction | None],
    key: Shared[Array | None],
    *,
    window: Window,
    dropout: float,
    precision: Any,
    residual: bool,
) -> PerSlot[list[Array]]:
    qkv, offsets, key_offsets = (queries.values, keys.values, values), queries.offsets, keys.offsets
    dtype = _dtype(*qkv)
    wide = dtypes.accumulator(dtype)
    # Half precision stays as it is, so that a cache is never copied.
    q, k, v = (x if dtypes.accumulator(x.dtype) == wide else x.astype(wide) for x in qkv)
    q, k, v = (x if x.ndim == 3 else x[:, None] for x in (q, k, v))
    starts, lengths = ranges.readable(key_offsets, len(k))
    lengths = lengths if key_lengths is None else jnp.clip(key_lengths, 0, lengths)
    sequences = ranges.readable(offsets, len(q)), (starts, lengths)
    run = functools.partial(attend, window=window, dropout=dropout, precision=precision)
    operands = (q, k, v), sequences, (q_data, k_data), scale, score_mod, key
    out, logsumexp = auto_sharded(run, operands, (None, jax.typeof(q).sharding.spec[1]))
    results = [out.astype(dtype), offset_math.mask_tail(logsumexp, offsets)][: 1 + residual]
    return [x if qkv[0].ndim == 3 else x[:, 0] for x in results]


@op
def _mark_overruns(
    out: Ragged, key_lengths: PerSequence[Array], capacities: PerSequence[Array], *, limit: int
) -> PerSlot[Array]:
    """NaN for each request that has outgrown its cache. Invalid offsets would spoil the others."""
    fits = (key_lengths >= 0) & (key_lengths <= jnp.minimum(capacities, limit))
    is_kept = offset_math.expand(fits, out.offsets, out.capacity)
    return where_rows(is_kept | ~offset_math.in_use(out.offsets, out.capacity), out.values, np.nan)


def _is_known_to_fit(lengths: Array, key_offsets: Array) -> bool:
    """False while either is traced. Raises for a length beyond its sequence's."""
    given, capacities = checks.concrete(lengths), host_lengths([key_offsets])
    if given is None or capacities is None:
        return False
    given = np.broadcast_to(given, capacities.shape)
    for at in np.flatnonzero(given > capacities):
        raise ValueError(
            f"key_lengths is {given[at]} for sequence {at}, but k has only {capacities[at]} keys "
            "there. Give the cache longer sequences, or stop when one is full."
        )
    return True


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


def _unpack_with_data(
    batches: list[Ragged], names: str, data: PyTree
) -> tuple[list[Array], PyTree, Array]:
    """The values of `batches` and of the pytree `data`, and the offsets that all of them share."""
    for r, name in zip(batches, names, strict=True):
        unpacking.unpack_flat(r, name, "attention")
    leaves: dict[str, Any] = {}
    tree = jax.tree.structure(None)
    if data is not None:
        leaves, tree = unpacking.named_leaves(data, f"{names[0]}_data")
    values, (offsets,) = unpack_together([*batches, *leaves.values()], [*names, *leaves])
    return values[: len(batches)], jax.tree.unflatten(tree, values[len(batches) :]), offsets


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


def _as_window(window: Any, causal: bool, queries: int, keys: int) -> Window:
    if window is None:
        window = None, None
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(
            f"window must be a pair (left, right), got {window!r}. For a query's own key and the "
            "n before it, pass (n, 0)."
        )
    sides = [
        None if side is None else checks.as_int(side, "Each side of window") for side in window
    ]
    if any(side is not None and side < 0 for side in sides):
        raise ValueError(f"window must not be negative, got {window!r}. None leaves a side open.")
    # A side that excludes nothing is open, which also keeps it within int32.
    limits = zip(sides, (keys, queries), strict=True)
    left, right = (None if side is None or side >= limit else side for side, limit in limits)
    return Window(left, 0 if causal else right)


def _as_rate(dropout: Any, key: Any) -> float:
    rate = checks.concrete(dropout)
    if rate is None:
        raise TypeError("dropout must be static. Close over it or list it in static_argnames.")
    if rate.ndim or rate.dtype.kind not in "iuf" or not 0 <= rate <= 1:
        raise ValueError(f"dropout must be a probability from 0 to 1, got {dropout!r}.")
    if rate and not isinstance(key, jax.Array | np.ndarray):
        raise (ValueError if key is None else TypeError)(
            f"dropout={dropout} needs a random key, got key={key!r}. Pass key=jax.random.key(...), "
            "or dropout=0 to evaluate."
        )
    return float(rate)


def _trace(score_mod: ScoreMod, dtype: np.dtype, data: PyTree) -> callables.TracedFunction:
    def checked(*args: PyTree) -> Array:
        score: Any = score_mod(*(x for x in args if x is not None))
        is_array = isinstance(score, jax.Array | np.ndarray)
        if not (score.ndim == 0 if is_array else isinstance(score, numbers.Real)):
            raise TypeError(f"score_mod must return one score, got {checks.describe(score)}.")
        if jnp.result_type(score) == np.bool_:
            raise TypeError(
                "score_mod must return a score, got a boolean. To mask, return "
                "jnp.where(allowed, score, -jnp.inf)."
            )
        return jnp.asarray(score)

    if not callable(score_mod):
        raise TypeError(f"score_mod must be a function, got {checks.describe(score_mod)}.")
    rows = jax.tree.map(lambda x: np.zeros(x.shape[1:], dtypes.accumulator(x.dtype)), data)
    args = np.zeros((), dtype), *np.zeros(3, np.int32), *rows
    program = callables.trace(checked, args, ())[0]
    if program.trace.jaxpr.effects:
        raise TypeError(
            "score_mod must be pure, but it prints, writes, or uses a mesh axis. Call axis_index "
            "and collectives outside, and close over their results."
        )
    fix = "Pass dropout= and key=, or fold the head and the positions into the key."
    hazards.refuse_constant_draws(program, "score_mod", "pair", fix)
    return meshless(program, jax.tree.leaves(args))


class _Options(TypedDict, total=False):
    causal: bool
    window: tuple[int | None, int | None] | None
    scale: ArrayLike | None
    score_mod: ScoreMod | None
    dropout: float
    key: Array | None
    precision: lax.PrecisionLike
    key_lengths: Values | None
    q_data: PyTree
    k_data: PyTree
    implementation: Literal["xla", "cudnn"] | None
    max_length: int | None


@overload
def attention(
    q: Ragged,
    k: Ragged,
    v: Ragged,
    *,
    return_residual: Literal[False] = False,
    **options: Unpack[_Options],
) -> Ragged: ...
@overload
def attention(
    q: Ragged, k: Ragged, v: Ragged, *, return_residual: Literal[True], **options: Unpack[_Options]
) -> tuple[Ragged, Ragged]: ...
def attention(
    q: Ragged,
    k: Ragged,
    v: Ragged,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    scale: ArrayLike | None = None,
    score_mod: ScoreMod | None = None,
    dropout: float = 0.0,
    key: Array | None = None,
    precision: lax.PrecisionLike = None,
    key_lengths: Values | None = None,
    q_data: PyTree = None,
    k_data: PyTree = None,
    return_residual: bool = False,
    implementation: Literal["xla", "cudnn"] | None = None,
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
        q_data: A batch with the offsets of `q`, or a pytree of them, such as times or coordinates.
            `score_mod` then takes two more arguments: the query's row of it, and the key's row of
            `k_data`. Floats get gradients, and half precision arrives as float32.
        k_data: The same with the offsets of `k`. Give both or neither.
        return_residual: Also return the logsumexp of each query's scores, by which results over
            parts of the keys merge.
        implementation: None or `"xla"` for jaxseq's own kernel. `"cudnn"` pads to `max_length` and
            calls cuDNN's fused kernel on an NVIDIA GPU. That takes half precision, has first-order
            reverse gradients only, and refuses the options that it lacks.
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
    (queries,), q_data, offsets = _unpack_with_data([q], "q", q_data)
    (keys, values), k_data, key_offsets = _unpack_with_data([k, v], "kv", k_data)
    level_checks.paired([offsets], [key_offsets], "q", "k")
    _check_shapes(queries, keys, values)
    lengths = None
    if key_lengths is not None:
        lengths, _ = unpacking.counts_per_sequence(key_lengths, [key_offsets], "key_lengths")
    may_overrun = lengths is not None and not _is_known_to_fit(lengths, key_offsets)
    limit = checks.MAX_SIZE if max_length is None else checks.as_size(max_length, "max_length")
    if max_length is not None:
        offsets = _check_max_length(offsets, len(queries), q.lengths, limit, "q")
        if lengths is None or checks.concrete(lengths) is not None:
            counts = k.lengths if lengths is None else lengths
            offsets = _check_max_length(offsets, len(queries), counts, limit, "k")
    q, k = repack(queries, [offsets]), repack(keys, [key_offsets])
    qkv, bounds = (queries, keys, values), _as_window(window, causal, len(queries), len(keys))
    rate, wide = _as_rate(dropout, key), dtypes.accumulator(_dtype(*qkv))
    scale = max(queries.shape[-1], 1) ** -0.5 if scale is None else scale
    kernel = "xla" if implementation is None else implementation
    is_fused = checks.as_choice(kernel, "implementation", ["xla", "cudnn"]) == "cudnn"
    if is_fused:
        if max_length is None:
            raise ValueError(
                'implementation="cudnn" pads each sequence, and so needs max_length. Pass a static '
                "bound on their lengths."
            )
        given = {"score_mod": score_mod is not None, "dropout": rate > 0}
        cudnn.check_supported(
            qkv, bounds, scale, precision, **given, return_residual=return_residual
        )
    if is_fused and len(q):
        results = [cudnn.attend(q, k, values, lengths, limit, bounds, scale)]
    else:
        results = _attention(
            *(q, q_data, k, values, k_data, lengths),
            coerce.as_fill(scale, wide, "scale"),
            None if score_mod is None else _trace(score_mod, wide, (q_data, k_data)),
            key if rate else None,
            window=bounds,
            dropout=rate,
            precision=precision,
            residual=bool(return_residual),
        )
    if may_overrun:
        results = [_mark_overruns(x, lengths, k.lengths, limit=limit) for x in results]
    return (results[0], results[1]) if return_residual else results[0]
