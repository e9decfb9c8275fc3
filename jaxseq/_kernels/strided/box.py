"""Reading and writing a rectangular window, which is clipped at the edges.

`lax.dynamic_slice` would shift it instead. So both directions slice at the nearest start that fits,
and shift the contents of that slice. Only the window is padded for this, never the whole array.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base.indexing import in_range, iota
from jaxseq._base.tracing import loops, platform
from jaxseq._base.tracing.transforms import jit, vary_like

Shape = tuple[int, ...]
Branch = Callable[[], Array]


def clamp(start: Array, shape: Shape, outer: Shape) -> Array:
    """The nearest start at which the window fits. XLA's own clamp is lost when slices nest."""
    return jnp.clip(start, 0, np.subtract(outer, shape, dtype=np.int32))


def dynamic_slice(x: Array, start: Array, shape: Shape) -> Array:
    return lax.dynamic_slice(x, list(start), shape, allow_negative_indices=False)


def _padded_slice(x: Array, start: Array, shape: Shape, fill: Array) -> Array:
    """The window of `x` at any `start`, with `fill` out of bounds. Pads all of `x`."""
    inside = jnp.ones(shape, bool)
    for axis, extent in enumerate(shape):
        size = x.shape[axis]
        first = jnp.clip(start[axis], -extent, size)
        padded = jnp.pad(x, [(extent, extent) if a == axis else (0, 0) for a in range(x.ndim)])
        x = lax.dynamic_slice_in_dim(padded, first + extent, extent, axis)
        inside &= lax.broadcast_in_dim(in_range(first + iota(extent), size), shape, [axis])
    return jnp.where(inside, x, fill)


def is_out_of_bounds(start: Array, shape: Shape, outer: Shape) -> Array:
    return jnp.any(start != clamp(start, shape, outer))


def branch_on_cpu(out_of_bounds: Array, general: Branch, fast: Branch) -> Array:
    """There a branch is free, and padding costs copies."""
    return loops.cond(out_of_bounds, general, fast)


@platform.traced_kernel(cpu=branch_on_cpu)
def _general_or_fast(out_of_bounds: Array, general: Branch, fast: Branch) -> Array:
    return general()  # It fuses into one kernel, and a branch would wait for the host.


def if_in_bounds(start: Array, shape: Shape, outer: Shape, fast: Branch, general: Branch) -> Array:
    """May run `fast` if the window is in bounds. `general` is right either way.

    Pass what they close over through `vary_like`. Otherwise the gradient of a replicated operand is
    summed inside a branch, where devices that take different ones wait for each other forever.
    """
    if any(np.greater(shape, outer)):
        result: Array = general()
        return result
    return _general_or_fast(is_out_of_bounds(start, shape, outer), general, fast)


@jit("shape", "in_bounds")
def read(x: Array, start: Array, fill: Any, shape: Shape, in_bounds: bool) -> Array:
    """The window of `x` at `start`. `in_bounds` says that it is known to fit."""
    if x.size == 0 or 0 in shape:
        return jnp.broadcast_to(fill, shape)
    if in_bounds or not shape:
        return dynamic_slice(x, start, shape)
    (x, start, fill), overlap = vary_like((x, start, fill)), tuple(map(min, shape, x.shape))
    clamped = clamp(start, overlap, x.shape)

    def fast() -> Array:
        return dynamic_slice(x, clamped, overlap)

    def general() -> Array:
        return _padded_slice(fast(), start - clamped, shape, fill)

    return if_in_bounds(start, shape, x.shape, fast, general)


@jit("in_bounds")
def write(dst: Array, block: Array, start: Array, in_bounds: bool) -> Array:
    """`dst` with `block` at `start`. `in_bounds` says that it is known to fit."""
    if dst.size == 0 or block.size == 0:
        return dst
    if not in_bounds and dst.ndim:
        dst, block, start = vary_like((dst, block, start))
        overlap = tuple(map(min, block.shape, dst.shape))
        clamped = clamp(start, overlap, dst.shape)
        # Where that slice begins in `block`. A start further out would miss it too, or overflow.
        block_start = clamped - jnp.maximum(start, -np.asarray(block.shape, np.int32))

        def general() -> Array:
            """Where the shifted block does not reach, `dst` keeps its own values."""
            return _padded_slice(block, block_start, overlap, dynamic_slice(dst, clamped, overlap))

        block = if_in_bounds(start, block.shape, dst.shape, lambda: block, general)
        start = clamped
    return lax.dynamic_update_slice(dst, block, list(start), allow_negative_indices=False)
