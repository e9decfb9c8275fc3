"""Joining batches, or their sequences."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks, dtypes
from jaxseq._base.indexing import iota, reduce_pairwise
from jaxseq._base.tracing.transforms import Tree
from jaxseq._core import levels as level_checks
from jaxseq._core import slotwise, unpacking
from jaxseq._core.concrete import slots_in_use
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, nest, offsets_only, repack, sizes_of, unpack
from jaxseq._core.roles import Count, Resized, Rows, Size
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.rearrange import ranges

_Sizes = int | Sequence[int] | None


def _parts(rs: Sequence[Ragged[Any]]) -> tuple[Array, list[int], Array]:
    """The buffers end to end, the capacity of each, and whether any batch is invalid."""
    xs = [r.flat_values for r in rs]
    valid = [validity.all_valid(r.levels, len(r.flat_values)) for r in rs]
    joined = jnp.concatenate([x.astype(dtypes.promote(*xs)) for x in xs])
    return joined, list(map(len, xs)), ~reduce_pairwise(jnp.logical_and, valid)


@op(cost=2, sizes=lambda rs, counts, capacities: (sum(counts), *capacities), moves=True)
def _append(
    rs: Rows[Sequence[Ragged]], *, counts: Count[Any], capacities: Size[tuple[int, ...]]
) -> Rows[Ragged]:
    x, _, bad_batch = _parts(rs)
    levels = zip(*(r.levels for r in rs), strict=True)
    sizes = zip(*(sizes_of(r)[1:] for r in rs), strict=True)
    joined = []
    for pieces in map(ranges.in_joined_buffer, levels, sizes):
        starts, lengths = map(jnp.concatenate, zip(*pieces, strict=True))
        joined.append(ranges.Ranges(starts, lengths))
    index = iota(sum(map(len, rs)))
    if not isinstance(counts[0], int):  # The batches are padded, so skip the added sequences.
        firsts = jnp.asarray(np.cumsum([0, *map(len, rs[:-1])], dtype=np.int32))
        index = ranges.source_slots(firsts, offset_math.prefix_sums(jnp.stack(counts)), len(index))
    return nest(*ranges.select(x, joined, index, capacities, bad_batch, repeats=1))


@op(cost=2, sizes=lambda like, rs, capacity: capacity, moves=True)
def _interleave(
    like: Ragged, rs: Rows[Sequence[Ragged]], *, capacity: Size[int]
) -> Resized[Ragged]:
    x, sizes, bad_batch = _parts(rs)
    pieces = ranges.in_joined_buffer([offset_math.innermost(r.levels) for r in rs], sizes)
    starts, lengths = (jnp.stack(part, 1).reshape(-1) for part in zip(*pieces, strict=True))
    values, offsets = ranges.pack(x, ranges.Ranges(starts, lengths), capacity)
    offsets = validity.invalidate(offsets[:: len(rs)], capacity, bad_batch=bad_batch)
    return Ragged.unchecked(values, offsets)


def _capacities(rs: Sequence[Ragged[Any]], given: Sequence[Any]) -> tuple[int, ...]:
    """The capacities of as many inner levels as are `given`."""
    capacities = list(zip(*map(sizes_of, rs), strict=True))[-len(given) :]  # [levels][batches]
    in_use = list(zip(*(slots_in_use(r.levels) for r in rs), strict=True))[-len(given) :]
    sizes = []
    for parts, counts, size in zip(capacities, in_use, given, strict=True):
        needed = None if None in counts else sum(counts)
        sizes.append(checks.resolve_size(needed, sum(parts) if size is None else size, "capacity"))
    return tuple(sizes)


def _join_sequences(batches: dict[str, Ragged[Any]], capacity: _Sizes) -> Ragged[Any]:
    (name, first), rs = next(iter(batches.items())), list(batches.values())
    levels = first.levels
    for other_name, r in list(batches.items())[1:]:
        counts = len(levels[-1]) - 1, len(r.levels[-1]) - 1
        if counts[0] != counts[1]:
            raise ValueError(
                f"axis={len(levels)} joins sequence i of each batch, but {name} has {counts[0]} "
                f"sequences and {other_name} has {counts[1]}. To append batches use axis=0."
            )
        levels = tuple(level_checks.paired(levels, r.levels, name, other_name))
    if isinstance(capacity, list | tuple):
        *kept, capacity = checks.per_level(capacity, len(levels))
        if any(new not in (None, old) for new, old in zip(kept, sizes_of(first)[1:], strict=False)):
            raise ValueError(
                f"axis={len(levels)} keeps the outer capacities, got {kept}. Use resize for those."
            )
    like = offsets_only(levels, len(first.flat_values))
    return _interleave(like, rs, capacity=_capacities(rs, [capacity])[0])


def _concatenate(*pairs: Any, axis: Any, capacity: _Sizes = None) -> Ragged[Any]:
    """Each batch comes with its name."""
    batches = {
        name: repack(*unpack(r, name)) for r, name in zip(pairs[::2], pairs[1::2], strict=True)
    }
    (name, first), rs = next(iter(batches.items())), list(batches.values())
    depth, axis = len(first.levels), checks.as_axis(axis, first.ndim, name)
    if 0 < axis < depth:
        raise ValueError(
            f"axis counts in r.shape, which is {first.shape}. To join the innermost sequences pass "
            f"axis={depth}, and to append the batches axis=0; got axis={axis}."
        )

    def layout(r: Ragged[Any]) -> tuple[int, list[int]]:
        row = enumerate(r.flat_values.shape[1:], depth + 1)
        return len(r.levels), [1 if i == axis else extent for i, extent in row]

    for other_name, r in list(batches.items())[1:]:
        if layout(r) != layout(first):
            raise ValueError(
                f"{other_name} has {len(r.levels)} levels and trailing shape "
                f"{r.flat_values.shape[1:]}, but {name} has {depth} and "
                f"{first.flat_values.shape[1:]}. They must agree."
            )
    unpacking.check_common_dtype(batches)
    if axis > depth:
        if capacity is not None:
            raise ValueError(f"axis={axis} joins features, and keeps the capacity. Use resize.")
        return slotwise.apply(lambda *xs: jnp.concatenate(xs, axis - depth), batches)
    checks.check_size(sum(len(r.flat_values) for r in rs), "The sum of the capacities")
    if axis:
        return _join_sequences(batches, capacity)
    capacities = _capacities(rs, checks.per_level(capacity, depth))
    return _append(rs, counts=tuple(map(len, rs)), capacities=capacities)


def concatenate(
    rs: Sequence[Tree], *, axis: int, capacity: _Sizes | Mapping[Any, _Sizes] = None
) -> Tree:
    """Joins batches. The result's dtype is the common one.

    Args:
        rs: Batches of equal depth and trailing shape, or pytrees of them with one structure.
        axis: It counts in `r.shape`. 0 appends the batches. The innermost ragged axis, which is 1
            unless they are nested, joins sequence `i` of each. A feature axis joins each slot's.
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
    others = ((r, f"rs[{i}]") for i, r in enumerate(rs[1:], 1))
    join = functools.partial(_concatenate, axis=axis)
    return unpacking.each_batch(join, rs[0], "rs[0]", *others, capacity=capacity)
