"""The tiling behind a segmented reduction. `cpu` has another for long sequences.

A scatter of all N slots is serial on CPU, contended on GPU, row by row on TPU, and drifts. Instead
the buffer is cut into aligned tiles, and each belongs to the sequence of its first slot. The slots
of a sequence before its first tile are its *head*:

    result[i] = reduce(head of i) ⊕ reduce(i's slots in t), for each tile t that belongs to i.

Both parts are dense reductions, and only one partial result for each tile is scattered.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import iota, put_rows, take_rows, where_rows
from jaxseq._base.tracing.transforms import jit
from jaxseq._kernels.offsets.offset_math import segment_ids
from jaxseq._kernels.scatter.add import add_sorted


class Monoid(NamedTuple):
    """An associative, commutative operation."""

    name: str  # Of the `x.at[]` method that scatters with it.
    combine: Callable[[Array, Array], Array]
    reduce: Callable[[Array, int], Array]
    identity: Callable[[Any], Any]


ADD = Monoid("add", lax.add, lambda x, axis: x.sum(axis, x.dtype), lambda dtype: 0)
MULTIPLY = Monoid("multiply", lax.mul, lambda x, axis: x.prod(axis, x.dtype), lambda dtype: 1)
MAX = Monoid("max", lax.max, jnp.max, lambda dtype: dtypes.limits(dtype)[0])
MIN = Monoid("min", lax.min, jnp.min, lambda dtype: dtypes.limits(dtype)[1])

Term = Callable[[Any, Array, Any], Array]
"""The map of a map-reduce: `(rows, their slots, their sequences' context) -> rows to reduce`."""


class Spans(NamedTuple):
    """Tiles or heads: where each starts, and how many slots from there on are its sequence's."""

    starts: Array
    counts: Array

    def column(self, monoid: Monoid, term: Term, rows: Any, j: Array, context: Any) -> Array:
        """The terms of `rows`, which hold slot `j` of every span; the identity past its end."""
        terms = term(rows, self.starts + j, context)
        return where_rows(j < self.counts, terms, monoid.identity(terms.dtype))

    def slot(self, j: Array) -> Array:
        """Slot `j` of every span, clamped to its last, which is in cache."""
        return self.starts + jnp.minimum(j, self.counts - 1)


def tile_width(capacity: int, batch: int, limit: int) -> int:
    """Balances the tiles' partials (capacity / width) against the heads (batch * width)."""
    ideal = 2 * math.sqrt(max(capacity / max(batch, 1), 1))
    return min(1 << round(math.log2(ideal)), limit)


@jit("capacity", "width")
def plan(offsets: Array, capacity: int, width: int) -> tuple[Spans, Spans, Array]:
    """Returns the `[B]` heads, the `[N // width]` tiles, and each tile's sequence."""
    lead = capacity % width  # Tiles end with the buffer, so the leftover slots all fall in heads.
    # Each sequence's first tile, ceil((offsets - lead) / width), as the width is a power of two.
    tile_offsets = ((offsets - (lead + 1)) >> (width.bit_length() - 1)) + 1
    tile_ids = segment_ids(tile_offsets, capacity // width)
    tile_starts = lead + iota(len(tile_ids)) * width
    tiles = Spans(tile_starts, take_rows(offsets[1:], tile_ids) - tile_starts)
    head_ends = jnp.minimum(offsets[1:], lead + tile_offsets[:-1] * width)
    return Spans(offsets[:-1], head_ends - offsets[:-1]), tiles, tile_ids


def scatter_partials(monoid: Monoid, total: Array, tile_ids: Array, partials: Array) -> Array:
    """Combines each tile's result into its sequence's `total`. Those of the tail are dropped."""
    if monoid is ADD:
        return add_sorted(total, tile_ids, partials)
    return put_rows(total, tile_ids, partials, monoid.name, ordered=True)
