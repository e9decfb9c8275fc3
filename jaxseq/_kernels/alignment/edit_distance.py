"""Levenshtein distance by Myers' bit-vector algorithm.

A column of the dynamic-programming table is held as two bit vectors, Pv and Mv, which flag its
vertical differences of +1 and -1. With Eq the matches of the next element of `a` in `b`,

    Xv = Eq | Mv            Xh = (((Eq & Pv) + Pv) ^ Pv) | Eq
    Ph = Mv | ~(Xh | Pv)    Mh = Pv & Xh                        both then shifted left by one
    Pv = Mh | ~(Xv | Ph)    Mv = Ph & Xv.

Each sequence of `b` takes one word for every 32 elements, and a step updates all words of all
sequences at once. A sequence's words add as one long integer, by carry lookahead.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base.indexing import ceil_div, iota, pad_rows, take_rows, where_rows
from jaxseq._base.tracing import loops, platform
from jaxseq._base.tracing.transforms import max_over_vmap
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.rearrange.ranges import Ranges
from jaxseq._kernels.segment.segment_reduce import segment_sum

_BITS = 32
_STEPS = 8  # In each iteration, as an accelerator waits for the host after it.
_BIT_MASKS = np.uint32(1) << np.arange(_BITS, dtype=np.uint32)


class _Column(NamedTuple):
    """uint32 `[words]`: the vertical differences of +1, and those of -1."""

    pv: Array
    mv: Array


class _Words(NamedTuple):
    """For each word of the bit vectors, what it compares."""

    position: Array  # Among the words of its sequence.
    a_start: Array
    a_length: Array  # Zero for an unused word.
    b_symbols: Array  # [words, 32].
    b_positions: Array  # [words, 32]. Those from `b_length` on are padding.
    b_length: Array


def _pack(flags: Array) -> Array:
    """`[words, 32]` to uint32 `[words]`."""
    return jnp.where(flags, _BIT_MASKS[None], np.uint32(0)).sum(1, np.uint32)


def _add(x: Array, y: Array, continues: Array | bool = True) -> Array:
    """`x + y`, with a carry from each word that `continues` to the next.

    The carries themselves come from such a sum `a + b`, with a bit for each word: both bits are set
    if it generates a carry, and one if it propagates one. `(a + b) ^ a ^ b` are the carries in.
    """
    partial = x + y
    if len(x) <= 1:
        return partial
    generates = (partial < x) & continues
    propagates = (~partial == 0) & continues
    a, b = (
        _pack(pad_rows(flags, after=-len(x) % _BITS).reshape(-1, _BITS))
        for flags in (generates, generates | propagates)
    )
    carries = (_add(a, b) ^ a ^ b)[:, None] & _BIT_MASKS[None]
    return partial + (carries != 0).ravel()[: len(x)].astype(np.uint32)


def _shift_left(x: Array, is_first: Array, carry_in: int) -> Array:
    """`x << 1` across the words of each sequence, with `carry_in` as its lowest bit."""
    return x << 1 | jnp.where(is_first, np.uint32(carry_in), jnp.roll(x, 1) >> (_BITS - 1))


def _next_column(column: _Column, eq: Array, is_first: Array) -> _Column:
    pv, mv = column
    xv = eq | mv
    xh = (_add(eq & pv, pv, continues=~jnp.roll(is_first, -1)) ^ pv) | eq
    # The table's first row counts 0, 1, 2, ..., so its horizontal differences are +1.
    ph = _shift_left(mv | ~(xh | pv), is_first, carry_in=1)
    mh = _shift_left(pv & xh, is_first, carry_in=0)
    return _Column(mh | ~(xv | ph), ph & xv)


def _cut_into_words(a_ranges: Ranges, b: Array, b_ranges: Ranges, word_offsets: Array) -> _Words:
    size = len(b) // _BITS + min(len(word_offsets) - 1, len(b))  # The most that there can be.
    per_sequence = jnp.stack([word_offsets[:-1], *a_ranges, *b_ranges], 1)
    per_word = take_rows(per_sequence, offset_math.segment_ids(word_offsets, size))
    first_word, a_start, a_length, b_start, b_length = per_word.T
    a_length = offset_math.mask_tail(a_length, word_offsets)
    position = iota(size) - first_word
    b_positions = (position * _BITS)[:, None] + iota(_BITS)[None]
    b_symbols = take_rows(b, b_start[:, None] + b_positions)
    return _Words(position, a_start, a_length, b_symbols, b_positions, b_length)


def _distances(a: Array, a_ranges: Ranges, b: Array, b_ranges: Ranges, *, unroll: bool) -> Array:
    """int32 `[B]`, for `a` and `b` of one dtype."""
    (_, a_lengths), (_, b_lengths) = a_ranges, b_ranges
    word_counts = ceil_div(b_lengths, _BITS)
    word_offsets = offset_math.prefix_sums(word_counts)
    words = _cut_into_words(a_ranges, b, b_ranges, word_offsets)

    def step(column: _Column, inputs: tuple[Array, Array]) -> tuple[_Column, None]:
        a_symbol, is_active = inputs
        eq = _pack(words.b_symbols == a_symbol[:, None])
        new = _next_column(column, eq, is_first=words.position == 0)
        pv, mv = jnp.where(is_active, new.pv, column.pv), jnp.where(is_active, new.mv, column.mv)
        return _Column(pv, mv), None

    def iteration(i: Array, column: _Column) -> _Column:
        times = (i * _STEPS + iota(_STEPS))[:, None]
        inputs = take_rows(a, words.a_start[None] + times), times < words.a_length[None]
        return loops.scan(step, column, inputs, unroll=unroll)[0]

    steps = max_over_vmap(where_rows(word_counts > 0, a_lengths).max(initial=0))
    zeros = jnp.zeros(len(words.position), np.uint32)
    # The first column counts 0, 1, 2, ... too.
    last = loops.fori_loop(ceil_div(steps, _STEPS), iteration, _Column(pv=~zeros, mv=zeros))
    # The last column starts at len(a), and its differences lead down to the distance.
    in_use = _pack(words.b_positions < words.b_length[:, None])
    plus, minus = (lax.population_count(x & in_use).astype(np.int32) for x in last)
    return a_lengths + segment_sum(plus - minus, word_offsets)


# On CPU, XLA would recompute each unrolled step in all later ones.
rolled = functools.partial(_distances, unroll=False)
distances = platform.kernel(cpu=rolled)(functools.partial(_distances, unroll=True))
