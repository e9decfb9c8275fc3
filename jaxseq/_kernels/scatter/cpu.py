"""Gathers and scatter-adds on CPU, where a sort costs thirty times a scatter of scalars."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import (
    WIDE,
    any_true,
    in_range,
    iota,
    pad_rows,
    put_rows,
    row_count,
    row_size,
    set_rows,
    slice_rows,
    take_rows,
    unsqueeze_to,
    where_rows,
)
from jaxseq._base.tracing import loops, platform
from jaxseq._kernels import native
from jaxseq._kernels.barrier.cpu import barrier_if_large
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.scatter import sparse
from jaxseq._kernels.scatter.updates import FAN_IN, SAFE_TERMS, Updates

# XLA materializes computed rows before it scatters or reduces them. This many stay in cache.
_CHUNK_ELEMENTS = 2**16
_MIN_CHUNKS = 16  # Fewer run as one, without a loop.


@platform.only_if(lambda x, *_: x.dtype == jnp.float32 and x.ndim > 1 and 48 <= x.shape[-1] <= 64)
def gather(x: Array, fill: Array, index: Array) -> Array:
    """Selects between row and fill with bit masks.

    LLVM unrolls the copy of a short row into scalar moves. From 48 numbers on, two integer
    operations on each make it vectorize instead, which is three times as fast.
    """
    bits = lax.bitcast_convert_type(take_rows(x, index), jnp.uint32)
    fill_bits = lax.bitcast_convert_type(fill, jnp.uint32)
    keep, zero = unsqueeze_to(in_range(index, len(x)), x.ndim), np.uint32(0)
    kept = jnp.minimum(bits, jnp.where(keep, ~zero, zero))  # An AND, for such a mask.
    return lax.bitcast_convert_type(kept | jnp.where(keep, zero, fill_bits), x.dtype)


def in_chunks(
    step: Callable[[Array, Any, Any], Array], result: Array, xs: Any, width: int
) -> Array:
    """Runs `step(result, start, chunk of xs)` over `[n, ...]` leaves, for rows of `width`."""

    def run(result: Array, start: Any, size: int) -> Array:
        chunk = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), xs)
        return step(result, start, chunk)

    count = row_count(xs)
    size = max(_CHUNK_ELEMENTS // max(width, 1), 1)
    chunks, rest = divmod(count, size)
    if chunks < _MIN_CHUNKS:
        return run(result, 0, count)
    result = loops.fori_loop(chunks, lambda i, result: run(result, i * size, size), result)
    return run(result, chunks * size, rest) if rest else result


def _add_row_by_row(total: Array, index: Array, updates: Updates) -> Array:
    """Computes each update where it is added, and so stores none."""

    def add(i: Array, total: Array) -> Array:
        at, args = jax.tree.map(lambda x: slice_rows(x, i, 1), (index, updates.args))
        row = slice_rows(total, at[0], 1)
        added = row + updates.fn(args).astype(total.dtype)
        return set_rows(total, where_rows(in_range(at, len(total)), added, row), at[0])

    return loops.fori_loop(len(index), add, total)


def put_updates(
    total: Array, index: Array, updates: Updates, *, how: str = "add", ordered: bool = False
) -> Array:
    def put(total: Array, start: Any, chunk: Any) -> Array:
        index, args = chunk
        return put_rows(total, index, updates.fn(args).astype(total.dtype), how)

    if not jax.tree.leaves(updates.fn) and updates.args.dtype == total.dtype:  # Already in memory.
        return put(total, 0, (index, updates.args))
    is_wide = row_size(total) > native.NARROW_ROW
    if is_wide and how == "add" and native.suits(len(index) * row_size(total)):
        return _add_row_by_row(total, index, updates)
    return in_chunks(put, total, (index, updates.args), row_size(total))


def _add_in_float64(total: Array, index: Array, updates: Updates) -> Array:
    with jax.enable_x64(True):
        return put_updates(total.astype(jnp.float64), index, updates).astype(total.dtype)


def _add_hot_rows(index: Array, updates: Updates, counts: Array, safe: int, total: Array) -> Array:
    """Sums the updates of the rows with `counts` over `safe` in a compact float64 table."""
    # Tied to the carry, or XLA would hoist this work out of `update_if` and always do it.
    total, is_hot, index, args = lax.optimization_barrier(
        (total, counts > safe, index, updates.args)
    )
    updates = updates._replace(args=args)
    rank = jnp.where(is_hot, offset_math.prefix_sums(is_hot)[:-1], -1)  # Among the hot rows.
    max_hot = len(index) // safe
    hot_rows = put_rows(jnp.full(max_hot, -1, jnp.int32), rank, iota(len(total)))
    hot_index = where_rows(in_range(index, len(total)), take_rows(rank, index), -1)
    zeros = jnp.zeros((max_hot, *total.shape[1:]), total.dtype)
    return put_rows(total, hot_rows, _add_in_float64(zeros, hot_index, updates), "add")


def add_unsorted(total: Array, index: Array, updates: Updates, *, safe: int) -> Array:
    """Accumulates in float64: all rows if they are narrow, else those with over `safe` updates."""
    if sparse.is_very_sparse(index, total):
        add = functools.partial(add_unsorted, updates=updates, safe=safe)
        return sparse.on_touched_rows(total, index, add)
    if row_size(total) < WIDE:  # Counting would cost more than adding.
        return _add_in_float64(total, index, updates)
    # Both passes read these, and XLA would compute a copy for each.
    updates = updates._replace(args=barrier_if_large(updates.args))
    counts = put_rows(jnp.zeros(len(total), jnp.int32), index, 1, "add")
    cold_index = jnp.where(take_rows(counts, index) > safe, -1, index)
    total = put_updates(total, cold_index, updates)
    add_hot_rows = functools.partial(_add_hot_rows, index, updates, counts, safe)
    return loops.update_if(any_true(counts > safe), add_hot_rows, total)


def add_sorted(total: Array, index: Array, rows: Array, *, safe: int = SAFE_TERMS) -> Array:
    """The summation tree of `add.add_sorted` by scatters alone, which reads `rows` once.

    A block of rows with one index goes to a scratch row, appended to `total`. The scratch rows are
    the next level's input.
    """
    batch, sizes = len(total), [len(index)]  # The rows of each level.
    while sizes[-1] > 2 * safe and dtypes.is_inexact(rows.dtype):
        sizes.append(sizes[-1] // FAN_IN)
    total = pad_rows(total, after=sum(sizes[1:]))
    # A row covers `span` of the first level. The next level starts at row `scratch`.
    span, scratch = 1, batch
    for size, blocks in itertools.pairwise([*sizes, 0]):
        # The scratch row of a mixed block holds zeros, so it may go to any of its indices.
        target = take_rows(index, iota(size) * span)
        target = jnp.where(target < batch, target, -1)  # Or it would land in a scratch row.
        block = iota(size) // FAN_IN
        span *= FAN_IN
        if blocks:
            is_uniform = take_rows(index, block * span) == take_rows(index, block * span + span - 1)
            target = jnp.where(
                is_uniform & (block < blocks) & (target >= 0), scratch + block, target
            )
        total = put_rows(total, target, rows, "add")
        rows = total[scratch : scratch + blocks]
        scratch += blocks
    return total[:batch]
