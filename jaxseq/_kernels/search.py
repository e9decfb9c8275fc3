"""Bisection within sorted sequences."""

import jax.numpy as jnp
from jax import Array

from jaxseq._base import dtypes
from jaxseq._base.indexing import take_rows
from jaxseq._kernels import order


def _belongs_before(x: Array, wanted: Array, right: bool) -> Array:
    """`x < wanted` in the order of `sort`, or `x <= wanted` if `right`."""
    if order.is_mixed(x.dtype, wanted.dtype):
        gap = order.difference(x, wanted)
        return (gap <= 0 if right else gap < 0) | (wanted != wanted)
    dtype = dtypes.promote(x, wanted)
    x, wanted = (order.order_key(a.astype(dtype)) for a in (x, wanted))
    return x <= wanted if right else x < wanted


def insertion_slots(x: Array, wanted: Array, starts: Array, ends: Array, right: bool) -> Array:
    """For each of `wanted`, the slot where it belongs among the sorted `x[start:end]`."""
    places = starts
    for stride in (2**bit for bit in reversed(range(len(x).bit_length()))):
        # A place moves on if all the elements that it passes belong before it.
        before = _belongs_before(take_rows(x, places + (stride - 1)), wanted, right)
        places = jnp.where(before & (ends - places >= stride), places + stride, places)
    return places
