"""Adding and removing a level of nesting."""

from __future__ import annotations

from typing import Any, overload

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import take_rows
from jaxseq._base.tracing.transforms import PyTree
from jaxseq._core import unpacking
from jaxseq._core.concrete import host_lengths, host_values
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, V, nest, repack, sizes_of, unpack
from jaxseq._core.roles import Rows, Size
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.rearrange import ranges


def _split_sizes(r: Ragged[Any], _: Array, *, level: int, capacity: int) -> tuple[int, ...]:
    return (*sizes_of(r)[: level + 1], capacity, *sizes_of(r)[level + 1 :])


@op(cost=2, sizes=_split_sizes, moves=True)
def _split(
    r: Rows[Ragged], starts: Rows[Array], *, level: int, capacity: Size[int]
) -> Rows[Ragged]:
    levels = r.levels
    offsets, slots = offset_math.innermost(levels[: level + 1]), len(starts)
    is_start = materialize(starts) | (offset_math.start_flags(offsets, slots, False) > 0)
    firsts, outer = ranges.compact(is_start, offsets, capacity + 1)
    inner = jnp.where(firsts < 0, offsets[-1], firsts)
    outer = validity.inherit(outer, capacity, levels[level], slots)
    x = offset_math.mask_tail(r.flat_values, offset_math.innermost(levels))
    return nest(x, (*levels[:level], outer, inner, *levels[level + 1 :]))


def _checked_split(r: Any, name: str, starts: Any, capacity: int | None = None) -> Ragged[Any]:
    values, own_levels = unpack(r, name)
    flags, levels, level = unpacking.as_mask(starts, "starts", len(values), own_levels, name)
    host, lengths = host_values(flags, levels[: level + 1]), host_lengths(levels[: level + 1])
    needed = None
    if capacity is not None and host is not None and lengths is not None:
        firsts = (lengths.cumsum() - lengths)[lengths > 0]
        needed = int(np.count_nonzero(host) + np.count_nonzero(~host[firsts]))
    size = checks.resolve_size(
        needed, len(flags) if capacity is None else capacity, "capacity", "subsequences"
    )
    return _split(repack(values, levels), flags, level=level, capacity=size)


@overload
def split(
    r: Ragged[V], starts: Values | Ragged[Any], *, capacity: int | None = None
) -> Ragged[Ragged[V]]: ...
@overload
def split(r: PyTree, starts: Values | Ragged[Any], *, capacity: int | None = None) -> PyTree: ...
def split(r: PyTree, starts: Values | Ragged[Any], *, capacity: int | None = None) -> PyTree:
    """Splits each sequence into subsequences, which makes the batch one level deeper.

    One begins at each sequence's first slot and wherever `starts` is true, so none is empty.

    Args:
        r: A batch, or a pytree of them.
        starts: One bool for each slot: a `Ragged` with the same offsets, or `[N]`. A `Ragged` that
            is less deep than `r` groups whole inner sequences.
        capacity: The most subsequences in all; N by default.

    Example:
        >>> word = js.from_list([[0, 0, 1], [0, 1, 1]])
        >>> js.split(js.from_list([[1, 2, 3], [4, 5, 6]]), word != js.shift(word))
        Ragged([[[1, 2], [3]], [[4], [5, 6]]], dtype=int32, capacity=(6, 6))
    """
    return unpacking.each_batch(_checked_split, r, "r", starts=starts, capacity=capacity)


@op(cost=1, sizes=lambda r: (len(r), *sizes_of(r)[2:]), moves=True)
def _flatten(r: Rows[Ragged]) -> Rows[Ragged]:
    x, levels = r.flat_values, r.levels
    outer, inner, *rest = levels
    pieces, capacity = offset_math.capacities(levels, len(x))[:2]
    bad_batch = ~(validity.is_valid(outer, pieces) & validity.is_valid(inner, capacity))
    bad_sequences = ~validity.is_readable(outer, pieces)
    offsets = validity.invalidate(
        take_rows(inner, outer), capacity, bad_sequences, bad_batch=bad_batch
    )
    x = offset_math.mask_tail(x, offset_math.innermost(levels))
    return nest(x, (offsets, *rest))


def _checked_flatten(r: Any, name: str) -> Ragged[Any]:
    if len(unpack(r, name)[1]) < 2:
        raise ValueError(
            f"flatten merges two levels, but {name} has one. Its flat array is {name}.values, with "
            "the tail."
        )
    return _flatten(r)


@overload
def flatten(r: Ragged[Ragged[V]]) -> Ragged[V]: ...
@overload
def flatten(r: PyTree) -> PyTree: ...
def flatten(r: PyTree) -> PyTree:
    """Merges the two outermost levels, so that B stays: the inverse of `split`.

    `r` is a nested batch, or a pytree of them.

    Example:
        >>> js.flatten(js.from_list([[[1, 2], [3]], [], [[4]]], levels=2))
        Ragged([[1, 2, 3], [], [4]], dtype=int32, capacity=4)
    """
    return unpacking.each_batch(_checked_flatten, r, "r")
