"""Levenshtein's distance by Myers' bit vectors.

Each sequence of `b` is cut into words of 32 elements. A word holds the differences down its part of
one column of the usual table, and takes one element of `a` in each step. It needs a carry from the
word above, and so runs one step behind that. All words of all sequences step together.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import loops
from jaxseq._base.indexing import iota, take_rows, where_rows, within
from jaxseq._base.transforms import max_over_vmap
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels.pair_tiles import Spans, count_tiles
from jaxseq._kernels.segment_reduce import segment_sum

_BITS = 32
_STEPS = 8  # In each trip, as an accelerator waits for the host after it.
_PLACES = np.uint32(1) << np.arange(_BITS, dtype=np.uint32)


def _pack(flags: Array) -> Array:
    return jnp.where(flags, _PLACES[None], np.uint32(0)).sum(1, np.uint32)


def _next_column(up: Array, down: Array, equal: Array, carry: Array) -> tuple[Array, Array, Array]:
    """`up` and `down` flag differences of +1 and -1. Bits 0 and 1 of a carry do the same."""
    rose, fell = carry & 1, carry >> 1
    vertical, equal = equal | down, equal | fell
    horizontal = (((equal & up) + up) ^ up) | equal
    rises, falls = down | ~(horizontal | up), up & horizontal
    carry = rises >> (_BITS - 1) | falls >> (_BITS - 1) << 1
    rises, falls = rises << 1 | rose, falls << 1 | fell
    return falls | ~(vertical | rises), rises & vertical, carry


def distances(a: Array, left: Spans, b: Array, right: Spans) -> Array:
    """int32 `[B]`, for `a` and `b` of one dtype."""
    counts, batch = count_tiles(right.length, _BITS), len(left.length)
    cuts, size = offset_math.count_before(counts), len(b) // _BITS + min(batch, len(b))
    facts = jnp.stack([cuts[:-1], *left, *right], 1)
    first, start, length, base, height = take_rows(facts, offset_math.segment_ids(cuts, size)).T
    rank, length = iota(size) - first, offset_math.without_tail(length, cuts)
    places = (rank * _BITS)[:, None] + iota(_BITS)[None]
    words = take_rows(b, base[:, None] + places)

    def step(state: Any, inputs: tuple[Array, Array]) -> Any:
        (up, down, carry), (symbols, live) = state, inputs
        equal = _pack(words == symbols[:, None])
        *new, carry = _next_column(up, down, equal, jnp.where(rank == 0, 1, jnp.roll(carry, 1)))
        return (jnp.where(live, new[0], up), jnp.where(live, new[1], down), carry), None

    def trip(number: Array, state: Any) -> Any:
        columns = (number * _STEPS + iota(_STEPS))[:, None] - rank[None]
        inputs = take_rows(a, start[None] + columns), within(columns, length[None])
        return loops.scan(step, state, inputs, unroll=True)[0]

    steps = max_over_vmap(where_rows(counts > 0, left.length + counts - 1).max(initial=0))
    zeros = jnp.zeros(size, np.uint32)
    up, down, _ = loops.repeat(count_tiles(steps, _STEPS), trip, (~zeros, zeros, zeros))
    real = _pack(places < height[:, None])
    ups, downs = (lax.population_count(x & real).astype(np.int32) for x in (up, down))
    return left.length + segment_sum(ups - downs, cuts)
