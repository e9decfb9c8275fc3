"""Grouped matrix products by `lax.ragged_dot`, which is native on a TPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import iota, where_rows
from jaxseq._base.tracing import loops, platform
from jaxseq._kernels.rearrange import ranges

_Product = Callable[..., Array]


def _mask_tail(x: Array, sizes: Array) -> Array:
    return where_rows(iota(len(x)) < sizes.sum(dtype=np.int32), x)


def matmul(x: Array, w: Array, sizes: Array, *, axis: int, precision: Any) -> Array:
    """`[N, X]` times `axis` of each group's matrix."""
    axes = lax.RaggedDotDimensionNumbers((([1], [1 + axis]), ([], [])), [0], [0])
    return _mask_tail(lax.ragged_dot_general(x, w, sizes, axes, precision, np.float32), sizes)


def gram(a: Array, b: Array, sizes: Array, *, precision: Any) -> Array:
    axes = lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
    return where_rows(sizes > 0, lax.ragged_dot_general(a, b, sizes, axes, precision, np.float32))


def _is_native(a: Array, b: Array, offsets: Array, *, precision: Any, **_: Any) -> bool:
    if dtypes.is_algorithm(precision):  # `ragged_dot` would drop it.
        return False
    return a.dtype in (np.float32, jnp.bfloat16) and min(a.size, b.size, len(offsets) - 1) > 0


def with_nan_isolation(native: _Product, tiled: _Product) -> _Product:
    """`ragged_dot` may multiply another group's numbers by zero, so it never sees NaN or inf.

    The results that they reach are not finite either, and come from the loop, which is rarely run.
    """

    @platform.only_if(_is_native)
    def variant(a: Array, b: Array, offsets: Array, **options: Any) -> Array:
        sizes = ranges.readable(offsets, len(a))[1]
        a, b = (_mask_tail(x, sizes) if x.ndim == 2 else x for x in (a, b))
        # JAX has a rule for only some ways to map `ragged_dot`.
        product = jax.custom_batching.sequential_vmap(functools.partial(native, **options))
        finite = (jnp.where(jnp.isfinite(x), x, 0) for x in (a, b))
        result: Array = product(*finite, sizes).astype(a.dtype)

        def patched() -> Array:
            exact = tiled(a, b, offsets, **options)
            return jnp.where(jnp.isfinite(exact), result, exact)

        return loops.cond(~(jnp.isfinite(a).all() & jnp.isfinite(b).all()), patched, lambda: result)

    return variant
