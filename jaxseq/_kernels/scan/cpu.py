"""Prefix scans on CPU, where a few loops compile and run faster than a tree of strided passes."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import dtypes
from jaxseq._base.indexing import (
    from_blocks,
    get_row,
    iota,
    row_count,
    set_rows,
    slice_rows,
    to_blocks,
    where_rows,
)
from jaxseq._base.tracing import loops
from jaxseq._kernels.offsets import offset_math

_MAX_WIDTH = 128  # A float32 sum of this many terms does not drift.

Combine = Callable[[Any, Any, Array], Any]
"""`(a, b, restart) -> b if restart else a ⊕ b`."""


def _block_width(size: int) -> int:
    """One width for as few levels as `_MAX_WIDTH` allows, since every level is compiled."""
    if size <= _MAX_WIDTH:
        return size
    levels = math.ceil(math.log(size, _MAX_WIDTH))
    return math.ceil(math.pow(size, 1 / levels))


def _scan(combine: Combine, xs: Any, positions: Array, reverse: bool) -> Any:
    """Scan-then-propagate, with one loop that scans all blocks in lockstep.

    `positions` count within each sequence, in the direction of the scan.
    """
    size = len(positions)
    width = _block_width(size)
    blocks = -(-size // width)

    def to_columns(x: Array, padding: Any) -> Array:
        """`[size, ...]` to `[width, blocks, ...]`."""
        padding = jnp.broadcast_to(padding, (blocks * width - size, *x.shape[1:]))
        return to_blocks(jnp.concatenate([x, padding]), width).swapaxes(0, 1)

    def step(carry: Any, column: tuple[Any, Array]) -> Any:
        carry = combine(carry, *column)
        return carry, carry

    # The padding copies a real row, for the user's function, and restarts in every slot.
    columns = jax.tree.map(lambda x: to_columns(x, x[-1:]), xs)
    positions = to_columns(positions, np.int32(0))
    in_block = (iota(width)[::-1] if reverse else iota(width))[:, None]
    restarts = (positions == 0) | (in_block == 0)
    init = jax.tree.map(lambda x: x[0], columns)  # Any row will do, as the first step restarts.
    totals, result = loops.scan(step, init, (columns, restarts), reverse=reverse)
    if blocks > 1:
        # A block's total is of its last sequence, which began this many blocks before.
        block_positions = positions[0 if reverse else -1] // width
        totals = _scan(combine, totals, block_positions, reverse)
        carries = jax.tree.map(lambda x: jnp.roll(x, -1 if reverse else 1, 0), totals)
        began_in_block = positions <= in_block
        result = jax.vmap(functools.partial(combine, carries))(result, began_in_block)
    return jax.tree.map(lambda x: from_blocks(x.swapaxes(0, 1))[:size], result)


def associative_scan(combine: Combine, xs: Any, offsets: Array, reverse: bool) -> Any:
    capacity = row_count(xs)
    first = offset_math.expand(offsets[1:] - 1 if reverse else offsets[:-1], offsets, capacity)
    positions = offset_math.mask_tail(jnp.abs(iota(capacity) - first), offsets)
    return _scan(combine, xs, positions, reverse)


class _Running(NamedTuple):
    total: Array
    sums: Array


def cumsum(x: Array, offsets: Array, *, reverse: bool) -> Array:
    """A loop over each sequence's rows, with a float64 total. The tail is zero."""
    batch = len(offsets) - 1
    flat = x.reshape(len(x), -1) if x.ndim > 2 else x  # LLVM vectorizes only the innermost axis.

    def next_sequence(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        edge, sums = carry  # Where the last sequence ended. In reverse, all of them run backward.
        # Clamped, so that no slot is read twice on invalid offsets.
        if reverse:
            start, stop = jnp.clip(get_row(offsets, batch - 1 - i), 0, edge), edge
        else:
            start, stop = edge, jnp.clip(get_row(offsets, i + 1), edge, len(x))

        def add_row(j: Array, running: _Running) -> _Running:
            slot = start + (stop - 1 - j) if reverse else j
            total = running.total + slice_rows(flat, slot, 1).astype(running.total.dtype)
            return _Running(total, set_rows(running.sums, total.astype(x.dtype), slot))

        zero = jnp.zeros((1, *flat.shape[1:]), dtypes.double(x.dtype))
        done = loops.for_range(start, stop, add_row, _Running(zero, sums))
        return start if reverse else stop, done.sums

    with jax.enable_x64(True):
        first = jnp.clip(offsets[-1], 0, len(x)) if reverse else jnp.int32(0)
        init = first, jnp.zeros_like(flat)
        return loops.fori_loop(batch, next_sequence, init)[1].reshape(x.shape)


def prefix_and_suffix_products(x: Array, offsets: Array, ids: Array) -> list[Array]:
    def multiply(a: Array, b: Array, restart: Array) -> Array:
        return where_rows(~restart, a, 1) * b

    return [associative_scan(multiply, x, offsets, reverse) for reverse in (False, True)]
