"""Convolution on CPU: XLA's own where that is fast, and else cache-blocked im2col."""

import math

from jax import Array

from jaxseq._base.tracing import platform
from jaxseq._kernels.barrier.cpu import barrier_if_large
from jaxseq._kernels.convolution.im2col import Im2col
from jaxseq._kernels.convolution.sliding_window import Convolution
from jaxseq._kernels.convolution.spaced import Spaced, suits

_BLOCK_ELEMENTS = 2**18  # Numbers that a block reads and writes.
_MAX_CONTRACTION = 2048  # A product gains nothing from a longer sum.
_MIN_GROUP = 16  # XLA convolves one group after another, which is slow with fewer channels in each.


def in_cache_blocks(*operands: Array, conv: Convolution, factor: str) -> Array:
    inputs, outputs = conv.x[-1], conv.result[-1]
    # A depthwise kernel takes one tap at a time, which fuses with its gather.
    taps = 1 if conv.is_depthwise else min(max(_MAX_CONTRACTION // inputs, 1), conv.taps)
    # Every product repacks the kernel, which enough rows make up for.
    rows = max(_BLOCK_ELEMENTS // (taps * inputs + outputs), 2 * outputs // conv.groups, 8)
    windows = -(-rows // math.prod(conv.result[1:-1]))
    return Im2col(conv, windows, taps, barrier=barrier_if_large).compute(factor, *operands)


def _beats_im2col(*operands: Array, conv: Convolution, factor: str) -> bool:
    """XLA's convolution stores no patches, but has slow cases, and costs two copies here."""
    if conv.groups > 1 and (factor == "kernel" or conv.kernel[-2] < _MIN_GROUP):
        return False
    if conv.dense_window is None:
        # With a stride, XLA's gradients are twice as slow on one long sequence as on a batch.
        is_fast = {"result": True, "x": conv.is_polyphase, "kernel": False}
        if conv.window.stride > 1 and not is_fast[factor]:
            return False
        if conv.taps * conv.x[-1] < conv.result[-1]:  # Copying the result would cost more.
            return False
    return suits(*operands, conv=conv)


@platform.only_if(_beats_im2col)
def spaced(a: Array, b: Array, *offsets: Array, conv: Convolution, factor: str) -> Array:
    return Spaced(conv, *offsets).compute(factor, a, b)
