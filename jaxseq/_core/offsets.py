"""Arithmetic on offsets: lengths, the sequence of each slot, and validity."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._core import dtypes
from jaxseq._core.arrays import iota, put_rows, take_rows, where_rows

_BLOCK = 32
_EXACT_IN_FLOAT32 = 2**24


def running_count(counts: Array, total: int) -> Array:
    """The inclusive prefix sum of non-negative counts that add up to at most `total`.

    Blocks times a triangular matrix: a quarter of the time of `jnp.cumsum` on CPU.
    """
    size = len(counts)
    if total > _EXACT_IN_FLOAT32:
        return jnp.cumsum(counts, dtype=jnp.int32)

    def scan(x: Array) -> Array:
        width = len(x) if len(x) <= 4 * _BLOCK else _BLOCK
        blocks = jnp.pad(x, (0, -len(x) % width)).reshape(-1, width)
        upper = np.tri(width, dtype=np.float32).T
        sums = jnp.dot(blocks, upper, precision=lax.Precision.HIGHEST)
        if len(blocks) > 1:
            sums += (scan(sums[:, -1]) - sums[:, -1])[:, None]
        return sums.reshape(-1)[: len(x)]

    return scan(counts.astype(jnp.float32)).astype(jnp.int32) if size else counts


def lengths(offsets: Array) -> Array:
    return offsets[1:] - offsets[:-1]


def used(offsets: Array, capacity: int) -> Array:
    """Which slots lie before the tail."""
    return iota(capacity) < offsets[-1]


@jax.jit(static_argnums=1)
def segment_ids(offsets: Array, capacity: int) -> Array:
    """Each slot's sequence; the number of sequences in the tail."""
    batch = len(offsets) - 1
    dtype = jnp.float32 if batch <= _EXACT_IN_FLOAT32 else jnp.int32
    ends = put_rows(jnp.zeros(capacity, dtype), offsets[1:], 1, "add")
    return running_count(ends, batch).astype(jnp.int32)


def locate(offsets: Array, capacity: int) -> tuple[Array, Array]:
    """Each slot's sequence, and its position in it (0 in the tail)."""
    ids = segment_ids(offsets, capacity)
    return ids, where_rows(used(offsets, capacity), iota(capacity) - take_rows(offsets, ids))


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
    offsets = jnp.pad(jnp.cumsum(jnp.maximum(counts, 0), dtype=jnp.int32), (1, 0))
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
    if falls.any():
        at = int(falls.argmax())
        raise ValueError(
            f"{name} must never decrease, but go from {offsets[at]} to {offsets[at + 1]} at index "
            f"{at + 1}. If these are lengths, use from_lengths."
        )
