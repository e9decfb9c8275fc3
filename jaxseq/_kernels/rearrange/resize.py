"""The same sequences in buffers of other sizes."""

import itertools

import jax.numpy as jnp
from jax import Array

from jaxseq._base.indexing import pad_rows
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.offsets.offset_math import Levels


def _pad_or_truncate(x: Array, size: int) -> Array:
    """To `size` entries, padding with the last."""
    return jnp.concatenate([x[:size], jnp.broadcast_to(x[-1], max(size - len(x), 0))])


def resized(x: Array, levels: Levels, sizes: tuple[int, ...]) -> tuple[Array, Levels]:
    """`sizes` is B and then each level's capacity. The result is invalid if anything is lost."""
    result, capacities = [], offset_math.capacities(levels, len(x))
    for level, (batch, size) in enumerate(itertools.pairwise(sizes)):
        offsets = offset_math.innermost(levels[: level + 1])
        new_offsets = _pad_or_truncate(offsets, batch + 1)
        bad_batch = ~validity.is_valid(levels[level], capacities[level]) | (
            new_offsets[-1] != offsets[-1]
        )
        unreadable = ~validity.is_readable(levels[level], capacities[level])
        bad_sequences = pad_rows(unreadable, after=batch - len(unreadable))
        result.append(validity.invalidate(new_offsets, size, bad_sequences, bad_batch=bad_batch))
    x = offset_math.mask_tail(x, offsets)
    return validity.mark_slots(pad_rows(x, after=sizes[-1] - len(x)), result), tuple(result)
