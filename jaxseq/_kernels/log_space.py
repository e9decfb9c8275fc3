"""Sums of probabilities by their logarithms, whose derivatives of every order have no NaN.

A finite number stands for the logarithm of zero, since the difference of two -inf is NaN.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import fold
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels.barrier import pinned

ZERO = -1e30
_SHORT = 32


def is_zero(x: Array) -> Array:
    return x < ZERO / 10


def floor(x: Array) -> Array:
    """Makes all that stands for zero one constant."""
    return jnp.where(is_zero(x), ZERO, x)


def with_infinity(x: Array) -> Array:
    return jnp.where(is_zero(x), -np.inf, x)


def at_most_zero(x: Array) -> Array:
    """A logarithm of a probability, which may have rounded to above zero. Keeps its gradient."""
    return x - lax.stop_gradient(jnp.maximum(x, 0))


def add(a: Array, b: Array) -> Array:
    high, low = jnp.where(a > b, a, b), jnp.where(a > b, b, a)
    return high + jnp.log(1 + jnp.exp(low - high))


def _maximum(x: Array, axis: int) -> Array:
    """Of overlapping slices first, which is vector code on CPU where a long reduction is not."""
    size = x.shape[axis]
    if size > _SHORT:
        width = max(_SHORT, -(-size // _SHORT))
        starts = [*range(0, size - width, width), size - width]
        x = fold(jnp.maximum, [lax.slice_in_dim(x, at, at + width, axis=axis) for at in starts])
    return x.max(axis, keepdims=True)


def centred(x: Array, axis: int = -1) -> tuple[Array, Array]:
    """`x` minus its maximum, and that. Small numbers keep a long recurrence precise."""
    peak = _maximum(lax.stop_gradient(x), axis)
    # Fusion may compute `x` twice and round it differently, so that it exceeds its maximum.
    return at_most_zero(floor(x - peak)), peak.squeeze(axis)


def total(x: Array, axis: int = -1) -> Array:
    x, peak = centred(floor(x), axis)
    return peak + jnp.log(jnp.exp(x).sum(axis))


def shares(x: Array) -> Array:
    """The softmax of the last axis."""
    weights = jnp.exp(centred(floor(x))[0])
    return weights / weights.sum(-1, keepdims=True)


def scores_in_use(x: Array, offsets: Array) -> Array:
    """`[N, V]` widened, and with a zero tail."""
    return offset_math.without_tail(dtypes.as_float(pinned(x)), offsets)


def log_probabilities(logits: Array, offsets: Array) -> Array:
    """The log-softmax of each frame. If all its logits are -inf, no class is possible."""
    scores = floor(scores_in_use(logits, offsets))
    return floor(jax.nn.log_softmax(scores) + jnp.where(is_zero(scores), scores, 0))
