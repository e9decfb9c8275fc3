"""Python lists of sequences."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Literal, cast, overload

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxseq._base import checks, host_arrays, narrowing
from jaxseq._base.host_arrays import is_null_list
from jaxseq._core import host_indexing
from jaxseq._core.ragged import Ragged
from jaxseq._data import host


def _items(x: Any, name: str) -> list[Any]:
    if isinstance(x, str | bytes | dict) or not np.iterable(x):
        raise TypeError(f"{name} must be a list of sequences, got {checks.describe(x)}.")
    host_arrays.refuse_masked(x, name)
    return list(x)


def flatten_outer(seqs: Any, levels: int, name: str) -> tuple[list[Any], list[list[int]]]:
    """The innermost sequences of a nested list, and the lengths of the levels above them."""
    items, lengths = _items(seqs, name), []
    host_arrays.leaf_types(items, name)
    for _ in range(levels - 1):
        groups = [[] if is_null_list(x) else _items(x, f"Each item of {name}") for x in items]
        lengths.append(list(map(len, groups)))
        items = list(itertools.chain.from_iterable(groups))
    return [[] if is_null_list(x) else x for x in items], lengths


def _as_sequence(item: Any, i: int, name: str) -> np.ndarray:
    try:
        array = host_arrays.as_numpy(item, f"sequence {i}", name)
    except host_arrays.UnevenError as error:
        raise ValueError(
            f"The elements of sequence {i} of {name} differ in shape. For nested data pass levels=."
        ) from error
    if array.ndim == 0:
        raise ValueError(
            f"{name} must be a list of sequences, but item {i} is the scalar {item!r}."
        )
    return array


def join(items: Sequence[Any], dtype: DTypeLike | None, name: str) -> tuple[np.ndarray, list[int]]:
    """The flat values of sequences, in `dtype` or else their common one, and their lengths."""
    arrays = [_as_sequence(item, i, name) for i, item in enumerate(items)]
    # An empty list says nothing about dtype or shape; an empty array does, if nothing else does.
    informative = [i for i, array in enumerate(arrays) if len(array)]
    informative = informative or [i for i, item in enumerate(items) if host_arrays.has_dtype(item)]
    row = max((arrays[i].shape[1:] for i in informative), key=len, default=())
    for i in informative:
        if len(arrays[i]) and arrays[i].shape[1:] != arrays[informative[0]].shape[1:]:
            raise ValueError(
                f"Sequence {i} of {name} has trailing shape {arrays[i].shape[1:]}, but sequence "
                f"{informative[0]} has {arrays[informative[0]].shape[1:]}. For nested data pass "
                "levels=."
            )
    found = {arrays[i].dtype for i in informative} or {np.dtype(float)}
    target = host.common_dtype(found) if dtype is None else narrowing.as_dtype(dtype)
    parts = [array for array in arrays if len(array)] or [np.zeros((0, *row), target)]
    checks.check_size(sum(map(len, parts)), f"The number of elements in {name}")
    parts = parts if len(found) > 1 else [np.concatenate(parts)]
    kept = np.concatenate([narrowing.cast_exactly(part, target, name) for part in parts])
    if dtype is None or target != np.dtype(dtype):  # Rounding to the dtype asked for is no loss.
        narrowing.check_rounding([*host_arrays.integers_among(items, kept), *parts], target, name)
    return kept, list(map(len, arrays))


@overload
def from_list(
    seqs: Iterable[Any],
    *,
    capacity: int | Sequence[int] | None = None,
    num_sequences: int | None = None,
    dtype: DTypeLike | None = None,
    levels: Literal[1] = 1,
) -> Ragged: ...
@overload
def from_list(
    seqs: Iterable[Any],
    *,
    capacity: int | Sequence[int] | None = None,
    num_sequences: int | None = None,
    dtype: DTypeLike | None = None,
    levels: Literal[2],
) -> Ragged[Ragged]: ...
@overload
def from_list(
    seqs: Iterable[Any],
    *,
    capacity: int | Sequence[int] | None = None,
    num_sequences: int | None = None,
    dtype: DTypeLike | None = None,
    levels: int,
) -> Ragged[Any]: ...
def from_list(
    seqs: Iterable[Any],
    *,
    capacity: int | Sequence[int] | None = None,
    num_sequences: int | None = None,
    dtype: DTypeLike | None = None,
    levels: int = 1,
) -> Ragged[Any]:
    """Packs lists or arrays of different lengths. Runs on the host.

    Fix `capacity` and `num_sequences` to give all batches one shape, and so one compilation.

    Like every converter, it refuses a cast to floats that would spoil ids or timestamps:

    - An integer may not be rounded.
    - Among float64 values from 2**24 on, no gap between neighbors may change by over 1%, and no two
      values may become equal. That holds if all are whole, or lie within a factor of 4. Any large
      sample of other floats has close neighbors by chance, so there one gap in 1000 may change.

    Args:
        seqs: B sequences, each `[length, ...]`; or lists of them, `levels` deep. None is an
            empty sequence, but a null or masked element an error.
        capacity: N; with several levels one number for each, outermost first. Defaults to an
            exact fit. The tail is zero.
        num_sequences: Adds empty sequences up to this number.
        dtype: Defaults to the common dtype. Values that it cannot hold are refused. Only a
            dtype that is given may round integers, or large floats such as times. With x64 off,
            a 64-bit dtype gives 32 bits and a warning.
        levels: The number of ragged axes, at most 32.

    Example:
        >>> js.from_list([[1, 2], [3]], capacity=8, num_sequences=3)
        Ragged([[1, 2], [3], []], dtype=int32, capacity=8)
        >>> js.from_list([[[1], [2, 3]], [[4]]], levels=2)
        Ragged([[[1], [2, 3]], [[4]]], dtype=int32, capacity=(3, 4))
    """
    depth = checks.check_levels(checks.as_int(levels, "levels"), "levels")
    checks.as_size(depth, "levels", minimum=1)
    items, outer = flatten_outer(seqs, depth, "seqs")
    values, inner = join(items, dtype, "seqs")
    lengths = [*outer, inner]
    sizes = [checks.resolve_size(len(lengths[0]), num_sequences, "num_sequences", "sequences")]
    for counts, given in zip(lengths, checks.per_level(capacity, depth), strict=True):
        sizes.append(checks.resolve_size(sum(counts), given, "capacity"))
    result: Any = host.padded(values, sizes[-1])
    for level in reversed(range(depth)):
        result = Ragged(result, host.offsets_of(lengths[level], sizes[level]))
    return cast(Ragged[Any], result)


@overload
def to_list(r: Ragged[Array]) -> list[np.ndarray]: ...
@overload
def to_list(r: Ragged[Ragged[Any]]) -> list[list[Any]]: ...
def to_list(r: Ragged[Any]) -> list[Any]:
    """Returns one NumPy array `[length, ...]` for each sequence, in nested lists if `r` is nested.

    Example:
        >>> js.to_list(js.from_list([[1, 2], [3]]))
        [array([1, 2], dtype=int32), array([3], dtype=int32)]
    """
    return host_indexing.as_lists(*host.disassemble(r, "to_list"))
