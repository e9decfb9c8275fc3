"""The one loop over tiles, for every device. For its derivatives see `derivatives`.

    for each block of rows:             # `lanes` of them at once
        state = init()
        for each block of columns:      # within the window
            state = step(state, tile)
        write finish(state)

Blocks of rows are sorted by their number of steps, so that few lanes idle.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import dtypes, indexing, loops, platform
from jaxseq._base.indexing import ceil_div, iota, put_rows, row_size, take_rows, where_rows
from jaxseq._base.transforms import PyTree, max_over_vmap
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels.blockwise import tiles
from jaxseq._kernels.blockwise.tiles import Edge, Sides, Tile, Tiling
from jaxseq._kernels.runs import Runs
from jaxseq._kernels.sort import sort_by

_MAX_LANES = 128
# The numbers in one step. On a CPU they stay in cache. Elsewhere they follow the operands' size.
_MIN_STEP, _MAX_STEP = 2**21, 2**25


class Reduction(NamedTuple):
    """What the loop computes for one block of rows. It sees arrays widened, and `as_block`."""

    tiling: Tiling
    init: Callable[[Sides], Any]
    """The first state, given zeros like a block of the results."""
    step: Callable[[Any, Tile, Sides], tuple[Any, PyTree]]
    """The next state, and what to add to the results of the columns. A tile may be all padding."""
    finish: Callable[[Any], Sides]
    """The results of the rows, and what to add to the shared ones."""


def summed(tiling: Tiling, terms: Callable[[Tile, Sides], Sides]) -> Reduction:
    """Adds up the `terms` of all tiles, which must be zero for padding, shared ones aside."""

    def step(state: Sides, tile: Tile, blocks: Sides) -> tuple[Sides, PyTree]:
        rows, columns, shared = terms(tile, blocks)
        shared = jax.tree.map(lambda x: where_rows(tile.columns.valid[0], x), shared)
        return jax.tree.map(jnp.add, state, Sides(rows, (), shared)), columns

    return Reduction(tiling, lambda zeros: zeros._replace(columns=()), step, lambda state: state)


def zero_blocks(like: Sides, height: int, width: int) -> Sides:
    """Zeros like the part of `like` that belongs to one tile."""

    def zeros(size: int, x: Any) -> Array:
        return tiles.as_block(jnp.zeros((size, *x.shape[1:]), dtypes.accumulator(x.dtype)))

    rows = jax.tree.map(functools.partial(zeros, height), like.rows)
    columns = jax.tree.map(functools.partial(zeros, width), like.columns)
    return Sides(rows, columns, jax.tree.map(jnp.zeros_like, like.shared))


class _Block(NamedTuple):
    """A block of rows. Each range is the first slot of the sequence, and two indices in it."""

    row_start: Array
    first_row: Array
    row_stop: Array
    column_start: Array
    first_column: Array
    column_stop: Array
    first_position: Array


def _schedule(runs: tuple[Runs, Runs], tiling: Tiling, height: int, size: int) -> Any:
    """`[size, fields of _Block]` with the most columns first, and how many are in use."""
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
    blocks = _Block(row_start, first_row, rows, column_start, first, stop, position)
    if tiling.width > 1:  # Unused blocks stay last, as the sort is stable.
        blocks = sort_by(jnp.minimum(first - stop, 0), blocks)[1]
    return jnp.stack(blocks, 1), offsets[-1]


def _read(tree: PyTree, edges: Edge, cpu: bool) -> PyTree:
    def read(x: Array) -> Array:
        rows = where_rows(edges.valid, dtypes.widen(take_rows(x, edges.slots)))
        # Fused into a transpose, the gather would jump about in memory, and defeat prefetching.
        return jax.vmap(tiles.as_block)(lax.optimization_barrier(rows) if cpu else rows)

    return jax.tree.map(read, tree)


def _write(tree: PyTree, blocks: PyTree, edges: Edge, how: str) -> PyTree:
    def write(x: Array, block: Array) -> Array:
        rows = jax.vmap(tiles.as_rows)(block)
        return put_rows(x, edges.slots, rows, how, unique=how == "set")

    return jax.tree.map(write, tree, blocks)


def _shape(tiling: Tiling, batch: int, inputs: Sides, results: Sides, cpu: bool) -> tuple[int, ...]:
    """The lanes, height and width of a step, and the most blocks of rows that there can be."""
    rows, columns = map(indexing.row_count, inputs[:2])
    height, width = tiling.fit(rows / batch, columns / batch, cpu)
    height, width = min(height, rows), min(width, max(columns, 1))
    blocks = min(rows, (rows + batch * (height - 1)) // height)
    per_lane = (
        height * width * max(tiling.depth, 1)
        + height * row_size((inputs.rows, results.rows))
        + width * row_size((inputs.columns, results.columns))
        + sum(x.size for x in jax.tree.leaves(results.shared))
    )
    operands = sum(x.size for x in jax.tree.leaves((inputs, results)))
    numbers = _MIN_STEP if cpu else min(max(3 * operands, _MIN_STEP), _MAX_STEP)
    if cpu and rows / batch <= height < width:  # With a lane a sequence, a long one idles the rest.
        numbers //= 16
    return max(min(numbers // per_lane, blocks, _MAX_LANES), 1), height, width, blocks


def _loop(
    runs: tuple[Runs, Runs],
    inputs: Sides,
    results: Sides,
    *,
    reduction: Reduction,
    cpu: bool = False,
) -> Sides:
    lanes, height, width, size = _shape(reduction.tiling, len(runs[0][0]), inputs, results, cpu)
    schedule, count = _schedule(runs, reduction.tiling, height, size + -size % lanes)
    edges = jax.vmap(tiles.edge, (0, 0, 0, None))
    step = jax.vmap(reduction.step, (0, 0, Sides(0, 0, None)))

    def over_rows(i: Array, results: Sides) -> Sides:
        block = _Block(*indexing.rows_at(schedule, i * lanes, lanes).T)
        rows = edges(block.row_start, block.first_row, block.row_stop, height)
        positions = block.first_position[:, None] + iota(height)[None]
        row_inputs = _read(inputs.rows, rows, cpu)

        def over_columns(j: Array, carry: Any) -> Any:
            first = block.first_column + j * width
            columns = edges(block.column_start, first, block.column_stop, width)
            blocks = Sides(row_inputs, _read(inputs.columns, columns, cpu), inputs.shared)
            state, terms = step(carry[0], Tile(rows, columns, positions), blocks)
            return state, _write(carry[1], terms, columns, "add")

        init = functools.partial(reduction.init, zero_blocks(results, height, width))
        carry = jax.vmap(init, axis_size=lanes)(), results.columns
        steps = ceil_div((block.column_stop - block.first_column).max(), width)
        state, columns = loops.repeat(max_over_vmap(steps), over_columns, carry)
        done = jax.vmap(reduction.finish, axis_size=lanes)(state)
        shared = jax.tree.map(lambda x, y: x + y.sum(0), results.shared, done.shared)
        return Sides(_write(results.rows, done.rows, rows, "set"), columns, shared)

    return loops.repeat(max_over_vmap(ceil_div(count, lanes)), over_rows, results)


_on_any_device = platform.kernel(serial=functools.partial(_loop, cpu=True))(_loop)


def reduce_tiles(
    reduction: Reduction, runs: tuple[Runs, Runs], inputs: Sides, like: Sides
) -> Sides:
    """Results shaped `like`, widened, and zero outside the sequences.

    `runs` has the sequences of rows and those of columns. `inputs` needs an array of either.
    """
    zeros: Sides = jax.tree.map(lambda x: jnp.zeros(x.shape, dtypes.accumulator(x.dtype)), like)
    if len(runs[0][0]) == 0 or indexing.row_count(inputs.rows) == 0:
        return zeros
    return _on_any_device(runs, inputs, zeros, reduction=reduction)
