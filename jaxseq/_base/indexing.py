"""Row-wise primitives with explicit out-of-range behaviour, on which the kernels are written."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base.tracing.linear import opaque
from jaxseq._base.tracing.transforms import Tree, vary_like

Index = TypeVar("Index", Array, np.ndarray)

# From this many elements on, moving a row costs more than handling its index.
WIDE = 8


def iota(size: int) -> Array:
    return lax.iota(jnp.int32, size)


def max_blocks(capacity: int, batch: int, size: int) -> int:
    """A bound on the blocks of `size` rows, if each sequence pads its last with up to size - 1."""
    return min(capacity, (capacity + batch * (size - 1)) // size)


def ceil_div(size: Array, block: int) -> Array:
    """How many blocks cover `size`; none if it is negative. It cannot overflow."""
    return jnp.where(size > 0, lax.div(size - 1, np.int32(block)) + 1, 0)


def row_count(tree: Any) -> int:
    """The length of the leading axis that all leaves share."""
    return len(jax.tree.leaves(tree)[0])


def row_size(tree: Any) -> int:
    """The number of elements in one row of every leaf."""
    return sum(math.prod(x.shape[1:]) for x in jax.tree.leaves(tree))


def unsqueeze_to(x: Index, ndim: int) -> Index:
    """Appends unit axes to `x`, so that it lines up with the leading axes of an `ndim` array."""
    return x.reshape(x.shape + (1,) * (ndim - x.ndim))


def where_rows(keep: Array, x: Array, other: Any = 0) -> Array:
    """Selects `x` where `keep`, which covers its leading axes, and `other` elsewhere."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        other = jnp.zeros((), x.dtype)
    else:
        other = other.astype(x.dtype) if isinstance(other, Array) else np.asarray(other, x.dtype)
    return jnp.where(unsqueeze_to(keep, x.ndim), x, other)


def batched_like(x: Array, rows: Array) -> Array:
    """`x`, batched by every `vmap` that batches the `[N]` array `rows`. XLA removes this.

    JAX cannot gather from an unmapped array by indices that are mapped over an explicit mesh axis.
    """
    return where_rows(rows.astype(bool) | True, x)


def pad_rows(x: Array, before: int = 0, after: int = 0, value: Any = 0) -> Array:
    """Adds rows of `value` at either end, or removes rows where the number is negative."""
    edges = [(before, after, 0)] + [(0, 0, 0)] * (x.ndim - 1)
    return lax.pad(x, np.asarray(value, x.dtype), edges)


def to_blocks(x: Array, width: int) -> Array:
    """`[M * width, ...]` as `[M, width, ...]`."""
    return x.reshape(len(x) // width, width, *x.shape[1:])


def from_blocks(x: Array) -> Array:
    """Merges the two leading axes."""
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])


@functools.partial(jax.jit, inline=True)
def _take(x: Array, index: Array) -> Array:
    if x.shape[0] == 0:
        return vary_like(jnp.zeros(index.shape + x.shape[1:], x.dtype), x, index)
    index = lax.clamp(np.int32(0), index, np.int32(len(x) - 1))
    return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def take_rows(tree: Tree, index: Array) -> Tree:
    """`x[index]` of every leaf. Out-of-range rows are unspecified, so the caller masks them."""
    return cast(Tree, jax.tree.map(lambda x: _take(x, index), tree))


def slice_rows(x: Array, first: Array | int, count: int) -> Array:
    """`x[first : first + count]`, with `first` clamped so that the slice fits."""
    return lax.dynamic_slice_in_dim(x, first, count, allow_negative_indices=False)


def set_rows(x: Array, rows: Array, first: Array | int) -> Array:
    """`x` with `rows` where `slice_rows` would read them."""
    return lax.dynamic_update_slice_in_dim(x, rows, first, 0, allow_negative_indices=False)


def get_row(x: Array, index: Array) -> Array:
    """Returns `x[index]` for one index, as a slice. Out of range it is unspecified."""
    index = lax.clamp(np.int32(0), index, np.int32(len(x) - 1))
    return slice_rows(x, index, 1).squeeze(0)


def select_row(x: Array, index: Array) -> Array:
    """`x[index]` of a short array, by a one-hot sum and so with no gather. Not for bool."""
    return where_rows(iota(len(x)) == index, x).sum(0, x.dtype)


@functools.cache
def _scatter(how: str, ordered: bool, unique: bool) -> Callable[..., Array]:
    def scatter(x: Array, rows: Array, *index: Array) -> Any:
        promises = {"indices_are_sorted": ordered, "unique_indices": unique}
        method = getattr(x.at[index], how)
        return method(rows, mode="drop", wrap_negative_indices=False, **promises)

    return jax.jit(scatter)


def put_rows(
    x: Array,
    index: Array | tuple[Array, ...],
    rows: Any,
    how: str = "set",
    *,
    ordered: bool = False,
    unique: bool = False,
) -> Array:
    """`x.at[index].<how>(rows)`, dropping out-of-range rows, negative too. Not differentiable.

    `ordered` promises that `index` never decreases, and `unique` that no row is written twice.
    """
    if x.shape[0] == 0:
        return x
    rows = rows if isinstance(rows, Array) else np.asarray(rows, x.dtype)
    # Opaque, or checkify's index checks would report the rows that are dropped on purpose.
    return opaque(_scatter(how, ordered, unique), x, rows, *jax.tree.leaves(index))


def in_range(index: Index, stop: int | Index) -> Index:
    return (index >= 0) & (index < stop)


def any_true(flags: Array) -> Array:
    """`jnp.any` of a vector. On CPU a reduction of booleans takes 0.25 s to compile."""
    return flags.astype(jnp.float32).sum() > 0


def first_true(flags: Array) -> Array:
    """The index of the first true flag of a short vector, or its length.

    XLA on CPU compiles an `argmax` as one kernel, and a `min` or a sum as three.
    """
    return lax.argmax(jnp.pad(flags.astype(jnp.int32), (0, 1), constant_values=1), 0, np.int32)


def reduce_pairwise(combine: Callable[[Array, Array], Array], terms: Sequence[Array]) -> Array:
    """Reduces `terms` as a binary tree. Unlike a `reduce`, this fuses with its inputs."""
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    return combine(reduce_pairwise(combine, terms[:half]), reduce_pairwise(combine, terms[half:]))


def vmap_features(fn: Callable[[Array], Array], keys: Array) -> Array:
    """Applies a function of one `[N]` column to every column of `[N, ...]`."""
    if keys.ndim == 1:
        return fn(keys)
    return jax.vmap(lambda column: vmap_features(fn, column), 1, 1)(keys)
