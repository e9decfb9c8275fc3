"""Convolution along each sequence."""

from __future__ import annotations

import functools
from typing import Any

from jax import Array, lax

from jaxseq._base import checks, coerce, dtypes
from jaxseq._base.coerce import Values
from jaxseq._core import sliding
from jaxseq._core.ragged import Ragged, V, unpack
from jaxseq._kernels.convolution.convolve import convolve
from jaxseq._kernels.convolution.sliding_window import Anchors, Window


def _work(r: Ragged[Any], kernel: Array, **_: Any) -> float:
    """The patches, and their products with the kernel."""
    return len(kernel) * r.flat_values.size + len(r.flat_values) * kernel.size / 32


@functools.partial(sliding.Sliding, cost=_work)
def _conv1d(
    x: Array, anchors: Anchors, kernel: Array, window: Window, *, groups: int, precision: Any
) -> Array:
    dtype = dtypes.promote(x, kernel)
    x, kernel = (dtypes.widen(a.astype(dtype)) for a in (x, kernel))
    kernel = kernel.reshape(*kernel.shape[:2], groups, kernel.shape[2] // groups)
    return convolve(x, kernel, anchors, window, precision).astype(dtype)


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
    values, _ = unpack(r, "r")
    kernel, groups = coerce.as_array(kernel, "kernel"), checks.as_size(groups, "groups", minimum=1)
    if values.ndim != 2 or kernel.ndim != 3 or kernel.shape[1] * groups != values.shape[1]:
        raise ValueError(
            f"conv1d needs values [N, D] and a kernel [K, D{' // groups' * (groups > 1)}, F], got "
            f"{values.shape} and {kernel.shape} with groups={groups}."
        )
    if kernel.shape[2] % groups:
        raise ValueError(f"groups is {groups}, but must divide the kernel's F = {kernel.shape[2]}.")
    window = sliding.as_window(len(kernel), start, stride, dilation, padding)
    return _conv1d(r, kernel, window, groups=groups, precision=precision)
