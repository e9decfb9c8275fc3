"""The geometry of sliding windows, and the slot that each tap of each window reads."""

import math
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
    def span(self) -> int:
        return self.dilation * (self.size - 1) + 1

    @property
    def length_change(self) -> int:
        """A sequence of L > 0 elements has `(L + length_change) // stride` windows, or none."""
        return self.left + self.right - self.span + self.stride

    @property
    def keeps_lengths(self) -> bool:
        return self.stride == 1 and self.length_change == 0

    @property
    def tap_offsets(self) -> np.ndarray:
        """How far each tap lies from the window's anchor."""
        return (np.arange(self.size) * self.dilation - self.left).astype(np.int32)

    def count(self, length: int) -> int:
        """The windows in a sequence of that length."""
        return max(length + self.length_change, 0) // self.stride if length else 0

    def left_padding(self, lengths: Any) -> Any:
        """That of sequences of these lengths: an array, or an int."""
        if not self.same:
            return self.left
        # The full padding fits a last window that is anchored at the last element. With elements
        # beyond that anchor, as much less is needed.
        needed = self.left + self.right - (lengths - 1) % self.stride
        return (needed + abs(needed)) // 4  # Half of it, unless it is negative.

    def capacity(self, slots: int, batch: int) -> int:
        """The most windows that any lengths give."""
        return (slots + min(batch, slots) * max(self.length_change, 0)) // self.stride


class Convolution(NamedTuple):
    """All that is static about a convolution: the shapes of its three factors, and its options.

    The shapes are `[N, C]`, `[K, C // groups, F]` and `[M, F]`. With a window along a dense axis
    too, they are `[N, W, C]`, `[K, KW, C // groups, F]` and `[M, V, F]`.
    """

    x: tuple[int, ...]
    kernel: tuple[int, ...]
    result: tuple[int, ...]
    window: Window
    dense_window: Window | None
    groups: int
    precision: Any

    @property
    def taps(self) -> int:
        return math.prod(self.kernel[:-2])

    @property
    def is_depthwise(self) -> bool:
        return self.kernel[-2] == 1 < self.groups

    @property
    def is_polyphase(self) -> bool:
        """Whether it equals a convolution of stride 1, on rows that each join `stride` slots."""
        size, stride, dilation = self.window[:3]
        is_plain = dilation == self.groups == 1 and self.dense_window is None
        return is_plain and size % stride == 0

    @property
    def only_shifts(self) -> bool:
        """Whether each tap reads the whole buffer, moved by some slots."""
        return self.window.keeps_lengths and self.dense_window is None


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


def window_offsets(offsets: Array, window: Window) -> Array:
    """The offsets of the windows of each sequence."""
    if window.keeps_lengths:
        return offsets
    lengths = offset_math.lengths(offsets)
    counts = jnp.maximum(lengths + window.length_change, 0) // window.stride
    return offset_math.prefix_sums(where_rows(lengths > 0, counts))


def make_anchors(offsets: Array, new_offsets: Array, capacity: int, window: Window) -> Anchors:
    """The anchors of the windows that have `new_offsets` and `capacity`."""
    if window.keeps_lengths:
        return slot_anchors(offsets, capacity)
    lengths = offset_math.lengths(offsets)
    # Window m of the buffer is anchored at position `m * stride - origin` of its sequence. The two
    # terms may wrap, but their difference is right.
    origins = new_offsets[:-1] * window.stride + (window.left_padding(lengths) - window.left)
    per_sequence = jnp.stack([offsets[:-1], lengths, origins], 1)
    ids = offset_math.segment_ids(new_offsets, capacity)
    start, length, origin = take_rows(per_sequence, ids).T
    used = offset_math.in_use(new_offsets, capacity)
    before = where_rows(used, iota(capacity) * window.stride - origin)
    return Anchors(start + before, before, where_rows(used, length - before))


def tap_slots(anchors: Anchors, tap_offsets: Any) -> Array:
    """The slots `tap_offsets` away in the same sequence, or -1: `[M]`, or `[M, K]` for K taps."""
    slot, before, after = (unsqueeze_to(x, 1 + np.ndim(tap_offsets)) for x in anchors)
    tap_offsets = jnp.asarray(tap_offsets, np.int32)[None]
    return jnp.where((tap_offsets >= -before) & (tap_offsets < after), slot + tap_offsets, -1)


def shifted(x: Array, anchors: Anchors, step: int, fill: Any = 0) -> Array:
    """`x[tap_slots(anchors, step)]` as a contiguous slice, given one window for each slot."""
    moved = pad_rows(x, -step, step) if abs(step) < len(x) else jnp.zeros_like(x)
    return where_rows(tap_slots(anchors, step) >= 0, moved, fill)
