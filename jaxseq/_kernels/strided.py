"""Strided reads and writes: as slices if the places form a box, and otherwise by index."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import dtypes, platform
from jaxseq._base.linear import jointly_linear
from jaxseq._base.transforms import vary_like
from jaxseq._kernels import box, span
from jaxseq._kernels.cpu import strided as cpu
from jaxseq._kernels.gather_scatter import gather, scatter_last
from jaxseq._kernels.layout import Layout

_put_box = platform.kernel(cpu=cpu.write_in_place)(span.write)


def _read_box(flat: Array, start: Array, layout: Layout, fill: Any) -> Array:
    flat, start, fill = vary_like((flat, start, fill))
    through_span = functools.partial(span.read, flat, start, layout, fill)
    if not (window := layout.as_window(len(flat), start)):
        return through_span()
    grid, corner, shape = window

    def as_window() -> Array:
        return box.cut(flat.reshape(grid), corner, shape)[..., 0]

    return box.if_fits(corner, shape, grid, as_window, through_span)


def _write_box(flat: Array, block: Array, start: Array, layout: Layout) -> Array:
    def pull(cotangent: Array, start: Array) -> tuple[Array, Array]:
        written = _read_box(cotangent, start, layout, np.zeros((), cotangent.dtype))
        return _write_box(cotangent, jnp.zeros_like(written), start, layout), written

    return jointly_linear(functools.partial(_put_box, layout=layout), pull, [flat, block], start)


def read(x: Array, offset: Array, layout: Layout) -> Array:
    """The view of `x` at `offset`, with NaN outside."""
    if 0 in layout.shape:
        return jnp.zeros(layout.shape, x.dtype)
    steps, missing = layout.as_box(), dtypes.missing(x.dtype)
    if steps is None:
        return gather(x.ravel(), layout.places(offset), jnp.asarray(missing))
    block = _read_box(x.ravel(), layout.lowest(offset), steps, missing)
    block = block.transpose(np.argsort(layout.moving))
    if block.size < math.prod(layout.shape):  # Widened, so that the gradient sums in float32.
        block = dtypes.widen(block)
    block = lax.broadcast_in_dim(block, layout.shape, sorted(layout.moving))
    return jnp.flip(block.astype(x.dtype), layout.backwards)


def write(dst: Array, block: Array, offset: Array, layout: Layout) -> Array:
    """`dst` with `block` in the view at `offset`. The last of colliding writes wins."""
    if 0 in layout.shape:
        return dst
    steps = layout.as_box()
    if steps is None:
        places = layout.places(offset).ravel()
        return scatter_last(dst.ravel(), places, block.ravel()).reshape(dst.shape)
    # Along a zero stride every write collides.
    last = tuple(slice(None) if stride else -1 for stride in layout.strides)
    order = [sorted(layout.moving).index(axis) for axis in layout.moving]
    block = jnp.flip(block, layout.backwards)[last].transpose(order)
    return _write_box(dst.ravel(), block, layout.lowest(offset), steps).reshape(dst.shape)
