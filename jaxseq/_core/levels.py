"""Checks on the offsets of an unpacked batch."""

import operator
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxseq._base import checks, coerce
from jaxseq._base.tracing.transforms import jit
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.offsets.offset_math import Levels


def validate(offsets: np.ndarray, capacity: int, name: str) -> None:
    """Raises unless concrete offsets are valid."""
    if offsets[-1] > capacity:
        raise ValueError(
            f"{name} end at {offsets[-1]}, past the capacity of {capacity}. Give the values more "
            "slots. If this came out of jit, an op there outgrew its capacity or got bad input."
        )
    if offsets[0] != 0:
        raise ValueError(
            f"{name} must start at 0, got {offsets[0]}. Slice the values and subtract the first "
            "offset; to split a batch over devices, give each shard its own offsets "
            "(batches(..., num_shards=))."
        )
    decreases = offsets[1:] < offsets[:-1]
    if np.count_nonzero(decreases):
        at = int(decreases.argmax())
        raise ValueError(
            f"{name} must never decrease, but go from {offsets[at]} to {offsets[at + 1]} at index "
            f"{at + 1}. If these are lengths, use from_lengths."
        )


def refuse_stacked(offsets: Any, name: str) -> None:
    if getattr(offsets, "ndim", 1) > 1:
        raise ValueError(
            f"{name} is a stack of batches (its offsets have shape {offsets.shape}), which is for "
            "transport only. Map over the leading axis with jax.vmap."
        )


@jit("capacity")
def _invalidate_unless_valid(offsets: Array, capacity: int) -> Array:
    return validity.invalidate(offsets, capacity, bad_batch=~validity.is_valid(offsets, capacity))


def as_new_offsets(offsets: Array, capacity: int) -> Array:
    """Checks what a constructor was given. Traced offsets that are wrong come out invalid."""
    host = checks.concrete(offsets)
    if host is None:
        return _invalidate_unless_valid(offsets, capacity)
    validate(host, capacity, "offsets")
    return coerce.on_device(offsets)


def as_level(offsets: Any, values: Array, name: str) -> Array:
    """Checks the type, shape and sharding of one level of the batch called `name`."""
    level = coerce.as_indices(offsets, f"{name}.offsets", ndim=1)
    if values.ndim == 0 or len(level) == 0:
        raise ValueError(
            f"{name} needs values [N, ...] and offsets [B + 1], got shapes {values.shape} and "
            f"{level.shape}."
        )
    if isinstance(level, jax.Array) and any(jax.typeof(level).sharding.spec):
        raise ValueError(
            f"{name}.offsets are sharded over a mesh axis, which splits sequences. Give "
            "each shard its own offsets: batches(..., num_shards=) with shard_map(jax.vmap(f))."
        )
    return level


@jit("capacity")
def _invalidate_unless_equal(offsets: Array, other: Array, capacity: int) -> Array:
    differs = offsets != other
    return validity.invalidate(offsets, capacity, differs[:-1] | differs[1:], bad_batch=differs[-1])


def common_levels(
    first: Levels, second: Levels, capacities: tuple[int, int], names: str
) -> tuple[Array, ...]:
    """The levels that two arguments must share; invalid ones if traced offsets differ."""
    shared = len(first) == len(second) and all(map(operator.is_, first, second))
    if shared and capacities[0] == capacities[1]:
        return tuple(first)
    sizes = [[len(offsets) - 1 for offsets in levels] for levels in (first, second)]
    if sizes[0] != sizes[1] or capacities[0] != capacities[1]:
        raise ValueError(
            f"{names} must have equal offsets and capacity, got {sizes[0]} sequences in "
            f"{capacities[0]} slots and {sizes[1]} sequences in {capacities[1]} slots. If their "
            "lengths are equal, give one the sizes of the other with resize."
        )
    levels, limits = [], offset_math.capacities(first, capacities[0])
    for offsets, other, capacity in zip(first, second, limits, strict=True):
        if offsets is not other:
            a, b = checks.concrete(offsets), checks.concrete(other)
            if a is None or b is None:
                offsets = _invalidate_unless_equal(offsets, other, capacity)
            elif (a != b).any():
                at = int((a != b).argmax())
                raise ValueError(
                    f"{names} must have equal offsets, but offset {at} is {a[at]} in one and "
                    f"{b[at]} in the other. Build one from the other with with_values."
                )
        levels.append(offsets)
    return tuple(levels)


def paired(levels: Levels, other_levels: Levels, name: str, other_name: str) -> Levels:
    """Checks that the innermost sequences of two batches pair up. Returns the first's levels."""
    batches = len(levels[-1]) - 1, len(other_levels[-1]) - 1
    if len(levels) != len(other_levels) or batches[0] != batches[1]:
        raise ValueError(
            f"{name} must have a sequence for each one of {other_name}. They need equal depth, got "
            f"{len(levels)} and {len(other_levels)}, and the same number of sequences, got "
            f"{batches[0]} and {batches[1]}. Align them with take."
        )
    names = f"The outer levels of {name} and {other_name}"
    return (*common_levels(levels[:-1], other_levels[:-1], batches, names), levels[-1])


_inherit = jit("capacity", "source_capacity")(validity.inherit)
_cascade = jit("capacity")(validity.cascade)


def inherit(levels: Levels, capacity: int, source: Levels, source_capacity: int) -> Levels:
    """`levels`, made invalid wherever the innermost sequences that pair with theirs are."""
    is_same = source[-1] is levels[-1] and capacity == source_capacity
    if is_same or checks.concrete(source[-1]) is not None:
        return levels  # Concrete offsets have been checked, and should stay concrete.
    return (*levels[:-1], _inherit(levels[-1], capacity, source[-1], source_capacity))


def cascade(levels: Levels, capacity: int) -> Levels:
    """`validity.cascade`, unless the outer levels are concrete and so have been checked."""
    if all(checks.concrete(offsets) is not None for offsets in levels[:-1]):
        return levels
    return (levels[0], *_cascade(levels, capacity)[1:])
