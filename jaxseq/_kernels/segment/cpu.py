"""Segmented reductions on CPU, where XLA materializes the operand of a `reduce`."""

from typing import Any, NamedTuple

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
# The width of a tile is the number of columns to compile. XLA fuses the producer of rows into at
# most 15 of them.
_SMALL_WIDTH, _MAX_ALIGNED_WIDTH, _ROWS_WIDTH, _SCALARS_WIDTH = 2, 8, 12, 16


def _are_long(capacity: int, batch: int) -> bool:
    return batch > 0 and capacity > _SMALL and capacity >= _MIN_MEAN_LENGTH * batch


def _are_long_scalars(x: Any, offsets: Array, term: Term, context: Any, *, monoid: Monoid) -> bool:
    if not isinstance(x, Array) or x.ndim > 1 or jax.tree.leaves(term):
        return False
    return _are_long(len(x), len(offsets) - 1) and len(offsets) <= _MAX_SERIAL_BATCH


class _Progress(NamedTuple):
    """Where the next chunk starts, and the `[B]` results so far."""

    sequence: Array
    slot: Array
    totals: Array


class _Chunk(NamedTuple):
    """Where the next vector starts, and a partial result for each SIMD lane."""

    slot: Array
    lanes: Array


@platform.only_if(_are_long_scalars)
def reduce_serially(x: Array, offsets: Array, term: Term, context: Any, *, monoid: Monoid) -> Array:
    """A SIMD loop over each sequence in turn, with a horizontal reduction after every chunk."""
    x = dtypes.widen(x)  # XLA would do it again in every step.
    size, batch = len(x), len(offsets) - 1
    dtype = jax.eval_shape(term, x, iota(size), None if context is None else context[0]).dtype
    identity = np.asarray(monoid.identity(dtype), dtype)
    width = _VECTOR_BYTES // max(x.dtype.itemsize, dtype.itemsize, 4)
    total_dtype = dtypes.double(dtype) if monoid is ADD else dtype

    def reduce_chunk(progress: _Progress) -> _Progress:
        sequence, start, totals = progress
        # Clamped, so that the loop ends on invalid offsets too.
        end = lax.clamp(start, get_row(offsets, sequence + 1), np.int32(size))
        stop = start + jnp.minimum(end - start, width * _TERMS_PER_LANE)
        own_context = None if context is None else get_row(context, sequence)

        def reduce_vector(chunk: _Chunk) -> _Chunk:
            slot, lanes = chunk
            first = jnp.minimum(slot, size - width)  # The buffer's last vector steps back to fit.
            slots = first + iota(width)
            terms = term(slice_rows(x, first, width), slots, own_context)
            terms = jnp.where((slots >= slot) & (slots < stop), terms, identity)
            return _Chunk(slot + jnp.minimum(stop - slot, width), monoid.combine(lanes, terms))

        init = _Chunk(start, jnp.full(width, identity))
        lanes = loops.while_loop(lambda chunk: chunk.slot < stop, reduce_vector, init).lanes
        partial = reduce_pairwise(monoid.combine, list(lanes)).astype(total_dtype)
        total = monoid.combine(get_row(totals, sequence), partial)
        totals = set_rows(totals, total[None], sequence)
        return _Progress(sequence + (stop == end).astype(jnp.int32), stop, totals)

    with jax.enable_x64(True):
        zero: Any = np.int32(0)
        init = _Progress(zero, zero, jnp.full(batch, identity, total_dtype))
        done = loops.while_loop(lambda progress: progress.sequence < batch, reduce_chunk, init)
        return done.totals.astype(dtype)


def _reduce_spans(
    spans: Spans, width: int, xs: Any, term: Term, context: Any, monoid: Monoid
) -> Array:
    """Combines the columns elementwise, which XLA fuses with the gathers and their producer."""

    @jax.jit  # Traced once for all columns.
    def column(j: Array) -> Array:
        return spans.column(monoid, term, take_rows(xs, spans.slot(j)), j, context)

    return reduce_pairwise(monoid.combine, list(map(column, np.arange(width, dtype=np.int32))))


def _reduce_unaligned(xs: Any, offsets: Array, term: Term, context: Any, monoid: Monoid) -> Array:
    """Cuts each sequence into tiles from its own start, so that there are no heads.

    Numbering the tiles without gaps would take a prefix sum. Instead, with
    `offsets[i] = q[i] * width + r[i]`, sequence i has the tiles from `q[i] + i` on. Those are
    `q[i + 1] - q[i] + 1`, which is as many as it needs, or one more that is empty. Its tile t
    starts at slot

        offsets[i] + (t - q[i] - i) * width = (t - i) * width + r[i].
    """
    batch = len(offsets) - 1
    width = _ROWS_WIDTH if any(x.ndim > 1 for x in jax.tree.leaves(xs)) else _SCALARS_WIDTH
    quotients, remainders = jnp.divmod(offsets, width)
    ids = segment_ids(quotients + iota(batch + 1), row_count(xs) // width + batch)  # Each tile's i.
    starts = (iota(len(ids)) - ids) * width + take_rows(remainders, ids)
    tiles = Spans(starts, take_rows(offsets[1:], ids) - starts)
    ids, tiles, context = barrier_if_large((ids, tiles, take_rows(context, ids)))
    partials = _reduce_spans(tiles, width, xs, term, context, monoid)
    total = jnp.full_like(partials[:batch], monoid.identity(partials.dtype))
    return scatter_partials(monoid, total, ids, partials)


def _reduce_aligned(xs: Any, offsets: Array, term: Term, context: Any, monoid: Monoid) -> Array:
    """The heads and tiles of `tiles`. A head is shorter than a tile."""
    capacity, batch = row_count(xs), len(offsets) - 1
    width = tile_width(capacity, batch, _SMALL_WIDTH if capacity <= _SMALL else _MAX_ALIGNED_WIDTH)
    heads, tiles, ids = plan(offsets, capacity, width)
    ids, head_counts, tile_counts = barrier_if_large((ids, heads.counts, tiles.counts))
    heads, tiles = heads._replace(counts=head_counts), tiles._replace(counts=tile_counts)
    total = _reduce_spans(heads, width - 1, xs, term, context, monoid)
    if capacity < width or batch == 0:
        return total
    context = barrier_if_large(take_rows(context, ids))
    partials = _reduce_spans(tiles, width, xs, term, context, monoid)
    return scatter_partials(monoid, total, ids, partials)


def reduce_unrolled(xs: Any, offsets: Array, term: Term, context: Any, *, monoid: Monoid) -> Array:
    """Tiles with their columns unrolled."""
    reduce = _reduce_unaligned if _are_long(row_count(xs), len(offsets) - 1) else _reduce_aligned
    return reduce(xs, offsets, term, context, monoid)
