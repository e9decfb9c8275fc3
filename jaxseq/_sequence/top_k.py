"""`top_k` and `kth_value`, for ragged batches and dense arrays alike."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._core import checks, dtypes, nesting, rows, tiles
from jaxseq._core import offsets as offset_math
from jaxseq._core.arrays import iota, per_row, put_rows, take_rows, where_rows
from jaxseq._core.checks import Values
from jaxseq._core.order import order_key
from jaxseq._core.ragged import Ragged, unpack
from jaxseq._core.transforms import vary_like
from jaxseq._dense import top_k as dense
from jaxseq._sequence import runs
from jaxseq._sequence.rearrange import compact
from jaxseq._sequence.reduce import or_empty
from jaxseq._sequence.sort import each_feature, slots_to_positions, sorted_slots

# Up to here, two passes for each result beat one pass for each bit of the key.
_FEW = 24


class TopK(NamedTuple):
    """The result of `top_k`: two arrays, or two `Ragged`s with equal offsets.

    Example:
        >>> values, indices = js.top_k(jnp.array([5, 9, 7]), 1)
        >>> print(values, indices)
        [9] [1]
    """

    values: Any
    """The chosen elements, best first."""
    indices: Any
    """Their int32 places along the axis, or within their sequence."""


jax.export.register_namedtuple_serialization(TopK, serialized_name="jaxseq.TopK")


def _one_by_one(keys: Array, offsets: Array, cuts: Array, k: int, capacity: int) -> Array:
    """For a small k: each round finds every sequence's best slot after the one found last."""
    lowest, highest = dtypes.limits(keys.dtype)
    counts = offset_math.lengths(cuts)

    def remains(key: Array, slot: Array, last: tuple[Array, Array]) -> Array:
        return (key < last[0]) | ((key == last[0]) & (per_row(slot, key.ndim) > last[1]))

    def key_if_remaining(key: Array, slot: Array, last: tuple[Array, Array]) -> Array:
        return jnp.where(remains(key, slot, last), key, lowest)

    def slot_if_best(key: Array, slot: Array, best: tuple[Array, Array]) -> Array:
        slot = per_row(slot, key.ndim)
        return jnp.where((key == best[0]) & (slot > best[1]), slot, checks.MAX_SIZE + 1)

    def find_next(i: Array, state: Any) -> Any:
        last, found = state
        key = tiles.reduce(tiles.MAX, keys, offsets, key_if_remaining, last)
        after = jnp.where(key == last[0], last[1], -1)
        slot = tiles.reduce(tiles.MIN, keys, offsets, slot_if_best, (key, after))
        return (key, slot), put_rows(found, jnp.where(i < counts, cuts[:-1] + i, -1), slot)

    shape = (len(counts), *keys.shape[1:])
    last = jnp.full(shape, highest, keys.dtype), jnp.full(shape, -1, jnp.int32)
    state = vary_like((last, jnp.zeros((capacity, *shape[1:]), jnp.int32)), keys, offsets)
    return lax.fori_loop(jnp.int32(0), jnp.int32(k), find_next, state)[1]  # type: ignore[no-any-return]


def _by_threshold(keys: Array, offsets: Array, cuts: Array, k: int, capacity: int) -> Array:
    """Finds each sequence's k-th key bit by bit, and orders only what reaches it."""
    counts, size = offset_math.lengths(cuts), len(keys)

    def count_reaching(threshold: Array) -> Array:
        return tiles.reduce(
            tiles.ADD, keys, offsets, lambda x, _, t: (x >= t).astype(jnp.int32), threshold
        )

    def try_bit(threshold: Array, bit: Array) -> tuple[Array, None]:
        raised = threshold + (jnp.ones((), keys.dtype) << bit)  # The top bit wraps round to zero.
        return jnp.where(count_reaching(raised) >= counts, raised, threshold), None

    lowest = dtypes.limits(keys.dtype)[0]
    threshold = vary_like(jnp.full(len(counts), lowest, keys.dtype), keys, offsets)
    bits = jnp.arange(8 * keys.dtype.itemsize, dtype=keys.dtype)
    threshold, _ = lax.scan(try_bit, threshold, bits, reverse=True)

    # Each row of candidates: what is above the threshold, then the earliest ties with it.
    bar = take_rows(threshold, offset_math.segment_ids(offsets, size))
    above, above_cuts = compact(keys > bar, offsets, capacity)
    tied, tied_cuts = compact(keys == bar, offsets, size)
    place, ahead = iota(k)[None], offset_math.lengths(above_cuts)[:, None]
    slots = jnp.where(
        place < ahead,
        take_rows(above, above_cuts[:-1, None] + place),
        take_rows(tied, tied_cuts[:-1, None] + place - ahead),
    )
    order = dense.largest_keys(
        jnp.where(place < counts[:, None], take_rows(keys, slots), lowest), k
    )
    ranked = jnp.take_along_axis(slots, order, axis=1).reshape(-1)
    return take_rows(ranked, runs.sources(iota(len(counts)) * k, cuts, capacity))


def _by_sorting(keys: Array, offsets: Array, cuts: Array, k: int, capacity: int) -> Array:
    """For a k so large that the result has the capacity of the input."""
    return take_rows(sorted_slots(~keys, offsets), runs.sources(offsets[:-1], cuts, capacity))


def _choose(x: Array, offsets: Array, k: int, largest: bool) -> tuple[Array, Array]:
    """The slots of each sequence's top k, in order (-1 in the tail), and their offsets."""
    k, batch = min(k, len(x)), len(offsets) - 1
    capacity = min(len(x), batch * k)
    cuts = offset_math.from_lengths(jnp.minimum(offset_math.lengths(offsets), k), capacity)
    keys = order_key(x, flip=not largest)
    if capacity == 0 or x.size == 0:
        slots = jnp.zeros((capacity, *x.shape[1:]), jnp.int32)
    elif k <= _FEW:
        slots = _one_by_one(keys, offsets, cuts, k, capacity)
    else:
        method = _by_threshold if batch * k <= len(x) else _by_sorting
        slots = each_feature(lambda column: method(column, offsets, cuts, k, capacity), keys)
    return where_rows(offset_math.used(cuts, capacity), slots, -1), cuts


@nesting.resizing
def _ragged_top_k(x: Array, offsets: Array, *, k: int, largest: bool) -> tuple[TopK, Array]:
    slots, cuts = _choose(x, offsets, k, largest)
    return TopK(rows.gather_each_feature(x, slots), slots_to_positions(slots, offsets, cuts)), cuts


@nesting.per_sequence
def _ragged_kth_value(x: Array, offsets: Array, empty: Array, *, k: int, largest: bool) -> Array:
    slots, cuts = _choose(x, offsets, k, largest)
    last = or_empty(take_rows(slots, cuts[1:] - 1), cuts, -1)
    return or_empty(rows.gather_each_feature(x, last), offsets, empty)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _dense_kth_value(x: Array, empty: Array, k: int, largest: bool, axis: int) -> Array:
    if k == 0:
        return jnp.broadcast_to(empty, x.shape[:axis] + x.shape[axis + 1 :])
    return lax.index_in_dim(dense.top_k(x, k, largest, axis)[0], k - 1, axis, keepdims=False)


def _check(x: Any, k: Any, axis: Any, least: int) -> tuple[Array, Any, int, int]:
    """Returns the values, the levels (None if dense), `k` clamped to the length, and the axis."""
    k = checks.as_int(k, "k")
    if k < least:
        raise ValueError(
            f"k must be at least {least}, got {k}. For the smallest pass largest=False."
        )
    if isinstance(x, Ragged):
        if checks.as_int(axis, "axis") != -1:
            raise ValueError(
                f"A Ragged is ranked within each sequence and takes no axis, got {axis}."
            )
        (values, levels), axis = unpack(x, "x"), 0
    else:
        values, levels = checks.as_array(x, "x"), None
        axis = checks.as_axis(axis, values.ndim, "x")
    checks.check_real(values.dtype, "x")
    return values, levels, min(k, values.shape[axis]), axis


def top_k(
    x: Values | Ragged, k: int, *, largest: bool = True, sorted: bool = True, axis: int = -1
) -> TopK:
    """The k largest or smallest elements along an axis, or of each sequence.

    Exact for every real dtype. Ties go to the lower index, the two zeros tie, and NaN ranks
    above +inf. The values carry the gradient of the input.

    Args:
        x: An array, or a `Ragged`, whose trailing features are ranked each on its own.
        k: Static. Above the length it clamps.
        largest: False selects the smallest.
        sorted: False permits any order.
        axis: For an array only.

    Returns:
        For an array, `axis` has `min(k, length)` entries. For a `Ragged`, both fields are
        `Ragged`s with lengths `min(length, k)` and capacity `min(N, B * k)`.

    Example:
        >>> js.top_k(jnp.array([[3, 9, 5]]), 2).values
        Array([[9, 5]], dtype=int32)
        >>> js.top_k(js.from_list([[3, 9, 5], [7], []]), 2).indices
        Ragged([[1, 2], [0], []], dtype=int32, capacity=4)
    """
    values, levels, k, axis = _check(x, k, axis, least=0)
    if levels is None:
        return TopK(*dense.top_k(values, k, bool(largest), axis))
    return _ragged_top_k(values, levels, k=k, largest=bool(largest))  # type: ignore[no-any-return]


def kth_value(
    x: Values | Ragged, k: int, *, largest: bool = True, axis: int = -1, empty: Values = 0
) -> Any:
    """The last of the values that `top_k` returns.

    Args:
        x: An array or a `Ragged`.
        k: Counts from 1. Above the length it clamps, for each sequence on its own.
        largest: False counts from the smallest.
        axis: For an array only.
        empty: The result where there is no element.

    Returns:
        The array without `axis`, or `[B, ...]`.

    Example:
        >>> js.kth_value(js.from_list([[3, 9, 5], [7], []]), 2, empty=-1)
        Array([ 5,  7, -1], dtype=int32)
    """
    values, levels, k, axis = _check(x, k, axis, least=1)
    fill = checks.as_fill(
        empty, values.dtype, "empty", values.shape[:axis] + values.shape[axis + 1 :]
    )
    if levels is None:
        return _dense_kth_value(values, fill, k, bool(largest), axis)
    return _ragged_kth_value(values, levels, fill, k=k, largest=bool(largest))
