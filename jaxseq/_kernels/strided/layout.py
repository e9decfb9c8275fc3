"""The geometry of a strided view of a flat buffer."""

import dataclasses
import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._kernels.strided.box import Shape


class Window(NamedTuple):
    """The box of `shape` at `corner`, in the buffer reshaped to `grid`."""

    grid: Shape
    corner: Array
    shape: Shape


@dataclasses.dataclass(frozen=True)
class Layout:
    """A shape with strides. An axis of extent 1 has stride 0."""

    shape: Shape
    strides: tuple[int, ...]

    def max_distance(self, sign: int) -> int:
        """How far the view extends above (+1) or below (-1) the offset."""
        pairs = zip(self.shape, self.strides, strict=True)
        return sum((extent - 1) * max(sign * stride, 0) for extent, stride in pairs)

    @property
    def span(self) -> int:
        """The number of elements from the lowest flat index to the highest."""
        return self.max_distance(-1) + 1 + self.max_distance(+1)

    @property
    def strided_axes(self) -> list[int]:
        """The axes with a stride, from the longest stride to the shortest."""
        axes = [axis for axis, stride in enumerate(self.strides) if stride]
        return sorted(axes, key=lambda axis: -abs(self.strides[axis]))

    @property
    def reversed_axes(self) -> list[int]:
        return [axis for axis, stride in enumerate(self.strides) if stride < 0]

    @property
    def inner(self) -> "Layout":
        """Without the first axis."""
        return Layout(self.shape[1:], self.strides[1:])

    def as_nested(self) -> "Layout | None":
        """The strided axes, made positive, if each fits within one step of the one before."""
        shape = tuple(self.shape[axis] for axis in self.strided_axes)
        nested = rest = Layout(shape, tuple(abs(self.strides[axis]) for axis in self.strided_axes))
        while rest.shape:
            if rest.inner.span > rest.strides[0]:
                return None
            rest = rest.inner
        return nested

    def flat_indices(self, offset: Array) -> Array:
        flat_indices = jnp.broadcast_to(offset, self.shape)
        for axis, stride in enumerate(self.strides):
            flat_indices += lax.broadcasted_iota(jnp.int32, self.shape, axis) * stride
        return flat_indices

    def span_start(self, offset: Array) -> Array:
        """The lowest flat index as the `[1]` start of a window.

        Against overflow, a very negative offset is raised to where the view is still out of bounds.
        """
        return (jnp.maximum(offset, -1 - self.max_distance(+1)) - self.max_distance(-1))[None]

    def as_window(self, size: int, start: Array) -> Window | None:
        """The view as a window of the reshaped buffer, if its nested strides divide one another.

        The grid has an axis for each stride, and a last one for the elements within the shortest.
        The window is out of bounds if the view wraps around a row or leaves the buffer.
        """
        strides = [size, *self.strides, 1]
        if any(outer % inner for outer, inner in itertools.pairwise(strides)):
            return None
        grid = tuple(outer // inner for outer, inner in itertools.pairwise(strides))
        shape = (*self.shape, 1)
        if any(np.greater(shape, grid)):
            return None
        # `np.unravel_index`, but the first axis does not wrap, so that it can be out of bounds.
        corner = jnp.broadcast_to(start, len(grid)) // np.asarray(strides[1:], np.int32)
        wrapped = corner % np.asarray(grid, np.int32)
        return Window(grid, jnp.where(np.arange(len(grid)) == 0, corner, wrapped), shape)
