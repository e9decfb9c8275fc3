"""How a reduction cuts the buffer, on every platform.

A scatter of all N slots is serial on CPU, contended on GPU, row by row on TPU, and drifts. Instead
the buffer is cut into aligned tiles. Each tile is reduced over the slots of the sequence that owns
its first slot. What is left of a sequence is its *head*, the slots before its first tile. Heads
start the result, and the few tile partials are scattered onto them.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import iota, where_rows
from jaxseq._base.transforms import jit
from jaxseq._kernels.offsets import ids_and_values


class Monoid(NamedTuple):
    """An associative, commutative operation."""

    name: str  # Of the `x.at[]` method that scatters with it.
    combine: Callable[[Array, Array], Array]
    along: Callable[[Array, int], Array]
    identity: Callable[[Any], Any]


ADD = Monoid("add", lax.add, lambda x, axis: x.sum(axis, x.dtype), lambda dtype: 0)
MULTIPLY = Monoid("multiply", lax.mul, lambda x, axis: x.prod(axis, x.dtype), lambda dtype: 1)
MAX = Monoid("max", lax.max, jnp.max, lambda dtype: dtypes.limits(dtype)[0])
MIN = Monoid("min", lax.min, jnp.min, lambda dtype: dtypes.limits(dtype)[1])

Term = Callable[[Any, Array, Any], Array]
"""`(rows, their slot numbers, their sequences' context) -> the rows to reduce`."""


class Pieces(NamedTuple):
    """Tiles or heads: where each starts, and how many slots from there on are its sequence's."""

    starts: Array
    counts: Array

    def column(self, monoid: Monoid, term: Term, rows: Any, j: Array, context: Any) -> Array:
        """The terms of `rows`, which hold slot `j` of every piece; the identity past its end."""
        terms = term(rows, self.starts + j, context)
        return where_rows(j < self.counts, terms, monoid.identity(terms.dtype))

    def slot(self, j: Array) -> Array:
        """Slot `j` of every piece. Past its end it is the last again, which is in cache."""
        return self.starts + jnp.minimum(j, self.counts - 1)


def width(capacity: int, batch: int, most: int) -> int:
    """Balances the tiles' partials (capacity / width) against the heads (batch * width)."""
    ideal = 2 * math.sqrt(max(capacity / max(batch, 1), 1))
    return min(1 << round(math.log2(ideal)), most)


@jit(1, 2)
def plan(offsets: Array, capacity: int, width: int) -> tuple[Pieces, Pieces, Array]:
    """Returns the heads, the tiles, and each tile's owner."""
    lead = capacity % width  # Tiles end with the buffer, so the odd slots all fall in heads.
    first_tile = ((offsets - (lead + 1)) >> (width.bit_length() - 1)) + 1
    owner, ends = ids_and_values(offsets[1:], first_tile, capacity=capacity // width)
    starts = lead + iota(len(owner)) * width
    head_end = jnp.minimum(offsets[1:], lead + first_tile[:-1] * width)
    heads = Pieces(offsets[:-1], head_end - offsets[:-1])
    return heads, Pieces(starts, ends - starts), owner
