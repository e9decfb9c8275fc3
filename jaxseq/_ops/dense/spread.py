"""Reading and writing slices by index: along any axis of an array, or within each sequence."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks, coerce, dtypes
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import first_true, in_range, iota, row_size, where_rows
from jaxseq._base.tracing.transforms import check_replicated
from jaxseq._core import local_indices, unpacking
from jaxseq._core.concrete import host_values, is_empty
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, V, repack, unpack, unpack_together
from jaxseq._core.roles import PerSlot, Resized, Shared
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.embedding import table_rows
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.scatter import gather_scatter

_WRITES: dict[str, Callable[[Array, Array, Array], Array]] = {
    "set": gather_scatter.scatter_last,
    "add": gather_scatter.scatter_add,
    "max": functools.partial(gather_scatter.scatter_extreme, mode="max"),
    "min": functools.partial(gather_scatter.scatter_extreme, mode="min"),
}


def _run_shape(shape: tuple[int, ...], run: int) -> tuple[int, ...]:
    if run == 1:
        return shape
    return (*shape[:-1], math.prod(shape[-1:]) * run)


def _expand_runs(index: Array, run: int) -> Array:
    """Every index in the runs. One that overflows turns negative, and so stays out of range."""
    return (index.reshape(-1, 1) + iota(run)[None]).reshape(_run_shape(index.shape, run))


def _check_runs(index: Array | np.ndarray, size: int, run: int, name: str, fix: str) -> None:
    runs = f" and each run takes {run}" if run > 1 else ""
    checks.check_range(index, size - run + 1, name, f"The axis has {size} slices{runs}. {fix}")


def _on_axis(axis: int, fn: Callable[..., Array], *arrays: Array) -> Array:
    """Applies a function of leading axes to `axis`. Mapping, unlike a transpose, copies nothing."""
    for _ in range(axis):
        fn = jax.vmap(fn)
    return fn(*arrays)


@op
def _gather(
    x: Shared[Array],
    index: Shared[Array],
    fill: Shared[Array],
    *,
    axis: int,
    run: int,
    axis_name: Hashable,
) -> Shared[Array]:
    indices = _expand_runs(index, run)

    def read(x: Array) -> Array:
        if axis_name is None:
            return gather_scatter.gather(x, indices, fill)
        is_inside = in_range(indices, table_rows.count_rows(len(x), axis_name))
        return where_rows(is_inside, table_rows.read(x, indices, axis_name), fill)

    return _on_axis(axis, read, x)


@op(cost=1)
def _gather_slots(
    index: Ragged, x: Shared[Array], fill: Shared[Array], *, run: int, axis_name: Hashable
) -> PerSlot[Array]:
    ids = index.values[:, None] if run > 1 and index.values.ndim == 1 else index.values
    rows: Array = _gather(x, ids, fill, axis=0, run=run, axis_name=axis_name)
    return offset_math.mask_tail(rows, index.offsets)


def _refuse_options(op: str, **is_set: bool) -> None:
    for name in (name for name in is_set if is_set[name]):
        raise ValueError(f"{op} indexes a Ragged within each sequence, and takes no {name} there.")


@op(cost=2, moves=True)
def _gather_within(index: Ragged, x: Ragged, fill: Shared[Array]) -> PerSlot[Array]:
    source = materialize(local_indices.to_slots(index, x))
    return where_rows(source >= 0, gather_scatter.gather(x.values, source, fill))


def _gather_batch(r: Ragged[Any], index: Any, fill: Any) -> Ragged[Any]:
    values, levels = unpack(r, "x")
    if not isinstance(index, Ragged):
        raise TypeError(
            f"A Ragged x needs a Ragged index, got {checks.describe(index)}. For one position in "
            "each sequence use take_along, for whole sequences take, and for slots x.values."
        )
    index = local_indices.as_index(index, "index", levels, "x")
    if fill is None:
        local_indices.check_range(index, levels, "index", "Pass fill= to allow that.")
    fill = coerce.as_fill(
        dtypes.missing(values.dtype) if fill is None else fill, values.dtype, "fill"
    )
    return _gather_within(index, r, fill)


@overload
def gather(x: Ragged[V], index: Ragged[V], *, fill: Values | None = None) -> Ragged[V]: ...
@overload
def gather(
    x: Values,
    index: Ragged[V],
    *,
    axis: int = 0,
    run: int = 1,
    fill: Values | None = None,
    axis_name: Hashable = None,
) -> Ragged[V]: ...
@overload
def gather(
    x: Values,
    index: Values,
    *,
    axis: int = 0,
    run: int = 1,
    fill: Values | None = None,
    axis_name: Hashable = None,
) -> Array: ...
def gather(
    x: Values | Ragged[Any],
    index: Values | Ragged[Any],
    *,
    axis: int = 0,
    run: int = 1,
    fill: Values | None = None,
    axis_name: Hashable = None,
) -> Array | Ragged[Any]:
    """Reads `run` consecutive slices of `x` at each index. The transpose of an adding `spread`.

    Args:
        x: Any array. Or a `Ragged`, whose sequence `i` is indexed by sequence `i` of `index`: each
            index then counts within its own sequence, and reads a whole row.
        index: Integers of any shape, or a `Ragged` of them. Negative ones do not wrap.
        axis: The axis of `x` to index; 0 for a `Ragged` index.
        run: How many consecutive slices each index reads.
        fill: A scalar for indices out of range. Without it they are an error or, when traced, NaN.
        axis_name: Under `shard_map`, a mesh axis over which `axis` is sharded. `index` then counts
            in the whole array, and it and the result are the same on all devices.

    Returns:
        `x` with `axis` replaced by `index.shape`, whose last extent is multiplied by `run`. A
        `Ragged` index gives a `Ragged` with its offsets, where a run of each scalar is a new axis.

    Example:
        >>> js.gather(jnp.array([10, 11, 12, 13]), [2, 0, 3], run=2, fill=-1)
        Array([12, 13, 10, 11, 13, -1], dtype=int32)
        >>> js.gather(jnp.array([10, 11, 12, 13]), js.from_list([[3, 0], [1]]))
        Ragged([[13, 10], [11]], dtype=int32, capacity=3)
        >>> js.gather(js.from_list([[10, 11], [12]]), js.from_list([[1, -1], [0]]), fill=0)
        Ragged([[11, 0], [12]], dtype=int32, capacity=3)
    """
    if isinstance(x, Ragged):
        _refuse_options("gather", axis=axis != 0, run=run != 1, axis_name=axis_name is not None)
        return _gather_batch(x, index, fill)
    x = coerce.as_array(x, "x")
    axis, run = checks.as_axis(axis, x.ndim, "x"), checks.as_size(run, "run", minimum=1)
    ids: Any
    ids, levels = unpack(index, "index") if isinstance(index, Ragged) else (index, ())
    if levels and axis:
        raise ValueError(f"A Ragged index reads axis 0, got axis={axis}. Use jnp.moveaxis on x.")
    indices = (
        unpacking.as_index_values(ids, levels, "index")
        if levels
        else coerce.as_indices(ids, "index")
    )
    checks.check_size(indices.size * run, "index.size * run")
    check_replicated(indices, axis_name, "index", "Take it from unique_ids with that axis_name.")
    size = checks.check_size(table_rows.count_rows(x.shape[axis], axis_name), "The whole axis")
    in_use = host_values(indices, levels) if levels else indices
    if fill is None and in_use is not None:
        _check_runs(in_use, size, run, "index", "Pass fill= to allow that.")
    fill = coerce.as_fill(dtypes.missing(x.dtype) if fill is None else fill, x.dtype, "fill")
    if levels:
        return _gather_slots(repack(indices, levels), x, fill, run=run, axis_name=axis_name)
    return _gather(x, indices, fill, axis=axis, run=run, axis_name=axis_name)


@op
def _spread(
    dst: Shared[Array],
    src: Shared[Array],
    dst_index: Shared[Array],
    src_index: Shared[Array | None],
    *,
    axis: int,
    run: int,
    mode: str,
) -> Shared[Array]:
    targets = _expand_runs(dst_index, run).reshape(-1)

    def move(dst: Array, src: Array) -> Array:
        if src_index is None:
            src = src.reshape(len(targets), *dst.shape[1:])
        else:
            missing = jnp.asarray(dtypes.missing(src.dtype))
            src = gather_scatter.gather(src, _expand_runs(src_index, run).reshape(-1), missing)
        return _WRITES[mode](dst, targets, src)

    return _on_axis(axis, move, dst, src)


@op(cost=4)
def _spread_within(
    dst: Ragged, dst_index: Ragged, src: PerSlot[Array], *, mode: str, drop: bool
) -> Resized[Ragged]:
    targets, offsets = local_indices.to_slots(dst_index, dst).reshape(-1), dst.offsets
    rows = src.reshape(len(targets), *dst.values.shape[1:])
    result = _WRITES[mode](offset_math.mask_tail(dst.values, offsets), targets, rows)
    if not drop and len(targets):
        first_bad = first_true(targets == dst.capacity) // row_size(dst_index.values)
        offsets = validity.invalidate(offsets, dst.capacity, dst_index.offsets[1:] > first_bad)
    return Ragged.unchecked(result, offsets)


def _spread_batch(dst: Any, src: Any, dst_index: Any, mode: str, drop: bool) -> Ragged[Any]:
    for x, name in [(dst, "dst"), (src, "src"), (dst_index, "dst_index")]:
        if not isinstance(x, Ragged):
            raise TypeError(
                f"dst, src and dst_index must be three arrays or three batches, but {name} is "
                f"{checks.describe(x)}. Build it with with_values, or pass the others' .values."
            )
    values, levels = unpack(dst, "dst")
    (rows, index), index_levels = unpack_together([src, dst_index], ["src", "dst_index"])
    targets = local_indices.as_index(repack(index, index_levels), "dst_index", levels, "dst")
    if is_empty(rows, index_levels):  # Empty lists have no dtype or features.
        rows = coerce.as_array(np.zeros((*index.shape, *values.shape[1:]), values.dtype), "src")
    checks.check_same_dtype(values, "dst", rows, "src")
    if mode in ("max", "min"):
        checks.check_real(values.dtype, "dst")
    if rows.shape != (expected := (*index.shape, *values.shape[1:])):
        raise ValueError(
            f"src must have values {expected}, with a row of dst for each index, got {rows.shape}."
        )
    if not drop:
        local_indices.check_range(targets, levels, "dst_index", "Pass drop=True to allow that.")
    return _spread_within(dst, targets, rows, mode=mode, drop=bool(drop))


@overload
def spread(
    dst: Ragged[V], src: Ragged[V], dst_index: Ragged[V], *, mode: str = "set", drop: bool = False
) -> Ragged[V]: ...
@overload
def spread(
    dst: Values,
    src: Values,
    dst_index: Values,
    src_index: Values | None = None,
    *,
    axis: int = 0,
    run: int = 1,
    mode: str = "set",
    drop: bool = False,
) -> Array: ...
def spread(
    dst: Values | Ragged[Any],
    src: Values | Ragged[Any],
    dst_index: Values | Ragged[Any],
    src_index: Values | None = None,
    *,
    axis: int = 0,
    run: int = 1,
    mode: str = "set",
    drop: bool = False,
) -> Array | Ragged[Any]:
    """Scatters slices of `src` into `dst`, by setting, adding, or taking the maximum or minimum.

    `dst[dst_index[i] + c] (op)= src[src_index[i] + c]` along `axis`, for each `c < run`.

    `dst`, `src` and `dst_index` may also be three batches, the last two with equal offsets. Each
    index then counts within its own sequence of `dst`, and only `mode` and `drop` apply.

    Args:
        dst: The array to update.
        src: In the dtype of `dst`. Without `src_index`, shaped as `gather(dst, dst_index)` is.
        dst_index: Integers of any shape. Negative ones do not wrap.
        src_index: Shaped like `dst_index`; `i * run` by default.
        axis: The axis of both arrays.
        run: How many consecutive slices each index moves.
        mode: `"set"`, where the last of colliding writes wins and alone gets gradient; `"add"`;
            or `"max"` or `"min"`, which split the gradient among ties.
        drop: Allow writes out of range, and drop them. Otherwise a traced one makes a batch
            invalid. In an array it is dropped all the same, as in JAX.

    Returns:
        The new `dst`.

    Example:
        >>> js.spread(jnp.zeros(4, int), jnp.array([1, 2, 3]), [0, 2, 0], mode="add")
        Array([4, 0, 2, 0], dtype=int32)
        >>> nodes, receivers = js.from_list([[0, 0], [0]]), js.from_list([[1, 1], [0]])
        >>> js.spread(nodes, js.from_list([[1, 2], [3]]), receivers, mode="add")
        Ragged([[0, 3], [3]], dtype=int32, capacity=3)
    """
    mode = checks.as_choice(mode, "mode", list(_WRITES))
    if any(isinstance(x, Ragged) for x in (dst, src, dst_index)):
        _refuse_options("spread", src_index=src_index is not None, axis=axis != 0, run=run != 1)
        return _spread_batch(dst, src, dst_index, mode, drop)
    dst, src = coerce.as_array(dst, "dst"), coerce.as_array(src, "src")
    targets = coerce.as_indices(dst_index, "dst_index")
    axis, run = checks.as_axis(axis, dst.ndim, "dst"), checks.as_size(run, "run", minimum=1)
    checks.check_same_dtype(dst, "dst", src, "src")
    checks.check_size(targets.size * run, "dst_index.size * run")
    if mode in ("max", "min"):
        checks.check_real(dst.dtype, "dst")
    sources = None if src_index is None else coerce.as_indices(src_index, "src_index")
    middle = _run_shape(targets.shape, run) if sources is None else src.shape[axis : axis + 1]
    expected = dst.shape[:axis] + middle + dst.shape[axis + 1 :]
    if src.shape != expected or (sources is not None and not middle):
        raise ValueError(
            f"src must have shape {expected} to spread into dst {dst.shape} along axis {axis} with "
            f"dst_index {targets.shape} and run={run}, got {src.shape}."
        )
    if sources is not None:
        if sources.shape != targets.shape:
            raise ValueError(
                f"src_index must have the shape {targets.shape} of dst_index, got {sources.shape}."
            )
        _check_runs(sources, src.shape[axis], run, "src_index", "drop= covers only writes.")
    if not drop:
        _check_runs(targets, dst.shape[axis], run, "dst_index", "Pass drop=True to allow that.")
    return _spread(dst, src, targets, sources, axis=axis, run=run, mode=mode)
