"""Small tables on a TPU, which compares whole vectors at once but gathers one row at a time."""

from typing import Any

import jax
from jax import Array

from jaxseq._base.indexing import iota, select_row
from jaxseq._base.tracing import platform

_SMALL = 1024  # The elements in one vector register.


@platform.only_if(lambda tree, index: all(x.size <= _SMALL for x in jax.tree.leaves(tree)))
def select(tree: Any, index: Array) -> Any:
    """A one-hot sum in place of the gather."""
    # Without the checkpoint a gradient would store the comparisons.
    rows = jax.checkpoint(jax.vmap(select_row, (None, 0)))
    return jax.tree.map(lambda x: rows(x, index), tree)


@platform.only_if(lambda index, *, size: size <= _SMALL)
def index_mask(index: Array, *, size: int) -> Array:
    return (iota(size)[:, None] == index[None]).any(1)
