"""A scatter-add that does not drift, however many updates land on one row. Not differentiable.

The rounding error of a float32 running sum grows with its number of terms. So no accumulator takes
more than `SAFE_TERMS`: the updates are sorted by row, and long runs are summed as a tree.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import dtypes
from jaxseq._base.indexing import from_blocks, iota, pad_rows, put_rows, to_blocks, where_rows
from jaxseq._base.tracing import platform
from jaxseq._kernels.scatter import cpu, sparse
from jaxseq._kernels.scatter.updates import FAN_IN, SAFE_TERMS, Updates
from jaxseq._kernels.sort.stable import sort_by, unique_inverse


def _safe_terms(dtype: np.dtype) -> int:
    """How many terms float32 can add in any order, for a result in `dtype`.

    Half precision hides far more drift: this many terms lose at most a quarter of its rounding.
    With `bits` of mantissa, that is  n 2**-24 <= 2**-(bits + 1) / 4.
    """
    bits = int(jnp.finfo(dtype).nmant)  # type: ignore[no-untyped-call]  # From ml_dtypes.
    return max(int(2 ** (21 - bits)), SAFE_TERMS)


@platform.kernel(cpu=cpu.add_sorted)
def add_sorted(total: Array, index: Array, rows: Array, *, safe: int = SAFE_TERMS) -> Array:
    """`total[index[i]] += rows[i]` for a sorted `index`, dropping out-of-range rows.

    A block of rows with one index is summed into its first row, and so on for blocks of blocks.
    Its other rows become -0.0, which changes no bit where it is added. Dropping them instead would
    leave the indices unsorted.
    """
    sums, span = rows, 1  # Each of `sums` covers `span` of the original rows.
    while len(sums) > safe and dtypes.is_inexact(rows.dtype):
        span *= FAN_IN
        blocks, rest = divmod(len(index), span)
        sums = to_blocks(sums[: blocks * FAN_IN], FAN_IN).sum(1)  # [blocks, ...]
        block_index = to_blocks(index[: blocks * span], span)
        # As `index` is sorted, a block has one index if its ends agree.
        is_uniform = jnp.repeat(block_index[:, 0] == block_index[:, -1], span)
        merged = from_blocks(where_rows(iota(span)[None] == 0, sums[:, None], -0.0))
        rows = where_rows(pad_rows(is_uniform, after=rest), pad_rows(merged, after=rest), rows)
    return put_rows(total, index, rows, "add", ordered=True)


@platform.kernel(cpu=cpu.put_updates)
def put_updates(total: Array, index: Array, updates: Updates, *, how: str, ordered: bool) -> Array:
    """`put_rows` of lazy updates."""
    rows = updates.fn(updates.args).astype(total.dtype)
    return put_rows(total, index, rows, how, ordered=ordered)


@platform.kernel(cpu=cpu.add_unsorted)
def _add_unsorted(total: Array, index: Array, updates: Updates, *, safe: int) -> Array:
    index, args = sort_by(index, updates.args)
    return add_sorted(total, index, updates.fn(args).astype(total.dtype), safe=safe)


def _add_widened(total: Array, index: Array, updates: Updates, repeats: int | None) -> Array:
    wide = dtypes.widen(total)
    if wide.dtype == jnp.float32 and (repeats or len(index)) > _safe_terms(total.dtype):
        wide = _add_unsorted(wide, index, updates, safe=_safe_terms(total.dtype))
    else:
        wide = put_updates(wide, index, updates, how="add", ordered=False)
    return wide.astype(total.dtype)


def add_rows(total: Array, index: Array, updates: Updates, repeats: int | None = None) -> Array:
    """`total[index[i]] += updates[i]`, dropping out-of-range rows.

    `repeats` promises that no row gets more updates than that.
    """
    if total.size == 0 or index.size == 0:
        return total
    add = functools.partial(_add_widened, updates=updates, repeats=repeats)
    if dtypes.is_half(total.dtype) and sparse.is_sparse(index, total):  # Widening would copy it.
        return sparse.on_touched_rows(total, index, add)
    return add(total, index)


def sum_by_index(
    index: Array, updates: Updates, like: jax.ShapeDtypeStruct, repeats: int | None = None
) -> Array:
    """`add_rows` to zeros of the shape and dtype of `like`: the gradient of a table.

    A sparse gradient ends in one plain scatter. XLA merges the sum of several of those into one
    buffer, where any other ending would keep a table for each.
    """
    zeros = jnp.zeros(like.shape, like.dtype)
    if not sparse.is_sparse(index, zeros):
        return add_rows(zeros, index, updates, repeats)
    rows, inverse = unique_inverse(index, len(zeros))
    sums = add_rows(zeros[: len(index)], inverse, updates, repeats)
    return put_rows(zeros, rows, sums, "add", ordered=True, unique=True)
