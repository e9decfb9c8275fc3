"""Checking the arguments that ops share, and reading concrete ones on the host."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxseq._base import checks, coerce
from jaxseq._core.levels import common_levels
from jaxseq._core.ragged import Ragged, unpack, unpack_together
from jaxseq._kernels.offsets import Levels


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


def unpack_tree(tree: Any, name: str) -> tuple[Any, Levels]:
    """Like `unpack`, for a pytree of batches with equal offsets."""
    if isinstance(tree, Ragged):
        return unpack(tree, name)
    coerce.leaf_types(tree, name)
    paths, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda x: isinstance(x, Ragged))
    if not paths:
        raise TypeError(f"{name} must hold at least one Ragged, got {tree!r}.")
    names = [name + jax.tree_util.keystr(path) for path, _ in paths]
    values, levels = unpack_together([leaf for _, leaf in paths], names)
    return jax.tree.unflatten(structure, values), levels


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
    values, theirs = unpack(x, name)
    if len(theirs) != len(levels) - 1:
        raise TypeError(
            f"{name} must have one row for each sequence: an array, or a Ragged one level less "
            f"deep than the batch. Got a Ragged of {len(theirs)} levels for one of {len(levels)}."
        )
    capacities = (len(levels[-1]) - 1, len(values))
    outer = common_levels(levels[:-1], theirs, capacities, f"The outer levels and {name}")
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


def host_lengths(levels: Levels) -> np.ndarray | None:
    """The lengths of the innermost sequences in use as a NumPy array, or None while traced."""
    count, lengths = len(levels[0]) - 1, None
    for level in levels:
        host = checks.concrete(level)
        if host is None:
            return None
        lengths, count = host[1 : count + 1] - host[:count], int(host[count])
    return lengths


def host_values(values: Array, levels: Levels) -> np.ndarray | None:
    """The values in use as a NumPy array, or None while they or the offsets are traced."""
    host, lengths = checks.concrete(values), host_lengths(levels)
    return None if host is None or lengths is None else host[: lengths.sum()]
