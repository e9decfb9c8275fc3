"""`np.unique` with its inverse, for indices into a table."""

import jax.numpy as jnp
from jax import Array

from jaxseq._base.indexing import in_range, iota, put_rows, where_rows
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.sort.stable import sort_with_indices


def unique_inverse(index: Array, size: int) -> tuple[Array, Array]:
    """`(unique, inverse)`, both `[n]`, such that `unique[inverse] == index`.

    `unique` ascends, and is padded with `size`. `inverse` is -1 for an entry outside `[0, size)`.
    """
    keys, order = sort_with_indices(where_rows(in_range(index, size), index, size))
    is_new = (keys != jnp.roll(keys, 1)) | (iota(len(index)) == 0)
    rank = offset_math.cumsum(is_new.astype(jnp.int32)) - 1
    unique = put_rows(jnp.full_like(index, size), rank, keys, ordered=True)
    inverse = put_rows(index, order, where_rows(keys < size, rank, -1), unique=True)
    return unique, inverse
