"""The segmented reduction behind every pooling op, and its transpose. `tiles` has the method."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxseq._base import dtypes
from jaxseq._base.indexing import iota, row_count, take_rows, to_blocks, unsqueeze_to
from jaxseq._base.tracing import platform
from jaxseq._base.tracing.linear import linear
from jaxseq._kernels.offsets.offset_math import expand, mask_tail
from jaxseq._kernels.segment import cpu, serial
from jaxseq._kernels.segment.tiles import (
    ADD,
    Monoid,
    Spans,
    Term,
    plan,
    scatter_partials,
    tile_width,
)

_MAX_WIDTH = 32


@platform.kernel(serial=serial.reduce, cpu=cpu.reduce_unrolled)
def _reduce(
    xs: Any, offsets: Array, term: Term, context: Any, *, monoid: Monoid, stored: bool
) -> Array:
    capacity, batch = row_count(xs), len(offsets) - 1
    width = tile_width(capacity, batch, _MAX_WIDTH)
    heads, tiles, tile_ids = plan(offsets, capacity, width)

    def reduce_spans(spans: Spans, rows: Any, context: Any) -> Array:
        column = functools.partial(spans.column, monoid, term, context=context)
        return monoid.reduce(jax.vmap(column, (1, 0), 1)(rows, iota(width)), 1)

    head_slots = jax.vmap(heads.slot, 0, 1)(iota(width))  # [B, width]
    total = reduce_spans(heads, take_rows(xs, head_slots), context)
    if capacity < width or batch == 0:
        return total
    tile_rows = jax.tree.map(lambda x: to_blocks(x[capacity % width :], width), xs)
    partials = reduce_spans(tiles, tile_rows, take_rows(context, tile_ids))
    return scatter_partials(monoid, total, tile_ids, partials)


def _widened(rows: Array, slots: Array, context: Any) -> Array:
    return dtypes.widen(rows)


def reduce(
    monoid: Monoid,
    xs: Any,
    offsets: Array,
    term: Term = _widened,
    context: Any = None,
    *,
    stored: bool = True,
) -> Array:
    """Reduces `term` over each sequence, without materializing it. Not differentiable.

    Args:
        monoid: The reduction. An empty sequence gives its identity.
        xs: A pytree of `[N, ...]`.
        offsets: `[B + 1]`.
        term: Maps rows of `xs` to the rows that are reduced. One that needs other arrays takes
            them as the arguments of a `jax.tree_util.Partial`.
        context: A pytree of `[B, ...]`, for `term`.
        stored: Whether `xs` is in memory anyway. If not, a large one is fused with its producer.
    """
    term = term if isinstance(term, Partial) else Partial(term)
    return _reduce(xs, offsets, term, context, monoid=monoid, stored=stored)


def count(flags: Array, offsets: Array) -> Array:
    """`[B]`: how many of each sequence's `flags` are true."""
    return reduce(ADD, flags.astype(jnp.int32), offsets, stored=False)


def _broadcast(x: Array, offsets: Array, capacity: int, dtype: Any) -> Array:
    return mask_tail(expand(x.astype(dtype), offsets, capacity), offsets)


def _sum(x: Array, offsets: Array, dtype: Any, stored: bool = False) -> Array:
    return reduce(ADD, x, offsets, stored=stored).astype(dtype)


def segment_sum(x: Array, offsets: Array, stored: bool = False) -> Array:
    """`[N, ...]` to `[B, ...]`, in the accumulator dtype. Differentiable. See `reduce`."""
    forward = functools.partial(_sum, dtype=dtypes.accumulator(x.dtype), stored=stored)
    transpose = functools.partial(_broadcast, capacity=len(x), dtype=x.dtype)
    return linear(forward, transpose, x, offsets)


def broadcast(x: Array, offsets: Array, capacity: int) -> Array:
    """`[B, ...]` to `[N, ...]` with a zero tail: the transpose of `segment_sum`."""
    forward = functools.partial(_broadcast, capacity=capacity, dtype=x.dtype)
    return linear(forward, functools.partial(_sum, dtype=x.dtype), x, offsets)


def normalize(total: Array, counts: Array, mode: str) -> Array:
    """Turns the sums of `counts` terms into the result of the mode sum, mean or sqrt."""
    if mode == "sum":
        return total
    divisor = unsqueeze_to(jnp.maximum(counts, 1).astype(total.dtype), total.ndim)
    return total / (jnp.sqrt(divisor) if mode == "sqrt" else divisor)


def subtract(x: Array, offsets: Array, center: Array, tail: float) -> Array:
    """`x` minus each sequence's `center`, with `tail` in the tail."""
    return mask_tail(x - broadcast(center, offsets, len(x)), offsets, tail)
