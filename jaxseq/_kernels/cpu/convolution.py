"""Convolution on CPU: loops over blocks of windows and of taps, whose inputs stay in the cache."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxseq._base import loops
from jaxseq._base.indexing import (
    from_blocks,
    iota,
    paste_rows,
    put_rows,
    rows_at,
    take_rows,
    where_rows,
)
from jaxseq._base.linear import bilinear
from jaxseq._base.transforms import transpose
from jaxseq._kernels import neighbours, patches
from jaxseq._kernels.cpu.barrier import stored_if_large
from jaxseq._kernels.neighbours import Reach, Window

_IN_CACHE = 2**18  # Numbers that a block reads and writes.
_DEEP = 2048  # A product gains nothing from a longer sum.


def _repeat(steps: int, step: Callable[[Any, Array], Array], total: Array) -> Array:
    return step(0, total) if steps == 1 else loops.repeat(steps, step, total)


class _Blocks(NamedTuple):
    """The three products of a convolution, each of which gives one factor from the other two."""

    x: jax.ShapeDtypeStruct
    kernel: jax.ShapeDtypeStruct
    result: jax.ShapeDtypeStruct
    window: Window
    precision: Any

    @property
    def taps(self) -> int:
        """In a block. A depthwise kernel takes one, which fuses with its gather."""
        size, most = (
            self.window.size,
            1 if patches.is_depthwise(self.kernel) else max(_DEEP // self.x.shape[1], 1),
        )
        return max(n for n in range(1, min(most, size) + 1) if size % n == 0)

    @property
    def rows(self) -> int:
        """In a block. Every product repacks the kernel, which enough rows make up for."""
        count, width = self.result.shape
        fitting = _IN_CACHE // (self.taps * self.x.shape[1] + width)
        return int(min(max(fitting, 2 * self.kernel.shape[3], 8), count))

    def walk(self, visit: Callable[..., Array], total: Array, reach: Any, again: bool) -> Array:
        """The last block is moved back to fit. Unless `again`, it skips what has been visited."""
        count, rows = self.result.shape[0], self.rows

        def step(i: Array | int, total: Array) -> Array:
            first = jnp.minimum(jnp.int32(i * rows), count - rows)
            is_new = again | (first + iota(rows) >= i * rows)
            block = (where_rows(is_new, rows_at(x, first, rows)) for x in reach)
            return visit(total, first, Reach(*block))

        return _repeat(-(-count // rows), step, total)

    def each_tap(self, visit: Callable[..., Array], total: Array, reach: Reach) -> Array:
        def step(i: Array | int, total: Array) -> Array:
            steps = rows_at(jnp.asarray(self.window.steps), i * self.taps, self.taps)
            return visit(total, i * self.taps, neighbours.at(reach, steps))

        return _repeat(self.window.size // self.taps, step, total)

    def multiply(self, inputs: Array, taps: Array) -> Array:
        return patches.product(inputs, taps, self.precision)

    def read(self, x: Array, source: Array) -> Array:
        source = stored_if_large(source)
        return where_rows(source >= 0, take_rows(x, source))

    def of_result(self, x: Array, kernel: Array, *reach: Array) -> Array:
        def add(total: Array, tap: Array, source: Array) -> Array:
            return total + self.multiply(self.read(x, source), rows_at(kernel, tap, self.taps))

        def visit(result: Array, first: Array, reach: Reach) -> Array:
            found = self.each_tap(add, jnp.zeros((self.rows, result.shape[1]), x.dtype), reach)
            return paste_rows(result, where_rows(reach.used, found), first)

        x = stored_if_large(x)
        # All of it gets written. XLA would allocate zeros for every layer before running the first.
        return self.walk(visit, jnp.broadcast_to(x[0, 0], self.result.shape), reach, again=True)

    def pull(self, add: Callable[..., Array], like: Any, result: Array, reach: Any) -> Array:
        def visit(total: Array, first: Array, reach: Reach) -> Array:
            block = where_rows(reach.used, rows_at(result, first, self.rows))
            return self.each_tap(functools.partial(add, block), total, reach)

        return self.walk(visit, jnp.zeros_like(like), reach, again=False)

    def of_x(self, kernel: Array, result: Array, *reach: Array) -> Array:
        def add(block: Array, total: Array, tap: Array, source: Array) -> Array:
            taps = rows_at(kernel, tap, self.taps)
            like = jax.ShapeDtypeStruct((*source.shape, total.shape[1]), total.dtype)
            found = transpose(lambda x: self.multiply(x, taps), like, block)
            return put_rows(total, source.ravel(), from_blocks(found), "add")

        return self.pull(add, self.x, result, reach)

    def of_kernel(self, x: Array, result: Array, *reach: Array) -> Array:
        def add(block: Array, total: Array, tap: Array, source: Array) -> Array:
            inputs, old = self.read(x, source), rows_at(total, tap, self.taps)
            if patches.is_depthwise(self.kernel):  # XLA sums columns far faster by a product.
                terms = jnp.repeat(inputs[:, 0], old.shape[3], 1) * block
                found = jnp.dot((source[:, 0] >= 0).astype(x.dtype), terms).reshape(old.shape)
            else:
                found = transpose(lambda k: self.multiply(inputs, k), old, block)
            return paste_rows(total, old + found, tap)

        return self.pull(add, self.kernel, result, reach)


def block_by_block(x: Array, kernel: Array, reach: Reach, window: Window, precision: Any) -> Array:
    shapes = x.shape, kernel.shape, (len(reach.slot), kernel.shape[2] * kernel.shape[3])
    like_x, like_kernel, like_result = (jax.ShapeDtypeStruct(shape, x.dtype) for shape in shapes)
    if not (x.size and kernel.size and like_result.size):
        return jnp.zeros_like(like_result)
    blocks = _Blocks(like_x, like_kernel, like_result, window, precision)
    return bilinear([blocks.of_x, blocks.of_kernel, blocks.of_result], [x, kernel, None], *reach)
