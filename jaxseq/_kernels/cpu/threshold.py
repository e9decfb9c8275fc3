"""Top-k by a threshold, at a cost that does not grow with k."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import dtypes, loops
from jaxseq._base.indexing import take_rows
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels import runs

Count = Callable[[Callable[[Array, Array], Array], Array], Array]
"""`(compare, [B] bars) -> how many of each sequence's keys compare so with its bar`."""


def highest_key(is_reached: Callable[[Array], Array], like: Array) -> Array:
    """For each element of `like`, the highest key that `is_reached`, found bit by bit."""

    def try_bit(key: Array, bit: Array) -> tuple[Array, None]:
        raised = key + (jnp.ones((), key.dtype) << bit)  # The top bit wraps round to zero.
        return jnp.where(is_reached(raised), raised, key), None

    bits = jnp.arange(8 * like.dtype.itemsize, dtype=like.dtype)
    lowest = jnp.full_like(like, dtypes.limits(like.dtype)[0])
    return loops.scan(try_bit, lowest, bits, reverse=True)[0]


def best_in_order(keys: Array, offsets: Array, wanted: Array, count: Count, capacity: int) -> Array:
    """The slots of the `wanted` highest keys of each sequence, in the order of the slots."""
    bar = highest_key(lambda bar: count(lax.ge, bar) >= wanted, wanted.astype(keys.dtype))
    bars = offset_math.expand(bar, offsets, len(keys))
    # Of the ties with the last key that is wanted, the earliest fill what room is left.
    ties = offset_math.count_before(keys == bars)
    room = wanted - count(lax.gt, bar)
    limit = offset_math.expand(take_rows(ties, offsets[:-1]) + room, offsets, len(keys))
    chosen = (keys > bars) | ((keys == bars) & (ties[:-1] < limit))
    return runs.compact(chosen, offsets, capacity)[0]
