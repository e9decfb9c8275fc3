"""Checking the arguments that ops share, and reading concrete ones on the host."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any, cast

import jax
import numpy as np
from jax import Array

from jaxseq._base import checks, coerce, dtypes, host_arrays, narrowing
from jaxseq._base.tracing.transforms import PyTree, Tree
from jaxseq._core.concrete import host_lengths, host_values, is_empty
from jaxseq._core.levels import common_levels
from jaxseq._core.ragged import Ragged, is_batch, unpack, unpack_together
from jaxseq._kernels.offsets import offset_math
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


def is_array_or_batch(x: Any) -> bool:
    """For `is_leaf`. A list or tuple of numbers, however nested, is one array."""
    if type(x) in (list, tuple):
        kinds = host_arrays.leaf_types(x, "An argument")
        scalars = numbers.Number | np.generic | str | None  # The last two, for a clear error.
        return kinds != {type(None)} and bool(kinds) and all(issubclass(k, scalars) for k in kinds)
    return isinstance(x, Ragged)


def named_leaves(
    tree: PyTree, name: str, is_leaf: Callable[[Any], bool] = is_batch
) -> tuple[dict[str, Any], Any]:
    """The batches and other leaves of a pytree, by their names for an error, and its structure."""
    if isinstance(tree, Ragged):
        return {name: tree}, _LEAF
    host_arrays.leaf_types(tree, name)
    paths, structure = jax.tree.flatten_with_path(tree, is_leaf)
    if not paths:
        raise TypeError(f"{name} must hold at least one Ragged, got {tree!r}.")
    return {name + jax.tree_util.keystr(path): leaf for path, leaf in paths}, structure


def unpack_tree(tree: Any, name: str) -> tuple[Any, Levels]:
    """Like `unpack`, for a pytree of batches with equal offsets."""
    leaves, structure = named_leaves(tree, name)
    values, levels = unpack_together(list(leaves.values()), list(leaves))
    return jax.tree.unflatten(structure, values), levels


def each_batch(
    fn: Callable[..., Any],
    tree: Tree,
    name: str,
    *others: tuple[PyTree, str],
    is_leaf: Callable[[Any], bool] = is_batch,
    **options: Any,
) -> Tree:
    """Applies `fn(batch, its name, **options)` to a batch, or to each in a pytree.

    Each of `others` is a pytree of the same structure, with its name, whose batch and name follow.
    If `tree` is a dict, an option may be one too. For an absent key, `fn` has its default.
    """
    leaves, structure = named_leaves(tree, name, is_leaf)
    rows = [[x, key] for key, x in leaves.items()]
    for other, other_name in others:
        more, other_structure = named_leaves(other, other_name, is_leaf)
        if other_structure != structure:
            raise ValueError(
                f"{name} and {other_name} must have the same structure, but they hold "
                f"{list(leaves)} and {list(more)}."
            )
        for row, (key, x) in zip(rows, more.items(), strict=True):
            row += x, key
    own: dict[str, dict[str, Any]] = {key: {} for key in leaves}
    for option, value in options.items():
        given = dict.fromkeys(leaves, value)
        if isinstance(value, Mapping):
            given = {f"{name}[{key!r}]": x for key, x in value.items()}
        for key, x in given.items():
            if key not in own:
                raise ValueError(f"{option} has an entry for {key}, but {name} holds {list(own)}.")
            own[key][option] = x
    return cast(Tree, jax.tree.unflatten(structure, [fn(*row, **own[row[1]]) for row in rows]))


def each_array(
    fn: Callable[..., Any], tree: PyTree, name: str, rows: int | None = None, **options: Any
) -> PyTree:
    """`each_batch` for arrays. A list of items of one shape is one array, if it has `rows`."""
    is_rows = type(tree) is list and all(hasattr(x, "__array__") and not is_batch(x) for x in tree)
    if is_rows and len({np.shape(x) for x in tree}) <= 1 and rows in (None, len(tree)):
        return fn(tree, name, **options)
    if not jax.tree.leaves(tree, is_array_or_batch):
        return fn(tree, name, **options)
    return each_batch(fn, tree, name, is_leaf=is_array_or_batch, **options)


def unzip(pairs: PyTree, like: PyTree) -> tuple[Any, Any]:
    """Turns the pair that `each_batch` has given for each batch of `like` into two pytrees."""
    first, second = (
        jax.tree.map(lambda _, pair: pair[i], like, pairs, is_leaf=is_batch)  # noqa: B023
        for i in (0, 1)
    )
    return first, second


def as_index_values(values: Array, levels: Levels, name: str, ndim: int | None = None) -> Array:
    """A batch's values as int32 indices."""
    if values.dtype.kind not in "iu" and is_empty(values, levels):
        values = cast(Array, np.zeros(values.shape, np.int32))
    return coerce.as_indices(values, name, ndim)


def check_common_dtype(batches: Mapping[str, Ragged[Any]]) -> None:
    """Raises unless the concrete values of these batches fit the dtype that they promote to."""
    if len({r.dtype for r in batches.values()}) == 1:
        return
    common = dtypes.promote(*(r.flat_values for r in batches.values()))
    for name, r in batches.items():
        if (host := host_values(*unpack(r, name))) is not None:
            narrowing.cast_exactly(host, common, name)
            narrowing.check_rounding([host], common, name)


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


def as_mask(
    given: Any, mask: str, slots: int, levels: Levels, name: str
) -> tuple[Array, Levels, int]:
    """Checks the `mask` for a batch of `slots`: an array, or a batch that may be less deep.

    Returns the flags, the levels of the batch, and the level that the mask applies to.
    """
    flags, other_levels = (
        unpack(given, mask) if is_batch(given) else (coerce.as_array(given, mask), levels)
    )
    at = min(len(other_levels), len(levels)) - 1
    capacity = offset_math.capacities(levels, slots)[at]
    if flags.dtype != bool and is_empty(flags, other_levels):
        flags = coerce.as_array(np.zeros(flags.shape, bool), mask)
    if flags.dtype != bool:
        raise TypeError(
            f"{mask} must be bool, got dtype {flags.dtype}. Compare it, as in {mask} != 0; to "
            "read at positions use gather or take_along."
        )
    if flags.shape != (capacity,):
        raise ValueError(
            f"{mask} must have one bool for each of the {capacity} slots, got shape {flags.shape}."
        )
    shared = common_levels(
        levels[: at + 1], other_levels, (capacity, capacity), f"{name} and {mask}"
    )
    return coerce.as_array(flags, mask), (*shared, *levels[at + 1 :]), at
