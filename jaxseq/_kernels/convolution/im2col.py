"""Convolution by im2col, on a block of windows and taps at a time.

    result[m] = Σ_j x[anchor[m] + j * dilation - left] @ kernel[j], over the taps in m's sequence.

No product reads two sequences in one row, and no work depends on how many sequences there are.
With a dense axis, a row is a pixel: `[N, W, C]` is read as `[N * W, C]`, by `K * KW` taps.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base.indexing import (
    from_blocks,
    in_range,
    iota,
    pad_rows,
    put_rows,
    set_rows,
    slice_rows,
    take_rows,
    where_rows,
)
from jaxseq._base.tracing import loops
from jaxseq._base.tracing.transforms import transpose
from jaxseq._kernels.convolution import sliding_window
from jaxseq._kernels.convolution.sliding_window import Anchors, Convolution


class Block(NamedTuple):
    """Consecutive windows or taps. The last block is shifted to fit, and so repeats some."""

    first: Array
    is_new: Array

    def of(self, x: Any) -> Array:
        return slice_rows(jnp.asarray(x), self.first, len(self.is_new))


class Im2col(NamedTuple):
    """A convolution and its two gradients, which are each other's transposes."""

    conv: Convolution
    max_windows: int
    max_taps: int
    """With `max_windows`, the size of the largest block."""
    unroll: bool = False
    by_slices: bool = False
    """Whether each tap reads a slice, and not by a gather. The convolution must only shift."""
    barrier: Callable[[Array], Array] = lambda x: x
    """Applied to `x` and to a gather's indices, which keeps them from being fused into it."""

    def compute(self, factor: str, *operands: Array) -> Array:
        """The factor of that name, from the other two and the offsets of `x` and the result."""
        return {"x": self._x, "kernel": self._kernel, "result": self._result}[factor](*operands)

    def _over(self, count: int, limit: int, body: Callable[..., Array], total: Array) -> Array:
        steps = -(-count // limit)
        size = -(-count // steps)

        def step(i: Any, total: Array) -> Array:
            first = jnp.minimum(jnp.int32(i * size), count - size)
            return body(total, Block(first, first + iota(size) >= i * size))

        if steps > 1 and not self.unroll:
            return loops.fori_loop(steps, step, total)
        total = step(0, total)
        for i in range(1, steps):  # Each waits for the one before, so that they share one buffer.
            total = step(*lax.optimization_barrier((jnp.int32(i), total)))
        return total

    def _over_windows(self, body: Callable[..., Array], total: Array, offsets: Any) -> Array:
        count = self.conv.result[0]
        anchors = sliding_window.make_anchors(offsets[0], offsets[1], count, self.conv.window)

        def step(total: Array, windows: Block) -> Array:
            return body(total, windows, Anchors(*map(windows.of, anchors)))

        return self._over(count, self.max_windows, step, total)

    def _over_taps(self, body: Callable[..., Array], total: Array) -> Array:
        return self._over(self.conv.taps, self.max_taps, body, total)

    def _sources(self, anchors: Anchors, taps: Block) -> Array:
        """`[rows of the result, taps]`: the row of `x` that each reads, or -1."""
        window, dense = self.conv.window, self.conv.dense_window
        steps = taps.of(window.tap_offsets.repeat(dense.size if dense else 1))
        slots = jnp.where(taps.is_new[None], sliding_window.tap_slots(anchors, steps), -1)
        if dense is None:
            return slots
        width, slots = self.conv.x[1], slots[:, None]
        starts = iota(self.conv.result[1]) * dense.stride + (dense.left - dense.left_padding(width))
        columns = (starts[:, None] + taps.of(np.tile(dense.tap_offsets, window.size))[None])[None]
        is_inside = (slots >= 0) & in_range(columns, width)
        return from_blocks(jnp.where(is_inside, slots * width + columns, -1))

    def _reader(self, x: Array) -> Callable[[Block, Anchors, Block], Array]:
        """The function that gives a block's patches, `[rows of the result, taps, C]`."""
        window, by_slices = self.conv.window, self.by_slices
        # Taps that lie further away than N read nothing.
        left, right = (min(max(n, 0), len(x)) for n in (window.left, window.right))
        rows = self.barrier(pad_rows(x, left, right) if by_slices else x.reshape(-1, x.shape[-1]))

        def read(windows: Block, anchors: Anchors, taps: Block) -> Array:
            source = self._sources(anchors, taps)
            if not by_slices:
                source = self.barrier(source)
                return where_rows(source >= 0, take_rows(rows, source))
            first = windows.first + left + taps.of(window.tap_offsets.clip(-len(x), len(x)))
            slices = [slice_rows(rows, start, len(source)) for start in jnp.unstack(first)]
            return where_rows(source >= 0, jnp.stack(slices, 1))

        return read

    def _grouped(self, kernel: Array) -> Array:
        """As `[taps, C // groups, groups, F // groups]`."""
        return kernel.reshape(self.conv.taps, kernel.shape[-2], self.conv.groups, -1)

    def _product(self, patches: Array, kernel: Array) -> Array:
        """Patches by a grouped kernel, to `[rows of the result, F]`."""
        rows, (taps, inputs, groups, _) = len(patches), kernel.shape
        precision = self.conv.precision
        if groups == 1:
            flat = patches.reshape(rows, taps * inputs)
            return jnp.dot(flat, from_blocks(kernel[:, :, 0]), precision=precision)
        if inputs == 1:  # As a stack of matrix products, each would have a single column.
            return (patches[..., None] * kernel[None, :, 0]).sum(1, kernel.dtype).reshape(rows, -1)
        split = patches.reshape(rows, taps, groups, inputs)
        return jnp.einsum("mkgd,kdgf->mgf", split, kernel, precision=precision).reshape(rows, -1)

    def _result(self, x: Array, kernel: Array, *offsets: Array) -> Array:
        read, kernel, shape = self._reader(x), self._grouped(kernel), self.conv.result

        def write(result: Array, windows: Block, anchors: Anchors) -> Array:
            def add(total: Array, taps: Block) -> Array:
                term = self._product(read(windows, anchors, taps), taps.of(kernel))
                return total + term.reshape(total.shape)

            total = self._over_taps(add, jnp.zeros((len(anchors.slot), *shape[1:]), x.dtype))
            return set_rows(result, where_rows(anchors.used, total), windows.first)

        # All of it gets written. XLA would allocate zeros for every layer before running the first.
        return self._over_windows(write, jnp.broadcast_to(x.ravel()[0], shape), offsets)

    def _gradient(
        self, add: Callable[..., Array], zeros: Array, result: Array, offsets: Any
    ) -> Array:
        def add_block(total: Array, windows: Block, anchors: Anchors) -> Array:
            anchors = Anchors(*(where_rows(windows.is_new, x) for x in anchors))
            rows = where_rows(anchors.used, windows.of(result)).reshape(-1, result.shape[-1])
            return self._over_taps(functools.partial(add, rows, windows, anchors), total)

        return self._over_windows(add_block, zeros, offsets)

    def _x(self, kernel: Array, result: Array, *offsets: Array) -> Array:
        conv, window, kernel = self.conv, self.conv.window, self._grouped(kernel)
        if conv.only_shifts:  # The transpose shifts the other way, and so needs no scatter.
            flipped = kernel[::-1].swapaxes(1, 3).reshape(conv.taps, -1, conv.x[1])
            mirror = window._replace(left=window.right, right=window.left, same=False)
            conv = conv._replace(x=conv.result, kernel=flipped.shape, result=conv.x, window=mirror)
            return self._replace(conv=conv)._result(result, flipped, *offsets)

        def add(rows: Array, _: Block, anchors: Anchors, total: Array, taps: Block) -> Array:
            # One product for all taps, whose result is `[rows, groups, taps, C // groups]`.
            size, (inputs, groups, outputs) = len(taps.is_new), kernel.shape[1:]
            transposed = taps.of(kernel).transpose(3, 2, 0, 1).reshape(1, outputs, groups, -1)
            terms = self._product(rows[:, None], transposed).reshape(-1, groups, size, inputs)
            terms = terms.swapaxes(1, 2).reshape(-1, groups * inputs)
            return put_rows(total, self._sources(anchors, taps).ravel(), terms, "add")

        zeros = jnp.zeros((math.prod(conv.x[:-1]), conv.x[-1]), result.dtype)
        return self._gradient(add, zeros, result, offsets).reshape(conv.x)

    def _kernel(self, x: Array, result: Array, *offsets: Array) -> Array:
        # Or XLA would store the patches of the forward pass, and use those.
        x, result = lax.optimization_barrier((x, result))
        read = self._reader(x)

        def add(rows: Array, windows: Block, anchors: Anchors, total: Array, taps: Block) -> Array:
            patches, old = read(windows, anchors, taps), taps.of(total)
            if self.conv.is_depthwise and len(old) == 1:  # A product sums columns far faster.
                ones = anchors.used.astype(x.dtype).repeat(len(rows) // len(anchors.slot))
                terms = jnp.repeat(patches[:, 0], old.shape[3], 1) * rows
                term = jnp.dot(ones, terms, precision=self.conv.precision).reshape(old.shape)
            else:
                term = transpose(functools.partial(self._product, patches), old, rows)
            return set_rows(total, old + term, taps.first)

        zeros = self._grouped(jnp.zeros(self.conv.kernel, x.dtype))
        return self._gradient(add, zeros, result, offsets).reshape(self.conv.kernel)
