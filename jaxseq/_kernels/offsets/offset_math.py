"""Arithmetic on offsets: lengths, segment ids, positions and levels of nesting."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxseq._base.indexing import iota, put_rows, take_rows, unsqueeze_to, where_rows
from jaxseq._base.tracing import platform
from jaxseq._base.tracing.transforms import jit
from jaxseq._kernels.offsets import cpu, gpu, tpu

Levels = Sequence[Array]
"""The offsets of every level, outermost first."""


@platform.kernel(serial=cpu.cumsum)
def cumsum(counts: Array) -> Array:
    """The inclusive prefix sum of int32 counts."""
    return jnp.cumsum(counts, dtype=jnp.int32)


def prefix_sums(counts: Array) -> Array:
    """`[n]` counts or flags to their `[n + 1]` prefix sums from 0: lengths to offsets."""
    return jnp.pad(cumsum(counts.astype(jnp.int32)), (1, 0))


def lengths(offsets: Array) -> Array:
    return offsets[1:] - offsets[:-1]


def in_use(offsets: Array, capacity: int) -> Array:
    """`[N]`: which slots lie before the tail."""
    return iota(capacity) < offsets[-1]


def mask_tail(x: Array, offsets: Array, fill: Any = 0) -> Array:
    """`[N, ...]` with `fill` in every slot of the tail."""
    return where_rows(in_use(offsets, len(x)), x, fill)


@platform.kernel(serial=cpu.segment_ids, gpu=gpu.segment_ids)
def _segment_ids(offsets: Array, *, capacity: int) -> Array:
    ends = put_rows(jnp.zeros(capacity, jnp.int32), offsets[1:], 1, "add", ordered=True)
    return jnp.cumsum(ends, dtype=jnp.int32)


@jit("capacity")
def segment_ids(offsets: Array, capacity: int) -> Array:
    """`[N]`: each slot's sequence; B in the tail."""
    return _segment_ids(offsets, capacity=capacity)


@platform.kernel(serial=cpu.expand, tpu=tpu.expand)
def _expand(x: Array, offsets: Array, *, capacity: int) -> Array:
    return take_rows(x, segment_ids(offsets, capacity))


@jit("capacity")
def expand(x: Array, offsets: Array, capacity: int) -> Array:
    """`np.repeat(x, lengths, 0)`, from `[B, ...]` to `[N, ...]`. The tail is unspecified."""
    if len(x) == 1:
        return jnp.broadcast_to(x, (capacity, *x.shape[1:]))
    return _expand(x, offsets, capacity=capacity)


def positions(offsets: Array, capacity: int) -> Array:
    """`[N]`: each slot's position in its sequence; 0 in the tail."""
    starts = expand(offsets[:-1], offsets, capacity)
    return mask_tail(iota(capacity) - starts, offsets)


def slots_to_positions(slots: Array, offsets: Array, result_offsets: Array) -> Array:
    """Turns slots of the batch with `offsets`, held in one with `result_offsets`, to positions."""
    starts = expand(offsets[:-1], result_offsets, len(slots))
    return mask_tail(slots - unsqueeze_to(starts, slots.ndim), result_offsets)


def start_flags(offsets: Array, capacity: int, reverse: bool) -> Array:
    """uint8 `[N]`: 1 in each sequence's first slot, or last. Bytes fill faster than booleans."""
    return put_rows(jnp.zeros(capacity, jnp.uint8), offsets - int(reverse), 1, ordered=True)


def fill_empty(result: Array, offsets: Array, fill: Any) -> Array:
    """`[B, ...]`, with `fill` for each empty sequence."""
    return where_rows(lengths(offsets) > 0, result, fill)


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
    return in_use(innermost(levels[:-1]), batch) if len(levels) > 1 else jnp.ones(batch, bool)
