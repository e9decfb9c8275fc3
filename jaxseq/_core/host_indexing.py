"""Selecting whole sequences of a concrete batch on the host, where nothing is compiled."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from jaxseq._base import checks, coerce
from jaxseq._base.tracing.transforms import jit
from jaxseq._kernels.offsets.offset_math import Levels
from jaxseq._kernels.scatter.gather_scatter import gather

_gather = jit()(gather)


def offsets_on_host(offsets: Array, action: str = "Indexing", fix: str = "") -> np.ndarray:
    """The offsets as a NumPy array, for an action that cannot be traced."""
    host = checks.concrete(offsets)
    if host is None:
        fix = fix or "Use take with capacity=, which can be traced."
        raise TypeError(f"{action} needs concrete offsets, but these are traced. {fix}")
    return host


def locate(
    levels: Sequence[np.ndarray], index: slice | np.ndarray
) -> tuple[slice | np.ndarray, list[np.ndarray]]:
    """The innermost slots of the outermost sequences `index`, and their new offsets."""
    new_levels = []
    for level in levels:
        starts, ends = level[:-1][index], level[1:][index]
        offsets = np.concatenate([[0], np.cumsum(ends - starts)])
        checks.check_size(offsets[-1], "The number of slots needed")
        if isinstance(index, slice) and index.step is None and len(starts):
            index = slice(int(starts[0]), int(ends[-1]))
        else:
            index = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], ends - starts)
        new_levels.append(offsets.astype(np.int32))
    return index, new_levels


def select(values: Array, levels: Levels, index: slice | np.ndarray) -> tuple[Array, Levels]:
    """The sequences `index` of the outermost level, or without levels the rows `index`."""
    slots, offsets = locate(list(map(offsets_on_host, levels)), index)
    new_levels = [coerce.on_device(*pair) for pair in zip(offsets, levels, strict=True)]
    if coerce.is_on_host(values):
        return coerce.on_device(np.array(np.asarray(values)[slots]), like=values), new_levels
    if isinstance(slots, slice):
        return values[slots], new_levels
    return _gather(values, coerce.on_device(slots.astype(np.int32))), new_levels


def trimmed(values: Array, levels: Levels, op: str) -> tuple[np.ndarray, list[np.ndarray]]:
    """A copy of the flat values and the offsets of each level, with every tail removed."""

    def on_host(leaf: Array) -> np.ndarray:
        if (array := checks.concrete(leaf)) is None:
            raise TypeError(
                f"{op} runs on the host, but r is traced. Call it outside jit and vmap."
            )
        return array

    host_levels, count = [], len(levels[0]) - 1
    for offsets in map(on_host, levels):
        host_levels.append(offsets[: count + 1].copy())
        count = offsets[count]
    return np.array(on_host(values)[:count]), host_levels


def as_lists(items: Any, levels: Sequence[np.ndarray]) -> list[Any]:
    """Splits flat items into nested lists."""
    for offsets in reversed(levels):
        items = [items[start:end] for start, end in itertools.pairwise(offsets.tolist())]
    return list(items)
