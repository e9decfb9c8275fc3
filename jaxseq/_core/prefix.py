"""The segmented prefix scan behind `cumsum`, `associative_scan` and the gradient of `prod`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._core import offsets as offset_math
from jaxseq._core import serial
from jaxseq._core.arrays import iota, put_rows, where_rows
from jaxseq._core.primitives import per_platform
from jaxseq._core.transforms import vary_like

Combine = Callable[[Any, Any], Any]

_MAX_WIDTH = 128  # A float32 sum of this many terms does not drift.


def _where(keep: Array, a: Any, b: Any) -> Any:
    return jax.tree.map(lambda x, y: where_rows(keep, x, y), a, b)


def _extend(combine: Combine, before: Any, x: Any, restart: Array) -> Any:
    """`combine(before, x)`, or `x` alone at a restart, where not even a NaN gradient crosses."""
    inert = lax.stop_gradient(x)
    return _where(restart, x, combine(_where(restart, inert, before), _where(restart, inert, x)))


def _block_width(size: int) -> int:
    """Equal widths for as few levels as keep each loop short, as every level is compiled."""
    if size <= _MAX_WIDTH:
        return size
    return math.ceil(size ** (1 / math.ceil(math.log(size, _MAX_WIDTH))))  # type: ignore[no-any-return]


def _scan(combine: Combine, xs: Any, depth: Array, reverse: bool) -> Any:
    """Scans all blocks in step, scans their totals, and puts those in front of the next blocks.

    `depth` counts, for each slot, the slots of its sequence that the scan has passed before it.
    """
    size = len(depth)
    width = _block_width(size)
    blocks = -(-size // width)

    def to_columns(x: Array, spare: Any) -> Array:
        spare = jnp.broadcast_to(spare, (blocks * width - size, *x.shape[1:]))
        return jnp.concatenate([x, spare]).reshape(blocks, width, *x.shape[1:]).swapaxes(0, 1)

    def step(before: Any, column: tuple[Any, Array]) -> Any:
        return (_extend(combine, before, *column),) * 2

    columns = jax.tree.map(lambda x: to_columns(x, x[-1:]), xs)
    depths = to_columns(depth, np.int32(0))
    passed = (iota(width)[::-1] if reverse else iota(width))[:, None]  # Within the block.
    start, afresh = jax.tree.map(lambda x: x[0], columns), (depths == 0) | (passed == 0)
    totals, result = lax.scan(step, start, (columns, afresh), reverse=reverse)
    if blocks > 1:
        totals = _scan(combine, totals, depths[0 if reverse else -1] // width, reverse)
        before = jax.tree.map(lambda x: jnp.roll(x, -1 if reverse else 1, 0), totals)
        extend = jax.vmap(functools.partial(_extend, combine, before))
        result = extend(result, depths <= passed)
    return jax.tree.map(
        lambda x: x.swapaxes(0, 1).reshape(blocks * width, *x.shape[2:])[:size], result
    )


def _starts(offsets: Array, capacity: int, reverse: bool) -> Array:
    """1 in the slot where a scan enters each sequence. On CPU, bytes fill faster than booleans."""
    return put_rows(jnp.zeros(capacity, jnp.uint8), offsets - int(reverse), 1)


def restarts(offsets: Array, capacity: int, reverse: bool) -> Array:
    """The slots at which a scan starts afresh. Every slot of the tail is one."""
    return (_starts(offsets, capacity, reverse) > 0) | ~offset_math.used(offsets, capacity)


def inclusive(combine: Combine, xs: Any, offsets: Array, reverse: bool = False) -> Any:
    """Scans a pytree of `[N, ...]` arrays within each sequence. The tail passes through."""
    capacity = len(jax.tree.leaves(xs)[0])
    if capacity == 0:
        return xs
    origin = offset_math.expand(offsets[1:] - 1 if reverse else offsets[:-1], offsets, capacity)
    depth = where_rows(offset_math.used(offsets, capacity), jnp.abs(iota(capacity) - origin))
    return _scan(combine, vary_like(xs, offsets), depth, reverse)


def running_sum(x: Array, offsets: Array, reverse: bool) -> Array:
    """`inclusive` for addition, with an unspecified tail. Not differentiable."""

    def in_one_pass(x: Array, offsets: Array) -> Array:
        return serial.running_sum(x, _starts(offsets, len(x), reverse), reverse)

    in_blocks = functools.partial(inclusive, lax.add, reverse=reverse)
    return per_platform(in_one_pass, in_blocks, x, x, offsets) if x.size else x


def shift(x: Array, offsets: Array, identity: Any, reverse: bool = False) -> Array:
    """Moves each sequence one slot along, which makes an inclusive scan exclusive."""
    moved = jnp.roll(x, -1 if reverse else 1, 0)
    return where_rows(~restarts(offsets, len(x), reverse), moved, identity)
