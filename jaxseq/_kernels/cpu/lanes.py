"""Which slot each lane of a recurrent loop handles at each time, on CPU.

Shapes are static, so there is a loop for each of a few widths, from the widest down to one lane.
Each of these phases takes the next part of every sequence, as long as its lanes stay busy enough.

A phase lays its parts end to end, and deals these *places* to its lanes, T in a row to each. T is
at least the longest part. One that straddles two lanes runs its beginning at the start of the
second and its end at the end of the first (McNaughton's wrap-around rule), so no lane waits.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base.indexing import fold, row_at, take_rows
from jaxseq._base.transforms import max_over_vmap
from jaxseq._kernels import offsets as offset_math

_MAX_WIDTH = 1024
_LEAST_OVERHEAD = 4  # What a step costs besides its lanes, counted in lanes.
_SMALL = 64  # Up to this capacity, choosing among widths saves less than it takes.
# Where a phase may stop, as shares of the longest sequence.
_STOPS = np.linspace(0, 1, 17, dtype=np.float32) ** 2


class Phase(NamedTuple):
    width: int
    steps: Array
    start: Array
    """Its first place."""
    end: Array


class Plan(NamedTuple):
    phases: list[Phase]
    pieces: Array
    """For each place, its piece: the half of a part that lies in one lane."""
    shifts: Array
    """For each piece, its slots' distance from its places."""
    batch: int
    reverse: bool

    def work(self, phase: Phase, time: Array) -> tuple[Array, Array]:
        """Each lane's sequence and slot. For an idle lane both are past the end."""
        # Unsigned and clipped, or the places of idle lanes would overflow.
        stride, count = (x.astype(np.uint32) for x in (phase.steps, phase.end - phase.start))
        lane = jnp.minimum(lax.iota(np.uint32, phase.width), count // jnp.maximum(stride, 1) + 1)
        index = lane * stride + time.astype(np.uint32)
        live, place = index < count, phase.start + index.astype(np.int32)
        piece = take_rows(self.pieces, place)
        slot = take_rows(self.shifts, piece) + (-place if self.reverse else place)
        sequence = lax.rem(piece >> 1, np.int32(self.batch))
        return jnp.where(live, sequence, self.batch), jnp.where(live, slot, len(self.pieces))


def _widths(batch: int, overhead: float) -> list[int]:
    """Few, as each one compiles the cell again.

    Skewed lengths keep about `batch / 16` lanes busy to the end. The products of a large cell gain
    enough from 32 rows or more to make up for leaving more to the next phase.
    """
    share = 4 if overhead <= _LEAST_OVERHEAD and batch >= 128 else 16
    widest = min(1 << round(math.log2(max(batch / share, overhead, 8))), batch, _MAX_WIDTH)
    return sorted({1, widest, 8 if widest >= 32 * overhead else 1}, reverse=True)


def _steps(slots: Array, longest: Array, width: int) -> Array:
    return slots if width == 1 else jnp.maximum(-(-slots // width), longest)


def _next_part(lengths: Array, widths: list[int], overhead: float) -> tuple[Array, Array]:
    """How much of each sequence the first of `widths` should take, and in how many steps."""
    longest = max_over_vmap(lengths.max())
    if len(widths) == 1:
        return lengths, _steps(max_over_vmap(lengths.sum(dtype=np.int32)), longest, widths[0])
    stops = jnp.where(_STOPS < 1, (_STOPS * longest.astype(np.float32)).astype(np.int32), longest)
    taken = jnp.minimum(lengths[None], stops[:, None]).sum(1, np.int32)
    taken, left = map(max_over_vmap, (taken, taken[-1] - taken))

    def cost(slots: Array, longest: Array, width: int) -> Array:
        per_step = width + overhead / min(width, 2)  # One lane scatters nothing.
        return _steps(slots, longest, width).astype(np.float32) * per_step

    later = fold(jnp.minimum, [cost(left, longest - stops, width) for width in widths[1:]])
    best = lax.argmin(cost(taken, stops, widths[0]) + later, 0, np.int32)
    stop = row_at(stops, best)
    return jnp.minimum(lengths, stop), _steps(row_at(taken, best), stop, widths[0])


def plan(offsets: Array, capacity: int, size: int, reverse: bool) -> Plan:
    """`size` counts the numbers in a carry and an input."""
    batch, lengths = len(offsets) - 1, offset_math.lengths(offsets)
    overhead = max(2048 / (size + 6), _LEAST_OVERHEAD)
    widths = [min(batch, 4)] if capacity <= _SMALL else _widths(batch, overhead)
    left, parts, steps, origins = lengths, list[Array](), list[Array](), list[Array]()
    for i in range(len(widths)):
        part, count = _next_part(left, widths[i:], overhead)
        origins.append(offsets[:-1] + left - 1 if reverse else offsets[1:] - left)
        left, parts, steps = left - part, [*parts, part], [*steps, jnp.minimum(count, capacity)]

    cuts = offset_math.count_before(jnp.concatenate(parts))
    bounds = [cuts[i * batch] for i in range(len(widths) + 1)]
    starts, ends = (x.reshape(len(widths), batch) for x in (cuts[:-1], cuts[1:]))
    period = jnp.maximum(jnp.stack(steps), 1)[:, None]
    middles = starts + jnp.minimum(ends - starts, period - lax.rem(starts - starts[:, :1], period))
    # The place that the part's first slot would have, for each of its two pieces.
    firsts = jnp.stack([starts - (ends - middles), middles], 2)
    shifts = jnp.stack(origins)[:, :, None] + (firsts if reverse else -firsts)
    halves = jnp.append(jnp.stack([starts, middles], 2), cuts[-1])
    phases = list(map(Phase, widths, steps, bounds, bounds[1:]))
    return Plan(phases, offset_math.segment_ids(halves, capacity), shifts.ravel(), batch, reverse)
