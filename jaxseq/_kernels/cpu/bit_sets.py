"""Rows of flags as bits. Finding the few that are set then takes a step for 32, not for each."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base.indexing import iota, take_rows
from jaxseq._kernels import offsets as offset_math

BITS = 32


def pack(flags: Array) -> Array:
    """`[rows, n]` to uint32 `[rows, ceil(n / 32)]`."""
    rows, size = flags.shape
    words = jnp.pad(flags, [(0, 0), (0, -size % BITS)]).reshape(rows, -1, BITS)
    bits = words.astype(np.uint32) << np.arange(BITS, dtype=np.uint32)[None, None]
    return bits.sum(2, np.uint32)


def count(words: Array) -> Array:
    return lax.population_count(words).astype(np.int32)


def count_before(words: Array) -> Array:
    """For each word, the bits that are set in the earlier words of its row."""
    before = offset_math.count_before(count(words).ravel())[:-1].reshape(words.shape)
    return before - before[:, :1]


def first_members(words: Array, size: int) -> Array:
    """`[rows, size]`: the places of the first bits that are set in each row, and then -1."""
    rows, width = words.shape
    cuts = (jnp.minimum(count_before(words), size) + iota(rows)[:, None] * size).ravel()
    owner = offset_math.segment_ids(jnp.append(cuts, rows * size), rows * size)
    word, rank = take_rows(words.ravel(), owner), iota(rows * size) - take_rows(cuts, owner)
    bit = jnp.zeros_like(word)
    for stride in map(np.uint32, [16, 8, 4, 2, 1]):  # To the last bit with `rank` set below it.
        below = word & ((np.uint32(1) << (bit + stride)) - 1)
        bit = jnp.where(count(below) <= rank, bit + stride, bit)
    places = owner % width * BITS + bit.astype(np.int32)
    return jnp.where(rank < count(word), places, -1).reshape(rows, size)
