"""Keeping the embedding bag's looked-up rows out of memory on CPU."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base.indexing import row_size
from jaxseq._base.tracing import platform
from jaxseq._base.tracing.transforms import Function
from jaxseq._kernels.scatter.cpu import in_chunks
from jaxseq._kernels.scatter.updates import Updates


def sequential_vmap(kernel: Function) -> Function:
    """XLA would materialize a batched lookup instead of fusing it, so `vmap` becomes a loop."""
    return platform.kernel(serial=kernel)(kernel)


def evaluate_in_chunks(rows: Updates) -> Array:
    """For rows that each reduce looked-up rows, which then stay in cache."""

    def write(result: Array, start: Any, args: Any) -> Array:
        return lax.dynamic_update_slice_in_dim(result, rows.fn(args), start, 0)

    zeros = jnp.zeros_like(jax.eval_shape(rows.fn, rows.args))
    width = row_size(rows.fn)  # The leaves of `fn` are the tables that it reads.
    return in_chunks(write, zeros, rows.args, width)
