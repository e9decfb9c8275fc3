"""How traced code, which cannot raise, reports an error: by offsets that run past the buffer."""

from typing import cast

import jax
import jax.numpy as jnp
from jax import Array

from jaxseq._base import dtypes
from jaxseq._base.indexing import first_true, get_row, iota, reduce_pairwise, where_rows
from jaxseq._base.tracing.linear import linear
from jaxseq._base.tracing.transforms import Tree
from jaxseq._kernels.offsets.offset_math import Levels, capacities, innermost, prefix_sums

checked_on_host = jax.make_user_context(False)
"""Under `with checked_on_host(True)` no error can arise, so none is looked for or marked."""


def _is_ordered(offsets: Array) -> Array:
    if checked_on_host.value:
        return jnp.ones((), bool)
    decreases = offsets[1:] < offsets[:-1]
    return (offsets[0] == 0) & (first_true(decreases) == len(decreases))


def is_valid(offsets: Array, capacity: int) -> Array:
    return _is_ordered(offsets) & (offsets[-1] <= capacity)


def all_valid(levels: Levels, capacity: int) -> Array:
    """Whether every level of offsets, outermost first, fits its capacity."""
    return reduce_pairwise(
        jnp.logical_and, list(map(is_valid, levels, capacities(levels, capacity)))
    )


def is_readable(offsets: Array, capacity: int) -> Array:
    """For each sequence, whether it lies inside the buffer. With disordered offsets none does."""
    return _is_ordered(offsets) & (offsets[1:] <= capacity)


def _missing_unless(keep: Array, x: Array) -> Array:
    return where_rows(keep, x, dtypes.missing(x.dtype)) if dtypes.is_numeric(x.dtype) else x


def mark_unreadable(result: Array, offsets: Array, capacity: int) -> Array:
    """`[B, ...]`, with the missing value for each sequence that runs past the buffer."""
    if checked_on_host.value:
        return result
    return _missing_unless(is_readable(offsets, capacity), result)


def _good_slots(offsets: Array, capacity: int) -> Array:
    """`[N]`: the slots before the first unreadable sequence, and never the last slot then."""
    first_bad = first_true(~is_readable(offsets, capacity))
    start = jnp.where(first_bad > 0, jnp.minimum(get_row(offsets, first_bad), capacity - 1), 0)
    return (iota(capacity) < start) | is_valid(offsets, capacity)


def _mark_slots(x: Array, offsets: Array) -> Array:
    return _missing_unless(_good_slots(offsets, len(x)), x)


def _identity(cotangent: Array, offsets: Array) -> Array:
    return cotangent


def mark_slots(values: Tree, levels: Levels) -> Tree:
    """`[N, ...]` leaves, with the missing value from the first unreadable sequence on.

    Users read `.values` without the offsets, so an invalid result has to show there too. The
    transpose is the identity, which costs nothing, and lets the NaN reach the gradients.
    """

    def mark(x: Array) -> Array:
        offsets = innermost(levels)
        if len(levels) > 1:  # The fault may lie in an outer level's tail.
            offsets = invalidate(offsets, len(x), bad_batch=~is_valid(levels[-1], len(x)))
        return linear(_mark_slots, _identity, x, offsets) if dtypes.is_numeric(x.dtype) else x

    return values if checked_on_host.value else cast(Tree, jax.tree.map(mark, values))


def invalidate(
    offsets: Array,
    capacity: int,
    bad_sequences: Array | None = None,
    *,
    bad_batch: Array | bool = False,
) -> Array:
    """Moves offsets past the capacity, so that the batch is invalid and reduces to NaN there.

    Args:
        offsets: `[B + 1]`.
        capacity: N.
        bad_sequences: `[B]`, the sequences to invalidate. So are all after the first of them.
        bad_batch: Whether to invalidate the batch regardless. Its last sequence then shows it.
    """
    batch = len(offsets) - 1
    marked = (iota(batch + 1) == batch) & bad_batch
    if bad_sequences is not None:
        marked |= iota(batch + 1) > first_true(bad_sequences)
    return jnp.where(marked, jnp.maximum(offsets, capacity + 1), offsets)


def inherit(offsets: Array, capacity: int, source: Array, source_capacity: int) -> Array:
    """Invalidates `offsets` wherever `source`, the offsets of the same sequences, is invalid."""
    bad_sequences = ~is_readable(source, source_capacity)
    bad_batch = ~is_valid(source, source_capacity)
    return invalidate(offsets, capacity, bad_sequences, bad_batch=bad_batch)


def cascade(levels: Levels, capacity: int) -> tuple[Array, ...]:
    """Invalidates each level wherever the one above is, as users peel levels off by `.values`."""
    result = [levels[0]]
    for inner, size in zip(levels[1:], capacities(levels, capacity)[1:], strict=True):
        outer, count = result[-1], len(inner) - 1
        bad_sequences, bad_batch = ~_good_slots(outer, count), ~is_valid(outer, count)
        result.append(invalidate(inner, size, bad_sequences, bad_batch=bad_batch))
    return tuple(levels if checked_on_host.value else result)


def from_lengths(counts: Array, capacity: int) -> Array:
    """Offsets for `counts`; invalid from where a count is negative or the sum overflows."""
    offsets = prefix_sums(jnp.maximum(counts, 0))
    return invalidate(offsets, capacity, (counts < 0) | (offsets[1:] < 0))
