"""Recurrences on a TPU, where a gather costs by the row, however wide that is."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base.indexing import row_size
from jaxseq._base.tracing import platform


def _has_many_inputs(cell: Any, init: Any, buffers: Any, xs: Any, *_: Any) -> bool:
    """As a gradient or CTC has. Concatenating them saves a gather of each in every step."""
    leaves = jax.tree.leaves(xs)
    return len(leaves) > 2 and all(x.dtype in (jnp.float32, bool) for x in leaves)


def with_concatenated_inputs(run: Callable[..., Any]) -> Callable[..., Any]:
    """Makes the loop `run` gather one row of inputs for each step."""

    @platform.only_if(_has_many_inputs)
    def variant(cell: Any, init: Any, buffers: Any, xs: Any, *rest: Any) -> Any:
        leaves, structure = jax.tree.flatten(xs)
        flat = [x.reshape(len(x), row_size(x)).astype(jnp.float32) for x in leaves]
        joined = jnp.concatenate(flat, 1)

        def split_cell(carry: Any, rows: Array) -> Any:
            parts = jnp.split(rows, np.cumsum(list(map(row_size, leaves)))[:-1], 1)
            pairs = zip(leaves, parts, strict=True)
            inputs = [y.reshape(len(y), *x.shape[1:]).astype(x.dtype) for x, y in pairs]
            return cell(carry, jax.tree.unflatten(structure, inputs))

        return run(split_cell, init, buffers, joined, *rest)

    return variant
