"""Convolution on a TPU, where im2col would gather a row for every tap, unless it only shifts."""

import jax
from jax import Array

from jaxseq._base.tracing import platform
from jaxseq._kernels.convolution.sliding_window import Convolution
from jaxseq._kernels.convolution.spaced import Spaced, suits


def _saves_gathers(*operands: Array, conv: Convolution, factor: str) -> bool:
    # Under a sharded `vmap`, jax 0.10.2 gives `lax.conv` a wrong gradient for its kernel.
    is_right = jax.__version_info__ >= (0, 12, 2)
    return is_right and not conv.only_shifts and suits(*operands, conv=conv)


@platform.only_if(_saves_gathers)
def spaced(a: Array, b: Array, *offsets: Array, conv: Convolution, factor: str) -> Array:
    return Spaced(conv, *offsets).compute(factor, a, b)
