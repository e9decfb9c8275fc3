"""Indexing a batch as `r[...]`, with an entry for each axis of `r.shape`."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxseq._base import checks, coerce, host_arrays
from jaxseq._core import host_indexing
from jaxseq._core.concrete import host_lengths
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, is_batch, nest, repack, sizes_of, unpack
from jaxseq._core.roles import PerSlot, Rows, Shared
from jaxseq._core.unpacking import as_mask
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.offsets.offset_math import Levels
from jaxseq._kernels.rearrange import selection
from jaxseq._kernels.rearrange.selection import Unpacked

_ALL = None, None, 1


def _same_sizes(r: Ragged[Any], *_: Any, **__: Any) -> tuple[int, ...]:
    return sizes_of(r)


def _sizes_without(r: Ragged[Any], _: Any, *, level: int) -> tuple[int, ...]:
    """The level goes, and its sequences replace its slots."""
    return sizes_of(r)[: level + 1] + sizes_of(r)[level + 2 :]


@op(cost=2, sizes=_same_sizes, moves=True)
def _by_mask(r: Rows[Ragged], keep: Rows[Array], *, level: int) -> Rows[Ragged]:
    return nest(*selection.by_mask(r.flat_values, r.levels, keep, level))


@op(cost=2, sizes=_same_sizes, moves=True)
def _by_slice(r: Rows[Ragged], *, bounds: Any, level: int) -> Rows[Ragged]:
    return nest(*selection.by_slice(r.flat_values, r.levels, bounds, level))


@op(cost=2, sizes=_sizes_without, moves=True)
def _by_index(r: Rows[Ragged], index: Shared[Array], *, level: int) -> Rows[Ragged | Array]:
    return nest(*selection.by_index(r.flat_values, r.levels, index, level))


def by_mask(r: Any, keep: Any, name: str) -> Any:
    """Filters the level that matches `keep`: a batch, or an array for the innermost."""
    values, own_levels = unpack(r, name)
    flags, levels, at = as_mask(keep, "keep", len(values), own_levels, name)
    return _by_mask(repack(values, levels), flags, level=at)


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


def _index_ragged_axis(values: Array, levels: Levels, entry: Any, at: int) -> Any:
    r = repack(values, levels)
    if isinstance(entry, slice):
        if (bounds := _bounds(entry)) == _ALL:
            return r
        return _by_slice(r, bounds=bounds, level=at)
    if not _is_integer(entry):
        raise TypeError(
            f"A ragged axis is indexed by an int or a slice, got {checks.describe(entry)}. For "
            "other positions in each sequence use take_along, and for a mask r[keep]."
        )
    index, lengths = coerce.as_indices(entry, "The index"), host_lengths(levels[: at + 1])
    if (host := checks.concrete(index)) is not None and lengths is not None and len(lengths):
        what = f"elements in sequence {lengths.argmin()}. A slice allows shorter ones"
        _check_index(int(host), lengths.min(), what)
    return _by_index(r, index, level=at)


def _pick_features(x: Array, entries: tuple[Any, ...]) -> Array:
    return x[:, *(slice(*entry) if isinstance(entry, tuple) else entry for entry in entries)]


@op(cost=1, moves=True)
def _index_slots(r: Ragged, *, entries: tuple[Any, ...]) -> PerSlot[Array]:
    return offset_math.mask_tail(_pick_features(r.values, entries), r.offsets)


@op(cost=1, sizes=_same_sizes)
def _index_rows(x: Rows[Array], *, entries: tuple[Any, ...]) -> Rows[Array]:
    return _pick_features(x, entries)


def _index_trailing_axes(values: Array, levels: Levels, entries: list[Any]) -> Any:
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
        return nest(values, levels)
    return (_index_slots if levels else _index_rows)(repack(values, levels), entries=static_entries)


def _expand_index(index: Any, ndim: int) -> list[Any]:
    """Expands an ellipsis: an entry for every axis, and None for each new one."""
    entries = list(index) if isinstance(index, tuple) else [index]
    ellipses = [i for i, entry in enumerate(entries) if entry is ...]
    given = sum(entry is not None for entry in entries) - len(ellipses)
    if given > ndim or len(ellipses) > 1:
        raise IndexError(f"Too many indices for a Ragged of {ndim} axes: {index!r}.")
    at = ellipses[0] if ellipses else len(entries)
    return [*entries[:at], *[slice(None)] * (ndim - given), *entries[at + 1 :]]


def _index_single(values: Array, levels: Levels, entries: list[Any]) -> Any:
    """Indexes the only sequence of a batch."""
    is_full = all(isinstance(x, slice) and _bounds(x) == _ALL for x in entries)
    if len(levels) > 1:
        return nest(values, levels[1:]) if is_full else apply(values, levels[1:], tuple(entries))
    sizes = iter(values.shape)
    for entry in (x for x in entries if x is not None):
        size = next(sizes)
        if _is_integer(entry) and not isinstance(entry, jax.core.Tracer):
            _check_index(int(entry), size, "elements")
        elif not isinstance(entry, slice):
            raise TypeError(f"After r[i, ...] come static ints and slices, got {entry!r}.")
    if is_full:
        return values
    if not coerce.is_on_host(values):
        return values[tuple(entries)]
    return coerce.on_device(np.array(np.asarray(values)[tuple(entries)]), like=values)


def apply(values: Array, levels: Levels, index: Any) -> Any:
    """`r[index]`. Outer axes come first, so that only what they keep must have an inner item."""
    depth = len(levels)
    first, *rest = _expand_index(index, depth + values.ndim)
    is_full = isinstance(first, slice) and _bounds(first) == _ALL
    if not is_full or isinstance(index, slice):  # A bare r[:] removes the tail.
        values, levels = _index_sequences(values, levels, first)
    if _is_integer(first):
        return _index_single(values, levels, rest)
    for i, entry in enumerate(rest[:depth]):
        r = _index_ragged_axis(values, levels, entry, len(levels) - depth + i)
        values, levels = (r.flat_values, r.levels) if is_batch(r) else (r, ())
    return _index_trailing_axes(values, levels, rest[depth:])
