"""The geometry of tiles.

Sequence i of one batch and sequence i of another form a matrix, with a row for each slot of the
first (the queries) and a column for each slot of the second (the keys). It is cut into tiles. No
tile reads another sequence, as `0 * NaN` in a matrix product would cross any mask.
"""

from collections.abc import Sequence
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import iota
from jaxseq._base.tracing.transforms import PyTree
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.rearrange import pages
from jaxseq._kernels.rearrange.ranges import Ranges


class SequencePairs(NamedTuple):
    """Where each matrix has its rows and its columns, in their two buffers."""

    rows: Ranges
    columns: Ranges
    page_table: Array | None = None
    """`[B, P]`, if the columns lie in pages. Their `starts` are then the rows of this table."""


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


def column_edge(
    pairs: SequencePairs, page_size: int, start: Array, first: Array, stop: Array, size: int
) -> Edge:
    """`edge`, through the page table if there is one."""
    columns = edge(start, first, stop, size)
    if pairs.page_table is None:
        return columns
    slots = pages.slots(pairs.page_table, page_size, start, columns.indices)
    # Or the table would be read again for every number of a row.
    return columns._replace(slots=materialize(jnp.where(columns.valid, slots, -1)))


class Tile(NamedTuple):
    rows: Edge
    columns: Edge
    positions: Array  # [T]: each row's column on the diagonal, aligned bottom-right.
    tensor_cores: bool  # Whether the device multiplies half precision as it is.

    def operand(self, x: Array, dtype: np.dtype) -> Array:
        """`x` for a matrix product of data that came in `dtype`."""
        return x.astype(dtype) if dtype.itemsize == 2 and self.tensor_cores else x

    def rounded(self, x: Array, dtype: np.dtype) -> Array:
        """`x`, rounded as `operand` would. The product that computes it writes half the bytes."""
        narrow = self.operand(x, dtype)
        return x if narrow is x else materialize(narrow).astype(x.dtype)

    def mask(self, window: Window) -> Array:
        """`[T, S]`: the pairs that are not masked."""
        mask = self.rows.valid[:, None] & self.columns.valid[None]
        distance = self.columns.indices[None] - self.positions[:, None]
        if window.left is not None:
            mask &= distance >= -window.left
        if window.right is not None:
            mask &= distance <= window.right
        # A GPU fuses a materialized mask into the product before it, but not a computed one.
        return cast(Array, lax.optimization_barrier(mask)) if self.tensor_cores else mask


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
    """Which tiles an op needs, and bounds from which each device's `step_shape` picks a size."""

    max_height: int
    max_width: int  # An accelerator may exceed it.
    min_edge: int  # On a CPU, a smaller tile is not worth its step.
    depth: int = 1  # How many numbers a tile holds for each pair.
    window: Window = Window()
    page_size: int = 0  # Of the columns, if they have a page table.
    class_starts: tuple[int, ...] = (11, 45, 256)  # The lengths from which a larger tile pays.
    # In a grouped product one side has a single slot in each sequence, which holds a whole matrix.
    single_row: bool = False
    single_column: bool = False
    can_merge: bool = False  # Whether the states of two lanes merge, so that keys may be split.
    # How many of the columns' inputs, from the first on, the step also takes as `Unread`.
    unread: int = 0
