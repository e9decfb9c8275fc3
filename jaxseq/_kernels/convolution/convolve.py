"""Convolution, its transpose and its kernel's gradient, as one bilinear operation.

Each of the three factors `x`, `kernel` and `result` is a product of the other two. There are two
algorithms, `im2col` and `spaced`, and each factor takes the one that is faster for it. A GPU always
takes im2col, as cuDNN may choose FFT or Winograd transforms, which spread NaN to other sequences.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxseq._base.tracing import platform
from jaxseq._base.tracing.linear import bilinear
from jaxseq._base.tracing.transforms import auto_sharded
from jaxseq._kernels.convolution import cpu, tpu
from jaxseq._kernels.convolution.im2col import Im2col
from jaxseq._kernels.convolution.sliding_window import Convolution

_TAPS_PER_PRODUCT = 8  # Times the stride. Their patches take 8 times the memory of `x`.
_MAX_UNROLLED_TAPS = 32


@platform.kernel(cpu=cpu.in_cache_blocks)
def _by_im2col(*operands: Array, conv: Convolution, factor: str) -> Array:
    # A depthwise product fuses with its reads, and so stores no patches.
    taps = _MAX_UNROLLED_TAPS if conv.is_depthwise else _TAPS_PER_PRODUCT * conv.window.stride
    unroll = conv.taps <= _MAX_UNROLLED_TAPS
    blocks = Im2col(conv, conv.result[0], taps, unroll=unroll, by_slices=conv.only_shifts)
    return blocks.compute(factor, *operands)


# Serial, as `vmap` would make it a grouped convolution, whose gradient is 20 times as slow.
@platform.kernel(serial=cpu.spaced, tpu=tpu.spaced)
def _compute(*operands: Array, conv: Convolution, factor: str) -> Array:
    return _by_im2col(*operands, conv=conv, factor=factor)


def convolve(
    conv: Convolution,
    offsets: Array,
    new_offsets: Array,
    kernel: Array,
    *,
    x: Array | None = None,
    result: Array | None = None,
) -> Array:
    """Given `x`, the result. Given that, the transposed convolution. Either has a zero tail.

    `offsets` are those of `x`, and `new_offsets` those of the result.
    """
    shape, features = (conv.result, -1) if result is None else (conv.x, -2)
    if not (len(offsets) - 1 and math.prod(conv.x + conv.kernel + conv.result)):
        return jnp.zeros(shape, kernel.dtype)
    names = "x", "kernel", "result"
    kernels = [functools.partial(_compute, conv=conv, factor=name) for name in names]
    # The features come out sharded as the kernel's are.
    spec = [None] * (len(shape) - 1) + [jax.typeof(kernel).sharding.spec[features]]
    operands = [x, kernel, result], offsets, new_offsets
    return auto_sharded(functools.partial(bilinear, kernels), operands, spec)
