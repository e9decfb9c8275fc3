"""A convolution that stops at the ends of each sequence, with no `[N, K, D]` array.

It never calls `lax.conv`, whose transforms on a GPU may spread a NaN to distant slots.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import platform
from jaxseq._base.indexing import where_rows
from jaxseq._kernels import neighbours, patches
from jaxseq._kernels.cpu import convolution as cpu
from jaxseq._kernels.gather_scatter import gather
from jaxseq._kernels.neighbours import Reach, Window

_TAPS = 8  # In each product, times the stride: their inputs take 8 times the room of `x`.


@platform.transparent_kernel(cpu=cpu.block_by_block)
def convolve(x: Array, kernel: Array, reach: Reach, window: Window, precision: Any) -> Array:
    """`[N, G * D]` by a kernel `[K, D, G, F]` to `[G * F]` for each window, and a zero tail."""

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
    at_once = max(len(kernel), 1) if patches.is_depthwise(kernel) else _TAPS * window.stride
    total = jnp.zeros((len(reach.slot), kernel.shape[2] * kernel.shape[3]), x.dtype)
    for j in range(0, len(kernel), at_once):
        x, total = jax.checkpoint(add_taps, static_argnums=3)(x, total, kernel[j : j + at_once], j)
    return where_rows(reach.used, total)
