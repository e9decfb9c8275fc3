"""A convolution that stops at the ends of each sequence, with no `[N, K, D]` array."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import platform
from jaxseq._base.indexing import from_blocks, pad_rows, where_rows
from jaxseq._kernels import neighbours
from jaxseq._kernels.cpu import convolution as cpu

_TAPS = 8  # In each product. Their inputs are stored side by side.


@platform.transparent_kernel(cpu=cpu.tap_by_tap)
def convolve(x: Array, kernel: Array, reach: neighbours.Reach, start: int, precision: Any) -> Array:
    """`out[t] = sum(x[t + start + j] @ kernel[j])`. Each tap reads a contiguous slice of `x`."""

    def shifted(x: Array, step: int) -> Array:
        moved = pad_rows(x, -step, step) if abs(step) < len(x) else jnp.zeros_like(x)
        return where_rows(neighbours.at(reach, step) >= 0, moved)

    def add_taps(x: Array, total: Array, taps: Array, first: int) -> Any:
        inputs = jnp.concatenate([shifted(x, first + j) for j in range(len(taps))], 1)
        total += jnp.dot(inputs, from_blocks(taps), precision=precision)
        # Each product waits for the one before, in the gradient too, so they share one buffer.
        return lax.optimization_barrier((x, total)) if len(kernel) > _TAPS else (x, total)

    total = jnp.zeros((len(x), kernel.shape[2]), x.dtype)
    for j in range(0, len(kernel), _TAPS):
        step = jax.checkpoint(add_taps, static_argnums=3)
        x, total = step(x, total, kernel[j : j + _TAPS], start + j)
    return total
