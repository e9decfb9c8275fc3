"""The loop over pairs on CPU: one tile a step, which stays in cache, moved by slices.

A tile's empty part costs as much as the rest. So there are a few shapes, each with a loop of its
own, and every sequence takes the one that covers it most cheaply.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks, dtypes, loops
from jaxseq._base.indexing import paste_rows, row_at, row_count, rows_at, take_rows, where_rows
from jaxseq._base.transforms import PyTree
from jaxseq._kernels import compensated, pair_tiles
from jaxseq._kernels.pair_tiles import Band, Edge, Sides, Spans, Tile, Tiling, Visitor
from jaxseq._kernels.sort import with_places

# What else a tile costs, counted in pairs: to move one of its slots, and to start a step.
_SLOT, _STEP = 32, 300
_IN_CACHE = 192**2  # Numbers for a tile's pairs, of which a step makes a few copies.


class _Shape(NamedTuple):
    height: int
    width: int
    steps: int
    """The most tiles in one row. With one there is no loop, and no state to store."""


def _shapes(tiling: Tiling, batch: int, capacities: tuple[int, int]) -> list[_Shape]:
    """Two that hold a typical sequence whole, and two for longer ones. Each adds compile time."""
    limits = large = np.array([tiling.height, tiling.width])
    if tiling.depth > 1:  # XLA multiplies a stack of matrices on one core: fit its cache.
        shrink = math.sqrt(_IN_CACHE / (tiling.depth * limits.prod()))
        large = np.maximum(limits * shrink // 16, 1) * 16
    typical = 2 ** np.ceil(np.log2(np.maximum(np.divide(capacities, batch), 1)))
    whole, small = np.minimum(typical, limits), np.ceil(large / 24) * 16
    if whole[0] < min(small[0], limits[0]):  # As when one new query meets many stored keys.
        small = whole * [1, 2]

    def shape(edges: np.ndarray, steps: int) -> _Shape:
        height, width = np.clip(edges, 1, np.minimum(limits, capacities))
        return _Shape(int(height), int(width), steps)

    shapes = [shape(large, compensated.SHORT)]
    if shapes[0][:2] == capacities:  # So small a batch takes longer to compile than to run.
        return [shape(large, 1)]
    shapes += [shape(typical / 2, 1), shape(typical, 1), shape(small, compensated.SHORT)]
    if capacities[1] > compensated.SHORT * shapes[0].width:
        shapes.append(shape(large, checks.MAX_SIZE))
    return list(dict.fromkeys(shapes))


def _cost(shape: _Shape, left: Spans, right: Spans, band: Band) -> Array:
    """Of covering each sequence with tiles of one shape, roughly."""
    height, width, steps = shape
    down, shift = pair_tiles.count_tiles(left.length, height), right.length - left.length

    def across(top: Array) -> Array:
        bottom = jnp.minimum(top + height, left.length) - 1
        first, last = pair_tiles.columns_for(band, top, bottom, shift, right.length)
        return pair_tiles.count_tiles(last - first + 1, width).astype(np.float32)

    mean = (across(jnp.zeros_like(down)) + across((down - 1) * height)) / 2
    tile = height * width + _SLOT * (height + width) + _STEP
    widest = right.length  # No row of tiles has more columns.
    if band.before is not None and band.after is not None:
        window = min(band.before + band.after, checks.MAX_SIZE - height)
        widest = jnp.minimum(widest, window + jnp.minimum(left.length, height))
    cost = down.astype(np.float32) * (mean * tile + _SLOT * height)
    return jnp.where(pair_tiles.count_tiles(widest, width) > steps, np.inf, cost)


def _slice(x: Array, edge: Edge) -> Array:
    return rows_at(x, edge.slots[0], len(edge.slots))


def _read(xs: PyTree, edge: Edge) -> PyTree:
    return jax.tree.map(lambda x: pair_tiles.as_block(_slice(x, edge), edge.owned), xs)


def _add(xs: PyTree, blocks: PyTree, edge: Edge) -> PyTree:
    def add(x: Array, block: Array) -> Array:
        rows = _slice(x, edge) + where_rows(edge.owned, pair_tiles.as_rows(block))
        return paste_rows(x, rows, edge.slots[0])

    return jax.tree.map(add, xs, blocks)


def _is_before(end: Array, carry: Any) -> Any:
    return carry[0] < end


def walk(left: Spans, right: Spans, inputs: Sides, zeros: Sides, *, visitor: Visitor) -> Sides:
    wide_left, wide_right = jax.tree.map(dtypes.widen, inputs[:2])
    inputs = Sides(wide_left, wide_right, inputs.shared)
    band, capacities = visitor.tiling.band, (row_count(inputs.left), row_count(inputs.right))
    shapes = _shapes(visitor.tiling, len(left.start), capacities)
    # One loop for each shape. In a loop over sequences, XLA would hoist work out of the idle ones.
    cheapest = jnp.stack([_cost(shape, left, right, band) for shape in shapes]).argmin(0)
    kinds = where_rows(left.length > 0, cheapest.astype(np.int32), len(shapes))
    kinds, order = with_places(kinds)
    sequences = take_rows(jnp.stack([*left, *right], 1), order)

    def row_of_tiles(shape: _Shape, carry: tuple[Array, Array, Sides]) -> Any:
        (height, width, most), (sequence, top, results) = shape, carry
        left_start, length, right_start, columns = row_at(sequences, sequence)
        rows = pair_tiles.edge(left_start, top, length - 1, height, capacities[0])
        shift, blocks = columns - length, _read(inputs.left, rows)
        first, last = pair_tiles.columns_for(band, rows.first, rows.last, shift, columns)

        def one_tile(j: Array | int, carry: Any) -> Any:
            columns = pair_tiles.edge(right_start, first + j * width, last, width, capacities[1])
            both = Sides(blocks, _read(inputs.right, columns), inputs.shared)
            state, terms = visitor.step(carry[0], Tile(rows, columns, shift), both)
            return state, _add(carry[1], terms, columns)

        start = Sides(pair_tiles.zero_blocks(zeros.left, height), (), zeros.shared)
        begun = visitor.start(start, most > compensated.SHORT), results.right
        steps = pair_tiles.count_tiles(last - first + 1, width)
        state, right = one_tile(0, begun) if most == 1 else loops.repeat(steps, one_tile, begun)
        done = visitor.finish(state)
        shared = compensated.add(results.shared, done.shared)
        results = Sides(_add(results.left, done.left, rows), right, shared)
        ended = length - top <= height
        return sequence + ended.astype(np.int32), where_rows(~ended, top + height), results

    zero = jnp.zeros((), np.int32)
    carry = zero, zero, zeros._replace(shared=compensated.starting_at(zeros.shared))
    for kind, shape in enumerate(shapes):
        more = functools.partial(_is_before, (kinds <= kind).sum(dtype=np.int32))
        carry = loops.repeat_while(more, functools.partial(row_of_tiles, shape), carry)
    return carry[2]._replace(shared=compensated.totals(carry[2].shared))
