"""Products of one query with keys or values that are read where they lie, in a CPU's plain loop.

Decoding uses each key once, so copying a tile for the library's product would double its time.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import get_row, reduce_pairwise, row_size, set_rows
from jaxseq._base.tracing import loops

_SIMD_LANES, _CACHE_LINE = 16, 64
_MAX_PREFETCHED = 1024  # The bytes of a row. A wider one has enough loads in flight by itself.


class Unread(NamedTuple):
    """A block `[G, S, D]` of `buffer`, which is `[N, G, D]`. Only `length` of its slots exist."""

    buffer: Array
    slots: Array
    length: Array

    def prefetched(self) -> "Unread":
        """For pages, at whose every start the processor's own prefetching breaks off.

        XLA has no prefetch instruction. But a loop that only reads one number of each cache line
        has many loads in flight, and a factor of zero that XLA cannot see keeps it alive.
        """
        itemsize, size = self.buffer.dtype.itemsize, row_size(self.buffer)
        if not 0 < size * itemsize <= _MAX_PREFETCHED:
            return self
        flat = self.buffer.reshape(len(self.buffer), size)

        def touch(j: Array, seen: Array) -> Array:
            lines = get_row(flat, get_row(self.slots, j))[:: _CACHE_LINE // itemsize]
            return seen + dtypes.widen(lines)

        zeros = jnp.zeros(-(-size * itemsize // _CACHE_LINE), dtypes.accumulator(flat.dtype))
        seen = loops.fori_loop(self.length, touch, zeros).sum() > 0
        return self._replace(
            length=self.length + seen.astype(jnp.int32) * lax.optimization_barrier(jnp.int32(0))
        )

    def _row(self, j: Array) -> Array:
        """`[G, 1, D]`."""
        return dtypes.widen(get_row(self.buffer, get_row(self.slots, j)))[:, None]

    def scores(self, q: Array) -> Array:
        """`[G, R, D]` times the block's transpose: `[G, R, S]`."""
        parts = max(q.shape[2] // math.gcd(q.shape[2], _SIMD_LANES), 1)

        def score(j: Array, scores: Array) -> Array:
            # A `reduce` alone would add up each head's products one by one.
            lanes = reduce_pairwise(jnp.add, jnp.split(q * self._row(j), parts, 2))
            return set_rows(scores, lanes.sum(2)[None], j)

        zeros = jnp.zeros((len(self.slots), *q.shape[:2]), q.dtype)
        return jnp.moveaxis(loops.fori_loop(self.length, score, zeros), 0, 2)

    def weighted_sum(self, weights: Array) -> Array:
        """`[G, R, S]` times the block: `[G, R, D]`."""
        by_slot = jnp.moveaxis(weights, 2, 0)[..., None]
        zeros = jnp.zeros((*weights.shape[:2], self.buffer.shape[2]), weights.dtype)
        return loops.fori_loop(
            self.length, lambda j, total: total + get_row(by_slot, j) * self._row(j), zeros
        )
