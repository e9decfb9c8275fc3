"""Where each sequence has its extreme."""

from typing import cast

from jax import Array

from jaxseq._base.indexing import per_row
from jaxseq._core import nesting
from jaxseq._core.ragged import Ragged, V
from jaxseq._core.unpacking import unpack_real
from jaxseq._kernels.barrier import pinned
from jaxseq._kernels.extremes import extreme, first_reaching
from jaxseq._kernels.offsets import or_empty


@nesting.per_sequence
def _arg_extreme(x: Array, offsets: Array, *, largest: bool) -> Array:
    x = pinned(x)
    slot = first_reaching(extreme(x, offsets, largest), x, offsets)
    return or_empty(slot - per_row(offsets[:-1], slot.ndim), offsets, -1)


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
