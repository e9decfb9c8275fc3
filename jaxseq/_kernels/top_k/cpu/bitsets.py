"""Rows of flags packed into bitsets, so that finding the few set ones takes a step for 32."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base.indexing import iota, take_rows
from jaxseq._kernels.offsets import offset_math

_BITS = 32


def pack(flags: Array) -> Array:
    """`[rows, n]` to uint32 `[rows, ceil(n / 32)]`."""
    rows, size = flags.shape
    words = jnp.pad(flags, [(0, 0), (0, -size % _BITS)]).reshape(rows, -1, _BITS)
    bits = words.astype(np.uint32) << np.arange(_BITS, dtype=np.uint32)[None, None]
    return bits.sum(2, np.uint32)


def popcount(words: Array) -> Array:
    return lax.population_count(words).astype(np.int32)


def rank(words: Array) -> Array:
    """For each word, the number of set bits in the earlier words of its row."""
    before = offset_math.prefix_sums(popcount(words).ravel())[:-1].reshape(words.shape)
    return before - before[:, :1]


def nonzero(words: Array, size: int) -> Array:
    """`[rows, size]`: the indices of each row's first set bits, padded with -1."""
    rows, width = words.shape
    # Each word yields a run of the flat result. A row's last run extends over its padding.
    starts = (jnp.minimum(rank(words), size) + iota(rows)[:, None] * size).ravel()
    word_ids = offset_math.segment_ids(jnp.append(starts, rows * size), rows * size)
    word = take_rows(words.ravel(), word_ids)
    nth = iota(rows * size) - take_rows(starts, word_ids)
    bit = jnp.zeros_like(word)
    for stride in map(np.uint32, [16, 8, 4, 2, 1]):  # A binary search for the `nth` set bit.
        below = word & ((np.uint32(1) << (bit + stride)) - 1)
        bit = jnp.where(popcount(below) <= nth, bit + stride, bit)
    indices = word_ids % width * _BITS + bit.astype(np.int32)
    return jnp.where(nth < popcount(word), indices, -1).reshape(rows, size)
