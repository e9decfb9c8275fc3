"""The top k of each sequence on CPU, where sorting everything takes ten times as long."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxseq._base import dtypes, loops, platform
from jaxseq._base.indexing import iota, put_rows, take_rows
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels import runs
from jaxseq._kernels.cpu import threshold
from jaxseq._kernels.cpu.top_k import largest_keys
from jaxseq._kernels.segment_reduce import reduce
from jaxseq._kernels.tiles import ADD

# Up to here, a round for each result beats a pass over the buffer for each bit of the key.
_FEW = 64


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
    state = peak(table, left), left, jnp.zeros(capacity, jnp.int32)
    return loops.repeat(k, take_best, state)[2]


def _by_threshold(keys: Array, offsets: Array, cuts: Array, k: int, capacity: int) -> Array:
    """Finds each sequence's k-th key bit by bit, and orders only what reaches it."""
    counts, place, lowest = offset_math.lengths(cuts), iota(k)[None], dtypes.limits(keys.dtype)[0]

    def count(compare: Any, bar: Array) -> Array:
        def term(keys: Array, _: Array, bar: Array) -> Any:
            return compare(keys, bar).astype(jnp.int32)

        return reduce(ADD, keys, offsets, term, bar)

    chosen = threshold.best_in_order(keys, offsets, counts, count, capacity)
    slots = take_rows(chosen, cuts[:-1, None] + place)
    order = largest_keys(jnp.where(place < counts[:, None], take_rows(keys, slots), lowest), k)
    ranked = jnp.take_along_axis(slots, order, axis=1).reshape(-1)
    return take_rows(ranked, runs.sources(iota(len(counts)) * k, cuts, capacity))


# For a k so large that the result has the capacity of the input, sorting is as good.
@platform.only_if(lambda keys, _, cuts, k, capacity: k <= _FEW or (len(cuts) - 1) * k <= len(keys))
def best_slots(keys: Array, offsets: Array, cuts: Array, *, k: int, capacity: int) -> Array:
    return (_one_by_one if k <= _FEW else _by_threshold)(keys, offsets, cuts, k, capacity)
