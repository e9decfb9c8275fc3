"""Segment ids on a GPU, where a scatter and a prefix sum take twice the launches of a search."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base.indexing import iota, pad_rows, take_rows, to_blocks, where_rows

_FANOUT = 16  # XLA fuses at most four steps of a search, so each may as well be wide.


def segment_ids(offsets: Array, *, capacity: int) -> Array:
    """Every slot descends a B-tree of the starts. Adjacent slots share a path, and so its reads."""
    tree = [offsets[:-1]]  # From the leaves up. A level holds the first start of each node below.
    while len(tree[-1]) > _FANOUT:
        tree.append(tree[-1][::_FANOUT])
    slots, ids = iota(capacity), jnp.zeros(capacity, jnp.int32)
    for starts in reversed(tree):
        starts = pad_rows(starts, 0, -len(starts) % _FANOUT, np.iinfo(np.int32).max)
        separators = take_rows(to_blocks(starts, _FANOUT)[:, 1:], ids)  # [N, _FANOUT - 1]
        # The last child that starts at or before the slot, which skips empty sequences.
        ids = ids * _FANOUT + (separators <= slots[:, None]).sum(1, jnp.int32)
    ids = where_rows(slots < offsets[-1], ids, len(offsets) - 1)
    # Or a reader of wide rows would search again for each of their elements.
    materialized: Array = lax.optimization_barrier(ids)
    return materialized
