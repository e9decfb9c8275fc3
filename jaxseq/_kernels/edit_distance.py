"""Levenshtein's distance by Myers' bit vectors.

Each sequence of `b` is cut into words of 32 elements, which hold the vertical differences in one
column of the usual table. A step takes one element of `a`, and gives the next column in all words
of all sequences at once. A sequence's words add as one long integer, by carry lookahead.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import loops, platform
from jaxseq._base.indexing import ceil_div, iota, pad_rows, take_rows, where_rows
from jaxseq._base.transforms import max_over_vmap
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels.runs import Runs
from jaxseq._kernels.segment_reduce import segment_sum

_BITS = 32
_STEPS = 8  # In each trip, as an accelerator waits for the host after it.
_PLACES = np.uint32(1) << np.arange(_BITS, dtype=np.uint32)


def _pack(flags: Array) -> Array:
    return jnp.where(flags, _PLACES[None], np.uint32(0)).sum(1, np.uint32)


def _add(x: Array, y: Array, continues: Array | bool = True) -> Array:
    """`x + y`, with a carry from each word that `continues` to the next.

    Which words generate or propagate a carry is itself such a sum, with a bit for each word.
    """
    partial = x + y
    if len(x) <= 1:
        return partial
    generates = (partial < x) & continues
    either = generates | (~partial == 0) & continues
    a, b = (
        _pack(pad_rows(flags, after=-len(x) % _BITS).reshape(-1, _BITS))
        for flags in (generates, either)
    )
    carries = (_add(a, b) ^ a ^ b)[:, None] & _PLACES[None]
    return partial + (carries != 0).ravel()[: len(x)].astype(np.uint32)


def _shift(x: Array, is_first: Array, incoming: int) -> Array:
    """`x << 1` across the words of each sequence, with `incoming` as its lowest bit."""
    return x << 1 | jnp.where(is_first, np.uint32(incoming), jnp.roll(x, 1) >> (_BITS - 1))


def _next_column(up: Array, down: Array, equal: Array, is_first: Array) -> tuple[Array, Array]:
    """`up` and `down` flag vertical differences of +1 and -1: Myers' Pv and Mv."""
    vertical = equal | down
    horizontal = (_add(equal & up, up, ~jnp.roll(is_first, -1)) ^ up) | equal
    rises = _shift(down | ~(horizontal | up), is_first, 1)
    falls = _shift(up & horizontal, is_first, 0)
    return falls | ~(vertical | rises), rises & vertical


def _distances(a: Array, left: Runs, b: Array, right: Runs, unroll: bool) -> Array:
    lengths = left[1]
    counts, batch = ceil_div(right[1], _BITS), len(lengths)
    cuts, size = offset_math.count_before(counts), len(b) // _BITS + min(batch, len(b))
    facts = jnp.stack([cuts[:-1], *left, *right], 1)
    first, start, length, base, height = take_rows(facts, offset_math.segment_ids(cuts, size)).T
    rank, length = iota(size) - first, offset_math.without_tail(length, cuts)
    places = (rank * _BITS)[:, None] + iota(_BITS)[None]
    words = take_rows(b, base[:, None] + places)

    def step(state: Any, inputs: tuple[Array, Array]) -> Any:
        (up, down), (symbols, live) = state, inputs
        new = _next_column(up, down, _pack(words == symbols[:, None]), rank == 0)
        return (jnp.where(live, new[0], up), jnp.where(live, new[1], down)), None

    def trip(number: Array, state: Any) -> Any:
        columns = (number * _STEPS + iota(_STEPS))[:, None]
        inputs = take_rows(a, start[None] + columns), columns < length[None]
        return loops.scan(step, state, inputs, unroll=unroll)[0]

    steps = max_over_vmap(where_rows(counts > 0, lengths).max(initial=0))
    zeros = jnp.zeros(size, np.uint32)
    up, down = loops.repeat(ceil_div(steps, _STEPS), trip, (~zeros, zeros))
    real = _pack(places < height[:, None])
    ups, downs = (lax.population_count(x & real).astype(np.int32) for x in (up, down))
    return lengths + segment_sum(ups - downs, cuts)


def _rolled(a: Array, left: Runs, b: Array, right: Runs) -> Array:
    """On CPU, XLA would compute each unrolled step again in all later ones."""
    return _distances(a, left, b, right, unroll=False)


@platform.kernel(cpu=_rolled)
def distances(a: Array, left: Runs, b: Array, right: Runs) -> Array:
    """int32 `[B]`, for `a` and `b` of one dtype."""
    return _distances(a, left, b, right, unroll=True)
