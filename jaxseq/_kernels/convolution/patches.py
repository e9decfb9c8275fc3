"""The matrix product of im2col patches with a grouped kernel."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxseq._base.indexing import from_blocks


def is_depthwise(kernel: Array | jax.ShapeDtypeStruct) -> bool:
    return bool(kernel.shape[1] == 1 < kernel.shape[2])


def product(patches: Array, kernel: Array, precision: Any) -> Array:
    """`[M, K, G * D]` by `[K, D, G, F]` to `[M, G * F]`, group by group."""
    rows, (taps, inputs, groups, outputs) = len(patches), kernel.shape
    if groups == 1:
        flat = patches.reshape(rows, taps * inputs)
        return jnp.dot(flat, from_blocks(kernel[:, :, 0]), precision=precision)
    if is_depthwise(kernel):  # As a stack of matrix products, each would have a single column.
        result = (patches[..., None] * kernel[None, :, 0]).sum(1, kernel.dtype)
    else:
        split = patches.reshape(rows, taps, groups, inputs)
        result = jnp.einsum("mkgd,kdgf->mgf", split, kernel, precision=precision)
    return result.reshape(rows, groups * outputs)
