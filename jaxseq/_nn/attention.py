"""Attention within each sequence."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxseq._base import checks, coerce, dtypes
from jaxseq._base.transforms import jit, sharded_by_xla
from jaxseq._core import callables, pairing, unpacking
from jaxseq._core.meshless import meshless
from jaxseq._core.ragged import Ragged, nest, unpack_together
from jaxseq._kernels import validity
from jaxseq._kernels.attention import attend
from jaxseq._kernels.pair_tiles import Band

ScoreMod = Callable[[Array, Array, Array, Array], ArrayLike]
Window = tuple[int | None, int | None]


def _dtype(*qkv: Array) -> np.dtype:
    return dtypes.of_mean(dtypes.promote(*qkv))


@jit("band", "dropout", "precision")
def _attention(offsets: Array, qkv: tuple[Array, ...], *others: Any, **options: Any) -> Array:
    dtype = _dtype(*qkv)
    q, k, v = (x.astype(dtype) if x.ndim == 3 else x.astype(dtype)[:, None] for x in qkv)
    heads = jax.typeof(q).sharding.spec[1]
    run = functools.partial(attend, **options)
    out = sharded_by_xla(run, (q, k, v, *others), (None, heads)).astype(dtype)
    return validity.mark_slots(out if qkv[0].ndim == 3 else out[:, 0], [offsets])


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


def _as_band(window: Any, causal: bool, queries: int, keys: int) -> Band:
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
    before, after = (None if side is None or side >= limit else side for side, limit in limits)
    return Band(before, 0 if causal else after)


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


def _trace(score_mod: ScoreMod, dtype: np.dtype) -> callables.Program:
    def checked(*args: Array) -> Array:
        score = score_mod(*args)
        if not isinstance(score, jax.Array | np.ndarray | numbers.Real) or np.ndim(score):
            raise TypeError(f"score_mod must return one score, got {checks.describe(score)}.")
        if jnp.result_type(score) == np.bool_:
            raise TypeError(
                "score_mod must return a score, got a boolean. To mask, return "
                "jnp.where(allowed, score, -jnp.inf)."
            )
        return jnp.asarray(score)

    if not callable(score_mod):
        raise TypeError(f"score_mod must be a function, got {checks.describe(score_mod)}.")
    args = np.zeros((), dtype), *np.zeros(3, np.int32)
    program = callables.trace(checked, args, ())[0]
    if program.code.jaxpr.effects:
        raise TypeError(
            "score_mod must be pure, but it prints, writes, or uses a mesh axis. Call axis_index "
            "and collectives outside, and close over their results."
        )
    return meshless(program, args)


def attention(
    q: Ragged,
    k: Ragged,
    v: Ragged,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: ArrayLike | None = None,
    score_mod: ScoreMod | None = None,
    dropout: float = 0.0,
    key: Array | None = None,
    precision: lax.PrecisionLike = None,
) -> Ragged:
    """Each query's softmax-weighted mean of the values in its own sequence.

    Time follows the number of pairs that are allowed, and memory is linear, backward too. The ends
    line up: of Lq queries against Lk keys, query `i` has position `i + Lk - Lq`.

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
        dropout: The share of weights to drop. The others are rescaled.
        key: The random key for `dropout`.
        precision: Of the matrix products.

    Returns:
        `[Nq, H, E]` with the offsets of `q`; zeros for a query with no allowed key.

    Example:
        >>> v = js.from_list([[[2.0], [4.0], [8.0]], [[5.0]]])
        >>> js.attention(0 * v, v, v, window=(1, 0))
        Ragged([[[2.], [3.], [6.]], [[5.]]], dtype=float32, capacity=4)
    """
    queries, left = unpacking.unpack_flat(q, "q", "attention")
    unpacking.unpack_flat(k, "k", "attention")
    unpacking.unpack_flat(v, "v", "attention")
    (keys, values), (right,) = unpack_together([k, v], "kv")
    offsets = pairing.result_offsets(left, len(queries), right, len(keys), "q and k")
    _check_shapes(queries, keys, values)
    band, rate = _as_band(window, causal, len(queries), len(keys)), _as_rate(dropout, key)
    wide = dtypes.accumulator(_dtype(queries, keys, values))
    default = max(queries.shape[-1], 1) ** -0.5
    factor = coerce.as_fill(default if scale is None else scale, wide, "scale")
    shared = factor, None if score_mod is None else _trace(score_mod, wide)
    operands = offsets, (queries, keys, values), (left, right), shared, key if rate else None
    return nest(_attention(*operands, band=band, dropout=rate, precision=precision), [offsets])
