"""The segmented prefix scan behind `cumsum`, `associative_scan` and the gradient of `prod`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._core import offsets as offset_math
from jaxseq._core.arrays import where_rows
from jaxseq._core.transforms import vary_like

_BLOCK = 32

Combine = Callable[[Any, Any], Any]


def _where(keep: Array, a: Any, b: Any) -> Any:
    return jax.tree.map(lambda x, y: where_rows(keep, x, y), a, b)


def _extend(combine: Combine, before: Any, x: Any, restart: Array) -> Any:
    """`combine(before, x)`, or `x` alone at a restart, where not even a NaN gradient crosses."""
    inert = lax.stop_gradient(x)
    return _where(restart, x, combine(_where(restart, inert, before), _where(restart, inert, x)))


def _scan(combine: Combine, xs: Any, restart: Array) -> Any:
    """Scans all blocks in step, then the blocks' totals, then joins the two."""
    size = len(restart)
    width = min(_BLOCK, size)
    blocks = -(-size // width)

    def columns(x: Array) -> Array:
        if spare := blocks * width - len(x):
            x = jnp.concatenate([x, jnp.broadcast_to(x[-1:], (spare, *x.shape[1:]))])
        return x.reshape(blocks, width, *x.shape[1:]).swapaxes(0, 1)

    def step(carry: tuple[Any, Array], column: tuple[Any, Array, Array]) -> Any:
        (before, seen), (x, restart, opens) = carry, column
        carry = _extend(combine, before, x, restart | opens), seen | restart
        return carry, carry

    flags = columns(jnp.pad(restart, (0, -size % width), constant_values=True))
    xs = jax.tree.map(columns, xs)
    start = vary_like((jax.tree.map(lambda x: x[0], xs), flags[0]))
    (totals, closed), (local, seen) = lax.scan(step, start, (xs, flags, jnp.arange(width) == 0))
    if blocks > 1:
        carried = jax.tree.map(lambda x: jnp.roll(x, 1, 0), _scan(combine, totals, closed))
        local = jax.vmap(lambda x, seen: _extend(combine, carried, x, seen))(local, seen)
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:])[:size], local)


def restarts(offsets: Array, capacity: int, reverse: bool) -> Array:
    """The slots at which a scan starts afresh. Every slot of the tail is one."""
    edges = offset_math.boundaries(offsets, capacity)
    return (edges[1:] if reverse else edges[:-1]) | ~offset_math.used(offsets, capacity)


def inclusive(combine: Combine, xs: Any, offsets: Array, reverse: bool = False) -> Any:
    """Scans a pytree of `[N, ...]` arrays within each sequence. The tail passes through."""
    capacity = len(jax.tree.leaves(xs)[0])
    if capacity == 0:
        return xs

    def orient(tree: Any) -> Any:
        return jax.tree.map(lambda x: jnp.flip(x, 0), tree) if reverse else tree

    xs, restart = vary_like((xs, restarts(offsets, capacity, reverse)))
    return orient(_scan(combine, orient(xs), orient(restart).at[0].set(True)))


def shift(x: Array, offsets: Array, identity: Any, reverse: bool = False) -> Array:
    """Moves each sequence one slot along, which makes an inclusive scan exclusive."""
    moved = jnp.roll(x, -1 if reverse else 1, 0)
    return where_rows(~restarts(offsets, len(x), reverse), moved, identity)
