"""Prefix sums and segment ids on CPU, each as one serial loop.

XLA compiles a whole loop to native code if one step touches under 1 KB. For scalars that beats a
scatter and `jnp.cumsum`, and compiles several times as fast. A loop that breaks the limit takes up
to 2 µs a step, and one that makes XLA copy its buffer takes quadratic time.
`tests/kernels/test_memory.py` looks for both.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import from_blocks, get_row, iota, pad_rows, set_rows, to_blocks
from jaxseq._base.tracing import loops, platform

_FUSED_CUMSUM = 16  # Up to this length `jnp.cumsum` is one fusion.
_NARROW_VECTOR, _WIDE_VECTOR = 8, 32
_UNROLL, _UNROLL_ABOVE = 4, 2**12  # The scalars in a step, if there are more than this many in all.


@platform.only_if(lambda x: len(x) > _FUSED_CUMSUM)
def cumsum(x: Array, start_flags: Array | None = None, reverse: bool = False) -> Array:
    """The inclusive prefix sum of `[N, ...]`, which restarts at each of `start_flags`."""
    size = len(x)
    unroll = _UNROLL if math.prod(x.shape[1:]) == 1 and size > _UNROLL_ABOVE else 1
    direction = -1 if reverse else 1

    def step(total: Array, block: Any) -> tuple[Array, Array]:
        rows, flags = block
        sums = []
        for j in range(unroll)[::direction]:
            if flags is not None:
                total = jnp.where(flags[j] > 0, jnp.zeros_like(total), total)
            total += rows[j].astype(total.dtype)
            sums.append(total.astype(x.dtype))
        return total, jnp.stack(sums[::direction])

    def in_steps(x: Array) -> Array:
        return to_blocks(pad_rows(x, after=-size % unroll), unroll)

    with jax.enable_x64(True):
        zero = jnp.zeros(x.shape[1:], dtypes.double(x.dtype))
        blocks = jax.tree.map(in_steps, (x, start_flags))
        sums = loops.scan(step, zero, blocks, reverse=reverse)[1]
    return from_blocks(sums)[:size]


def _are_scalars(x: Array, offsets: Array, *, capacity: int) -> bool:
    return x.ndim == 1 and len(x) > 0 and x.dtype.itemsize in (4, 8)


class _Progress(NamedTuple):
    """Where the next vector starts, and the result so far."""

    sequence: Array
    slot: Array
    result: Array


@platform.only_if(_are_scalars)
def expand(x: Array, offsets: Array, *, capacity: int) -> Array:
    """Run-length decoding, a vector at a time. The next run overwrites what one overshoots."""
    # Wide vectors for runs that fill two on average. They have at most 128 bytes.
    is_wide = capacity >= 2 * _WIDE_VECTOR * len(x) and x.dtype.itemsize <= 4
    width = _WIDE_VECTOR if is_wide else _NARROW_VECTOR

    def step(progress: _Progress) -> _Progress:
        sequence, slot, result = progress
        # Clamped, so that the loop ends on invalid offsets too.
        remaining = lax.clamp(slot, get_row(offsets, sequence + 1), np.int32(capacity)) - slot
        result = set_rows(result, jnp.full(width, get_row(x, sequence)), slot)
        is_done = (remaining <= width).astype(jnp.int32)
        return _Progress(sequence + is_done, slot + jnp.minimum(remaining, width), result)

    zero: Any = np.int32(0)
    init = _Progress(zero, zero, jnp.zeros(capacity + width, x.dtype))  # Room to overshoot.
    done = loops.while_loop(lambda progress: progress.sequence < len(x), step, init)
    return done.result[:capacity]


def segment_ids(offsets: Array, *, capacity: int) -> Array:
    with_tail = jnp.pad(offsets, (0, 1), constant_values=capacity)
    return expand(iota(len(offsets)), with_tail, capacity=capacity)
