"""Checks on two batches whose sequences pair up, though their lengths differ."""

from jax import Array

from jaxseq._base import checks
from jaxseq._base.tracing.transforms import jit
from jaxseq._core.levels import common_levels
from jaxseq._kernels.offsets import validity
from jaxseq._kernels.offsets.offset_math import Levels

_inherit = jit("capacity", "source_capacity")(validity.inherit)


def check_same_batch(offsets: Array, other: Array, names: str) -> None:
    if len(offsets) != len(other):
        raise ValueError(
            f"{names} must hold the same number of sequences, got {len(offsets) - 1} and "
            f"{len(other) - 1}. Sequence i of one pairs with sequence i of the other: align them "
            "with take."
        )


def paired_levels(levels: Levels, other_levels: Levels, name: str, other_name: str) -> Levels:
    """Checks that the innermost sequences of two batches pair up. Returns the first's levels."""
    batches = len(levels[-1]) - 1, len(other_levels[-1]) - 1
    if len(levels) != len(other_levels) or batches[0] != batches[1]:
        raise ValueError(
            f"{name} must have a sequence for each one of {other_name}: got {batches[0]} sequences "
            f"in {len(levels)} levels for {batches[1]} in {len(other_levels)}."
        )
    names = f"The outer levels of {name} and {other_name}"
    return (*common_levels(levels[:-1], other_levels[:-1], batches, names), levels[-1])


def result_offsets(
    offsets: Array, capacity: int, other: Array, other_capacity: int, names: str
) -> Array:
    """The offsets of a result for each slot of the first batch: invalid wherever either is."""
    check_same_batch(offsets, other, names)
    if checks.concrete(other) is not None or (other is offsets and capacity == other_capacity):
        return offsets  # Concrete offsets have been checked, and should stay concrete.
    return _inherit(offsets, capacity, other, other_capacity)
