"""Convolution on CPU, where a loop over the taps is free, and compiles one product."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxseq._base import loops
from jaxseq._base.indexing import iota
from jaxseq._kernels import neighbours
from jaxseq._kernels.gather_scatter import gather


def tap_by_tap(
    x: Array, kernel: Array, reach: neighbours.Reach, start: int, precision: Any
) -> Array:
    @jax.checkpoint  # Or the gradient would store every tap's input.
    def add_tap(total: Array, tap: tuple[Array, Array]) -> tuple[Array, None]:
        shifted = gather(x, neighbours.at(reach, tap[1]), repeats=1)
        return total + jnp.dot(shifted, tap[0], precision=precision), None

    total = jnp.zeros((len(x), kernel.shape[2]), x.dtype)
    return loops.scan(add_tap, total, (kernel, start + iota(len(kernel))))[0]
