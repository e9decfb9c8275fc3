"""Segmented reductions on CPU, where XLA materializes the operand of a `reduce`."""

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
from jaxseq._kernels.offsets.offset_math import segment_ids
from jaxseq._kernels.segment.tiles import (
    ADD,
    Monoid,
    Spans,
    Term,
    plan,
    scatter_partials,
    tile_width,
)

# Up to this capacity, only the time to compile matters.
_SMALL = 128
# From this mean length on, tiles that start with their sequence waste little on padding.
_MIN_MEAN_LENGTH = 16
# From this many sequences on, tiles on all cores beat the serial loop. XLA also stops compiling
# that as a whole once its context has 128 KB.
_MAX_SERIAL_BATCH = 2**14
# LLVM unrolls a narrower vector into scalar code, and a wider one stops XLA from compiling the
# loop as a whole: see `offsets/cpu.py`.
_VECTOR_BYTES = 128
# Each float32 lane adds at most this many terms before it is flushed to float64.
_TERMS_PER_LANE = 64


def _are_long(capacity: int, batch: int) -> bool:
    return batch > 0 and capacity > _SMALL and capacity >= _MIN_MEAN_LENGTH * batch


def _are_long_scalars(x: Any, offsets: Array, term: Term, context: Any, *, monoid: Monoid) -> bool:
    if not isinstance(x, Array) or x.ndim > 1 or jax.tree.leaves(term):
        return False
    return _are_long(len(x), len(offsets) - 1) and len(offsets) <= _MAX_SERIAL_BATCH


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


def _reduce_spans(
    spans: Spans, width: int, xs: Any, term: Term, context: Any, monoid: Monoid
) -> Array:
    """Combines the columns elementwise, which XLA fuses with the gathers and their producer."""

    @jax.jit  # Traced once for all columns.
    def column(j: Array) -> Array:
        return spans.column(monoid, term, take_rows(xs, spans.slot(j)), j, context)

    return reduce_pairwise(monoid.combine, list(map(column, np.arange(width, dtype=np.int32))))


def _reduce_long(xs: Any, offsets: Array, term: Term, context: Any, monoid: Monoid) -> Array:
    """Cuts each sequence into tiles from its own start, so that there are no heads.

    Sequence i has the tiles from `offsets[i] // width + i` on, of which the last may be empty.
    """
    batch = len(offsets) - 1
    has_rows = any(x.ndim > 1 for x in jax.tree.leaves(xs))
    width = 12 if has_rows else 16  # XLA fuses the producer of rows into at most 15 columns.
    quotients, remainders = jnp.divmod(offsets, width)
    ids = segment_ids(quotients + iota(batch + 1), row_count(xs) // width + batch)
    starts = (iota(len(ids)) - ids) * width + take_rows(remainders, ids)
    tiles = Spans(starts, take_rows(offsets[1:], ids) - starts)
    ids, tiles, context = barrier_if_large((ids, tiles, take_rows(context, ids)))
    partials = _reduce_spans(tiles, width, xs, term, context, monoid)
    total = jnp.full_like(partials[:batch], monoid.identity(partials.dtype))
    return scatter_partials(monoid, total, ids, partials)


def reduce_unrolled(xs: Any, offsets: Array, term: Term, context: Any, *, monoid: Monoid) -> Array:
    """Tiles with their columns unrolled. For short sequences they are aligned, as by default."""
    capacity, batch = row_count(xs), len(offsets) - 1
    if _are_long(capacity, batch):
        return _reduce_long(xs, offsets, term, context, monoid)
    width = tile_width(capacity, batch, 2 if capacity <= _SMALL else 8)
    heads, tiles, ids = plan(offsets, capacity, width)
    ids, head_counts, tile_counts = barrier_if_large((ids, heads.counts, tiles.counts))
    heads, tiles = heads._replace(counts=head_counts), tiles._replace(counts=tile_counts)
    total = _reduce_spans(heads, width - 1, xs, term, context, monoid)
    if capacity < width or batch == 0:
        return total
    context = barrier_if_large(take_rows(context, ids))
    partials = _reduce_spans(tiles, width, xs, term, context, monoid)
    return scatter_partials(monoid, total, ids, partials)
