"""Result and accumulator dtypes, and the special values of each dtype."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def canonical(dtype: Any) -> np.dtype:
    """The dtype that JAX uses for `dtype` under the current x64 setting."""
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


@functools.cache
def is_inexact(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def is_numeric(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and (dtype.kind in "biu" or is_inexact(dtype))


def is_weak(x: Any) -> bool:
    """Whether `x` is weakly typed, as what is computed from Python's scalars is."""
    return bool(getattr(x, "weak_type", False))


def weaken(x: Array) -> Array:
    weak: Array = lax.convert_element_type_p.bind(
        x, new_dtype=x.dtype, weak_type=True, sharding=None
    )
    return weak


def promote(*operands: Any) -> np.dtype:
    """The common dtype. Ops that mix dtypes by design do so under strict promotion too."""
    with jax.numpy_dtype_promotion("standard"):
        common: np.dtype = jnp.result_type(*operands)
    return common


def sum_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype of `jnp.sum` and `jnp.prod`."""
    if is_inexact(dtype):
        return dtype
    return canonical(np.uint64 if dtype.kind == "u" else np.int64)


def mean_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype of `jnp.mean`."""
    if is_inexact(dtype):
        return dtype
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


def accumulator(dtype: Any) -> np.dtype:
    """float32 for half precision; any other dtype is its own accumulator."""
    dtype = np.dtype(dtype)
    return np.dtype(np.float32) if is_half(dtype) else dtype


def double(dtype: Any) -> np.dtype:
    """float64 or complex128, in which a sum of any length does not drift. Integers are kept."""
    return np.result_type(dtype, np.float64) if is_inexact(dtype) else np.dtype(dtype)


def is_half(dtype: Any) -> bool:
    return is_inexact(dtype) and dtype.itemsize < 4


def widen(x: Array) -> Array:
    """Casts half precision to float32."""
    return x.astype(accumulator(x.dtype))


def as_float(x: Array) -> Array:
    """Casts to the float dtype in which a mean of `x` accumulates."""
    return x.astype(accumulator(mean_dtype(x.dtype)))


def missing(dtype: Any) -> np.ndarray:
    """The fill value of `jnp`'s out-of-range reads: NaN, or an integer that is no valid index."""
    if is_inexact(dtype):
        return np.asarray(np.nan, dtype)
    if not is_numeric(dtype):  # A random key has none.
        return np.asarray(0)
    lowest, highest = limits(dtype)
    return np.asarray(lowest or highest, dtype)


def limits(dtype: Any) -> tuple[Any, Any]:
    """The lowest and highest values of `dtype`."""
    if is_inexact(dtype):
        return -np.inf, np.inf
    if dtype == np.bool_:
        return False, True
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def saturate_to_int32(x: Array) -> Array:
    """Casts integers so that an out-of-range index stays out of range."""
    low, high = limits(x.dtype)
    bounds = np.asarray([max(low, -(2**31)), min(high, 2**31 - 1)], x.dtype)
    return jnp.clip(x, bounds[0], bounds[1]).astype(jnp.int32)


def promote_to_float(*arrays: Array) -> np.dtype:
    """Their common dtype, or for integers that of their mean."""
    return mean_dtype(promote(*arrays))


def pool_dtype(dtype: np.dtype, mode: str) -> np.dtype:
    """The dtype of a reduction in one of the modes of `pool`."""
    if mode == "sum":
        return sum_dtype(dtype)
    return mean_dtype(dtype) if mode in ("mean", "sqrt") else dtype


def is_algorithm(precision: Any) -> bool:
    """Whether `precision`, or else the default, is an algorithm, which only `dot_general` obeys."""
    precision = precision or jax.default_matmul_precision.value
    is_object = isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
    return is_object or precision in lax.DotAlgorithmPreset.__members__
