"""The geometry of tiles.

Sequence i of one batch and sequence i of another form a matrix, with a row for each slot of the
first (the queries) and a column for each slot of the second (the keys). It is cut into tiles. No
tile reads another sequence, as `0 * NaN` in a matrix product would cross any mask.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxseq._base.indexing import iota
from jaxseq._base.transforms import PyTree


class Sides(NamedTuple):
    """Arrays with a leading axis of rows, of columns, and arrays that all tiles share."""

    rows: PyTree = ()
    columns: PyTree = ()
    shared: PyTree = ()


class Window(NamedTuple):
    """The columns from `position - left` to `position + right`. None leaves a side open."""

    left: int | None = None
    right: int | None = None


class Edge(NamedTuple):
    """The rows of a tile, or its columns."""

    indices: Array  # [T], within the sequence.
    slots: Array  # [T], within the buffer; -1 for padding, which reads as zero.

    @property
    def valid(self) -> Array:
        return self.slots >= 0


def edge(start: Array, first: Array, stop: Array, size: int) -> Edge:
    """`size` indices from `first` on, in the sequence at slot `start`; padding from `stop` on."""
    indices = first + iota(size)
    return Edge(indices, jnp.where(iota(size) < stop - first, start + indices, -1))


class Tile(NamedTuple):
    rows: Edge
    columns: Edge
    positions: Array  # [T]: each row's own column. The ends line up, so the last row's is the last.

    def mask(self, window: Window) -> Array:
        """`[T, S]`: the pairs that count."""
        mask = self.rows.valid[:, None] & self.columns.valid[None]
        distance = self.columns.indices[None] - self.positions[:, None]
        if window.left is not None:
            mask &= distance >= -window.left
        if window.right is not None:
            mask &= distance <= window.right
        return mask


def as_block(rows: Array) -> Array:
    """`[T, ..., D]` as a stack of matrices, `[..., T, D]`."""
    return jnp.moveaxis(rows, 0, -2) if rows.ndim > 2 else rows


def as_rows(block: Array) -> Array:
    return jnp.moveaxis(block, -2, 0) if block.ndim > 2 else block


class Tiling(NamedTuple):
    """Which tiles an op needs, and how large they may be."""

    height: int
    width: int
    depth: int = 1  # How many numbers a tile holds for each pair.
    window: Window = Window()
    min_edge: int = 32  # On a CPU, a smaller tile is not worth its step.

    def fit(self, rows: float, columns: float, cpu: bool) -> tuple[int, int]:
        """The height and width for sequences of these mean lengths."""
        if cpu:  # Padding costs as much as real pairs do, so a sequence gets several tiles.
            height = _power_of_two(max(rows / 4, min(rows, self.min_edge / 2)), self.height)
            return height, _power_of_two(max(columns / 4, min(columns, self.min_edge)), self.width)
        # Each step waits for the host, and tensor cores want multiples of 16.
        height = _power_of_two(max(rows, 16), min(self.height, 256))
        is_decoding = height == 16 and self.width > 1
        return height, _power_of_two(max(2 * columns, 16), self.width * (4 if is_decoding else 1))


def _power_of_two(size: float, limit: int) -> int:
    return min(1 << math.ceil(math.log2(max(size, 1))), limit)
