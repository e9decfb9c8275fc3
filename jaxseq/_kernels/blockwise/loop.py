"""The one loop over tiles, for every device. For its derivatives see `derivatives`.

    for each block of rows:             # `lanes` of them at once
        state = init()
        for each block of columns:      # within the window
            state = step(state, tile)
        write finish(state)

Blocks of rows are sorted by their number of steps, so that few lanes idle. Decoding has too few
blocks to fill an accelerator, so there the keys are split, as in Flash-Decoding: each lane takes
one tile, and the lanes of one block merge their states.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from jaxseq._base import dtypes, indexing
from jaxseq._base.indexing import ceil_div, iota, put_rows, take_rows, where_rows
from jaxseq._base.tracing import loops, platform
from jaxseq._base.tracing.transforms import PyTree, max_over_vmap
from jaxseq._kernels.blockwise import cpu, schedule, tiles
from jaxseq._kernels.blockwise.schedule import Block, sorted_blocks, tiles_at
from jaxseq._kernels.blockwise.tiles import Edge, Sides, Tile, Tiling
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.rearrange.ranges import Ranges


class Reduction(NamedTuple):
    """What the loop computes for one block of rows. It sees arrays widened, and `as_block`."""

    tiling: Tiling
    init: Callable[[Sides], Any]
    """The first state, given zeros like a block of the results."""
    step: Callable[[Any, Tile, Sides], tuple[Any, PyTree]]
    """The next state, and what to add to the results of the columns. A tile may be all padding."""
    finish: Callable[[Any], Sides]
    """The results of the rows, and what to add to the shared ones."""
    merge: Callable[[Any, Any], Any] | None = None
    """Given all lanes' states and `reduce(op, x, identity)` over each block's lanes, its state."""


def summed(tiling: Tiling, terms: Callable[[Tile, Sides], Sides]) -> Reduction:
    """Adds up the `terms` of all tiles, which must be zero for padding, shared ones aside."""

    def step(state: Sides, tile: Tile, blocks: Sides) -> tuple[Sides, PyTree]:
        rows, columns, shared = terms(tile, blocks)
        shared = jax.tree.map(lambda x: where_rows(tile.columns.valid[0], x), shared)
        return jax.tree.map(jnp.add, state, Sides(rows, (), shared)), columns

    def merge(state: Sides, reduce: Any) -> Any:
        return jax.tree.map(lambda x: reduce(jnp.sum, x, 0), state)

    return Reduction(tiling, lambda zeros: zeros._replace(columns=()), step, lambda x: x, merge)


def zero_blocks(like: Sides, height: int, width: int) -> Sides:
    """Zeros like the part of `like` that belongs to one tile."""

    def zeros(size: int, x: Any) -> Array:
        return tiles.as_block(jnp.zeros((size, *x.shape[1:]), dtypes.accumulator(x.dtype)))

    rows = jax.tree.map(functools.partial(zeros, height), like.rows)
    columns = jax.tree.map(functools.partial(zeros, width), like.columns)
    return Sides(rows, columns, jax.tree.map(jnp.zeros_like, like.shared))


def _gather(x: Array, edges: Edge) -> Array:
    return where_rows(edges.valid, take_rows(x, edges.slots))


class _Device(NamedTuple):
    """What differs between the loop's variants."""

    step_shape: Callable[..., schedule.StepShape] = schedule.step_shape
    gather: Callable[[Array, Edge], Array] = _gather
    tensor_cores: bool = True

    def read(self, tree: PyTree, edges: Edge) -> PyTree:
        return jax.tree.map(lambda x: jax.vmap(tiles.as_block)(self.gather(x, edges)), tree)


def _write(tree: PyTree, blocks: PyTree, edges: Edge, how: str) -> PyTree:
    def write(x: Array, block: Array) -> Array:
        rows = jax.vmap(tiles.as_rows)(block).astype(x.dtype)
        return put_rows(x, edges.slots, rows, how, unique=how == "set")

    return jax.tree.map(write, tree, blocks)


def _reduce_by_block(block_ids: Array, op: Callable[..., Array], x: Array, identity: Any) -> Array:
    """Gives each lane the reduction of `x` over its block. Unlike a scatter, in a fixed order."""
    return op(where_rows(block_ids[:, None] == block_ids[None], x[None], identity), 1)


def _loop(
    ranges: tuple[Ranges, Ranges],
    inputs: Sides,
    *,
    like: Any,
    reduction: Reduction,
    device: _Device,
) -> Sides:
    shapes: Sides = jax.tree.unflatten(*like)
    results: Sides = jax.tree.map(lambda x: jnp.zeros(x.shape, dtypes.accumulator(x.dtype)), shapes)
    if (
        device.tensor_cores
    ):  # A row is written once, so it need not be wide. A CPU's scatter would widen all.
        results = results._replace(rows=jax.tree.map(jnp.zeros_like, shapes.rows))
    tiling, batch, can_merge = reduction.tiling, len(ranges[0][0]), reduction.merge is not None
    lanes, height, width, size, split = device.step_shape(tiling, batch, inputs, results, can_merge)
    table, count = sorted_blocks(ranges, tiling, height, size + -size % lanes)
    edges = jax.vmap(tiles.edge, (0, 0, 0, None))
    zeros = zero_blocks(shapes, height, width)
    init = jax.vmap(functools.partial(reduction.init, zeros), axis_size=lanes)

    @functools.partial(jax.vmap, in_axes=(0, 0, Sides(0, 0, None)))
    def step(state: Any, tile: tuple[Edge, Edge, Array], blocks: Sides) -> Any:
        return reduction.step(
            state, Tile(*tile, device.tensor_cores), jax.tree.map(dtypes.widen, blocks)
        )

    def scan_columns(block: Block, state: Any, results: Sides) -> tuple[Any, Sides]:
        rows = edges(block.row_start, block.first_row, block.row_stop, height)
        positions = block.first_position[:, None] + iota(height)[None]
        row_inputs = device.read(inputs.rows, rows)

        def over_columns(j: Array, carry: Any) -> Any:
            first = block.first_column + j * width
            columns = edges(block.column_start, first, block.column_stop, width)
            blocks = Sides(row_inputs, device.read(inputs.columns, columns), inputs.shared)
            state, terms = step(carry[0], (rows, columns, positions), blocks)
            return state, _write(carry[1], terms, columns, "add")

        if split or tiling.width == 1:  # A single step.
            state, columns = over_columns(jnp.int32(0), (state, results.columns))
        else:
            steps = max_over_vmap(ceil_div((block.column_stop - block.first_column).max(), width))
            state, columns = loops.fori_loop(steps, over_columns, (state, results.columns))
        return state, results._replace(columns=columns)

    def finish(block: Block, state: Any, results: Sides) -> Sides:
        rows = edges(block.row_start, block.first_row, block.row_stop, height)
        done = jax.vmap(reduction.finish, axis_size=lanes)(state)
        terms = jax.tree.map(lambda x: where_rows(rows.valid[:, 0], x).sum(0), done.shared)
        shared = jax.tree.map(jnp.add, results.shared, terms)
        return Sides(_write(results.rows, done.rows, rows, "set"), results.columns, shared)

    def over_rows(i: Array, results: Sides) -> Sides:
        block = Block(*indexing.slice_rows(table, i * lanes, lanes).T)
        return finish(block, *scan_columns(block, init(), results))

    def over_tiles(i: Array, carry: tuple[Any, Sides]) -> tuple[Any, Sides]:
        assert reduction.merge is not None
        tile, block_ids = tiles_at(table, tile_offsets, i * lanes + iota(lanes), width)
        state, results = scan_columns(tile, *carry)
        state = reduction.merge(state, functools.partial(_reduce_by_block, block_ids))
        # Only the lane with a block's last tile writes its rows.
        remaining = tile.column_stop - tile.first_column
        is_last = (remaining > 0) & (remaining <= width)
        finished = tile._replace(row_stop=jnp.where(is_last, tile.row_stop, 0))
        # An unfinished block carries its state into the first lane of the next iteration.
        carries = (iota(lanes) == 0) & (remaining[-1] > width)
        next_state = jax.tree.map(lambda x, new: where_rows(carries, x[-1:], new), state, init())
        return next_state, finish(finished, state, results)

    if split:
        blocks = Block(*table.T)
        tile_counts = ceil_div(blocks.column_stop - blocks.first_column, width)
        tile_offsets = offset_math.prefix_sums(tile_counts)
        iterations = max_over_vmap(ceil_div(tile_offsets[-1], lanes))
        results = loops.fori_loop(iterations, over_tiles, (init(), results))[1]
    else:
        results = loops.fori_loop(max_over_vmap(ceil_div(count, lanes)), over_rows, results)
    return cast(Sides, jax.tree.map(lambda x, y: x.astype(y.dtype), results, shapes))


loop_on_cpu = functools.partial(_loop, device=_Device(cpu.step_shape, cpu.gather, False))
_dispatch = platform.kernel(serial=loop_on_cpu)(functools.partial(_loop, device=_Device()))


def reduce_tiles(
    reduction: Reduction, ranges: tuple[Ranges, Ranges], inputs: Sides, like: Sides
) -> Sides:
    """Results shaped `like`, and zero outside the sequences.

    `ranges` has the sequences of rows and those of columns. `inputs` needs an array of either.
    """
    if len(ranges[0][0]) == 0 or indexing.row_count(inputs.rows) == 0:
        return cast(Sides, jax.tree.map(jnp.zeros_like, like))
    shapes, tree = jax.tree.flatten(like)
    return _dispatch(ranges, inputs, like=(tree, tuple(shapes)), reduction=reduction)
