"""Indices that count within each sequence, as `take_along`, `gather` and `spread` take them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks
from jaxseq._base.indexing import in_range, take_rows, unsqueeze_to
from jaxseq._core import pairing, unpacking
from jaxseq._core.concrete import host_lengths, host_values
from jaxseq._core.ragged import unpack
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.offsets.offset_math import Levels


def unpack_index(index: Any, name: str, levels: Levels, batch_name: str) -> tuple[Array, Levels]:
    """The int32 values and the levels of an index into the batch that has `levels`."""
    values, own_levels = unpack(index, name)
    values = unpacking.as_index_values(values, own_levels, name)
    return values, pairing.paired_levels(own_levels, levels, name, batch_name)


def check_positions(
    index: np.ndarray, ids: np.ndarray, lengths: np.ndarray, name: str, fix: str
) -> None:
    """Raises unless each row of `index` lies within the sequence that `ids` names."""
    outside = np.argwhere(~in_range(index, unsqueeze_to(lengths[ids], index.ndim)))
    if len(outside):
        sequence = ids[outside[0, 0]]
        fix = f"Sequence {sequence} has {lengths[sequence]} elements. {fix}"
        checks.check_range(index[tuple(outside[0])], lengths[sequence], name, fix)


def check_range(index: Array, index_levels: Levels, levels: Levels, name: str, fix: str) -> None:
    """`check_positions` for a batch of indices, if all is concrete."""
    host = host_values(index, index_levels)
    lengths, counts = host_lengths(levels), host_lengths(index_levels)
    if host is not None and lengths is not None and counts is not None:
        check_positions(host, np.repeat(np.arange(len(lengths)), counts), lengths, name, fix)


def to_slots(index: Array, index_levels: Levels, levels: Levels, capacity: int) -> Array:
    """The slots that `index` means: `capacity` where it is out of range, and -1 in its tail."""
    offsets, index_offsets = offset_math.innermost(levels), offset_math.innermost(index_levels)
    ids = unsqueeze_to(offset_math.segment_ids(index_offsets, len(index)), index.ndim)
    starts, ends = take_rows(offsets, ids), take_rows(offsets[1:], ids)
    slots = jnp.where(in_range(index, ends - starts), starts + index, capacity)
    return offset_math.mask_tail(slots, index_offsets, -1)


def inherit(levels: Levels, capacity: int, source: Levels, source_capacity: int) -> Levels:
    """`levels`, made invalid wherever the batch that pairs with them is."""
    bad_sequences = ~validity.is_readable(source[-1], source_capacity)
    bad_batch = ~validity.all_valid(source, source_capacity)
    inner = validity.invalidate(levels[-1], capacity, bad_sequences, bad_batch=bad_batch)
    return (*levels[:-1], inner)
