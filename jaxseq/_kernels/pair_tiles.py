"""What a loop over pairs is made of.

Sequence `i` of a left batch meets sequence `i` of a right one in a rectangle of pairs, with a row
for each left slot and a column for each right slot. The loops cut it into tiles. No tile reaches
into another sequence, as `0 * NaN` in a matrix product would cross any mask.
"""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jaxseq._base import dtypes
from jaxseq._base.indexing import iota, where_rows
from jaxseq._base.transforms import PyTree
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels import validity


class Sides(NamedTuple):
    """Arrays `[N, ..., D]` for the slots of either batch, and arrays that all pairs share."""

    left: PyTree = ()
    right: PyTree = ()
    shared: PyTree = ()


class Spans(NamedTuple):
    """Where each sequence lies in one batch."""

    start: Array
    length: Array


def spans_of(offsets: Array, capacity: int) -> Spans:
    """A sequence that runs past the buffer counts as empty."""
    readable = validity.is_readable(offsets, capacity)
    return Spans(*(where_rows(readable, x) for x in (offsets[:-1], offset_math.lengths(offsets))))


class Band(NamedTuple):
    """How many columns before and after its own a row pairs with. None is all.

    The ends line up: the last row's own column is the last.
    """

    before: int | None = None
    after: int | None = None

    def reach(self, first: Array, last: Array, within: tuple[Any, Any]) -> tuple[Any, Any]:
        """The first and last columns `within` a range that any of a range of rows pairs with."""
        low, high = within
        return (
            low if self.before is None else jnp.maximum(low, first - self.before),
            high if self.after is None else jnp.minimum(high, last + self.after),
        )


class Edge(NamedTuple):
    """The rows of a tile, or its columns."""

    slots: Array
    """`[T]` consecutive slots, all inside the buffer."""
    places: Array
    """`[T]`: the same, counted from the start of the sequence."""
    first: Array
    """The tile owns the places from `first` to `last`. It sees zeros in the others."""
    last: Array

    @property
    def owned(self) -> Array:
        return (self.places >= self.first) & (self.places <= self.last)


def edge(start: Array, first: Array, last: Array, size: int, capacity: int) -> Edge:
    """At most `size` of the places `first` to `last`, in the sequence that begins at `start`."""
    slots = jnp.clip(start + first, 0, capacity - size) + iota(size)
    return Edge(slots, slots - start, first, first + jnp.minimum(last - first, size - 1))


class Tile(NamedTuple):
    rows: Edge
    columns: Edge
    shift: Array
    """What to add to a row's place to get its own column."""

    def allowed(self, band: Band) -> Array:
        """`[rows, columns]`: which pairs exist."""
        own, columns = (self.rows.places + self.shift)[:, None], self.columns.places[None]
        low, high = band.reach(own, own, (self.columns.first, self.columns.last))
        return self.rows.owned[:, None] & jnp.logical_and(columns >= low, columns <= high)

    def nearest_pairs(self, band: Band) -> tuple[Array, Array]:
        """Each pair's own column and its column. An absent pair gets those of one that exists."""
        rows, columns = self.rows, self.columns
        own = rows.places[:, None] + self.shift
        mirrored = Band(band.after, band.before)
        ends = rows.first + self.shift, rows.last + self.shift
        own = jnp.clip(own, *mirrored.reach(columns.first, columns.last, ends))
        low, high = band.reach(own, own, (columns.first, columns.last))
        return own, jnp.clip(columns.places[None], low, high)


def columns_for(band: Band, first: Array, last: Array, shift: Array, length: Array) -> Any:
    """The first and last of `length` columns that the rows from `first` to `last` pair with."""
    return band.reach(first + shift, last + shift, (jnp.zeros_like(length), length - 1))


def count_tiles(size: Array, edge: int) -> Array:
    return jnp.where(size > 0, (size - 1) // edge + 1, 0)


def as_block(rows: Array, owned: Array) -> Array:
    """`[T, ..., D]` as the widened matrices `[..., T, D]`."""
    return jnp.moveaxis(where_rows(owned, dtypes.widen(rows)), 0, -2)


def as_rows(block: Array) -> Array:
    return jnp.moveaxis(block, -2, 0)


def zero_blocks(like: PyTree, size: int) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros((*x.shape[1:-1], size, x.shape[-1]), x.dtype), like)


class Tiling(NamedTuple):
    """Which tiles a loop visits, and how large they may be."""

    height: int
    width: int
    band: Band = Band()
    depth: int = 1
    """How many numbers a tile holds for each pair."""


class Visitor(Protocol):
    """What a loop does along one row of tiles. It is hashable, and sees arrays as blocks."""

    @property
    def tiling(self) -> Tiling: ...

    def start(self, zeros: Sides, long: bool) -> Any:
        """The first state, given zeros like the left and shared results.

        A `long` row may have so many tiles that a plain sum over them would drift.
        """

    def step(self, state: Any, tile: Tile, blocks: Sides) -> tuple[Any, PyTree]:
        """The next state, and what to add to the right results. The tile may own no column."""

    def finish(self, state: Any) -> Sides:
        """The left results, and what to add to the shared ones."""
