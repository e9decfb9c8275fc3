"""Argument checks: shapes and dtypes always, values whenever they are concrete."""

import functools
import operator
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxseq._core import dtypes

Values: TypeAlias = ArrayLike | Sequence[Any]
"""An array, or anything that NumPy turns into one."""

# One below the int32 maximum, so that "capacity + 1" can mark an invalid batch.
MAX_SIZE = 2**31 - 2


def concrete(x: Any) -> np.ndarray | None:
    """Returns the value of `x` on the host, or None while it is traced."""
    if isinstance(x, jax.core.Tracer):
        x = x.to_concrete_value()
        if x is None:
            return None
    return np.asarray(x)


def describe(x: Any) -> str:
    """Names what arrived, for an error message."""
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


def as_size(value: Any, name: str, minimum: int = 0) -> int:
    """Returns a static size."""
    size = as_int(value, name)
    if size < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {size}.")
    return check_size(size, name)


def as_axis(axis: Any, ndim: int, name: str) -> int:
    """Returns `axis` of the array called `name`, counted from the front."""
    number = as_int(axis, "axis")
    if not -ndim <= number < ndim:
        raise ValueError(f"axis {number} is out of range: {name} has {ndim} axes.")
    return number % ndim


def as_choice(value: Any, name: str, choices: Sequence[str]) -> str:
    """Returns the one of `choices` that `value` spells, in any letter case."""
    if not isinstance(value, str) or value.lower() not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value.lower()


def _holds_tracer(x: Any) -> bool:
    return isinstance(x, list | tuple) and any(
        isinstance(item, jax.core.Tracer) or _holds_tracer(item) for item in x
    )


def from_tensor(x: Any) -> Any:
    """Copies a torch tensor to NumPy, bfloat16 included. Anything else passes through."""
    torch = sys.modules.get("torch")  # Whoever has a tensor has imported it.
    if torch is None or not isinstance(x, torch.Tensor):
        return x
    tensor = x.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(jnp.bfloat16).copy()
    return tensor.numpy().copy()


def as_numpy(x: Any, name: str) -> np.ndarray:
    """Returns host data as a numeric NumPy array, in the dtype that it came in."""
    try:
        array = np.asarray(from_tensor(x))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be a rectangular array, got {describe(x)} that is not: {error}"
        ) from error
    if not dtypes.is_numeric(array.dtype):
        raise TypeError(
            f"{name} must hold booleans or numbers of at most 64 bits, "
            f"got {describe(x)} with dtype {array.dtype}."
        )
    for size in array.shape:
        check_size(size, f"An axis of {name}")
    return array


def cast_exactly(array: np.ndarray, dtype: Any, name: str) -> np.ndarray:
    """Casts on the host. Floats may round, but nothing may wrap, truncate or overflow."""
    dtype = np.dtype(dtype)
    if array.dtype == dtype:
        return array
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise TypeError(f"{name} is complex, which {dtype} cannot hold.")
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        lost = np.isinf(cast) & np.isfinite(array) if dtypes.is_inexact(dtype) else cast != array
    if lost.any():
        wide = " (64 bits need jax_enable_x64)" if array.dtype.itemsize == 8 else ""
        raise ValueError(
            f"{name} holds {array[lost].flat[0]}, which {dtype} cannot hold. "
            f"Change the value or use a dtype that can{wide}."
        )
    return cast


def as_array(x: Any, name: str) -> Array:
    """Returns `x` in a dtype that JAX keeps. Host data stays on the host for `jit` to move."""
    if isinstance(x, jax.Array):
        if x.ndim and max(x.shape) > MAX_SIZE:
            check_size(max(x.shape), f"An axis of {name}")
        return x
    if _holds_tracer(x):
        return jnp.asarray(x)
    array = as_numpy(x, name)
    return cast_exactly(array, dtypes.canonical(array.dtype), name)  # type: ignore[return-value]


def on_device(x: Array | np.ndarray) -> Array:
    """Moves host data to the device. Under `jit` it stays concrete, and so checkable."""
    if isinstance(x, jax.Array):
        return x
    with jax.ensure_compile_time_eval():
        return jax.device_put(x)  # type: ignore[no-any-return]


def as_indices(x: Any, name: str, ndim: int | None = None) -> Array:
    """Returns lengths, offsets or indices as int32. Traced ones saturate instead of wrapping."""
    if isinstance(x, jax.Array):
        array: Any = as_array(x, name)
    elif type(x) is int and abs(x) <= MAX_SIZE:
        array = np.asarray(x, np.int32)
    elif _holds_tracer(x):
        array = jnp.stack([as_indices(item, name) for item in x])
    else:
        array = as_numpy(x, name)
        if array.size == 0:  # An empty list is float64 to NumPy.
            array = array.astype(np.int32)
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, got dtype {array.dtype}. Cast it to int32.")
    if ndim is not None and array.ndim != ndim:
        wanted = f"{ndim}-D" if ndim else "a scalar"
        raise ValueError(f"{name} must be {wanted}, got shape {array.shape}.")
    if array.dtype == np.int32:
        return array  # type: ignore[no-any-return]
    host = concrete(array)
    if host is None:
        return dtypes.saturate_to_int32(array)
    indices = host.astype(np.int32)
    if host.dtype.itemsize >= 4 and (indices != host).any():
        raise ValueError(
            f"{name} holds {host[indices != host].flat[0]}, which does not fit in int32, the type "
            "of all jaxseq indices. Split the data into smaller batches."
        )
    return indices  # type: ignore[return-value]


def check_range(
    index: Array, stop: int, name: str, fix: str, error: type[Exception] = IndexError
) -> None:
    """Raises unless a concrete `index` lies in `[0, stop)`."""
    host = concrete(index)
    if host is None or not np.count_nonzero((host < 0) | (host >= stop)):
        return
    outside = host[(host < 0) | (host >= stop)].flat[0]
    wraps = " Negative indices do not wrap." if outside < 0 and error is IndexError else ""
    raise error(f"{name} holds {outside}, out of the range [0, {max(stop, 0)}).{wraps} {fix}")


def check_counts(counts: np.ndarray, name: str) -> None:
    if np.count_nonzero(counts < 0):
        raise ValueError(f"{name} must not be negative, got {counts.min()}.")


def as_counts(x: Any, name: str, ndim: int | None = 1) -> Array:
    """Returns int32 lengths or counts, refusing concrete negative ones."""
    counts = as_indices(x, name, ndim)
    if (host := concrete(counts)) is not None:
        check_counts(host, name)
    return counts


def fit(needed: int | None, given: Any, name: str, unit: str = "slots") -> int:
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
    """Spells out a `capacity` option as one entry for each level, outermost first."""
    if capacity is None:
        return [None] * depth
    given = list(capacity) if isinstance(capacity, list | tuple) else [capacity]
    if len(given) != depth:
        raise ValueError(
            f"capacity must have one entry for each of the {depth} levels, outermost first; "
            f"got {capacity!r}."
        )
    return given


@functools.lru_cache(maxsize=256)
def _constant(spelling: str, value: float, dtype: Any, name: str) -> np.ndarray:
    """Cached, as it would dominate an eager call's checks. The spelling tells -0.0 from 0."""
    return cast_exactly(as_numpy(value, name), dtype, name)


def as_fill(value: Any, dtype: Any, name: str, row: tuple[int, ...] = ()) -> Array:
    """Returns an `empty` or `fill` in `dtype`: a scalar, or something that broadcasts to `row`."""
    if type(value) in (int, float):
        return _constant(repr(value), value, dtype, name)  # type: ignore[return-value]
    if isinstance(value, jax.core.Tracer):
        if dtypes.is_inexact(value.dtype) and not dtypes.is_inexact(dtype):
            raise TypeError(f"{name} has dtype {value.dtype}, which {dtype} cannot hold. Cast it.")
        fill: Any = value.astype(dtype)
    else:
        fill = cast_exactly(as_numpy(value, name), dtype, name)
    trailing = zip(fill.shape[::-1], row[::-1], strict=False)
    if fill.ndim > len(row) or any(have not in (1, want) for have, want in trailing):
        wanted = f"a scalar or a row of shape {row}" if row else "a scalar"
        raise ValueError(f"{name} must be {wanted}, got shape {fill.shape}.")
    return fill  # type: ignore[no-any-return]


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
