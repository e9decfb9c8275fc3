"""Bisection within sorted sequences."""

import jax.numpy as jnp
from jax import Array

from jaxseq._base.indexing import take_rows


def insertion_slots(keys: Array, wanted: Array, starts: Array, ends: Array, right: bool) -> Array:
    """For each of `wanted`, the slot where it belongs among the sorted `keys[start:end]`."""
    places = starts
    for stride in (2**bit for bit in reversed(range(len(keys).bit_length()))):
        # A place moves on if all the keys that it passes belong before it.
        passed = take_rows(keys, places + (stride - 1))
        before = passed <= wanted if right else passed < wanted
        places = jnp.where(before & (ends - places >= stride), places + stride, places)
    return places
