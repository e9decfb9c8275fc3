"""Casting host data to a dtype that JAX supports, and refusing casts that lose information."""

import inspect
import warnings
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxseq._base import dtypes

_LARGE = 2.0**24  # From here on float32 cannot tell whole numbers apart.
_GAP_ERROR = 0.01  # How much rounding may change the gap between two large neighbors.
_CHANCE = 1e-3  # Among scattered floats, far fewer neighbors than this are close by chance.


def warn(message: str) -> None:
    """Warns at the caller's line."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("jaxseq."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


def as_dtype(dtype: Any) -> np.dtype:
    """The dtype that a caller asked for, or with a warning the one that JAX gives instead."""
    result = dtypes.canonical(dtype)
    if result != np.dtype(dtype) and not any(dtype is kind for kind in (int, float, complex)):
        warn(f"dtype {np.dtype(dtype)} needs jax_enable_x64, which is off. Using {result} instead.")
    return result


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


def _rounded_integer(integers: np.ndarray, dtype: np.dtype) -> str:
    with np.errstate(all="ignore"):
        result = integers.astype(dtype).real.astype(np.float64)
        changed = result.astype(integers.dtype) != integers
    if not changed.any():
        return ""
    return f"the integer {integers[changed][0]}, which {dtype} rounds to {result[changed][0]:.0f}"


def _changed_gap(floats: np.ndarray, dtype: np.dtype) -> str:
    """Describes a difference between large values that the cast changes, as in timestamps or ids.

    Any large sample of floats has a few that are close. So a rare changed gap counts only where
    all values are clustered, as timestamps are, or are integers, as ids are.
    """
    is_large = (floats >= _LARGE) | (floats <= -_LARGE)
    if np.count_nonzero(is_large) < 2:
        return ""
    is_large &= np.isfinite(floats)
    by_rows, by_columns = floats[is_large], floats.T[is_large.T]
    if len(distinct := np.unique(by_rows)) < 2:
        return ""
    largest = np.abs(distinct).max()
    are_clustered = distinct[-1] - distinct[0] <= largest * 0.75
    is_strict = are_clustered or (largest < 2.0**53 and not (distinct % 1).any())

    def gaps(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.diff(x), np.diff(x.astype(dtype).astype(np.float64))

    for ordered in (by_rows, by_columns):
        before, after = gaps(ordered)
        changed = np.abs(after - before) > _GAP_ERROR * np.abs(before)
        if changed.mean() > (0 if is_strict else _CHANCE):
            at = changed.argmax()
            return (
                f"{ordered[at]} and {ordered[at + 1]}, whose gap of {abs(before[at]):g} is "
                f"{abs(after[at]):g} in {dtype}"
            )
    if is_strict and (merged := gaps(distinct)[1] == 0).any():
        at = merged.argmax()
        return f"{distinct[at]} and {distinct[at + 1]}, which are one number in {dtype}"
    return ""


def check_rounding(parts: Iterable[np.ndarray], dtype: np.dtype, name: str) -> None:
    """Refuses a cast to `dtype` that rounds an integer, or changes the gaps of large values."""
    if not dtypes.is_inexact(dtype):
        return
    changing = [part for part in parts if part.dtype != dtype and part.size]
    losses = [_rounded_integer(part, dtype) for part in changing if part.dtype.kind in "iu"]
    doubles = [np.atleast_1d(part) for part in changing if part.dtype == np.float64]
    if doubles and jnp.issubdtype(dtype, jnp.floating):
        joined = np.concatenate(doubles) if len(doubles) > 1 else doubles[0]
        losses.append(_changed_gap(joined, dtype))
    if loss := next(filter(None, losses), None):
        raise ValueError(
            f"{name} holds {loss}. Subtract an origin first, keep times and ids as integers, or "
            "turn on jax_enable_x64. To accept the rounding, pass dtype= where there is one, or "
            f"cast first, as in np.asarray(x, np.{dtype})."
        )
