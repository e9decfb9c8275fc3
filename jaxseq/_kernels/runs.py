"""The gather behind the rearranging ops: runs of source slots, packed one after another."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxseq._base import dtypes
from jaxseq._base.indexing import iota, put_rows, take_rows, where_rows, within
from jaxseq._base.linear import linear
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels import validity
from jaxseq._kernels.gather_scatter import gather
from jaxseq._kernels.offsets import Levels

Runs = tuple[Array, Array]
"""Starts and lengths. A negative length marks a sequence that went wrong."""


def runs_of(offsets: Array) -> Runs:
    return offsets[:-1], offset_math.lengths(offsets)


def checked_runs(offsets: Array, capacity: int) -> Runs:
    """`runs_of`, with the sequences that run past the buffer marked."""
    starts, lengths = runs_of(offsets)
    return starts, where_rows(validity.is_readable(offsets, capacity), lengths, -1)


def readable_runs(offsets: Array, capacity: int) -> Runs:
    """`runs_of`, with the sequences that run past the buffer empty."""
    (starts, lengths), readable = runs_of(offsets), validity.is_readable(offsets, capacity)
    return where_rows(readable, starts), where_rows(readable, lengths)


def sources(starts: Array, offsets: Array, capacity: int) -> Array:
    """The source of each slot when sequence `i` is read from `starts[i]` on; -1 in the tail."""
    shift = offset_math.expand(starts - offsets[:-1], offsets, capacity)
    return offset_math.without_tail(iota(capacity) + shift, offsets, -1)


def read(x: Array, source: Array, *, repeats: int | None) -> Array:
    """`x[source]`: zero for a negative source, and the missing value past the end."""
    found = gather(x, source, repeats=repeats)
    return where_rows(source < len(x), found, dtypes.missing(x.dtype))


def _lay_out(runs: Runs, capacity: int) -> tuple[Array, Array]:
    """The source of each slot, and the offsets, when the runs follow one another."""
    offsets = validity.from_lengths(runs[1], capacity)
    return sources(runs[0], offsets, capacity), offsets


def pack(x: Array, runs: Runs, capacity: int) -> tuple[Array, Array]:
    """Makes a sequence of each of the runs, which do not overlap."""
    source, offsets = _lay_out(runs, capacity)
    return read(x, source, repeats=1), offsets


def select(
    x: Array,
    levels: Sequence[Runs],
    index: Array,
    capacities: Sequence[int],
    bad: Array | bool,
    *,
    repeats: int | None = None,
) -> tuple[Array, list[Array]]:
    """Takes whole sequences, down through every level. An index out of range gives an empty one."""
    result = []
    for (starts, lengths), capacity in zip(levels, capacities, strict=True):
        chosen = where_rows(within(index, len(starts)), take_rows(lengths, index))
        index, offsets = _lay_out((take_rows(starts, index), chosen), capacity)
        result.append(validity.invalidate(offsets, capacity, bad=bad))
    return read(x, index, repeats=repeats), result


def take(
    x: Array,
    levels: Levels,
    index: Array,
    capacities: Sequence[int],
    *,
    repeats: int | None = None,
) -> tuple[Array, list[Array]]:
    """`select` from one batch. The result is invalid if the batch is."""
    runs = list(map(checked_runs, levels, offset_math.capacities(levels, len(x))))
    return select(x, runs, index, capacities, ~validity.all_valid(levels, len(x)), repeats=repeats)


def side_by_side(offsets: Sequence[Array], capacities: Sequence[int]) -> list[Runs]:
    """The runs of several batches once their buffers, tails and all, are joined."""
    bases = [sum(capacities[:i]) for i in range(len(capacities))]
    runs = map(checked_runs, offsets, capacities)
    return [(starts + base, lengths) for (starts, lengths), base in zip(runs, bases, strict=True)]


def compact(keep: Array, offsets: Array, capacity: int) -> tuple[Array, Array]:
    """The slots where `keep`, in order and then -1, and the offsets that cut them."""
    keep &= offset_math.used(offsets, len(keep))
    before = offset_math.count_before(keep)
    source, place = jnp.full(capacity, -1, jnp.int32), jnp.where(keep, before[:-1], -1)
    return put_rows(source, place, iota(len(keep)), unique=True), take_rows(before, offsets)


def _mirror(x: Array, offsets: Array) -> Array:
    source = offset_math.expand(offsets[:-1] + offsets[1:] - 1, offsets, len(x)) - iota(len(x))
    return offset_math.without_tail(take_rows(x, source), offsets)


def mirror(x: Array, offsets: Array) -> Array:
    """Reverses each sequence, which is its own transpose."""
    return linear(_mirror, _mirror, x, offsets)
