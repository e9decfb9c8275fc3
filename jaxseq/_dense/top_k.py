"""Choosing the top k along the last axis of a dense array."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._core.arrays import fold, iota, put_rows, take_rows
from jaxseq._core.offsets import running_count
from jaxseq._core.order import flip_negatives, highest_key, order_key
from jaxseq._core.transforms import jit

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


def _by_packing(keys: Array, k: int) -> Array:
    """Sorts key and index as one int64, five times as fast on CPU as two operands."""
    with jax.enable_x64(True):
        packed = ((~keys).astype(jnp.int64) << 32) | lax.broadcasted_iota(jnp.int64, keys.shape, 1)
        return lax.sort(packed, is_stable=False)[:, :k].astype(jnp.int32)


def _by_threshold(keys: Array, k: int) -> Array:
    """The indices of the top k in index order, at a cost that does not grow with k."""
    bar = highest_key(lambda bar: (keys >= bar[:, None]).sum(1, jnp.int32) >= k, keys[:, 0])
    flags = jnp.stack([keys > bar[:, None], keys == bar[:, None]])
    above, tied = jax.vmap(jax.vmap(running_count))(flags.astype(jnp.int32))
    room = k - above[:, -1:]
    place = jnp.where(flags[0] | (flags[1] & (tied <= room)), above + jnp.minimum(tied, room), 0)
    return jax.vmap(put_rows, (None, 0, None))(
        jnp.zeros(k, jnp.int32), place - 1, iota(keys.shape[1])
    )


def _on_cpu(keys: Array, k: int) -> Array:
    if 4 * k > keys.shape[1]:
        return _by_packing(keys, k)
    # XLA's heap takes only float32, but orders all its bit patterns, those of NaNs included.
    return lax.top_k(lax.bitcast_convert_type(flip_negatives(keys), jnp.float32), k)[1]


def largest_keys(keys: Array, k: int) -> Array:
    """The indices of the k largest of each row of `[rows, n]` order keys, in order."""
    if keys.shape[1] <= _SHORT_ROW:
        return _by_counting(keys, k)

    def plain(keys: Array) -> Array:
        return lax.top_k(keys, k)[1]

    if keys.dtype != jnp.int32:
        return plain(keys)
    return lax.platform_dependent(keys, cpu=lambda x: _on_cpu(x, k), default=plain)  # type: ignore[no-any-return]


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


@jit(1, 2, 3)
def top_k(x: Array, k: int, largest: bool, axis: int) -> tuple[Array, Array]:
    """Values and indices, for a `k` that is at most the length of `axis`."""
    moved = jnp.moveaxis(x, axis, -1)
    shape = (*moved.shape[:-1], k)
    if 0 in shape:
        values, index = moved[..., :k], jnp.zeros(shape, jnp.int32)
    else:
        rows = moved.reshape(-1, moved.shape[-1])
        width = 32 if rows.shape[1] >= 256 * k else 16
        if rows.shape[1] >= 2 * k * width:
            index = _by_blocks(lax.stop_gradient(rows), k, largest, width)
        else:
            index = largest_keys(order_key(rows, flip=not largest), k)
        values, index = _along_rows(rows, index).reshape(shape), index.reshape(shape)
    return jnp.moveaxis(values, -1, axis), jnp.moveaxis(index, -1, axis)
