"""Sorting on a GPU, whose radix sort takes one plain key and at most one other operand."""

from jax import Array, lax

from jaxseq._base.indexing import batched_like, iota, take_rows
from jaxseq._kernels.offsets.offset_math import segment_ids


def segment_argsort(keys: Array, offsets: Array) -> Array:
    """Two stable sorts: by key, and then by sequence."""
    slots = lax.sort_key_val(keys, iota(len(keys)))[1]
    ids = batched_like(segment_ids(offsets, len(keys)), keys)
    return lax.sort_key_val(take_rows(ids, slots), slots)[1]
