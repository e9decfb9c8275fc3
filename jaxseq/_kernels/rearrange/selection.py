"""Indexing one level of a batch by a mask, a slice or an integer, with all nested in it."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base.indexing import in_range, iota, where_rows
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.offsets.offset_math import Levels
from jaxseq._kernels.rearrange import ranges
from jaxseq._kernels.scatter.gather_scatter import gather

Unpacked = tuple[Array, Levels]


def _offsets_at(x: Array, levels: Levels, level: int) -> tuple[Array, int]:
    """The offsets of `level` as far as they are in use, and its capacity."""
    return offset_math.innermost(levels[: level + 1]), offset_math.capacities(levels, len(x))[level]


def _replace_level(x: Array, levels: Levels, level: int, source: Array, offsets: Array) -> Unpacked:
    """Gives `level` new `offsets`, and in each slot what the slot `source` held."""
    offsets = validity.inherit(offsets, len(source), levels[level], len(source))
    if inner := levels[level + 1 :]:
        x, inner = ranges.take(x, inner, source, offset_math.capacities(inner, len(x)), repeats=1)
    else:
        x = gather(x, source, repeats=1)
    return x, (*levels[:level], offsets, *inner)


def by_mask(x: Array, levels: Levels, keep: Array, level: int) -> Unpacked:
    """The slots of `level` where `keep`."""
    offsets, capacity = _offsets_at(x, levels, level)
    return _replace_level(x, levels, level, *ranges.compact(materialize(keep), offsets, capacity))


def by_slice(
    x: Array, levels: Levels, bounds: tuple[int | None, int | None, int], level: int
) -> Unpacked:
    """`[start:stop:step]` of each sequence of `level`, by Python's rules."""
    offsets, capacity = _offsets_at(x, levels, level)
    start, stop, step = bounds
    lengths, is_reversed = offset_math.lengths(offsets), int(step < 0)
    limits = jnp.full_like(lengths, -is_reversed), lengths - is_reversed

    def resolve(bound: int | None, default: Array) -> Array:
        if bound is None:
            return default
        return jnp.clip(lengths + bound if bound < 0 else np.int32(bound), *limits)

    first, last = resolve(start, limits[is_reversed]), resolve(stop, limits[not is_reversed])
    distance = first - last if is_reversed else last - first
    new_lengths = where_rows(distance > 0, (distance - 1) // abs(step) + 1)
    new_offsets = offset_math.prefix_sums(new_lengths)
    # The two products may wrap, but their sum is right.
    base = offset_math.expand(offsets[:-1] + first - new_offsets[:-1] * step, new_offsets, capacity)
    source = offset_math.mask_tail(base + iota(capacity) * step, new_offsets, -1)
    return _replace_level(x, levels, level, source, new_offsets)


def by_index(x: Array, levels: Levels, index: Array, level: int) -> Unpacked:
    """`[index]` of each sequence of `level`, which is removed. A missing item reads as NaN."""
    offsets, capacity = _offsets_at(x, levels, level)
    outer, inner = levels[:level], levels[level + 1 :]
    lengths = offset_math.lengths(offsets)
    position = jnp.where(index < 0, index + lengths, index)
    exists = in_range(position, lengths) & validity.is_readable(levels[level], capacity)
    in_use = offset_math.innermost_in_use(levels[: level + 1])
    source = where_rows(in_use, where_rows(exists, offsets[:-1] + position, capacity), -1)
    bad_batch = ~validity.is_valid(levels[level], capacity)
    if outer:
        outer = (*outer[:-1], validity.invalidate(outer[-1], len(source), bad_batch=bad_batch))
    if not inner:
        return ranges.read(x, source, repeats=1), outer
    sizes = offset_math.capacities(inner, len(x))
    x, (new_offsets, *inner) = ranges.take(x, inner, source, sizes, repeats=1)
    new_offsets = validity.invalidate(new_offsets, sizes[0], in_use & ~exists, bad_batch=bad_batch)
    return x, (*outer, new_offsets, *inner)
