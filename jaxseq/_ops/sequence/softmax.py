"""Softmax and its logarithms, within each sequence."""

from typing import cast, overload

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import coerce, dtypes
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import where_rows
from jaxseq._core import nesting
from jaxseq._core.ragged import Ragged, V
from jaxseq._core.unpacking import axis_of_values, unpack_real
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.offsets import validity
from jaxseq._kernels.offsets.offset_math import fill_empty, in_use, mask_tail
from jaxseq._kernels.segment.extremes import extreme
from jaxseq._kernels.segment.segment_reduce import broadcast, segment_sum, subtract


@nesting.per_slot
def _softmax(x: Array, offsets: Array, *, log: bool) -> Array:
    scores = dtypes.as_float(materialize(x))
    maximum = extreme(scores, offsets, largest=True)
    is_masked = maximum == -np.inf  # Nothing to normalize: neither subtract -inf nor divide by 0.
    shifted = subtract(scores, offsets, jnp.where(is_masked, 0, maximum), -np.inf)
    weights = jnp.exp(shifted)
    total = jnp.where(is_masked, 1, segment_sum(weights, offsets))
    total = validity.mark_unreadable(total, offsets, len(x))
    if log:
        result = subtract(shifted, offsets, jnp.log(total), 0)
    else:
        scaled = weights * broadcast(1 / total, offsets, len(x))
        result = where_rows(in_use(offsets, len(x)), scaled)
    return result.astype(dtypes.mean_dtype(x.dtype))


def _shift_features(x: Array, offsets: Array, axis: int) -> tuple[Array, Array, Array]:
    """`x - max(x)` along a feature axis, the sum of its exponentials, and that maximum."""
    x = mask_tail(dtypes.as_float(materialize(x)), offsets)
    maximum = lax.stop_gradient(x).max(axis, keepdims=True, initial=-np.inf)
    is_masked = maximum == -np.inf
    shifted = x - jnp.where(is_masked, 0, maximum)
    return shifted, jnp.where(is_masked, 1, jnp.exp(shifted).sum(axis, keepdims=True)), maximum


@nesting.per_slot
def _softmax_of_features(x: Array, offsets: Array, *, axis: int, log: bool) -> Array:
    shifted, total, _ = _shift_features(x, offsets, axis)
    result = shifted - jnp.log(total) if log else jnp.exp(shifted) / total
    if not log:
        # This subtracts zero. Backward it centers the cotangent, whose mean would cost digits.
        one = result.sum(axis, keepdims=True)
        result -= lax.stop_gradient(result) * (one - lax.stop_gradient(one))
    return mask_tail(result, offsets).astype(dtypes.mean_dtype(x.dtype))


def _checked_softmax(r: Ragged[V], axis: int | None, log: bool) -> Ragged[V]:
    values, levels = unpack_real(r)
    if number := axis_of_values(axis, values, levels, "r"):
        return _softmax_of_features(values, levels, axis=number, log=log)
    return _softmax(values, levels, log=log)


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


@nesting.per_sequence
def _logsumexp(x: Array, offsets: Array, empty: Array) -> Array:
    x = dtypes.as_float(materialize(x))
    maximum = extreme(x, offsets, largest=True)
    infinite = jnp.isinf(maximum)  # Then it is the answer, and inf - inf must not be formed.
    shifted = subtract(x, offsets, jnp.where(infinite, 0, maximum), -np.inf)
    total = segment_sum(jnp.exp(jnp.where(shifted > 0, 0, shifted)), offsets)
    result = maximum + jnp.log(jnp.where(infinite, 1, total))
    return fill_empty(result.astype(empty.dtype), offsets, empty)


@nesting.per_slot
def _logsumexp_of_features(x: Array, offsets: Array, empty: Array, *, axis: int) -> Array:
    x = materialize(x)
    # An infinity is the answer, and inf - inf must not be formed.
    is_infinite = dtypes.as_float(x) == np.inf
    _, total, maximum = _shift_features(jnp.where(is_infinite, jnp.zeros_like(x), x), offsets, axis)
    result = (maximum + jnp.log(total)).squeeze(axis).astype(empty.dtype)
    result = jnp.where(is_infinite.any(axis) & ~jnp.isnan(result), np.inf, result)
    return mask_tail(jnp.where(x.shape[axis] > 0, result, empty), offsets)


@overload
def logsumexp(r: Ragged[V], *, axis: None = None, empty: Values = -np.inf) -> V: ...
@overload
def logsumexp(r: Ragged[V], *, axis: int, empty: Values = -np.inf) -> V | Ragged[V]: ...
def logsumexp(r: Ragged[V], *, axis: int | None = None, empty: Values = -np.inf) -> V | Ragged[V]:
    """`log(sum(exp(x)))` of each sequence without overflow, `[N, ...]` to `[B, ...]`.

    `axis` refers to `r.shape`. A feature axis is reduced in each slot, which gives a `Ragged`.

    Example:
        >>> js.logsumexp(js.from_list([[1000.0, 0.0], []]))
        Array([1000.,  -inf], dtype=float32)
    """
    values, levels = unpack_real(r)
    number = axis_of_values(axis, values, levels, "r")
    row = values.shape[1:number] + values.shape[number + 1 :]
    fill = coerce.as_fill(empty, dtypes.mean_dtype(values.dtype), "empty", row)
    if number:
        return _logsumexp_of_features(values, levels, fill, axis=number)
    return cast(V, _logsumexp(values, levels, fill))
