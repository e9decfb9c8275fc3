"""What stands between the brackets of `r[...]`. Its entries count on the axes of `r.shape`."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxseq._base import checks, coerce, host_arrays
from jaxseq._base.transforms import jit
from jaxseq._core import host_indexing
from jaxseq._core.concrete import host_lengths
from jaxseq._core.levels import as_mask
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels import selection, validity
from jaxseq._kernels.offsets import Levels
from jaxseq._kernels.selection import Parts

_ALL = None, None, 1
_where_set = jit(3)(selection.where_set)
_every = jit(2, 3)(selection.every)
_item = jit(3)(selection.item)


def by_mask(values: Array, levels: Levels, keep: Array, theirs: Levels, name: str) -> Parts:
    """Filters the level that the mask, a batch of `keep` and `theirs`, has a slot for."""
    keep, levels, at = as_mask(len(values), levels, keep, theirs, name, "keep")
    return _where_set(values, levels, keep, at)


def _is_integer(entry: Any) -> bool:
    dtype = getattr(entry, "dtype", None)
    if isinstance(dtype, np.dtype):
        return bool(entry.shape == () and dtype.kind in "iu")
    return hasattr(entry, "__index__") and not isinstance(entry, bool) and not np.ndim(entry)


def _bounds(entry: slice) -> tuple[Any, Any, int]:
    """A slice's static bounds. No sequence is longer than they are cut to."""

    def bound(x: Any) -> int | None:
        if isinstance(x, jax.core.Tracer):
            raise TypeError(
                "A slice in r[...] must be static. For traced bounds use slice or take."
            )
        limit = checks.MAX_SIZE + 1
        return None if x is None else max(-limit, min(checks.as_int(x, "A slice's bound"), limit))

    start, stop, step = map(bound, (entry.start, entry.stop, entry.step))
    if step == 0:
        raise ValueError("A slice's step must not be zero.")
    return start, stop, step or 1


def _check_index(index: int, size: int, what: str) -> int:
    if not -size <= index < size:
        raise IndexError(f"Index {index} is out of range for {size} {what}.")
    return index % size


def _sequences(values: Array, levels: Levels, entry: Any) -> Parts:
    """Whole sequences. An integer gives a batch of one."""
    batch = len(levels[0]) - 1
    if isinstance(entry, slice):
        return host_indexing.select(values, levels, entry)
    host_indexing.offsets_on_host(levels[0])
    if any(issubclass(kind, jax.core.Tracer) for kind in host_arrays.leaf_types(entry, "index")):
        raise TypeError(
            "r[index] needs a concrete index. Use take with capacity=, for a traced one."
        )
    if _is_integer(entry):
        row = _check_index(checks.as_int(entry, "The index"), batch, "sequences")
        return host_indexing.select(values, levels, slice(row, row + 1))
    if isinstance(entry, str) or not np.iterable(entry):
        raise TypeError(
            "A Ragged is indexed by an int, a slice, an array of integers or a mask, got "
            f"{checks.describe(entry)}."
        )
    index = host_arrays.as_numpy(entry, "index")
    if index.dtype != bool:
        index = np.asarray(coerce.as_indices(index, "index", ndim=1))
        checks.check_range(index, batch, "index", f"The batch has {batch} sequences.")
    elif index.shape != (batch,):
        raise IndexError(
            f"A mask must have one bool for each of the {batch} sequences, got shape "
            f"{index.shape}. To keep single slots use filter."
        )
    return host_indexing.select(values, levels, index)


def _within_each(values: Array, levels: Levels, entry: Any, at: int) -> Parts:
    if isinstance(entry, slice):
        bounds = _bounds(entry)
        return (values, levels) if bounds == _ALL else _every(values, levels, bounds, at)
    if not _is_integer(entry):
        raise TypeError(
            f"A ragged axis is indexed by an int or a slice, got {checks.describe(entry)}. For "
            "other places in each sequence use take_along, and for a mask r[keep]."
        )
    index, lengths = coerce.as_indices(entry, "The index"), host_lengths(levels[: at + 1])
    if (host := checks.concrete(index)) is not None and lengths is not None and len(lengths):
        what = f"elements in sequence {lengths.argmin()}. A slice takes what is there"
        _check_index(int(host), lengths.min(), what)
    return _item(values, levels, index, at)


@jit(2)
def _in_each_row(values: Array, levels: Levels, entries: tuple[Any, ...]) -> Array:
    picked = values[:, *(slice(*x) if isinstance(x, tuple) else x for x in entries)]
    if not levels:
        return picked
    picked = offset_math.without_tail(picked, offset_math.innermost(levels))
    return validity.mark_slots(picked, levels)


def _trailing(values: Array, levels: Levels, entries: list[Any]) -> Array:
    sizes = iter(values.shape[1:])

    def static(entry: Any) -> Any:
        if entry is None:
            return None
        size = next(sizes)
        if isinstance(entry, slice):
            return _bounds(entry)
        if not _is_integer(entry) or isinstance(entry, jax.core.Tracer):
            raise TypeError(
                f"A trailing axis is indexed by a static int, a slice or None, got "
                f"{checks.describe(entry)}. For more use r.map(lambda x: x[:, index])."
            )
        return _check_index(int(entry), size, "features")

    spelt = tuple(map(static, entries))
    return values if all(x == _ALL for x in spelt) else _in_each_row(values, levels, spelt)


def _spelt_out(index: Any, ndim: int) -> list[Any]:
    """An entry for every axis, and None for each new one."""
    entries = list(index) if isinstance(index, tuple) else [index]
    dots = [i for i, entry in enumerate(entries) if entry is ...]
    given = sum(entry is not None for entry in entries) - len(dots)
    if given > ndim or len(dots) > 1:
        raise IndexError(f"Too many indices for a Ragged of {ndim} axes: {index!r}.")
    at = dots[0] if dots else len(entries)
    return [*entries[:at], *[slice(None)] * (ndim - given), *entries[at + 1 :]]


def _of_one(values: Array, levels: Levels, entries: list[Any]) -> Parts:
    """Indexes the only sequence of a batch."""
    whole = all(isinstance(x, slice) and _bounds(x) == _ALL for x in entries)
    if len(levels) > 1:
        return (values, levels[1:]) if whole else apply(values, levels[1:], tuple(entries))
    sizes = iter(values.shape)
    for entry in (x for x in entries if x is not None):
        size = next(sizes)
        if _is_integer(entry) and not isinstance(entry, jax.core.Tracer):
            _check_index(int(entry), size, "elements")
        elif not isinstance(entry, slice):
            raise TypeError(f"After r[i, ...] come static ints and slices, got {entry!r}.")
    return values if whole else values[tuple(entries)], ()


def apply(values: Array, levels: Levels, index: Any) -> Parts:
    """`r[index]`. Outer axes come first, so that only what they keep must have an inner item."""
    depth = len(levels)
    first, *rest = _spelt_out(index, depth + values.ndim)
    whole = isinstance(first, slice) and _bounds(first) == _ALL
    if not whole or isinstance(index, slice):  # A bare r[:] cuts off the tail.
        values, levels = _sequences(values, levels, first)
    if _is_integer(first):
        return _of_one(values, levels, rest)
    for i, entry in enumerate(rest[:depth]):
        values, levels = _within_each(values, levels, entry, len(levels) - depth + i)
    return _trailing(values, levels, rest[depth:]), levels
