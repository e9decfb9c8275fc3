"""Strided reads and writes: by slices if the axes nest without overlap, else by index."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.tracing import platform
from jaxseq._base.tracing.linear import jointly_linear
from jaxseq._base.tracing.transforms import vary_like
from jaxseq._kernels.scatter.gather_scatter import gather, scatter_last
from jaxseq._kernels.strided import box, cpu, span
from jaxseq._kernels.strided.layout import Layout

_write_box_kernel = platform.kernel(cpu=cpu.write_in_place)(span.write)


def _read_box(flat: Array, start: Array, layout: Layout, fill: Any) -> Array:
    flat, start, fill = vary_like((flat, start, fill))
    read_span = functools.partial(span.read, flat, start, layout, fill)
    if not (window := layout.as_window(len(flat), start)):
        return read_span()
    grid, corner, shape = window

    def read_window() -> Array:
        return box.dynamic_slice(flat.reshape(grid), corner, shape)[..., 0]

    return box.if_in_bounds(corner, shape, grid, read_window, read_span)


def _write_box(flat: Array, block: Array, start: Array, layout: Layout) -> Array:
    def transpose(cotangent: Array, start: Array) -> tuple[Array, Array]:
        written = _read_box(cotangent, start, layout, np.zeros((), cotangent.dtype))
        return _write_box(cotangent, jnp.zeros_like(written), start, layout), written

    return jointly_linear(
        functools.partial(_write_box_kernel, layout=layout), transpose, [flat, block], start
    )


def read(x: Array, offset: Array, layout: Layout) -> Array:
    """The view of `x` at `offset`, with NaN outside."""
    if 0 in layout.shape:
        return jnp.zeros(layout.shape, x.dtype)
    nested, missing = layout.as_nested(), dtypes.missing(x.dtype)
    if nested is None:
        return gather(x.ravel(), layout.flat_indices(offset), jnp.asarray(missing))
    block = _read_box(x.ravel(), layout.span_start(offset), nested, missing)
    # Undoes `as_nested`: restores the axes' order, those of stride 0, and the signs.
    block = block.transpose(np.argsort(layout.strided_axes))
    if block.size < math.prod(layout.shape):  # Widened, so that the gradient sums in float32.
        block = dtypes.widen(block)
    block = lax.broadcast_in_dim(block, layout.shape, sorted(layout.strided_axes))
    return jnp.flip(block.astype(x.dtype), layout.reversed_axes)


def write(dst: Array, block: Array, offset: Array, layout: Layout) -> Array:
    """`dst` with `block` in the view at `offset`. The last of colliding writes wins."""
    if 0 in layout.shape:
        return dst
    nested = layout.as_nested()
    if nested is None:
        flat_indices = layout.flat_indices(offset).ravel()
        return scatter_last(dst.ravel(), flat_indices, block.ravel()).reshape(dst.shape)
    # Does to `block` what `as_nested` did to the layout. Along a zero stride the last write wins.
    last = tuple(slice(None) if stride else -1 for stride in layout.strides)
    order = [sorted(layout.strided_axes).index(axis) for axis in layout.strided_axes]
    block = jnp.flip(block, layout.reversed_axes)[last].transpose(order)
    return _write_box(dst.ravel(), block, layout.span_start(offset), nested).reshape(dst.shape)
