"""The geometry of a strided view of a flat buffer."""

import dataclasses
import itertools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._kernels.box import Shape


@dataclasses.dataclass(frozen=True)
class Layout:
    """A shape with strides. An axis of extent 1 has stride 0."""

    shape: Shape
    strides: tuple[int, ...]

    def reach(self, sign: int) -> int:
        """How far the places extend above (+1) or below (-1) the offset."""
        pairs = zip(self.shape, self.strides, strict=True)
        return sum((extent - 1) * max(sign * stride, 0) for extent, stride in pairs)

    @property
    def span(self) -> int:
        """The number of elements from the lowest place to the highest."""
        return self.reach(-1) + 1 + self.reach(+1)

    @property
    def moving(self) -> list[int]:
        """The axes with a stride, from the longest stride to the shortest."""
        axes = [axis for axis, stride in enumerate(self.strides) if stride]
        return sorted(axes, key=lambda axis: -abs(self.strides[axis]))

    @property
    def backwards(self) -> list[int]:
        return [axis for axis, stride in enumerate(self.strides) if stride < 0]

    @property
    def inner(self) -> "Layout":
        """Without the first axis."""
        return Layout(self.shape[1:], self.strides[1:])

    def as_box(self) -> "Layout | None":
        """The moving axes, run forwards, if each fits within one step of the one before."""
        shape = tuple(self.shape[axis] for axis in self.moving)
        box = rest = Layout(shape, tuple(abs(self.strides[axis]) for axis in self.moving))
        while rest.shape:
            if rest.inner.span > rest.strides[0]:
                return None
            rest = rest.inner
        return box

    def places(self, offset: Array) -> Array:
        places = jnp.broadcast_to(offset, self.shape)
        for axis, stride in enumerate(self.strides):
            places += lax.broadcasted_iota(jnp.int32, self.shape, axis) * stride
        return places

    def lowest(self, offset: Array) -> Array:
        """The lowest place as the start of a window, without wrapping round."""
        return (jnp.maximum(offset, -1 - self.reach(+1)) - self.reach(-1))[None]

    def as_window(self, size: int, start: Array) -> tuple[Shape, Array, Shape] | None:
        """If a box's strides divide one another: a reshape of the buffer, and a window of that.

        The window overhangs if the box wraps round a row or leaves the buffer.
        """
        strides = [size, *self.strides, 1]
        if any(outer % inner for outer, inner in itertools.pairwise(strides)):
            return None
        grid = tuple(outer // inner for outer, inner in itertools.pairwise(strides))
        shape = (*self.shape, 1)
        if any(np.greater(shape, grid)):
            return None
        corner = jnp.broadcast_to(start, len(grid)) // np.asarray(strides[1:], np.int32)
        wrapped = corner % np.asarray(grid, np.int32)
        return grid, jnp.where(np.arange(len(grid)) == 0, corner, wrapped), shape
