"""The top k of each row on CPU, where only float32 reaches XLA's heap and the rest is sorted."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base.indexing import fold, iota, take_rows
from jaxseq._kernels.cpu import sort, threshold
from jaxseq._kernels.order import flip_negatives, order_key

_TINY_ROW, _SHORT_ROW = 6, 32
_MANY = 128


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


def _by_threshold(keys: Array, k: int) -> Array:
    """The indices of the top k in index order."""
    rows, size = keys.shape

    def count(compare: Any, bar: Array) -> Any:
        return compare(keys, jnp.broadcast_to(bar[:, None], keys.shape)).sum(1, jnp.int32)

    offsets, wanted = iota(rows + 1) * size, jnp.full(rows, k, jnp.int32)
    slots = threshold.best_in_order(keys.ravel(), offsets, wanted, count, rows * k)
    return slots.reshape(rows, k) - offsets[:-1, None]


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
    best = (
        _by_threshold(peaks, k) if k >= _MANY else lax.sort(largest_keys(peaks, k), is_stable=False)
    )
    starts = jnp.pad(best * width, ((0, 0), (0, 1)), constant_values=whole)
    chosen = jax.vmap(take_rows)(blocks, best).reshape(rows, k * width)
    keys = key(jnp.concatenate([chosen, x[:, whole:]], 1))
    # Flooring what is below k of the maxima spares the heap most of its work.
    floor = _along_rows(peaks, best).min(1, keepdims=True)
    index = largest_keys(jnp.where(keys >= floor, keys, np.iinfo(keys.dtype).min), k)
    return _along_rows(starts, index // width) + index % width


def best_of_rows(rows: Array, *, k: int, largest: bool) -> Array:
    width = 32 if rows.shape[1] >= 256 * k else 16
    if rows.shape[1] >= 2 * k * width:
        return _by_blocks(rows, k, largest, width)
    return largest_keys(order_key(rows, flip=not largest), k)
