"""Reductions on CPU, where XLA stores the operand of a `reduce` but fuses elementwise terms."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import dtypes, platform
from jaxseq._base.indexing import fold, iota, pad_rows, put_rows, row_count, take_rows
from jaxseq._kernels import tiles
from jaxseq._kernels.cpu import serial
from jaxseq._kernels.cpu.barrier import stored_if_large
from jaxseq._kernels.sorted_add import FAN_IN
from jaxseq._kernels.tiles import ADD, Monoid, Term

# From this mean length on, walking scalars is faster than tiling them.
_LONG = 16


def _are_long_scalars(x: Any, offsets: Array, term: Term, context: Any, *, monoid: Monoid) -> bool:
    batch = len(offsets) - 1
    if not isinstance(x, Array) or x.ndim > 1 or jax.tree.leaves(term):
        return False
    return batch > 0 and len(x) >= max(_LONG * batch, serial.WINDOW_BYTES)


@platform.only_if(_are_long_scalars)
def by_walking(x: Array, offsets: Array, term: Term, context: Any, *, monoid: Monoid) -> Array:
    x = dtypes.widen(x)  # XLA would do it again for every step.
    dtype = jax.eval_shape(term, x, iota(len(x)), None if context is None else context[0]).dtype
    identity = np.asarray(monoid.identity(dtype), dtype)
    return serial.reduce(monoid.combine, identity, term, x, offsets, context)


def _width(slots: Any, batch: int) -> int:
    """Every column is compiled, and XLA fuses what computes wide rows into at most 15 readers."""
    wide = any(x.ndim > 1 for x in jax.tree.leaves(slots))
    return tiles.width(row_count(slots), batch, 2 if row_count(slots) <= 128 else 8 if wide else 16)


def by_columns(slots: Any, offsets: Array, term: Term, context: Any, *, monoid: Monoid) -> Array:
    """Reduces tiles and heads by combining their columns, each of which is read on its own."""
    capacity, batch = row_count(slots), len(offsets) - 1
    width = _width(slots, batch)
    heads, whole, owner = tiles.plan(offsets, capacity, width)
    owner, *counts = stored_if_large((owner, heads.counts, whole.counts))
    heads, whole = heads._replace(counts=counts[0]), whole._replace(counts=counts[1])

    @jax.jit  # Traced once for all columns.
    def head_column(j: Array) -> Array:
        return heads.column(monoid, term, take_rows(slots, heads.slot(j)), j, context)

    columns = np.arange(width, dtype=np.int32)
    total = fold(monoid.combine, list(map(head_column, columns[:-1])))
    if capacity < width or batch == 0:
        return total

    def rows(j: int) -> Any:
        return jax.tree.map(lambda x: lax.slice_in_dim(x, capacity % width + j, None, width), slots)

    theirs = stored_if_large(take_rows(context, owner))
    tile_column = jax.jit(functools.partial(whole.column, monoid, term))
    partials = fold(monoid.combine, [tile_column(rows(int(j)), j, theirs) for j in columns])
    if monoid is ADD:
        return add_grouped(total, owner, partials)
    return put_rows(total, owner, partials, monoid.name)


def add_grouped(total: Array, owner: Array, rows: Array) -> Array:
    """As `add_sorted`, but reading `rows` only once. An `owner` of `len(total)` is none.

    A block of rows with one owner is summed in a spare row first, and so on for blocks of those.
    """
    sizes, batch = [len(owner)], len(total)
    while sizes[-1] > 4 * FAN_IN and dtypes.is_inexact(rows.dtype):
        sizes.append(sizes[-1] // FAN_IN)
    total = pad_rows(total, after=sum(sizes[1:]))
    span, spare = 1, batch
    for size, blocks in itertools.pairwise([*sizes, 0]):
        # A spare row whose block has several owners holds zeros, so it may go to any of them.
        target = take_rows(owner, iota(size) * span)
        target, block = jnp.where(target < batch, target, -1), iota(size) // FAN_IN
        span *= FAN_IN
        if blocks:
            uniform = take_rows(owner, block * span) == take_rows(owner, block * span + span - 1)
            target = jnp.where(uniform & (block < blocks) & (target >= 0), spare + block, target)
        total = put_rows(total, target, rows, "add")
        rows, spare = total[spare : spare + blocks], spare + blocks
    return total[:batch]
