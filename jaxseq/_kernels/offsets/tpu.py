"""`expand` on a TPU, where a prefix sum is far cheaper than a gather of scalars."""

import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base.indexing import pad_rows, put_rows
from jaxseq._base.tracing import platform


@platform.only_if(lambda x, offsets, capacity: x.ndim == 1 and len(x) > 0 and x.dtype.itemsize == 4)
def expand(x: Array, offsets: Array, *, capacity: int) -> Array:
    """Delta decoding of the bit patterns. The deltas wrap around, and so lose nothing."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    deltas = bits - pad_rows(bits, 1, -1)
    zeros = jnp.zeros(capacity, jnp.int32)
    at_starts = put_rows(zeros, offsets[: len(x)], deltas, "add", ordered=True)
    return lax.bitcast_convert_type(jnp.cumsum(at_starts, dtype=jnp.int32), x.dtype)
