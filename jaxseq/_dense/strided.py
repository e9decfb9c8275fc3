"""Strided views and copies of flat, row-major buffers."""

import dataclasses
import functools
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
from jaxseq._dense import box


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
    def span(self) -> int:
        return self.reach(-1) + 1 + self.reach(+1)

    @property
    def moving(self) -> list[int]:
        """The axes with a stride, from the longest stride to the shortest."""
        axes = [axis for axis, stride in enumerate(self.strides) if stride]
        return sorted(axes, key=lambda axis: -abs(self.strides[axis]))

    @property
    def backwards(self) -> list[int]:
        return [axis for axis, stride in enumerate(self.strides) if stride < 0]

    def steps(self) -> list[tuple[int, int]] | None:
        """Extent and stride of the moving axes, if each fits within one step of the one before."""
        steps = [(self.shape[axis], abs(self.strides[axis])) for axis in self.moving]
        span = 1
        for extent, stride in reversed(steps):
            if span > stride:
                return None
            span += (extent - 1) * stride
        return steps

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


def _unfold(window: Array, steps: Sequence[tuple[int, int]]) -> Array:
    """The elements of a box, from the flat window that spans it."""
    for extent, stride in steps:
        window = _resize(window, extent * stride).reshape(*window.shape[:-1], extent, stride)
    return window[..., 0]


def _overlay(window: Array, block: Array, steps: Sequence[tuple[int, int]]) -> Array:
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


@functools.partial(jax.jit, static_argnums=(2, 3))
def _read(x: Array, offset: Array, layout: _Layout, fits: bool) -> Array:
    if 0 in layout.shape:
        return jnp.zeros(layout.shape, x.dtype)
    flat, steps, missing = x.reshape(-1), layout.steps(), dtypes.missing(x.dtype)
    if steps is None:
        places = layout.places(offset)
        return where_rows(within(places, len(flat)), rows.gather(flat, places), missing)
    window = box.read(flat, layout.lowest(offset), missing, (layout.span,), fits)
    block = _unfold(window, steps).transpose(np.argsort(layout.moving))
    if block.size < math.prod(layout.shape):  # Widened, so that the gradient sums in float32.
        block = dtypes.widen(block)
    block = lax.broadcast_in_dim(block, layout.shape, sorted(layout.moving))
    return jnp.flip(block.astype(x.dtype), layout.backwards)


def _write(dst: Array, block: Array, offset: Array, layout: _Layout, fits: bool) -> Array:
    flat, steps = dst.reshape(-1), layout.steps()
    if steps is None:
        return rows.scatter_last(flat, layout.places(offset).reshape(-1), block.reshape(-1))
    # Along a zero stride every write collides, and the last wins.
    last = tuple(slice(None) if stride else -1 for stride in layout.strides)
    order = [sorted(layout.moving).index(axis) for axis in layout.moving]
    block = jnp.flip(block, layout.backwards)[last].transpose(order)
    start = layout.lowest(offset)
    window = box.read(flat, start, jnp.zeros((), dst.dtype), (layout.span,), fits)
    return box.write(flat, _overlay(window, block, steps), start, fits)  # type: ignore[no-any-return]


@functools.partial(jax.jit, static_argnums=(4, 5))
def _copy(
    dst: Array, src: Array, dst_offset: Array, src_offset: Array, layouts: Any, fits: Any
) -> Array:
    if 0 in layouts[0].shape:
        return dst
    block = _read(src, src_offset, layouts[1], fits[1])
    return _write(dst, block, dst_offset, layouts[0], fits[0]).reshape(dst.shape)


def _check_view(
    x: Any, shape: Any, strides: Any, offset: Any, name: str, prefix: str = ""
) -> tuple[Array, Array, _Layout, bool]:
    """Returns the array, the offset, the layout and whether that is known to lie inside."""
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
            f"{prefix}strides must have one entry for each axis of shape {shape}, got {tuple(steps)}."
        )
    layout = _Layout(shape, tuple(s if n > 1 else 0 for n, s in zip(shape, steps, strict=True)))
    offset = checks.as_indices(offset, f"{prefix}offset", ndim=0)
    if 0 in shape:
        return x, offset, layout, True
    host = checks.concrete(offset)
    low = 0 if host is None else int(host) - layout.reach(-1)
    if low < 0 or low + layout.span > x.size:
        where = "any offset" if host is None else f"{prefix}offset {host}"
        raise IndexError(
            f"shape {shape} with {prefix}strides {tuple(steps)} at {where} reaches from element "
            f"{low} to {low + layout.span - 1}, out of range for the {x.size} elements of {name}. "
            "Strides count elements, not bytes."
        )
    return x, offset, layout, host is not None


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
    return _read(*_check_view(x, shape, strides, offset, "x"))  # type: ignore[no-any-return]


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
    target = _check_view(dst, shape, dst_strides, dst_offset, "dst", "dst_")
    source = _check_view(src, shape, src_strides, src_offset, "src", "src_")
    checks.check_same_dtype(target[0], "dst", source[0], "src")
    arrays, offsets, layouts, fits = zip(target, source, strict=True)
    return _copy(*arrays, *offsets, layouts, fits)  # type: ignore[no-any-return]
