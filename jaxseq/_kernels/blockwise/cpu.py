"""Tiles on CPU, where a step should stay in cache, and padding costs as much as real pairs."""

from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import take_rows, where_rows
from jaxseq._kernels import native
from jaxseq._kernels.blockwise.schedule import (
    MAX_LANES,
    Lengths,
    Sizes,
    StepShape,
    one_lane,
    power_of_two,
)
from jaxseq._kernels.blockwise.tiles import Edge, Tiling

_STEP_ELEMENTS = 2**20
_TILES_PER_EDGE = 4  # Of a sequence of the mean length, whose last tiles are partly padding.


def step_shape(tiling: Tiling, sizes: Sizes, lengths: Lengths) -> StepShape:
    """As many lanes as stay in cache. Keys are never split."""

    def edge(length: float, limit: int) -> int:
        return power_of_two(max(length / _TILES_PER_EDGE, min(length, tiling.min_edge)), limit)

    height, width = edge(lengths.rows, tiling.max_height), edge(lengths.columns, tiling.max_width)
    shape = one_lane(tiling, height, width, sizes)
    if height == 1 and tiling.unread and native.WIDE_LOOPS and sizes.columns:
        return shape._replace(in_place=True)
    elements = _STEP_ELEMENTS
    if lengths.rows <= shape.height < shape.width:
        elements //= 8  # Each lane has a whole sequence, so a long one idles the rest.
    fewest = 2 if tiling.single_row else 1  # One product uses one core.
    lanes = max(elements // shape.elements, fewest)
    return shape._replace(lanes=min(lanes, shape.blocks, MAX_LANES))


def gather(x: Array, edges: Edge) -> Array:
    """Fused into a transpose, the gather would jump about in memory, and defeat prefetching."""
    rows = where_rows(edges.valid, dtypes.widen(take_rows(x, edges.slots)))
    materialized: Array = lax.optimization_barrier(rows)
    return materialized
