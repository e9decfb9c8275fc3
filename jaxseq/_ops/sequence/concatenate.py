"""Joining batches, or their sequences."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks
from jaxseq._base.indexing import iota, reduce_pairwise
from jaxseq._core import bucketing, unpacking
from jaxseq._core.bucketing import Offsets, Rows, Size, sizes_of
from jaxseq._core.concrete import slots_in_use
from jaxseq._core.levels import common_levels
from jaxseq._core.ragged import Ragged, V, nest_result, unpack
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.offsets.offset_math import Levels
from jaxseq._kernels.rearrange import ranges


def _any_invalid(xs: Sequence[Array], levels: Sequence[Levels]) -> Array:
    return ~reduce_pairwise(jnp.logical_and, list(map(validity.all_valid, levels, map(len, xs))))


@bucketing.jit("totals")
def _append(
    xs: Sequence[Array], levels: Sequence[Levels], counts: Array | None, totals: tuple[int, ...]
) -> Ragged[Any]:
    """If the batches are padded, `counts` says how many real sequences each has."""
    sizes = list(zip(*map(offset_math.capacities, levels, map(len, xs)), strict=True))
    joined = []
    for pieces in map(ranges.in_joined_buffer, zip(*levels, strict=True), sizes):
        starts, lengths = map(jnp.concatenate, zip(*pieces, strict=True))
        joined.append((starts, lengths))
    if counts is None:
        index = iota(len(joined[0][0]))
    else:
        firsts = np.cumsum([0, *(len(offsets[0]) - 1 for offsets in levels[:-1])], dtype=np.int32)
        index = ranges.source_slots(
            jnp.asarray(firsts), offset_math.prefix_sums(counts), len(joined[0][0])
        )
    bad_batch = _any_invalid(xs, levels)
    return nest_result(
        *ranges.select(jnp.concatenate(xs), joined, index, totals, bad_batch, repeats=1)
    )


@bucketing.jit("capacity")
def _interleave(
    xs: Sequence[Array], levels: Sequence[Levels], outer: Levels, capacity: int
) -> Ragged[Any]:
    pieces = ranges.in_joined_buffer(list(map(offset_math.innermost, levels)), list(map(len, xs)))
    starts, lengths = (jnp.stack(part, 1).reshape(-1) for part in zip(*pieces, strict=True))
    values, offsets = ranges.pack(jnp.concatenate(xs), (starts, lengths), capacity)
    offsets = validity.invalidate(offsets[:: len(xs)], capacity, bad_batch=_any_invalid(xs, levels))
    return nest_result(values, (*outer, offsets))


def _sizes(xs: Sequence[Array], levels: Sequence[Levels], given: Sequence[Any]) -> tuple[int, ...]:
    """The capacities of as many inner levels as are `given`."""
    per_batch = map(offset_math.capacities, levels, map(len, xs))
    capacities = list(zip(*per_batch, strict=True))[-len(given) :]  # [levels][batches]
    in_use = list(zip(*map(slots_in_use, levels), strict=True))[-len(given) :]
    sizes = []
    for parts, counts, size in zip(capacities, in_use, given, strict=True):
        needed = None if None in counts else sum(counts)
        sizes.append(checks.resolve_size(needed, sum(parts) if size is None else size, "capacity"))
    return tuple(sizes)


def concatenate(
    rs: Sequence[Ragged[V]], *, axis: int, capacity: int | Sequence[int] | None = None
) -> Ragged[V]:
    """Joins batches. The result's dtype is the common one.

    Args:
        rs: Batches of equal depth and trailing shape.
        axis: 0 appends the batches. 1 joins sequence `i` of each, at the innermost level.
        capacity: The slots of the result; by default their sum. With a fixed one,
            appending can be a loop's carry. For nested input, one number for each level.

    Example:
        >>> a, b = js.from_list([[1, 2], [3]]), js.from_list([[7], [8]])
        >>> js.concatenate([a, b], axis=1)
        Ragged([[1, 2, 7], [3, 8]], dtype=int32, capacity=5)
        >>> js.concatenate([a, b], axis=0, capacity=8)
        Ragged([[1, 2], [3], [7], [8]], dtype=int32, capacity=8)
    """
    if not isinstance(rs, list | tuple):
        raise TypeError(f"rs must be a list of Ragged, got {checks.describe(rs)}.")
    if not rs:
        raise ValueError("rs must hold at least one Ragged, got none.")
    if checks.as_int(axis, "axis") not in (0, 1):
        raise ValueError(f"axis must be 0 (append the batches) or 1 (join sequences), got {axis}.")
    xs, levels = zip(*(unpack(r, f"rs[{i}]") for i, r in enumerate(rs)), strict=True)
    outer = levels[0][:-1]
    for i, (x, other_levels) in enumerate(zip(xs, levels, strict=True)):
        if (len(other_levels), x.shape[1:]) != (len(levels[0]), xs[0].shape[1:]):
            raise ValueError(
                f"rs[{i}] has {len(other_levels)} levels and trailing shape {x.shape[1:]}, but "
                f"rs[0] has {len(levels[0])} and {xs[0].shape[1:]}. They must agree."
            )
        batches = len(levels[0][-1]) - 1, len(other_levels[-1]) - 1
        if axis == 1 and batches[0] != batches[1]:
            raise ValueError(
                f"axis=1 joins sequence i of each batch, but rs[0] has {batches[0]} sequences and "
                f"rs[{i}] has {batches[1]}. To append batches use axis=0."
            )
        if axis == 1 and outer:
            outer = common_levels(
                outer, other_levels[:-1], batches, f"The outer levels of rs[0] and rs[{i}]"
            )
    checks.check_size(sum(map(len, xs)), "The sum of the capacities")
    xs = unpacking.in_common_dtype(xs, levels, [f"rs[{i}]" for i in range(len(xs))])
    if axis == 0:
        sizes = _sizes(xs, levels, checks.per_level(capacity, len(levels[0])))
        is_padded = bucketing.applies(Rows(xs), Offsets(levels), Size(sizes))
        counts = np.array(list(map(len, rs)), np.int32) if is_padded else None
        return _append(
            Rows(xs), Offsets(levels), counts, Size(sizes), trim_to=(sum(map(len, rs)), *sizes)
        )
    if isinstance(capacity, list | tuple):
        *kept, capacity = checks.per_level(capacity, len(levels[0]))
        if any(
            size not in (None, len(inner) - 1)
            for size, inner in zip(kept, levels[0][1:], strict=True)
        ):
            raise ValueError(
                f"axis=1 keeps the outer capacities, got {kept}. Use resize for those."
            )
    (size,) = _sizes(xs, levels, [capacity])
    sizes = sizes_of(levels[0], size)
    return _interleave(Rows(xs), Offsets(levels), Offsets(outer), Size(size), trim_to=sizes)
