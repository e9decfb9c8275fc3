"""Quantiles of each sequence."""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks, coerce, dtypes, host_arrays
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import each_feature, per_row, take_rows, where_rows
from jaxseq._core import nesting
from jaxseq._core.ragged import Ragged, V
from jaxseq._core.unpacking import unpack_real
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels.barrier import pinned
from jaxseq._kernels.gather_scatter import gather_along
from jaxseq._kernels.order import order_key
from jaxseq._kernels.sort import sorted_slots

_ONE = 2.0**31  # q is in fixed point, as float32 cannot place it in a long sequence.


def _fixed_point(q: Any) -> tuple[Any, Any]:
    """`q * _ONE` as a whole number and the rest, which is NaN outside [0, 1]. NumPy or JAX."""
    xp = q.__array_namespace__()
    inside = (q >= 0) & (q <= 1)
    whole = xp.floor(xp.where(inside, q, 0) * _ONE)
    return whole.astype(np.uint32), xp.where(inside, q * _ONE - whole, np.nan)


def _high_word(a: Array, b: Array) -> Array:
    """Of the product of two uint32. `lax.mulhi` fails to compile under `shard_map`."""
    (a1, a0), (b1, b0) = ((x >> 16, x & 0xFFFF) for x in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 16)
    return a1 * b1 + (middle >> 16) + (a0 * b1 + (middle & 0xFFFF) >> 16)


def _place(whole: Array, rest: Array, last: Array) -> tuple[Array, Array]:
    """The integer part of `q * last`, and its fraction."""
    twice = last.astype(np.uint32) * 2
    fraction = (twice * whole).astype(rest.dtype) / 2**32.0 + last.astype(rest.dtype) * rest / _ONE
    carry = (fraction >= 1).astype(np.int32)
    below = _high_word(twice, whole).astype(np.int32) + carry
    return below, fraction - carry.astype(rest.dtype)


def _between(low: Array, high: Array, share: Array) -> Array:
    """Exact at both ends and between equal values, and right with an infinite end too."""
    tame = jnp.maximum(abs(low), abs(high)) <= np.finfo(low.dtype).max / 2  # The gap is finite.
    gap = jnp.where(tame, high, 0) - jnp.where(tame, low, 0)
    near = jnp.where(share < 0.5, low + gap * share, high - gap * (1 - share))
    far = jnp.where(share == 1, 0, low) * (1 - share) + jnp.where(share == 0, 0, high) * share
    return jnp.where(tame, near, far)


@nesting.per_sequence
def _quantile(x: Array, offsets: Array, q: Any, empty: Array) -> Array:
    x, (starts, lengths) = pinned(x), (offsets[:-1], offset_math.lengths(offsets))
    work, last = dtypes.accumulator(empty.dtype), jnp.maximum(lengths - 1, 0)
    whole, rest = q if isinstance(q, tuple) else _fixed_point(dtypes.as_float(q))
    below, share = _place(whole, rest.astype(work), last)
    slots = each_feature(lambda keys: sorted_slots(keys, offsets), order_key(x))
    places = jnp.concatenate([below, below + 1, last])
    # No slot may be read twice, so the last stands in for the places that reach it.
    apart = jnp.concatenate([below < last, below + 1 < last, lengths > 0])
    picks = where_rows(apart, take_rows(slots, jnp.tile(starts, 3) + places), -1)
    low, high, top = jnp.split(gather_along(x, picks).astype(work), 3)
    low, high = where_rows(below < last, low, top), where_rows(below + 1 < last, high, top)
    result = _between(low, high, per_row(share, x.ndim))
    result = jnp.where(jnp.isnan(top), top, result)  # NaN sorts last.
    return offset_math.or_empty(result.astype(empty.dtype), offsets, empty)


def quantile(r: Ragged[V], q: Values, *, empty: Values = 0) -> V:
    """The `q`-th quantile of each sequence by NumPy's linear rule, each feature on its own.

    Args:
        r: Values `[N, ...]`. A NaN makes its sequence's result NaN.
        q: A scalar from 0 to 1. For several, use `jax.vmap`.
        empty: The result for an empty sequence: a scalar or one row.

    Returns:
        `[B, ...]`, in the dtype of a mean. For nested input, a `Ragged` one level less deep.

    Example:
        >>> js.quantile(js.from_list([[4, 0, 2], [], [7]]), 0.75)
        Array([3., 0., 7.], dtype=float32)
    """
    values, levels = unpack_real(r)
    dtype = dtypes.of_mean(values.dtype)
    share: Any = q if isinstance(q, jax.core.Tracer) else host_arrays.as_numpy(q, "q")
    checks.check_real(share.dtype, "q")
    if share.ndim:
        raise ValueError(f"q must be a scalar, got shape {share.shape}. For several use jax.vmap.")
    if (host := checks.concrete(share)) is not None and not 0 <= host <= 1:
        raise ValueError(f"q must lie between 0 and 1, got {host}. Divide a percentile by 100.")
    if isinstance(share, np.ndarray):
        share = _fixed_point(share.astype(np.float64))
    fill = coerce.as_fill(empty, dtype, "empty", values.shape[1:])
    return cast(V, _quantile(values, levels, share, fill))


def median(r: Ragged[V], *, empty: Values = 0) -> V:
    """The `quantile` at 0.5: `[N, ...]` to `[B, ...]`.

    Example:
        >>> js.median(js.from_list([[4, 1, 2, 9], [7]]))
        Array([3., 7.], dtype=float32)
    """
    return quantile(r, 0.5, empty=empty)
