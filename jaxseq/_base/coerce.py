"""Converting a caller's arguments to arrays, without loss or wraparound."""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxseq._base import dtypes
from jaxseq._base.checks import MAX_SIZE, as_int32, check_counts, check_size, concrete
from jaxseq._base.host_arrays import as_numpy, integers_among, leaf_types
from jaxseq._base.narrowing import cast_exactly, check_rounding
from jaxseq._base.tracing.transforms import Tree

Values: TypeAlias = ArrayLike | Sequence[Any]
"""An array, or anything that NumPy turns into one."""


def _holds_tracer(x: Any, name: str) -> bool:
    return any(issubclass(kind, jax.core.Tracer) for kind in leaf_types(x, name))


def _as_operand(host: np.ndarray) -> Array:
    """Host data stays on the host for `jit` to move, which is faster than moving it first."""
    return cast(Array, host)


def as_array(x: Any, name: str, copy: bool = True) -> Array:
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
    narrowed = cast_exactly(array, dtypes.canonical(array.dtype), name)
    if narrowed is not array or type(x) is not np.ndarray:
        check_rounding([*integers_among([x], narrowed), array], narrowed.dtype, name)
    return _as_operand(narrowed.copy() if copy and narrowed is array else narrowed)


def is_on_host(x: Any) -> bool:
    """Whether NumPy can read `x` where it is."""
    if isinstance(x, jax.core.Tracer) or not dtypes.is_numeric(x.dtype):
        return False
    return isinstance(x, np.ndarray) or [d.platform for d in x.devices()] == ["cpu"]


def on_device(x: Array | np.ndarray, like: Any = None) -> Array:
    """Moves host data that nobody else holds. Under `jit` it stays concrete, and so checkable.

    It gets the weak type of `like`, and its device if it is committed to a single one.
    """
    if isinstance(x, jax.Array):
        return x
    is_placed = isinstance(like, jax.Array) and not isinstance(like, jax.core.Tracer)
    device, *others = like.devices() if is_placed and like.committed else [None]
    with jax.ensure_compile_time_eval():
        if dtypes.is_weak(like) and like.dtype == x.dtype:
            x = _weakly_typed(x)
        return cast(Array, jax.device_put(x, None if others else device))


def _weakly_typed(x: np.ndarray) -> Any:
    """Unpickles `x` as a weakly typed array. A cast to one would compile for every shape."""
    unpickle, (*_, weak_state) = jax.device_put(0.0).__reduce__()
    # In jax 0.10 only a copy is weak to the cache of `jit` too. The original would poison it.
    return jax.device_put(unpickle(*x.__reduce__(), weak_state), may_alias=False)


def explicitly_moved(tree: Tree) -> Tree:
    """Under `jax.transfer_guard`, `jit` may not move host data itself."""
    if not jax.transfer_guard_host_to_device.value:
        return tree
    return cast(Tree, jax.tree.map(on_device, tree))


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
    if array.dtype == bool:
        raise TypeError(
            f"{name} must hold integers, got booleans. To select by a mask write r[mask]; for the "
            "indices where it is true use nonzero."
        )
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
def _constant(text: str, value: float, dtype: Any, name: str) -> np.ndarray:
    """Cached, as it would dominate an eager call's checks. `text` tells -0.0 from 0."""
    return cast_exactly(as_numpy(value, name), dtype, name)


def as_fill(value: Any, dtype: Any, name: str, row: tuple[int, ...] = ()) -> Array:
    """Returns an `empty` or `fill` in `dtype`: a scalar, or something that broadcasts to `row`."""
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        raise TypeError(f"No random key can stand for {name}. Pass r.map(jax.random.key_data).")
    if type(value) in (int, float):
        return _as_operand(_constant(repr(value), value, dtype, name))
    if isinstance(value, jax.core.Tracer):
        if dtypes.is_inexact(value.dtype) and not dtypes.is_inexact(dtype):
            raise TypeError(f"{name} has dtype {value.dtype}, which {dtype} cannot hold. Cast it.")
        fill: Array = value.astype(dtype)
    else:
        fill = _as_operand(cast_exactly(as_numpy(value, name), dtype, name).copy())
    trailing = zip(fill.shape[::-1], row[::-1], strict=False)
    if fill.ndim > len(row) or any(have not in (1, want) for have, want in trailing):
        wanted = f"a scalar or a row of shape {row}" if row else "a scalar"
        raise ValueError(f"{name} must be {wanted}, got shape {fill.shape}.")
    return fill
