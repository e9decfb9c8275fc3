"""Convolution on CPU: a loop over blocks of windows, whose inputs are gathered into the cache."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import loops
from jaxseq._base.indexing import from_blocks, iota, put_rows, take_rows, where_rows
from jaxseq._base.linear import bilinear
from jaxseq._kernels import neighbours, patches
from jaxseq._kernels.neighbours import Reach, Window

_IN_CACHE = 2**16  # Numbers in a block's inputs.


def block_by_block(x: Array, kernel: Array, reach: Reach, window: Window, precision: Any) -> Array:
    (taps, _, groups, outputs), count = kernel.shape, len(reach.slot)
    like_x, like_kernel = (jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (x, kernel))
    like_result = jax.ShapeDtypeStruct((count, groups * outputs), x.dtype)
    if not x.size or not kernel.size or not count:
        return jnp.zeros_like(like_result)
    # Every product repacks the kernel, which a few rows for each of its columns make up for.
    rows = min(max(_IN_CACHE // (taps * x.shape[1] + groups * outputs), 2 * outputs, 8), count)
    like_block = jax.ShapeDtypeStruct((rows, taps, x.shape[1]), x.dtype)
    multiply = functools.partial(patches.product, precision=precision)

    def block(x: Array, first: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, first, rows, allow_negative_indices=False)

    def read(x: Array, source: Array) -> Array:
        return where_rows(source >= 0, take_rows(x, source))

    def walk(visit: Callable[..., Array], like: Any, reach: Any, overlap: bool = False) -> Array:
        """The last block is moved back to fit. Unless `overlap`, it skips what was visited."""

        def step(i: Array, total: Array) -> Array:
            first = jnp.minimum(i * rows, count - rows)
            source = neighbours.at(Reach(*(block(x, first) for x in reach)), window.steps)
            is_new = overlap | (first + iota(rows) >= i * rows)
            return visit(total, first, where_rows(is_new, source, -1))

        return loops.repeat(-(-count // rows), step, jnp.zeros_like(like))

    def of_result(x: Array, kernel: Array, *reach: Array) -> Array:
        def visit(total: Array, first: Array, source: Array) -> Array:
            found = multiply(read(x, source), kernel)
            return lax.dynamic_update_slice_in_dim(total, found, first, 0)

        return walk(visit, like_result, reach, overlap=True)

    def of_x(kernel: Array, result: Array, *reach: Array) -> Array:
        def visit(total: Array, first: Array, source: Array) -> Array:
            pull = jax.linear_transpose(lambda inputs: multiply(inputs, kernel), like_block)
            return put_rows(total, source.ravel(), from_blocks(*pull(block(result, first))), "add")

        return walk(visit, like_x, reach)

    def of_kernel(x: Array, result: Array, *reach: Array) -> Array:
        def visit(total: Array, first: Array, source: Array) -> Any:
            pull = jax.linear_transpose(functools.partial(multiply, read(x, source)), like_kernel)
            return total + pull(block(result, first))[0]

        return walk(visit, like_kernel, reach)

    return bilinear([of_x, of_kernel, of_result], [x, kernel, None], *reach)
