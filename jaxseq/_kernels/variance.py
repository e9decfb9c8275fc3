"""Sums of squares that stay exact far from zero."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base.indexing import per_row, take_rows, where_rows
from jaxseq._base.transforms import custom_jvp
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels.barrier import pinned
from jaxseq._kernels.segment_reduce import normalise, reduce, segment_sum, subtract
from jaxseq._kernels.tiles import ADD


@custom_jvp
def squared_deviations(x: Array, offsets: Array) -> Array:
    """Each sequence's sum of squares about its mean, with no temporary of the size of `x`.

    `x` must be `pinned`.
    """
    lengths, first = offset_math.lengths(offsets), take_rows(x, offsets[:-1])
    # Measured from its first element, a constant sequence has a variance of exactly zero.
    shift = reduce(ADD, x, offsets, lambda x, _, first: x - first, first)
    shift = normalise(shift, lengths, "mean")
    centre = pinned(first + shift)
    squares = reduce(ADD, x, offsets, lambda x, _, c: jnp.square(x - c), centre)
    rounding = jnp.where(jnp.isinf(squares), 0, (first - centre) + shift)  # Of the centre.
    return jnp.maximum(squares - per_row(lengths, x.ndim).astype(x.dtype) * rounding**2, 0)


def _squared_deviations_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x, offsets), lengths = primals, offset_math.lengths(primals[1])
    x = subtract(x, offsets, lax.stop_gradient(take_rows(x, offsets[:-1])), 0)
    x = subtract(x, offsets, normalise(segment_sum(x, offsets), lengths, "mean"), 0)
    dot = where_rows(offset_math.used(offsets, len(x)), tangents[0])
    return squared_deviations(*primals), 2 * segment_sum(x * dot, offsets)


squared_deviations.defjvp(_squared_deviations_jvp)
