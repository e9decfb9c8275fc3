"""Offset arithmetic on a TPU, where a prefix sum is far cheaper than a gather of scalars."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import platform
from jaxseq._base.indexing import iota, pad_rows, put_rows


def _can_fill(x: Array, offsets: Array, *, capacity: int) -> bool:
    return x.ndim == 1 and len(x) > 0 and x.dtype.itemsize == 4


@platform.only_if(_can_fill)
def expand(x: Array, offsets: Array, *, capacity: int) -> Array:
    """Sums the steps from each element's bits to the next one's. They wrap, and so lose nothing."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    steps, zeros = bits - pad_rows(bits, 1, -1), jnp.zeros(capacity, jnp.int32)
    placed = put_rows(zeros, offsets[: len(x)], steps, "add", ordered=True)
    return lax.bitcast_convert_type(jnp.cumsum(placed, dtype=jnp.int32), x.dtype)


def ids_and_values(x: Array, offsets: Array, *, capacity: int) -> tuple[Array, Array]:
    """Expands both with one scatter."""
    both = jnp.where(iota(2)[:, None] == 0, iota(len(offsets))[None], pad_rows(x, after=1)[None])
    ids, values = jax.vmap(lambda row: expand(row, offsets, capacity=capacity))(both)
    return ids, values
