"""The slots near each slot, as far as they belong to its sequence."""

import jax.numpy as jnp
from jax import Array

from jaxseq._base.indexing import iota, where_rows
from jaxseq._kernels import offsets as offset_math

Reach = tuple[Array, Array]


def reach(offsets: Array, capacity: int) -> Reach:
    """How many slots of its own sequence each slot has before it, and from itself on."""
    after = offset_math.expand(offsets[1:], offsets, capacity) - iota(capacity)
    used = offset_math.used(offsets, capacity)
    return offset_math.positions(offsets, capacity), where_rows(used, after)


def at(reach: Reach, step: Array | int) -> Array:
    """The slot `step` away in the same sequence, or -1."""
    before, after = reach
    return jnp.where((step >= -before) & (step < after), iota(len(before)) + step, -1)
