"""The loop over tiles, for every device. For its derivatives see `derivatives`.

    for each block of rows:             # `lanes` of them at once
        state = init()
        for each block of columns:      # within the window
            state = step(state, tile)
        write finish(state)

Blocks of rows are sorted by their number of steps, so that few lanes idle. Decoding has too few
blocks to fill an accelerator, so there the keys are split, as in Flash-Decoding: each lane takes
one tile, and the lanes of one block merge their states. A CPU decodes one row at a time, and reads
the keys in place. Sequences of very different lengths go through a loop for each size class.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array

from jaxseq._base import dtypes, indexing
from jaxseq._base.indexing import ceil_div, iota, put_rows, set_rows, take_rows, where_rows
from jaxseq._base.tracing import loops, platform
from jaxseq._base.tracing.transforms import PyTree, max_over_vmap
from jaxseq._kernels.blockwise import cpu, schedule, tiles
from jaxseq._kernels.blockwise.in_place import Unread
from jaxseq._kernels.blockwise.schedule import Block, Schedule, Sizes, StepShape
from jaxseq._kernels.blockwise.tiles import Edge, SequencePairs, Sides, Tile, Tiling
from jaxseq._kernels.offsets import offset_math

State = TypeVar("State")
"""A pytree with what a block of rows has accumulated so far."""
ReduceLanes = Callable[[Callable[..., Array], Array, Any], Array]
"""`(op, x, identity)`: gives each lane the reduction of `x` over the lanes of its block."""


class Reduction(NamedTuple, Generic[State]):
    """What the loop computes for one block of rows. It sees arrays widened, and `as_block`."""

    tiling: Tiling
    init: Callable[[Sides], State]
    """The first state, given zeros like a block of the results."""
    step: Callable[[State, Tile, Sides], tuple[State, PyTree]]
    """The next state, and what to add to the results of the columns. A tile may be all padding."""
    finish: Callable[[State], Sides]
    """The results of the rows, and what to add to the shared ones."""
    merge: Callable[[State, ReduceLanes], State] | None = None
    """From the states of all lanes to those of their blocks. Without it, keys are never split."""


def summed(tiling: Tiling, terms: Callable[[Tile, Sides], Sides]) -> Reduction[Sides]:
    """Adds up the `terms` of all tiles, which must be zero for padding, shared ones aside."""

    def step(state: Sides, tile: Tile, blocks: Sides) -> tuple[Sides, PyTree]:
        rows, columns, shared = terms(tile, blocks)
        shared = jax.tree.map(lambda x: where_rows(tile.columns.valid[0], x), shared)
        return jax.tree.map(jnp.add, state, Sides(rows, (), shared)), columns

    def merge(state: Sides, reduce: ReduceLanes) -> Sides:
        return cast(Sides, jax.tree.map(lambda x: reduce(jnp.sum, x, 0), state))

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

    step_shape: Callable[..., StepShape] = schedule.step_shape
    gather: Callable[[Array, Edge], Array] = _gather
    tensor_cores: bool = True

    def read(self, tree: PyTree, edges: Edge) -> PyTree:
        return jax.tree.map(lambda x: jax.vmap(tiles.as_block)(self.gather(x, edges)), tree)


def _write(tree: PyTree, blocks: PyTree, edges: Edge, how: str) -> PyTree:
    def write(x: Array, block: Array) -> Array:
        rows = jax.vmap(tiles.as_rows)(block).astype(x.dtype)
        return put_rows(x, edges.slots, rows, how, unique=how == "set")

    return jax.tree.map(write, tree, blocks)


@dataclasses.dataclass(frozen=True)
class _Lanes(Generic[State]):
    """A reduction on all lanes at once. Each state and `Block` has a leading axis of lanes."""

    reduction: Reduction[State]
    device: _Device
    shape: StepShape
    sizes: Sizes
    pairs: SequencePairs
    inputs: Sides
    zeros: Sides  # Like one tile's part of the results.

    def _rows(self, block: Block) -> Edge:
        edges = jax.vmap(tiles.edge, (0, 0, 0, None))
        return edges(block.row_start, block.first_row, block.row_stop, self.shape.height)

    def columns(self, block: Block, j: Array) -> Edge:
        """Those of tile `j`, for one lane."""
        width, page_size = self.shape.width, self.reduction.tiling.page_size
        bounds = block.column_start, block.first_column + j * width, block.column_stop
        return tiles.column_edge(self.pairs, page_size, *bounds, width)

    def _step(
        self, state: State, rows: Edge, columns: Edge, positions: Array, blocks: Sides
    ) -> tuple[State, PyTree]:
        """Of one lane."""
        tile = Tile(rows, columns, positions, self.device.tensor_cores)
        return self.reduction.step(state, tile, jax.tree.map(dtypes.widen, blocks))

    def init(self) -> State:
        return jax.vmap(lambda: self.reduction.init(self.zeros), axis_size=self.shape.lanes)()

    def scan_columns(self, block: Block, state: State, results: Sides) -> tuple[State, Sides]:
        """Steps through each lane's tiles, and adds their terms to the results of the columns."""
        width, rows = self.shape.width, self._rows(block)
        positions = block.first_position[:, None] + iota(self.shape.height)[None]
        row_inputs = self.device.read(self.inputs.rows, rows)
        step = jax.vmap(self._step, (0, 0, 0, 0, Sides(rows=0, columns=0, shared=None)))

        def next_tile(j: Array, carry: tuple[State, PyTree]) -> tuple[State, PyTree]:
            state, sums = carry
            columns = jax.vmap(self.columns, (0, None))(block, j)
            column_inputs = self.device.read(self.inputs.columns, columns)
            blocks = Sides(row_inputs, column_inputs, self.inputs.shared)
            state, terms = step(state, rows, columns, positions, blocks)
            return state, _write(sums, terms, columns, "add")

        fits = self.sizes.columns <= width
        if fits or self.shape.split or self.reduction.tiling.single_column:  # A lane has one tile.
            state, sums = next_tile(jnp.int32(0), (state, results.columns))
        else:
            steps = max_over_vmap(ceil_div((block.column_stop - block.first_column).max(), width))
            state, sums = loops.fori_loop(steps, next_tile, (state, results.columns))
        return state, results._replace(columns=sums)

    def finish(self, block: Block, state: State, results: Sides) -> Sides:
        """Writes each lane's rows, and adds its shared terms if it has any row."""
        rows = self._rows(block)
        done = jax.vmap(self.reduction.finish, axis_size=self.shape.lanes)(state)
        terms = jax.tree.map(lambda x: where_rows(rows.valid[:, 0], x).sum(0), done.shared)
        shared = jax.tree.map(jnp.add, results.shared, terms)
        return Sides(_write(results.rows, done.rows, rows, "set"), results.columns, shared)


def _loop_over_blocks(lanes: _Lanes[State], blocks: Schedule, results: Sides) -> Sides:
    """In each iteration, every lane takes a block of rows through all of its tiles."""
    count = lanes.shape.lanes

    def iteration(i: Array, results: Sides) -> Sides:
        block = Block(*indexing.slice_rows(blocks.table, i * count, count).T)
        state, results = lanes.scan_columns(block, lanes.init(), results)
        return lanes.finish(block, state, results)

    return loops.fori_loop(max_over_vmap(ceil_div(blocks.in_use, count)), iteration, results)


def _loop_in_place(lanes: _Lanes[State], blocks: Schedule, results: Sides) -> Sides:
    """Decoding on a CPU: one row at a time, against columns that are not copied."""
    reduction, inputs, width = lanes.reduction, lanes.inputs, lanes.shape.width
    unread = reduction.tiling.unread
    buffers, others = inputs.columns[:unread], inputs.columns[unread:]

    def read(tree: PyTree, edge: Edge) -> PyTree:
        return jax.tree.map(lambda x: dtypes.widen(tiles.as_block(_gather(x, edge))), tree)

    def next_row(i: Array, results: Sides) -> Sides:
        block = Block(*indexing.get_row(blocks.table, i))
        slot = block.row_start + block.first_row
        row = Edge(block.first_row[None], slot[None])
        row_inputs = read(inputs.rows, row)

        def next_tile(j: Array, state: State) -> State:
            columns = lanes.columns(block, j)
            count = jnp.minimum(block.column_stop - block.first_column - j * width, width)
            in_place = [Unread(x, columns.slots, count) for x in buffers]
            if reduction.tiling.page_size:
                in_place = [x.prefetched() for x in in_place]
            tile = Tile(row, columns, block.first_position[None], tensor_cores=False)
            own = Sides(row_inputs, (*in_place, *read(others, columns)), inputs.shared)
            return reduction.step(state, tile, own)[0]

        steps = ceil_div(block.column_stop - block.first_column, width)
        done = reduction.finish(loops.fori_loop(steps, next_tile, reduction.init(lanes.zeros)))
        rows = jax.tree.map(
            lambda x, y: set_rows(x, tiles.as_rows(y), slot), results.rows, done.rows
        )
        return results._replace(rows=rows)

    return loops.fori_loop(blocks.in_use, next_row, results)


def _reduce_by_block(block_ids: Array, op: Callable[..., Array], x: Array, identity: Any) -> Array:
    """Gives each lane the reduction of `x` over its block. Unlike a scatter, in a fixed order."""
    return op(where_rows(block_ids[:, None] == block_ids[None], x[None], identity), 1)


def _loop_over_tiles(lanes: _Lanes[State], blocks: Schedule, results: Sides) -> Sides:
    """Flash-Decoding: the tiles of all blocks are numbered in a row, and every lane takes one."""
    count, width, merge = lanes.shape.lanes, lanes.shape.width, lanes.reduction.merge
    assert merge is not None
    block = Block(*blocks.table.T)
    offsets = offset_math.prefix_sums(ceil_div(block.column_stop - block.first_column, width))

    def iteration(i: Array, carry: tuple[State, Sides]) -> tuple[State, Sides]:
        tile, block_ids = schedule.tiles_at(blocks.table, offsets, i * count + iota(count), width)
        state, results = lanes.scan_columns(tile, *carry)
        state = merge(state, functools.partial(_reduce_by_block, block_ids))
        # Only the lane with a block's last tile writes its rows.
        remaining = tile.column_stop - tile.first_column
        is_last = (remaining > 0) & (remaining <= width)
        finished = tile._replace(row_stop=jnp.where(is_last, tile.row_stop, 0))
        # The last lane's block may be unfinished. Its state goes on in the next first lane.
        resumes = (iota(count) == 0) & (remaining[-1] > width)
        carried = jax.tree.map(lambda x, new: where_rows(resumes, x[-1:], new), state, lanes.init())
        return carried, lanes.finish(finished, state, results)

    iterations = max_over_vmap(ceil_div(offsets[-1], count))
    _, results = loops.fori_loop(iterations, iteration, (lanes.init(), results))
    return results


def _loop(
    pairs: SequencePairs,
    inputs: Sides,
    *,
    flat_like: Any,
    reduction: Reduction[State],
    device: _Device,
) -> Sides:
    like: Sides = jax.tree.unflatten(*flat_like)
    results: Sides = jax.tree.map(lambda x: jnp.zeros(x.shape, dtypes.accumulator(x.dtype)), like)
    # A row is written once, so it need not be wide. But a CPU's scatter would widen all of them.
    if device.tensor_cores:
        results = results._replace(rows=jax.tree.map(jnp.zeros_like, like.rows))
    tiling = reduction.tiling._replace(can_merge=reduction.merge is not None)
    sizes = Sizes.of(pairs, tiling, inputs, results)
    step_shape = functools.partial(device.step_shape, tiling, sizes)
    for shape, own in schedule.size_classes(pairs, tiling, sizes, step_shape):
        zeros = zero_blocks(like, shape.height, shape.width)
        lanes = _Lanes(reduction, device, shape, sizes, pairs, inputs, zeros)
        run = _loop_over_tiles if shape.split else _loop_over_blocks
        run = _loop_in_place if shape.in_place else run
        results = run(lanes, schedule.sorted_blocks(own, tiling, shape), results)
    return cast(Sides, jax.tree.map(lambda x, y: x.astype(y.dtype), results, like))


_CPU = _Device(cpu.step_shape, cpu.gather, tensor_cores=False)
loop_on_cpu = functools.partial(_loop, device=_CPU)
_dispatch = platform.kernel(serial=loop_on_cpu)(functools.partial(_loop, device=_Device()))


def reduce_tiles(
    reduction: Reduction[State], pairs: SequencePairs, inputs: Sides, like: Sides
) -> Sides:
    """Results shaped `like`, and zero outside the sequences.

    `inputs` needs an array of rows and one of columns, which give the two capacities.
    """
    if len(pairs.rows.starts) == 0 or indexing.row_count(inputs.rows) == 0:
        return cast(Sides, jax.tree.map(jnp.zeros_like, like))
    shapes, tree = jax.tree.flatten(like)  # A static argument must be hashable.
    return _dispatch(pairs, inputs, flat_like=(tree, tuple(shapes)), reduction=reduction)
