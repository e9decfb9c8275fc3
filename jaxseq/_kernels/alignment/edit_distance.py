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
from typing import Any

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


def _pack(flags: Array) -> Array:
    """`[words, 32]` to uint32 `[words]`."""
    return jnp.where(flags, _BIT_MASKS[None], np.uint32(0)).sum(1, np.uint32)


def _add(x: Array, y: Array, continues: Array | bool = True) -> Array:
    """`x + y`, with a carry from each word that `continues` to the next.

    The carries themselves come from such a sum, with a bit for each word.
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


def _next_column(pv: Array, mv: Array, eq: Array, is_first: Array) -> tuple[Array, Array]:
    xv = eq | mv
    xh = (_add(eq & pv, pv, ~jnp.roll(is_first, -1)) ^ pv) | eq
    ph = _shift_left(mv | ~(xh | pv), is_first, 1)
    mh = _shift_left(pv & xh, is_first, 0)
    return mh | ~(xv | ph), ph & xv


def _distances(a: Array, a_ranges: Ranges, b: Array, b_ranges: Ranges, *, unroll: bool) -> Array:
    """int32 `[B]`, for `a` and `b` of one dtype."""
    a_lengths, word_counts = a_ranges[1], ceil_div(b_ranges[1], _BITS)
    word_offsets = offset_math.prefix_sums(word_counts)
    size = len(b) // _BITS + min(len(a_lengths), len(b))  # The most words that there can be.
    per_sequence = jnp.stack([word_offsets[:-1], *a_ranges, *b_ranges], 1)
    per_word = take_rows(per_sequence, offset_math.segment_ids(word_offsets, size))
    first_word, a_start, a_length, b_start, b_length = per_word.T
    a_length = offset_math.mask_tail(a_length, word_offsets)
    word_position = iota(size) - first_word
    b_positions = (word_position * _BITS)[:, None] + iota(_BITS)[None]  # [words, 32]
    b_symbols = take_rows(b, b_start[:, None] + b_positions)

    def step(state: Any, inputs: tuple[Array, Array]) -> Any:
        pv, mv = state
        a_symbol, is_active = inputs
        eq = _pack(b_symbols == a_symbol[:, None])
        new_pv, new_mv = _next_column(pv, mv, eq, word_position == 0)
        return (jnp.where(is_active, new_pv, pv), jnp.where(is_active, new_mv, mv)), None

    def iteration(i: Array, state: Any) -> Any:
        columns = (i * _STEPS + iota(_STEPS))[:, None]
        inputs = take_rows(a, a_start[None] + columns), columns < a_length[None]
        return loops.scan(step, state, inputs, unroll=unroll)[0]

    steps = max_over_vmap(where_rows(word_counts > 0, a_lengths).max(initial=0))
    zeros = jnp.zeros(size, np.uint32)
    pv, mv = loops.fori_loop(ceil_div(steps, _STEPS), iteration, (~zeros, zeros))
    # The last column starts at len(a), and its differences lead down to the distance.
    in_use = _pack(b_positions < b_length[:, None])
    plus, minus = (lax.population_count(x & in_use).astype(np.int32) for x in (pv, mv))
    return a_lengths + segment_sum(plus - minus, word_offsets)


# On CPU, XLA would recompute each unrolled step in all later ones.
rolled = functools.partial(_distances, unroll=False)
distances = platform.kernel(cpu=rolled)(functools.partial(_distances, unroll=True))
