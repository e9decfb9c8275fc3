"""Arithmetic on offsets: lengths, the sequence of each slot, and levels of nesting."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxseq._base import platform
from jaxseq._base.indexing import iota, put_rows, take_rows, where_rows
from jaxseq._base.transforms import jit
from jaxseq._kernels.cpu import offsets as cpu
from jaxseq._kernels.gpu import offsets as gpu
from jaxseq._kernels.tpu import offsets as tpu

Levels = Sequence[Array]
"""The offsets of every level, outermost first."""


@platform.kernel(serial=cpu.running_count)
def running_count(counts: Array) -> Array:
    """The inclusive prefix sum of int32 counts."""
    return jnp.cumsum(counts, dtype=jnp.int32)


def count_before(counts: Array) -> Array:
    """For each of `len(counts) + 1` places, the sum of the counts or flags before it."""
    return jnp.pad(running_count(counts.astype(jnp.int32)), (1, 0))


def lengths(offsets: Array) -> Array:
    return offsets[1:] - offsets[:-1]


def used(offsets: Array, capacity: int) -> Array:
    """Which slots lie before the tail."""
    return iota(capacity) < offsets[-1]


def without_tail(x: Array, offsets: Array, fill: Any = 0) -> Array:
    """`[N, ...]` with `fill` in every slot of the tail."""
    return where_rows(used(offsets, len(x)), x, fill)


@platform.kernel(serial=cpu.ids_by_filling, cpu=cpu.ids_by_comparing, gpu=gpu.ids_by_searching)
def _segment_ids(offsets: Array, *, capacity: int) -> Array:
    ends = put_rows(jnp.zeros(capacity, jnp.int32), offsets[1:], 1, "add", ordered=True)
    return jnp.cumsum(ends, dtype=jnp.int32)


@jit(1)
def segment_ids(offsets: Array, capacity: int) -> Array:
    """Each slot's sequence; the number of sequences in the tail."""
    return _segment_ids(offsets, capacity=capacity)


@platform.kernel(serial=cpu.expand, tpu=tpu.expand)
def _expand(x: Array, offsets: Array, *, capacity: int) -> Array:
    return take_rows(x, segment_ids(offsets, capacity))


@jit(2)
def expand(x: Array, offsets: Array, capacity: int) -> Array:
    """Row `i` of `[B, ...]` in every slot of sequence `i`; the tail is unspecified."""
    return _expand(x, offsets, capacity=capacity)


@platform.kernel(tpu=tpu.ids_and_values)
def ids_and_values(x: Array, offsets: Array, *, capacity: int) -> tuple[Array, Array]:
    """`segment_ids` together with `expand` of the int32 `[B]` numbers `x`."""
    ids = segment_ids(offsets, capacity)
    return ids, take_rows(x, ids)


def positions(offsets: Array, capacity: int) -> Array:
    """Each slot's place in its sequence; 0 in the tail."""
    starts = expand(offsets[:-1], offsets, capacity)
    return without_tail(iota(capacity) - starts, offsets)


def entries(offsets: Array, capacity: int, reverse: bool) -> Array:
    """1 in the slot where a scan enters each sequence. Bytes fill faster than booleans."""
    return put_rows(jnp.zeros(capacity, jnp.uint8), offsets - int(reverse), 1, ordered=True)


def restarts(offsets: Array, capacity: int, reverse: bool) -> Array:
    """The slots at which a scan starts afresh. Every slot of the tail is one."""
    return (entries(offsets, capacity, reverse) > 0) | ~used(offsets, capacity)


def or_empty(result: Array, offsets: Array, empty: Any) -> Array:
    """`[B, ...]`, with `empty` for the sequences that are."""
    return where_rows(lengths(offsets) > 0, result, empty)


def capacities(levels: Sequence[Any], capacity: int) -> tuple[int, ...]:
    """The capacity of every level, given that of the innermost."""
    return (*(len(inner) - 1 for inner in levels[1:]), capacity)


def innermost(levels: Levels) -> Array:
    """The innermost offsets, with the sequences in an outer level's tail made empty."""
    offsets = levels[0]
    for inner in levels[1:]:
        offsets = jnp.minimum(inner, take_rows(inner, offsets[-1]))
    return offsets


def innermost_in_use(levels: Levels) -> Array:
    """Which innermost sequences lie outside the tail of every outer level."""
    batch = len(levels[-1]) - 1
    return used(innermost(levels[:-1]), batch) if len(levels) > 1 else jnp.ones(batch, bool)
