"""Moving rows by index, with derivatives. Writes out of range are dropped."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import dtypes, platform
from jaxseq._base.indexing import WIDE, iota, put_rows, row_size, take_rows, where_rows, within
from jaxseq._base.linear import jointly_linear, linear
from jaxseq._base.transforms import custom_jvp
from jaxseq._kernels import distinct
from jaxseq._kernels.barrier import pinned
from jaxseq._kernels.block_scan import scan_runs
from jaxseq._kernels.cpu import gather_scatter as cpu
from jaxseq._kernels.scatter_add import add_rows, sum_by_index
from jaxseq._kernels.sort import sort_by
from jaxseq._kernels.terms import Terms
from jaxseq._kernels.tiles import MAX, MIN


@platform.kernel(serial=cpu.from_large_table, cpu=cpu.gather)
def _gather_or(x: Array, fill: Array, index: Array) -> Array:
    return where_rows(within(index, len(x)), take_rows(x, index), fill)


def _gather(x: Array, index: Array) -> Array:
    return _gather_or(x, jnp.zeros((), x.dtype), index)


def _ungather(rows: Array, index: Array, size: int, repeats: int | None) -> Array:
    like = jax.ShapeDtypeStruct((size, *rows.shape[1:]), rows.dtype)
    if repeats == 1:
        return put_rows(jnp.zeros_like(like), index, rows, unique=True)
    return sum_by_index(index, Terms(rows), like, repeats)


def gather(
    x: Array, index: Array, fill: Array | None = None, *, repeats: int | None = None
) -> Array:
    """`x[index]`, and where that is out of range the scalar `fill`, or zero.

    `repeats` promises that no row is read more often than that, which simplifies the gradient.
    """
    size, dtype = len(x), x.dtype
    transpose = functools.partial(_ungather, size=size, repeats=repeats)

    def pull(cotangent: Array, index: Array) -> tuple[Array, Array]:
        filled = where_rows(~within(index, size), cotangent).sum(dtype=dtypes.accumulator(dtype))
        return linear(transpose, _gather, cotangent, index), filled.astype(dtype)

    if fill is None:
        rows = linear(_gather, transpose, x, index.reshape(-1))
    else:
        rows = jointly_linear(_gather_or, pull, [x, fill], index.reshape(-1))
    return rows.reshape(index.shape + x.shape[1:])


def _gather_along(x: Array, index: Array, axis: int) -> Array:
    inside = jnp.clip(index, 0, x.shape[axis] - 1)
    found = jnp.take_along_axis(
        x, inside, axis, mode="promise_in_bounds", wrap_negative_indices=False
    )
    return where_rows(inside == index, found)


def _ungather_along(found: Array, index: Array, axis: int, size: int) -> Array:
    others = tuple(a for a in range(index.ndim) if a != axis)
    shape = (*found.shape[:axis], size, *found.shape[axis + 1 :])
    zeros = jnp.zeros(shape, found.dtype, out_sharding=jax.typeof(found).sharding)
    axes = lax.ScatterDimensionNumbers((), (axis,), (axis,), others, others)
    return lax.scatter(zeros, index[..., None], found, axes, unique_indices=True, mode="drop")


def gather_along(x: Array, index: Array, axis: int = 0) -> Array:
    """`jnp.take_along_axis`, zero where out of range. No element may be read twice."""
    if x.size == 0:
        return jnp.zeros(index.shape, x.dtype)
    transpose = functools.partial(_ungather_along, axis=axis, size=x.shape[axis])
    return linear(functools.partial(_gather_along, axis=axis), transpose, x, index)


def _add(total: Array, rows: Array, index: Array) -> Array:
    return add_rows(total, index, Terms(rows))


def scatter_add(total: Array, index: Array, rows: Array) -> Array:
    """`total[index[i]] += rows[i]`."""
    if not dtypes.is_inexact(total.dtype):
        return put_rows(total, index, rows, "max" if total.dtype == bool else "add")
    return jointly_linear(_add, lambda g, index: (g, gather(g, index)), [total, rows], index)


def add_once(total: Array, index: Array, rows: Array) -> Array:
    """`scatter_add` for an `index` that ascends, and writes no row twice."""

    def add(total: Array, rows: Array, index: Array) -> Array:
        return put_rows(total, index, rows, "add", ordered=True, unique=True)

    return jointly_linear(
        add, lambda g, index: (g, gather(g, index, repeats=1)), [total, rows], index
    )


def _put(dst: Array, rows: Array, index: Array, ordered: bool = False) -> Array:
    return put_rows(dst, index, rows, ordered=ordered, unique=True)


def scatter(dst: Array, index: Array, rows: Array, *, ordered: bool = False) -> Array:
    """`dst[index[i]] = rows[i]`, where no row is written twice."""

    def pull(cotangent: Array, index: Array) -> tuple[Array, Array]:
        written = gather(cotangent, index, repeats=1)
        return scatter(cotangent, index, jnp.zeros_like(written), ordered=ordered), written

    return jointly_linear(functools.partial(_put, ordered=ordered), pull, [dst, rows], index)


def _last_writes(size: int, index: Array) -> Array:
    """For each of `size` rows the number of its last write, or -1."""
    return put_rows(jnp.full(size, -1, jnp.int32), index, iota(len(index)), "max")


def _winners(size: int, index: Array) -> Array:
    """`index`, with -1 for each write that a later one overwrites."""
    return jnp.where(take_rows(_last_writes(size, index), index) == iota(len(index)), index, -1)


def _put_last(dst: Array, rows: Array, index: Array) -> Array:
    if distinct.are_very_few(len(index), dst):
        ordered, rows = sort_by(index, rows)
        return _put(dst, rows, distinct.last_of_each(ordered))
    # One parallel pass over all of `dst`, where that beats a copy and a scatter.
    if len(dst) <= len(index) * (4 if row_size(dst) < WIDE else 1):
        winner = _last_writes(len(dst), index)
        return where_rows(winner < 0, dst, take_rows(rows, winner))
    return _put(dst, rows, _winners(len(dst), index))


def scatter_last(dst: Array, index: Array, rows: Array) -> Array:
    """`dst[index[i]] = rows[i]`, where the last of colliding writes wins on every backend."""

    def pull(cotangent: Array, index: Array) -> tuple[Array, Array]:
        kept = where_rows(_last_writes(len(cotangent), index) < 0, cotangent)
        return kept, gather(cotangent, _winners(len(cotangent), index), repeats=1)

    return jointly_linear(_put_last, pull, [dst, rows], pinned(index))


@custom_jvp
def scatter_extreme(dst: Array, index: Array, rows: Array, *, mode: str) -> Array:
    """`dst[index[i]] = mode(dst[index[i]], rows[i])`, "max" or "min". Ties share the gradient."""
    if not dtypes.is_half(dst.dtype) or not distinct.are_few(len(index), len(dst)):
        return put_rows(dtypes.widen(dst), index, dtypes.widen(rows), mode).astype(dst.dtype)
    if len(index) == 0:
        return dst
    # Half precision has slow atomics, and widening a large table would copy it.
    monoid, (ordered, rows) = MAX if mode == "max" else MIN, sort_by(index, rows)
    best = monoid.combine(scan_runs(monoid, rows, ordered), take_rows(dst, ordered))
    return _put(dst, best, distinct.last_of_each(ordered))


def _scatter_extreme_jvp(primals: Any, tangents: Any, *, mode: str) -> tuple[Array, Array]:
    dst, index, rows = map(pinned, primals)
    result = scatter_extreme(dst, index, rows, mode=mode)
    best = lax.stop_gradient(result)
    stays, lands = (dst == best) | (dst != dst), (rows == take_rows(best, index)) | (rows != rows)
    ties = put_rows(stays.astype(jnp.int32), index, lands.astype(jnp.int32), "add")
    dots = dtypes.widen(tangents[0]), dtypes.widen(tangents[2])
    total = scatter_add(jnp.where(stays, dots[0], 0), index, jnp.where(lands, dots[1], 0))
    return result, (total / jnp.maximum(ties, 1).astype(total.dtype)).astype(result.dtype)


scatter_extreme.defjvp(_scatter_extreme_jvp)
