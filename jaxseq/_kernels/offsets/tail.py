"""Keeping the tail out of the gradients of a user's function."""

import math
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import where_rows
from jaxseq._base.jaxprs.callables import TracedFunction
from jaxseq._base.tracing.transforms import varying_axes
from jaxseq._kernels.barrier import materialize_if_large


def fill_tail(x: Array, used: Array) -> Array:
    """Replaces the tail by the first slot, on which the caller's function is known to be finite.

    No constant would do: a zero gradient times an infinite derivative there is NaN.
    """
    if len(x) == 0 or not dtypes.is_numeric(x.dtype):
        return x
    # With no slot in use: distinct values in (0, 1), where few functions are singular.
    fallback = np.linspace(0.25, 0.75, math.prod(x.shape[1:])).reshape(x.shape[1:])
    filler = jnp.where(used[0], lax.stop_gradient(x[0]), fallback.astype(x.dtype))
    # Fused with what computes `x`, the first slot is computed again for every other, unvectorized.
    return where_rows(used, x, materialize_if_large(filler, x))


def freeze_if_unused(program: TracedFunction, used: Array) -> TracedFunction:
    """Stops the gradient to the weights when no slot is in use, whatever the filler did."""
    if len(used) == 0:
        return program

    def gate(weight: Array) -> Array:
        # Selecting on a per-device flag would change the type of a replicated weight.
        if dtypes.is_inexact(weight.dtype) and varying_axes(used) <= varying_axes(weight):
            return jnp.where(used[0], weight, lax.stop_gradient(weight))
        return weight

    return cast(TracedFunction, jax.tree.map(gate, program))
