"""Keeping the embedding bag's looked-up rows out of memory on CPU."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import platform
from jaxseq._base.indexing import row_count, row_size
from jaxseq._base.transforms import Function
from jaxseq._kernels.cpu.scatter_add import in_chunks
from jaxseq._kernels.terms import Terms


def one_batch_at_a_time(kernel: Function) -> Function:
    """A lookup under `vmap` would be stored instead of fused, so `vmap` becomes a loop."""
    return platform.kernel(serial=kernel)(kernel)


def in_cache(terms: Terms) -> Array:
    """Computes terms that each reduce looked-up rows, a chunk at a time."""

    def fill(result: Array, start: Any, size: int) -> Array:
        each = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), terms.each)
        return lax.dynamic_update_slice_in_dim(result, terms.make(each), start, 0)

    zeros = jnp.zeros_like(jax.eval_shape(terms.make, terms.each))
    return in_chunks(row_count(terms.each), row_size(terms.make), fill, zeros)
