"""Offset arithmetic on a GPU, where a scatter and a prefix sum take twice a search's launches."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base.indexing import in_blocks, iota, pad_rows, take_rows, where_rows

_WAYS = 16  # XLA fuses no more than four steps of a bisection, so one step may as well be wide.


def ids_by_searching(offsets: Array, *, capacity: int) -> Array:
    """Every slot descends a tree of starts. Neighbours take one path, and so share their reads."""
    slots, ids, tree = iota(capacity), jnp.zeros(capacity, jnp.int32), [offsets[:-1]]
    while len(tree[-1]) > _WAYS:
        tree.append(tree[-1][::_WAYS])
    for starts in reversed(tree):
        nodes = in_blocks(pad_rows(starts, 0, -len(starts) % _WAYS, np.iinfo(np.int32).max), _WAYS)
        ids = ids * _WAYS + (take_rows(nodes[:, 1:], ids) <= slots[:, None]).sum(1, jnp.int32)
    # Stored, or a reader of wide rows would search again for each of their elements.
    stored: Array = lax.optimization_barrier(where_rows(slots < offsets[-1], ids, len(offsets) - 1))
    return stored
