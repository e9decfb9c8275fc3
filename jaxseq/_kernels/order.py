"""The one ordering behind top-k, sorting, the maximum and argmax."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import dtypes


def bits_of(x: Array) -> Array:
    """The bit patterns of floats, as signed integers of the same width."""
    return lax.bitcast_convert_type(lax.stop_gradient(x), np.dtype(f"int{8 * x.dtype.itemsize}"))


def order_key(x: Array, *, flip: bool = False) -> Array:
    """Signed integers, of at least 32 bits, that order as `x` does, or the other way if `flip`.

    The two zeros tie, and NaN of either sign ranks above +inf.
    """
    wide = np.int64 if x.dtype.itemsize == 8 else np.int32
    if dtypes.is_inexact(x.dtype):
        if x.dtype.itemsize == 1:  # 8-bit floats differ in how they spell inf and NaN.
            x = x.astype(jnp.float32)
        bits = bits_of(x)
        signed, bits = bits.dtype, bits.astype(wide)
        infinity = int(np.asarray(np.inf, x.dtype).view(signed))
        magnitude = bits & np.iinfo(signed).max
        key = jnp.where(bits < 0, -magnitude, magnitude)
        key = jnp.where(magnitude > infinity, infinity + 1, key)
    elif x.dtype.kind == "u" and x.dtype.itemsize >= 4:
        key = lax.bitcast_convert_type(x, wide) ^ np.iinfo(wide).min
    else:
        key = x.astype(wide)
    return ~key if flip else key


def flip_negatives(bits: Array) -> Array:
    """Maps the bit patterns of floats to integers of the same order, and back."""
    return bits ^ ((bits >> (8 * bits.dtype.itemsize - 1)) & np.iinfo(bits.dtype).max)
