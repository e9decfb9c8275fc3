"""Casting host data to a dtype that JAX keeps, and saying so when that costs something."""

import inspect
import warnings
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxseq._base import dtypes

_LARGE = 2.0**24  # From here on float32 cannot tell whole numbers apart.


def warn(message: str) -> None:
    """Warns at the caller's line."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("jaxseq."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


def as_dtype(dtype: Any) -> np.dtype:
    """The dtype that a caller asked for, or with a warning the one that JAX gives instead."""
    kept = dtypes.canonical(dtype)
    if kept != np.dtype(dtype) and not any(dtype is kind for kind in (int, float, complex)):
        warn(f"dtype {np.dtype(dtype)} needs jax_enable_x64, which is off. Using {kept} instead.")
    return kept


def cast_exactly(array: np.ndarray, dtype: Any, name: str) -> np.ndarray:
    """Casts on the host. Floats may round, but nothing may wrap, truncate or overflow."""
    dtype = np.dtype(dtype)
    if array.dtype == dtype:
        return array
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise TypeError(f"{name} is complex, which {dtype} cannot hold.")
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        lost = (
            np.isinf(result) & np.isfinite(array) if dtypes.is_inexact(dtype) else result != array
        )
    if lost.any():
        wide = " (64 bits need jax_enable_x64)" if array.dtype.itemsize == 8 else ""
        raise ValueError(
            f"{name} holds {array[lost].flat[0]}, which {dtype} cannot hold. "
            f"Change the value or use a dtype that can{wide}."
        )
    return result


def _rounded(integers: np.ndarray, dtype: np.dtype) -> str:
    with np.errstate(all="ignore"):
        result = integers.astype(dtype).real.astype(np.float64)
        changed = result.astype(integers.dtype) != integers
    if not changed.any():
        return ""
    return (
        f"holds the integer {integers[changed][0]}, which {dtype} rounds to "
        f"{result[changed][0]:.0f}. Keep integers apart from floats, subtract an origin, or use a "
        "wider dtype (64 bits need jax_enable_x64)."
    )


def _merged(floats: np.ndarray, dtype: np.dtype) -> str:
    """Looks for the readings of a clock, which lie close together, and for ids, which are whole.

    Among enough other large floats some will merge as well, and nobody minds.
    """
    large = floats[(floats >= _LARGE) | (floats <= -_LARGE)]
    if len(large) < 2 or len(large := np.unique(large[np.isfinite(large)])) < 2:
        return ""
    are_close = large[-1] - large[0] <= np.abs(large).max() * 0.75
    are_whole = np.abs(large).max() < 2.0**53 and not (large % 1).any()
    narrow = large.astype(dtype)
    (merged,) = np.nonzero(narrow[1:] == narrow[:-1])
    if not len(merged) or not (are_close or are_whole):
        return ""
    first, second = large[merged[0] :][:2]
    return (
        f"holds {first} and {second}, which are one number in {dtype}. Subtract an origin first, "
        "or keep float64 with jax_enable_x64."
    )


def warn_if_blurred(parts: Iterable[np.ndarray], dtype: np.dtype, name: str) -> bool:
    """Warns once if casting to `dtype` rounds an integer or merges large values. Says if it did."""
    if not dtypes.is_inexact(dtype):
        return False
    changing = [part for part in parts if part.dtype != dtype and part.size]
    losses = [_rounded(part, dtype) for part in changing if part.dtype.kind in "iu"]
    doubles = [part.ravel() for part in changing if part.dtype == np.float64]
    if doubles and jnp.issubdtype(dtype, jnp.floating):
        losses.append(_merged(np.concatenate(doubles), dtype))
    if loss := next(filter(None, losses), None):
        warn(f"{name} {loss}")
    return bool(loss)
