"""Convolution on CPU: cache-blocked im2col, with loops over blocks of windows and of taps."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxseq._base.indexing import (
    from_blocks,
    iota,
    put_rows,
    set_rows,
    slice_rows,
    take_rows,
    where_rows,
)
from jaxseq._base.tracing import loops
from jaxseq._base.tracing.linear import bilinear
from jaxseq._base.tracing.transforms import transpose
from jaxseq._kernels.barrier.cpu import barrier_if_large
from jaxseq._kernels.convolution import patches, sliding_window
from jaxseq._kernels.convolution.sliding_window import Anchors, Window

_BLOCK_ELEMENTS = 2**18  # Numbers that a block reads and writes.
_MAX_CONTRACTION = 2048  # A product gains nothing from a longer sum.


def _loop(steps: int, step: Callable[[Any, Array], Array], total: Array) -> Array:
    return step(0, total) if steps == 1 else loops.fori_loop(steps, step, total)


class _Blocks(NamedTuple):
    """A convolution and its two gradients, which are each other's transposes."""

    x: jax.ShapeDtypeStruct
    kernel: jax.ShapeDtypeStruct
    result: jax.ShapeDtypeStruct
    window: Window
    precision: Any

    @property
    def taps(self) -> int:
        """Taps per block. A depthwise kernel takes one, which fuses with its gather."""
        if patches.is_depthwise(self.kernel):
            return 1
        size, limit = self.window.size, max(_MAX_CONTRACTION // self.x.shape[1], 1)
        return max(n for n in range(1, min(limit, size) + 1) if size % n == 0)

    @property
    def rows(self) -> int:
        """Rows per block. Every product repacks the kernel, which enough rows make up for."""
        count, width = self.result.shape
        fitting = _BLOCK_ELEMENTS // (self.taps * self.x.shape[1] + width)
        return int(min(max(fitting, 2 * self.kernel.shape[3], 8), count))

    def over_blocks(
        self, body: Callable[..., Array], total: Array, anchors: Any, overlap: bool
    ) -> Array:
        """The last block is shifted to fit. Unless `overlap`, it masks the rows already done."""
        count, rows = self.result.shape[0], self.rows

        def step(i: Array | int, total: Array) -> Array:
            first = jnp.minimum(jnp.int32(i * rows), count - rows)
            is_new = overlap | (first + iota(rows) >= i * rows)
            block = (where_rows(is_new, slice_rows(x, first, rows)) for x in anchors)
            return body(total, first, Anchors(*block))

        return _loop(-(-count // rows), step, total)

    def over_taps(self, body: Callable[..., Array], total: Array, anchors: Anchors) -> Array:
        def step(i: Array | int, total: Array) -> Array:
            steps = slice_rows(jnp.asarray(self.window.tap_offsets), i * self.taps, self.taps)
            return body(total, i * self.taps, sliding_window.tap_slots(anchors, steps))

        return _loop(self.window.size // self.taps, step, total)

    def multiply(self, inputs: Array, taps: Array) -> Array:
        return patches.product(inputs, taps, self.precision)

    def read(self, x: Array, source: Array) -> Array:
        source = barrier_if_large(source)
        return where_rows(source >= 0, take_rows(x, source))

    def forward(self, x: Array, kernel: Array, *anchors: Array) -> Array:
        def add(total: Array, tap: Array, source: Array) -> Array:
            return total + self.multiply(self.read(x, source), slice_rows(kernel, tap, self.taps))

        def body(result: Array, first: Array, anchors: Anchors) -> Array:
            term = self.over_taps(add, jnp.zeros((self.rows, result.shape[1]), x.dtype), anchors)
            return set_rows(result, where_rows(anchors.used, term), first)

        x = barrier_if_large(x)
        # All of it gets written. XLA would allocate zeros for every layer before running the first.
        result = jnp.broadcast_to(x[0, 0], self.result.shape)
        return self.over_blocks(body, result, anchors, overlap=True)

    def backward(self, add: Callable[..., Array], like: Any, result: Array, anchors: Any) -> Array:
        def body(total: Array, first: Array, anchors: Anchors) -> Array:
            block = where_rows(anchors.used, slice_rows(result, first, self.rows))
            return self.over_taps(functools.partial(add, block), total, anchors)

        return self.over_blocks(body, jnp.zeros_like(like), anchors, overlap=False)

    def x_gradient(self, kernel: Array, result: Array, *anchors: Array) -> Array:
        def add(block: Array, total: Array, tap: Array, source: Array) -> Array:
            taps = slice_rows(kernel, tap, self.taps)
            like = jax.ShapeDtypeStruct((*source.shape, total.shape[1]), total.dtype)
            term = transpose(lambda x: self.multiply(x, taps), like, block)
            return put_rows(total, source.ravel(), from_blocks(term), "add")

        return self.backward(add, self.x, result, anchors)

    def kernel_gradient(self, x: Array, result: Array, *anchors: Array) -> Array:
        def add(block: Array, total: Array, tap: Array, source: Array) -> Array:
            inputs, old = self.read(x, source), slice_rows(total, tap, self.taps)
            if patches.is_depthwise(self.kernel):  # XLA sums columns far faster by a product.
                terms = jnp.repeat(inputs[:, 0], old.shape[3], 1) * block
                term = jnp.dot((source[:, 0] >= 0).astype(x.dtype), terms).reshape(old.shape)
            else:
                term = transpose(lambda k: self.multiply(inputs, k), old, block)
            return set_rows(total, old + term, tap)

        return self.backward(add, self.kernel, result, anchors)


def convolve_in_blocks(
    x: Array, kernel: Array, anchors: Anchors, window: Window, precision: Any
) -> Array:
    shapes = x.shape, kernel.shape, (len(anchors.slot), kernel.shape[2] * kernel.shape[3])
    like_x, like_kernel, like_result = (jax.ShapeDtypeStruct(shape, x.dtype) for shape in shapes)
    if not (x.size and kernel.size and like_result.size):
        return jnp.zeros_like(like_result)
    blocks = _Blocks(like_x, like_kernel, like_result, window, precision)
    kernels = [blocks.x_gradient, blocks.kernel_gradient, blocks.forward]
    return bilinear(kernels, [x, kernel, None], *anchors)
