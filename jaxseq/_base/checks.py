"""Argument checks: shapes, dtypes and options always, values whenever they are concrete."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

# One below the int32 maximum, so that "capacity + 1" can mark an invalid batch.
MAX_SIZE = 2**31 - 2
MAX_LEVELS = 32


def concrete(x: Any) -> np.ndarray | None:
    """Returns the value of `x` on the host, or None while it is traced."""
    if isinstance(x, jax.core.Tracer):
        x = x.to_concrete_value()
        if x is None:
            return None
    # An explicit transfer, which `jax.transfer_guard` allows.
    is_guarded = isinstance(x, jax.Array) and jax.transfer_guard_device_to_host.value
    return np.asarray(jax.device_get(x) if is_guarded else x)


def describe(x: Any) -> str:
    """Describes a value, for an error message."""
    if isinstance(x, jax.Array | np.ndarray):
        return f"an array of shape {x.shape} and dtype {x.dtype}"
    return f"a {type(x).__name__}"


def check_size(size: int, name: str) -> int:
    """Refuses a size that int32 offsets cannot address."""
    if size > MAX_SIZE:
        raise ValueError(
            f"{name} is {size}, but jaxseq indexes with int32 and allows at most {MAX_SIZE}. "
            "Split the data into smaller batches."
        )
    return size


def check_levels(depth: int, name: str) -> int:
    """Refuses nesting that would exhaust Python's stack."""
    if depth > MAX_LEVELS:
        raise ValueError(
            f"{name} is {depth}, but jaxseq allows at most {MAX_LEVELS} levels. Join some of them."
        )
    return depth


def as_int(value: Any, name: str) -> int:
    """Returns a static integer option."""
    if type(value) is int:
        return value
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} must be a static Python int, but it is traced. "
            "Close over it or list it in static_argnames."
        )
    if isinstance(value, bool) or not hasattr(value, "__index__") or np.ndim(value):
        raise TypeError(f"{name} must be an int, got {value!r}.")
    return operator.index(value)


def as_int32(value: Any, name: str) -> int:
    """Returns a static integer option that takes part in arithmetic on indices."""
    number = as_int(value, name)
    if not -(2**31) <= number < 2**31:
        raise ValueError(
            f"{name} is {number}, which does not fit in int32, the type of all jaxseq indices. "
            f"Use a value from {-(2**31)} to {2**31 - 1}."
        )
    return number


def as_start(start: Any, size: int) -> int:
    """Returns where a window of `size` slots begins, relative to the slot that it belongs to."""
    first = as_int32(start, "start")
    as_int32(first + max(size - 1, 0), "The window's end")
    return first


def as_size(value: Any, name: str, minimum: int = 0) -> int:
    """Returns a static size."""
    size = as_int(value, name)
    if size < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {size}.")
    return check_size(size, name)


def as_sides(value: Any, name: str, others: str = "an int") -> tuple[int, int]:
    """Returns static sizes `(left, right)`, which may be given as one for both."""
    sides = list(value) if np.iterable(value) and not isinstance(value, str) else [value] * 2
    if len(sides) != 2:
        raise ValueError(f"{name} must be {others} or (left, right), got {value!r}.")
    return as_size(sides[0], name), as_size(sides[1], name)


def as_axis(axis: Any, ndim: int, name: str) -> int:
    """Returns `axis` of the array called `name`, counted from the front."""
    number = as_int(axis, "axis")
    if not -ndim <= number < ndim:
        raise ValueError(f"axis {number} is out of range: {name} has {ndim} axes.")
    return number % ndim


def as_choice(value: Any, name: str, choices: Sequence[str]) -> str:
    """Returns the one of `choices` that `value` names, ignoring case."""
    if not isinstance(value, str) or value.lower() not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value.lower()


def resolve_size(needed: int | None, given: Any, name: str, unit: str = "slots") -> int:
    """Returns the size option `name`: by default the `needed` size, which is None while traced."""
    if given is None:
        if needed is None:
            raise TypeError(f"{name}= is required here, as the size depends on traced values.")
        return check_size(int(needed), f"The number of {unit} needed")
    size = as_size(given, name)
    if needed is not None and needed > size:
        raise ValueError(f"{name} is {size}, but {needed} {unit} are needed. Raise {name}.")
    return size


def per_level(capacity: Any, depth: int) -> list[Any]:
    """Expands a `capacity` option to one entry for each level, outermost first."""
    if capacity is None:
        return [None] * depth
    given = list(capacity) if isinstance(capacity, list | tuple) else [capacity]
    if len(given) != depth:
        raise ValueError(
            f"capacity must have one entry for each of the {depth} levels, outermost first; "
            f"got {capacity!r}."
        )
    return given


def check_range(index: Array | np.ndarray, stop: int, name: str, fix: str) -> None:
    """Raises `IndexError` unless a concrete `index` lies in `[0, stop)`."""
    host = concrete(index)
    if host is None or not np.count_nonzero((host < 0) | (host >= stop)):
        return
    outside = host[(host < 0) | (host >= stop)].flat[0]
    wraps = " Negative indices do not wrap." if outside < 0 else ""
    raise IndexError(f"{name} holds {outside}, out of the range [0, {max(stop, 0)}).{wraps} {fix}")


def check_counts(counts: np.ndarray, name: str) -> None:
    if np.count_nonzero(counts < 0):
        raise ValueError(f"{name} must not be negative, got {counts.min()}.")


def check_real(dtype: Any, name: str) -> None:
    """Refuses complex numbers, which have no order."""
    if dtype.kind == "c":
        raise TypeError(f"{name} must be real, got {dtype}. Take its abs or real part first.")


def check_same_dtype(target: Any, target_name: str, source: Any, source_name: str) -> None:
    """Refuses a write that would cast."""
    if source.dtype != target.dtype:
        raise TypeError(
            f"{source_name} has dtype {source.dtype} but {target_name} has dtype {target.dtype}. "
            "Nothing is cast silently: use astype on one of them."
        )


def as_shape(shape: Any, name: str = "shape") -> tuple[int, ...]:
    """Returns a static shape, which may be given as one number."""
    return tuple(as_size(extent, name) for extent in (shape if np.iterable(shape) else [shape]))
