"""What `windows` and the convolutions share: their options, and the offsets of their result."""

from collections.abc import Callable
from typing import Any

from jax import Array

from jaxseq._base import checks
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged
from jaxseq._core.roles import PerSlot, Resized, Shared
from jaxseq._kernels.convolution import sliding_window
from jaxseq._kernels.convolution.sliding_window import Window

Padding = int | str | tuple[int, int] | list[int] | None


def _padding_sides(padding: Any, span: int) -> tuple[int, int]:
    if isinstance(padding, str):
        name = checks.as_choice(padding, "padding", ["valid", "causal", "same"])
        named = {"valid": (0, 0), "causal": (span - 1, 0), "same": ((span - 1) // 2, span // 2)}
        return named[name]
    return checks.as_sides(padding, "padding", "an int, a name")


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


class Sliding:
    """The op for a kernel `(r, array, new_offsets, window, **options)`, with a row for each window.

    The kernel zeroes the tail itself, which saves a copy of the result.
    """

    def __init__(self, kernel: Callable[..., Array], **traits: Any) -> None:
        def run(
            r: Ragged, array: Shared[Array], *, window: Window, options: Any
        ) -> Resized[Ragged]:
            offsets = sliding_window.window_offsets(r.offsets, window)
            return Ragged.unchecked(kernel(r, array, offsets, window, **dict(options)), offsets)

        def same(
            r: Ragged, array: Shared[Array], *, window: Window, options: Any
        ) -> PerSlot[Array]:
            return run(r, array, window=window, options=options).values

        run.__name__ = same.__name__ = kernel.__name__
        self.new_offsets, self.same_offsets = op(sizes=_capacity, **traits)(run), op(**traits)(same)

    def __call__(self, r: Ragged[Any], array: Array, window: Window, **options: Any) -> Any:
        slots = len(r.flat_values)
        checks.check_size(slots + abs(window.length_change), "The capacity with the padding")
        checks.check_size(_capacity(r, window=window), "The number of windows")
        compiled = self.same_offsets if window.keeps_lengths else self.new_offsets
        return compiled(r, array, window=window, options=tuple(options.items()))


def _capacity(r: Ragged[Any], *_: Any, window: Window, **__: Any) -> int:
    return window.capacity(len(r.flat_values), len(r.levels[-1]) - 1)
