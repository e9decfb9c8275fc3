"""Moving elements within each sequence."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks, coerce
from jaxseq._base.coerce import Values
from jaxseq._base.tracing.transforms import Tree
from jaxseq._core import subscripts, unpacking
from jaxseq._core.concrete import host_lengths
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, V, repack, unpack
from jaxseq._core.roles import PerSequence, PerSlot, Resized, Shared
from jaxseq._kernels.convolution import sliding_window
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.offsets.offset_math import Levels
from jaxseq._kernels.rearrange import ranges


@op(cost=2, moves=True)
def _reverse(r: Ragged) -> PerSlot[Array]:
    return ranges.reverse(r.values, r.offsets)


def reverse(r: Tree) -> Tree:
    """Reverses each sequence of a batch, or of a pytree of them. Offsets and shapes are kept.

    Example:
        >>> js.reverse(js.from_list([[1, 2, 3], [4, 5]]))
        Ragged([[3, 2, 1], [5, 4]], dtype=int32, capacity=5)
    """
    return _reverse(r)


@op(cost=2, moves=True)
def _shift(r: Ragged, fill: Shared[Array], *, step: int) -> PerSlot[Array]:
    anchors = sliding_window.slot_anchors(r.offsets, r.capacity)
    return offset_math.mask_tail(sliding_window.shifted(r.values, anchors, step, fill), r.offsets)


def shift(r: Tree, n: int = 1, *, fill: Values | Mapping[Any, Values] = 0) -> Tree:
    """Shifts each sequence by `n`: `out[t] = x[t - n]`. Offsets and shapes are kept.

    Args:
        r: A batch, or a pytree of them.
        n: Static. A negative one looks ahead.
        fill: The value beyond the ends of the sequence: a scalar or one row. For a dict, perhaps a
            dict of those.

    Example:
        >>> js.shift(js.from_list([[1, 2, 3], [4, 5]]), -1, fill=9)
        Ragged([[2, 3, 9], [5, 9]], dtype=int32, capacity=5)
    """
    distance = max(-checks.MAX_SIZE, min(checks.as_int(n, "n"), checks.MAX_SIZE))

    def apply(r: Any, name: str, fill: Any = 0) -> Ragged[Any]:
        values, _ = unpack(r, name)
        return _shift(
            r, coerce.as_fill(fill, values.dtype, "fill", values.shape[1:]), step=-distance
        )

    return unpacking.each_batch(apply, r, "r", fill=fill)


@op(cost=2, moves=True)
def _slice(
    r: Ragged, start: PerSequence[Array], length: PerSequence[Array | None], *, clip: bool
) -> Resized[Ragged]:
    x, offsets = r.values, r.offsets
    lengths = offset_math.lengths(offsets)
    length = jnp.maximum(lengths - start, 0) if length is None else length
    is_bad = (start < 0) | (length < 0)
    if not clip:
        is_bad |= length > lengths - start
    skipped = jnp.clip(start, 0, lengths)
    kept = jnp.clip(length, 0, lengths - skipped)
    parts = ranges.Ranges(offsets[:-1] + skipped, jnp.where(is_bad, -1, kept))
    return Ragged.unchecked(*ranges.pack(x, parts, len(x)))


def slice(
    r: Tree,
    start: Values | Ragged[Any],
    *,
    length: Values | Ragged[Any] | None = None,
    clip: bool = False,
) -> Tree:
    """Keeps `length` elements of each sequence, from position `start` on. Capacity is kept.

    Args:
        r: A batch, or a pytree of them.
        start: A scalar or `[B]`, not negative.
        length: A scalar or `[B]`, not negative. None runs to the end.
        clip: Stop at the end of a sequence. Otherwise starting or running past it is an error.

    Example:
        >>> js.slice(js.from_list([[1, 2, 3], [4, 5]]), 1, length=2, clip=True)
        Ragged([[2, 3], [5]], dtype=int32, capacity=5)
    """

    def apply(r: Any, name: str) -> Ragged[Any]:
        values, own_levels = unpack(r, name)
        first, levels = unpacking.counts_per_sequence(start, own_levels, "start")
        count = None
        if length is not None:
            count, levels = unpacking.counts_per_sequence(length, levels, "length")
        if not clip:
            _check_ends(first, count, levels)
        return _slice(repack(values, levels), first, count, clip=bool(clip))

    return unpacking.each_batch(apply, r, "r")


def _check_ends(start: Array, length: Array | None, levels: Levels) -> None:
    first, count = checks.concrete(start), checks.concrete(0 if length is None else length)
    lengths = host_lengths(levels)
    if first is not None and count is not None and lengths is not None:
        ends = (np.zeros(len(levels[-1]) - 1, np.int64) + first + count)[: len(lengths)]
        if (ends > lengths).any():
            at = int((ends > lengths).argmax())
            raise ValueError(
                f"start{'' if length is None else ' + length'} is {ends[at]} for sequence {at}, "
                f"past its length of {lengths[at]}. Pass clip=True to stop at the end."
            )


def filter(r: Tree, keep: Values | Ragged[Any]) -> Tree:
    """Keeps the elements where `keep` is true, in order, as `r[keep]` does. Capacity is kept.

    Args:
        r: A batch, or a pytree of them.
        keep: One bool for each slot: a `Ragged` with the same offsets, or `[N]`. A `Ragged` that
            is less deep than `r` drops whole inner sequences.

    Example:
        >>> r = js.from_list([[1, 0, 2], [0], [3]])
        >>> js.filter(r, r != 0)
        Ragged([[1, 2], [], [3]], dtype=int32, capacity=5)
    """
    return unpacking.each_batch(lambda r, name: subscripts.by_mask(r, keep, name), r, "r")


@op(cost=1, sizes=lambda r, width: r.flat_values.size // width, moves=True)
def _reshape(r: Ragged, *, width: int) -> Resized[Ragged]:
    x, offsets = r.values, r.offsets
    row_size, capacity = math.prod(x.shape[1:]), x.size // width
    flat = offset_math.mask_tail(x, offsets).reshape(-1)
    bad_sequences = offset_math.lengths(offsets) * row_size % width != 0
    offsets = validity.invalidate(offsets * row_size // width, capacity, bad_sequences)
    return Ragged.unchecked(flat[: capacity * width].reshape(capacity, width), offsets)


def reshape(r: Ragged[V], width: int) -> Ragged[V]:
    """Regroups each sequence's numbers into rows of `width`: `[N, D]` to `[N * D // width, width]`.

    Every sequence must divide evenly.

    Example:
        >>> js.reshape(js.from_list([[1, 2, 3, 4], [5, 6]]), 2)
        Ragged([[[1, 2], [3, 4]], [[5, 6]]], dtype=int32, capacity=3)
    """
    values, levels = unpack(r, "r")
    width = checks.as_size(width, "width", minimum=1)
    checks.check_size(values.size, "The number of elements in r")
    lengths = host_lengths(levels)
    if lengths is not None:
        sizes = lengths.astype(np.int64) * math.prod(values.shape[1:])
        if (sizes % width).any():
            at = int((sizes % width != 0).argmax())
            raise ValueError(
                f"width {width} does not divide the {sizes[at]} numbers of sequence {at}. "
                "Every sequence must divide evenly."
            )
    return _reshape(r, width=width)
