"""The reduction behind every pooling op, and its transpose."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxseq._base import dtypes, platform
from jaxseq._base.indexing import (
    in_blocks,
    iota,
    per_row,
    put_rows,
    row_count,
    take_rows,
    where_rows,
)
from jaxseq._base.linear import linear
from jaxseq._kernels import tiles
from jaxseq._kernels.cpu import segment_reduce as cpu
from jaxseq._kernels.offsets import expand, used
from jaxseq._kernels.sorted_add import add_sorted
from jaxseq._kernels.tiles import ADD, Monoid, Pieces, Term
from jaxseq._kernels.tpu import segment_reduce as tpu

_MAX_WIDTH = 32


@platform.kernel(serial=cpu.by_walking, cpu=cpu.by_columns)
def _reduce(slots: Any, offsets: Array, term: Term, context: Any, *, monoid: Monoid) -> Array:
    capacity, batch = row_count(slots), len(offsets) - 1
    width = tiles.width(capacity, batch, _MAX_WIDTH)
    heads, whole, owner = tiles.plan(offsets, capacity, width)

    def reduced(pieces: Pieces, rows: Any, context: Any) -> Array:
        column = functools.partial(pieces.column, monoid, term, context=context)
        return monoid.along(jax.vmap(column, (1, 0), 1)(rows, iota(width)), 1)

    total = reduced(heads, take_rows(slots, jax.vmap(heads.slot, 0, 1)(iota(width))), context)
    if capacity < width or batch == 0:
        return total
    rows = jax.tree.map(lambda x: in_blocks(x[capacity % width :], width), slots)
    partials = reduced(whole, rows, take_rows(context, owner))
    if monoid is ADD:
        return add_sorted(total, owner, partials)
    return put_rows(total, owner, partials, monoid.name, ordered=True)


def _widened(rows: Array, index: Array, context: Any) -> Array:
    return dtypes.widen(rows)


def reduce(
    monoid: Monoid, slots: Any, offsets: Array, term: Term = _widened, context: Any = None
) -> Array:
    """Reduces `term` over each sequence, without storing it. Not differentiable.

    Args:
        monoid: The reduction. An empty sequence gives its identity.
        slots: A pytree of `[N, ...]`.
        offsets: `[B + 1]`.
        term: Maps rows of `slots` to the rows that are reduced. One that needs other arrays takes
            them as the arguments of a `jax.tree_util.Partial`.
        context: A pytree of `[B, ...]`, for `term`.
    """
    term = term if isinstance(term, Partial) else Partial(term)
    return _reduce(slots, offsets, term, context, monoid=monoid)


@platform.kernel(tpu=tpu.count)
def count(flags: Array, offsets: Array) -> Array:
    """How many of each sequence's slots are flagged."""
    return reduce(ADD, flags.astype(jnp.int32), offsets)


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


def normalise(total: Array, counts: Array, mode: str) -> Array:
    """Turns the sums of `counts` terms into the result of the mode sum, mean or sqrt."""
    if mode == "sum":
        return total
    divisor = per_row(jnp.maximum(counts, 1).astype(total.dtype), total.ndim)
    return total / (jnp.sqrt(divisor) if mode == "sqrt" else divisor)


def subtract(x: Array, offsets: Array, centre: Array, tail: float) -> Array:
    """`x` minus each sequence's `centre`, with `tail` in the tail."""
    return where_rows(used(offsets, len(x)), x - broadcast(centre, offsets, len(x)), tail)
