"""The tiled reduction behind every pooling op, and its transpose.

A scatter of all N slots is serial on CPU, contended on GPU and drifts. Instead the buffer is cut
into aligned tiles. Each tile is reduced, elementwise, over the slots of the sequence that owns its
first slot. What is left of a sequence is its *head*, the slots before its first tile. Heads start
the result, and the few tile partials are scattered onto them.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._core import dtypes
from jaxseq._core.arrays import WIDE, fold, iota, put_rows, stored, take_rows, where_rows
from jaxseq._core.offsets import expand, segment_ids, used
from jaxseq._core.transforms import jit, linear

# Partials are merged this many at a time, so no float takes more than a few hundred roundings.
_FAN_IN = 64


class Monoid(NamedTuple):
    """An associative, commutative operation."""

    name: str  # Of the `x.at[]` method that scatters with it.
    combine: Callable[[Array, Array], Array]
    identity: Callable[[Any], Any]


ADD = Monoid("add", lax.add, lambda dtype: 0)
MULTIPLY = Monoid("multiply", lax.mul, lambda dtype: 1)
MAX = Monoid("max", lax.max, lambda dtype: dtypes.limits(dtype)[0])
MIN = Monoid("min", lax.min, lambda dtype: dtypes.limits(dtype)[1])

Term = Callable[[Any, Array, Any], Array]
"""`(rows, their slot numbers, their sequences' context) -> the rows to reduce`."""


def _tile_width(capacity: int, batch: int, wide: bool) -> int:
    """Balances the tiles' partials (capacity / width) against the heads (batch * width)."""
    ideal = 2 * math.sqrt(max(capacity / max(batch, 1), 1)) if capacity > 128 else 2
    return min(1 << round(math.log2(ideal)), 8 if wide else 16)


@jit(1, 2)
def _plan(offsets: Array, capacity: int, width: int) -> tuple[Array, Array, Array]:
    """Returns each tile's owner, how many of its slots the owner has, and each head's length."""
    lead = capacity % width  # Tiles end with the buffer, so the odd slots all fall in heads.
    first_tile = ((offsets - (lead + 1)) >> (width.bit_length() - 1)) + 1
    owner = segment_ids(first_tile, capacity // width)
    owned = take_rows(offsets[1:], owner) - (lead + iota(len(owner)) * width)
    head_end = jnp.minimum(offsets[1:], lead + first_tile[:-1] * width)
    return stored((owner, owned, head_end - offsets[:-1]))


def reduce(
    monoid: Monoid,
    slots: Any,
    offsets: Array,
    term: Term = lambda rows, index, context: dtypes.widen(rows),
    context: Any = None,
    eligible: Callable[[Any], Array] | None = None,
) -> Array:
    """Reduces `term` over each sequence, without storing it. Not differentiable.

    Args:
        monoid: The reduction. An empty sequence gives its identity.
        slots: A pytree of `[N, ...]` arrays.
        offsets: `[B + 1]`.
        term: Maps rows of `slots` to the rows that are reduced.
        context: A pytree of `[B, ...]` arrays for `term`.
        eligible: Says which rows of `slots` count; by default all.
    """
    leaves, batch = jax.tree.leaves(slots), len(offsets) - 1
    capacity = len(leaves[0])
    width = _tile_width(capacity, batch, any(x.ndim > 1 for x in leaves))
    owner, owned, head_length = _plan(offsets, capacity, width)

    def masked(rows: Any, j: Array, starts: Array, counts: Array, context: Any) -> Array:
        terms = term(rows, starts + j, context)
        keep = (j < counts) & eligible(rows) if eligible else j < counts
        return where_rows(keep, terms, monoid.identity(terms.dtype))

    @jax.jit  # Traced once for all columns.
    def head_column(j: Array) -> Array:
        index = offsets[:-1] + jnp.minimum(j, head_length - 1)  # Past the head, a cached row.
        rows = jax.tree.map(lambda x: take_rows(x, index), slots)
        return masked(rows, j, offsets[:-1], head_length, context)

    columns = np.arange(width, dtype=np.int32)
    heads = fold(monoid.combine, list(map(head_column, columns[:-1])))
    if capacity < width or batch == 0:
        return heads

    lead, tile_column = capacity % width, jax.jit(masked)
    starts = lead + iota(len(owner)) * width
    theirs = stored(jax.tree.map(lambda x: take_rows(x, owner), context))

    def rows(j: int) -> Any:
        return jax.tree.map(lambda x: lax.slice_in_dim(x, lead + j, None, width), slots)

    partials = fold(
        monoid.combine, [tile_column(rows(int(j)), j, starts, owned, theirs) for j in columns]
    )
    if monoid is ADD:
        return add_grouped(heads, owner, partials)
    return put_rows(heads, owner, partials, monoid.name)


def add_grouped(total: Array, owner: Array, rows: Array) -> Array:
    """Adds `rows`, in which each owner's are adjacent, to `total[owner]` without drift."""
    while len(owner) > 4 * _FAN_IN and dtypes.is_inexact(rows.dtype):
        # A block with one owner moves up a level as a single row.
        blocks = len(owner) // _FAN_IN
        whole = blocks * _FAN_IN
        owners = owner[:whole].reshape(blocks, _FAN_IN)
        merged = owners[:, 0] == owners[:, -1]
        moves_up = jnp.pad(jnp.repeat(merged, _FAN_IN), (0, len(owner) - whole))
        total = put_rows(total, jnp.where(moves_up, -1, owner), rows, "add")
        if rows.size < WIDE * len(rows):
            rows = rows[:whole].reshape(blocks, _FAN_IN, *rows.shape[1:]).sum(1)
        else:  # Reads only the rows that move.
            block = jnp.where(moves_up, iota(len(owner)) // _FAN_IN, -1)
            rows = put_rows(jnp.zeros_like(rows[:blocks]), block, rows, "add")
        # An unmerged block gets an owner of its own, out of range: it never merges or lands.
        owner = jnp.where(merged, owners[:, 0], -1 - iota(blocks))
    return put_rows(total, owner, rows, "add")


def _broadcast(x: Array, offsets: Array, capacity: int, dtype: Any) -> Array:
    rows = expand(x.astype(dtype), offsets, capacity)
    return where_rows(used(offsets, capacity), rows)


def _sum(x: Array, offsets: Array, dtype: Any) -> Array:
    return reduce(ADD, x, offsets).astype(dtype)


def segment_sum(x: Array, offsets: Array) -> Array:
    """`[N, ...]` to `[B, ...]`, in the accumulator dtype. Differentiable."""
    forward = functools.partial(_sum, dtype=dtypes.accumulator(x.dtype))
    transpose = functools.partial(_broadcast, capacity=len(x), dtype=x.dtype)
    return linear(forward, transpose, x, offsets)


def broadcast(x: Array, offsets: Array, capacity: int) -> Array:
    """`[B, ...]` to `[N, ...]` with a zero tail: the transpose of `segment_sum`."""
    forward = functools.partial(_broadcast, capacity=capacity, dtype=x.dtype)
    return linear(forward, functools.partial(_sum, dtype=x.dtype), x, offsets)
