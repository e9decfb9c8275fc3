"""The recurrent loop on CPU, where a lane that idles costs as much as one that works.

The used slots are dealt to W lanes of T consecutive slots each, with T at least the longest
length, and all lanes step together. A sequence that straddles two lanes runs its beginning at the
start of the second and its end at the end of the first (McNaughton's wrap-around rule), so no lane
waits or runs over padding. Shapes are static, so there is a loop for each of a few widths W, and
all but the cheapest run zero steps.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import dtypes, loops
from jaxseq._base.indexing import iota, put_rows, row_at, row_count, row_size, take_rows, where_rows
from jaxseq._base.transforms import max_over_vmap
from jaxseq._kernels import offsets as offset_math

Cell = Callable[[Any, Any], tuple[Any, Any]]

_MAX_WIDTH = 1024
_SMALL = 64  # Up to this capacity, choosing a width saves less than it takes.
_HEAVY = 64  # From this many numbers in a carry and an input on, vector code pays.
# XLA shares a gather from this many bytes on among threads, however few rows it reads.
_THREADED_BYTES, _FEW_LANES = 2**17, 8


def _overhead(size: int) -> float:
    """What a step costs besides its lanes, in lanes."""
    return max(2048 / (size + 6), 4)


def _widths(batch: int, overhead: float) -> list[int]:
    """Few, as each one compiles the cell again. Skewed lengths fill about `batch / 16` lanes."""
    widest = min(1 << round(math.log2(max(batch / 16, overhead, 8))), batch, _MAX_WIDTH)
    return sorted({1, widest, 8 if widest >= 8 * overhead else 1})


def _steps(offsets: Array, widths: list[int], overhead: float) -> list[Array]:
    """For each width T if it is the cheapest, else 0."""
    total, longest = map(max_over_vmap, (offsets[-1], offset_math.lengths(offsets).max()))
    steps = [jnp.maximum(-(-total // width), longest) for width in widths]
    per_step = [width + overhead / min(width, 2) for width in widths]  # One lane scatters nothing.
    costs = [n.astype(jnp.float32) * cost for n, cost in zip(steps, per_step, strict=True)]
    for i, j in itertools.permutations(range(len(widths)), 2):
        steps[i] = where_rows(costs[i] <= costs[j] if i < j else costs[i] < costs[j], steps[i])
    return steps


def _schedule(offsets: Array, capacity: int, steps: Array, reverse: bool) -> tuple[Array, Array]:
    """The sequence and the slot that lane `p // steps` handles at time `p % steps`.

    There are `capacity + 1` places `p`. From the tail on, both are past the end.
    """
    ids, place = offset_math.segment_ids(offsets, capacity + 1), iota(capacity + 1)
    start, end = take_rows(offsets[:-1], ids), take_rows(offsets[1:], ids)
    time = lax.rem(place, jnp.maximum(steps, 1))
    in_next_lane = jnp.maximum(end - (place - time) - steps, 0)
    done = jnp.where(place - time > start, time, place - start + in_next_lane)
    slots = end - 1 - done if reverse else start + done
    return ids, where_rows(place < offsets[-1], slots, capacity)


def _read(tree: Any, index: Array) -> Any:
    def read(x: Array) -> Array:
        if len(index) > _FEW_LANES or x.size * x.dtype.itemsize < _THREADED_BYTES:
            return take_rows(x, index)
        return jnp.stack([row_at(x, i) for i in index])

    return jax.tree.map(read, tree)


def _write(tree: Any, index: Array, rows: Any) -> Any:
    """Sets `rows`, dropping those past the end."""

    def write(x: Array, rows: Array) -> Array:
        if len(index) > 1:
            return put_rows(x, index, rows)
        # Without a scatter, XLA compiles the loop of a light cell as a whole.
        at = jnp.minimum(index[0], len(x) - 1)
        row = lax.select(index[0] < len(x), rows[0], row_at(x, at))
        return lax.dynamic_update_slice_in_dim(x, row[None], at, 0, allow_negative_indices=False)

    return jax.tree.map(write, tree, rows)


def _sweep(
    cell: Cell, xs: Any, schedule: Any, width: int, steps: Array, ahead: bool, state: Any
) -> Any:
    """Runs `width` lanes for `steps` steps on the table of carries and the result buffers."""
    end, stride = np.uint32(len(schedule[0]) - 1), jnp.maximum(steps, 1).astype(jnp.uint32)
    # Unsigned and clipped, or the places of idle lanes would overflow.
    first = jnp.minimum(jnp.minimum(lax.iota(jnp.uint32, width), end // stride + 1) * stride, end)

    def work(time: Array) -> Any:
        return _read(schedule, jnp.minimum(first + time.astype(jnp.uint32), end).astype(jnp.int32))

    def fetch(carries: Any, time: Array) -> Any:
        # A carry is read right after the write, or XLA would copy the table to keep the old one.
        # Inputs are read `ahead` of their step, as a read that is fused in makes the cell scalar.
        sequences, slots = work(time)
        return _read(carries, sequences), _read(xs, slots) if ahead else None

    def step(time: Array, state: Any) -> Any:
        (carries, buffers), (carry, x) = state
        sequences, slots = work(time)
        carry, y = cell(carry, x if ahead else _read(xs, slots))
        carries = _write(carries, sequences, carry)
        return (carries, _write(buffers, slots, y)), fetch(carries, time + 1)

    return loops.repeat(steps, step, (state, fetch(state[0], jnp.int32(0))))[0]


def _widen(tree: Any) -> Any:
    """XLA would convert a whole half-precision buffer in every step."""
    return jax.tree.map(lambda x: dtypes.widen(x) if dtypes.is_numeric(x.dtype) else x, tree)


def _cast_like(tree: Any, like: Any) -> Any:
    return jax.tree.map(lambda x, y: x if x.dtype == y.dtype else x.astype(y.dtype), tree, like)


def in_wrapped_lanes(
    cell: Cell, init: Any, buffers: Any, xs: Any, offsets: Array, reverse: bool
) -> Any:
    capacity, batch, size = row_count(xs), len(offsets) - 1, row_size((init, xs))
    overhead = _overhead(size)
    widths = [min(batch, 4)] if capacity <= _SMALL else _widths(batch, overhead)
    steps = _steps(offsets, widths, overhead)
    schedule = _schedule(offsets, capacity, functools.reduce(lax.add, steps), reverse)

    def widened(*operands: Any) -> Any:
        return _widen(cell(*_cast_like(operands, (init, xs))))

    state, inputs = _widen(((init, buffers), xs))
    for width, count in zip(widths, steps, strict=True):
        state = _sweep(widened, inputs, schedule, width, count, size >= _HEAVY, state)
    return _cast_like(state, (init, buffers))
