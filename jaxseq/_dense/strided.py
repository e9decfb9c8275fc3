"""Strided views and copies of flat, row-major buffers."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._core import checks, dtypes, rows
from jaxseq._core.arrays import where_rows, within
from jaxseq._core.checks import Values
from jaxseq._core.primitives import jointly_linear
from jaxseq._core.transforms import jit, max_over_vmap, update_if, vary_like
from jaxseq._dense import box

Steps = tuple[tuple[int, int], ...]
"""The extent and stride of each axis of a box, outermost first."""


def _span(steps: Steps) -> int:
    """The number of elements from a box's first to its last."""
    return 1 + sum((extent - 1) * stride for extent, stride in steps)


@dataclasses.dataclass(frozen=True)
class _Layout:
    """A shape with strides. An axis of extent 1 has stride 0."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def reach(self, sign: int) -> int:
        """How far the places extend above (+1) or below (-1) the offset."""
        pairs = zip(self.shape, self.strides, strict=True)
        return sum((extent - 1) * max(sign * stride, 0) for extent, stride in pairs)

    @property
    def moving(self) -> list[int]:
        """The axes with a stride, from the longest stride to the shortest."""
        axes = [axis for axis, stride in enumerate(self.strides) if stride]
        return sorted(axes, key=lambda axis: -abs(self.strides[axis]))

    @property
    def backwards(self) -> list[int]:
        return [axis for axis, stride in enumerate(self.strides) if stride < 0]

    def steps(self) -> Steps | None:
        """Extent and stride of the moving axes, if each fits within one step of the one before."""
        steps = [(self.shape[axis], abs(self.strides[axis])) for axis in self.moving]
        if any(_span(tuple(steps[i + 1 :])) > stride for i, (_, stride) in enumerate(steps)):
            return None
        return tuple(steps)

    def places(self, offset: Array) -> Array:
        places = jnp.broadcast_to(offset, self.shape)
        for axis, stride in enumerate(self.strides):
            places += lax.broadcasted_iota(jnp.int32, self.shape, axis) * stride
        return places

    def lowest(self, offset: Array) -> Array:
        """The lowest place as a start for `box`, without wrapping round."""
        return (jnp.maximum(offset, -1 - self.reach(+1)) - self.reach(-1))[None]


def _resize(x: Array, size: int) -> Array:
    """Cuts or pads the last axis."""
    edges = [(0, 0, 0)] * (x.ndim - 1) + [(0, size - x.shape[-1], 0)]
    if size <= x.shape[-1]:
        return x[..., :size]
    return lax.pad(x, jnp.zeros((), x.dtype), edges)


def _unfold(window: Array, steps: Steps) -> Array:
    """The elements of a box, from the flat window that spans it."""
    for extent, stride in steps:
        window = _resize(window, extent * stride).reshape(*window.shape[:-1], extent, stride)
    return window[..., 0]


def _overlay(window: Array, block: Array, steps: Steps) -> Array:
    """The flat window with `block` in the places that `_unfold` reads."""
    if not steps:
        inner = block[..., None]
    else:
        extent, stride = steps[0]
        split = _resize(window, extent * stride).reshape(*window.shape[:-1], extent, stride)
        inner = _overlay(split, block, steps[1:]).reshape(*window.shape[:-1], extent * stride)
        inner = inner[..., : window.shape[-1]]
    if inner.shape == window.shape:
        return inner
    return jnp.concatenate([inner, window[..., inner.shape[-1] :]], -1)


def _as_window(size: int, start: Array, steps: Steps) -> tuple[box.Shape, Array, box.Shape] | None:
    """If the strides divide one another: a reshape of the buffer, and the box as a window of it.

    The window overhangs if the box wraps round a row or leaves the buffer.
    """
    strides = [size, *(stride for _, stride in steps), 1]
    if any(outer % inner for outer, inner in itertools.pairwise(strides)):
        return None
    grid = tuple(outer // inner for outer, inner in itertools.pairwise(strides))
    shape = (*(extent for extent, _ in steps), 1)
    if any(np.greater(shape, grid)):
        return None
    corner = jnp.broadcast_to(start, len(grid)) // np.asarray(strides[1:], np.int32)
    return (
        grid,
        jnp.where(np.arange(len(grid)) == 0, corner, corner % np.asarray(grid, np.int32)),
        shape,
    )


def _read_box(flat: Array, start: Array, steps: Steps, fill: Any) -> Array:
    def through_span() -> Array:
        return _unfold(box.read(flat, start, fill, (_span(steps),), False), steps)

    if not (window := _as_window(len(flat), start, steps)):
        return through_span()
    grid, corner, shape = window
    return box.if_fits(
        corner,
        shape,
        grid,
        lambda: box.cut(flat.reshape(grid), corner, shape)[..., 0],
        through_span,
    )


def _write_through_span(flat: Array, block: Array, start: Array, steps: Steps) -> Array:
    span = box.read(flat, start, jnp.zeros((), flat.dtype), (_span(steps),), False)
    return box.write(flat, _overlay(span, block, steps), start, False)


def _write_in_place(flat: Array, block: Array, start: Array, steps: Steps) -> Array:
    if not (window := _as_window(len(flat), start, steps)):
        return _write_through_span(flat, block, start, steps)
    grid, corner, shape = window
    overhangs = max_over_vmap(jnp.any(corner != box.clamp(corner, shape, grid)))

    def as_window(flat: Array) -> Array:
        return box.write(flat.reshape(grid), block.reshape(shape), corner, True).ravel()

    flat = update_if(~overhangs, as_window, flat)
    return update_if(overhangs, lambda flat: _write_through_span(flat, block, start, steps), flat)


def _write_box(flat: Array, block: Array, start: Array, steps: Steps) -> Array:
    def pull(cotangent: Array, start: Array) -> tuple[Array, Array]:
        written = _read_box(cotangent, start, steps, np.zeros((), cotangent.dtype))
        return _write_box(cotangent, jnp.zeros_like(written), start, steps), written

    kernel = jax.jit(functools.partial(_write_in_place, steps=steps))
    return jointly_linear(kernel, pull, [flat, block], start)


@jit(2)
def _read(x: Array, offset: Array, layout: _Layout) -> Array:
    if 0 in layout.shape:
        return jnp.zeros(layout.shape, x.dtype)
    x, offset = vary_like((x, offset))
    steps, start, missing = layout.steps(), layout.lowest(offset), dtypes.missing(x.dtype)
    if steps is None:
        places = layout.places(offset)
        return where_rows(within(places, x.size), rows.gather(x.ravel(), places), missing)
    block = _read_box(x.ravel(), start, steps, missing).transpose(np.argsort(layout.moving))
    if block.size < math.prod(layout.shape):  # Widened, so that the gradient sums in float32.
        block = dtypes.widen(block)
    block = lax.broadcast_in_dim(block, layout.shape, sorted(layout.moving))
    return jnp.flip(block.astype(x.dtype), layout.backwards)


def _write(dst: Array, block: Array, offset: Array, layout: _Layout) -> Array:
    steps, start = layout.steps(), layout.lowest(offset)
    if steps is None:
        return rows.scatter_last(dst.ravel(), layout.places(offset).ravel(), block.ravel()).reshape(
            dst.shape
        )
    # Along a zero stride every write collides, and the last wins.
    last = tuple(slice(None) if stride else -1 for stride in layout.strides)
    order = [sorted(layout.moving).index(axis) for axis in layout.moving]
    block = jnp.flip(block, layout.backwards)[last].transpose(order)
    return _write_box(dst.ravel(), block, start, steps).reshape(dst.shape)


@jit(4, 5)
def _copy(
    dst: Array, src: Array, dst_offset: Array, src_offset: Array, to: _Layout, source: _Layout
) -> Array:
    return dst if 0 in to.shape else _write(dst, _read(src, src_offset, source), dst_offset, to)


def _check_view(
    x: Any, shape: Any, strides: Any, offset: Any, name: str, prefix: str = ""
) -> tuple[Array, Array, _Layout]:
    """Returns the array, the offset and the layout."""
    if isinstance(x, jax.Array | np.ndarray):
        checks.check_size(x.size, f"The number of elements in {name}")
    x, shape = checks.as_array(x, name), box.as_shape(shape)
    checks.check_size(math.prod(shape), "The number of elements in shape")
    steps = [
        checks.as_int(s, f"{prefix}strides")
        for s in (strides if np.iterable(strides) else [strides])
    ]
    if len(steps) != len(shape):
        raise ValueError(
            f"{prefix}strides must have one entry for each axis of shape {shape}, "
            f"got {tuple(steps)}."
        )
    layout = _Layout(shape, tuple(s if n > 1 else 0 for n, s in zip(shape, steps, strict=True)))
    offset = checks.as_indices(offset, f"{prefix}offset", ndim=0)
    if 0 in shape:
        return x, offset, layout
    host = checks.concrete(offset)
    low = 0 if host is None else int(host) - layout.reach(-1)
    high = low + layout.reach(-1) + layout.reach(+1)
    if low < 0 or high >= x.size:
        where = "any offset" if host is None else f"{prefix}offset {host}"
        raise IndexError(
            f"shape {shape} with {prefix}strides {tuple(steps)} at {where} reaches from element "
            f"{low} to {high}, out of range for the {x.size} elements of {name}. "
            "Strides count elements, not bytes."
        )
    return x, offset, layout


def as_strided(
    x: Values, shape: Sequence[int], strides: Sequence[int], *, offset: Values = 0
) -> Array:
    """`out[i, j, ...] = x.ravel()[offset + i * strides[0] + j * strides[1] + ...]`.

    Args:
        x: Any array, read as a flat row-major buffer.
        shape: The static shape of the result.
        strides: Static, in elements. They may be zero or negative.
        offset: The place of the first element; may be traced, and then reads outside are NaN.

    Example:
        >>> js.as_strided(jnp.arange(15), (2, 2), (5, 1), offset=1).tolist()
        [[1, 2], [6, 7]]
    """
    return _read(*_check_view(x, shape, strides, offset, "x"))


def strided_copy(
    dst: Values,
    src: Values,
    shape: Sequence[int],
    *,
    dst_strides: Sequence[int],
    src_strides: Sequence[int],
    dst_offset: Values = 0,
    src_offset: Values = 0,
) -> Array:
    """Copies a strided view of `src` onto one of `dst`, each as in `as_strided`.

    Where writes collide the last, in row-major order, wins.

    Args:
        dst: The array to update.
        src: In the same dtype.
        shape: The static shape of the box that is copied.
        dst_strides: Static, in elements.
        src_strides: Likewise.
        dst_offset: May be traced, and then writes outside are dropped.
        src_offset: May be traced, and then reads outside are NaN.

    Returns:
        The new `dst`, in its own shape.

    Example:
        >>> dst, src = jnp.zeros((2, 4), int), jnp.array([[1, 2], [3, 4]])
        >>> js.strided_copy(
        ...     dst, src, (2, 2), dst_strides=(4, 1), src_strides=(2, 1), dst_offset=2
        ... ).tolist()
        [[0, 0, 1, 2], [0, 0, 3, 4]]
    """
    dst, dst_offset, to = _check_view(dst, shape, dst_strides, dst_offset, "dst", "dst_")
    src, src_offset, source = _check_view(src, shape, src_strides, src_offset, "src", "src_")
    checks.check_same_dtype(dst, "dst", src, "src")
    return _copy(dst, src, dst_offset, src_offset, to, source)
