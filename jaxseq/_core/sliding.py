"""What `windows` and `conv1d` share: their options, and the offsets of their result."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from jaxseq._base import checks
from jaxseq._core import nesting
from jaxseq._core.ragged import Ragged
from jaxseq._kernels.convolution import sliding_window
from jaxseq._kernels.convolution.sliding_window import Window
from jaxseq._kernels.offsets.offset_math import Levels

Padding = int | str | tuple[int, int] | list[int] | None


def _padding_sides(padding: Any, span: int) -> tuple[int, int]:
    if isinstance(padding, str):
        name = checks.as_choice(padding, "padding", ["valid", "causal", "same"])
        named = {"valid": (0, 0), "causal": (span - 1, 0), "same": ((span - 1) // 2, span // 2)}
        return named[name]
    sides = list(padding) if np.iterable(padding) else [padding] * 2
    if len(sides) != 2:
        raise ValueError(f"padding must be an int, a name or (left, right), got {padding!r}.")
    return checks.as_size(sides[0], "padding"), checks.as_size(sides[1], "padding")


def as_window(size: int, start: Any, stride: Any, dilation: Any, padding: Padding) -> Window:
    """Checks the options. With neither `start` nor `padding` the window is centered."""
    stride, dilation = checks.as_size(stride, "stride", 1), checks.as_size(dilation, "dilation", 1)
    span = checks.check_size(dilation * (size - 1) + 1, "The window's span")
    if padding is None:
        first = checks.as_start(-(span // 2) if start is None else start, span)
        return Window(size, stride, dilation, -first, span - 1 + first)
    if start is not None:
        raise ValueError(
            f"Give start or padding, not both: start={start} means padding ({-start}, "
            f"{span - 1 + start}), but padding is {padding!r}."
        )
    is_same = isinstance(padding, str) and padding.lower() == "same"
    return Window(size, stride, dilation, *_padding_sides(padding, span), is_same)


def per_window(kernel: Callable[..., Array]) -> Callable[..., Ragged[Any]]:
    """For a kernel `(values, anchors, array, *, window, **static)` with a row for each window.

    It zeroes the tail itself, which saves a copy of the result.
    """

    def run(x: Array, offsets: Array, array: Array, *, window: Window, static: Any) -> Any:
        anchors, new_offsets = sliding_window.make_anchors(offsets, len(x), window)
        result = kernel(x, anchors, array, window=window, **dict(static))
        return result if window.keeps_lengths else (result, new_offsets)

    run.__name__ = kernel.__name__
    same_offsets, new_offsets = nesting.per_slot(run), nesting.resizing(run)

    def op(x: Array, levels: Levels, array: Array, window: Window, **static: Any) -> Ragged[Any]:
        checks.check_size(len(x) + abs(window.length_change), "The capacity with the padding")
        slots = window.capacity(len(x), len(levels[-1]) - 1)
        checks.check_size(slots, "The number of windows")
        options = {"window": window, "static": tuple(static.items())}
        if window.keeps_lengths:
            return same_offsets(x, levels, array, **options)
        return new_offsets(x, levels, array, slots=slots, **options)

    return op
