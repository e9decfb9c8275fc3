"""Prefix sums and segment ids on CPU, each as one serial loop.

For scalars that beats a scatter and `jnp.cumsum`, and compiles several times as fast, as long as
XLA compiles the loop as a whole: see `native`. If it does not, a step takes up to 2 µs, and if it
copies the buffer, the loop takes quadratic time. `tests/kernels/test_memory.py` looks for both.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base.indexing import get_row, set_rows
from jaxseq._base.tracing import loops, platform

_FUSED_CUMSUM = 16  # Up to this length `jnp.cumsum` is one fusion.
_UNROLL, _UNROLL_ABOVE = 4, 2**12  # The counts in a step, if there are more than this many in all.
_NARROW_VECTOR, _WIDE_VECTOR = 8, 32


@platform.only_if(lambda x: len(x) > _FUSED_CUMSUM)
def cumsum(counts: Array) -> Array:
    def step(total: Array, count: Array) -> tuple[Array, Array]:
        return total + count, total + count

    unroll = _UNROLL if len(counts) > _UNROLL_ABOVE else 1
    sums: Array = loops.scan(step, jnp.int32(0), counts, unroll=unroll)[1]
    return sums


def _are_scalars(x: Array, offsets: Array, *, capacity: int) -> bool:
    return x.ndim == 1 and len(x) > 0 and x.dtype.itemsize in (4, 8)


class _Progress(NamedTuple):
    """Where the next vector starts, and the result so far."""

    sequence: Array
    slot: Array
    result: Array


def _decode_runs(
    run: Callable[[Array], tuple[Array, Array]], count: int, capacity: int, dtype: np.dtype
) -> Array:
    """Run-length decoding, a vector at a time. The next run overwrites what one overshoots.

    `run(i)` gives the value of run i, and the slot at which it ends.
    """
    # Wide vectors for runs that fill two on average. They have at most 128 bytes.
    is_wide = capacity >= 2 * _WIDE_VECTOR * count and dtype.itemsize <= 4
    width = _WIDE_VECTOR if is_wide else _NARROW_VECTOR

    def step(progress: _Progress) -> _Progress:
        sequence, slot, result = progress
        value, end = run(sequence)
        # Clamped, so that the loop ends on invalid offsets too.
        remaining = lax.clamp(slot, end, np.int32(capacity)) - slot
        result = set_rows(result, lax.broadcast(value, [width]), slot)
        is_done = (remaining <= width).astype(jnp.int32)
        return _Progress(sequence + is_done, slot + jnp.minimum(remaining, width), result)

    zero: Any = np.int32(0)
    init = _Progress(zero, zero, jnp.zeros(capacity + width, dtype))  # Room to overshoot.
    done = loops.while_loop(lambda progress: progress.sequence < count, step, init)
    return done.result[:capacity]


@platform.only_if(_are_scalars)
def expand(x: Array, offsets: Array, *, capacity: int) -> Array:
    return _decode_runs(
        lambda i: (get_row(x, i), get_row(offsets, i + 1)), len(x), capacity, x.dtype
    )


def segment_ids(offsets: Array, *, capacity: int) -> Array:
    def run(i: Array) -> tuple[Array, Array]:
        is_tail = i == len(offsets) - 1
        return i, lax.select(is_tail, np.int32(capacity), get_row(offsets, i + 1))

    return _decode_runs(run, len(offsets), capacity, offsets.dtype)
