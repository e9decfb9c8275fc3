"""Which tiles each iteration of the loop takes, and how many at once."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base.indexing import (
    ceil_div,
    iota,
    max_blocks,
    row_count,
    row_size,
    take_rows,
    where_rows,
)
from jaxseq._kernels.blockwise.tiles import SequencePairs, Sides, Tiling
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.sort.stable import sort_by

MAX_LANES = 128

# An edge of a size class's tile is on average this many times that of the class before, and fits
# at least this often into its buffer.
_CLASS_RATIO, _MIN_TILES = 4, 3
_CLASS_SPAN = 3  # A class's tile is made for this many times its shortest length.
_MAX_COMPARED = 2**17  # Up to here, comparing every block with every offset compiles fastest.

# On an accelerator, a step holds this many times the elements of the operands, within bounds.
_STEP_PER_OPERAND, _MIN_STEP, _MAX_STEP = 3, 2**21, 2**26
_LONG_CLASS_DIVISOR = 6  # A class of long sequences has few blocks, and so gets a smaller step.
_MIN_EDGE = 16  # Tensor cores want multiples of this.
_MAX_WIDTH = 512  # Unless the tiling allows more.
_MAX_GROUPED_EDGE = 1024
_UNCUT_HEIGHT = 64  # Up to this mean length, a sequence's rows are one block.
_MAX_DECODING_ROWS, _DECODING_WIDTH = 8, 256


class Block(NamedTuple):
    """A block of rows, and the columns in its window. Each field has an entry for each block."""

    row_start: Array  # The slot at which its sequence of rows starts.
    first_row: Array  # These two count from there.
    row_stop: Array  # The end of the sequence, which may lie past the block.
    column_start: Array  # Likewise for the columns.
    first_column: Array
    column_stop: Array
    first_position: Array  # The column on the diagonal of `first_row`.


class Schedule(NamedTuple):
    """All blocks. For several lanes, those of the most columns come first."""

    table: Array  # [blocks, fields of Block], so that one slice or gather reads all fields.
    in_use: Array  # How many there are. The rest of the table has no rows or columns.


class StepShape(NamedTuple):
    """A step of the loop computes `lanes` tiles of `height` rows and `width` columns."""

    lanes: int
    height: int
    width: int
    blocks: int  # The most blocks of rows that there can be.
    elements: int  # How many numbers a lane holds.
    split: bool = False  # Whether a block's tiles are spread over lanes.
    in_place: bool = False  # Whether the columns are read where they lie, and not copied.


class Sizes(NamedTuple):
    """The static sizes from which a device picks its step."""

    batch: int
    rows: int  # The two capacities.
    columns: int
    row_size: int  # The numbers in a row of all inputs and results.
    column_size: int
    shared_size: int  # Of the results.
    operand_size: int  # Of everything.

    @staticmethod
    def of(pairs: SequencePairs, tiling: Tiling, inputs: Sides, results: Sides) -> "Sizes":
        columns = row_count(inputs.columns)
        if columns and pairs.page_table is not None:  # Sequences may share pages, or leave some.
            columns = pairs.page_table.size * tiling.page_size
        return Sizes(
            batch=len(pairs.rows.starts),
            rows=row_count(inputs.rows),
            columns=columns,
            row_size=row_size((inputs.rows, results.rows)),
            column_size=row_size((inputs.columns, results.columns)),
            shared_size=sum(x.size for x in jax.tree.leaves(results.shared)),
            operand_size=sum(x.size for x in jax.tree.leaves((inputs, results))),
        )


class Lengths(NamedTuple):
    """Those of the sequences that a step is made for."""

    rows: float
    columns: float


def sorted_blocks(pairs: SequencePairs, tiling: Tiling, shape: StepShape) -> Schedule:
    """Cuts each sequence's rows into blocks. The table is padded to a multiple of the lanes."""
    height, size = shape.height, shape.blocks + -shape.blocks % shape.lanes
    offsets = offset_math.prefix_sums(ceil_div(pairs.rows.lengths, height))
    if size * len(offsets) <= _MAX_COMPARED:
        ids = lax.argmax(iota(size)[:, None] < offsets[None, 1:], 1, np.int32)
    else:
        ids = offset_math.segment_ids(offsets, size)
    fields = take_rows([offsets[:-1], *pairs.rows, *pairs.columns], ids)
    first_block, row_start, rows, column_start, columns = (
        offset_math.mask_tail(x, offsets) for x in fields
    )
    first_row = (iota(size) - first_block) * height
    position = first_row + columns - rows  # The last row is aligned with the last column.
    first, stop, window = jnp.zeros_like(columns), columns, tiling.window
    if window.left is not None:
        first = jnp.maximum(position - window.left, 0)
    if window.right is not None:
        stop = jnp.minimum(position + height + window.right, columns)
    blocks = Block(row_start, first_row, rows, column_start, first, stop, position)
    if shape.lanes > 1 and not tiling.single_column:  # Unused blocks stay last: it is stable.
        _, blocks = sort_by(jnp.minimum(first - stop, 0), blocks)
    return Schedule(jnp.stack(blocks, 1), offsets[-1])


def power_of_two(size: float, limit: int) -> int:
    return min(1 << math.ceil(math.log2(max(size, 1))), limit)


def one_lane(tiling: Tiling, height: int, width: int, sizes: Sizes) -> StepShape:
    """A step with one tile of at most this size."""
    height, width = min(height, sizes.rows), min(width, max(sizes.columns, 1))
    blocks = max_blocks(sizes.rows, sizes.batch, height)
    elements = height * (width * max(tiling.depth, 1) + sizes.row_size) + width * sizes.column_size
    return StepShape(1, height, width, blocks, elements + sizes.shared_size)


def size_classes(
    pairs: SequencePairs, tiling: Tiling, sizes: Sizes, step_shape: Callable[[Lengths], StepShape]
) -> list[tuple[StepShape, SequencePairs]]:
    """A step for the mean sequence, and if that is short, one or two for longer ones.

    Tiny or empty sequences lower the mean, and a long one among them would crawl in their tiles.
    But each class is a loop to compile, so it must have much larger tiles than the one before.
    Each step comes with its own sequences. The others have no rows there.
    """
    mean = Lengths(sizes.rows / sizes.batch, sizes.columns / sizes.batch)
    is_cut = np.array([not tiling.single_row, not tiling.single_column])
    rows, columns = pairs.rows.lengths, pairs.columns.lengths
    shape, classes = step_shape(mean), []

    def with_rows(lengths: Array) -> SequencePairs:
        return pairs._replace(rows=pairs.rows._replace(lengths=lengths))

    for shortest in tiling.class_starts:
        larger = step_shape(Lengths(*np.maximum(mean, is_cut * _CLASS_SPAN * shortest)))
        edges = np.array([larger.height, larger.width])
        fits = (is_cut * _MIN_TILES * edges <= [sizes.rows, sizes.columns]).all()
        if fits and edges.prod() >= shape.height * shape.width * _CLASS_RATIO ** is_cut.sum():
            is_long = (rows >= shortest * int(is_cut[0])) & (columns >= shortest * int(is_cut[1]))
            # A few rows against very many columns would keep a single lane busy for long.
            if larger.width >= _CLASS_RATIO * shape.width and not shape.in_place:
                is_long |= columns >= shortest**2
            classes.append((shape, with_rows(where_rows(~is_long, rows))))
            shape, rows = larger, where_rows(is_long, rows)
    return [*classes, (shape, with_rows(rows))]


def _is_decoding(tiling: Tiling, rows: float, columns: float) -> bool:
    """Whether sequences of these mean lengths have few rows, and several tiles of columns."""
    has_few_rows = rows <= _MAX_DECODING_ROWS and not tiling.single_row
    return has_few_rows and columns > max(tiling.max_width, _DECODING_WIDTH)


def _tile_shape(tiling: Tiling, rows: float, columns: float) -> tuple[int, int]:
    """The height and width for sequences of these mean lengths."""
    # Each tile of a grouped product copies a whole matrix, so a sequence gets about one.
    if tiling.single_row:
        return 1, power_of_two(max(columns, _MIN_EDGE), _MAX_GROUPED_EDGE)
    if tiling.single_column:
        return power_of_two(max(rows, _MIN_EDGE), _MAX_GROUPED_EDGE), 1
    if _is_decoding(tiling, rows, columns):
        return power_of_two(rows, tiling.max_height), max(tiling.max_width, _DECODING_WIDTH)
    # Every step moves the queries and keys through memory, so tiles span half a sequence or more.
    height = max(rows / 2, min(rows, _UNCUT_HEIGHT), _MIN_EDGE)
    width = max(columns / 2, 2 * min(columns, tiling.min_edge), _MIN_EDGE)
    max_width = max(tiling.max_width, _MAX_WIDTH)
    return power_of_two(height, tiling.max_height), power_of_two(width, max_width)


def step_shape(tiling: Tiling, sizes: Sizes, lengths: Lengths) -> StepShape:
    """Steps as large as memory allows, since each waits for the host."""
    shape = one_lane(tiling, *_tile_shape(tiling, *lengths), sizes)
    elements = min(max(_STEP_PER_OPERAND * sizes.operand_size, _MIN_STEP), _MAX_STEP)
    if lengths.rows > sizes.rows / sizes.batch:
        elements //= _LONG_CLASS_DIVISOR
    lanes = max(elements // shape.elements, 2 if tiling.single_row else 1)
    lanes = 2 ** round(math.log2(lanes))  # As the sizes of batches and caches usually are.
    split = tiling.can_merge and _is_decoding(tiling, *lengths)
    useful_lanes = shape.blocks + sizes.columns // shape.width if split else shape.blocks
    return shape._replace(lanes=min(lanes, useful_lanes, MAX_LANES), split=split)


def tiles_at(table: Array, offsets: Array, tile_ids: Array, width: int) -> tuple[Block, Array]:
    """These tiles and the ids of their blocks. Block b has tiles `offsets[b]:offsets[b + 1]`.

    A tile is its block with `first_column` advanced. One past the last has no columns left.
    """
    block_ids = jnp.searchsorted(offsets[1:], tile_ids, side="right", method="scan_unrolled")
    block = Block(*take_rows(table, block_ids).T)
    first = block.first_column + (tile_ids - take_rows(offsets, block_ids)) * width
    first = jnp.where(tile_ids < offsets[-1], first, block.column_stop)
    return block._replace(first_column=first), block_ids
