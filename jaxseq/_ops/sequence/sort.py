"""Sorting within each sequence."""

from __future__ import annotations

from jax import Array

from jaxseq._base.indexing import vmap_features
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, V
from jaxseq._core.roles import PerSlot
from jaxseq._core.unpacking import unpack_real
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.offsets.offset_math import slots_to_positions
from jaxseq._kernels.scatter.gather_scatter import gather_along
from jaxseq._kernels.sort.order import order_key
from jaxseq._kernels.sort.stable import segment_argsort


@op(cost=16, moves=True)
def _sort(r: Ragged, *, descending: bool, positions: bool) -> PerSlot[Array]:
    x, offsets = materialize(r.values), r.offsets
    slots = vmap_features(
        lambda keys: segment_argsort(keys, offsets), order_key(x, flip=descending)
    )
    if positions:
        return slots_to_positions(slots, offsets, offsets)
    return gather_along(x, offset_math.mask_tail(slots, offsets, -1))


def sort(r: Ragged[V], *, descending: bool = False) -> Ragged[V]:
    """Sorts each sequence stably, each feature independently. Shapes are kept; NaN is highest.

    Example:
        >>> js.sort(js.from_list([[3, 1, 2], [5, 4]]))
        Ragged([[1, 2, 3], [4, 5]], dtype=int32, capacity=5)
    """
    unpack_real(r)
    return _sort(r, descending=bool(descending), positions=False)


def argsort(r: Ragged[V], *, descending: bool = False) -> Ragged[V]:
    """The int32 positions, shaped like the values, that `sort` each sequence with `take_along`.

    Example:
        >>> js.argsort(js.from_list([[3, 1, 3], [5, 4]]), descending=True)
        Ragged([[0, 2, 1], [0, 1]], dtype=int32, capacity=5)
    """
    unpack_real(r)
    return _sort(r, descending=bool(descending), positions=True)
