"""Turns a kernel on one level of offsets into a compiled op on batches of any depth.

A kernel takes `(values, offsets, *arrays, **static)`. It sees the innermost level, where the
sequences in an outer level's tail are empty. The op takes `levels` in place of `offsets`.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from jaxseq._core import checks, offsets
from jaxseq._core.arrays import where_rows
from jaxseq._core.ragged import Ragged, common_levels, nest, unpack, unpack_together

Levels = Sequence[Array]


def _compile(run: Callable[..., Any], kernel: Callable[..., Any]) -> Callable[..., Any]:
    parameters = inspect.signature(kernel).parameters.values()
    run.__name__ = run.__qualname__ = kernel.__name__.lstrip("_")
    return jax.jit(run, static_argnames=[p.name for p in parameters if p.kind is p.KEYWORD_ONLY])


def _capacity(values: Any) -> int:
    return len(jax.tree.leaves(values)[0])


def per_slot(kernel: Callable[..., Any]) -> Callable[..., Ragged]:
    """For a kernel that returns `[N, ...]` arrays: they get the offsets of the input."""

    def run(values: Any, levels: Levels, *args: Any, **static: Any) -> Any:
        return kernel(values, offsets.innermost(levels), *args, **static)

    compiled = _compile(run, kernel)

    def op(values: Any, levels: Levels, *args: Any, **static: Any) -> Any:
        # Outside jit, so that concrete offsets stay concrete.
        return jax.tree.map(lambda x: nest(x, levels), compiled(values, levels, *args, **static))

    return op


def per_sequence(kernel: Callable[..., Array]) -> Callable[..., Any]:
    """For a kernel that returns `[B, ...]`: the result is one level less deep than the input."""

    def run(values: Any, levels: Levels, *args: Any, **static: Any) -> Any:
        inner, capacity = offsets.innermost(levels), _capacity(values)
        result = offsets.mark_unreadable(kernel(values, inner, *args, **static), inner, capacity)
        if len(levels) == 1:
            return result
        result = where_rows(offsets.innermost_in_use(levels), result)
        bad = ~offsets.is_valid(levels[-1], capacity)
        return nest(result, (*levels[:-2], offsets.invalidate(levels[-2], bad, len(result))))

    return _compile(run, kernel)


def resizing(kernel: Callable[..., tuple[Any, Array]]) -> Callable[..., Ragged]:
    """For a kernel that returns new `(values, offsets)` for the same sequences."""

    def run(values: Any, levels: Levels, *args: Any, **static: Any) -> Any:
        result, cuts = kernel(values, offsets.innermost(levels), *args, **static)
        bad = ~offsets.is_valid(levels[-1], _capacity(values))
        cuts = offsets.invalidate(cuts, bad, _capacity(result))
        return jax.tree.map(lambda x: nest(x, (*levels[:-1], cuts)), result)

    return _compile(run, kernel)


def unpack_flat(r: Any, name: str, op: str) -> tuple[Array, Array]:
    """Like `unpack`, for an op that refuses nested input."""
    values, levels = unpack(r, name)
    refuse_nested(levels, name, op)
    return values, levels[0]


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


def host_lengths(levels: Levels) -> Any:
    """The lengths of the innermost sequences in use as a NumPy array, or None while traced."""
    count = len(levels[0]) - 1
    for level in levels:
        host = checks.concrete(level)
        if host is None:
            return None
        lengths, count = host[1 : count + 1] - host[:count], int(host[count])
    return lengths


def unpack_tree(tree: Any, name: str) -> tuple[Any, Levels]:
    """Like `unpack`, for a pytree of batches with equal offsets."""
    if isinstance(tree, Ragged):
        return unpack(tree, name)
    paths, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda x: isinstance(x, Ragged))
    if not paths:
        raise TypeError(f"{name} must hold at least one Ragged, got {tree!r}.")
    names = [name + jax.tree_util.keystr(path) for path, _ in paths]
    values, levels = unpack_together([leaf for _, leaf in paths], names)
    return jax.tree.unflatten(structure, values), levels


def host_values(values: Array, levels: Levels) -> Any:
    """The values in use as a NumPy array, or None while they or the offsets are traced."""
    host, lengths = checks.concrete(values), host_lengths(levels)
    return None if host is None or lengths is None else host[: lengths.sum()]


def counts_per_sequence(x: Any, levels: Levels, name: str) -> tuple[Array, Levels]:
    """Checks a non-negative scalar, or one such number for each innermost sequence."""
    x, levels = one_per_sequence(x, levels, name)
    counts, batch = checks.as_indices(x, name), len(levels[-1]) - 1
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
