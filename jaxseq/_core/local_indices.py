"""Indices that count within each sequence, as `take_along`, `gather` and `spread` take them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks
from jaxseq._base.indexing import in_range, take_rows, unsqueeze_to
from jaxseq._core import levels as level_checks
from jaxseq._core import unpacking
from jaxseq._core.concrete import host_lengths, host_values
from jaxseq._core.ragged import Ragged, repack, unpack
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.offsets.offset_math import Levels


def as_index(index: Any, name: str, levels: Levels, batch_name: str) -> Ragged[Any]:
    """An int32 index into the batch that has `levels`."""
    values, own_levels = unpack(index, name)
    values = unpacking.as_index_values(values, own_levels, name)
    level_checks.paired(own_levels, levels, name, batch_name)
    checks.check_size(values.size, f"{name}.size")
    return repack(values, own_levels)


def check_positions(
    index: np.ndarray, ids: np.ndarray, lengths: np.ndarray, name: str, fix: str
) -> None:
    """Raises unless each row of `index` lies within the sequence that `ids` names."""
    outside = np.argwhere(~in_range(index, unsqueeze_to(lengths[ids], index.ndim)))
    if len(outside):
        sequence = ids[outside[0, 0]]
        fix = f"Sequence {sequence} has {lengths[sequence]} elements. {fix}"
        checks.check_range(index[tuple(outside[0])], lengths[sequence], name, fix)


def check_range(index: Ragged[Any], levels: Levels, name: str, fix: str) -> None:
    """`check_positions` for a batch of indices, if all is concrete."""
    host = host_values(index.flat_values, index.levels)
    lengths, counts = host_lengths(levels), host_lengths(index.levels)
    if host is not None and lengths is not None and counts is not None:
        check_positions(host, np.repeat(np.arange(len(lengths)), counts), lengths, name, fix)


def to_slots(index: Ragged, r: Ragged) -> Array:
    """The slots of `r` that `index` means: N where it is out of range, and -1 in its tail."""
    ids = unsqueeze_to(offset_math.segment_ids(index.offsets, index.capacity), index.values.ndim)
    starts, ends = take_rows(r.offsets, ids), take_rows(r.offsets[1:], ids)
    slots = jnp.where(in_range(index.values, ends - starts), starts + index.values, r.capacity)
    return offset_math.mask_tail(slots, index.offsets, -1)
