"""`top_k` and `kth_value`, for ragged batches and dense arrays alike."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._core import checks, dtypes, nesting, rows, tiles
from jaxseq._core import offsets as offset_math
from jaxseq._core.arrays import iota, put_rows, take_rows, where_rows
from jaxseq._core.checks import Values
from jaxseq._core.order import highest_key, order_key
from jaxseq._core.ragged import Ragged, unpack
from jaxseq._core.transforms import jit, vary_like
from jaxseq._dense import top_k as dense
from jaxseq._sequence import runs
from jaxseq._sequence.rearrange import compact
from jaxseq._sequence.reduce import or_empty
from jaxseq._sequence.sort import each_feature, slots_to_positions, sorted_slots

# Up to here, a round for each result beats a pass over the buffer for each bit of the key.
_FEW = 64


class TopK(NamedTuple):
    """The result of `top_k`: two arrays, or two `Ragged` batches with equal offsets.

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
    """For a small k: a tournament. Each round takes every sequence's best from its best tile."""
    batch, lowest = len(offsets) - 1, dtypes.limits(keys.dtype)[0]
    width = min(1 << max(math.isqrt(len(keys) // batch).bit_length() - 1, 0), 16)
    count, place = len(keys) // width + batch, iota(width)[None]
    first_tile = offset_math.count_before(-(-offset_math.lengths(offsets) // width))
    owner = offset_math.segment_ids(first_tile, count)
    starts = take_rows(offsets, owner) + (iota(count) - take_rows(first_tile, owner)) * width
    sizes = jnp.clip(take_rows(offsets[1:], owner) - starts, 0, width)
    table = take_rows(keys, starts[:, None] + place)

    def peak(rows: Array, left: Array) -> Array:
        """`left` has a bit for each slot of the tile that is still in the running."""
        return jnp.where((left[:, None] >> place) & 1 == 1, rows, lowest).max(1)

    def take_best(i: Array, state: Any) -> Any:
        peaks, left, found = state
        best = put_rows(jnp.full(batch, lowest, keys.dtype), owner, peaks, "max")
        leads = (peaks == take_rows(best, owner)) & (left != 0)
        tile = put_rows(
            jnp.full(batch, count, jnp.int32), owner, jnp.where(leads, iota(count), count), "min"
        )
        rows, bits = take_rows(table, tile), take_rows(left, tile)
        wins = (rows == best[:, None]) & ((bits[:, None] >> place) & 1 == 1)
        at = jnp.where(wins, place, width).min(1)
        bits &= ~(1 << at)
        target = jnp.where(i < offset_math.lengths(cuts), cuts[:-1] + i, -1)
        return (
            put_rows(peaks, tile, peak(rows, bits)),
            put_rows(left, tile, bits),
            put_rows(found, target, take_rows(starts, tile) + at),
        )

    left = (1 << sizes) - 1
    state = vary_like((peak(table, left), left, jnp.zeros(capacity, jnp.int32)))
    return lax.fori_loop(jnp.int32(0), jnp.int32(k), take_best, state)[2]  # type: ignore[no-any-return]


def _by_threshold(keys: Array, offsets: Array, cuts: Array, k: int, capacity: int) -> Array:
    """Finds each sequence's k-th key bit by bit, and orders only what reaches it."""
    counts, size = offset_math.lengths(cuts), len(keys)

    def count(compare: Any, bar: Array) -> Array:
        return tiles.reduce(
            tiles.ADD, keys, offsets, lambda x, _, bar: compare(x, bar).astype(jnp.int32), bar
        )

    bar = highest_key(
        lambda bar: count(lax.ge, bar) >= counts, vary_like(counts.astype(keys.dtype), keys)
    )
    # Of the ties with the k-th key, the earliest fill what room is left.
    bars = offset_math.expand(bar, offsets, size)
    ties = offset_math.count_before(keys == bars)
    limit = offset_math.expand(
        take_rows(ties, offsets[:-1]) + counts - count(lax.gt, bar), offsets, size
    )
    chosen, _ = compact((keys > bars) | ((keys == bars) & (ties[:-1] < limit)), offsets, capacity)
    place, lowest = iota(k)[None], dtypes.limits(keys.dtype)[0]
    slots = take_rows(chosen, cuts[:-1, None] + place)
    order = dense.largest_keys(
        jnp.where(place < counts[:, None], take_rows(keys, slots), lowest), k
    )
    ranked = jnp.take_along_axis(slots, order, axis=1).reshape(-1)
    return take_rows(ranked, runs.sources(iota(len(counts)) * k, cuts, capacity))  # type: ignore[no-any-return]


def _by_sorting(keys: Array, offsets: Array, cuts: Array, k: int, capacity: int) -> Array:
    """For a k so large that the result has the capacity of the input."""
    return take_rows(sorted_slots(~keys, offsets), runs.sources(offsets[:-1], cuts, capacity))  # type: ignore[no-any-return]


def _choose(x: Array, offsets: Array, k: int, largest: bool) -> tuple[Array, Array]:
    """The slots of each sequence's top k, in order (-1 in the tail), and their offsets."""
    k, batch = min(k, len(x)), len(offsets) - 1
    capacity = min(len(x), batch * k)
    cuts = offset_math.count_before(jnp.clip(offset_math.lengths(offsets), 0, k))
    keys = order_key(x, flip=not largest)
    if capacity == 0 or x.size == 0:
        slots = jnp.zeros((capacity, *x.shape[1:]), jnp.int32)
    else:
        method = _one_by_one if k <= _FEW else _by_threshold if batch * k <= len(x) else _by_sorting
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


@jit(2, 3, 4)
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
        `Ragged`, with lengths `min(length, k)` and capacity `min(N, B * k)`.

    Example:
        >>> js.top_k(jnp.array([[3, 9, 5]]), 2).values
        Array([[9, 5]], dtype=int32)
        >>> js.top_k(js.from_list([[3, 9, 5], [7], []]), 2).indices
        Ragged([[1, 2], [0], []], dtype=int32, capacity=4)
    """
    values, levels, k, axis = _check(x, k, axis, least=0)
    if levels is None:
        return TopK(*dense.top_k(values, k, bool(largest), axis))
    return TopK(*_ragged_top_k(values, levels, k=k, largest=bool(largest)))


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
