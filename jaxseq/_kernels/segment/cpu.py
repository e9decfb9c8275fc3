"""Segmented reductions on CPU, where XLA materializes the operand of a `reduce`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import (
    get_row,
    iota,
    reduce_pairwise,
    row_count,
    set_rows,
    slice_rows,
    take_rows,
)
from jaxseq._base.tracing import loops, platform
from jaxseq._kernels.barrier.cpu import barrier_if_large
from jaxseq._kernels.segment.tiles import ADD, Monoid, Term, plan, scatter_partials, tile_width

# From this mean length on, a serial loop over scalars beats tiles.
_MIN_MEAN_LENGTH = 16
# LLVM unrolls a narrower vector into scalar code, and a wider one stops XLA from compiling the
# loop as a whole: see `offsets/cpu.py`.
_VECTOR_BYTES = 128
# Each float32 lane adds at most this many terms before it is flushed to float64.
_TERMS_PER_LANE = 64


def _are_long_scalars(x: Any, offsets: Array, term: Term, context: Any, *, monoid: Monoid) -> bool:
    batch = len(offsets) - 1
    if not isinstance(x, Array) or x.ndim > 1 or jax.tree.leaves(term):
        return False
    return batch > 0 and len(x) >= max(_MIN_MEAN_LENGTH * batch, _VECTOR_BYTES)


@platform.only_if(_are_long_scalars)
def reduce_serially(x: Array, offsets: Array, term: Term, context: Any, *, monoid: Monoid) -> Array:
    """A SIMD loop over each sequence in turn, with a horizontal reduction after every chunk."""
    x = dtypes.widen(x)  # XLA would do it again in every step.
    size, batch = len(x), len(offsets) - 1
    dtype = jax.eval_shape(term, x, iota(size), None if context is None else context[0]).dtype
    identity = np.asarray(monoid.identity(dtype), dtype)
    width = _VECTOR_BYTES // max(x.dtype.itemsize, dtype.itemsize, 4)
    total_dtype = dtypes.double(dtype) if monoid is ADD else dtype

    def reduce_chunk(state: Any) -> Any:
        sequence, start, totals = state
        end = lax.clamp(start, get_row(offsets, sequence + 1), np.int32(size))
        stop = start + jnp.minimum(end - start, width * _TERMS_PER_LANE)
        own_context = None if context is None else get_row(context, sequence)

        def reduce_vector(state: Any) -> Any:
            slot, lanes = state
            first = jnp.minimum(slot, size - width)
            slots = first + iota(width)
            terms = term(slice_rows(x, first, width), slots, own_context)
            terms = jnp.where((slots >= slot) & (slots < stop), terms, identity)
            return slot + jnp.minimum(stop - slot, width), monoid.combine(lanes, terms)

        init = start, jnp.full(width, identity)
        lanes = loops.while_loop(lambda state: state[0] < stop, reduce_vector, init)[1]
        partial = reduce_pairwise(monoid.combine, list(lanes)).astype(total_dtype)
        total = monoid.combine(get_row(totals, sequence), partial)
        totals = set_rows(totals, total[None], sequence)
        return sequence + (stop == end).astype(jnp.int32), stop, totals

    with jax.enable_x64(True):
        init: Any = np.int32(0), np.int32(0), jnp.full(batch, identity, total_dtype)
        totals: Array = loops.while_loop(lambda state: state[0] < batch, reduce_chunk, init)[2]
        return totals.astype(dtype)


def _max_width(xs: Any) -> int:
    """Every column is compiled, and XLA fuses the producer of wide rows into at most 15 readers."""
    if row_count(xs) <= 128:
        return 2
    return 8 if any(x.ndim > 1 for x in jax.tree.leaves(xs)) else 16


def reduce_unrolled(xs: Any, offsets: Array, term: Term, context: Any, *, monoid: Monoid) -> Array:
    """Tiles as by default, but combines their columns elementwise, which XLA fuses."""
    capacity, batch = row_count(xs), len(offsets) - 1
    width = tile_width(capacity, batch, _max_width(xs))
    heads, tiles, tile_ids = plan(offsets, capacity, width)
    tile_ids, head_counts, tile_counts = barrier_if_large((tile_ids, heads.counts, tiles.counts))
    heads, tiles = heads._replace(counts=head_counts), tiles._replace(counts=tile_counts)

    @jax.jit  # Traced once for all columns.
    def head_column(j: Array) -> Array:
        return heads.column(monoid, term, take_rows(xs, heads.slot(j)), j, context)

    columns = np.arange(width, dtype=np.int32)
    total = reduce_pairwise(monoid.combine, list(map(head_column, columns[:-1])))
    if capacity < width or batch == 0:
        return total

    def tile_rows(j: int) -> Any:
        return jax.tree.map(lambda x: lax.slice_in_dim(x, capacity % width + j, None, width), xs)

    tile_context = barrier_if_large(take_rows(context, tile_ids))
    tile_column = jax.jit(functools.partial(tiles.column, monoid, term))
    terms = [tile_column(tile_rows(int(j)), j, tile_context) for j in columns]
    return scatter_partials(monoid, total, tile_ids, reduce_pairwise(monoid.combine, terms))
