"""Convolution as one dense `lax.conv`, over a buffer that has zeros between the sequences.

The dense result has each sequence's windows, and then `gap` rows that are dropped. So sequence i's
first window is row `new_offsets[i] + i * gap`, and reads the buffer from `stride` times that on.
The buffer holds the outer padding too, as leaving it to `lax.conv` can slow a gradient twentyfold.

Only a direct convolution keeps NaN within its windows. FFT and Winograd transforms do not.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.checks import MAX_SIZE
from jaxseq._base.indexing import iota, where_rows
from jaxseq._base.tracing.transforms import transpose
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.convolution.sliding_window import Convolution, Window
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.rearrange import ranges
from jaxseq._kernels.scatter.gather_scatter import gather


def _gap(window: Window) -> int:
    """The fewest rows of the dense result that keep one sequence's windows off the next sequence.

    The last window reaches `span - stride` past where another would start. Of that, the zeros that
    every sequence has at both its ends can be shared. A stride may leave some padding unread.
    """
    shared = max(min(window.left, window.right) - window.stride + 1, 0)
    return -(-max(window.span - window.stride - shared, 0) // window.stride)


def suits(a: Array, b: Array, offsets: Array, new_offsets: Array, *, conv: Convolution) -> bool:
    """Whether the gaps add at most half to the work, and `lax.conv` is fast for these operands."""
    if dtypes.is_algorithm(conv.precision):
        return False
    gaps, rows, window = (len(offsets) - 2) * _gap(conv.window), conv.result[0], conv.window
    slots = (rows + gaps) * window.stride + window.span
    fits = slots <= min(4 * max(conv.x[0], rows), MAX_SIZE)  # A huge span or stride would not.
    return a.dtype == np.float32 and 2 * gaps <= rows and fits


def _move(x: Array, sources: Array, targets: Array, lengths: Array, size: int) -> Array:
    """`size` rows of zeros, with ranges of `x` copied to `targets`, which are in order."""
    # The ranges alternate with runs of zeros, which start too far before `x` to reach it.
    edges = jnp.pad(jnp.stack([targets, targets + lengths], 1).ravel(), (1, 0))
    starts = jnp.pad(sources[:, None], [(0, 0), (1, 0)], constant_values=-(2**31)).ravel()
    # Fused with its neighbors the gather is slower, and XLA stores more for the gradient.
    return materialize(gather(x, ranges.source_slots(starts, edges, size)))


class _Ranges(NamedTuple):
    """Where the rows of each sequence lie in the ragged buffer, and in the spaced one."""

    packed: Array
    spaced: Array
    lengths: Array

    def space(self, x: Array, size: int) -> Array:
        return _move(materialize(x), self.packed, self.spaced, self.lengths, size)

    def pack(self, x: Array, size: int) -> Array:
        return _move(x, self.spaced, self.packed, self.lengths, size)


class Spaced:
    """A convolution and its two gradients, which are each other's transposes."""

    def __init__(self, conv: Convolution, offsets: Array, new_offsets: Array) -> None:
        window, batch = conv.window, len(offsets) - 1
        self.conv, self.rows = conv, conv.result[0] + (batch - 1) * _gap(window)
        self.slots = (self.rows - 1) * window.stride + window.span
        lengths, counts = offset_math.lengths(offsets), offset_math.lengths(new_offsets)
        first_rows = new_offsets[:-1] + iota(batch) * _gap(window)
        self.windows = _Ranges(new_offsets[:-1], first_rows, counts)
        # Only the elements from the first window's start to the last one's end are copied.
        left = window.left_padding(lengths)
        start = jnp.clip(-left, 0, lengths)
        end = jnp.clip((counts - 1) * window.stride + window.span - left, start, lengths)
        targets = first_rows * window.stride + jnp.maximum(left, 0)
        self.elements = _Ranges(offsets[:-1] + start, targets, where_rows(counts > 0, end - start))

    def _dense(self, x: Array, kernel: Array) -> Array:
        conv, windows, padding = self.conv, [self.conv.window], [(0, 0)]
        if conv.is_polyphase:  # Space-to-depth, as XLA's gradients are slow with a stride.
            width = conv.window.stride * x.shape[1]
            x, kernel = x.reshape(-1, width), kernel.reshape(-1, width, kernel.shape[2])
            windows = [conv.window._replace(stride=1)]
        if dense := conv.dense_window:
            left = dense.left_padding(conv.x[1])
            right = (conv.result[1] - 1) * dense.stride + dense.span - left - conv.x[1]
            windows, padding = [*windows, dense], [*padding, (left, right)]
        return lax.conv_general_dilated(
            x[None],
            kernel,
            [window.stride for window in windows],
            padding,
            rhs_dilation=[window.dilation for window in windows],
            dimension_numbers=("NHWC", "HWIO", "NHWC") if dense else ("NHC", "HIO", "NHC"),
            feature_group_count=conv.groups,
            precision=conv.precision,
        )[0]

    def compute(self, factor: str, a: Array, b: Array) -> Array:
        """The factor of that name, from the other two."""
        return {"x": self._x, "kernel": self._kernel, "result": self._result}[factor](a, b)

    def _result(self, x: Array, kernel: Array) -> Array:
        result = self._dense(self.elements.space(x, self.slots), kernel)
        return self.windows.pack(result, self.conv.result[0])

    def _x(self, kernel: Array, result: Array) -> Array:
        like = jax.ShapeDtypeStruct((self.slots, *self.conv.x[1:]), result.dtype)
        x = transpose(lambda x: self._dense(x, kernel), like, self.windows.space(result, self.rows))
        return self.elements.pack(x, self.conv.x[0])

    def _kernel(self, x: Array, result: Array) -> Array:
        like = jax.ShapeDtypeStruct(self.conv.kernel, x.dtype)
        x = self.elements.space(x, self.slots)
        return transpose(lambda k: self._dense(x, k), like, self.windows.space(result, self.rows))
