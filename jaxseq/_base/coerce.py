"""Turning what a caller passed into arrays, with nothing lost or wrapped on the way."""

import functools
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxseq._base import dtypes
from jaxseq._base.checks import (
    MAX_LEVELS,
    MAX_SIZE,
    as_int32,
    check_counts,
    check_size,
    concrete,
    describe,
)

Values: TypeAlias = ArrayLike | Sequence[Any]
"""An array, or anything that NumPy turns into one."""

_MAX_DEPTH = MAX_LEVELS + 32  # Lists may hold the levels, and the trailing axes too.


def leaf_types(x: Any, name: str, depth: int = 0) -> set[type]:
    """The types inside nested lists. Refuses a list that contains itself, on which NumPy hangs."""
    if not isinstance(x, list | tuple):
        return {type(x)}
    if depth > _MAX_DEPTH:
        raise ValueError(
            f"{name} contains itself, or nests lists over {_MAX_DEPTH} deep. jaxseq allows at most "
            f"{MAX_LEVELS} levels."
        )
    found = set(map(type, x))
    if any(issubclass(kind, list | tuple) for kind in found):
        return set().union(*(leaf_types(item, name, depth + 1) for item in x))
    return found


def _holds_tracer(x: Any, name: str) -> bool:
    return any(issubclass(kind, jax.core.Tracer) for kind in leaf_types(x, name))


def _as_operand(host: np.ndarray) -> Array:
    """Host data stays on the host for `jit` to move, which is faster than moving it first."""
    return cast(Array, host)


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
    """Host data as a numeric NumPy array in its own dtype. Lists must pass `leaf_types` first."""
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


def as_array(x: Any, name: str) -> Array:
    """Returns `x` in a dtype that JAX keeps.

    Host data is copied. JAX may share a NumPy buffer, or read it after the call has returned, and
    the caller is free to change it by then.
    """
    if isinstance(x, jax.Array):
        if x.ndim and max(x.shape) > MAX_SIZE:
            check_size(max(x.shape), f"An axis of {name}")
        return x
    if _holds_tracer(x, name):
        return jnp.asarray(x)
    array = as_numpy(x, name)
    kept = cast_exactly(array, dtypes.canonical(array.dtype), name)
    return _as_operand(kept.copy() if kept is array else kept)


def on_device(x: Array | np.ndarray) -> Array:
    """Moves host data that nobody else holds. Under `jit` it stays concrete, and so checkable."""
    if isinstance(x, jax.Array):
        return x
    with jax.ensure_compile_time_eval():
        return cast(Array, jax.device_put(x))


def as_indices(x: Any, name: str, ndim: int | None = None) -> Array:
    """Returns lengths, offsets or indices as int32. Traced ones saturate instead of wrapping.

    Host data is copied, as in `as_array`.
    """
    if isinstance(x, jax.Array):
        array: Array | np.ndarray = as_array(x, name)
    elif type(x) is int:
        array = np.asarray(as_int32(x, name), np.int32)
    elif _holds_tracer(x, name):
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
    if isinstance(array, jax.Array) and array.dtype == np.int32:
        return array
    host = concrete(array)
    if host is None:
        return dtypes.saturate_to_int32(jnp.asarray(array))
    indices = host.astype(np.int32)
    if not np.can_cast(host.dtype, np.int32) and (indices != host).any():
        raise ValueError(
            f"{name} holds {host[indices != host].flat[0]}, which does not fit in int32, the type "
            "of all jaxseq indices. Split the data into smaller batches."
        )
    return _as_operand(indices)


def as_counts(x: Any, name: str, ndim: int | None = 1) -> Array:
    """Returns int32 lengths or counts, refusing concrete negative ones."""
    counts = as_indices(x, name, ndim)
    if (host := concrete(counts)) is not None:
        check_counts(host, name)
    return counts


@functools.lru_cache(maxsize=256)
def _constant(spelling: str, value: float, dtype: Any, name: str) -> np.ndarray:
    """Cached, as it would dominate an eager call's checks. The spelling tells -0.0 from 0."""
    return cast_exactly(as_numpy(value, name), dtype, name)


def as_fill(value: Any, dtype: Any, name: str, row: tuple[int, ...] = ()) -> Array:
    """Returns an `empty` or `fill` in `dtype`: a scalar, or something that broadcasts to `row`."""
    if type(value) in (int, float):
        return _as_operand(_constant(repr(value), value, dtype, name))
    if isinstance(value, jax.core.Tracer):
        if dtypes.is_inexact(value.dtype) and not dtypes.is_inexact(dtype):
            raise TypeError(f"{name} has dtype {value.dtype}, which {dtype} cannot hold. Cast it.")
        fill: Array = value.astype(dtype)
    else:
        leaf_types(value, name)
        fill = _as_operand(cast_exactly(as_numpy(value, name), dtype, name).copy())
    trailing = zip(fill.shape[::-1], row[::-1], strict=False)
    if fill.ndim > len(row) or any(have not in (1, want) for have, want in trailing):
        wanted = f"a scalar or a row of shape {row}" if row else "a scalar"
        raise ValueError(f"{name} must be {wanted}, got shape {fill.shape}.")
    return fill
