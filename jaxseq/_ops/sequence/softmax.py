"""Softmax and its logarithms, within each sequence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, overload

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import where_rows
from jaxseq._core import axes
from jaxseq._core.axes import INNERMOST, Axes
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, V
from jaxseq._core.roles import PerSequence, PerSlot, Shared
from jaxseq._core.unpacking import unpack_real
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.offsets import validity
from jaxseq._kernels.offsets.offset_math import fill_empty, in_use, mask_tail
from jaxseq._kernels.segment.extremes import extreme
from jaxseq._kernels.segment.segment_reduce import broadcast, segment_sum, subtract


@op(cost=3)
def _softmax(r: Ragged, *, log: bool) -> PerSlot[Array]:
    x, offsets = r.values, r.offsets
    scores = dtypes.as_float(materialize(x))
    maximum = extreme(scores, offsets, largest=True)
    is_masked = maximum == -np.inf  # Nothing to normalize: neither subtract -inf nor divide by 0.
    shifted = subtract(scores, offsets, jnp.where(is_masked, 0, maximum), -np.inf)
    weights = jnp.exp(shifted)
    total = jnp.where(is_masked, 1, segment_sum(weights, offsets, stored=not log))
    total = validity.mark_unreadable(total, offsets, len(x))
    if log:
        result = subtract(shifted, offsets, jnp.log(total), 0)
    else:
        scaled = weights * broadcast(1 / total, offsets, len(x))
        result = where_rows(in_use(offsets, len(x)), scaled)
    return result.astype(dtypes.mean_dtype(x.dtype))


def _shift_features(x: Array, axis: int | tuple[int, ...]) -> tuple[Array, Array, Array]:
    """`x - max(x)` along feature axes, the sum of its exponentials, and that maximum."""
    maximum = lax.stop_gradient(x).max(axis, keepdims=True, initial=-np.inf)
    is_masked = maximum == -np.inf
    shifted = x - jnp.where(is_masked, 0, maximum)
    return shifted, jnp.where(is_masked, 1, jnp.exp(shifted).sum(axis, keepdims=True)), maximum


@op(cost=3)
def _softmax_of_features(r: Ragged, *, axis: int, log: bool) -> PerSlot[Array]:
    x, offsets = r.values, r.offsets
    shifted, total, _ = _shift_features(mask_tail(dtypes.as_float(materialize(x)), offsets), axis)
    result = shifted - jnp.log(total) if log else jnp.exp(shifted) / total
    if not log:
        # This subtracts zero. Backward it centers the cotangent, whose mean would cost digits.
        one = result.sum(axis, keepdims=True)
        result -= lax.stop_gradient(result) * (one - lax.stop_gradient(one))
    return mask_tail(result, offsets).astype(dtypes.mean_dtype(x.dtype))


def _checked_softmax(r: Ragged[V], axis: int | None, log: bool) -> Ragged[V]:
    unpack_real(r)
    if number := axes.of_values(axis, r, "r"):
        return _softmax_of_features(r, axis=number, log=log)
    return _softmax(r, log=log)


def softmax(r: Ragged[V], *, axis: int | None = None) -> Ragged[V]:
    """Normalizes each sequence to sum to 1, each feature independently. Shapes are kept.

    A sequence that is all -inf, such as a fully masked one, gives zeros. Values `[N, V]` are
    normalized over time. `axis` refers to `r.shape`, so -1 normalizes each slot over V instead.

    Example:
        >>> js.softmax(js.from_list([[0.0, 0.0], [], [1000.0, -jnp.inf]]))
        Ragged([[0.5, 0.5], [], [1., 0.]], dtype=float32, capacity=4)
    """
    return _checked_softmax(r, axis, log=False)


def log_softmax(r: Ragged[V], *, axis: int | None = None) -> Ragged[V]:
    """The logarithm of `softmax`, without its underflow. Shapes are kept; all -inf stays -inf.

    It too normalizes over time: for the last axis pass `axis=-1`.

    Example:
        >>> js.log_softmax(js.from_list([[0.0, -200.0], [7.0]]))
        Ragged([[0., -200.], [0.]], dtype=float32, capacity=3)
    """
    return _checked_softmax(r, axis, log=True)


@op(cost=3)
def _logsumexp(r: Ragged, empty: Shared[Array]) -> PerSequence[Array]:
    x, offsets = dtypes.as_float(materialize(r.values)), r.offsets
    maximum = extreme(x, offsets, largest=True)
    infinite = jnp.isinf(maximum)  # Then it is the answer, and inf - inf must not be formed.
    shifted = subtract(x, offsets, jnp.where(infinite, 0, maximum), -np.inf)
    total = segment_sum(jnp.exp(jnp.where(shifted > 0, 0, shifted)), offsets)
    result = maximum + jnp.log(jnp.where(infinite, 1, total))
    return fill_empty(result.astype(empty.dtype), offsets, empty)


def _dense_logsumexp(x: Array, axis: tuple[int, ...]) -> Array:
    # An infinity is the answer, and inf - inf must not be formed.
    is_infinite = dtypes.as_float(x) == np.inf
    _, total, maximum = _shift_features(jnp.where(is_infinite, 0, dtypes.as_float(x)), axis)
    result = (maximum + jnp.log(total)).squeeze(axis).astype(dtypes.mean_dtype(x.dtype))
    return jnp.where(is_infinite.any(axis) & ~jnp.isnan(result), np.inf, result)


@overload
def logsumexp(r: Ragged[V], *, axis: None = None, empty: Values = -np.inf) -> V: ...
@overload
def logsumexp(
    r: Ragged[V], *, axis: int | Sequence[int], empty: Values = -np.inf
) -> V | Ragged[V] | Array: ...
def logsumexp(r: Ragged[V], *, axis: Axes = None, empty: Values = -np.inf) -> Any:
    """`log(sum(exp(x)))` of each sequence without overflow, `[N, ...]` to `[B, ...]`.

    `axis` is as for `sum`, except that None means each sequence, as it does for `softmax`.

    Example:
        >>> js.logsumexp(js.from_list([[1000.0, 0.0], []]))
        Array([1000.,  -inf], dtype=float32)
    """
    values, reduced = unpack_real(r)[0], axes.parse(INNERMOST if axis is None else axis, r)
    fill = axes.as_empty(empty, dtypes.mean_dtype(values.dtype), r, reduced)
    return axes.reduce(_logsumexp, r, reduced, fill, dense=_dense_logsumexp)
