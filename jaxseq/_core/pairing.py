"""Two batches whose sequences meet one by one, though their lengths differ."""

from jax import Array

from jaxseq._base import checks
from jaxseq._base.transforms import jit
from jaxseq._kernels import validity

_inherit = jit(1, 3)(validity.inherit)


def check_same_batch(offsets: Array, other: Array, names: str) -> None:
    if len(offsets) != len(other):
        raise ValueError(
            f"{names} must hold the same number of sequences, got {len(offsets) - 1} and "
            f"{len(other) - 1}. Sequence i of one meets sequence i of the other: line them up "
            "with take."
        )


def result_offsets(
    offsets: Array, capacity: int, other: Array, other_capacity: int, names: str
) -> Array:
    """The offsets of a result for each slot of the first batch: invalid wherever either is."""
    check_same_batch(offsets, other, names)
    if checks.concrete(other) is not None or (other is offsets and capacity == other_capacity):
        return offsets  # Concrete offsets have been checked, and should stay concrete.
    return _inherit(offsets, capacity, other, other_capacity)
