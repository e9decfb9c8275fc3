"""Arithmetic on offsets: lengths, the sequence of each slot, and validity."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._core import dtypes, serial
from jaxseq._core.arrays import any_set, fold, iota, put_rows, take_rows, where_rows
from jaxseq._core.primitives import per_platform
from jaxseq._core.transforms import jit

_FEW = 16  # Work on this many sequences fuses into one kernel.


def running_count(counts: Array) -> Array:
    """The inclusive prefix sum of int32 counts."""
    if len(counts) <= _FEW:
        return _cumsum(counts)
    return per_platform(serial.running_sum, _cumsum, counts, counts)


def _cumsum(counts: Array) -> Array:
    return jnp.cumsum(counts, dtype=jnp.int32)


def count_before(counts: Array) -> Array:
    """For each of `len(counts) + 1` places, the sum of the counts or flags before it."""
    return jnp.pad(running_count(counts.astype(jnp.int32)), (1, 0))


def lengths(offsets: Array) -> Array:
    return offsets[1:] - offsets[:-1]


def used(offsets: Array, capacity: int) -> Array:
    """Which slots lie before the tail."""
    return iota(capacity) < offsets[-1]


def _is_tiny(offsets: Array, capacity: int) -> bool:
    """Whether comparing every slot with every offset, which compiles fastest, takes no time."""
    return len(offsets) <= _FEW + 1 and capacity <= 64


def _ids_by_counting(offsets: Array, capacity: int) -> Array:
    return _cumsum(put_rows(jnp.zeros(capacity, jnp.int32), offsets[1:], 1, "add"))


def _ids_by_filling(offsets: Array, capacity: int) -> Array:
    with_tail = jnp.pad(offsets, (0, 1), constant_values=capacity)
    return serial.expand(iota(len(offsets)), with_tail, capacity)


@jit(1)
def segment_ids(offsets: Array, capacity: int) -> Array:
    """Each slot's sequence; the number of sequences in the tail."""
    if _is_tiny(offsets, capacity):
        return (offsets[None, 1:] <= iota(capacity)[:, None]).sum(1, jnp.int32)
    cpu, default = (partial(ids, capacity=capacity) for ids in (_ids_by_filling, _ids_by_counting))
    return per_platform(cpu, default, jax.ShapeDtypeStruct((capacity,), jnp.int32), offsets)


@jit(2)
def expand(x: Array, offsets: Array, capacity: int) -> Array:
    """Row `i` of `[B, ...]` in every slot of sequence `i`; the tail is unspecified."""

    def by_ids(x: Array, offsets: Array) -> Array:
        return take_rows(x, segment_ids(offsets, capacity))  # type: ignore[no-any-return]

    if x.ndim > 1 or len(x) == 0 or x.dtype.itemsize not in (4, 8) or _is_tiny(offsets, capacity):
        return by_ids(x, offsets)
    like = jax.ShapeDtypeStruct((capacity,), x.dtype)
    return per_platform(partial(serial.expand, capacity=capacity), by_ids, like, x, offsets)


def positions(offsets: Array, capacity: int) -> Array:
    """Each slot's place in its sequence; 0 in the tail."""
    starts = expand(offsets[:-1], offsets, capacity)
    return where_rows(used(offsets, capacity), iota(capacity) - starts)


def _is_ordered(offsets: Array) -> Array:
    return (offsets[0] == 0) & ~any_set(offsets[1:] < offsets[:-1])


def is_valid(offsets: Array, capacity: int) -> Array:
    return _is_ordered(offsets) & (offsets[-1] <= capacity)


def invalidate(offsets: Array, bad: Array, capacity: int) -> Array:
    """Moves the last offset past the capacity if `bad`: how traced code reports an error."""
    last = iota(len(offsets)) == len(offsets) - 1
    return jnp.where(last & bad, jnp.maximum(offsets, capacity + 1), offsets)


def from_lengths(counts: Array, capacity: int, bad: Array | bool = False) -> Array:
    """Offsets for `counts`; invalid if `bad`, if a count is negative or if the sum overflows."""
    offsets = count_before(jnp.maximum(counts, 0))
    return invalidate(offsets, bad | any_set((counts < 0) | (offsets[1:] < 0)), capacity)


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
    return fold(jnp.logical_and, list(map(is_valid, levels, capacities(levels, capacity))))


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
