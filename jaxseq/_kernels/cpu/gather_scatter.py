"""Moving rows on CPU."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import platform
from jaxseq._base.indexing import per_row, take_rows, within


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
