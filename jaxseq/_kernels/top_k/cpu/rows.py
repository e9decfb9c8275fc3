"""The top k of each row on CPU, where only float32 reaches XLA's heap and the rest is sorted.

Short rows are ranked by comparing all pairs. Long ones are pruned first: by block maxima, or for a
large k by a threshold.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import any_true, iota, reduce_pairwise, take_rows
from jaxseq._base.tracing import loops
from jaxseq._kernels.barrier.cpu import barrier_if_large
from jaxseq._kernels.sort.cpu import sort_with_indices
from jaxseq._kernels.sort.order import flip_negatives, order_key
from jaxseq._kernels.top_k.cpu import bitsets

_UNROLLED_ROW, _SHORT_ROW = 6, 32  # The longest rows for the two rank sorts.
_SORT_FRACTION = 4  # For more than 1/4 of a row, sorting it beats the heap.
_LARGE_K = 128  # From here on, rows are pruned by a threshold.
_NARROW_BLOCK, _WIDE_BLOCK = 16, 32
_FUSED_SLICES = 8


def _by_rank_sort(keys: Array, k: int) -> Array:
    """An element's rank is the number of elements that beat it. Of a tie, the earlier wins."""
    other, own, index = keys[:, :, None], keys[:, None], iota(keys.shape[1])[None, None]
    beats = jnp.where(index.mT < index, other >= own, other > own)  # [rows, other, own]
    ranks = beats.sum(1, jnp.int32, keepdims=True)
    # The ranks are a permutation, which a one-hot sum inverts.
    return jnp.where(ranks == index.mT[:, :k], index, 0).sum(2, jnp.int32)


def _by_unrolled_rank_sort(keys: Array, k: int) -> Array:
    """`_by_rank_sort` as one fusion."""
    size = keys.shape[1]

    def index_at_rank(j: int) -> Array:
        own = keys[:, j]
        beats = [keys[:, i] >= own if i < j else keys[:, i] > own for i in range(size)]
        rank = reduce_pairwise(lax.add, [flags.astype(jnp.int32) for flags in beats])
        return jnp.where(rank[:, None] == iota(k)[None], np.int32(j), 0)

    return reduce_pairwise(lax.add, list(map(index_at_rank, range(size))))


def largest_keys(keys: Array, k: int) -> Array:
    """The indices of the k largest of each row of `[rows, n]` order keys, in order."""
    if keys.shape[1] <= _UNROLLED_ROW:
        return _by_unrolled_rank_sort(keys, k)
    if keys.shape[1] <= _SHORT_ROW:
        return _by_rank_sort(keys, k)
    if keys.dtype != jnp.int32:
        return lax.top_k(keys, k)[1]
    if _SORT_FRACTION * k > keys.shape[1]:
        return sort_with_indices(~keys)[1][:, :k]
    # The heap orders all bit patterns of float32, those of NaNs included.
    return lax.top_k(lax.bitcast_convert_type(flip_negatives(keys), jnp.float32), k)[1]


def _take_along(x: Array, index: Array) -> Array:
    return jnp.take_along_axis(x, index, axis=1, mode="clip", wrap_negative_indices=False)


def _by_block_maxima(x: Array, k: int, largest: bool, width: int) -> Array:
    """The top k lie in the k blocks with the highest maxima, or in the partial last block."""
    rows, size = x.shape
    whole = size - size % width
    key = functools.partial(order_key, flip=not largest)
    blocks = x[:, :whole].reshape(rows, -1, width)
    if x.dtype == jnp.int32:  # XLA does not vectorize a `max` that has nothing fused into it.
        maxima = reduce_pairwise(lax.max, [key(x[:, j:whole:width]) for j in range(width)])
    else:
        maxima = key(blocks).max(2)
    best = lax.sort(largest_keys(maxima, k), is_stable=False)  # In index order, for stable ties.
    # The partial block follows the k others, so it is block k of the candidates.
    starts = jnp.pad(best * width, ((0, 0), (0, 1)), constant_values=whole)
    candidates = jax.vmap(take_rows)(blocks, best).reshape(rows, k * width)
    keys = key(jnp.concatenate([candidates, x[:, whole:]], 1))
    # Masking what is below k of the maxima spares the heap most of its work.
    threshold = _take_along(maxima, best).min(1, keepdims=True)
    index = largest_keys(jnp.where(keys >= threshold, keys, np.iinfo(keys.dtype).min), k)
    return _take_along(starts, index // width) + index % width


def radix_select(has_enough: Callable[[Array], Array], like: Array) -> Array:
    """For each element of `like`, the highest threshold that `has_enough`, found bit by bit."""

    def try_bit(threshold: Array, bit: Array) -> tuple[Array, None]:
        raised = threshold + (jnp.ones((), like.dtype) << bit)  # The top bit wraps around to zero.
        return jnp.where(has_enough(raised), raised, threshold), None

    bits = jnp.arange(8 * like.dtype.itemsize, dtype=like.dtype)
    lowest = jnp.full_like(like, dtypes.limits(like.dtype)[0])
    return loops.scan(try_bit, lowest, bits, reverse=True)[0]


def _column_maxima(x: Array, key: Callable[[Array], Array], columns: int) -> Array:
    """`[rows, columns]`, with each row viewed as a matrix. A partial last line is left out."""
    lines = x.shape[1] // columns
    span = -(-lines // _FUSED_SLICES)
    # The last slices step back to fit. Reading a line twice changes no maximum.
    starts = [min(i * span, lines - span) for i in range(_FUSED_SLICES)]
    # Most of the work is elementwise. Fused into the reduction, it would not be vectorized.
    slices = [key(x[:, start * columns : (start + span) * columns]) for start in starts]
    maxima = barrier_if_large(reduce_pairwise(lax.max, slices))
    return maxima.reshape(len(x), span, columns).max(1)


def _by_threshold(x: Array, k: int, largest: bool) -> Array:
    """For a large k, where the heap is slow: sorts only the keys that reach a threshold.

    The threshold is the k-th highest maximum of 2k columns, so at least k keys reach it. About
    1.4 k do, unless the data has the period of the columns. Then the heap takes over.
    """
    key, limit = functools.partial(order_key, flip=not largest), 2 * k
    maxima = _column_maxima(x, key, limit)

    def has_enough(threshold: Array) -> Array:
        flags = (maxima >= threshold[:, None]).astype(np.float32)
        return jnp.dot(flags, jnp.ones(limit, np.float32)) >= k

    def overflows(words: Array) -> Array:
        return any_true(bitsets.popcount(words).sum(1, np.int32) > limit)

    threshold = radix_select(has_enough, maxima[:, 0])[:, None]
    at_least = bitsets.pack(key(x) >= threshold)

    def without_late_ties() -> Array:
        """Drops a word's ties with the threshold if the earlier words have enough of them."""
        above = bitsets.pack(key(x) > threshold)
        ties_needed = k - bitsets.popcount(above).sum(1, np.int32, keepdims=True)
        return jnp.where(bitsets.rank(at_least & ~above) < ties_needed, at_least, above)

    candidates = loops.cond(overflows(at_least), without_late_ties, lambda: at_least)

    def sort_candidates() -> Array:
        index = bitsets.nonzero(candidates, limit)
        keys = jnp.where(index >= 0, key(_take_along(x, index)), np.iinfo(maxima.dtype).min)
        return _take_along(index, largest_keys(keys, k))

    return loops.cond(overflows(candidates), lambda: largest_keys(key(x), k), sort_candidates)


def top_k_indices(rows: Array, *, k: int, largest: bool) -> Array:
    # Pruning keeps k blocks, which are wide if even those are at most an eighth of the row.
    width = _WIDE_BLOCK if 8 * k * _WIDE_BLOCK <= rows.shape[1] else _NARROW_BLOCK
    if 2 * k * width > rows.shape[1]:  # It would keep more than half.
        return largest_keys(order_key(rows, flip=not largest), k)
    if k >= _LARGE_K:
        return _by_threshold(rows, k, largest)
    return _by_block_maxima(rows, k, largest, width)
