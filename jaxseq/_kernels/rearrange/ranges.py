"""The gather behind the rearranging ops: it concatenates ranges of source slots.

Output slot `j` of sequence `i` reads `starts[i] + (j - offsets[i])`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxseq._base import dtypes
from jaxseq._base.indexing import in_range, iota, put_rows, take_rows, where_rows
from jaxseq._base.tracing.linear import linear
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.offsets.offset_math import Levels
from jaxseq._kernels.scatter.gather_scatter import gather


class Ranges(NamedTuple):
    """Where each sequence lies in a buffer. Unlike offsets, these may leave gaps."""

    starts: Array
    lengths: Array  # Negative for an invalid sequence.


def from_offsets(offsets: Array) -> Ranges:
    return Ranges(offsets[:-1], offset_math.lengths(offsets))


def checked(offsets: Array, capacity: int) -> Ranges:
    """`from_offsets`, with the sequences that overrun the buffer marked invalid."""
    starts, lengths = from_offsets(offsets)
    return Ranges(starts, where_rows(validity.is_readable(offsets, capacity), lengths, -1))


def readable(offsets: Array, capacity: int) -> Ranges:
    """`from_offsets`, with the sequences that overrun the buffer made empty."""
    starts, lengths = from_offsets(offsets)
    is_readable = validity.is_readable(offsets, capacity)
    return Ranges(where_rows(is_readable, starts), where_rows(is_readable, lengths))


def source_slots(starts: Array, offsets: Array, capacity: int) -> Array:
    """The source of each slot when sequence `i` is read from `starts[i]` on; -1 in the tail."""
    shift = offset_math.expand(starts - offsets[:-1], offsets, capacity)
    return offset_math.mask_tail(iota(capacity) + shift, offsets, -1)


def read(x: Array, source: Array, *, repeats: int | None) -> Array:
    """`x[source]`: zero for a negative source, and the missing value past the end."""
    rows = gather(x, source, repeats=repeats)
    return where_rows(source < len(x), rows, dtypes.missing(x.dtype))


def _concatenate(starts: Array, lengths: Array, capacity: int) -> tuple[Array, Array]:
    """The source of each slot, and the offsets."""
    offsets = validity.from_lengths(lengths, capacity)
    return source_slots(starts, offsets, capacity), offsets


def pack(x: Array, ranges: tuple[Array, Array], capacity: int) -> tuple[Array, Array]:
    """Makes a sequence of each of the `ranges`, which do not overlap."""
    source, offsets = _concatenate(*ranges, capacity)
    return read(x, source, repeats=1), offsets


def select(
    x: Array,
    levels: Sequence[tuple[Array, Array]],
    index: Array,
    capacities: Sequence[int],
    bad_batch: Array | bool,
    *,
    repeats: int | None = None,
) -> tuple[Array, list[Array]]:
    """Takes whole sequences, down through every level. An index out of range gives an empty one."""
    result = []
    for (starts, lengths), capacity in zip(levels, capacities, strict=True):
        lengths = where_rows(in_range(index, len(starts)), take_rows(lengths, index))
        # The slots of one level are the sequences of the next.
        index, offsets = _concatenate(take_rows(starts, index), lengths, capacity)
        result.append(validity.invalidate(offsets, capacity, bad_batch=bad_batch))
    return read(x, index, repeats=repeats), result


def take(
    x: Array, levels: Levels, index: Array, capacities: Sequence[int], *, repeats: int | None = None
) -> tuple[Array, list[Array]]:
    """`select` from one batch. The result is invalid if the batch is."""
    ranges = list(map(checked, levels, offset_math.capacities(levels, len(x))))
    bad_batch = ~validity.all_valid(levels, len(x))
    return select(x, ranges, index, capacities, bad_batch, repeats=repeats)


def in_joined_buffer(offsets: Sequence[Array], capacities: Sequence[int]) -> list[Ranges]:
    """The ranges of several batches once their buffers, tails included, are concatenated."""
    bases = [sum(capacities[:i]) for i in range(len(capacities))]
    ranges = map(checked, offsets, capacities)
    return [x._replace(starts=x.starts + base) for x, base in zip(ranges, bases, strict=True)]


def compact(keep: Array, offsets: Array, capacity: int) -> tuple[Array, Array]:
    """Stream compaction: the slots where `keep`, padded with -1, and their offsets."""
    keep &= offset_math.in_use(offsets, len(keep))
    kept_before = offset_math.prefix_sums(keep)
    targets = jnp.where(keep, kept_before[:-1], -1)
    source = put_rows(jnp.full(capacity, -1, jnp.int32), targets, iota(len(keep)), unique=True)
    return source, take_rows(kept_before, offsets)


def _reverse(x: Array, offsets: Array) -> Array:
    source = offset_math.expand(offsets[:-1] + offsets[1:] - 1, offsets, len(x)) - iota(len(x))
    return offset_math.mask_tail(take_rows(x, source), offsets)


def reverse(x: Array, offsets: Array) -> Array:
    """Reverses each sequence, which is its own transpose."""
    return linear(_reverse, _reverse, x, offsets)
