"""`top_k` and `kth_value`, for ragged batches and dense arrays alike."""

from __future__ import annotations

from typing import Any, overload

import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import checks, coerce
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import take_rows
from jaxseq._core import axes
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, V, unpack
from jaxseq._core.results import TopK
from jaxseq._core.roles import PerSequence, PerSlot, Resized, Shared
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.offsets.offset_math import Levels, fill_empty, slots_to_positions
from jaxseq._kernels.scatter.gather_scatter import gather_along
from jaxseq._kernels.top_k import top_k as kernels


@op
def _dense_top_k(x: Shared[Array], *, k: int, largest: bool, axis: int) -> Shared[TopK[Array]]:
    return TopK(*kernels.dense_top_k(x, k, largest, axis))


def _capacity(x: Ragged[Any], *, k: int, **_: Any) -> int:
    return min(len(x.flat_values), (len(x.levels[-1]) - 1) * k)


@op(cost=8, sizes=_capacity, moves=True)
def _ragged_top_k(x: Ragged, *, k: int, largest: bool) -> Resized[TopK[Ragged]]:
    values = materialize(x.values)
    slots, offsets = kernels.segment_top_k(values, x.offsets, k, largest)
    results = gather_along(values, slots), slots_to_positions(slots, x.offsets, offsets)
    return TopK(*(Ragged.unchecked(y, offsets) for y in results))


@op(cost=4, moves=True)
def _slotwise_top_k(x: Ragged, *, k: int, largest: bool, axis: int) -> PerSlot[TopK[Array]]:
    results = kernels.dense_top_k(x.values, k, largest, axis)
    return TopK(*(offset_math.mask_tail(y, x.offsets) for y in results))


@op
def _dense_kth_value(
    x: Shared[Array], empty: Shared[Array], *, k: int, largest: bool, axis: int
) -> Shared[Array]:
    if k == 0:
        return jnp.broadcast_to(empty, x.shape[:axis] + x.shape[axis + 1 :])
    values = kernels.dense_top_k(x, k, largest, axis)[0]
    return lax.index_in_dim(values, k - 1, axis, keepdims=False)


@op(cost=8, moves=True)
def _ragged_kth_value(
    x: Ragged, empty: Shared[Array], *, k: int, largest: bool
) -> PerSequence[Array]:
    values = materialize(x.values)
    slots, offsets = kernels.segment_top_k(values, x.offsets, k, largest)
    last = fill_empty(take_rows(slots, offsets[1:] - 1), offsets, -1)
    return fill_empty(gather_along(values, last), x.offsets, empty)


@op(cost=4, moves=True)
def _slotwise_kth_value(
    x: Ragged, empty: Shared[Array], *, k: int, largest: bool, axis: int
) -> PerSlot[Array]:
    result: Array = _dense_kth_value(x.values, empty, k=k, largest=largest, axis=axis)
    return offset_math.mask_tail(result, x.offsets)


def _check(x: Any, k: Any, axis: Any, minimum: int) -> tuple[Array, Levels, int, int]:
    """Returns the values, the levels (none if dense), `k` clamped to the length, and the axis."""
    k = checks.as_int(k, "k")
    if k < minimum:
        raise ValueError(
            f"k must be at least {minimum}, got {k}. For the smallest pass largest=False."
        )
    if isinstance(x, Ragged):
        values, levels = unpack(x, "x")
        axis = axes.of_values(axis, x, "x")
    else:
        values, levels = coerce.as_array(x, "x"), ()
        axis = checks.as_axis(-1 if axis is None else axis, values.ndim, "x")
    checks.check_real(values.dtype, "x")
    return values, levels, min(k, values.shape[axis]), axis


@overload
def top_k(
    x: Ragged[V], k: int, *, largest: bool = True, sorted: bool = True, axis: int | None = None
) -> TopK[Ragged[V]]: ...
@overload
def top_k(
    x: Values, k: int, *, largest: bool = True, sorted: bool = True, axis: int | None = None
) -> TopK[Array]: ...
def top_k(
    x: Values | Ragged[Any],
    k: int,
    *,
    largest: bool = True,
    sorted: bool = True,
    axis: int | None = None,
) -> TopK[Any]:
    """The k largest or smallest elements along an axis, or of each sequence.

    Exact for every real dtype. Ties go to the lower index, the two zeros tie, and NaN ranks
    above +inf. The values are differentiable.

    Args:
        x: An array, or a `Ragged`, whose trailing features are ranked independently.
        k: Static. Above the length it clamps.
        largest: False selects the smallest.
        sorted: False permits any order.
        axis: By default an array's last, or within each sequence. For a `Ragged` it refers to
            `x.shape`, so -1 ranks the last axis of each slot.

    Returns:
        Both fields are of the type of `x`, and `axis` has `min(k, length)` entries. Ranked within
        each sequence, they have lengths `min(length, k)` and capacity `min(N, B * k)`.

    Example:
        >>> js.top_k(jnp.array([[3, 9, 5]]), 2).values
        Array([[9, 5]], dtype=int32)
        >>> js.top_k(js.from_list([[3, 9, 5], [7], []]), 2).indices
        Ragged([[1, 2], [0], []], dtype=int32, capacity=4)
    """
    values, levels, k, axis = _check(x, k, axis, minimum=0)
    if not levels:
        return _dense_top_k(values, k=k, largest=bool(largest), axis=axis)
    if axis:
        return _slotwise_top_k(x, k=k, largest=bool(largest), axis=axis)
    return _ragged_top_k(x, k=k, largest=bool(largest))


@overload
def kth_value(
    x: Ragged[V], k: int, *, largest: bool = True, axis: None = None, empty: Values = 0
) -> V: ...
@overload
def kth_value(
    x: Ragged[V], k: int, *, largest: bool = True, axis: int, empty: Values = 0
) -> V | Ragged[V]: ...
@overload
def kth_value(
    x: Values, k: int, *, largest: bool = True, axis: int | None = None, empty: Values = 0
) -> Array: ...
def kth_value(
    x: Values | Ragged[Any],
    k: int,
    *,
    largest: bool = True,
    axis: int | None = None,
    empty: Values = 0,
) -> Array | Ragged[Any]:
    """The last of the values that `top_k` returns.

    Args:
        x: An array or a `Ragged`.
        k: Counts from 1. Above the length it clamps, in each sequence.
        largest: False counts from the smallest.
        axis: As in `top_k`.
        empty: The result where there is no element.

    Returns:
        `x` without `axis`: `[B, ...]` if that is the one within each sequence.

    Example:
        >>> js.kth_value(js.from_list([[3, 9, 5], [7], []]), 2, empty=-1)
        Array([ 5,  7, -1], dtype=int32)
    """
    values, levels, k, axis = _check(x, k, axis, minimum=1)
    row = values.shape[1 if levels else 0 : axis] + values.shape[axis + 1 :]
    fill = coerce.as_fill(empty, values.dtype, "empty", row)
    if not levels:
        return _dense_kth_value(values, fill, k=k, largest=bool(largest), axis=axis)
    if axis:
        return _slotwise_kth_value(x, fill, k=k, largest=bool(largest), axis=axis)
    return _ragged_kth_value(x, fill, k=k, largest=bool(largest))
