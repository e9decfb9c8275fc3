"""Convolution along each sequence, and its transpose."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import checks, coerce, dtypes
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import where_rows
from jaxseq._core import sliding
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, V, unpack
from jaxseq._core.roles import Resized, Shared
from jaxseq._kernels.convolution.convolve import convolve
from jaxseq._kernels.convolution.sliding_window import Convolution, Window
from jaxseq._kernels.offsets import offset_math


def _work(r: Ragged[Any], kernel: Array, **_: Any) -> float:
    """The patches, and their products with the kernel."""
    x = r.flat_values
    return math.prod(kernel.shape[:-2]) * x.size + math.prod(x.shape[:-1]) * kernel.size / 32


def _widened(x: Array, kernel: Array) -> tuple[Array, Array, Any]:
    """Both in the dtype that accumulates, and the dtype of the result."""
    dtype = dtypes.promote(x, kernel)
    return dtypes.widen(x.astype(dtype)), dtypes.widen(kernel.astype(dtype)), dtype


@functools.partial(sliding.Sliding, cost=_work)
def _conv(r: Ragged, kernel: Array, new_offsets: Array, window: Window, **options: Any) -> Array:
    x, kernel, dtype = _widened(r.values, kernel)
    widths = map(options["dense_window"].count, x.shape[1:2]) if x.ndim == 3 else []
    shape = (window.capacity(len(x), len(r)), *widths, kernel.shape[-1])
    conv = Convolution(x.shape, kernel.shape, shape, window, **options)
    return convolve(conv, r.offsets, new_offsets, kernel, x=x).astype(dtype)


def _checked_kernel(r: Any, kernel: Any, groups: Any, name: str, axes: int) -> tuple[Array, int]:
    values, _ = unpack(r, "r")
    kernel, groups = coerce.as_array(kernel, "kernel"), checks.as_size(groups, "groups", minimum=1)
    ranks = values.ndim, kernel.ndim
    if ranks != (axes + 1, axes + 2) or kernel.shape[-2] * groups != values.shape[-1]:
        row, taps = ("D", "K, D") if axes == 1 else ("W, C", "K, KW, C")
        divisor, given = (" // groups", f" with groups={groups}") if groups > 1 else ("", "")
        raise ValueError(
            f"{name} needs values [N, {row}] and a kernel [{taps}{divisor}, F], got "
            f"{values.shape} and {kernel.shape}{given}."
        )
    if kernel.shape[-1] % groups:
        raise ValueError(
            f"groups is {groups}, but must divide the kernel's F = {kernel.shape[-1]}."
        )
    return kernel, groups


def conv1d(
    r: Ragged[V],
    kernel: Values,
    *,
    start: int | None = None,
    precision: lax.PrecisionLike = None,
    stride: int = 1,
    dilation: int = 1,
    padding: sliding.Padding = None,
    groups: int = 1,
) -> Ragged[V]:
    """Convolves each sequence, with stride, dilation, padding and groups.

    `out[t] = sum(x[t * stride - left + j * dilation] @ kernel[j])`, with zeros beyond the ends.

    With `span = dilation * (K - 1) + 1`, a sequence of L elements gets torch's length,
    `(L + left + right - span) // stride + 1`, or 0 if that is negative or L is 0.

    Args:
        r: Values `[N, D]`.
        kernel: `[K, D // groups, F]`, not flipped: a torch weight's `permute(2, 1, 0)`.
        start: Where the kernel begins, relative to `t`: `left` is `-start`, and `right` keeps the
            lengths. Defaults to `-(span // 2)`.
        precision: Of the matrix products.
        stride: The step between windows.
        dilation: The distance between the kernel's taps.
        padding: In place of `start`: `(left, right)`, one int for both, `"valid"` (none),
            `"causal"` (`span - 1` on the left) or `"same"`. That is what XLA, Flax and Keras
            give each sequence alone: the least padding for `ceil(L / stride)` windows, with the
            larger half on the right.
        groups: The number of groups of inputs and outputs, as in a grouped convolution. D makes it
            depthwise.

    Returns:
        Values `[M, F]`. M is the most that any lengths could need, about `N // stride + B`. If the
        options keep the lengths, the offsets and capacity are kept too.

    Example:
        >>> r = js.from_list([[[1.0], [2.0], [3.0]], [[4.0]]])
        >>> js.conv1d(r, jnp.ones((3, 1, 1)))
        Ragged([[[3.], [6.], [5.]], [[4.]]], dtype=float32, capacity=4)
        >>> js.conv1d(r, jnp.ones((2, 1, 1)), stride=2, padding="causal").tolist()
        [[[1.0], [5.0]], [[4.0]]]
    """
    kernel, groups = _checked_kernel(r, kernel, groups, "conv1d", axes=1)
    window = sliding.as_window(len(kernel), start, stride, dilation, padding)
    return _conv(r, kernel, window, dense_window=None, groups=groups, precision=precision)


def _per_axis(value: Any, name: str) -> Sequence[Any]:
    both = list(value) if np.iterable(value) and not isinstance(value, str) else [value] * 2
    if len(both) != 2 or any(x is None for x in both):
        raise ValueError(
            f"{name} must be one value, or a pair with one for each axis; got {value!r}."
        )
    return both


def conv2d(
    r: Ragged[V],
    kernel: Values,
    *,
    stride: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
    padding: int | str | Sequence[int | str | Sequence[int]] = "same",
    groups: int = 1,
    precision: lax.PrecisionLike = None,
) -> Ragged[V]:
    """Convolves along each sequence and one dense axis: spectrograms, or images of any height.

    Each sequence gets what `lax.conv_general_dilated` gives it alone. An empty one stays empty.

    Args:
        r: Values `[N, W, C]`.
        kernel: `[K, KW, C // groups, F]`, as in Flax: a torch weight's `permute(2, 3, 1, 0)`.
        stride: The step between windows: an int, or one for each axis.
        dilation: The distance between the kernel's taps, likewise.
        padding: A name or an int, as for `conv1d`, which holds for both axes. Or one for each axis,
            such as `((left, right), (left, right))` or `("causal", "same")`.
        groups: The number of groups of inputs and outputs. C makes it depthwise.
        precision: Of the matrix products.

    Returns:
        Values `[M, V, F]`. The lengths, M and V follow as for `conv1d`.

    Example:
        >>> r = js.from_lengths(jnp.ones((14, 80, 1)), [9, 5])
        >>> y = js.conv2d(r, jnp.ones((3, 3, 1, 32)), stride=2, padding="valid")
        >>> y.shape, y.lengths.tolist()
        ((2, None, 39, 32), [4, 2])
    """
    kernel, groups = _checked_kernel(r, kernel, groups, "conv2d", axes=2)
    options = {"stride": stride, "dilation": dilation, "padding": padding}
    axes = zip(kernel.shape, *(_per_axis(x, name) for name, x in options.items()), strict=False)
    window, dense = (sliding.as_window(size, None, *others) for size, *others in axes)
    slots, width, _ = r.flat_values.shape
    checks.check_size(slots * width, "capacity * W")
    checks.check_size(width + dense.left + dense.right, "W with the padding")
    pixels = window.capacity(slots, len(r.levels[-1]) - 1) * dense.count(width)
    checks.check_size(pixels, "The number of windows")
    return _conv(r, kernel, window, dense_window=dense, groups=groups, precision=precision)


def _transposed_capacity(r: Ragged[Any], *_: Any, window: Window, **__: Any) -> int:
    slots, batch = len(r.flat_values), len(r.levels[-1]) - 1
    return slots * window.stride + min(slots, batch) * max(-window.length_change, 0)


@op(cost=_work, sizes=_transposed_capacity)
def _conv_transpose1d(
    r: Ragged, kernel: Shared[Array], *, window: Window, precision: Any
) -> Resized[Ragged]:
    """`window` is that of the convolution that leads back from the result to `r`."""
    y, kernel, dtype = _widened(r.values, kernel.swapaxes(1, 2))
    lengths = offset_math.lengths(r.offsets)
    new_lengths = jnp.maximum(lengths * window.stride - window.length_change, 0)
    offsets = offset_math.prefix_sums(where_rows(lengths > 0, new_lengths))
    shape = _transposed_capacity(r, window=window), kernel.shape[1]
    conv = Convolution(shape, kernel.shape, y.shape, window, None, 1, precision)
    values = convolve(conv, offsets, r.offsets, kernel, result=y)
    return Ragged.unchecked(values.astype(dtype), offsets)


def conv_transpose1d(
    r: Ragged[V],
    kernel: Values,
    *,
    stride: int = 1,
    padding: int | Sequence[int] = 0,
    output_padding: int = 0,
    precision: lax.PrecisionLike = None,
) -> Ragged[V]:
    """The transposed convolution of each sequence, as in torch, which upsamples it by `stride`.

    `out[t * stride + j - padding] += x[t] @ kernel[j]`. A sequence of L elements gets the length
    `(L - 1) * stride + K - 2 * padding + output_padding`, or 0 if that is negative or L is 0.

    Args:
        r: Values `[N, D]`.
        kernel: `[K, D, F]`: a torch weight's `permute(2, 0, 1)`.
        stride: How far apart the elements land.
        padding: How much to cut off each end: an int, or `(left, right)`.
        output_padding: How much to add to the right end.
        precision: Of the matrix products.

    Returns:
        Values `[M, F]`. M is `N * stride`, and more if a length can exceed `L * stride`.

    Example:
        >>> r = js.from_list([[[1], [2]], [[3]]])
        >>> js.conv_transpose1d(r, jnp.ones((3, 1, 1), int), stride=2)[..., 0].tolist()
        [[1, 1, 3, 2, 2], [3, 3, 3]]
    """
    kernel, _ = _checked_kernel(r, kernel, 1, "conv_transpose1d", axes=1)
    stride, (left, right) = checks.as_size(stride, "stride", 1), checks.as_sides(padding, "padding")
    right -= checks.as_size(output_padding, "output_padding")
    window = Window(len(kernel), stride, 1, left, right)
    size = _transposed_capacity(r, window=window)
    checks.check_size(size + abs(left) + abs(right), "The capacity with the stride and padding")
    return _conv_transpose1d(r, kernel, window=window, precision=precision)
