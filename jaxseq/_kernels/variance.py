"""Sums of squares that stay exact far from zero."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxseq._base.indexing import per_row, take_rows
from jaxseq._base.transforms import custom_jvp
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels.barrier import pinned
from jaxseq._kernels.segment_reduce import normalise, reduce, segment_sum, subtract
from jaxseq._kernels.tiles import ADD


@custom_jvp
def _moments(x: Array, offsets: Array) -> tuple[Array, Array, Array]:
    """The sum of squares, and the mean in two parts: the nearest float, and what that leaves."""
    lengths, first = offset_math.lengths(offsets), take_rows(x, offsets[:-1])
    # Measured from its first element, a constant sequence has a variance of exactly zero.
    shift = reduce(ADD, x, offsets, lambda x, _, first: x - first, first)
    shift = normalise(shift, lengths, "mean")
    centre = pinned(first + shift)
    squares = reduce(ADD, x, offsets, lambda x, _, c: jnp.square(x - c), centre)
    rest = jnp.where(jnp.isinf(squares), 0, (first - centre) + shift)
    squares = jnp.maximum(squares - per_row(lengths, x.ndim).astype(x.dtype) * rest**2, 0)
    return squares, centre, rest


def _moments_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    x, offsets = primals
    result = _, centre, rest = _moments(x, offsets)
    deviations = subtract(subtract(x, offsets, centre, 0), offsets, rest, 0)
    dot = offset_math.without_tail(tangents[0], offsets)
    of_mean = normalise(segment_sum(dot, offsets), offset_math.lengths(offsets), "mean")
    return result, (2 * segment_sum(deviations * dot, offsets), jnp.zeros_like(centre), of_mean)


_moments.defjvp(_moments_jvp)


def squared_deviations(x: Array, offsets: Array) -> Array:
    """Each sequence's sum of squares about its mean, with no temporary of the size of `x`.

    `x` must be `pinned`.
    """
    return _moments(x, offsets)[0]
