"""The geometry of tiles.

Sequence i of one batch and sequence i of another form a matrix, with a row for each slot of the
first (the queries) and a column for each slot of the second (the keys). It is cut into tiles. No
tile reads another sequence, as `0 * NaN` in a matrix product would cross any mask.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import iota
from jaxseq._base.transforms import PyTree
from jaxseq._kernels.barrier import pinned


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
    on_cpu: bool

    def operand(self, x: Array, dtype: np.dtype) -> Array:
        """`x` for a matrix product of data that came in `dtype`. Tensor cores take it narrow."""
        return x.astype(dtype) if dtype.itemsize == 2 and not self.on_cpu else x

    def stored(self, x: Array, dtype: np.dtype) -> Array:
        """`x`, rounded as an operand. The product that computes it then writes half the bytes."""
        narrow = self.operand(x, dtype)
        return x if narrow is x else pinned(narrow).astype(x.dtype)

    def mask(self, window: Window) -> Array:
        """`[T, S]`: the pairs that count."""
        mask = self.rows.valid[:, None] & self.columns.valid[None]
        distance = self.columns.indices[None] - self.positions[:, None]
        if window.left is not None:
            mask &= distance >= -window.left
        if window.right is not None:
            mask &= distance <= window.right
        # A GPU fuses a stored mask into the product that it applies to, but not a computed one.
        return mask if self.on_cpu else cast(Array, lax.optimization_barrier(mask))


def operand_dtype(arrays: Sequence[Array], precision: lax.PrecisionLike) -> np.dtype:
    """Half precision if all `arrays` have it, unless the user has chosen a `precision`."""
    dtype = dtypes.promote(*arrays)
    return dtype if precision is None else dtypes.accumulator(dtype)


def as_block(rows: Array) -> Array:
    """`[T, ..., D]` as a stack of matrices, `[..., T, D]`."""
    return jnp.moveaxis(rows, 0, -2) if rows.ndim > 2 else rows


def as_rows(block: Array) -> Array:
    return jnp.moveaxis(block, -2, 0) if block.ndim > 2 else block


class Tiling(NamedTuple):
    """Which tiles an op needs, and how large they may be on a CPU. An edge of 1 is fixed."""

    height: int
    width: int
    depth: int = 1  # How many numbers a tile holds for each pair.
    window: Window = Window()
    min_edge: int = 32  # On a CPU, a smaller tile is not worth its step.

    def fit(self, rows: float, columns: float, cpu: bool) -> tuple[int, int]:
        """The height and width for sequences of these mean lengths."""
        if cpu:  # Padding costs as much as real pairs do, so a sequence gets several tiles.
            edges = [max(x / 4, min(x, self.min_edge)) for x in (rows, columns)]
            return _power_of_two(edges[0], self.height), _power_of_two(edges[1], self.width)
        if 1 in (self.height, self.width):  # Each tile of a grouped product copies a whole matrix.
            height, width = (_power_of_two(max(x, 16), 1024) for x in (rows, columns))
            return (1, width) if self.height == 1 else (height, 1)
        if self.is_decoding(rows, columns):
            return _power_of_two(rows, self.height), max(self.width, 256)
        # Every step moves the queries and keys through memory. Tensor cores want multiples of 16.
        height = _power_of_two(max(rows / 2, min(rows, 64), 16), self.height)
        keys = max(columns / 2, 2 * min(columns, self.min_edge), 16)
        return height, _power_of_two(keys, max(self.width, 512))

    def is_decoding(self, rows: float, columns: float) -> bool:
        """Whether sequences of these mean lengths have few rows, and several tiles of columns."""
        return self.height > 1 and rows <= 8 and columns > max(self.width, 256)


def _power_of_two(size: float, limit: int) -> int:
    return min(1 << math.ceil(math.log2(max(size, 1))), limit)
