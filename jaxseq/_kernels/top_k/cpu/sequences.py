"""The top k of each sequence on CPU, without sorting it: by a tournament, or by radix select."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import iota, put_rows, take_rows
from jaxseq._base.tracing import loops, platform
from jaxseq._kernels.barrier.cpu import barrier_if_large
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.rearrange import ranges
from jaxseq._kernels.segment.segment_reduce import reduce
from jaxseq._kernels.segment.tiles import ADD
from jaxseq._kernels.top_k.cpu.rows import largest_keys, radix_select

# Up to here, a round for each result beats a pass over the buffer for each bit of the key.
_SMALL_K = 32
_MAX_SORTED = 4096  # So few keys are sorted in under a millisecond, which compiles twice as fast.
_MAX_TILE = 16  # A tile's keys each take a bit of an int32.


class _Tournament(NamedTuple):
    maxima: Array  # [tiles]: the best key that remains in each.
    remaining: Array  # [tiles]: a bit for each key not yet popped.
    slots: Array  # The result so far.


def _by_tournament(keys: Array, offsets: Array, result_offsets: Array, k: int, size: int) -> Array:
    """Keeps each tile's maximum. A round pops every sequence's best key from its best tile."""
    batch, lowest = len(offsets) - 1, dtypes.limits(keys.dtype)[0]
    # A round reads all of a sequence's maxima, and one tile. The root of its length balances those.
    width = min(1 << max(math.isqrt(len(keys) // batch).bit_length() - 1, 0), _MAX_TILE)
    count, column = len(keys) // width + batch, iota(width)[None]
    tile_offsets = offset_math.prefix_sums(-(-offset_math.lengths(offsets) // width))
    ids = offset_math.segment_ids(tile_offsets, count)  # [count]: each tile's sequence.
    starts = take_rows(offsets, ids) + (iota(count) - take_rows(tile_offsets, ids)) * width
    sizes = jnp.clip(take_rows(offsets[1:], ids) - starts, 0, width)
    tiles = take_rows(keys, starts[:, None] + column)  # [count, width]

    def unpack(bits: Array) -> Array:
        return (bits[:, None] >> column) & 1 == 1

    def maximum(rows: Array, bits: Array) -> Array:
        return jnp.where(unpack(bits), rows, lowest).max(1)

    def pop(i: Array, state: _Tournament) -> _Tournament:
        """Ties go to the first tile, and within it to the first column."""
        maxima, remaining, slots = state
        best = put_rows(jnp.full(batch, lowest, keys.dtype), ids, maxima, "max")
        # A key may equal `lowest`, so only the bits tell that a tile is exhausted.
        has_best = (maxima == take_rows(best, ids)) & (remaining != 0)
        candidates = jnp.where(has_best, iota(count), count)
        tile = put_rows(jnp.full(batch, count, jnp.int32), ids, candidates, "min")
        rows, bits = take_rows(tiles, tile), take_rows(remaining, tile)
        winner = jnp.where((rows == best[:, None]) & unpack(bits), column, width).min(1)
        bits &= ~(1 << winner)
        target = jnp.where(i < offset_math.lengths(result_offsets), result_offsets[:-1] + i, -1)
        return _Tournament(
            put_rows(maxima, tile, maximum(rows, bits)),
            put_rows(remaining, tile, bits),
            put_rows(slots, target, take_rows(starts, tile) + winner),
        )

    remaining = (1 << sizes) - 1
    init = _Tournament(maximum(tiles, remaining), remaining, jnp.zeros(size, jnp.int32))
    return loops.fori_loop(k, pop, init).slots


def _unordered_top_k(keys: Array, offsets: Array, counts: Array, size: int) -> Array:
    """The slots of each sequence's `counts` highest keys, in slot order."""

    def count(compare: Any, threshold: Array) -> Array:
        def term(keys: Array, _: Array, threshold: Array) -> Any:
            return compare(keys, threshold).astype(jnp.int32)

        return reduce(ADD, keys, offsets, term, threshold)

    kth = radix_select(lambda x: count(lax.ge, x) >= counts, counts.astype(keys.dtype))
    threshold = offset_math.expand(kth, offsets, len(keys))
    # Of the ties with the k-th key, the earliest make up the count.
    is_above, is_tie = barrier_if_large((keys > threshold, keys == threshold))  # Frees `threshold`.
    ties_before = offset_math.prefix_sums(is_tie)
    ties_needed = counts - count(lax.gt, kth)
    tie_limit = take_rows(ties_before, offsets[:-1]) + ties_needed
    is_early = ties_before[:-1] < offset_math.expand(tie_limit, offsets, len(keys))
    slots, _ = ranges.compact(is_above | (is_tie & is_early), offsets, size)
    return slots


def _by_radix_select(
    keys: Array, offsets: Array, result_offsets: Array, k: int, size: int
) -> Array:
    """Finds each sequence's k-th key, and sorts only the keys that reach it."""
    counts, column = offset_math.lengths(result_offsets), iota(k)[None]
    unordered = _unordered_top_k(keys, offsets, counts, size)
    slots = take_rows(unordered, result_offsets[:-1, None] + column)  # [B, k]
    lowest = dtypes.limits(keys.dtype)[0]
    order = largest_keys(jnp.where(column < counts[:, None], take_rows(keys, slots), lowest), k)
    ranked = jnp.take_along_axis(slots, order, axis=1).reshape(-1)
    return take_rows(ranked, ranges.source_slots(iota(len(counts)) * k, result_offsets, size))


def _beats_sorting(keys: Array, offsets: Array, _: Array, *, k: int, capacity: int) -> bool:
    """Not for a k so large that the result has the capacity of the input."""
    return len(keys) > _MAX_SORTED and (k <= _SMALL_K or (len(offsets) - 1) * k <= len(keys))


@platform.only_if(_beats_sorting)
def top_k_slots(
    keys: Array, offsets: Array, result_offsets: Array, *, k: int, capacity: int
) -> Array:
    select = _by_tournament if k <= _SMALL_K else _by_radix_select
    return select(keys, offsets, result_offsets, k, capacity)
