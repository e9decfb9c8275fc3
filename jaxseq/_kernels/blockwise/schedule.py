"""Which tiles each iteration of the loop takes, and how many at once."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxseq._base.indexing import ceil_div, iota, row_count, row_size, take_rows
from jaxseq._kernels.blockwise.tiles import Sides, Tiling
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.rearrange.ranges import Ranges
from jaxseq._kernels.sort.stable import sort_by

MAX_LANES = 128
_MIN_STEP, _MAX_STEP = 2**21, 2**26  # Bounds on the elements in one step.


class Block(NamedTuple):
    """A block of rows. Each range is the first slot of the sequence, and two indices in it."""

    row_start: Array
    first_row: Array
    row_stop: Array
    column_start: Array
    first_column: Array
    column_stop: Array
    first_position: Array


class StepShape(NamedTuple):
    lanes: int
    height: int
    width: int
    blocks: int  # The most blocks of rows that there can be.
    split: bool  # Whether a block's tiles are spread over lanes.


def sorted_blocks(ranges: tuple[Ranges, Ranges], tiling: Tiling, height: int, size: int) -> Any:
    """`[size, fields of Block]` with the most columns first, and how many are in use."""
    offsets = offset_math.prefix_sums(ceil_div(ranges[0][1], height))
    expand = jax.vmap(offset_math.expand, (0, None, None))
    fields = expand(jnp.stack([offsets[:-1], *ranges[0], *ranges[1]]), offsets, size)
    fields = offset_math.mask_tail(fields.T, offsets).T
    first_block, row_start, rows, column_start, columns = fields
    first_row = (iota(size) - first_block) * height
    position = first_row + columns - rows
    first, stop, window = jnp.zeros_like(columns), columns, tiling.window
    if window.left is not None:
        first = jnp.maximum(position - window.left, 0)
    if window.right is not None:
        stop = jnp.minimum(position + height + window.right, columns)
    blocks = Block(row_start, first_row, rows, column_start, first, stop, position)
    if tiling.width > 1:  # Unused blocks stay last, as the sort is stable.
        blocks = sort_by(jnp.minimum(first - stop, 0), blocks)[1]
    return jnp.stack(blocks, 1), offsets[-1]


def power_of_two(size: float, limit: int) -> int:
    return min(1 << math.ceil(math.log2(max(size, 1))), limit)


def one_lane(
    tiling: Tiling, height: int, width: int, batch: int, inputs: Sides, results: Sides
) -> tuple[StepShape, int]:
    """A step with one tile of at most this size, and how many elements it holds."""
    rows, columns = map(row_count, inputs[:2])
    height, width = min(height, rows), min(width, max(columns, 1))
    blocks = min(rows, (rows + batch * (height - 1)) // height)
    elements = (
        height * width * max(tiling.depth, 1)
        + height * row_size((inputs.rows, results.rows))
        + width * row_size((inputs.columns, results.columns))
        + sum(x.size for x in jax.tree.leaves(results.shared))
    )
    return StepShape(1, height, width, blocks, False), elements


def _is_decoding(tiling: Tiling, rows: float, columns: float) -> bool:
    """Whether sequences of these mean lengths have few rows, and several tiles of columns."""
    return tiling.height > 1 and rows <= 8 and columns > max(tiling.width, 256)


def _tile_shape(tiling: Tiling, rows: float, columns: float) -> tuple[int, int]:
    """The height and width for sequences of these mean lengths."""
    if 1 in (tiling.height, tiling.width):  # Each tile of a grouped product copies a whole matrix.
        height, width = (power_of_two(max(x, 16), 1024) for x in (rows, columns))
        return (1, width) if tiling.height == 1 else (height, 1)
    if _is_decoding(tiling, rows, columns):
        return power_of_two(rows, tiling.height), max(tiling.width, 256)
    # Every step moves the queries and keys through memory. Tensor cores want multiples of 16.
    queries = max(rows / 2, min(rows, 64), 16)
    keys = max(columns / 2, 2 * min(columns, tiling.min_edge), 16)
    return power_of_two(queries, tiling.height), power_of_two(keys, max(tiling.width, 512))


def step_shape(
    tiling: Tiling, batch: int, inputs: Sides, results: Sides, can_merge: bool
) -> StepShape:
    """Steps as large as memory allows, since each waits for the host."""
    rows, columns = map(row_count, inputs[:2])
    means = rows / batch, columns / batch
    shape, per_lane = one_lane(tiling, *_tile_shape(tiling, *means), batch, inputs, results)
    operands = sum(x.size for x in jax.tree.leaves((inputs, results)))
    elements = min(max(3 * operands, _MIN_STEP), _MAX_STEP)
    lanes = max(elements // per_lane, 2 if tiling.height == 1 else 1)
    lanes = 2 ** round(math.log2(lanes))  # As the sizes of batches and caches usually are.
    split = can_merge and _is_decoding(tiling, *means)
    useful_lanes = shape.blocks + columns // shape.width if split else shape.blocks
    return shape._replace(lanes=min(lanes, useful_lanes, MAX_LANES), split=split)


def tiles_at(schedule: Array, offsets: Array, tile_ids: Array, width: int) -> tuple[Block, Array]:
    """These tiles and the ids of their blocks. Block b has tiles `offsets[b]:offsets[b + 1]`."""
    block_ids = jnp.searchsorted(offsets[1:], tile_ids, side="right", method="scan_unrolled")
    block = Block(*take_rows(schedule, block_ids).T)
    first = block.first_column + (tile_ids - take_rows(offsets, block_ids)) * width
    first = jnp.where(tile_ids < offsets[-1], first, block.column_stop)
    return block._replace(first_column=first), block_ids
