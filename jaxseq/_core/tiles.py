"""The tiled reduction behind every pooling op, and its transpose.

A scatter of all N slots is serial on CPU, contended on GPU and drifts. Instead the buffer is cut
into aligned tiles. Each tile is reduced, elementwise, over the slots of the sequence that owns its
first slot. What is left of a sequence is its *head*, the slots before its first tile. Heads start
the result, and the few tile partials are scattered onto them.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._core import dtypes, serial
from jaxseq._core.arrays import fold, iota, put_rows, stored, take_rows, where_rows
from jaxseq._core.offsets import expand, segment_ids, used
from jaxseq._core.primitives import linear, per_platform
from jaxseq._core.transforms import jit

# Partials are merged this many at a time, so no float takes more than a few hundred roundings.
_FAN_IN = 64
# From this mean length on, a CPU is faster walking scalars than tiling them.
_LONG = 16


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


def _widened(rows: Array, index: Array, context: Any) -> Array:
    return dtypes.widen(rows)


def reduce(
    monoid: Monoid, x: Array, offsets: Array, term: Term = _widened, context: Array | None = None
) -> Array:
    """Reduces `term` over each sequence, without storing it. Not differentiable.

    Args:
        monoid: The reduction. An empty sequence gives its identity.
        x: `[N, ...]`.
        offsets: `[B + 1]`.
        term: Maps rows of `x` to the rows that are reduced. It may not close over an array.
        context: `[B, ...]`, for `term`.
    """

    def tiled(x: Array, offsets: Array, context: Array | None = None) -> Array:
        return by_tiles(monoid, x, offsets, term, context)

    batch = len(offsets) - 1
    if x.ndim > 1 or batch == 0 or len(x) < max(_LONG * batch, serial.WINDOW_BYTES):
        return tiled(x, offsets, context)
    x = dtypes.widen(x)  # XLA would do it again for every step.
    theirs = None if context is None else context[0]
    dtype = jax.eval_shape(term, x, iota(len(x)), theirs).dtype
    identity = np.asarray(monoid.identity(dtype), dtype)
    walk = functools.partial(serial.reduce, monoid.combine, identity, term)
    operands = (x, offsets) if context is None else (x, offsets, context)
    return per_platform(walk, tiled, jax.ShapeDtypeStruct((batch,), dtype), *operands)


def by_tiles(
    monoid: Monoid,
    slots: Any,
    offsets: Array,
    term: Term,
    context: Any = None,
    eligible: Callable[[Any], Array] | None = None,
) -> Array:
    """`reduce` for a pytree of `slots` and any `term`. Only the rows that are `eligible` count."""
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
    """Adds `rows` to `total[owner]` without drift. `owner` is sorted, and `len(total)` for none.

    A block of rows with one owner is summed in a spare row first, and so on for blocks of those.
    """
    sizes, batch = [len(owner)], len(total)
    while sizes[-1] > 4 * _FAN_IN and dtypes.is_inexact(rows.dtype):
        sizes.append(sizes[-1] // _FAN_IN)
    total = jnp.pad(total, [(0, sum(sizes[1:]))] + [(0, 0)] * (total.ndim - 1))
    span, spare = 1, batch
    for size, blocks in itertools.pairwise([*sizes, 0]):
        # A spare row whose block has several owners holds zeros, so it may go to any of them.
        target = take_rows(owner, iota(size) * span)
        target, block = jnp.where(target < batch, target, -1), iota(size) // _FAN_IN
        span *= _FAN_IN
        if blocks:
            uniform = take_rows(owner, block * span) == take_rows(owner, block * span + span - 1)
            target = jnp.where(uniform & (block < blocks) & (target >= 0), spare + block, target)
        total = put_rows(total, target, rows, "add")
        rows, spare = total[spare : spare + blocks], spare + blocks
    return total[:batch]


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
