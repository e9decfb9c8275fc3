"""Adding and removing a level of nesting."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks, coerce
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import take_rows
from jaxseq._core import bucketing
from jaxseq._core.bucketing import Offsets, Rows, Size, sizes_of
from jaxseq._core.concrete import host_lengths, host_values
from jaxseq._core.levels import as_mask
from jaxseq._core.ragged import Ragged, V, nest, nest_result, unpack
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.offsets.offset_math import Levels
from jaxseq._kernels.rearrange import ranges


@bucketing.jit("level", "capacity")
def _split(x: Array, levels: Levels, starts: Array, level: int, capacity: int) -> Ragged[Any]:
    offsets, slots = offset_math.innermost(levels[: level + 1]), len(starts)
    is_start = materialize(starts) | (offset_math.start_flags(offsets, slots, False) > 0)
    firsts, outer = ranges.compact(is_start, offsets, capacity + 1)
    inner = jnp.where(firsts < 0, offsets[-1], firsts)
    outer = validity.inherit(outer, capacity, levels[level], slots)
    x = validity.mark_slots(offset_math.mask_tail(x, offset_math.innermost(levels)), levels)
    return nest(x, (*levels[:level], outer, inner, *levels[level + 1 :]))


def split(
    r: Ragged[V], starts: Values | Ragged[Any], *, capacity: int | None = None
) -> Ragged[Ragged[V]]:
    """Splits each sequence into subsequences, which makes the batch one level deeper.

    One begins at each sequence's first slot and wherever `starts` is true, so none is empty.

    Args:
        r: The batch.
        starts: One bool for each slot: a `Ragged` with the same offsets, or `[N]`. A `Ragged` that
            is less deep than `r` groups whole inner sequences.
        capacity: The most subsequences in all; N by default.

    Example:
        >>> word = js.from_list([[0, 0, 1], [0, 1, 1]])
        >>> js.split(js.from_list([[1, 2, 3], [4, 5, 6]]), word != js.shift(word))
        Ragged([[[1, 2], [3]], [[4], [5, 6]]], dtype=int32, capacity=(6, 6))
    """
    values, own_levels = unpack(r, "r")
    is_batch = isinstance(starts, Ragged)
    mask = unpack(starts, "starts") if is_batch else (coerce.as_array(starts, "starts"), own_levels)
    flags, levels, level = as_mask(len(values), own_levels, *mask, "r", "starts")
    host, lengths = host_values(flags, levels[: level + 1]), host_lengths(levels[: level + 1])
    needed = None
    if capacity is not None and host is not None and lengths is not None:
        firsts = (lengths.cumsum() - lengths)[lengths > 0]
        needed = int(np.count_nonzero(host) + np.count_nonzero(~host[firsts]))
    size = checks.resolve_size(
        needed, len(flags) if capacity is None else capacity, "capacity", "subsequences"
    )
    sizes = list(sizes_of(levels, len(values)))
    sizes.insert(level + 1, size)
    return _split(
        Rows(values), Offsets(levels), Rows(flags), level, Size(size), trim_to=tuple(sizes)
    )


@bucketing.jit()
def _flatten(x: Array, levels: Levels) -> Ragged[Any]:
    outer, inner, *rest = levels
    pieces, capacity = offset_math.capacities(levels, len(x))[:2]
    bad_batch = ~(validity.is_valid(outer, pieces) & validity.is_valid(inner, capacity))
    bad_sequences = ~validity.is_readable(outer, pieces)
    offsets = validity.invalidate(
        take_rows(inner, outer), capacity, bad_sequences, bad_batch=bad_batch
    )
    x = offset_math.mask_tail(x, offset_math.innermost(levels))
    return nest_result(x, (offsets, *rest))


def flatten(r: Ragged[Ragged[V]]) -> Ragged[V]:
    """Merges the two outermost levels, so that B stays: the inverse of `split`.

    Example:
        >>> js.flatten(js.from_list([[[1, 2], [3]], [], [[4]]], levels=2))
        Ragged([[1, 2, 3], [], [4]], dtype=int32, capacity=4)
    """
    values, levels = unpack(r, "r")
    if len(levels) < 2:
        raise ValueError(
            "flatten merges two levels, but r has one. Its flat array is r.values, with the tail."
        )
    batch, _, *capacities = sizes_of(levels, len(values))
    return _flatten(Rows(values), Offsets(levels), trim_to=(batch, *capacities))
