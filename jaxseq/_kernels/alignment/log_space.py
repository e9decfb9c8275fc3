"""Arithmetic on log-probabilities, whose derivatives of every order have no NaN.

A finite `LOG_ZERO` stands for -inf, since the difference of two -inf is NaN.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import reduce_pairwise
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.offsets import offset_math

LOG_ZERO = -1e30
_SHORT = 32  # The longest axis that `_maximum` reduces directly.


def is_zero(x: Array) -> Array:
    """Whether the probability is zero, with a margin for what has been added to `LOG_ZERO`."""
    return x < LOG_ZERO / 10


def clamp(x: Array) -> Array:
    """Sets all that `is_zero` to `LOG_ZERO`."""
    return jnp.where(is_zero(x), LOG_ZERO, x)


def to_inf(x: Array) -> Array:
    return jnp.where(is_zero(x), -np.inf, x)


def clip_to_zero(x: Array) -> Array:
    """`min(x, 0)` with a straight-through gradient, for a log-probability that has rounded up."""
    return x - lax.stop_gradient(jnp.maximum(x, 0))


def logaddexp(a: Array, b: Array) -> Array:
    high, low = jnp.where(a > b, a, b), jnp.where(a > b, b, a)
    return high + jnp.log(1 + jnp.exp(low - high))


def _maximum(x: Array, axis: int) -> Array:
    """Of overlapping slices first, which vectorizes on CPU where a long reduction does not."""
    size = x.shape[axis]
    if size > _SHORT:
        width = max(_SHORT, -(-size // _SHORT))
        starts = [*range(0, size - width, width), size - width]
        slices = [lax.slice_in_dim(x, start, start + width, axis=axis) for start in starts]
        x = reduce_pairwise(jnp.maximum, slices)
    return x.max(axis, keepdims=True)


def subtract_max(x: Array, axis: int = -1) -> tuple[Array, Array]:
    """`x - max(x)` and `max(x)`. Rescaling so keeps a long recurrence precise."""
    maximum = _maximum(lax.stop_gradient(x), axis)
    # Fusion may compute `x` twice and round it differently, so that it exceeds its maximum.
    return clip_to_zero(clamp(x - maximum)), maximum.squeeze(axis)


def logsumexp(x: Array, axis: int = -1) -> Array:
    x, maximum = subtract_max(clamp(x), axis)
    return maximum + jnp.log(jnp.exp(x).sum(axis))


def softmax(x: Array) -> Array:
    weights = jnp.exp(subtract_max(clamp(x))[0])
    return weights / weights.sum(-1, keepdims=True)


def masked_scores(x: Array, offsets: Array) -> Array:
    """`[N, V]` widened, and with a zero tail."""
    return offset_math.mask_tail(dtypes.as_float(materialize(x)), offsets)


def log_softmax(logits: Array, offsets: Array) -> Array:
    """Of each frame. If all its logits are -inf, no class is possible."""
    scores = clamp(masked_scores(logits, offsets))
    # Logits that are all `LOG_ZERO` would otherwise come out uniform.
    return clamp(jax.nn.log_softmax(scores) + jnp.where(is_zero(scores), scores, 0))
