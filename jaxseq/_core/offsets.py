"""Arithmetic on offsets: lengths, the sequence of each slot, and validity."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._core import dtypes
from jaxseq._core.arrays import LARGE, iota, put_rows, stored, take_rows, where_rows
from jaxseq._core.transforms import jit, vary_like

WORD = 32
_SHORT, _SERIAL, _BLOCK = 16, 2**15, 32
_EXACT_IN_FLOAT32 = 2**24


def running_count(counts: Array, total: int | None = None) -> Array:
    """The inclusive prefix sum of non-negative counts that add up to at most `total`, if given.

    On CPU `jnp.cumsum` takes four times as long, and for short input longer to compile.
    """

    def plain(x: Array) -> Array:
        return jnp.cumsum(x, dtype=x.dtype)

    def serial(x: Array) -> Array:
        return lax.scan(lambda before, n: (before + n,) * 2, jnp.zeros_like(x[0]), x)[1]

    def blocked(x: Array) -> Array:
        if len(x) <= _SERIAL:
            return serial(x)
        blocks = jnp.pad(x.astype(jnp.float32), (0, -len(x) % _BLOCK)).reshape(-1, _BLOCK)
        sums = jnp.dot(blocks, np.tri(_BLOCK, dtype=np.float32).T, precision=lax.Precision.HIGHEST)
        return (
            (sums + (blocked(sums[:, -1]) - sums[:, -1])[:, None]).ravel()[: len(x)].astype(x.dtype)
        )

    if len(counts) <= _SHORT or (
        len(counts) > _SERIAL and (total is None or total > _EXACT_IN_FLOAT32)
    ):
        return plain(counts).astype(jnp.int32)
    return lax.platform_dependent(counts, cpu=blocked, default=plain).astype(jnp.int32)  # type: ignore[no-any-return]


def count_before(flags: Array) -> Array:
    """For each of `len(flags) + 1` places, how many flags before it are set."""
    return jnp.pad(running_count(flags.astype(jnp.int32), len(flags)), (1, 0))


def lengths(offsets: Array) -> Array:
    return offsets[1:] - offsets[:-1]


def used(offsets: Array, capacity: int) -> Array:
    """Which slots lie before the tail."""
    return iota(capacity) < offsets[-1]


def bitmask(places: Array, words: int) -> Array:
    """`[words]` uint32 with a bit set for each of the sorted `places` that is in range."""
    new = places != jnp.pad(places[:-1], (1, 0), constant_values=-1)
    bits = jnp.uint32(1) << (places & (WORD - 1)).astype(jnp.uint32)
    return put_rows(jnp.zeros(words, jnp.uint32), jnp.where(new, places >> 5, -1), bits, "add")


def _ids_by_counting(offsets: Array, capacity: int) -> Array:
    batch = len(offsets) - 1
    dtype = jnp.float32 if batch <= _EXACT_IN_FLOAT32 else jnp.int32
    ends = put_rows(jnp.zeros(capacity, dtype), offsets[1:], 1, "add")
    return running_count(ends, batch).astype(jnp.int32)


def _expand_by_bits(table: Array, offsets: Array, capacity: int) -> Array:
    """Counts the starts up to each slot in a bitmask, so that only the result has N entries."""
    last = jnp.pad(lengths(offsets) > 0, (0, 1), constant_values=True)  # Of equal offsets.
    rank = running_count(last.astype(jnp.int32), len(offsets)) - 1
    packed = put_rows(jnp.zeros_like(vary_like(table, offsets)), jnp.where(last, rank, -1), table)
    words = bitmask(offsets, -(-capacity // WORD))
    counts = lax.population_count(words).astype(jnp.int32)
    before = running_count(counts, len(offsets)) - counts - 1
    within = lax.population_count(words[:, None] << np.arange(WORD, dtype=np.uint32)[None, ::-1])
    return stored(take_rows(packed, before[:, None] + within.astype(jnp.int32))).ravel()[:capacity]  # type: ignore[no-any-return]


def _is_sparse(offsets: Array, capacity: int) -> bool:
    return capacity >= max(8 * LARGE, 16 * len(offsets))


@jit(1)
def segment_ids(offsets: Array, capacity: int) -> Array:
    """Each slot's sequence; the number of sequences in the tail."""
    if _is_sparse(offsets, capacity):
        return _expand_by_bits(iota(len(offsets)), offsets, capacity)
    return _ids_by_counting(offsets, capacity)


@jit(2)
def expand(x: Array, offsets: Array, capacity: int) -> Array:
    """Row `i` of `[B, ...]` in every slot of sequence `i`; the tail is unspecified."""
    if x.ndim == 1 and _is_sparse(offsets, capacity):
        return _expand_by_bits(jnp.pad(x, (0, 1)), offsets, capacity)
    return take_rows(x, segment_ids(offsets, capacity))  # type: ignore[no-any-return]


def positions(offsets: Array, capacity: int) -> Array:
    """Each slot's place in its sequence; 0 in the tail."""
    starts = expand(offsets[:-1], offsets, capacity)
    return where_rows(used(offsets, capacity), iota(capacity) - starts)


def boundaries(offsets: Array, capacity: int) -> Array:
    """For each of `capacity + 1` places, whether a sequence or the tail starts there."""
    return put_rows(jnp.zeros(capacity + 1, bool), offsets, True)


def _is_ordered(offsets: Array) -> Array:
    return (offsets[0] == 0) & jnp.all(offsets[1:] >= offsets[:-1])


def is_valid(offsets: Array, capacity: int) -> Array:
    return _is_ordered(offsets) & (offsets[-1] <= capacity)


def invalidate(offsets: Array, bad: Array, capacity: int) -> Array:
    """Moves the last offset past the capacity if `bad`: how traced code reports an error."""
    last = iota(len(offsets)) == len(offsets) - 1
    return jnp.where(last & bad, jnp.maximum(offsets, capacity + 1), offsets)


def from_lengths(counts: Array, capacity: int, bad: Array | bool = False) -> Array:
    """Offsets for `counts`; invalid if `bad`, if a count is negative or if the sum overflows."""
    offsets = jnp.pad(running_count(jnp.maximum(counts, 0)), (1, 0))
    return invalidate(offsets, bad | jnp.any(counts < 0) | jnp.any(offsets < 0), capacity)


def is_readable(offsets: Array, capacity: int) -> Array:
    """For each sequence, whether it lies inside the buffer. With disordered offsets none does."""
    return _is_ordered(offsets) & (offsets[1:] <= capacity)


def mark_unreadable(result: Array, offsets: Array, capacity: int) -> Array:
    """Turns the float results of sequences that run past the buffer into NaN."""
    if not dtypes.is_inexact(result.dtype):
        return result
    return where_rows(is_readable(offsets, capacity), result, np.nan)


def capacities(levels: Sequence[Any], capacity: int) -> tuple[int, ...]:
    """The capacity of every level, given that of the innermost."""
    return (*(len(inner) - 1 for inner in levels[1:]), capacity)


def all_valid(levels: Sequence[Array], capacity: int) -> Array:
    """Whether every level of offsets, outermost first, fits what it cuts."""
    return jnp.all(jnp.stack(list(map(is_valid, levels, capacities(levels, capacity)))))


def innermost(levels: Sequence[Array]) -> Array:
    """The innermost offsets, with the sequences in an outer level's tail made empty."""
    offsets = levels[0]
    for inner in levels[1:]:
        offsets = jnp.minimum(inner, take_rows(inner, offsets[-1]))
    return offsets


def innermost_in_use(levels: Sequence[Array]) -> Array:
    """Which innermost sequences lie outside the tail of every outer level."""
    batch = len(levels[-1]) - 1
    return used(innermost(levels[:-1]), batch) if len(levels) > 1 else jnp.ones(batch, bool)


def validate(offsets: np.ndarray, capacity: int, name: str) -> None:
    """Raises unless concrete offsets are valid."""
    if offsets[-1] > capacity:
        raise ValueError(
            f"{name} end at {offsets[-1]}, past the capacity of {capacity}. Give the values more "
            "slots. If this came out of jit, an op there outgrew its capacity or got bad input."
        )
    if offsets[0] != 0:
        raise ValueError(
            f"{name} must start at 0, got {offsets[0]}. Slice the values and subtract the first "
            "offset; to split a batch over devices, give each shard its own offsets "
            "(batches(..., num_shards=))."
        )
    falls = offsets[1:] < offsets[:-1]
    if np.count_nonzero(falls):
        at = int(falls.argmax())
        raise ValueError(
            f"{name} must never decrease, but go from {offsets[at]} to {offsets[at + 1]} at index "
            f"{at + 1}. If these are lengths, use from_lengths."
        )
