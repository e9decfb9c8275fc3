"""Sorting on a GPU, whose radix sort takes one plain key and at most one other operand."""

from jax import Array, lax

from jaxseq._base.indexing import iota, mapped_like, take_rows
from jaxseq._kernels.offsets import segment_ids


def sorted_slots(keys: Array, offsets: Array) -> Array:
    """Sorts by key and then, stably, by sequence."""
    slots = lax.sort_key_val(keys, iota(len(keys)))[1]
    ids = mapped_like(segment_ids(offsets, len(keys)), keys)
    return lax.sort_key_val(take_rows(ids, slots), slots)[1]
