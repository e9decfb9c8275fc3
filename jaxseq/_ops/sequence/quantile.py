"""Quantiles of each sequence."""

from __future__ import annotations

from typing import Any, cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks, dtypes, host_arrays
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import take_rows, unsqueeze_to, vmap_features, where_rows
from jaxseq._core import axes
from jaxseq._core.axes import INNERMOST, Axes, Default
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, V
from jaxseq._core.roles import PerSequence, Shared
from jaxseq._core.unpacking import unpack_real
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.scatter.gather_scatter import gather_along
from jaxseq._kernels.sort.order import order_key
from jaxseq._kernels.sort.stable import segment_argsort

_ONE = 2.0**31  # q is in fixed point, as float32 cannot place it in a long sequence.


def _fixed_point(q: Any) -> tuple[Any, Any]:
    """The integer and fractional parts of `q * _ONE`, the second NaN outside [0, 1]."""
    xp = q.__array_namespace__()
    inside = (q >= 0) & (q <= 1)
    whole = xp.floor(xp.where(inside, q, 0) * _ONE)
    return whole.astype(np.uint32), xp.where(inside, q * _ONE - whole, np.nan)


def _mulhi(a: Array, b: Array) -> Array:
    """The high word of a uint32 product. `lax.mulhi` fails to compile under `shard_map`."""
    (a1, a0), (b1, b0) = ((x >> 16, x & 0xFFFF) for x in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 16)
    return a1 * b1 + (middle >> 16) + (a0 * b1 + (middle & 0xFFFF) >> 16)


def _virtual_index(whole: Array, rest: Array, last: Array) -> tuple[Array, Array]:
    """The integer part of `q * last`, and its fraction."""
    twice = last.astype(np.uint32) * 2
    fraction = (twice * whole).astype(rest.dtype) / 2**32.0 + last.astype(rest.dtype) * rest / _ONE
    carry = (fraction >= 1).astype(np.int32)
    below = _mulhi(twice, whole).astype(np.int32) + carry
    return below, fraction - carry.astype(rest.dtype)


def _lerp(low: Array, high: Array, fraction: Array) -> Array:
    """Exact at both ends and between equal values, and right with an infinite end too."""
    is_bounded = (
        jnp.maximum(abs(low), abs(high)) <= np.finfo(low.dtype).max / 2
    )  # The gap is finite.
    gap = jnp.where(is_bounded, high, 0) - jnp.where(is_bounded, low, 0)
    lerp = jnp.where(fraction < 0.5, low + gap * fraction, high - gap * (1 - fraction))
    weighted = (
        jnp.where(fraction == 1, 0, low) * (1 - fraction)
        + jnp.where(fraction == 0, 0, high) * fraction
    )
    return jnp.where(is_bounded, lerp, weighted)


@op(cost=8)
def _quantile(r: Ragged, q: Shared[Any], empty: Shared[Array]) -> PerSequence[Array]:
    x, offsets = materialize(r.values), r.offsets
    starts, lengths = (offsets[:-1], offset_math.lengths(offsets))
    dtype, last = dtypes.accumulator(empty.dtype), jnp.maximum(lengths - 1, 0)
    whole, rest = q if isinstance(q, tuple) else _fixed_point(dtypes.as_float(q))
    below, fraction = _virtual_index(whole, rest.astype(dtype), last)
    slots = vmap_features(lambda keys: segment_argsort(keys, offsets), order_key(x))
    ranks = jnp.concatenate([below, below + 1, last])
    # No slot may be read twice, so the last stands in for the ranks that reach it.
    is_distinct = jnp.concatenate([below < last, below + 1 < last, lengths > 0])
    picks = where_rows(is_distinct, take_rows(slots, jnp.tile(starts, 3) + ranks), -1)
    low, high, top = jnp.split(gather_along(x, picks).astype(dtype), 3)
    low, high = where_rows(below < last, low, top), where_rows(below + 1 < last, high, top)
    result = _lerp(low, high, unsqueeze_to(fraction, x.ndim))
    result = jnp.where(jnp.isnan(top), top, result)  # NaN sorts last.
    return offset_math.fill_empty(result.astype(empty.dtype), offsets, empty)


@overload
def quantile(r: Ragged[V], q: Values, *, empty: Values = 0) -> V: ...
@overload
def quantile(
    r: Ragged[V], q: Values, *, axis: Axes, empty: Values = 0
) -> V | Ragged[V] | Array: ...
def quantile(
    r: Ragged[V], q: Values, *, axis: Axes | Default = INNERMOST, empty: Values = 0
) -> Any:
    """The `q`-th quantile of each sequence and feature, with linear interpolation as in NumPy.

    Args:
        r: Values `[N, ...]`. A NaN makes its sequence's result NaN.
        q: A scalar from 0 to 1. For several, use `jax.vmap`.
        axis: What to reduce instead of each sequence, as for `sum`.
        empty: The result for an empty sequence: a scalar or one row.

    Returns:
        `[B, ...]`, in the dtype of a mean. For nested input, a `Ragged` one level less deep.

    Example:
        >>> js.quantile(js.from_list([[4, 0, 2], [], [7]]), 0.75)
        Array([3., 0., 7.], dtype=float32)
    """
    values, reduced = unpack_real(r)[0], axes.parse(axis, r)
    dtype = dtypes.mean_dtype(values.dtype)
    fraction: Any = q if isinstance(q, jax.core.Tracer) else host_arrays.as_numpy(q, "q")
    checks.check_real(fraction.dtype, "q")
    if fraction.ndim:
        raise ValueError(
            f"q must be a scalar, got shape {fraction.shape}. For several use jax.vmap."
        )
    if (host := checks.concrete(fraction)) is not None and not 0 <= host <= 1:
        raise ValueError(f"q must lie between 0 and 1, got {host}. Divide a percentile by 100.")
    if isinstance(fraction, np.ndarray):
        fraction = _fixed_point(fraction.astype(np.float64))
    return axes.reduce(_quantile, r, reduced, fraction, axes.as_empty(empty, dtype, r, reduced))


@overload
def median(r: Ragged[V], *, empty: Values = 0) -> V: ...
@overload
def median(r: Ragged[V], *, axis: Axes, empty: Values = 0) -> V | Ragged[V] | Array: ...
def median(r: Ragged[V], *, axis: Axes | Default = INNERMOST, empty: Values = 0) -> Any:
    """The `quantile` at 0.5: `[N, ...]` to `[B, ...]`.

    Example:
        >>> js.median(js.from_list([[4, 1, 2, 9], [7]]))
        Array([3., 7.], dtype=float32)
    """
    return quantile(r, 0.5, axis=cast(Axes, axis), empty=empty)
