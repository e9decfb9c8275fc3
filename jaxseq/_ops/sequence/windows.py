"""Sliding windows that stop at the ends of each sequence."""

from __future__ import annotations

import functools

from jax import Array

from jaxseq._base import checks, coerce
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import where_rows
from jaxseq._core import sliding
from jaxseq._core.ragged import Ragged, V, unpack
from jaxseq._kernels.convolution import sliding_window
from jaxseq._kernels.scatter.gather_scatter import gather


@functools.partial(sliding.Sliding, cost=2, moves=True)
def _windows(r: Ragged, fill: Array, new_offsets: Array, window: sliding_window.Window) -> Array:
    x, capacity = r.values, window.capacity(r.capacity, len(r))
    anchors = sliding_window.make_anchors(r.offsets, new_offsets, capacity, window)
    source = sliding_window.tap_slots(anchors, window.tap_offsets)
    rows = where_rows(source >= 0, gather(x, source, repeats=window.size), fill)
    return where_rows(anchors.used, rows)


def windows(
    r: Ragged[V],
    size: int,
    *,
    start: int | None = None,
    fill: Values = 0,
    stride: int = 1,
    dilation: int = 1,
    padding: sliding.Padding = None,
) -> Ragged[V]:
    """Sliding windows over each sequence: `out[t] = x[t + start : t + start + size]`.

    Args:
        r: Values `[N, ...]`.
        size: The elements in a window.
        start: Where the window begins, relative to `t`; 0 by default. May be negative.
        fill: The value beyond the ends of the sequence: a scalar or one row.
        stride: The step between windows.
        dilation: The distance between a window's elements.
        padding: In place of `start`, as for `conv1d`. `"valid"` keeps only whole windows.

    Returns:
        Values `[M, size, ...]`, with the lengths and capacity that `conv1d` gives. Without
        `stride` and `padding` the offsets are kept.

    Example:
        >>> r = js.from_list([[1, 2, 3], [4]])
        >>> js.windows(r, 2)
        Ragged([[[1, 2], [2, 3], [3, 0]], [[4, 0]]], dtype=int32, capacity=4)
        >>> js.windows(r, 2, stride=2, padding="valid").tolist()
        [[[1, 2]], []]
    """
    values, levels = unpack(r, "r")
    size = checks.as_size(size, "size", minimum=1)
    start = 0 if start is None and padding is None else start
    window = sliding.as_window(size, start, stride, dilation, padding)
    checks.check_size(window.capacity(len(values), len(levels[-1]) - 1) * size, "capacity * size")
    fill = coerce.as_fill(fill, values.dtype, "fill", values.shape[1:])
    return _windows(r, fill, window)
