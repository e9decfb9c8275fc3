"""Softmax and its logarithms, within each sequence."""

from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import coerce, dtypes
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import where_rows
from jaxseq._core import nesting
from jaxseq._core.ragged import Ragged, V
from jaxseq._core.unpacking import unpack_real
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.offsets import validity
from jaxseq._kernels.offsets.offset_math import fill_empty, in_use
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


def softmax(r: Ragged[V]) -> Ragged[V]:
    """Normalizes each sequence to sum to 1, each feature independently. Shapes are kept.

    A sequence that is all -inf, such as a fully masked one, gives zeros. Values `[N, V]` are
    normalized over time: for a softmax over V use `r.map(jax.nn.softmax)`.

    Example:
        >>> js.softmax(js.from_list([[0.0, 0.0], [], [1000.0, -jnp.inf]]))
        Ragged([[0.5, 0.5], [], [1., 0.]], dtype=float32, capacity=4)
    """
    return _softmax(*unpack_real(r), log=False)


def log_softmax(r: Ragged[V]) -> Ragged[V]:
    """The logarithm of `softmax`, without its underflow. Shapes are kept; all -inf stays -inf.

    It too normalizes over time: for the last axis use `r.map(jax.nn.log_softmax)`.

    Example:
        >>> js.log_softmax(js.from_list([[0.0, -200.0], [7.0]]))
        Ragged([[0., -200.], [0.]], dtype=float32, capacity=3)
    """
    return _softmax(*unpack_real(r), log=True)


@nesting.per_sequence
def _logsumexp(x: Array, offsets: Array, empty: Array) -> Array:
    x = dtypes.as_float(materialize(x))
    maximum = extreme(x, offsets, largest=True)
    infinite = jnp.isinf(maximum)  # Then it is the answer, and inf - inf must not be formed.
    shifted = subtract(x, offsets, jnp.where(infinite, 0, maximum), -np.inf)
    total = segment_sum(jnp.exp(jnp.where(shifted > 0, 0, shifted)), offsets)
    result = maximum + jnp.log(jnp.where(infinite, 1, total))
    return fill_empty(result.astype(empty.dtype), offsets, empty)


def logsumexp(r: Ragged[V], *, empty: Values = -np.inf) -> V:
    """`log(sum(exp(x)))` of each sequence without overflow, `[N, ...]` to `[B, ...]`.

    Example:
        >>> js.logsumexp(js.from_list([[1000.0, 0.0], []]))
        Array([1000.,  -inf], dtype=float32)
    """
    values, levels = unpack_real(r)
    fill = coerce.as_fill(empty, dtypes.mean_dtype(values.dtype), "empty", values.shape[1:])
    return cast(V, _logsumexp(values, levels, fill))
