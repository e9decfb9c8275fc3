"""The position of each sequence's maximum or minimum."""

from typing import cast

from jax import Array

from jaxseq._base.indexing import unsqueeze_to
from jaxseq._core import nesting
from jaxseq._core.ragged import Ragged, V
from jaxseq._core.unpacking import unpack_real
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.offsets.offset_math import fill_empty
from jaxseq._kernels.segment.extremes import extreme, first_slot_of


@nesting.per_sequence
def _arg_extreme(x: Array, offsets: Array, *, largest: bool) -> Array:
    x = materialize(x)
    slot = first_slot_of(extreme(x, offsets, largest), x, offsets)
    return fill_empty(slot - unsqueeze_to(offsets[:-1], slot.ndim), offsets, -1)


def argmax(r: Ragged[V]) -> V:
    """The position of each sequence's first maximum or first NaN: int32 `[B, ...]`, -1 if empty.

    Example:
        >>> js.argmax(js.from_list([[1, 5, 5], [], [2]]))
        Array([ 1, -1,  0], dtype=int32)
    """
    return cast(V, _arg_extreme(*unpack_real(r), largest=True))


def argmin(r: Ragged[V]) -> V:
    """The position of each sequence's first minimum or first NaN: int32 `[B, ...]`, -1 if empty.

    Example:
        >>> js.argmin(js.from_list([[5, 1, 1], [], [2]]))
        Array([ 1, -1,  0], dtype=int32)
    """
    return cast(V, _arg_extreme(*unpack_real(r), largest=False))
