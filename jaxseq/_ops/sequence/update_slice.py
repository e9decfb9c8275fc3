"""Overwriting a part of each sequence in place."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks, coerce, dtypes
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import from_blocks, iota, take_rows, where_rows
from jaxseq._base.tracing.transforms import PyTree, Tree
from jaxseq._core import levels as level_checks
from jaxseq._core import page_tables, unpacking
from jaxseq._core.concrete import host_lengths, is_empty
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, nest, repack, unpack
from jaxseq._core.roles import PerSequence, Resized, Shared
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.offsets.offset_math import Levels
from jaxseq._kernels.rearrange import pages, ranges
from jaxseq._kernels.scatter.gather_scatter import scatter, scatter_last


@op(moves=True, in_place=True)
def _update_slice(r: Ragged, update: Ragged, start: PerSequence[Array]) -> Resized[Ragged]:
    x, (starts, old_lengths) = r.values, ranges.from_offsets(r.offsets)
    lengths = offset_math.lengths(update.offsets)
    fits = (lengths == 0) | ((start >= 0) & (lengths <= old_lengths - start))
    fits &= validity.is_readable(r.offsets, len(x))
    slots = ranges.source_slots(starts + start, update.offsets, update.capacity)
    slots = jnp.where(offset_math.expand(fits, update.offsets, update.capacity), slots, -1)
    # Invalid offsets would spoil the later sequences, and stay in a cache for good. So an overrun
    # shows in one slot of its own sequence instead, unless that has none.
    nearest = jnp.minimum(starts + jnp.clip(start, 0, old_lengths - 1), len(x) - 1)
    marked = where_rows(~fits & (old_lengths > 0) & (starts <= len(x)), nearest, -1)
    missing = jnp.full((len(fits), *x.shape[1:]), dtypes.missing(x.dtype))
    x = scatter(scatter(x, slots, update.values), marked, missing)
    return Ragged.unchecked(x, validity.invalidate(r.offsets, len(x), ~fits & (old_lengths == 0)))


@op
def _update_pages(
    update: Ragged, start: PerSequence[Array], page_table: PerSequence[Array], pool: Shared[Array]
) -> Shared[Array]:
    (count, page_size), offsets, size = pool.shape[:2], update.offsets, update.capacity
    # A bad request marks nothing, as its pages may be another's too.
    fits = pages.can_write(page_table, count, page_size, start, offset_math.lengths(offsets))
    fits &= validity.is_readable(offsets, size)
    ids = offset_math.segment_ids(offsets, size)
    positions = iota(size) + take_rows(start - offsets[:-1], ids)
    slots = pages.slots(page_table, page_size, ids, positions)
    slots = jnp.where(take_rows(fits, ids) & offset_math.in_use(offsets, size), slots, -1)
    return scatter_last(from_blocks(pool), slots, update.values).reshape(pool.shape)


def _is_known_to_fit(levels: Levels, update_levels: Levels, start: Array) -> bool:
    """False while anything is traced. Raises for an overrun."""
    first = checks.concrete(start)
    old_lengths = host_lengths(levels)
    lengths = host_lengths(update_levels)
    if first is None or old_lengths is None or lengths is None:
        return False
    ends = (
        np.broadcast_to(first, len(levels[-1]) - 1)[: len(old_lengths)].astype(np.int64) + lengths
    )
    for at in np.flatnonzero(ends > old_lengths):
        raise ValueError(
            f"The update of sequence {at} ends at position {ends[at]}, past its length of "
            f"{old_lengths[at]}. Give r longer sequences; to append, use concatenate."
        )
    return True


def _as_rows(rows: Array, levels: Levels, name: str, target: Array, row: Any, into: str) -> Array:
    """Checks that the values of an update are elements of `target`, whose shape is `row`."""
    if is_empty(rows, levels):  # Empty lists have no dtype or features.
        rows = coerce.as_array(np.zeros((len(rows), *row), target.dtype), name)
    checks.check_same_dtype(target, into, rows, name)
    if rows.shape[1:] != row:
        raise ValueError(
            f"{name} must have elements of shape {row} like {into}, got {rows.shape[1:]}."
        )
    return rows


def _checked_update(r: Any, name: str, update: Any, update_name: str, start: Any) -> Ragged[Any]:
    values, own_levels = unpack(r, name)
    rows, update_levels = unpack(update, update_name)
    level_checks.paired(update_levels, own_levels, update_name, name)
    first, levels = unpacking.counts_per_sequence(start, own_levels, "start")
    rows = _as_rows(rows, update_levels, update_name, values, values.shape[1:], name)
    checked = _is_known_to_fit(levels, update_levels, first)
    result: Ragged[Any] = _update_slice(repack(values, levels), repack(rows, update_levels), first)
    return nest(result.flat_values, levels) if checked else result


def _checked_pages(r: Any, name: str, update: Any, update_name: str, start: Any, table: Any) -> Any:
    pool = page_tables.as_pool(r, name)
    rows, offsets = unpacking.unpack_flat(update, update_name, "update_slice with page_table")
    rows = _as_rows(rows, [offsets], update_name, pool, pool.shape[2:], name)
    table = page_tables.as_table(table, len(offsets) - 1, pool.shape[1])
    first, _ = unpacking.counts_per_sequence(start, [offsets], "start")
    if (lengths := host_lengths([offsets])) is not None:
        page_tables.is_known_to_fit(table, pool, first, lengths, "The update")
    return _update_pages(repack(rows, [offsets]), first, table, pool)


def update_slice(
    r: Tree, update: PyTree, start: Values | Ragged[Any], *, page_table: Values | None = None
) -> Tree:
    """Overwrites each sequence of `r`, from position `start` on, with that of `update`.

    If `r` is donated or a loop's carry, this works in place, and costs only the size of `update`.

    Args:
        r: Values `[N, ...]`, such as a cache of keys, or a pytree of such batches. Its offsets and
            its tail are kept.
        update: Values `[M, ...]` of the same dtype, with a sequence for each one of `r`.
        start: A scalar or `[B]`, not negative. Running past the end of a sequence is an error.
            Under `jit` that sequence gets one NaN instead of its update, at `start` or else in its
            last slot. The others are not affected.
        page_table: int32 `[B, P]`, for a paged cache. `r` and the result are then plain arrays
            `[pages, page_size, ...]`, in which position `j` of sequence `i` is
            `r[page_table[i, j // page_size], j % page_size]`. Under `jit`, a sequence that runs
            past its row of the table, or into an entry that is out of range, writes nothing.

    Example:
        >>> js.update_slice(js.from_list([[1, 2, 3], [4, 5]]), js.from_list([[8], [9]]), [2, 0])
        Ragged([[1, 2, 8], [9, 5]], dtype=int32, capacity=5)
        >>> js.update_slice(jnp.zeros((3, 2), int), js.from_list([[8, 9]]), 1, page_table=[[2, 0]])
        Array([[9, 0], [0, 0], [0, 8]], dtype=int32)
    """
    if page_table is not None:
        options: Any = {"start": start, "table": page_table, "is_leaf": unpacking.is_array_or_batch}
        return unpacking.each_batch(_checked_pages, r, "r", (update, "update"), **options)
    return unpacking.each_batch(_checked_update, r, "r", (update, "update"), start=start)
