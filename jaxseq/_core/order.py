"""The one ordering behind top-k, sorting and argmax."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._core import dtypes


def order_key(x: Array, *, flip: bool = False) -> Array:
    """Signed integers, of at least 32 bits, that order as `x` does, or the other way if `flip`.

    The two zeros tie, and NaN of either sign ranks above +inf.
    """
    wide = np.int64 if x.dtype.itemsize == 8 else np.int32
    if dtypes.is_inexact(x.dtype):
        if x.dtype.itemsize == 1:  # 8-bit floats differ in how they spell inf and NaN.
            x = x.astype(jnp.float32)
        signed = np.dtype(f"int{8 * x.dtype.itemsize}")
        bits = lax.bitcast_convert_type(lax.stop_gradient(x), signed).astype(wide)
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
    """Maps float32 bit patterns to the int32 of the same order, and back."""
    return bits ^ ((bits >> 31) & np.iinfo(np.int32).max)


def highest_key(is_reached: Callable[[Array], Array], like: Array) -> Array:
    """For each element of `like`, the highest key that `is_reached`, found bit by bit."""

    def try_bit(key: Array, bit: Array) -> tuple[Array, None]:
        raised = key + (jnp.ones((), key.dtype) << bit)  # The top bit wraps round to zero.
        return jnp.where(is_reached(raised), raised, key), None

    bits = jnp.arange(8 * like.dtype.itemsize, dtype=like.dtype)
    lowest = jnp.full_like(like, dtypes.limits(like.dtype)[0])
    return lax.scan(try_bit, lowest, bits, reverse=True)[0]
