"""Choosing the top k along the last axis of a dense array."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._core.arrays import fold, iota
from jaxseq._core.order import order_key

_SHORT_ROW = 8
_BLOCK = 32


def _by_counting(keys: Array, k: int) -> Array:
    """For rows of a few elements: ranks each one by comparing it with all the others."""
    columns = [keys[:, j] for j in range(keys.shape[1])]

    def rank(j: int) -> Array:
        ahead = [(x >= columns[j] if i < j else x > columns[j]) for i, x in enumerate(columns)]
        return fold(lax.add, [flag.astype(jnp.int32) for flag in ahead])

    places = [jnp.where(rank(j)[:, None] == iota(k)[None], j, 0) for j in range(len(columns))]
    return fold(lax.add, places).astype(jnp.int32)


def _through_float32(keys: Array, k: int) -> Array:
    """XLA's fast CPU top-k takes only float32, but orders all its bit patterns, NaNs included."""
    bits = jnp.where(keys < 0, keys ^ np.iinfo(np.int32).max, keys)
    return lax.top_k(lax.bitcast_convert_type(bits, jnp.float32), k)[1]


def largest_keys(keys: Array, k: int) -> Array:
    """The indices of the k largest of each row of `[rows, n]` order keys, in order."""
    if keys.shape[1] <= _SHORT_ROW:
        return _by_counting(keys, k)

    def plain(keys: Array) -> Array:
        return lax.top_k(keys, k)[1]

    if keys.dtype != jnp.int32:
        return plain(keys)
    return lax.platform_dependent(keys, cpu=lambda x: _through_float32(x, k), default=plain)  # type: ignore[no-any-return]


def _along_rows(x: Array, index: Array) -> Array:
    return jnp.take_along_axis(x, index, axis=1, mode="clip", wrap_negative_indices=False)


def _by_blocks(x: Array, k: int, largest: bool) -> Array:
    """For long rows: the top k lie in the k blocks with the highest maxima."""
    rows, size = x.shape
    blocks = size // _BLOCK
    key = functools.partial(order_key, flip=not largest)
    whole = x[:, : blocks * _BLOCK].reshape(rows, blocks, _BLOCK)
    best = largest_keys(key(whole).max(2), k)
    best = _along_rows(best, largest_keys(-best, k))  # In index order, so ties stay stable.
    columns = (best[:, :, None] * _BLOCK + iota(_BLOCK)[None, None]).reshape(rows, k * _BLOCK)
    rest = jnp.broadcast_to(iota(size % _BLOCK) + blocks * _BLOCK, (rows, size % _BLOCK))
    columns = jnp.concatenate([columns, rest], 1)
    return _along_rows(columns, largest_keys(key(_along_rows(x, columns)), k))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def top_k(x: Array, k: int, largest: bool, axis: int) -> tuple[Array, Array]:
    """Values and indices, for a `k` that is at most the length of `axis`."""
    moved = jnp.moveaxis(x, axis, -1)
    shape = (*moved.shape[:-1], k)
    if 0 in shape:
        values, index = moved[..., :k], jnp.zeros(shape, jnp.int32)
    else:
        rows = moved.reshape(-1, moved.shape[-1])
        if rows.shape[1] >= 4 * k * _BLOCK:
            index = _by_blocks(lax.stop_gradient(rows), k, largest)
        else:
            index = largest_keys(order_key(rows, flip=not largest), k)
        values, index = _along_rows(rows, index).reshape(shape), index.reshape(shape)
    return jnp.moveaxis(values, -1, axis), jnp.moveaxis(index, -1, axis)
