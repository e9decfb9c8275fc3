"""Kernels for CPU that walk the buffer in one plain loop.

XLA compiles a loop to machine code as a whole if one step touches under 1 KB. For scalars that
beats several parallel passes, and compiles several times as fast. A loop that breaks the limit
takes up to 2 µs a step, and one that makes XLA copy its buffer takes quadratic time.
`tests/kernels/test_memory.py` looks for both.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import loops
from jaxseq._base.indexing import (
    fold,
    from_blocks,
    in_blocks,
    iota,
    pad_rows,
    paste_rows,
    put_rows,
    row_at,
    rows_at,
)

# LLVM unrolls a narrower window into scalar code, and a wider one breaks the limit.
WINDOW_BYTES = 128
# Each lane of a float32 sum takes at most this many terms, which then go on in float64.
_TERMS_PER_LANE = 64


def _exact(dtype: Any) -> Any:
    """The dtype in which a running sum of any length does not drift."""
    return np.result_type(dtype, np.float64) if jnp.issubdtype(dtype, jnp.inexact) else dtype


def expand(x: Array, offsets: Array, capacity: int) -> Array:
    """Element `i` of `x` in every slot of sequence `i`; the tail is unspecified."""
    width = 32 if capacity >= 64 * len(x) and x.dtype.itemsize <= 4 else 8

    def step(state: Any) -> Any:
        sequence, slot, result = state
        left = lax.clamp(slot, row_at(offsets, sequence + 1), np.int32(capacity)) - slot
        # What overshoots the end is overwritten by the next sequence.
        result = paste_rows(result, jnp.full(width, row_at(x, sequence)), slot)
        return sequence + (left <= width).astype(jnp.int32), slot + jnp.minimum(left, width), result

    start: Any = np.int32(0), np.int32(0), jnp.zeros(capacity + width, x.dtype)
    filled: Array = loops.repeat_while(lambda state: state[0] < len(x), step, start)[2]
    return filled[:capacity]


def running_sum(x: Array, restarts: Array | None = None, reverse: bool = False) -> Array:
    """The inclusive prefix sum of `[N, ...]`, which begins anew at each of `restarts`."""
    size = len(x)
    unroll = 4 if math.prod(x.shape[1:]) == 1 and size > 2**12 else 1

    def in_steps(x: Array) -> Array:
        return in_blocks(pad_rows(x, after=-size % unroll), unroll)

    def step(total: Array, slots: Any) -> tuple[Array, Array]:
        rows, flags = slots
        sums, way = [], -1 if reverse else 1
        for j in range(unroll)[::way]:
            if flags is not None:
                total = jnp.where(flags[j] > 0, jnp.zeros_like(total), total)
            total += rows[j].astype(total.dtype)
            sums.append(total.astype(x.dtype))
        return total, jnp.stack(sums[::way])

    with jax.enable_x64(True):
        zero = jnp.zeros(x.shape[1:], _exact(x.dtype))
        sums = loops.scan(step, zero, jax.tree.map(in_steps, (x, restarts)), reverse=reverse)[1]
    return from_blocks(sums)[:size]


def ranks(digits: Array, size: int) -> Array:
    """The place of each of `digits`, from 0 to `size`, in their stable order."""
    counts = put_rows(jnp.zeros(size, jnp.int32), digits, 1, "add")

    def step(ends: Array, digit: Array) -> tuple[Array, Array]:
        ends = paste_rows(ends, rows_at(ends, digit, 1) + 1, digit)
        return ends, row_at(ends, digit) - 1

    found: Array = loops.scan(step, running_sum(counts) - counts, digits)[1]
    return found


def reduce(
    combine: Callable[[Array, Array], Array],
    identity: np.ndarray,
    term: Callable[[Array, Array, Any], Array],
    x: Array,
    offsets: Array,
    context: Array | None,
) -> Array:
    """Reduces `term(x, slot numbers, the sequence's context)` over each sequence of scalars."""
    size, batch = len(x), len(offsets) - 1
    width = WINDOW_BYTES // max(x.dtype.itemsize, identity.itemsize, 4)
    wide = _exact(identity.dtype) if combine is lax.add else identity.dtype

    def piece(state: Any) -> Any:
        sequence, start, result = state
        end = lax.clamp(start, row_at(offsets, sequence + 1), np.int32(size))
        stop = start + jnp.minimum(end - start, width * _TERMS_PER_LANE)
        theirs = None if context is None else row_at(context, sequence)

        def window(state: Any) -> Any:
            slot, lanes = state
            first = jnp.minimum(slot, size - width)
            rows, slots = rows_at(x, first, width), first + iota(width)
            terms = jnp.where((slots >= slot) & (slots < stop), term(rows, slots, theirs), identity)
            return slot + jnp.minimum(stop - slot, width), combine(lanes, terms)

        empty = jnp.full(width, identity)
        lanes = loops.repeat_while(lambda state: state[0] < stop, window, (start, empty))[1]
        total = combine(row_at(result, sequence), fold(combine, list(lanes)).astype(wide))
        result = paste_rows(result, total[None], sequence)
        return sequence + (stop == end).astype(jnp.int32), stop, result

    with jax.enable_x64(True):
        start: Any = np.int32(0), np.int32(0), jnp.full(batch, identity, wide)
        totals: Array = loops.repeat_while(lambda state: state[0] < batch, piece, start)[2]
        return totals.astype(identity.dtype)
