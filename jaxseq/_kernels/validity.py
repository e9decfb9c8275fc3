"""How traced code, which cannot raise, reports an error: by offsets that run past the buffer."""

from typing import cast

import jax
import jax.numpy as jnp
from jax import Array

from jaxseq._base import dtypes
from jaxseq._base.indexing import any_set, fold, iota, pad_rows, where_rows
from jaxseq._base.linear import linear
from jaxseq._base.transforms import Tree
from jaxseq._kernels.offsets import Levels, capacities, count_before, innermost


def _is_ordered(offsets: Array) -> Array:
    return (offsets[0] == 0) & ~any_set(offsets[1:] < offsets[:-1])


def is_valid(offsets: Array, capacity: int) -> Array:
    return _is_ordered(offsets) & (offsets[-1] <= capacity)


def all_valid(levels: Levels, capacity: int) -> Array:
    """Whether every level of offsets, outermost first, fits what it cuts."""
    return fold(jnp.logical_and, list(map(is_valid, levels, capacities(levels, capacity))))


def is_readable(offsets: Array, capacity: int) -> Array:
    """For each sequence, whether it lies inside the buffer. With disordered offsets none does."""
    return _is_ordered(offsets) & (offsets[1:] <= capacity)


def _missing_unless(keep: Array, x: Array) -> Array:
    return where_rows(keep, x, dtypes.missing(x.dtype)) if dtypes.is_numeric(x.dtype) else x


def mark_unreadable(result: Array, offsets: Array, capacity: int) -> Array:
    """`[B, ...]`, with the missing value for each sequence that runs past the buffer."""
    return _missing_unless(is_readable(offsets, capacity), result)


def _mark_slots(x: Array, offsets: Array) -> Array:
    starts = pad_rows(offsets, 1, -1)  # With an empty sequence in front, which must end at 0.
    disordered = jnp.where(iota(len(offsets)) == 0, offsets != 0, offsets < starts)
    first_bad = jnp.where(disordered, 0, jnp.where(offsets > len(x), starts, len(x))).min()
    return _missing_unless(iota(len(x)) < first_bad, x)


def _unchanged(cotangent: Array, offsets: Array) -> Array:
    return cotangent


def mark_slots(values: Tree, levels: Levels) -> Tree:
    """`[N, ...]` leaves, with the missing value from the first unreadable sequence on.

    Users read `.values` without the offsets, so an invalid result has to show there too. Gradients
    pass as they are, which costs nothing, and lets the NaN reach them.
    """
    offsets = innermost(levels)

    def mark(x: Array) -> Array:
        return linear(_mark_slots, _unchanged, x, offsets) if dtypes.is_numeric(x.dtype) else x

    return cast(Tree, jax.tree.map(mark, values))


def invalidate(
    offsets: Array, capacity: int, wrong: Array | None = None, *, bad: Array | bool = False
) -> Array:
    """Moves offsets past the capacity, so that the batch is invalid and reduces to NaN there.

    Args:
        offsets: `[B + 1]`.
        capacity: N.
        wrong: `[B]`, the sequences that must not look fine. Those after the first go with it.
        bad: Whether the batch is invalid even if no sequence is wrong. The last one then shows it.
    """
    batch = len(offsets) - 1
    marked = (iota(batch + 1) == batch) & bad
    if wrong is not None:
        marked |= iota(batch + 1) > jnp.where(wrong, iota(batch), batch).min(initial=batch)
    return jnp.where(marked, jnp.maximum(offsets, capacity + 1), offsets)


def inherit(offsets: Array, capacity: int, source: Array, source_capacity: int) -> Array:
    """Invalidates `offsets` wherever `source`, which cuts the same sequences, is invalid."""
    wrong, bad = ~is_readable(source, source_capacity), ~is_valid(source, source_capacity)
    return invalidate(offsets, capacity, wrong, bad=bad)


def from_lengths(counts: Array, capacity: int) -> Array:
    """Offsets for `counts`; invalid from where a count is negative or the sum overflows."""
    offsets = count_before(jnp.maximum(counts, 0))
    return invalidate(offsets, capacity, (counts < 0) | (offsets[1:] < 0))
