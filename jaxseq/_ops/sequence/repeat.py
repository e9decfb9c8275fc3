"""Repeating whole sequences, or the elements within each."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks, coerce, dtypes
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import take_rows
from jaxseq._base.tracing.transforms import Tree
from jaxseq._core import slotwise, unpacking
from jaxseq._core.concrete import host_lengths, host_values
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, repack, unpack, unpack_together
from jaxseq._core.roles import PerSequence, PerSlot, Resized, Rows, Size
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.rearrange import ranges
from jaxseq._kernels.segment import segment_reduce


@op(cost=2, sizes=lambda r, counts, batch, capacity: (batch, capacity), moves=True)
def _repeat(
    r: Ragged, counts: PerSequence[Array], *, batch: Size[int], capacity: Size[int]
) -> Rows[Ragged]:
    x, offsets, copies = r.values, r.offsets, validity.from_lengths(counts, batch)
    index = offset_math.segment_ids(copies, batch)
    values, (new_offsets,) = ranges.take(x, [offsets], index, [capacity])
    # Copies that did not all fit, or a negative count.
    bad_sequences = take_rows(copies, index + 1) > batch
    offsets = validity.invalidate(
        new_offsets, capacity, bad_sequences, bad_batch=copies[-1] > batch
    )
    return Ragged.unchecked(values, offsets)


def _repeat_sequences(r: Any, name: str, counts: Any, num_sequences: Any, capacity: Any) -> Any:
    values, offsets = unpacking.unpack_flat(r, name, "repeat")
    if isinstance(counts, Ragged):
        raise TypeError("counts is a Ragged, but axis is 0. To repeat each element pass axis=1.")
    counts, _ = unpacking.counts_per_sequence(counts, [offsets], "counts")
    times, lengths = checks.concrete(counts), host_lengths([offsets])
    copies = slots = None
    if times is not None:
        if capacity is None and lengths is None and times.ndim == 0:
            capacity = checks.check_size(len(values) * int(times), "capacity * counts")
        times = np.zeros(len(r), np.int64) + times
        copies, slots = times.sum(), None if lengths is None else times @ lengths
    batch = checks.resolve_size(copies, num_sequences, "num_sequences", "sequences")
    return _repeat(
        r, counts, batch=batch, capacity=checks.resolve_size(slots, capacity, "capacity")
    )


def _upsample(x: Array, times: int, axis: int) -> Array:
    """`jnp.repeat`, such that the gradient of half precision is summed in float32."""
    wide = dtypes.widen(x) if dtypes.is_half(x.dtype) else x
    return jnp.repeat(wide, times, axis).astype(x.dtype)


@op(cost=1, sizes=lambda r, times: len(r.flat_values) * times, moves=True)
def _repeat_evenly(r: Ragged, *, times: int) -> Resized[Ragged]:
    values = _upsample(offset_math.mask_tail(r.values, r.offsets), times, 0)
    return Ragged.unchecked(values, r.offsets * times)


@op(cost=2, sizes=lambda r, counts, capacity: capacity, moves=True)
def _repeat_slots(r: Ragged, counts: PerSlot[Array], *, capacity: Size[int]) -> Resized[Ragged]:
    """The copies of a slot are a run, to which it is broadcast."""
    runs = validity.from_lengths(offset_math.mask_tail(counts, r.offsets), capacity)
    values = segment_reduce.broadcast(r.values, runs, capacity)
    return Ragged.unchecked(values, take_rows(runs, r.offsets))


def _repeat_elements(r: Any, name: str, counts: Any, capacity: Any) -> Any:
    values, levels = unpack(r, name)
    if isinstance(counts, Ragged):
        (values, counts), levels = unpack_together([r, counts], [name, "counts"])
        counts = unpacking.as_index_values(counts, levels, "counts")
    else:
        counts = coerce.as_indices(counts, "counts")
        if counts.ndim:  # Whether it has an entry for each slot or each sequence would be a guess.
            raise TypeError(
                f"counts must be an int or a Ragged with the offsets of {name}, got shape "
                f"{counts.shape}. For one count in each slot pass r.with_values(counts), and for "
                "one in each sequence js.broadcast(counts, r)."
            )
        if (times := checks.concrete(counts)) is not None:
            checks.check_counts(times, "counts")
            if capacity is None:
                checks.check_size(len(values) * int(times), "capacity * counts")
                return _repeat_evenly(r, times=int(times))
        counts = jnp.full(len(values), counts) if times is None else np.full(len(values), times)
    if counts.ndim != 1:
        raise ValueError(f"counts must have one number in each slot, got values {counts.shape}.")
    if (in_use := host_values(counts, levels)) is not None:
        checks.check_counts(in_use, "counts")
    needed = None if in_use is None else int(in_use.sum(dtype=np.int64))
    size = checks.resolve_size(needed, capacity, "capacity")
    return _repeat_slots(repack(values, levels), counts, capacity=size)


def _checked_repeat(
    r: Any, name: str, axis: Any, counts: Any, num_sequences: Any, capacity: Any = None
) -> Any:
    depth = len(unpack(r, name)[1])
    axis = checks.as_axis(axis, r.ndim, name)
    if axis == 0:
        return _repeat_sequences(r, name, counts, num_sequences, capacity)
    if axis < depth:
        raise ValueError(
            f"axis counts in r.shape, which is {r.shape}. To repeat the elements of the innermost "
            f"sequences pass axis={depth}; got axis={axis}."
        )
    if num_sequences is not None:
        raise ValueError(
            f"axis={axis} keeps the sequences, and takes no num_sequences. Use resize."
        )
    if axis == depth:
        return _repeat_elements(r, name, counts, capacity)
    if capacity is not None:
        raise ValueError(f"axis={axis} repeats features, and keeps the capacity. Use resize.")
    times = checks.as_size(counts, "counts")
    return slotwise.apply(lambda x: _upsample(x, times, axis - depth), {name: r})


def repeat(
    r: Tree,
    counts: Values | Ragged[Any],
    *,
    axis: int = 0,
    capacity: int | Mapping[Any, int] | None = None,
    num_sequences: int | None = None,
) -> Tree:
    """Repeats whole sequences, or as `np.repeat` does, the elements within each.

    Args:
        r: A batch of B sequences, or a pytree of them. For axis 0 it must not be nested.
        counts: Not negative: an int for all, or else `[B]` for axis 0, and for the ragged axis a
            `Ragged` with the offsets of `r`.
        axis: It counts in `r.shape`. Along axis 0 each copy is a sequence of its own. The innermost
            ragged axis, which is 1 unless `r` is nested, lengthens each sequence.
        capacity: The slots of the result; for a dict, perhaps a dict of those. With an int for
            `counts` it defaults to N times that, or eagerly along axis 0 to an exact fit. Otherwise
            it defaults to an exact fit, and is required when traced.
        num_sequences: For axis 0, the sequences of the result. Defaults to an exact fit, and is
            required when `counts` is traced. Extra ones are empty.

    Example:
        >>> js.repeat(js.from_list([[1, 2], [3], [4]]), [2, 0, 1])
        Ragged([[1, 2], [1, 2], [4]], dtype=int32, capacity=5)
        >>> durations = js.from_list([[2, 0], [3]])
        >>> js.repeat(js.from_list([[7, 8], [9]]), durations, axis=1)
        Ragged([[7, 7], [9, 9, 9]], dtype=int32, capacity=5)
    """
    sizes: dict[str, Any] = {"num_sequences": num_sequences, "capacity": capacity}
    return unpacking.each_batch(_checked_repeat, r, "r", axis=axis, counts=counts, **sizes)
