"""Keeping some slots of one level of a batch, with all that is nested in them."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base.indexing import iota, where_rows, within
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels import runs, validity
from jaxseq._kernels.barrier import pinned
from jaxseq._kernels.gather_scatter import gather
from jaxseq._kernels.offsets import Levels

Parts = tuple[Array, Levels]
"""Flat values, and the levels that cut them."""


def _level(x: Array, levels: Levels, at: int) -> tuple[Array, int]:
    """The offsets of level `at` as far as they are in use, and its capacity."""
    return offset_math.innermost(levels[: at + 1]), offset_math.capacities(levels, len(x))[at]


def _rebuilt(x: Array, levels: Levels, at: int, source: Array, offsets: Array) -> Parts:
    """Gives level `at` new `offsets`, and in each slot what the slot `source` held."""
    offsets = validity.inherit(offsets, len(source), levels[at], len(source))
    if inner := levels[at + 1 :]:
        x, inner = runs.take(x, inner, source, offset_math.capacities(inner, len(x)), repeats=1)
    else:
        x = gather(x, source, repeats=1)
    levels = (*levels[:at], offsets, *inner)
    return validity.mark_slots(x, levels), levels


def where_set(x: Array, levels: Levels, keep: Array, at: int) -> Parts:
    """The slots of level `at` where `keep`."""
    offsets, capacity = _level(x, levels, at)
    return _rebuilt(x, levels, at, *runs.compact(pinned(keep), offsets, capacity))


def every(x: Array, levels: Levels, bounds: tuple[int | None, int | None, int], at: int) -> Parts:
    """`[start:stop:step]` of each sequence of level `at`, by Python's rules."""
    (offsets, capacity), (start, stop, step) = _level(x, levels, at), bounds
    lengths, backwards = offset_math.lengths(offsets), int(step < 0)
    ends = jnp.full_like(lengths, -backwards), lengths - backwards

    def place(bound: int | None, default: Array) -> Array:
        if bound is None:
            return default
        return jnp.clip(lengths + bound if bound < 0 else np.int32(bound), *ends)

    first, last = place(start, ends[backwards]), place(stop, ends[not backwards])
    distance = first - last if backwards else last - first
    cuts = offset_math.count_before(where_rows(distance > 0, (distance - 1) // abs(step) + 1))
    # The two products may wrap, but their sum is right.
    base = offset_math.expand(offsets[:-1] + first - cuts[:-1] * step, cuts, capacity)
    source = offset_math.without_tail(base + iota(capacity) * step, cuts, -1)
    return _rebuilt(x, levels, at, source, cuts)


def item(x: Array, levels: Levels, index: Array, at: int) -> Parts:
    """`[index]` of each sequence of level `at`, which goes. A missing item reads out of range."""
    (offsets, capacity), outer, inner = _level(x, levels, at), levels[:at], levels[at + 1 :]
    lengths = offset_math.lengths(offsets)
    place = jnp.where(index < 0, index + lengths, index)
    found = within(place, lengths) & validity.is_readable(levels[at], capacity)
    in_use = offset_math.innermost_in_use(levels[: at + 1])
    source = where_rows(in_use, where_rows(found, offsets[:-1] + place, capacity), -1)
    bad = ~validity.is_valid(levels[at], capacity)
    if outer:
        outer = (*outer[:-1], validity.invalidate(outer[-1], len(source), bad=bad))
    if not inner:
        return runs.read(x, source, repeats=1), outer
    sizes = offset_math.capacities(inner, len(x))
    x, (cuts, *inner) = runs.take(x, inner, source, sizes, repeats=1)
    levels = (*outer, validity.invalidate(cuts, sizes[0], in_use & ~found, bad=bad), *inner)
    return validity.mark_slots(x, levels), levels
