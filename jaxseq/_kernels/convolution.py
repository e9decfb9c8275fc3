"""A convolution that stops at the ends of each sequence, with no `[N, K, D]` array.

It never calls `lax.conv`, whose transforms on a GPU may spread a NaN to distant slots.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import loops, platform
from jaxseq._base.indexing import in_blocks, pad_rows, where_rows
from jaxseq._kernels import neighbours, patches
from jaxseq._kernels.cpu import convolution as cpu
from jaxseq._kernels.gather_scatter import gather
from jaxseq._kernels.neighbours import Reach, Window

_TAPS = 8  # In each product, times the stride: their inputs take 8 times the room of `x`.
_UNROLLED = 32  # More taps than this go through a loop, so that compile time has a bound.


def _unrolled(
    total: Array, x: Array, kernel: Array, reach: Reach, window: Window, precision: Any
) -> Array:
    def add_taps(x: Array, total: Array, taps: Array, first: int) -> Any:
        steps = window.steps[first : first + len(taps)]
        if window.keeps_lengths:
            inputs = jnp.stack([neighbours.shifted(x, reach, step) for step in steps.tolist()], 1)
        else:
            inputs = gather(x, neighbours.at(reach, steps), repeats=len(steps))
        total += patches.product(inputs, taps, precision)
        # Each product waits for the one before, in the gradient too, so they share one buffer.
        return lax.optimization_barrier((x, total)) if len(kernel) > at_once else (x, total)

    # A depthwise product fuses with its reads, and so stores none.
    at_once = _UNROLLED if patches.is_depthwise(kernel) else _TAPS * window.stride
    for j in range(0, len(kernel), at_once):
        x, total = jax.checkpoint(add_taps, static_argnums=3)(x, total, kernel[j : j + at_once], j)
    return total


def _looped(
    total: Array, x: Array, kernel: Array, reach: Reach, window: Window, precision: Any
) -> Array:
    @jax.checkpoint
    def add_taps(total: Array, block: tuple[Array, Array]) -> tuple[Array, None]:
        taps, steps = block
        inputs = gather(x, neighbours.at(reach, steps), repeats=at_once)
        return total + patches.product(inputs, taps, precision), None

    at_once = min(_TAPS * window.stride, len(kernel))
    spare = -len(kernel) % at_once  # These taps are zero, and lie beyond every sequence.
    steps = pad_rows(jnp.asarray(window.steps), after=spare, value=np.iinfo(np.int32).max)
    blocks = in_blocks(pad_rows(kernel, after=spare), at_once), in_blocks(steps, at_once)
    return loops.scan(add_taps, total, blocks)[0]


@platform.transparent_kernel(cpu=cpu.block_by_block)
def convolve(x: Array, kernel: Array, reach: Reach, window: Window, precision: Any) -> Array:
    """`[N, G * D]` by a kernel `[K, D, G, F]` to `[G * F]` for each window, and a zero tail."""
    zeros = jnp.zeros((len(reach.slot), kernel.shape[2] * kernel.shape[3]), x.dtype)
    add_all_taps = _unrolled if len(kernel) <= _UNROLLED else _looped
    return where_rows(reach.used, add_all_taps(zeros, x, kernel, reach, window, precision))
