"""A scatter-add that does not drift, however many terms land on one row. Not differentiable."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxseq._base import dtypes, platform
from jaxseq._base.indexing import put_rows, take_rows
from jaxseq._kernels import distinct
from jaxseq._kernels.block_scan import scan_runs
from jaxseq._kernels.cpu import scatter_add as cpu
from jaxseq._kernels.sort import sort_by
from jaxseq._kernels.sorted_add import add_sorted, safe_terms
from jaxseq._kernels.terms import Terms
from jaxseq._kernels.tiles import ADD


@platform.kernel(cpu=cpu.put_terms)
def put_terms(total: Array, index: Array, terms: Terms, *, how: str, ordered: bool) -> Array:
    """`put_rows`, without storing all the terms."""
    return put_rows(total, index, terms.make(terms.each).astype(total.dtype), how, ordered=ordered)


@platform.kernel(cpu=cpu.add_carefully)
def _add_carefully(total: Array, index: Array, terms: Terms, *, safe: int) -> Array:
    ordered, each = sort_by(index, terms.each)
    return add_sorted(total, ordered, terms.make(each).astype(total.dtype), safe)


@platform.kernel(cpu=cpu.sums_of_rows)
def _sums_of_rows(index: Array, terms: Terms, *, size: int) -> tuple[Array, Array]:
    """Each row that is written, once, among entries that are out of range; and its widened sum."""
    ordered, each = sort_by(index, terms.each)
    return distinct.last_of_each(ordered), scan_runs(ADD, dtypes.widen(terms.make(each)), ordered)


def add_rows(total: Array, index: Array, terms: Terms, repeats: int | None = None) -> Array:
    """`total[index[i]] += terms[i]`, dropping out-of-range rows.

    `repeats` promises that no row gets more terms than that.
    """
    if total.size == 0 or index.size == 0:
        return total
    if dtypes.is_half(total.dtype) and distinct.are_few(len(index), len(total)):
        rows, sums = _sums_of_rows(index, terms, size=len(total))
        sums += dtypes.widen(take_rows(total, rows))
        return put_rows(total, rows, sums.astype(total.dtype), unique=True)
    wide = dtypes.widen(total)
    if wide.dtype == jnp.float32 and (repeats or len(index)) > safe_terms(total.dtype):
        return _add_carefully(wide, index, terms, safe=safe_terms(total.dtype)).astype(total.dtype)
    return put_terms(wide, index, terms, how="add", ordered=False).astype(total.dtype)


def _add_sums(zeros: Array, index: Array, terms: Terms, *, repeats: int | None) -> Array:
    rows, sums = _sums_of_rows(index, terms, size=len(zeros))
    return put_rows(zeros, rows, sums.astype(zeros.dtype), "add", unique=True)


@platform.kernel(cpu=_add_sums)
def _add_few(zeros: Array, index: Array, terms: Terms, *, repeats: int | None) -> Array:
    add = _add_sums if dtypes.is_half(zeros.dtype) else add_rows
    return add(zeros, index, terms, repeats=repeats)


def sum_by_index(
    index: Array, terms: Terms, like: jax.ShapeDtypeStruct, repeats: int | None = None
) -> Array:
    """`add_rows` to zeros of the shape and dtype of `like`: the gradient of a table.

    For a few rows this ends in one plain scatter. XLA merges the sum of several of those into one
    buffer, where any other ending would keep a table for each.
    """
    zeros = jnp.zeros(like.shape, like.dtype)
    if zeros.size and index.size and distinct.are_few(len(index), len(zeros)):
        return _add_few(zeros, index, terms, repeats=repeats)
    return add_rows(zeros, index, terms, repeats)
