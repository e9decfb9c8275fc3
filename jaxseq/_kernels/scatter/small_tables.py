"""Lookups in a table that is usually small, such as a beam, by an `[M]` index."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base.indexing import put_rows, take_rows
from jaxseq._base.tracing import platform
from jaxseq._base.tracing.transforms import Tree
from jaxseq._kernels.scatter import gather_scatter, tpu


@platform.traced_kernel(tpu=tpu.select)
def take(tree: Tree, index: Array) -> Tree:
    """`x[index]` of every leaf. Out-of-range rows are unspecified."""
    return take_rows(tree, index)


@platform.traced_kernel(tpu=tpu.select)
def gather(x: Array, index: Array) -> Array:
    """`x[index]`, or zero out of range, where a row may be read any number of times."""
    return gather_scatter.gather(x, index)


@platform.traced_kernel(tpu=tpu.index_mask)
def index_mask(index: Array, *, size: int) -> Array:
    """`[size]`: which rows occur in `index`."""
    return put_rows(jnp.zeros(size, np.uint8), index, 1) > 0
