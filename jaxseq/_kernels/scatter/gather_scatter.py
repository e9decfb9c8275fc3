"""Differentiable gathers and scatters of rows. Writes out of range are dropped."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import WIDE, in_range, iota, put_rows, row_size, take_rows, where_rows
from jaxseq._base.tracing import platform
from jaxseq._base.tracing.linear import jointly_linear, linear
from jaxseq._base.tracing.transforms import custom_jvp
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.scatter import cpu, sparse
from jaxseq._kernels.scatter.add import add_rows, sum_by_index
from jaxseq._kernels.scatter.updates import Updates


@platform.kernel(cpu=cpu.gather)
def _gather_or_fill(x: Array, fill: Array, index: Array) -> Array:
    return where_rows(in_range(index, len(x)), take_rows(x, index), fill)


def _gather(x: Array, index: Array) -> Array:
    return _gather_or_fill(x, jnp.zeros((), x.dtype), index)


def _gather_transpose(rows: Array, index: Array, size: int, repeats: int | None) -> Array:
    like = jax.ShapeDtypeStruct((size, *rows.shape[1:]), rows.dtype)
    if repeats == 1:
        return put_rows(jnp.zeros_like(like), index, rows, unique=True)
    return sum_by_index(index, Updates(rows), like, repeats)


def gather(
    x: Array, index: Array, fill: Array | None = None, *, repeats: int | None = None
) -> Array:
    """`x[index]`, and where that is out of range the scalar `fill`, or zero.

    `repeats` promises that no row is read more often than that, which simplifies the gradient.
    """
    size, dtype = len(x), x.dtype
    backward = functools.partial(_gather_transpose, size=size, repeats=repeats)

    def transpose(cotangent: Array, index: Array) -> tuple[Array, Array]:
        filled = where_rows(~in_range(index, size), cotangent)
        d_fill = filled.sum(dtype=dtypes.accumulator(dtype)).astype(dtype)
        return linear(backward, _gather, cotangent, index), d_fill

    if fill is None:
        rows = linear(_gather, backward, x, index.reshape(-1))
    else:
        rows = jointly_linear(_gather_or_fill, transpose, [x, fill], index.reshape(-1))
    return rows.reshape(index.shape + x.shape[1:])


def _gather_along(x: Array, index: Array, axis: int) -> Array:
    clipped = jnp.clip(index, 0, x.shape[axis] - 1)
    values = jnp.take_along_axis(
        x, clipped, axis, mode="promise_in_bounds", wrap_negative_indices=False
    )
    return where_rows(clipped == index, values)


def _gather_along_transpose(values: Array, index: Array, axis: int, size: int) -> Array:
    others = tuple(a for a in range(index.ndim) if a != axis)
    shape = (*values.shape[:axis], size, *values.shape[axis + 1 :])
    zeros = jnp.zeros(shape, values.dtype, out_sharding=jax.typeof(values).sharding)
    axes = lax.ScatterDimensionNumbers(
        update_window_dims=(),
        inserted_window_dims=(axis,),
        scatter_dims_to_operand_dims=(axis,),
        operand_batching_dims=others,
        scatter_indices_batching_dims=others,
    )
    return lax.scatter(zeros, index[..., None], values, axes, unique_indices=True, mode="drop")


def gather_along(x: Array, index: Array, axis: int = 0) -> Array:
    """`jnp.take_along_axis`, zero where out of range. No element may be read twice."""
    if x.size == 0:
        return jnp.zeros(index.shape, x.dtype)
    backward = functools.partial(_gather_along_transpose, axis=axis, size=x.shape[axis])
    return linear(functools.partial(_gather_along, axis=axis), backward, x, index)


def _add(total: Array, rows: Array, index: Array) -> Array:
    return add_rows(total, index, Updates(rows))


def scatter_add(total: Array, index: Array, rows: Array) -> Array:
    """`total[index[i]] += rows[i]`."""
    if not dtypes.is_inexact(total.dtype):
        return put_rows(total, index, rows, "max" if total.dtype == bool else "add")

    def transpose(cotangent: Array, index: Array) -> tuple[Array, Array]:
        return cotangent, gather(cotangent, index)

    return jointly_linear(_add, transpose, [total, rows], index)


def scatter_add_unique(total: Array, index: Array, rows: Array) -> Array:
    """`scatter_add` for a sorted `index` without duplicates."""

    def add(total: Array, rows: Array, index: Array) -> Array:
        return put_rows(total, index, rows, "add", ordered=True, unique=True)

    def transpose(cotangent: Array, index: Array) -> tuple[Array, Array]:
        return cotangent, gather(cotangent, index, repeats=1)

    return jointly_linear(add, transpose, [total, rows], index)


def _set(dst: Array, rows: Array, index: Array, ordered: bool = False) -> Array:
    return put_rows(dst, index, rows, ordered=ordered, unique=True)


def scatter(dst: Array, index: Array, rows: Array, *, ordered: bool = False) -> Array:
    """`dst[index[i]] = rows[i]`, for an `index` without duplicates."""

    def transpose(cotangent: Array, index: Array) -> tuple[Array, Array]:
        d_rows = gather(cotangent, index, repeats=1)
        return scatter(cotangent, index, jnp.zeros_like(d_rows), ordered=ordered), d_rows

    return jointly_linear(functools.partial(_set, ordered=ordered), transpose, [dst, rows], index)


def _last_writes(size: int, index: Array) -> Array:
    """For each of `size` rows, the last `i` at which `index` holds it, or -1."""
    return put_rows(jnp.full(size, -1, jnp.int32), index, iota(len(index)), "max")


def _drop_overwritten(size: int, index: Array) -> Array:
    """`index`, with -1 for each write that a later one overwrites."""
    is_last = take_rows(_last_writes(size, index), index) == iota(len(index))
    return jnp.where(is_last, index, -1)


def _set_last(dst: Array, rows: Array, index: Array) -> Array:
    if sparse.is_very_sparse(index, dst):
        return sparse.on_touched_rows(dst, index, lambda dst, index: _set_last(dst, rows, index))
    # One parallel pass over all of `dst`, where that beats a copy and a scatter.
    if len(dst) <= len(index) * (4 if row_size(dst) < WIDE else 1):
        last = _last_writes(len(dst), index)
        return where_rows(last < 0, dst, take_rows(rows, last))
    return _set(dst, rows, _drop_overwritten(len(dst), index))


def scatter_last(dst: Array, index: Array, rows: Array) -> Array:
    """`dst[index[i]] = rows[i]`, where the last of colliding writes wins on every backend."""

    def transpose(cotangent: Array, index: Array) -> tuple[Array, Array]:
        d_dst = where_rows(_last_writes(len(cotangent), index) < 0, cotangent)
        return d_dst, gather(cotangent, _drop_overwritten(len(cotangent), index), repeats=1)

    return jointly_linear(_set_last, transpose, [dst, rows], materialize(index))


@custom_jvp
def scatter_extreme(dst: Array, index: Array, rows: Array, *, mode: str) -> Array:
    """`dst[index[i]] = mode(dst[index[i]], rows[i])`, "max" or "min". Ties share the gradient."""

    def write(dst: Array, index: Array) -> Array:
        # Half precision has slow atomics.
        return put_rows(dtypes.widen(dst), index, dtypes.widen(rows), mode).astype(dst.dtype)

    if dtypes.is_half(dst.dtype) and sparse.is_sparse(index, dst):  # Widening would copy it.
        return sparse.on_touched_rows(dst, index, write)
    return write(dst, index)


def _scatter_extreme_jvp(primals: Any, tangents: Any, *, mode: str) -> tuple[Array, Array]:
    """The mean of the tangents of all that equal the result. Where that is NaN, of the NaNs."""
    (dst, index, rows), (dst_dot, _, rows_dot) = map(materialize, primals), tangents
    result = scatter_extreme(dst, index, rows, mode=mode)
    best = lax.stop_gradient(result)
    dst_wins = (dst == best) | (dst != dst)
    row_wins = (rows == take_rows(best, index)) | (rows != rows)
    ties = put_rows(dst_wins.astype(jnp.int32), index, row_wins.astype(jnp.int32), "add")
    dst_dot = jnp.where(dst_wins, dtypes.widen(dst_dot), 0)
    rows_dot = jnp.where(row_wins, dtypes.widen(rows_dot), 0)
    total = scatter_add(dst_dot, index, rows_dot)
    return result, (total / jnp.maximum(ties, 1).astype(total.dtype)).astype(result.dtype)


scatter_extreme.defjvp(_scatter_extreme_jvp)
