"""Reductions on a TPU."""

import jax.numpy as jnp
from jax import Array

from jaxseq._base.indexing import take_rows
from jaxseq._kernels.offsets import count_before


def count(flags: Array, offsets: Array) -> Array:
    """As differences of a running count, in which integers lose nothing."""
    return jnp.diff(take_rows(count_before(flags), offsets))
