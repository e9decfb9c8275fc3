"""Moving elements within each sequence."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks, coerce
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import where_rows
from jaxseq._core import nesting, unpacking
from jaxseq._core.ragged import Ragged, V, unpack, unpack_together
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels import runs, validity
from jaxseq._kernels.barrier import pinned
from jaxseq._kernels.gather_scatter import gather
from jaxseq._kernels.offsets import Levels

_reverse = nesting.per_slot(runs.mirror)


def reverse(r: Ragged[V]) -> Ragged[V]:
    """Reverses each sequence. Offsets and shapes are kept.

    Example:
        >>> js.reverse(js.from_list([[1, 2, 3], [4, 5]]))
        Ragged([[3, 2, 1], [5, 4]], dtype=int32, capacity=5)
    """
    return _reverse(*unpack(r, "r"))


@nesting.resizing
def _slice(
    x: Array, offsets: Array, levels: Levels, start: Array, length: Array, *, clip: bool
) -> tuple[Array, Array]:
    lengths = offset_math.lengths(offsets)
    bad = (start < 0) | (length < 0)
    if not clip:
        bad |= length > lengths - start
    skipped = jnp.clip(start, 0, lengths)
    kept = jnp.clip(length, 0, lengths - skipped)
    kept = jnp.where(bad & offset_math.innermost_in_use(levels), -1, kept)
    return runs.pack(x, (offsets[:-1] + skipped, kept), len(x))


def slice(
    r: Ragged[V], start: Values | Ragged[Any], *, length: Values | Ragged[Any], clip: bool = False
) -> Ragged[V]:
    """Keeps `length` elements of each sequence, from position `start` on. Capacity is kept.

    Args:
        r: The batch.
        start: A scalar or `[B]`, not negative.
        length: A scalar or `[B]`, not negative.
        clip: Stop at the end of a sequence. Otherwise running past it is an error.

    Example:
        >>> js.slice(js.from_list([[1, 2, 3], [4, 5]]), 1, length=2, clip=True)
        Ragged([[2, 3], [5]], dtype=int32, capacity=5)
    """
    values, own_levels = unpack(r, "r")
    start, levels = unpacking.counts_per_sequence(start, own_levels, "start")
    length, levels = unpacking.counts_per_sequence(length, levels, "length")
    first, count = checks.concrete(start), checks.concrete(length)
    lengths = None if clip else unpacking.host_lengths(levels)
    if first is not None and count is not None and lengths is not None:
        ends = (np.zeros(len(levels[-1]) - 1, np.int64) + first + count)[: len(lengths)]
        if (ends > lengths).any():
            at = int((ends > lengths).argmax())
            raise ValueError(
                f"start + length is {ends[at]} for sequence {at}, past its length of "
                f"{lengths[at]}. Pass clip=True to stop at the end."
            )
    return _slice(values, levels, levels, start, length, clip=bool(clip))


@nesting.resizing
def _filter(x: Array, offsets: Array, keep: Array) -> tuple[Array, Array]:
    source, offsets = runs.compact(pinned(keep), offsets, len(x))
    return gather(x, source, repeats=1), offsets


def filter(r: Ragged[V], keep: Values | Ragged[Any]) -> Ragged[V]:
    """Keeps the elements where `keep` is true, in order. Capacity is kept.

    Args:
        r: The batch.
        keep: One bool for each slot: a `Ragged` with the same offsets, or `[N]`.

    Example:
        >>> r = js.from_list([[1, 0, 2], [0], [3]])
        >>> js.filter(r, r != 0)
        Ragged([[1, 2], [], [3]], dtype=int32, capacity=5)
    """
    if isinstance(keep, Ragged):
        (values, flags), levels = unpack_together([r, keep], ["r", "keep"])
    else:
        (values, levels), flags = unpack(r, "r"), coerce.as_array(keep, "keep")
    if flags.dtype != bool and flags.size:
        raise TypeError(f"keep must be bool, got dtype {flags.dtype}. Compare it, as in keep != 0.")
    if flags.shape != values.shape[:1]:
        raise ValueError(
            f"keep must have one bool for each of the {len(values)} slots, got shape {flags.shape}."
        )
    return _filter(values, levels, flags if flags.size else np.zeros(0, bool))


@nesting.resizing
def _reshape(x: Array, offsets: Array, *, width: int) -> tuple[Array, Array]:
    row_size, capacity = math.prod(x.shape[1:]), x.size // width
    flat = where_rows(offset_math.used(offsets, len(x)), x).reshape(-1)
    wrong = offset_math.lengths(offsets) * row_size % width != 0
    offsets = validity.invalidate(offsets * row_size // width, capacity, wrong)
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
    lengths = unpacking.host_lengths(levels)
    if lengths is not None:
        sizes = lengths.astype(np.int64) * math.prod(values.shape[1:])
        if (sizes % width).any():
            at = int((sizes % width != 0).argmax())
            raise ValueError(
                f"width {width} does not divide the {sizes[at]} numbers of sequence {at}. "
                "Every sequence must divide evenly."
            )
    return _reshape(values, levels, width=width)
