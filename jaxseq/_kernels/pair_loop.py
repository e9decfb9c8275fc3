"""The loop over all tiles of pairs. It has no derivative: see `pair_sums` for that.

On an accelerator each trip waits for the host, so it works on many tiles, one in each lane. A lane
takes a row of tiles from end to end. Rows are sorted by their length, so that few lanes idle.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import dtypes, loops, platform
from jaxseq._base.indexing import (
    from_blocks,
    in_blocks,
    iota,
    pad_rows,
    put_rows,
    row_at,
    row_count,
    row_size,
    take_rows,
    where_rows,
)
from jaxseq._base.transforms import PyTree, max_over_vmap
from jaxseq._kernels import compensated, pair_tiles
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels.cpu import pair_loop as cpu
from jaxseq._kernels.pair_tiles import Edge, Sides, Spans, Tile, Tiling, Visitor
from jaxseq._kernels.sort import sort_by

_MAX_LANES = 128
_NUMBERS_PER_TRIP = 2**21, 2**25


class _Row(NamedTuple):
    """A row of tiles: where its sequences start, and which of their places it pairs."""

    left_start: Array
    top: Array
    bottom: Array
    right_start: Array
    first: Array
    last: Array
    shift: Array
    steps: Array


def _shape(tiling: Tiling, batch: int, capacities: tuple[int, int]) -> tuple[int, int]:
    """One tile holds a typical sequence. Tensor cores want multiples of 16."""

    def edge(size: float, limit: int) -> int:
        return min(1 << math.ceil(math.log2(max(size, 16))), limit)

    height = edge(capacities[0] / batch, tiling.height)
    # A low tile may be wider, as when one new query meets many stored keys.
    widest = tiling.width * min(tiling.height // height, 4) if tiling.width > 1 else 1
    return min(height, capacities[0]), min(edge(2 * capacities[1] / batch, widest), capacities[1])


def _plan(left: Spans, right: Spans, tiling: Tiling, shape: tuple[int, int], size: int) -> Any:
    """`[size, fields of _Row]` with the longest rows first, and how many are in use."""
    height, width = shape
    cuts = offset_math.count_before(pair_tiles.count_tiles(left.length, height))
    expand = jax.vmap(offset_math.expand, (0, None, None))
    sequences = jnp.stack([cuts[:-1], *left, *right])
    before, left_start, rows, right_start, columns = expand(sequences, cuts, size)
    used, top = offset_math.used(cuts, size), (iota(size) - before) * height
    bottom = top + where_rows(used, jnp.minimum(rows - top, height)) - 1
    first, last = pair_tiles.columns_for(tiling.band, top, bottom, columns - rows, columns)
    last = jnp.where(used, last, first - 1)
    steps = pair_tiles.count_tiles(last - first + 1, width)
    plan = _Row(left_start, top, bottom, right_start, first, last, columns - rows, steps)
    # Against one matrix for each sequence, all rows are equally long.
    return jnp.stack(sort_by(-steps, plan)[1] if tiling.width > 1 else plan, 1), cuts[-1]


def _read(xs: PyTree, edge: Edge) -> PyTree:
    return jax.tree.map(lambda x: pair_tiles.as_block(take_rows(x, edge.slots), edge.owned), xs)


def _write(xs: PyTree, blocks: PyTree, edges: Edge, how: str) -> PyTree:
    slots = from_blocks(where_rows(jax.vmap(lambda edge: edge.owned)(edges), edges.slots, -1))

    def write(x: Array, block: Array) -> Array:
        rows = from_blocks(jax.vmap(pair_tiles.as_rows)(block))
        return put_rows(x, slots, rows, how, unique=how == "set")

    return jax.tree.map(write, xs, blocks)


@platform.kernel(serial=cpu.walk)
def _walk(left: Spans, right: Spans, inputs: Sides, zeros: Sides, *, visitor: Visitor) -> Sides:
    batch, capacities = len(left.start), (row_count(inputs.left), row_count(inputs.right))
    height, width = shape = _shape(visitor.tiling, batch, capacities)
    most = min(capacities[0], (capacities[0] + batch * (height - 1)) // height)
    per_lane = (
        height * width * visitor.tiling.depth
        + height * row_size((inputs.left, zeros.left))
        + width * row_size((inputs.right, zeros.right))
        + sum(x.size for x in jax.tree.leaves(zeros.shared))
    )
    # Scratch follows the size of the operands, within the bounds of what keeps a device busy.
    room = np.clip(3 * sum(x.size for x in jax.tree.leaves((inputs, zeros))), *_NUMBERS_PER_TRIP)
    lanes = max(min(most, _MAX_LANES, int(room) // max(per_lane, 1)), 1)
    plan, count = _plan(left, right, visitor.tiling, shape, -(-most // lanes) * lanes)
    edges = jax.vmap(pair_tiles.edge, (0, 0, 0, None, None))

    def visit(state: Any, tile: Tile, blocks: PyTree) -> Any:
        both = Sides(blocks, _read(inputs.right, tile.columns), inputs.shared)
        return visitor.step(state, tile, both)

    def rows_of_tiles(i: Array, results: Sides) -> Sides:
        row = _Row(*row_at(in_blocks(plan, lanes), i).T)
        rows = edges(row.left_start, row.top, row.bottom, height, capacities[0])
        blocks = jax.vmap(_read, (None, 0))(inputs.left, rows)

        def trip(j: Array, carry: Any) -> Any:
            columns = edges(row.right_start, row.first + j * width, row.last, width, capacities[1])
            state, terms = jax.vmap(visit)(carry[0], Tile(rows, columns, row.shift), blocks)
            return state, _write(carry[1], terms, columns, "add")

        start = Sides(pair_tiles.zero_blocks(zeros.left, height), (), zeros.shared)
        long = capacities[1] > compensated.SHORT * width
        state = jax.vmap(lambda _: visitor.start(start, long))(row.steps)
        state, columns = loops.repeat(max_over_vmap(row.steps.max()), trip, (state, results.right))
        done = jax.vmap(visitor.finish, axis_size=lanes)(state)
        shared = compensated.add(results.shared, jax.tree.map(lambda x: x.sum(0), done.shared))
        return Sides(_write(results.left, done.left, rows, "set"), columns, shared)

    start = zeros._replace(shared=compensated.starting_at(zeros.shared))
    trips = max_over_vmap(pair_tiles.count_tiles(count, lanes))
    results = loops.repeat(trips, rows_of_tiles, start)
    return results._replace(shared=compensated.totals(results.shared))


def walk(visitor: Visitor, offsets: Sequence[Array], inputs: Sides, like: Sides) -> Sides:
    """Takes `visitor` over every tile, and returns its results, widened. Their tails are zero.

    Args:
        visitor: What to compute.
        offsets: Of the left and the right batch.
        inputs: With at least one array for each batch.
        like: The shapes and dtypes of the results.
    """
    zeros: Sides = jax.tree.map(lambda x: jnp.zeros(x.shape, dtypes.accumulator(x.dtype)), like)
    capacities = row_count(inputs.left), row_count(inputs.right)
    if len(offsets[0]) == 1 or capacities[0] == 0:
        return zeros
    left, right = map(pair_tiles.spans_of, offsets, capacities)
    if capacities[1] == 0:  # Rows without columns have results too, and a tile needs a slot.
        spare = inputs._replace(right=jax.tree.map(lambda x: pad_rows(x, after=1), inputs.right))
        room = zeros._replace(right=jax.tree.map(lambda x: pad_rows(x, after=1), zeros.right))
        return _walk(left, right, spare, room, visitor=visitor)._replace(right=zeros.right)
    return _walk(left, right, inputs, zeros, visitor=visitor)
