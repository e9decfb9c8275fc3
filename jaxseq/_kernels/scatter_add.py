"""A scatter-add that does not drift, however many terms land on one row. Not differentiable."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxseq._base import dtypes, platform
from jaxseq._base.indexing import put_rows, take_rows
from jaxseq._kernels import distinct
from jaxseq._kernels.cpu import scatter_add as cpu
from jaxseq._kernels.sort import with_places
from jaxseq._kernels.sorted_add import SAFE_TERMS, add_sorted
from jaxseq._kernels.terms import Terms


@platform.kernel(cpu=cpu.add_plainly)
def _add_plainly(total: Array, index: Array, terms: Terms) -> Array:
    return put_rows(total, index, terms.make(terms.each).astype(total.dtype), "add")


@platform.kernel(cpu=cpu.add_carefully)
def _add_carefully(total: Array, index: Array, terms: Terms) -> Array:
    ordered, origin = with_places(index)
    return add_sorted(total, ordered, terms.make(take_rows(terms.each, origin)).astype(total.dtype))


def add_rows(total: Array, index: Array, terms: Terms, repeats: int | None = None) -> Array:
    """`total[index[i]] += terms[i]`, dropping out-of-range rows.

    `repeats` promises that no row gets more terms than that.
    """
    if total.size == 0 or index.size == 0:
        return total
    wide = dtypes.accumulator(total.dtype)
    if wide != total.dtype and distinct.are_few(len(index), len(total)):
        return distinct.on_written_rows(
            total, index, partial(add_rows, terms=terms, repeats=repeats)
        )
    drifts = wide == jnp.float32 and (repeats or len(index)) > SAFE_TERMS
    add = _add_carefully if drifts else _add_plainly
    return add(total.astype(wide), index, terms).astype(total.dtype)


def sum_by_index(
    index: Array, terms: Terms, like: jax.ShapeDtypeStruct, repeats: int | None = None
) -> Array:
    """`add_rows` to zeros of the shape and dtype of `like`: the gradient of a table.

    For a few rows this ends in one plain scatter. XLA merges the sum of several of those into one
    buffer, where any other ending would keep a table for each.
    """
    zeros = jnp.zeros(like.shape, like.dtype)
    if index.size == 0 or not distinct.are_few(len(index), len(zeros)):
        return add_rows(zeros, index, terms, repeats)
    rows, local = distinct.distinct(index, len(zeros))
    sums = add_rows(zeros[: len(index)], local, terms, repeats)
    return put_rows(zeros, rows, sums, "add", ordered=True, unique=True)
