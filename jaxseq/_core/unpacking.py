"""Checking the arguments that ops share, and reading concrete ones on the host."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks, coerce, dtypes, host_arrays, narrowing
from jaxseq._base.tracing.transforms import PyTree, Tree
from jaxseq._core import bucketing
from jaxseq._core.bucketing import Rows
from jaxseq._core.concrete import host_lengths, host_values, is_empty
from jaxseq._core.levels import common_levels
from jaxseq._core.ragged import Ragged, unpack, unpack_together
from jaxseq._kernels.offsets.offset_math import Levels

_LEAF = jax.tree.structure(0)


def unpack_real(r: Any) -> tuple[Array, Levels]:
    """Like `unpack`, for an op that orders values."""
    values, levels = unpack(r, "r")
    checks.check_real(values.dtype, "r")
    return values, levels


def unpack_flat(r: Any, name: str, op: str) -> tuple[Array, Array]:
    """Like `unpack`, for an op that refuses nested input."""
    values, levels = unpack(r, name)
    refuse_nested(levels, name, op)
    return values, levels[0]


def named_leaves(tree: PyTree, name: str) -> tuple[dict[str, Any], Any]:
    """The batches and other leaves of a pytree, by their names for an error, and its structure."""
    if isinstance(tree, Ragged):
        return {name: tree}, _LEAF
    host_arrays.leaf_types(tree, name)
    paths, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda x: isinstance(x, Ragged))
    if not paths:
        raise TypeError(f"{name} must hold at least one Ragged, got {tree!r}.")
    return {name + jax.tree_util.keystr(path): leaf for path, leaf in paths}, structure


def unpack_tree(tree: Any, name: str) -> tuple[Any, Levels]:
    """Like `unpack`, for a pytree of batches with equal offsets."""
    leaves, structure = named_leaves(tree, name)
    values, levels = unpack_together(list(leaves.values()), list(leaves))
    return jax.tree.unflatten(structure, values), levels


def each_batch(fn: Callable[[Any, str], Any], tree: Tree, name: str) -> Tree:
    """Applies `fn(batch, its name)` to a batch, or to all in a pytree."""
    leaves, structure = named_leaves(tree, name)
    return cast(Tree, jax.tree.unflatten(structure, [fn(x, key) for key, x in leaves.items()]))


def as_index_values(values: Array, levels: Levels, name: str, ndim: int | None = None) -> Array:
    """A batch's values as int32 indices."""
    if values.dtype.kind not in "iu" and is_empty(values, levels):
        values = jnp.zeros_like(values, np.int32)
    return coerce.as_indices(values, name, ndim)


def in_common_dtype(xs: Sequence[Array], levels: Sequence[Levels], names: Sequence[str]) -> Any:
    """Casts the values of several batches to one dtype, in which concrete ones must fit."""
    if len({x.dtype for x in xs}) == 1:
        return xs
    common = dtypes.promote(*xs)
    hosts = dict(zip(names, map(host_values, xs, levels), strict=True))
    known = {name: host for name, host in hosts.items() if host is not None}
    for name, host in known.items():
        narrowing.cast_exactly(host, common, name)
        narrowing.check_rounding([host], common, name)
    # A small batch is cast on the host, where a new size compiles nothing.
    with np.errstate(all="ignore"):  # The tail may hold anything.
        return [(np.asarray(x) if bucketing.applies(Rows(x)) else x).astype(common) for x in xs]


def refuse_nested(levels: Levels, name: str, op: str) -> None:
    if len(levels) > 1:
        raise ValueError(
            f"{op} does not take nested batches, but {name} has {len(levels)} levels. "
            f"Apply it to {name}.values, or pool the inner level first."
        )


def one_per_sequence(x: Any, levels: Levels, name: str) -> tuple[Any, Levels]:
    """Unwraps an argument with a row for each innermost sequence, such as a pooled nested batch."""
    if not isinstance(x, Ragged):
        return x, levels
    values, other_levels = unpack(x, name)
    if len(other_levels) != len(levels) - 1:
        raise TypeError(
            f"{name} must have one row for each sequence: an array, or a Ragged one level less "
            f"deep than the batch. Got {len(other_levels)} levels for a batch of {len(levels)}."
        )
    capacities = (len(levels[-1]) - 1, len(values))
    outer = common_levels(levels[:-1], other_levels, capacities, f"The outer levels and {name}")
    return values, (*outer, levels[-1])


def counts_per_sequence(x: Any, levels: Levels, name: str) -> tuple[Array, Levels]:
    """Checks a non-negative scalar, or one such number for each innermost sequence."""
    x, levels = one_per_sequence(x, levels, name)
    counts, batch = coerce.as_indices(x, name), len(levels[-1]) - 1
    if counts.shape not in ((), (batch,)):
        raise ValueError(
            f"{name} must be a scalar or have one entry for each of the {batch} sequences, "
            f"got shape {counts.shape}."
        )
    host = checks.concrete(counts)
    if host is not None and host.ndim and len(levels) > 1:  # Rows for an outer tail are inert.
        lengths = host_lengths(levels)
        host = None if lengths is None else host[: len(lengths)]
    if host is not None:
        checks.check_counts(host, name)
    return counts, levels


def axis_of_values(axis: Any, values: Array, levels: Levels, name: str) -> int:
    """Turns an axis of `r.shape` into one of the flat values, where 0 is within each sequence."""
    if axis is None:
        return 0
    number = checks.as_axis(axis, len(levels) + values.ndim, name) - len(levels)
    if number < 0:
        raise ValueError(
            f"axis {axis} of {name} runs across sequences, and a Ragged takes no axis before "
            f"{len(levels)}, which is within each. Use that, or to_padded."
        )
    return number
