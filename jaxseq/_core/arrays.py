"""Row-wise primitives with explicit out-of-range behaviour, on which the kernels are written."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._core.primitives import opaque
from jaxseq._core.transforms import Tree, vary_like

# Below this many elements, the time to compile matters more than the time to run.
LARGE = 2**14
# From this many elements on, moving a row costs more than handling its index.
WIDE = 8


def iota(size: int) -> Array:
    return lax.iota(jnp.int32, size)


def per_row(x: Array, ndim: int) -> Array:
    """Appends unit axes to `x`, so that it lines up with the leading axes of an `ndim` array."""
    return x.reshape(x.shape + (1,) * (ndim - x.ndim))


def where_rows(keep: Array, x: Array, other: Any = 0) -> Array:
    """Selects `x` where `keep`, which covers its leading axes, and `other` elsewhere."""
    other = other.astype(x.dtype) if isinstance(other, Array) else np.asarray(other, x.dtype)
    return jnp.where(per_row(keep, x.ndim), x, other)


@functools.partial(jax.jit, inline=True)
def take_rows(x: Array, index: Array) -> Array:
    """Returns `x[index]`. Out-of-range rows are unspecified, so the caller masks them."""
    if x.shape[0] == 0:
        return vary_like(jnp.zeros(index.shape + x.shape[1:], x.dtype), x, index)
    index = lax.clamp(np.int32(0), index, np.int32(len(x) - 1))
    return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def row_at(x: Array, index: Array) -> Array:
    """Returns `x[index]` for one index, as a slice. Out of range it is unspecified."""
    index = lax.clamp(np.int32(0), index, np.int32(len(x) - 1))
    return lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)  # type: ignore[no-any-return]


@functools.cache
def _scatter(how: str) -> Callable[..., Array]:
    def scatter(x: Array, index: Array, rows: Array) -> Array:
        return getattr(x.at[index], how)(rows, mode="drop", wrap_negative_indices=False)  # type: ignore[no-any-return]

    return jax.jit(scatter)


def put_rows(x: Array, index: Array, rows: Any, how: str = "set") -> Array:
    """`x.at[index].<how>(rows)`, dropping out-of-range rows, negative too. Not differentiable."""
    if x.shape[0] == 0:
        return x
    # Opaque, or checkify's index checks would report the rows that are dropped on purpose.
    return opaque(
        _scatter(how), x, index, rows if isinstance(rows, Array) else np.asarray(rows, x.dtype)
    )


def within(index: Array, stop: Any) -> Array:
    return (index >= 0) & (index < stop)  # type: ignore[no-any-return]


def any_set(flags: Array) -> Array:
    """`jnp.any` of a vector. On CPU a reduction of booleans takes 0.25 s to compile."""
    return flags.astype(jnp.float32).sum() > 0


def fold(combine: Callable[[Array, Array], Array], terms: Sequence[Array]) -> Array:
    """Combines `terms` pairwise. XLA fuses this with its inputs, which a `reduce` would store."""
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    return combine(fold(combine, terms[:half]), fold(combine, terms[half:]))


def stored(tree: Tree) -> Tree:
    """Keeps XLA on CPU from fusing how `tree` is computed into the loops that read it.

    A fused gather stops such a loop from being vectorised. `optimization_barrier` alone will not
    do, as jax 0.10 drops it before fusing; the operands of a conditional are always stored.
    """

    def through_a_conditional(tree: Tree) -> Tree:
        always = lax.optimization_barrier(True)
        return lax.cond(always, lambda: tree, lambda: jax.tree.map(jnp.zeros_like, tree))  # type: ignore[no-any-return]

    if all(x.size < LARGE for x in jax.tree.leaves(tree)):
        return tree
    return lax.platform_dependent(tree, cpu=through_a_conditional, default=lambda tree: tree)  # type: ignore[no-any-return]
