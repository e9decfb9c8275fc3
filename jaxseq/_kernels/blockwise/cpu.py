"""Tiles on CPU, where a step should stay in cache, and padding costs as much as real pairs."""

from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import row_count, take_rows, where_rows
from jaxseq._kernels.blockwise.schedule import MAX_LANES, StepShape, one_lane, power_of_two
from jaxseq._kernels.blockwise.tiles import Edge, Sides, Tiling

_STEP_ELEMENTS = 2**20


def step_shape(
    tiling: Tiling, batch: int, inputs: Sides, results: Sides, can_merge: bool
) -> StepShape:
    """A sequence of the mean length gets several tiles."""
    rows, columns = (row_count(side) / batch for side in inputs[:2])
    height = power_of_two(max(rows / 4, min(rows, tiling.min_edge)), tiling.height)
    width = power_of_two(max(columns / 4, min(columns, tiling.min_edge)), tiling.width)
    shape, per_lane = one_lane(tiling, height, width, batch, inputs, results)
    elements = _STEP_ELEMENTS
    if rows <= shape.height < shape.width:  # With a lane a sequence, a long one idles the rest.
        elements //= 8
    lanes = max(elements // per_lane, 2 if tiling.height == 1 else 1)  # One product uses one core.
    return shape._replace(lanes=min(lanes, shape.blocks, MAX_LANES))


def gather(x: Array, edges: Edge) -> Array:
    """Fused into a transpose, the gather would jump about in memory, and defeat prefetching."""
    rows = where_rows(edges.valid, dtypes.widen(take_rows(x, edges.slots)))
    materialized: Array = lax.optimization_barrier(rows)
    return materialized
