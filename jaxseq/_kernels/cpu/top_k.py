"""The top k of each row on CPU, where only float32 reaches XLA's heap and the rest is sorted."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import loops
from jaxseq._base.indexing import any_set, fold, iota, take_rows
from jaxseq._kernels.cpu import bit_sets, sort, threshold
from jaxseq._kernels.order import flip_negatives, order_key

_TINY_ROW, _SHORT_ROW = 6, 32
_MANY, _FOLD = 128, 8


def _by_counting(keys: Array, k: int) -> Array:
    """For short rows: ranks each element by comparing it with all the others."""
    size = keys.shape[1]
    if size > _TINY_ROW:
        theirs, mine, place = keys[:, :, None], keys[:, None], iota(size)[None, None]
        ahead = jnp.where(place.mT < place, theirs >= mine, theirs > mine)
        ranks = ahead.sum(1, jnp.int32, keepdims=True)
        return jnp.where(ranks == place.mT[:, :k], place, 0).sum(2, jnp.int32)

    def place_if_ranked(j: int) -> Array:  # Unrolled, all of this is one loop.
        mine = keys[:, j]
        ahead = [keys[:, i] >= mine if i < j else keys[:, i] > mine for i in range(size)]
        rank = fold(lax.add, [flags.astype(jnp.int32) for flags in ahead])
        return jnp.where(rank[:, None] == iota(k)[None], np.int32(j), 0)

    return fold(lax.add, list(map(place_if_ranked, range(size))))


def largest_keys(keys: Array, k: int) -> Array:
    """The indices of the k largest of each row of `[rows, n]` order keys, in order."""
    if keys.shape[1] <= _SHORT_ROW:
        return _by_counting(keys, k)
    if keys.dtype != jnp.int32:
        return lax.top_k(keys, k)[1]
    if 4 * k > keys.shape[1]:
        return sort.with_places(~keys)[1][:, :k]
    # The heap orders all bit patterns of float32, those of NaNs included.
    return lax.top_k(lax.bitcast_convert_type(flip_negatives(keys), jnp.float32), k)[1]


def _along_rows(x: Array, index: Array) -> Array:
    return jnp.take_along_axis(x, index, axis=1, mode="clip", wrap_negative_indices=False)


def _by_blocks(x: Array, k: int, largest: bool, width: int) -> Array:
    """For long rows: the top k lie in the k blocks with the highest maxima, or in the odd end."""
    rows, size = x.shape
    whole = size - size % width
    key = functools.partial(order_key, flip=not largest)
    blocks = x[:, :whole].reshape(rows, -1, width)
    peaks = key(blocks).max(2)
    # In index order, so that ties stay stable.
    best = lax.sort(largest_keys(peaks, k), is_stable=False)
    starts = jnp.pad(best * width, ((0, 0), (0, 1)), constant_values=whole)
    chosen = jax.vmap(take_rows)(blocks, best).reshape(rows, k * width)
    keys = key(jnp.concatenate([chosen, x[:, whole:]], 1))
    # Flooring what is below k of the maxima spares the heap most of its work.
    floor = _along_rows(peaks, best).min(1, keepdims=True)
    index = largest_keys(jnp.where(keys >= floor, keys, np.iinfo(keys.dtype).min), k)
    return _along_rows(starts, index // width) + index % width


def _column_peaks(x: Array, key: Callable[[Array], Array], columns: int) -> Array:
    """Of each row, written out in lines of `columns`. An odd end is left out."""
    lines = x.shape[1] // columns
    span = -(-lines // _FOLD)
    starts = [min(i * span, lines - span) for i in range(_FOLD)]
    # XLA stores what it reduces, so most of it is folded first.
    folded = fold(lax.max, [key(x[:, at * columns : (at + span) * columns]) for at in starts])
    return folded.reshape(len(x), span, columns).max(1)


def _among_survivors(x: Array, k: int, largest: bool) -> Array:
    """For a large k, where the heap is slow: sorts only what reaches a bar that k are known to.

    The bar is the k-th highest maximum of 2k columns. About 1.4 k keys reach it, unless the data
    repeats as the columns do. Then the heap takes over.
    """
    key, room = functools.partial(order_key, flip=not largest), 2 * k
    peaks = _column_peaks(x, key, room)

    def is_reached(bar: Array) -> Array:
        flags = (peaks >= bar[:, None]).astype(np.float32)
        return jnp.dot(flags, jnp.ones(room, np.float32)) >= k

    def is_crowded(words: Array) -> Array:
        return any_set(bit_sets.count(words).sum(1, np.int32) > room)

    def without_late_ties() -> Array:
        above = bit_sets.pack(key(x) > bar)
        wanted = k - bit_sets.count(above).sum(1, np.int32, keepdims=True)
        return jnp.where(bit_sets.count_before(reaching & ~above) < wanted, reaching, above)

    bar = threshold.highest_key(is_reached, peaks[:, 0])[:, None]
    reaching = bit_sets.pack(key(x) >= bar)
    survivors = loops.cond(is_crowded(reaching), without_late_ties, lambda: reaching)

    def sort_survivors() -> Array:
        index = bit_sets.first_members(survivors, room)
        found = jnp.where(index >= 0, key(_along_rows(x, index)), np.iinfo(peaks.dtype).min)
        return _along_rows(index, largest_keys(found, k))

    return loops.cond(is_crowded(survivors), lambda: largest_keys(key(x), k), sort_survivors)


def best_of_rows(rows: Array, *, k: int, largest: bool) -> Array:
    width = 32 if rows.shape[1] >= 256 * k else 16
    if rows.shape[1] < 2 * k * width:
        return largest_keys(order_key(rows, flip=not largest), k)
    return _among_survivors(rows, k, largest) if k >= _MANY else _by_blocks(rows, k, largest, width)
