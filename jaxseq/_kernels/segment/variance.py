"""Sums of squared deviations by the corrected two-pass algorithm, which is exact far from zero.

center = fl(mean(x))    residual = mean(x) - center    M2 = Σ (x - center)² - n residual²
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxseq._base.indexing import take_rows, unsqueeze_to
from jaxseq._base.tracing.transforms import custom_jvp
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.segment.segment_reduce import normalize, reduce, segment_sum, subtract
from jaxseq._kernels.segment.tiles import ADD


@custom_jvp
def _moments(x: Array, offsets: Array) -> tuple[Array, Array, Array]:
    """M2, center and residual."""
    lengths, first = offset_math.lengths(offsets), take_rows(x, offsets[:-1])
    # Shifted by its first element, a constant sequence has a variance of exactly zero.
    shifted_sum = reduce(ADD, x, offsets, lambda x, _, first: x - first, first)
    shifted_mean = normalize(shifted_sum, lengths, "mean")
    center = materialize(first + shifted_mean)
    squares = reduce(ADD, x, offsets, lambda x, _, c: jnp.square(x - c), center)
    # If the squares overflow, so may the correction, and inf - inf would be NaN.
    residual = jnp.where(jnp.isinf(squares), 0, (first - center) + shifted_mean)
    n = unsqueeze_to(lengths, x.ndim).astype(x.dtype)
    return jnp.maximum(squares - n * residual**2, 0), center, residual


def _moments_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    """dM2 = 2 Σ (x - mean) dx, as the deviations sum to zero. The residual takes all of dmean."""
    (x, offsets), (x_dot, _) = primals, tangents
    result = _, center, residual = _moments(x, offsets)
    deviations = subtract(subtract(x, offsets, center, 0), offsets, residual, 0)
    x_dot = offset_math.mask_tail(x_dot, offsets)
    mean_dot = normalize(segment_sum(x_dot, offsets), offset_math.lengths(offsets), "mean")
    return result, (2 * segment_sum(deviations * x_dot, offsets), jnp.zeros_like(center), mean_dot)


_moments.defjvp(_moments_jvp)


def squared_deviations(x: Array, offsets: Array) -> Array:
    """Each sequence's M2, with no temporary of the size of `x`, which must be materialized."""
    return _moments(x, offsets)[0]
