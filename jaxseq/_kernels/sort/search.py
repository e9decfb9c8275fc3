"""Branchless binary search within sorted sequences."""

import jax.numpy as jnp
from jax import Array

from jaxseq._base import dtypes
from jaxseq._base.indexing import take_rows
from jaxseq._kernels.sort import order


def _is_before(x: Array, queries: Array, right: bool) -> Array:
    """`x < queries` in the order of `sort`, or `x <= queries` if `right`."""
    if order.is_mixed(x.dtype, queries.dtype):
        difference = order.difference(x, queries)
        # NaN sorts last, so all of `x` is before it.
        return (difference <= 0 if right else difference < 0) | (queries != queries)
    dtype = dtypes.promote(x, queries)
    x, queries = (order.order_key(a.astype(dtype)) for a in (x, queries))
    return x <= queries if right else x < queries


def insertion_slots(x: Array, queries: Array, starts: Array, ends: Array, right: bool) -> Array:
    """For each of `queries`, the slot where it belongs among the sorted `x[start:end]`."""
    slots = starts
    for stride in (2**bit for bit in reversed(range(len(x).bit_length()))):
        # A slot advances if the last element that it would pass sorts before its query.
        before = _is_before(take_rows(x, slots + (stride - 1)), queries, right)
        slots = jnp.where(before & (ends - slots >= stride), slots + stride, slots)
    return slots
