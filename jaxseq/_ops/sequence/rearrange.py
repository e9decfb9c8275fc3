"""Moving elements within each sequence."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks, coerce
from jaxseq._base.coerce import Values
from jaxseq._base.tracing.transforms import Tree
from jaxseq._core import nesting, subscripts, unpacking
from jaxseq._core.bucketing import Offsets, Rows
from jaxseq._core.concrete import host_lengths
from jaxseq._core.ragged import Ragged, V, nest, unpack
from jaxseq._kernels.convolution import sliding_window
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.offsets.offset_math import Levels
from jaxseq._kernels.rearrange import ranges

_reverse = nesting.per_slot(ranges.reverse)


def reverse(r: Ragged[V]) -> Ragged[V]:
    """Reverses each sequence. Offsets and shapes are kept.

    Example:
        >>> js.reverse(js.from_list([[1, 2, 3], [4, 5]]))
        Ragged([[3, 2, 1], [5, 4]], dtype=int32, capacity=5)
    """
    return _reverse(*unpack(r, "r"))


@nesting.per_slot
def _shift(x: Array, offsets: Array, fill: Array, *, step: int) -> Array:
    moved = sliding_window.shifted(x, sliding_window.slot_anchors(offsets, len(x)), step, fill)
    return offset_math.mask_tail(moved, offsets)


def shift(r: Ragged[V], n: int = 1, *, fill: Values = 0) -> Ragged[V]:
    """Shifts each sequence by `n`: `out[t] = x[t - n]`. Offsets and shapes are kept.

    Args:
        r: The batch.
        n: Static. A negative one looks ahead.
        fill: The value beyond the ends of the sequence: a scalar or one row.

    Example:
        >>> js.shift(js.from_list([[1, 2, 3], [4, 5]]), -1, fill=9)
        Ragged([[2, 3, 9], [5, 9]], dtype=int32, capacity=5)
    """
    values, levels = unpack(r, "r")
    fill = coerce.as_fill(fill, values.dtype, "fill", values.shape[1:])
    distance = max(-checks.MAX_SIZE, min(checks.as_int(n, "n"), checks.MAX_SIZE))
    return _shift(values, levels, fill, step=-distance)


@nesting.resizing
def _slice(
    x: Array, offsets: Array, levels: Levels, start: Array, length: Array | None, *, clip: bool
) -> tuple[Array, Array]:
    lengths = offset_math.lengths(offsets)
    length = jnp.maximum(lengths - start, 0) if length is None else length
    is_bad = (start < 0) | (length < 0)
    if not clip:
        is_bad |= length > lengths - start
    skipped = jnp.clip(start, 0, lengths)
    kept = jnp.clip(length, 0, lengths - skipped)
    kept = jnp.where(is_bad & offset_math.innermost_in_use(levels), -1, kept)
    return ranges.pack(x, (offsets[:-1] + skipped, kept), len(x))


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
        return _slice(values, levels, Offsets(levels), Rows(first), Rows(count), clip=bool(clip))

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

    def apply(r: Any, name: str) -> Ragged[Any]:
        values, levels = unpack(r, name)
        if isinstance(keep, Ragged):
            return nest(*subscripts.by_mask(values, levels, *unpack(keep, "keep"), name))
        flags = coerce.as_array(keep, "keep")
        return nest(*subscripts.by_mask(values, levels, flags, levels, name))

    return unpacking.each_batch(apply, r, "r")


@nesting.resizing
def _reshape(x: Array, offsets: Array, *, width: int) -> tuple[Array, Array]:
    row_size, capacity = math.prod(x.shape[1:]), x.size // width
    flat = offset_math.mask_tail(x, offsets).reshape(-1)
    bad_sequences = offset_math.lengths(offsets) * row_size % width != 0
    offsets = validity.invalidate(offsets * row_size // width, capacity, bad_sequences)
    return flat[: capacity * width].reshape(capacity, width), offsets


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
    return _reshape(values, levels, slots=values.size // width, width=width)
