"""Overwriting a part of each sequence in place."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks, coerce
from jaxseq._base.coerce import Values
from jaxseq._base.tracing.transforms import jit
from jaxseq._core import pairing, unpacking
from jaxseq._core.concrete import host_lengths, is_empty
from jaxseq._core.ragged import Ragged, V, nest, unpack
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.offsets.offset_math import Levels
from jaxseq._kernels.rearrange import ranges
from jaxseq._kernels.scatter.gather_scatter import scatter


@jit()
def _update_slice(
    x: Array, levels: Levels, update: Array, update_levels: Levels, start: Array
) -> tuple[Array, Array]:
    offsets, update_offsets = map(offset_math.innermost, (levels, update_levels))
    starts, old_lengths = ranges.checked(offsets, len(x))
    lengths = ranges.checked(update_offsets, len(update))[1]
    fits = (start >= 0) & (lengths >= 0) & (old_lengths >= 0) & (lengths <= old_lengths - start)
    slots = ranges.source_slots(starts + start, update_offsets, len(update))
    slots = jnp.where(offset_math.expand(fits, update_offsets, len(update)), slots, -1)
    bad_sequences = ~fits & offset_math.innermost_in_use(levels)
    bad_batch = ~validity.is_valid(update_levels[-1], len(update))
    return scatter(x, slots, update), validity.invalidate(
        levels[-1], len(x), bad_sequences, bad_batch=bad_batch
    )


def _is_known_to_fit(levels: Levels, update_levels: Levels, start: Array) -> bool:
    """False while anything is traced. Raises for an overrun."""
    first = checks.concrete(start)
    old_lengths = host_lengths(levels)
    lengths = host_lengths(update_levels)
    if first is None or old_lengths is None or lengths is None:
        return False
    ends = (
        np.broadcast_to(first, len(levels[-1]) - 1)[: len(old_lengths)].astype(np.int64) + lengths
    )
    for at in np.flatnonzero(ends > old_lengths):
        raise ValueError(
            f"The update of sequence {at} ends at position {ends[at]}, past its length of "
            f"{old_lengths[at]}. Give r longer sequences; to append, use concatenate."
        )
    return True


def update_slice(r: Ragged[V], update: Ragged[V], start: Values | Ragged[Any]) -> Ragged[V]:
    """Overwrites each sequence of `r`, from position `start` on, with that of `update`.

    If `r` is donated or a loop's carry, this works in place, and costs only the size of `update`.

    Args:
        r: Values `[N, ...]`, such as a cache of keys. Its offsets and its tail are kept.
        update: Values `[M, ...]` of the same dtype, with a sequence for each one of `r`.
        start: A scalar or `[B]`, not negative. Running past the end of a sequence is an error.
            Under `jit` that sequence stays as it is, and the result is invalid.

    Example:
        >>> js.update_slice(js.from_list([[1, 2, 3], [4, 5]]), js.from_list([[8], [9]]), [2, 0])
        Ragged([[1, 2, 8], [9, 5]], dtype=int32, capacity=5)
    """
    values, own = unpack(r, "r")
    rows, update_levels = unpack(update, "update")
    outer = pairing.paired_levels(update_levels, own, "update", "r")[:-1]
    first, levels = unpacking.counts_per_sequence(start, (*outer, own[-1]), "start")
    if is_empty(rows, update_levels):  # Empty lists have no dtype or features.
        rows = coerce.as_array(np.zeros((len(rows), *values.shape[1:]), values.dtype), "update")
    checks.check_same_dtype(values, "r", rows, "update")
    if rows.shape[1:] != values.shape[1:]:
        raise ValueError(
            f"update must have elements of shape {values.shape[1:]} like r, got {rows.shape[1:]}."
        )
    checked = _is_known_to_fit(levels, update_levels, first)
    values, offsets = _update_slice(values, levels, rows, update_levels, first)
    return nest(values, levels if checked else (*levels[:-1], offsets))
