"""The gather behind the rearranging ops: runs of source slots, packed one after another."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxseq._core import dtypes, rows
from jaxseq._core import offsets as offset_math
from jaxseq._core.arrays import iota, take_rows, where_rows, within

Runs = tuple[Array, Array]
"""Starts and lengths."""


def runs_of(offsets: Array) -> Runs:
    return offsets[:-1], offset_math.lengths(offsets)


def sources(starts: Array, offsets: Array, capacity: int) -> Array:
    """The source of each slot when sequence `i` is read from `starts[i]` on; -1 in the tail."""
    shift = offset_math.expand(starts - offsets[:-1], offsets, capacity)
    return where_rows(offset_math.used(offsets, capacity), iota(capacity) + shift, -1)


def read(x: Array, source: Array, *, unique: bool) -> Array:
    """`x[source]`: zero for a negative source, and NaN past the end."""
    found = rows.gather(x, source, unique=unique)
    return where_rows(source < len(x), found, dtypes.missing(x.dtype))


def pack(x: Array, runs: Runs, capacity: int, bad: Array | bool = False) -> tuple[Array, Array]:
    """Makes a sequence of each of the runs, which do not overlap."""
    offsets = offset_math.from_lengths(runs[1], capacity, bad)
    return read(x, sources(runs[0], offsets, capacity), unique=True), offsets


def select(
    x: Array,
    levels: Sequence[Runs],
    index: Array,
    capacities: Sequence[int],
    bad: Array,
    *,
    unique: bool,
) -> tuple[Array, list[Array]]:
    """Takes whole sequences, down through every level. An index out of range gives an empty one."""
    result = []
    for (starts, lengths), capacity in zip(levels, capacities, strict=True):
        chosen = where_rows(within(index, len(starts)), take_rows(lengths, index))
        result.append(offset_math.from_lengths(chosen, capacity, bad))
        index = sources(take_rows(starts, index), result[-1], capacity)
    return read(x, index, unique=unique), result


def side_by_side(offsets: Sequence[Array], capacities: Sequence[int]) -> list[Runs]:
    """The runs of several batches once their buffers, tails and all, are joined."""
    bases = [sum(capacities[:i]) for i in range(len(capacities))]
    return [(o[:-1] + base, jnp.diff(o)) for o, base in zip(offsets, bases, strict=True)]
