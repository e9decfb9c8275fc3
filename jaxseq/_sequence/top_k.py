"""`top_k` and `kth_value`, for ragged batches and dense arrays alike."""

from typing import Any, Generic, NamedTuple, cast, overload

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import checks, coerce
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import take_rows, where_rows
from jaxseq._base.transforms import jit
from jaxseq._core import nesting
from jaxseq._core.ragged import Ragged, V, unpack
from jaxseq._kernels import top_k as kernels
from jaxseq._kernels.barrier import pinned
from jaxseq._kernels.gather_scatter import gather_along
from jaxseq._kernels.offsets import Levels, or_empty, used
from jaxseq._kernels.sort import slots_to_positions


class TopK(NamedTuple, Generic[V]):
    """The result of `top_k`: two arrays, or two `Ragged` batches with equal offsets.

    Example:
        >>> values, indices = js.top_k(jnp.array([5, 9, 7]), 1)
        >>> print(values, indices)
        [9] [1]
    """

    values: V
    """The chosen elements, best first."""
    indices: V
    """Their int32 places along the axis, or within their sequence."""


jax.export.register_namedtuple_serialization(TopK, serialized_name="jaxseq.TopK")

_dense_top_k = jit(1, 2, 3)(kernels.along_axis)


@nesting.resizing
def _ragged_top_k(x: Array, offsets: Array, *, k: int, largest: bool) -> tuple[TopK[Array], Array]:
    x = pinned(x)
    slots, cuts = kernels.of_sequences(x, offsets, k, largest)
    return TopK(gather_along(x, slots), slots_to_positions(slots, offsets, cuts)), cuts


@nesting.per_slot
def _slotwise_top_k(x: Array, offsets: Array, *, k: int, largest: bool, axis: int) -> TopK[Array]:
    results = _dense_top_k(x, k, largest, axis)
    return TopK(*(where_rows(used(offsets, len(x)), result) for result in results))


@jit(2, 3, 4)
def _dense_kth_value(x: Array, empty: Array, k: int, largest: bool, axis: int) -> Array:
    if k == 0:
        return jnp.broadcast_to(empty, x.shape[:axis] + x.shape[axis + 1 :])
    return lax.index_in_dim(_dense_top_k(x, k, largest, axis)[0], k - 1, axis, keepdims=False)


@nesting.per_sequence
def _ragged_kth_value(x: Array, offsets: Array, empty: Array, *, k: int, largest: bool) -> Array:
    x = pinned(x)
    slots, cuts = kernels.of_sequences(x, offsets, k, largest)
    last = or_empty(take_rows(slots, cuts[1:] - 1), cuts, -1)
    return or_empty(gather_along(x, last), offsets, empty)


@nesting.per_slot
def _slotwise_kth_value(
    x: Array, offsets: Array, empty: Array, *, k: int, largest: bool, axis: int
) -> Array:
    return where_rows(used(offsets, len(x)), _dense_kth_value(x, empty, k, largest, axis))


def _axis_of_values(axis: Any, values: Array, levels: Levels) -> int:
    """Turns an axis of `r.shape` into one of the flat values, where 0 is within each sequence."""
    if axis is None:
        return 0
    number = checks.as_axis(axis, len(levels) + values.ndim, "x") - len(levels)
    if number < 0:
        raise ValueError(
            f"axis {axis} of x runs across sequences, and a Ragged takes no axis before "
            f"{len(levels)}, which ranks within each. Leave axis out, or use to_padded."
        )
    return number


def _check(x: Any, k: Any, axis: Any, least: int) -> tuple[Array, Levels, int, int]:
    """Returns the values, the levels (none if dense), `k` clamped to the length, and the axis."""
    k = checks.as_int(k, "k")
    if k < least:
        raise ValueError(
            f"k must be at least {least}, got {k}. For the smallest pass largest=False."
        )
    if isinstance(x, Ragged):
        values, levels = unpack(x, "x")
        axis = _axis_of_values(axis, values, levels)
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
    above +inf. The values carry the gradient of the input.

    Args:
        x: An array, or a `Ragged`, whose trailing features are ranked each on its own.
        k: Static. Above the length it clamps.
        largest: False selects the smallest.
        sorted: False permits any order.
        axis: By default an array's last, or within each sequence. For a `Ragged` it counts on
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
    values, levels, k, axis = _check(x, k, axis, least=0)
    if not levels:
        return TopK(*_dense_top_k(values, k, bool(largest), axis))
    if axis:
        return TopK(*_slotwise_top_k(values, levels, k=k, largest=bool(largest), axis=axis))
    return TopK(*_ragged_top_k(values, levels, k=k, largest=bool(largest)))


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
        k: Counts from 1. Above the length it clamps, for each sequence on its own.
        largest: False counts from the smallest.
        axis: As in `top_k`.
        empty: The result where there is no element.

    Returns:
        `x` without `axis`: `[B, ...]` if that is the one within each sequence.

    Example:
        >>> js.kth_value(js.from_list([[3, 9, 5], [7], []]), 2, empty=-1)
        Array([ 5,  7, -1], dtype=int32)
    """
    values, levels, k, axis = _check(x, k, axis, least=1)
    row = values.shape[1 if levels else 0 : axis] + values.shape[axis + 1 :]
    fill = coerce.as_fill(empty, values.dtype, "empty", row)
    if not levels:
        return _dense_kth_value(values, fill, k, bool(largest), axis)
    if axis:
        return _slotwise_kth_value(values, levels, fill, k=k, largest=bool(largest), axis=axis)
    return cast(Array, _ragged_kth_value(values, levels, fill, k=k, largest=bool(largest)))
