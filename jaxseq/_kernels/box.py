"""Reading and writing a rectangular window, which is cut where it overhangs and never shifted."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import platform
from jaxseq._base.indexing import iota, within
from jaxseq._base.transforms import jit, vary_like
from jaxseq._kernels.cpu import box as cpu

Shape = tuple[int, ...]


def clamp(start: Array, shape: Shape, outer: Shape) -> Array:
    """The nearest start at which the window fits. XLA's own clamp is lost when slices nest."""
    return jnp.clip(start, 0, np.subtract(outer, shape, dtype=np.int32))


def cut(x: Array, start: Array, shape: Shape) -> Array:
    return lax.dynamic_slice(x, list(start), shape, allow_negative_indices=False)


def _shifted(x: Array, start: Array, shape: Shape, outside: Array) -> Array:
    """The window of `x` at any `start`, with `outside` where it overhangs. Pads all of `x`."""
    inside = jnp.ones(shape, bool)
    for axis, extent in enumerate(shape):
        size = x.shape[axis]
        first = jnp.clip(start[axis], -extent, size)
        padded = jnp.pad(x, [(extent, extent) if a == axis else (0, 0) for a in range(x.ndim)])
        x = lax.dynamic_slice_in_dim(padded, first + extent, extent, axis)
        inside &= lax.broadcast_in_dim(within(first + iota(extent), size), shape, [axis])
    return jnp.where(inside, x, outside)


def overhangs(start: Array, shape: Shape, outer: Shape) -> Array:
    return jnp.any(start != clamp(start, shape, outer))


@platform.transparent_kernel(cpu=cpu.by_branching)
def _either(needed: Array, general: Callable[[], Array], simple: Callable[[], Array]) -> Array:
    return general()  # It fuses into one kernel, and a branch would wait for the host.


def if_fits(start: Array, shape: Shape, outer: Shape, simple: Any, general: Any) -> Array:
    """May run `simple` if the window lies inside. `general` is right either way.

    Pass what they close over through `vary_like`. Or else the gradient of a replicated operand is
    summed inside a branch, where devices that take different ones wait for each other forever.
    """
    if any(np.greater(shape, outer)):
        result: Array = general()
        return result
    return _either(overhangs(start, shape, outer), general, simple)


@jit(3, 4)
def read(x: Array, start: Array, fill: Any, shape: Shape, fits: bool) -> Array:
    """The window of `x` at `start`. `fits` says that it is known to lie inside."""
    if x.size == 0 or 0 in shape:
        return jnp.broadcast_to(fill, shape)
    if fits or not shape:
        return cut(x, start, shape)
    (x, start, fill), reach = vary_like((x, start, fill)), tuple(map(min, shape, x.shape))
    nearest = clamp(start, reach, x.shape)

    def simple() -> Array:
        return cut(x, nearest, reach)

    return if_fits(
        start, shape, x.shape, simple, lambda: _shifted(simple(), start - nearest, shape, fill)
    )


@jit(3)
def write(dst: Array, block: Array, start: Array, fits: bool) -> Array:
    """`dst` with `block` at `start`. `fits` says that it is known to lie inside."""
    if dst.size == 0 or block.size == 0:
        return dst
    if not fits and dst.ndim:
        dst, block, start = vary_like((dst, block, start))
        reach = tuple(map(min, block.shape, dst.shape))
        nearest = clamp(start, reach, dst.shape)
        back = nearest - jnp.maximum(start, -np.asarray(block.shape, np.int32))

        def general() -> Array:
            return _shifted(block, back, reach, cut(dst, nearest, reach))

        block, start = if_fits(start, block.shape, dst.shape, lambda: block, general), nearest
    return lax.dynamic_update_slice(dst, block, list(start), allow_negative_indices=False)
