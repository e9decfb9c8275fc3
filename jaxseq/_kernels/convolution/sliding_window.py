"""The geometry of sliding windows, and the slot that each tap of each window reads."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base.indexing import iota, pad_rows, take_rows, unsqueeze_to, where_rows
from jaxseq._kernels.offsets import offset_math


class Window(NamedTuple):
    """A static geometry. Padding may be negative, which skips slots."""

    size: int
    stride: int
    dilation: int
    left: int
    right: int
    same: bool = False
    """XLA's "SAME": each sequence takes only the padding that it needs, half on either side."""

    @property
    def length_change(self) -> int:
        """A sequence of L > 0 elements has `(L + length_change) // stride` windows, or none."""
        return self.left + self.right - self.dilation * (self.size - 1) - 1 + self.stride

    @property
    def keeps_lengths(self) -> bool:
        return self.stride == 1 and self.length_change == 0

    @property
    def tap_offsets(self) -> np.ndarray:
        """How far each tap lies from the window's anchor."""
        return (np.arange(self.size) * self.dilation - self.left).astype(np.int32)

    def capacity(self, slots: int, batch: int) -> int:
        """The most windows that any lengths give."""
        return (slots + min(batch, slots) * max(self.length_change, 0)) // self.stride


class Anchors(NamedTuple):
    """Each window's anchor slot, and how many of its sequence lie before that, and from it on."""

    slot: Array
    before: Array
    after: Array

    @property
    def used(self) -> Array:
        """Which windows lie before the tail."""
        return self.before + self.after > 0


def slot_anchors(offsets: Array, capacity: int) -> Anchors:
    """The anchors of one window for each slot."""
    after = offset_math.expand(offsets[1:], offsets, capacity) - iota(capacity)
    after = offset_math.mask_tail(after, offsets)
    return Anchors(iota(capacity), offset_math.positions(offsets, capacity), after)


def make_anchors(offsets: Array, slots: int, window: Window) -> tuple[Anchors, Array]:
    """The anchors of all windows, and the offsets of the windows of each sequence."""
    if window.keeps_lengths:
        return slot_anchors(offsets, slots), offsets
    lengths, capacity = offset_math.lengths(offsets), window.capacity(slots, len(offsets) - 1)
    counts = where_rows(
        lengths > 0, jnp.maximum(lengths + window.length_change, 0) // window.stride
    )
    new_offsets = offset_math.prefix_sums(counts)
    # Window m of the buffer is anchored at position `m * stride - origin` of its sequence. The two
    # terms may wrap, but their difference is right.
    origins = new_offsets[:-1] * window.stride
    if window.same:
        # The full padding fits a last window that is anchored at the last element. With elements
        # beyond that anchor, as much less is needed.
        needed = jnp.maximum(window.left + window.right - (lengths - 1) % window.stride, 0)
        origins -= window.left - needed // 2
    per_sequence = jnp.stack([offsets[:-1], lengths, origins], 1)
    ids = offset_math.segment_ids(new_offsets, capacity)
    start, length, origin = take_rows(per_sequence, ids).T
    used = offset_math.in_use(new_offsets, capacity)
    before = where_rows(used, iota(capacity) * window.stride - origin)
    return Anchors(start + before, before, where_rows(used, length - before)), new_offsets


def tap_slots(anchors: Anchors, tap_offsets: Any) -> Array:
    """The slots `tap_offsets` away in the same sequence, or -1: `[M]`, or `[M, K]` for K taps."""
    slot, before, after = (unsqueeze_to(x, 1 + np.ndim(tap_offsets)) for x in anchors)
    tap_offsets = jnp.asarray(tap_offsets, np.int32)[None]
    return jnp.where((tap_offsets >= -before) & (tap_offsets < after), slot + tap_offsets, -1)


def shifted(x: Array, anchors: Anchors, step: int, fill: Any = 0) -> Array:
    """`x[tap_slots(anchors, step)]` as a contiguous slice, given one window for each slot."""
    moved = pad_rows(x, -step, step) if abs(step) < len(x) else jnp.zeros_like(x)
    return where_rows(tap_slots(anchors, step) >= 0, moved, fill)
