"""Which tiles each trip of the loop takes, and how many at once."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxseq._base.indexing import ceil_div, iota, row_count, row_size, take_rows
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels.blockwise.tiles import Sides, Tiling
from jaxseq._kernels.runs import Runs
from jaxseq._kernels.sort import sort_by

_MAX_LANES = 128
# The numbers in one step. On a CPU they stay in cache. Elsewhere they follow the operands' size.
_CPU_STEP, _MIN_STEP, _MAX_STEP = 2**20, 2**21, 2**26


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


def sorted_blocks(runs: tuple[Runs, Runs], tiling: Tiling, height: int, size: int) -> Any:
    """`[size, fields of Block]` with the most columns first, and how many are in use."""
    offsets = offset_math.count_before(ceil_div(runs[0][1], height))
    expand = jax.vmap(offset_math.expand, (0, None, None))
    fields = expand(jnp.stack([offsets[:-1], *runs[0], *runs[1]]), offsets, size)
    first_block, row_start, rows, column_start, columns = offset_math.without_tail(
        fields.T, offsets
    ).T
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


def step_shape(
    tiling: Tiling, batch: int, inputs: Sides, results: Sides, *, cpu: bool, can_merge: bool
) -> StepShape:
    rows, columns = map(row_count, inputs[:2])
    means = rows / batch, columns / batch
    split = not cpu and can_merge and tiling.is_decoding(*means)
    height, width = tiling.fit(*means, cpu)
    height, width = min(height, rows), min(width, max(columns, 1))
    blocks = min(rows, (rows + batch * (height - 1)) // height)
    per_lane = (
        height * width * max(tiling.depth, 1)
        + height * row_size((inputs.rows, results.rows))
        + width * row_size((inputs.columns, results.columns))
        + sum(x.size for x in jax.tree.leaves(results.shared))
    )
    operands = sum(x.size for x in jax.tree.leaves((inputs, results)))
    numbers = _CPU_STEP if cpu else min(max(3 * operands, _MIN_STEP), _MAX_STEP)
    if cpu and rows / batch <= height < width:  # With a lane a sequence, a long one idles the rest.
        numbers //= 8
    min_lanes = 2 if tiling.height == 1 else 1  # One product uses one core.
    lanes = max(numbers // per_lane, min_lanes)
    if not cpu:  # A power of two, as the sizes of batches and caches usually are.
        lanes = 2 ** round(math.log2(lanes))
    useful_lanes = blocks + columns // width if split else blocks
    return StepShape(min(lanes, useful_lanes, _MAX_LANES), height, width, blocks, split)


def tiles_at(schedule: Array, offsets: Array, tile_ids: Array, width: int) -> tuple[Block, Array]:
    """These tiles and the ids of their blocks. Block b has tiles `offsets[b]:offsets[b + 1]`."""
    block_ids = jnp.searchsorted(offsets[1:], tile_ids, side="right", method="scan_unrolled")
    block = Block(*take_rows(schedule, block_ids).T)
    first = block.first_column + (tile_ids - take_rows(offsets, block_ids)) * width
    first = jnp.where(tile_ids < offsets[-1], first, block.column_stop)
    return block._replace(first_column=first), block_ids
