"""The loop behind every recurrence. It is never differentiated: see `derivative`.

The used slots are dealt to W lanes of T consecutive slots each, with T at least the longest
length, and all lanes step together. A sequence that straddles two lanes runs its beginning at the
start of the second and its end at the end of the first (McNaughton's wrap-around rule), so no lane
waits or runs over padding. Shapes are static, so there is a loop for each of a few widths W, and
all but the cheapest run zero steps.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._core import offsets as offset_math
from jaxseq._core.arrays import iota, put_rows, take_rows
from jaxseq._core.transforms import max_over_vmap, vary_like

Cell = Callable[[Any, Any], tuple[Any, Any]]

_MAX_WIDTH = 1024
_SMALL = 64  # Up to this capacity, choosing a width saves less than it takes.
# What a step costs besides its lanes, in lanes.
_STEP_OVERHEAD = {"cpu": 4.0, "default": 1024.0}


def _widths(batch: int, capacity: int) -> list[int]:
    """At most four widths, as each one compiles the cell again."""
    widest = min(batch, _MAX_WIDTH)
    if capacity <= _SMALL:
        return [min(widest, 4)]
    return sorted({1, min(widest, 8), widest, *([32] if widest > 128 else [])})


def _steps(offsets: Array, widths: list[int]) -> tuple[Array, Array]:
    """Returns T, and for each width T if it is the cheapest, else 0."""
    total, longest = max_over_vmap(jnp.stack([offsets[-1], offset_math.lengths(offsets).max()]))
    lanes = np.asarray(widths, np.int32)
    steps = jnp.maximum(-(-total // lanes), longest)
    costs = {name: lambda c=cost: jnp.float32(c) for name, cost in _STEP_OVERHEAD.items()}
    overhead = lax.platform_dependent(**costs)
    cheapest = jnp.argmin(steps.astype(jnp.float32) * (overhead + lanes.astype(np.float32)))
    chosen = jnp.where(iota(len(widths)) == cheapest.astype(jnp.int32), steps, 0)
    return jnp.maximum(chosen.max(), 1), chosen


def _schedule(offsets: Array, capacity: int, steps: Array, reverse: bool) -> Array:
    """Row `p` is the sequence and the slot that lane `p // steps` handles at time `p % steps`."""
    ids, place = offset_math.segment_ids(offsets, capacity), iota(capacity)
    start, end = take_rows(offsets[:-1], ids), take_rows(offsets[1:], ids)
    time = lax.rem(place, steps)
    in_next_lane = jnp.maximum(end - (place - time) - steps, 0)
    done = jnp.where(place - time > start, time, place - start + in_next_lane)
    return jnp.stack([ids, end - 1 - done if reverse else start + done], axis=1)


def run(cell: Cell, init: Any, xs: Any, offsets: Array, reverse: bool) -> tuple[Any, Any, Any]:
    """Returns each sequence's final carry, and each slot's new carry and output.

    XLA drops whichever of the three the caller does not use. The tail is zero.
    """
    capacity, batch = len(jax.tree.leaves(xs)[0]), len(offsets) - 1

    def read(tree: Any, index: Array) -> Any:
        return jax.tree.map(lambda x: take_rows(x, index), tree)

    def write(tree: Any, index: Array, rows: Any) -> Any:
        return jax.tree.map(lambda x, y: put_rows(x, index, y), tree, rows)

    one = jax.eval_shape(lambda: jax.vmap(cell)(*read((init, xs), iota(1))))
    buffers = jax.tree.map(lambda y: jnp.zeros((capacity, *y.shape[1:]), y.dtype), one)
    state = vary_like((init, buffers), xs, offsets)
    if capacity == 0 or batch == 0:
        return state[0], *state[1]
    offsets = jnp.clip(offsets, 0, capacity)
    widths = _widths(batch, capacity)
    steps, steps_by_width = _steps(offsets, widths)
    schedule = _schedule(offsets, capacity, steps, reverse)

    def sweep(state: Any, width: int, count: Array) -> Any:
        def fetch(time: Array) -> Any:
            # Comparing lanes, not places, which overflow when most lanes are idle.
            busy = iota(width) <= (offsets[-1] - 1 - time) // steps
            work = jnp.where(busy[:, None], take_rows(schedule, iota(width) * steps + time), -1)
            return work, read(xs, work[:, 1])

        def step(time: Array, state: Any) -> Any:
            (carries, buffers), (work, x) = state
            carry, y = jax.vmap(cell)(read(carries, work[:, 0]), x)
            # Inputs are fetched a step ahead: fused into the cell, their gather makes it scalar.
            return (
                write(carries, work[:, 0], carry),
                write(buffers, work[:, 1], (carry, y)),
            ), fetch(time + 1)

        return lax.fori_loop(jnp.int32(0), count, step, (state, fetch(jnp.int32(0))))[0]

    for width, count in zip(widths, steps_by_width, strict=True):
        state = sweep(state, width, count)
    return state[0], *state[1]
