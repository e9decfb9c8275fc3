"""Tiles on CPU, where a step should stay in cache, and padding costs as much as real pairs."""

from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import row_count, take_rows, where_rows
from jaxseq._base.tracing.transforms import PyTree
from jaxseq._kernels.blockwise.schedule import MAX_LANES, StepShape, one_lane, power_of_two
from jaxseq._kernels.blockwise.tiles import Edge, Sides, Tiling

_STEP_ELEMENTS = 2**20
_TILES_PER_EDGE = 4  # Of a sequence of the mean length, whose last tiles are partly padding.


def step_shape(
    tiling: Tiling, batch: int, inputs: Sides, results: Sides, can_merge: bool
) -> StepShape:
    """As many lanes as stay in cache. Keys are never split."""

    def edge(side: PyTree, limit: int) -> int:
        mean = row_count(side) / batch
        return power_of_two(max(mean / _TILES_PER_EDGE, min(mean, tiling.min_edge)), limit)

    height, width = edge(inputs.rows, tiling.max_height), edge(inputs.columns, tiling.max_width)
    shape, per_lane = one_lane(tiling, height, width, batch, inputs, results)
    elements = _STEP_ELEMENTS
    if row_count(inputs.rows) / batch <= shape.height < shape.width:
        elements //= 8  # Each lane has a whole sequence, so a long one idles the rest.
    lanes = max(elements // per_lane, 2 if tiling.single_row else 1)  # One product uses one core.
    return shape._replace(lanes=min(lanes, shape.blocks, MAX_LANES))


def gather(x: Array, edges: Edge) -> Array:
    """Fused into a transpose, the gather would jump about in memory, and defeat prefetching."""
    rows = where_rows(edges.valid, dtypes.widen(take_rows(x, edges.slots)))
    materialized: Array = lax.optimization_barrier(rows)
    return materialized
