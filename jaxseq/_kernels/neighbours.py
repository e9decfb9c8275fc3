"""Windows that slide along each sequence, and the slots of that sequence which they cover."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base.indexing import iota, pad_rows, per_row, take_rows, where_rows
from jaxseq._kernels import offsets as offset_math


class Window(NamedTuple):
    """A static geometry. Padding may be negative, which skips slots."""

    size: int
    stride: int
    dilation: int
    left: int
    right: int

    @property
    def growth(self) -> int:
        """A sequence of L > 0 elements has `(L + growth) // stride` windows, or none."""
        return self.left + self.right - self.dilation * (self.size - 1) - 1 + self.stride

    @property
    def keeps_lengths(self) -> bool:
        return self.stride == 1 and self.growth == 0

    @property
    def steps(self) -> np.ndarray:
        """How far each tap lies from the window's own slot."""
        return (np.arange(self.size) * self.dilation - self.left).astype(np.int32)

    def capacity(self, slots: int, batch: int) -> int:
        """The most windows that any lengths give."""
        return (slots + min(batch, slots) * max(self.growth, 0)) // self.stride


class Reach(NamedTuple):
    """Each window's own slot, and how many of its sequence lie before that, and from it on."""

    slot: Array
    before: Array
    after: Array

    @property
    def used(self) -> Array:
        """Which windows lie before the tail."""
        return self.before + self.after > 0


def reach(offsets: Array, capacity: int) -> Reach:
    """Of one window for each slot."""
    after = offset_math.expand(offsets[1:], offsets, capacity) - iota(capacity)
    after = offset_math.without_tail(after, offsets)
    return Reach(iota(capacity), offset_math.positions(offsets, capacity), after)


def lay_out(offsets: Array, slots: int, window: Window) -> tuple[Reach, Array]:
    """The reach of every window, and the offsets that cut the windows into sequences."""
    if window.keeps_lengths:
        return reach(offsets, slots), offsets
    lengths, capacity = offset_math.lengths(offsets), window.capacity(slots, len(offsets) - 1)
    counts = where_rows(lengths > 0, jnp.maximum(lengths + window.growth, 0) // window.stride)
    cuts = offset_math.count_before(counts)
    facts = jnp.stack([offsets[:-1], lengths, cuts[:-1]], 1)
    start, length, first = take_rows(facts, offset_math.segment_ids(cuts, capacity)).T
    used = offset_math.used(cuts, capacity)
    before = where_rows(used, (iota(capacity) - first) * window.stride)
    return Reach(start + before, before, where_rows(used, length - before)), cuts


def at(reach: Reach, steps: Any) -> Array:
    """The slots `steps` away in the same sequence, or -1: `[M]`, or `[M, K]` for K steps."""
    slot, before, after = (per_row(x, 1 + np.ndim(steps)) for x in reach)
    steps = jnp.asarray(steps, np.int32)[None]
    return jnp.where((steps >= -before) & (steps < after), slot + steps, -1)


def shifted(x: Array, reach: Reach, step: int, fill: Any = 0) -> Array:
    """`x[at(reach, step)]` as a contiguous slice, where there is one window for each slot."""
    moved = pad_rows(x, -step, step) if abs(step) < len(x) else jnp.zeros_like(x)
    return where_rows(at(reach, step) >= 0, moved, fill)
