"""A nested view through the contiguous span that holds it, by slices and reshapes alone.

Reshaped to `[extent, stride]`, the span has one step of the outermost axis in each row. As the
strides nest, each row begins with the span of the remaining axes, and is split in the same way.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxseq._kernels.strided import box
from jaxseq._kernels.strided.layout import Layout


def _resize(x: Array, size: int) -> Array:
    """Truncates or pads the last axis."""
    edges = [(0, 0, 0)] * (x.ndim - 1) + [(0, size - x.shape[-1], 0)]
    if size <= x.shape[-1]:
        return x[..., :size]
    return lax.pad(x, jnp.zeros((), x.dtype), edges)


def _split(window: Array, layout: Layout) -> Array:
    """Splits the last axis into the steps of the first axis of `layout`."""
    extent, stride = layout.shape[0], layout.strides[0]
    return _resize(window, extent * stride).reshape(*window.shape[:-1], extent, stride)


def _unfold(window: Array, layout: Layout) -> Array:
    """The elements of the view, from the flat window that spans it."""
    return _unfold(_split(window, layout), layout.inner) if layout.shape else window[..., 0]


def _overlay(window: Array, block: Array, layout: Layout) -> Array:
    """The flat window with `block` where `_unfold` reads."""
    if not layout.shape:
        inner = block[..., None]
    else:
        inner = _overlay(_split(window, layout), block, layout.inner)
        inner = lax.collapse(inner, inner.ndim - 2)[..., : window.shape[-1]]
    if inner.shape == window.shape:
        return inner
    return jnp.concatenate([inner, window[..., inner.shape[-1] :]], -1)


def read(flat: Array, start: Array, layout: Layout, fill: Any) -> Array:
    return _unfold(box.read(flat, start, fill, (layout.span,), in_bounds=False), layout)


def write(flat: Array, block: Array, start: Array, *, layout: Layout) -> Array:
    window = box.read(flat, start, jnp.zeros((), flat.dtype), (layout.span,), in_bounds=False)
    return box.write(flat, _overlay(window, block, layout), start, in_bounds=False)
