"""The distinct values of each sequence."""

from __future__ import annotations

from typing import Any, Literal, overload

import jax.numpy as jnp

from jaxseq._base.indexing import pad_rows, take_rows, where_rows
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, V
from jaxseq._core.roles import Resized
from jaxseq._core.unpacking import unpack_real
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.rearrange import ranges
from jaxseq._kernels.scatter.gather_scatter import gather
from jaxseq._kernels.sort.order import order_key
from jaxseq._kernels.sort.stable import segment_argsort


@op(cost=16, moves=True)
def _unique(r: Ragged, *, return_counts: bool) -> Resized[Any]:
    x, offsets = materialize(r.values), r.offsets
    unsorted = order_key(x)
    slots = segment_argsort(unsorted, offsets)
    keys = take_rows(unsorted, slots)
    is_new = (keys != jnp.roll(keys, 1)) | (offset_math.start_flags(offsets, len(x), False) > 0)
    firsts, new_offsets = ranges.compact(is_new, offsets, len(x))
    values = gather(x, where_rows(firsts >= 0, take_rows(slots, firsts), -1), repeats=1)
    if not return_counts:
        return Ragged.unchecked(values, new_offsets)
    starts = pad_rows(firsts, after=1, value=-1)
    counts = jnp.diff(where_rows(starts >= 0, starts, offsets[-1]))
    return Ragged.unchecked(values, new_offsets), Ragged.unchecked(counts, new_offsets)


@overload
def unique(r: Ragged[V], *, return_counts: Literal[False] = False) -> Ragged[V]: ...
@overload
def unique(r: Ragged[V], *, return_counts: Literal[True]) -> tuple[Ragged[V], Ragged[V]]: ...
def unique(r: Ragged[V], *, return_counts: bool = False) -> Ragged[V] | tuple[Ragged[V], Ragged[V]]:
    """The distinct values of each sequence, ascending. Capacity is kept.

    All NaNs are one value, as are the two zeros. The first occurrence gets the gradient.

    Args:
        r: Scalars `[N]`.
        return_counts: Also return how often each occurs, as int32 with the same offsets.

    Example:
        >>> values, counts = js.unique(js.from_list([[3, 1, 3], [2, 2]]), return_counts=True)
        >>> values.tolist(), counts.tolist()
        ([[1, 3], [2]], [[1, 2], [2]])
    """
    values, _ = unpack_real(r)
    if values.ndim != 1:
        raise ValueError(
            f"unique needs scalars, got trailing shape {values.shape[1:]}. Pick a feature, as in "
            "r[..., 0]."
        )
    return _unique(r, return_counts=bool(return_counts))
