"""Sorting within each sequence."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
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


def _by_comparator(keys: Array, offsets: Array) -> Array:
    operands = offset_math.segment_ids(offsets, len(keys)), keys, iota(len(keys))
    return lax.sort(operands, num_keys=3, is_stable=False)[2]


def _by_packing(keys: Array, offsets: Array) -> Array:
    """Packs sequence, key and position in one int64, which XLA sorts five times as fast.

    A sequence of length L has the range of L * 2**32 numbers from its start * 2**32 on, which
    `key * L + position` fills. The tail counts as one more sequence.
    """
    size = len(keys)
    cuts = jnp.pad(jnp.minimum(offsets, size), (0, 1), constant_values=size)
    ids = offset_math.segment_ids(offsets, size)
    starts, lengths = take_rows(cuts, ids), jnp.maximum(take_rows(jnp.diff(cuts), ids), 1)
    with jax.enable_x64(True):
        base, length = starts.astype(jnp.int64) << 32, lengths.astype(jnp.int64)
        place = (iota(size) - starts).astype(jnp.int64)
        packed = base + (keys.astype(jnp.int64) + 2**31) * length + place
        return starts + lax.rem(lax.sort(packed, is_stable=False) - base, length).astype(jnp.int32)  # type: ignore[no-any-return]


def sorted_slots(keys: Array, offsets: Array) -> Array:
    """The slots in stable order of their `[N]` keys within each sequence."""
    if keys.dtype != jnp.int32:
        return _by_comparator(keys, offsets)
    return lax.platform_dependent(keys, offsets, cpu=_by_packing, default=_by_comparator)  # type: ignore[no-any-return]


def slots_to_positions(slots: Array, offsets: Array, cuts: Array) -> Array:
    """Turns slots of `offsets`, laid out by `cuts`, into places within their sequences."""
    starts = offset_math.expand(offsets[:-1], cuts, len(slots))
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
    return _sort(*unpack_real(r), descending=bool(descending), positions=False)


def argsort(r: Ragged, *, descending: bool = False) -> Ragged:
    """The int32 positions, shaped like the values, that `sort` each sequence with `take_along`.

    Example:
        >>> js.argsort(js.from_list([[3, 1, 3], [5, 4]]), descending=True)
        Ragged([[0, 2, 1], [0, 1]], dtype=int32, capacity=5)
    """
    return _sort(*unpack_real(r), descending=bool(descending), positions=True)
