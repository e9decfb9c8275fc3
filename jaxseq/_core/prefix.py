"""The segmented prefix scan behind `cumsum`, `associative_scan` and the gradient of `prod`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._core import offsets as offset_math
from jaxseq._core.arrays import iota, where_rows
from jaxseq._core.offsets import WORD
from jaxseq._core.transforms import vary_like

Combine = Callable[[Any, Any], Any]


def _where(keep: Array, a: Any, b: Any) -> Any:
    return jax.tree.map(lambda x, y: where_rows(keep, x, y), a, b)


def _extend(combine: Combine, before: Any, x: Any, restart: Array) -> Any:
    """`combine(before, x)`, or `x` alone at a restart, where not even a NaN gradient crosses."""
    inert = lax.stop_gradient(x)
    return _where(restart, x, combine(_where(restart, inert, before), _where(restart, inert, x)))


def _scan(combine: Combine, xs: Any, marks: Array, used: Array, reverse: bool) -> Any:
    """Scans all blocks in step for their totals, scans those, then the blocks again from there.

    The scan restarts at the sorted slots `marks`, and at every slot from `used` on.
    """
    size = len(jax.tree.leaves(xs)[0])
    width = min(WORD, size)
    blocks = -(-size // width)
    words, room = offset_math.bitmask(marks, blocks), used - iota(blocks) * width
    opening = width - 1 if reverse else 0

    def to_columns(x: Array) -> Array:
        if spare := blocks * width - size:
            x = jnp.concatenate([x, jnp.broadcast_to(x[-1:], (spare, *x.shape[1:]))])
        return x.reshape(blocks, width, *x.shape[1:]).swapaxes(0, 1)

    def sweep(carried: Any) -> Any:
        def step(before: Any, column: tuple[Any, Array]) -> Any:
            x, j = column
            restart = ((words >> j.astype(jnp.uint32)) & 1 == 1) | (j >= room)
            return (
                _extend(combine, before, x, restart | ((carried is None) & (j == opening))),
            ) * 2

        start = jax.tree.map(lambda x: x[0], columns) if carried is None else carried
        return lax.scan(step, start, (columns, iota(width)), reverse=reverse)

    columns = jax.tree.map(to_columns, xs)
    totals, result = sweep(None)
    if blocks > 1:
        totals = _scan(combine, totals, marks >> 5, -(-used // WORD), reverse)
        _, result = sweep(jax.tree.map(lambda x: jnp.roll(x, -1 if reverse else 1, 0), totals))
    return jax.tree.map(
        lambda x: x.swapaxes(0, 1).reshape(blocks * width, *x.shape[2:])[:size], result
    )


def restarts(offsets: Array, capacity: int, reverse: bool) -> Array:
    """The slots at which a scan starts afresh. Every slot of the tail is one."""
    edges = offset_math.boundaries(offsets, capacity)
    return (edges[1:] if reverse else edges[:-1]) | ~offset_math.used(offsets, capacity)


def inclusive(combine: Combine, xs: Any, offsets: Array, reverse: bool = False) -> Any:
    """Scans a pytree of `[N, ...]` arrays within each sequence. The tail passes through."""
    if len(jax.tree.leaves(xs)[0]) == 0:
        return xs
    return _scan(combine, vary_like(xs, offsets), offsets - int(reverse), offsets[-1], reverse)


def shift(x: Array, offsets: Array, identity: Any, reverse: bool = False) -> Array:
    """Moves each sequence one slot along, which makes an inclusive scan exclusive."""
    moved = jnp.roll(x, -1 if reverse else 1, 0)
    return where_rows(~restarts(offsets, len(x), reverse), moved, identity)
