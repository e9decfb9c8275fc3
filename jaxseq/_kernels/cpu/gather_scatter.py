"""Moving rows on CPU."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import platform
from jaxseq._base.indexing import iota, per_row, row_size, take_rows, where_rows, within
from jaxseq._kernels import distinct
from jaxseq._kernels.cpu.barrier import stored

_VECTOR, _CACHE = 32, 2**25  # In bytes.


@platform.only_if(lambda x, *_: x.dtype == jnp.float32 and x.ndim > 1 and 48 <= x.shape[-1] <= 64)
def gather(x: Array, fill: Array, index: Array) -> Array:
    """Selects by bits.

    LLVM unrolls the copy of a short row into scalar moves. From 48 numbers on, two integer steps
    on each tip it into vector code, which is three times as fast.
    """
    bits, filler = (lax.bitcast_convert_type(a, jnp.uint32) for a in (take_rows(x, index), fill))
    keep, none = per_row(within(index, len(x)), x.ndim), np.uint32(0)
    kept = jnp.minimum(bits, jnp.where(keep, ~none, none))
    return lax.bitcast_convert_type(kept | jnp.where(keep, none, filler), x.dtype)


def _are_short_and_far_apart(x: Array, fill: Array, index: Array) -> bool:
    vectors, rest = divmod(row_size(x) * x.dtype.itemsize, _VECTOR)
    are_short = x.dtype in (jnp.float32, jnp.float16) and 16 <= row_size(x) < 48 and not rest
    is_large = _CACHE // _VECTOR <= len(x) * vectors < 2**31
    return are_short and is_large and len(index) >= 2**10 and distinct.are_few(len(index), len(x))


@platform.only_if(_are_short_and_far_apart)
def from_large_table(x: Array, fill: Array, index: Array) -> Array:
    """Copies each row as whole vectors, in a pass that does nothing else.

    Every row misses the cache. The fewer instructions it takes, the more misses overlap.
    """
    vectors = x.reshape(-1, _VECTOR // x.dtype.itemsize)
    count = len(vectors) // len(x)
    first = lax.clamp(np.int32(0), index, np.int32(len(x) - 1)) * count
    found = take_rows(vectors, first[:, None] + iota(count)[None])
    return stored(where_rows(within(index, len(x)), found, fill)).reshape(len(index), *x.shape[1:])
