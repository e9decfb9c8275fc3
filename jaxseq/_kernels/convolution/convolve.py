"""Convolution by im2col on a few taps at a time, so that no `[N, K, D]` array is stored.

    out[m] = Σ_j x[anchor[m] + j * dilation - left] @ kernel[j], over the taps within m's sequence.

It never calls `lax.conv`, whose FFT or Winograd transforms on a GPU may spread a NaN to other
sequences.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base.indexing import pad_rows, to_blocks, where_rows
from jaxseq._base.tracing import loops, platform
from jaxseq._kernels.convolution import cpu, patches, sliding_window
from jaxseq._kernels.convolution.sliding_window import Anchors, Window
from jaxseq._kernels.scatter.gather_scatter import gather

_TAPS_PER_PRODUCT = 8  # Times the stride. Their patches take 8 times the memory of `x`.
_MAX_UNROLLED = 32  # More taps than this go through a loop, so that compile time has a bound.


def _unrolled(
    total: Array, x: Array, kernel: Array, anchors: Anchors, window: Window, precision: Any
) -> Array:
    def add_taps(x: Array, total: Array, taps: Array, first: int) -> Any:
        tap_offsets = window.tap_offsets[first : first + len(taps)]
        if window.keeps_lengths:
            inputs = jnp.stack(
                [sliding_window.shifted(x, anchors, step) for step in tap_offsets.tolist()], 1
            )
        else:
            inputs = gather(
                x, sliding_window.tap_slots(anchors, tap_offsets), repeats=len(tap_offsets)
            )
        total += patches.product(inputs, taps, precision)
        # Each product waits for the one before, in the gradient too, so they share one buffer.
        return (
            lax.optimization_barrier((x, total)) if len(kernel) > taps_per_product else (x, total)
        )

    # A depthwise product fuses with its reads, and so stores no patches.
    taps_per_product = (
        _MAX_UNROLLED if patches.is_depthwise(kernel) else _TAPS_PER_PRODUCT * window.stride
    )
    for j in range(0, len(kernel), taps_per_product):
        # With `static_argnums`, JAX's cache would keep the tracers that `add_taps` closes over.
        step = jax.checkpoint(functools.partial(add_taps, first=j))
        x, total = step(x, total, kernel[j : j + taps_per_product])
    return total


def _looped(
    total: Array, x: Array, kernel: Array, anchors: Anchors, window: Window, precision: Any
) -> Array:
    @jax.checkpoint
    def add_taps(total: Array, block: tuple[Array, Array]) -> tuple[Array, None]:
        taps, tap_offsets = block
        inputs = gather(x, sliding_window.tap_slots(anchors, tap_offsets), repeats=taps_per_product)
        return total + patches.product(inputs, taps, precision), None

    taps_per_product = min(_TAPS_PER_PRODUCT * window.stride, len(kernel))
    padding = -len(kernel) % taps_per_product  # These taps are zero, and lie beyond every sequence.
    tap_offsets = pad_rows(
        jnp.asarray(window.tap_offsets), after=padding, value=np.iinfo(np.int32).max
    )
    blocks = (
        to_blocks(pad_rows(kernel, after=padding), taps_per_product),
        to_blocks(tap_offsets, taps_per_product),
    )
    return loops.scan(add_taps, total, blocks)[0]


@platform.traced_kernel(cpu=cpu.convolve_in_blocks)
def convolve(x: Array, kernel: Array, anchors: Anchors, window: Window, precision: Any) -> Array:
    """`[N, G * D]` by a kernel `[K, D, G, F]` to `[G * F]` for each window, and a zero tail."""
    zeros = jnp.zeros((len(anchors.slot), kernel.shape[2] * kernel.shape[3]), x.dtype)
    add_all_taps = _unrolled if len(kernel) <= _MAX_UNROLLED else _looped
    return where_rows(anchors.used, add_all_taps(zeros, x, kernel, anchors, window, precision))
