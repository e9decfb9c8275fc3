"""Indexing a batch as `r[...]`, with an entry for each axis of `r.shape`."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxseq._base import checks, coerce, host_arrays
from jaxseq._core import bucketing, host_indexing
from jaxseq._core.bucketing import Offsets, Rows, sizes_of
from jaxseq._core.concrete import host_lengths
from jaxseq._core.levels import as_mask
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.offsets.offset_math import Levels
from jaxseq._kernels.rearrange import selection

Unpacked = tuple[Array, Levels]
_ALL = None, None, 1
_by_mask = bucketing.jit("level")(selection.by_mask)
_by_slice = bucketing.jit("bounds", "level")(selection.by_slice)
_by_index = bucketing.jit("level")(selection.by_index)


def by_mask(values: Array, levels: Levels, keep: Array, mask_levels: Levels, name: str) -> Unpacked:
    """Filters the level that matches the mask, whose values are `keep`."""
    keep, levels, at = as_mask(len(values), levels, keep, mask_levels, name, "keep")
    sizes = sizes_of(levels, len(values))
    return _by_mask(Rows(values), Offsets(levels), Rows(keep), at, trim_to=sizes)


def _is_integer(entry: Any) -> bool:
    dtype = getattr(entry, "dtype", None)
    if isinstance(dtype, np.dtype):
        return bool(entry.shape == () and dtype.kind in "iu")
    return hasattr(entry, "__index__") and not isinstance(entry, bool) and not np.ndim(entry)


def _bounds(entry: slice) -> tuple[Any, Any, int]:
    """A slice's static bounds, clipped to the longest possible sequence."""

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


def _index_sequences(values: Array, levels: Levels, entry: Any) -> Unpacked:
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


def _index_ragged_axis(values: Array, levels: Levels, entry: Any, at: int) -> Unpacked:
    sizes = sizes_of(levels, len(values))
    if isinstance(entry, slice):
        if (bounds := _bounds(entry)) == _ALL:
            return values, levels
        return _by_slice(Rows(values), Offsets(levels), bounds, at, trim_to=sizes)
    if not _is_integer(entry):
        raise TypeError(
            f"A ragged axis is indexed by an int or a slice, got {checks.describe(entry)}. For "
            "other positions in each sequence use take_along, and for a mask r[keep]."
        )
    index, lengths = coerce.as_indices(entry, "The index"), host_lengths(levels[: at + 1])
    if (host := checks.concrete(index)) is not None and lengths is not None and len(lengths):
        what = f"elements in sequence {lengths.argmin()}. A slice allows shorter ones"
        _check_index(int(host), lengths.min(), what)
    # The level goes, and its sequences replace its slots.
    return _by_index(
        Rows(values), Offsets(levels), index, at, trim_to=sizes[: at + 1] + sizes[at + 2 :]
    )


@bucketing.jit("entries")
def _index_rows(values: Array, levels: Levels, entries: tuple[Any, ...]) -> Array:
    picked = values[:, *(slice(*x) if isinstance(x, tuple) else x for x in entries)]
    if not levels:
        return picked
    picked = offset_math.mask_tail(picked, offset_math.innermost(levels))
    return validity.mark_slots(picked, levels)


def _index_trailing_axes(values: Array, levels: Levels, entries: list[Any]) -> Array:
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

    static_entries = tuple(map(static, entries))
    if all(x == _ALL for x in static_entries):
        return values
    return _index_rows(Rows(values), Offsets(levels), static_entries, trim_to=(len(values),))


def _expand_index(index: Any, ndim: int) -> list[Any]:
    """Expands an ellipsis: an entry for every axis, and None for each new one."""
    entries = list(index) if isinstance(index, tuple) else [index]
    ellipses = [i for i, entry in enumerate(entries) if entry is ...]
    given = sum(entry is not None for entry in entries) - len(ellipses)
    if given > ndim or len(ellipses) > 1:
        raise IndexError(f"Too many indices for a Ragged of {ndim} axes: {index!r}.")
    at = ellipses[0] if ellipses else len(entries)
    return [*entries[:at], *[slice(None)] * (ndim - given), *entries[at + 1 :]]


def _index_single(values: Array, levels: Levels, entries: list[Any]) -> Unpacked:
    """Indexes the only sequence of a batch."""
    is_full = all(isinstance(x, slice) and _bounds(x) == _ALL for x in entries)
    if len(levels) > 1:
        return (values, levels[1:]) if is_full else apply(values, levels[1:], tuple(entries))
    sizes = iter(values.shape)
    for entry in (x for x in entries if x is not None):
        size = next(sizes)
        if _is_integer(entry) and not isinstance(entry, jax.core.Tracer):
            _check_index(int(entry), size, "elements")
        elif not isinstance(entry, slice):
            raise TypeError(f"After r[i, ...] come static ints and slices, got {entry!r}.")
    if is_full:
        return values, ()
    if isinstance(values, jax.core.Tracer):
        return values[tuple(entries)], ()
    return coerce.on_device(np.array(np.asarray(values)[tuple(entries)])), ()


def apply(values: Array, levels: Levels, index: Any) -> Unpacked:
    """`r[index]`. Outer axes come first, so that only what they keep must have an inner item."""
    depth = len(levels)
    first, *rest = _expand_index(index, depth + values.ndim)
    is_full = isinstance(first, slice) and _bounds(first) == _ALL
    if not is_full or isinstance(index, slice):  # A bare r[:] removes the tail.
        values, levels = _index_sequences(values, levels, first)
    if _is_integer(first):
        return _index_single(values, levels, rest)
    for i, entry in enumerate(rest[:depth]):
        values, levels = _index_ragged_axis(values, levels, entry, len(levels) - depth + i)
    return _index_trailing_axes(values, levels, rest[depth:]), levels
