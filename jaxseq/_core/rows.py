"""Moving rows by index: a gather, and as its transpose a scatter-add that does not drift."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._core import dtypes, offsets, tiles
from jaxseq._core.arrays import (
    WIDE,
    any_set,
    iota,
    per_row,
    put_rows,
    take_rows,
    where_rows,
    within,
)
from jaxseq._core.primitives import jointly_linear, linear
from jaxseq._core.transforms import jit, update_if, vary_like

# A float32 sum of this many terms is within 1e-5 in any order; a row that gets more is "hot".
_HOT = 128
_TERMS_PER_BIN = 32
# XLA stores computed updates before it scatters them. Chunks of this size stay in cache.
_CHUNK_ELEMENTS = 2**16

Updates = tuple[Array, Array | None]
"""The rows to scatter: an array, and optionally which of its rows."""


def _add_plainly(total: Array, index: Array, updates: Updates) -> Array:
    src, src_index = updates

    def add(total: Array, start: Any, count: int) -> Array:
        def cut(x: Array) -> Array:
            return lax.dynamic_slice_in_dim(x, start, count)

        rows = cut(src) if src_index is None else take_rows(src, cut(src_index))
        return put_rows(total, cut(index), rows.astype(total.dtype), "add")

    def whole(total: Array) -> Array:
        return add(total, 0, len(index))

    def chunked(total: Array) -> Array:
        total = lax.fori_loop(0, chunks, lambda i, total: add(total, i * size, size), total)
        return add(total, chunks * size, rest) if rest else total

    size = max(_CHUNK_ELEMENTS // math.prod(total.shape[1:]), 1)
    chunks, rest = divmod(len(index), size)
    if chunks < 16 or (src_index is None and src.dtype == total.dtype):
        return whole(total)
    return lax.platform_dependent(total, cpu=chunked, default=whole)  # type: ignore[no-any-return]


def _add_through_bins(total: Array, index: Array, updates: Updates) -> Array:
    """Deals the terms of each hot row among several bins, which are then summed as a tree."""
    counts = put_rows(jnp.zeros(len(total), jnp.int32), index, 1, "add")
    cold = jnp.where(take_rows(counts, index) > _HOT, -1, index)
    total = _add_plainly(total, cold, updates)

    def add_hot(total: Array) -> Array:
        # Tied to the carry, or XLA would hoist this work out of the loop and always do it.
        total, terms, rows = lax.optimization_barrier((total, counts, index))
        bins = where_rows(terms > _HOT, terms // _TERMS_PER_BIN)
        row_bins = where_rows(within(rows, len(total)), take_rows(bins, rows))
        size = len(index) // _TERMS_PER_BIN
        first_bin = offsets.count_before(bins)
        # Hashed, so that no periodic pattern of indices fills one bin.
        mixed = lax.iota(jnp.uint32, len(index)) * jnp.uint32(0x9E3779B1)
        mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(0x85EBCA6B)
        choice = lax.rem((mixed >> 1).astype(jnp.int32), jnp.maximum(row_bins, 1))
        target = jnp.where(row_bins > 0, take_rows(first_bin, rows) + choice, -1)
        empty = vary_like(jnp.zeros((size, *total.shape[1:]), total.dtype), total)
        partials = _add_plainly(empty, target, updates)
        owner = offsets.segment_ids(first_bin, size)
        sums = tiles.add_grouped(empty, take_rows(first_bin, owner), partials)  # In the first bins.
        return put_rows(total, owner, sums, "add")

    return update_if(any_set(counts > _HOT), add_hot, total)


def _add_in_float64(total: Array, index: Array, updates: Updates) -> Array:
    with jax.enable_x64(True):
        return _add_plainly(total.astype(jnp.float64), index, updates).astype(total.dtype)


def accumulate(total: Array, index: Array, src: Array, src_index: Array | None = None) -> Array:
    """`total[index[i]] += src[src_index[i]]`, dropping out-of-range rows. Not differentiable."""
    if total.size == 0 or index.size == 0:
        return total

    updates = src, src_index

    def using(method: Callable[..., Array]) -> Callable[[Array], Array]:
        return functools.partial(method, index=index, updates=updates)

    wide = vary_like(dtypes.widen(total), index, src)
    if wide.dtype != jnp.float32 or len(index) <= _HOT:
        wide = _add_plainly(wide, index, updates)
    elif math.prod(total.shape[1:]) < WIDE:  # Counting would cost more than adding.
        branches = {"cpu": using(_add_in_float64), "default": using(_add_through_bins)}
        wide = lax.platform_dependent(wide, **branches)
    else:
        wide = _add_through_bins(wide, index, updates)
    return wide.astype(total.dtype)


@jax.custom_jvp
def _select_by_bits(keep: Array, x: Array, other: Array) -> Array:
    bits, filler = (lax.bitcast_convert_type(a, jnp.uint32) for a in (x, other))
    keep, none = per_row(keep, x.ndim), np.uint32(0)
    kept = jnp.minimum(bits, jnp.where(keep, ~none, none))
    return lax.bitcast_convert_type(kept | jnp.where(keep, none, filler), x.dtype)


@_select_by_bits.defjvp
def _select_by_bits_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _select_by_bits(*primals), where_rows(primals[0], *tangents[1:])


def mask_gathered(keep: Array, x: Array, other: Any = 0) -> Array:
    """`where_rows` with a scalar `other`, for rows that have just been gathered.

    LLVM unrolls the copy of a short row into scalar moves. From 48 numbers on, two integer steps
    on each tip it into vector code, which is three times as fast.
    """
    if x.dtype != jnp.float32 or x.ndim <= keep.ndim or not 48 <= x.shape[-1] <= 64:
        return where_rows(keep, x, other)
    return _select_by_bits(*vary_like((keep, x, jnp.asarray(other, x.dtype))))


def _gather(x: Array, index: Array) -> Array:
    return mask_gathered(within(index, len(x)), take_rows(x, index))


def _scatter_add(rows: Array, index: Array, size: int, unique: bool = False) -> Array:
    total = jnp.zeros((size, *rows.shape[1:]), rows.dtype)
    if unique:
        return vary_like(put_rows(total, index, rows), rows)
    return vary_like(accumulate(total, index, rows), rows)


def gather(x: Array, index: Array, *, unique: bool = False) -> Array:
    """`x[index]`, zero where out of range. `unique` promises that no row is read twice."""
    transpose = functools.partial(_scatter_add, size=len(x), unique=unique)
    rows = linear(_gather, transpose, x, index.reshape(-1))
    return rows.reshape(index.shape + x.shape[1:])


@jit()
def _accumulate_rows(total: Array, rows: Array, index: Array) -> Array:
    return accumulate(total, index, rows)


def scatter_add(total: Array, index: Array, rows: Array) -> Array:
    """`total[index[i]] += rows[i]`, dropping out-of-range rows."""
    if not dtypes.is_inexact(total.dtype):
        return put_rows(total, index, rows, "max" if total.dtype == bool else "add")
    return jointly_linear(
        _accumulate_rows, lambda g, index: (g, gather(g, index)), [total, rows], index
    )


def _last_writes(size: int, index: Array) -> Array:
    """For each of `size` rows the number of its last write, or -1."""
    return put_rows(jnp.full(size, -1, jnp.int32), index, iota(len(index)), "max")


def _winners(size: int, index: Array) -> Array:
    """`index`, with -1 for each write that a later one overwrites."""
    return jnp.where(take_rows(_last_writes(size, index), index) == iota(len(index)), index, -1)


@jit()
def _put_last(dst: Array, rows: Array, index: Array) -> Array:
    # One parallel pass over all of `dst`, where that beats a copy and a serial scatter.
    if len(dst) <= len(index) * (4 if math.prod(dst.shape[1:]) < WIDE else 1):
        winner = _last_writes(len(dst), index)
        return where_rows(winner < 0, dst, take_rows(rows, winner))
    return put_rows(dst, _winners(len(dst), index), rows)


def scatter_last(dst: Array, index: Array, rows: Array) -> Array:
    """`dst[index[i]] = rows[i]`, where the last of colliding writes wins on every backend."""

    def pull(cotangent: Array, index: Array) -> tuple[Array, Array]:
        kept = where_rows(_last_writes(len(cotangent), index) < 0, cotangent)
        return kept, gather(cotangent, _winners(len(cotangent), index), unique=True)

    return jointly_linear(_put_last, pull, [dst, rows], index)


def gather_each_feature(x: Array, index: Array) -> Array:
    """`x[index[i, f], f]`, zero where out of range. No element may be read twice."""
    if x.size == 0:
        return jnp.zeros(index.shape, x.dtype)
    inside = jnp.clip(index, 0, len(x) - 1)
    found = jnp.take_along_axis(
        x, inside, axis=0, mode="promise_in_bounds", wrap_negative_indices=False
    )
    return where_rows(inside == index, found)
