"""Sorting within each sequence."""

from collections.abc import Callable

import jax
from jax import Array, lax

from jaxseq._core import nesting, rows
from jaxseq._core import offsets as offset_math
from jaxseq._core.arrays import iota, per_row, take_rows, where_rows
from jaxseq._core.order import order_key
from jaxseq._core.ragged import Ragged
from jaxseq._sequence.reduce import unpack_real


def each_feature(fn: Callable[[Array], Array], keys: Array) -> Array:
    """Applies a function of one `[N]` column to every column of `[N, ...]`."""
    if keys.ndim == 1:
        return fn(keys)
    return jax.vmap(lambda column: each_feature(fn, column), 1, 1)(keys)


def sorted_slots(keys: Array, offsets: Array) -> Array:
    """The slots in stable order of their `[N]` keys within each sequence."""
    operands = offset_math.segment_ids(offsets, len(keys)), keys, iota(len(keys))
    return lax.sort(operands, num_keys=3, is_stable=False)[2]


def slots_to_positions(slots: Array, offsets: Array, cuts: Array) -> Array:
    """Turns slots of `offsets`, laid out by `cuts`, into places within their sequences."""
    starts = take_rows(offsets, offset_math.segment_ids(cuts, len(slots)))
    return where_rows(offset_math.used(cuts, len(slots)), slots - per_row(starts, slots.ndim))


@nesting.per_slot
def _sort(x: Array, offsets: Array, *, descending: bool, positions: bool) -> Array:
    slots = each_feature(lambda keys: sorted_slots(keys, offsets), order_key(x, flip=descending))
    if positions:
        return slots_to_positions(slots, offsets, offsets)
    return rows.gather_each_feature(x, where_rows(offset_math.used(offsets, len(x)), slots, -1))


def sort(r: Ragged, *, descending: bool = False) -> Ragged:
    """Sorts each sequence stably, each feature on its own. Shapes are kept; NaN is above +inf.

    Example:
        >>> js.sort(js.from_list([[3, 1, 2], [5, 4]]))
        Ragged([[1, 2, 3], [4, 5]], dtype=int32, capacity=5)
    """
    return _sort(*unpack_real(r), descending=bool(descending), positions=False)  # type: ignore[no-any-return]


def argsort(r: Ragged, *, descending: bool = False) -> Ragged:
    """The int32 positions, shaped like the values, that `sort` each sequence with `take_along`.

    Example:
        >>> js.argsort(js.from_list([[3, 1, 3], [5, 4]]), descending=True)
        Ragged([[0, 2, 1], [0, 1]], dtype=int32, capacity=5)
    """
    return _sort(*unpack_real(r), descending=bool(descending), positions=True)  # type: ignore[no-any-return]
