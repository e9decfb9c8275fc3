"""Reading and marking `[M]` places of a table that is usually small, such as a beam."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import platform
from jaxseq._base.indexing import put_rows, take_rows
from jaxseq._base.transforms import Tree
from jaxseq._kernels import gather_scatter
from jaxseq._kernels.tpu import small_tables as tpu


@platform.transparent_kernel(tpu=tpu.select)
def take(tree: Tree, index: Array) -> Tree:
    """`x[index]` of every leaf, for a few places. Out-of-range rows are unspecified."""
    return take_rows(tree, index)


@platform.transparent_kernel(tpu=tpu.select)
def gather(x: Array, index: Array) -> Array:
    """`x[index]`, or zero out of range, where a row may be read any number of times."""
    return gather_scatter.gather(x, index)


@platform.transparent_kernel(tpu=tpu.marks)
def marks(index: Array, *, size: int) -> Array:
    """Which of `size` places are in `index`."""
    return put_rows(jnp.zeros(size, np.uint8), index, 1) > 0
