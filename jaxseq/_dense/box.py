"""Reading and writing a rectangular window, which is cut where it overhangs and never shifted."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._core import checks, dtypes
from jaxseq._core.arrays import iota, within
from jaxseq._core.checks import Values
from jaxseq._core.transforms import jit, max_over_vmap, vary_like

Shape = tuple[int, ...]


def as_shape(shape: Any, name: str = "shape") -> Shape:
    extents = shape if np.iterable(shape) else [shape]
    return tuple(checks.as_size(extent, name) for extent in extents)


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


def if_fits(start: Array, shape: Shape, outer: Shape, simple: Any, general: Any) -> Array:
    """Runs `simple` if the window lies inside. `general` is right either way, but slower."""
    if any(np.greater(shape, outer)):
        return general()  # type: ignore[no-any-return]
    overhangs = max_over_vmap(jnp.any(start != clamp(start, shape, outer)))
    return lax.cond(overhangs, general, simple)  # type: ignore[no-any-return]


@jit(3, 4)
def read(x: Array, start: Array, fill: Any, shape: Shape, fits: bool) -> Array:
    """The window of `x` at `start`. `fits` says that it is known to lie inside."""
    if x.size == 0 or 0 in shape:
        return jnp.broadcast_to(fill, shape)
    if fits or not shape:
        return cut(x, start, shape)
    x, start, fill = vary_like((x, start, fill))
    reach = tuple(map(min, shape, x.shape))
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


def _check_window(start: Any, shape: Shape, outer: Shape, fix: str | None) -> tuple[Array, bool]:
    """Returns `start` and whether the window is known to fit. With a `fix` to name, it must."""
    corner = checks.as_indices(start, "start")
    if corner.ndim > 1 or corner.size != len(outer) or len(shape) != len(outer):
        raise ValueError(
            f"start and the window's shape must each have one entry for each of the {len(outer)} "
            f"axes, got a start of shape {corner.shape} and a window of shape {shape}."
        )
    corner = corner.reshape(len(outer))
    host = checks.concrete(corner)
    first = [0] * len(outer) if host is None else host.tolist()
    fits = all(
        0 <= at <= size - extent for at, extent, size in zip(first, shape, outer, strict=True)
    )
    if fix and not fits:
        where = "" if host is None else f" at start {tuple(first)}"
        raise IndexError(
            f"A window of shape {shape}{where} is out of range for an array of shape {outer}. "
            f"Negative starts do not wrap. Pass {fix} to cut it."
        )
    return corner, fits and host is not None


def crop(x: Values, start: Values, shape: Sequence[int], *, fill: Values | None = None) -> Array:
    """Reads the window of `x` that begins at `start`.

    Args:
        x: An array of any rank.
        start: One integer for each axis; may be traced.
        shape: The window's static shape, which is that of the result.
        fill: A scalar for places outside `x`. Without it they are an error or, when traced, NaN.

    Example:
        >>> js.crop(jnp.arange(10, 15), [3], [3], fill=0)
        Array([13, 14,  0], dtype=int32)
    """
    x, shape = checks.as_array(x, "x"), as_shape(shape)
    corner, fits = _check_window(start, shape, x.shape, "fill=" if fill is None else None)
    outside = checks.as_fill(dtypes.missing(x.dtype) if fill is None else fill, x.dtype, "fill")
    return read(x, corner, outside, shape, fits and fill is None)


def paste(dst: Values, block: Values, start: Values, *, drop: bool = False) -> Array:
    """Returns `dst` with `block` written at `start`.

    Args:
        dst: An array of any rank.
        block: Of the same rank and dtype.
        start: One integer for each axis; may be traced.
        drop: Allow an overhang, and drop it. With a traced `start` it is always dropped.

    Example:
        >>> js.paste(jnp.zeros(5, int), jnp.array([1, 2, 3]), [3], drop=True)
        Array([0, 0, 0, 1, 2], dtype=int32)
    """
    dst, block = checks.as_array(dst, "dst"), checks.as_array(block, "block")
    checks.check_same_dtype(dst, "dst", block, "block")
    corner, fits = _check_window(start, block.shape, dst.shape, None if drop else "drop=True")
    return write(dst, block, corner, fits and not drop)
