"""Page tables, in vLLM's layout (Kwon et al., 2023, arXiv:2309.06180).

Position j of sequence i is `pool[table[i, j // page_size], j % page_size]`. The kernels see the
pool with its first two axes merged, so that a row of a page is a slot.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base.indexing import first_true, in_range, iota, take_rows


def slots(table: Array, page_size: int, sequences: Array, positions: Array) -> Array:
    """Where these positions lie in the pool. Unspecified past the table, or for a bad entry."""
    size = np.int32(page_size)
    entries = sequences * table.shape[1] + lax.div(positions, size)
    return take_rows(table.ravel(), entries) * size + lax.rem(positions, size)


def capacities(table: Array, pages: int, page_size: int) -> Array:
    """`[B]`: how many positions each sequence has before its first entry that is out of range."""
    return jax.vmap(first_true)(~in_range(table, pages)) * page_size


def can_write(table: Array, pages: int, page_size: int, starts: Array, lengths: Array) -> Array:
    """`[B]`: whether `lengths` positions from `starts` on all lie in pages of the pool."""
    first, size = iota(table.shape[1])[None] * page_size, table.shape[1] * page_size
    is_touched = (first + page_size > starts[:, None]) & (
        first - starts[:, None] < lengths[:, None]
    )
    is_mapped = jax.vmap(first_true)(is_touched & ~in_range(table, pages)) == table.shape[1]
    return is_mapped & (starts >= 0) & (lengths <= size - jnp.maximum(starts, 0))
