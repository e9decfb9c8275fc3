"""Segmented reductions by tiles on CPU, where XLA materializes the operand of a `reduce`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base.indexing import (
    iota,
    reduce_pairwise,
    row_count,
    take_rows,
)
from jaxseq._kernels.barrier.cpu import barrier_if_large
from jaxseq._kernels.offsets.offset_math import segment_ids
from jaxseq._kernels.segment.tiles import (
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
# The width of a tile is the number of columns to compile. XLA fuses the producer of rows into at
# most 15 of them.
_SMALL_WIDTH, _MAX_ALIGNED_WIDTH, _ROWS_WIDTH, _SCALARS_WIDTH = 2, 8, 12, 16


def _are_long(capacity: int, batch: int) -> bool:
    return batch > 0 and capacity > _SMALL and capacity >= _MIN_MEAN_LENGTH * batch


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


def reduce_unrolled(
    xs: Any, offsets: Array, term: Term, context: Any, *, monoid: Monoid, stored: bool
) -> Array:
    """Tiles with their columns unrolled."""
    reduce = _reduce_unaligned if _are_long(row_count(xs), len(offsets) - 1) else _reduce_aligned
    return reduce(xs, offsets, term, context, monoid)
