"""Prefix scans on CPU, where a few loops compile and run faster than a tree of strided passes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import loops
from jaxseq._base.indexing import from_blocks, in_blocks, iota, row_count, where_rows
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels.cpu import serial

_MAX_WIDTH = 128  # A float32 sum of this many terms does not drift.

_Extend = Callable[[Any, Any, Array], Any]


def _block_width(size: int) -> int:
    """Equal widths for as few levels as keep each loop short, as every level is compiled."""
    if size <= _MAX_WIDTH:
        return size
    return math.ceil(math.pow(size, 1 / math.ceil(math.log(size, _MAX_WIDTH))))


def _scan(extend: _Extend, xs: Any, depth: Array, reverse: bool) -> Any:
    """Scans all blocks in step, scans their totals, and puts those in front of the next blocks.

    `depth` counts, for each slot, the slots of its sequence that the scan has passed before it.
    """
    size = len(depth)
    width = _block_width(size)
    blocks = -(-size // width)

    def to_columns(x: Array, spare: Any) -> Array:
        spare = jnp.broadcast_to(spare, (blocks * width - size, *x.shape[1:]))
        return in_blocks(jnp.concatenate([x, spare]), width).swapaxes(0, 1)

    def step(before: Any, column: tuple[Any, Array]) -> Any:
        return (extend(before, *column),) * 2

    columns = jax.tree.map(lambda x: to_columns(x, x[-1:]), xs)
    depths = to_columns(depth, np.int32(0))
    passed = (iota(width)[::-1] if reverse else iota(width))[:, None]  # Within the block.
    start, afresh = jax.tree.map(lambda x: x[0], columns), (depths == 0) | (passed == 0)
    totals, result = loops.scan(step, start, (columns, afresh), reverse=reverse)
    if blocks > 1:
        totals = _scan(extend, totals, depths[0 if reverse else -1] // width, reverse)
        before = jax.tree.map(lambda x: jnp.roll(x, -1 if reverse else 1, 0), totals)
        result = jax.vmap(functools.partial(extend, before))(result, depths <= passed)
    return jax.tree.map(lambda x: from_blocks(x.swapaxes(0, 1))[:size], result)


def in_blocks_of_steps(extend: _Extend, xs: Any, offsets: Array, reverse: bool) -> Any:
    capacity = row_count(xs)
    origin = offset_math.expand(offsets[1:] - 1 if reverse else offsets[:-1], offsets, capacity)
    depth = offset_math.without_tail(jnp.abs(iota(capacity) - origin), offsets)
    return _scan(extend, xs, depth, reverse)


def running_sum(x: Array, offsets: Array, *, reverse: bool) -> Array:
    return serial.running_sum(x, offset_math.entries(offsets, len(x), reverse), reverse)


def products_both_ways(x: Array, offsets: Array, ids: Array) -> list[Array]:
    def extend(before: Array, x: Array, restart: Array) -> Array:
        return where_rows(~restart, before, 1) * x

    return [in_blocks_of_steps(extend, x, offsets, reverse) for reverse in (False, True)]
