"""The total order behind top-k, sorting and extremes, and exact comparison of mixed dtypes."""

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
        if x.dtype.itemsize == 1:  # 8-bit floats differ in how they encode inf and NaN.
            x = x.astype(jnp.float32)
        bits = bits_of(x)
        signed, bits = bits.dtype, bits.astype(wide)
        infinity = int(np.asarray(np.inf, x.dtype).view(signed))
        # From sign and magnitude to two's complement, which has one zero.
        magnitude = bits & np.iinfo(signed).max
        key = jnp.where(bits < 0, -magnitude, magnitude)
        key = jnp.where(magnitude > infinity, infinity + 1, key)
    elif x.dtype.kind == "u" and x.dtype.itemsize >= 4:
        key = lax.bitcast_convert_type(x, wide) ^ np.iinfo(wide).min  # Zero becomes the lowest.
    else:
        key = x.astype(wide)
    return ~key if flip else key


def flip_negatives(bits: Array) -> Array:
    """Maps the bit patterns of floats to integers of the same order, and back.

    A negative float falls as its magnitude grows, so its bits but the sign are inverted.
    """
    return bits ^ ((bits >> (8 * bits.dtype.itemsize - 1)) & np.iinfo(bits.dtype).max)


def is_mixed(a: np.dtype, b: np.dtype) -> bool:
    """Whether the common dtype of `a` and `b` may round or wrap the integers in one of them."""
    kinds = {a.kind, b.kind}
    return len(kinds) == 2 and bool(kinds & set("iu")) and not kinds & set("bc")


def is_wide_integer(dtype: np.dtype) -> bool:
    """Whether the float of the same width rounds some of its values."""
    return dtype.kind in "iu" and dtype.itemsize >= 4


def split_exactly(x: Array, dtype: np.dtype) -> tuple[Array, Array]:
    """Two floats that add up to `x` exactly. The second is the low 16 bits of a wide integer."""
    low = lax.rem(x, np.asarray(2**16, x.dtype)) if is_wide_integer(x.dtype) else jnp.zeros_like(x)
    high = x - low if is_wide_integer(x.dtype) else x
    return high.astype(dtype), low.astype(dtype)


def difference(a: Array, b: Array) -> Array:
    """`a - b` in floats, for any real dtypes. No operand is rounded first, so the sign is exact."""
    dtype = np.dtype(np.float64 if 8 in (a.dtype.itemsize, b.dtype.itemsize) else np.float32)
    a_high, a_low = split_exactly(a, dtype)
    b_high, b_low = split_exactly(b, dtype)
    return (a_high - b_high) + (a_low - b_low)
