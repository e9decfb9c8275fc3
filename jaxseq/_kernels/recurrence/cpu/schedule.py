"""Which slot each lane of a recurrent loop handles at each time, on CPU.

Shapes are static, so there is one loop, or *phase*, for each of a few widths, from the widest down
to one lane. Each phase takes the next *part* of every sequence, for as long as its lanes stay busy.

A phase of T steps is scheduled by McNaughton's wrap-around rule. Its parts are concatenated into a
timeline, and lane l runs the items from l T to (l + 1) T. A part that straddles two lanes is split:
its beginning runs at the start of the second lane, and its end at the end of the first. T is at
least the longest part, so the two halves never overlap in time, and no lane waits.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base.indexing import get_row, reduce_pairwise, take_rows
from jaxseq._base.tracing.transforms import max_over_vmap
from jaxseq._kernels.offsets import offset_math

_MAX_WIDTH = 1024
_NARROW = 8  # The widest phase has at least this width, and a middle one has exactly this.
# The cost model, counted in numbers: a step has a fixed cost, and so does each lane beside its own
# numbers. `overhead` is the step's fixed cost, counted in lanes.
_STEP_COST, _LANE_COST, _MIN_OVERHEAD = 2048, 6, 4
# Up to this capacity, choosing among widths saves less than it costs, so there is one phase.
_SMALL, _SMALL_WIDTH = 64, 4
# Where a phase may stop, as fractions of the longest sequence.
_STOPS = np.linspace(0, 1, 17, dtype=np.float32) ** 2


class Phase(NamedTuple):
    """Runs the items from `start` to `end` of the timeline that all phases share."""

    width: int
    steps: Array
    start: Array
    end: Array


class _Parts(NamedTuple):
    """What one phase takes of every sequence."""

    lengths: Array  # [B].
    first_slots: Array  # [B]: where each part begins, in the direction of the loop.
    steps: Array


class Plan(NamedTuple):
    phases: list[Phase]
    half_ids: Array
    """`[N]`: each item's half of a part, as an index into `[phases, B, 2]`."""
    shifts: Array
    """For each half, `slot - item`, or `slot + item` in reverse."""
    batch: int
    reverse: bool

    def assignment(self, phase: Phase, time: Array) -> tuple[Array, Array]:
        """Each lane's sequence and slot. For an idle lane both are past the end."""
        # Unsigned and clipped, or the items of idle lanes would overflow.
        stride = phase.steps.astype(np.uint32)
        count = (phase.end - phase.start).astype(np.uint32)
        lane = jnp.minimum(lax.iota(np.uint32, phase.width), count // jnp.maximum(stride, 1) + 1)
        index = lane * stride + time.astype(np.uint32)
        is_active, item = index < count, phase.start + index.astype(np.int32)
        half = take_rows(self.half_ids, item)
        slot = take_rows(self.shifts, half) + (-item if self.reverse else item)
        sequence = lax.rem(half >> 1, np.int32(self.batch))  # The middle axis of [phases, B, 2].
        capacity = len(self.half_ids)
        return jnp.where(is_active, sequence, self.batch), jnp.where(is_active, slot, capacity)


def _widths(batch: int, overhead: float) -> list[int]:
    """Few, as each one compiles the cell again.

    Skewed lengths keep about `batch / 16` lanes busy to the end. The products of a large cell gain
    enough from 32 rows or more to make up for leaving more to the next phase.
    """
    is_large_cell = overhead <= _MIN_OVERHEAD
    sequences_per_lane = 4 if is_large_cell and batch >= 4 * 32 else 16
    busy = max(batch / sequences_per_lane, overhead, _NARROW)
    widest = min(1 << round(math.log2(busy)), batch, _MAX_WIDTH)
    middle = [_NARROW] if widest >= 32 * overhead else []
    return sorted({widest, *middle, 1}, reverse=True)


def _makespan(slots: Array, longest: Array, width: int) -> Array:
    """The steps that `width` lanes need for parts with so many `slots` in all."""
    return slots if width == 1 else jnp.maximum(-(-slots // width), longest)


def _next_part(lengths: Array, widths: list[int], overhead: float) -> tuple[Array, Array]:
    """How much of each sequence the first of `widths` should take, and in how many steps.

    It cuts all sequences at the same stop: the cheapest, if one later phase were to run the rest.
    """
    longest = max_over_vmap(lengths.max())
    if len(widths) == 1:
        return lengths, _makespan(max_over_vmap(lengths.sum(dtype=np.int32)), longest, widths[0])
    # The last stop is exact, where float32 might round it.
    stops = jnp.where(_STOPS < 1, (_STOPS * longest.astype(np.float32)).astype(np.int32), longest)
    taken = jnp.minimum(lengths[None], stops[:, None]).sum(1, np.int32)  # Slots, for each stop.
    taken, remaining = map(max_over_vmap, (taken, taken[-1] - taken))

    def cost(slots: Array, longest: Array, width: int) -> Array:
        per_step = width + overhead / min(width, 2)  # One lane scatters nothing.
        return _makespan(slots, longest, width).astype(np.float32) * per_step

    later_costs = [cost(remaining, longest - stops, width) for width in widths[1:]]
    total_cost = cost(taken, stops, widths[0]) + reduce_pairwise(jnp.minimum, later_costs)
    best = lax.argmin(total_cost, 0, np.int32)
    stop = get_row(stops, best)
    return jnp.minimum(lengths, stop), _makespan(get_row(taken, best), stop, widths[0])


def _cut_into_parts(
    offsets: Array, capacity: int, widths: list[int], overhead: float, reverse: bool
) -> list[_Parts]:
    remaining, parts = offset_math.lengths(offsets), []
    for i in range(len(widths)):
        lengths, steps = _next_part(remaining, widths[i:], overhead)
        first_slots = offsets[:-1] + remaining - 1 if reverse else offsets[1:] - remaining
        parts.append(_Parts(lengths, first_slots, jnp.minimum(steps, capacity)))
        remaining -= lengths
    return parts


def _wrap_around(parts: list[_Parts], widths: list[int], capacity: int, reverse: bool) -> Plan:
    """Lays the parts on the timeline, and splits each where its first lane ends.

    The items from `splits` on run earlier, and so take the part's first slots. Those before take
    the rest. A part that fits in its lane has an empty second half.
    """
    batch, steps = len(parts[0].lengths), [part.steps for part in parts]
    timeline = offset_math.prefix_sums(jnp.concatenate([part.lengths for part in parts]))
    bounds = [timeline[i * batch] for i in range(len(widths) + 1)]
    starts = timeline[:-1].reshape(len(widths), batch)  # [phases, B]
    ends = timeline[1:].reshape(len(widths), batch)
    period = jnp.maximum(jnp.stack(steps), 1)[:, None]
    to_lane_end = period - lax.rem(starts - starts[:, :1], period)
    splits = starts + jnp.minimum(ends - starts, to_lane_end)
    # For each half, the item that the part's first slot would be.
    origins = jnp.stack([starts - (ends - splits), splits], 2)
    first_slots = jnp.stack([part.first_slots for part in parts])
    shifts = first_slots[:, :, None] + (origins if reverse else -origins)
    half_offsets = jnp.append(jnp.stack([starts, splits], 2), timeline[-1])
    half_ids = offset_math.segment_ids(half_offsets, capacity)
    phases = list(map(Phase, widths, steps, bounds, bounds[1:]))
    return Plan(phases, half_ids, shifts.ravel(), batch, reverse)


def plan(offsets: Array, capacity: int, size: int, reverse: bool) -> Plan:
    """`size` counts the numbers in a carry and an input."""
    batch, overhead = len(offsets) - 1, max(_STEP_COST / (size + _LANE_COST), _MIN_OVERHEAD)
    widths = [min(batch, _SMALL_WIDTH)] if capacity <= _SMALL else _widths(batch, overhead)
    parts = _cut_into_parts(offsets, capacity, widths, overhead, reverse)
    return _wrap_around(parts, widths, capacity, reverse)
