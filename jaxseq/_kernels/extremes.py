"""Each sequence's maximum or minimum, and the first slot that holds it.

Floats are compared by their bits. That is faster, and exact on subnormal numbers, which float
comparisons take for zero.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxseq._base import checks, dtypes
from jaxseq._base.indexing import per_row, where_rows
from jaxseq._base.transforms import custom_jvp
from jaxseq._kernels.barrier import pinned
from jaxseq._kernels.gather_scatter import gather_along
from jaxseq._kernels.order import bits_of, flip_negatives
from jaxseq._kernels.segment_reduce import reduce
from jaxseq._kernels.tiles import MAX, MIN

Read = Callable[[Array], tuple[Array, Array | None]]
"""Maps slots to the rows that are compared, and to which of those count (None for all)."""


def _as_is(x: Array) -> tuple[Array, None]:
    return x, None


_AS_IS = Partial(_as_is)


def _comparable(x: Array) -> Array:
    """`x` in a dtype that every backend can scatter with max and min."""
    return x.astype(jnp.int32) if x.dtype == bool else dtypes.widen(x)


def _turn(dtype: Any, largest: bool) -> int:
    """What to add to ordered bit patterns so that NaN of both signs wraps to the winning end."""
    nans = (1 << np.finfo(dtype).nmant) - 1
    return -nans if largest else nans


def _score(largest: bool, read: Read, slots: Array, index: Array, context: None) -> Array:
    x, counts = read(slots)
    score = _comparable(x)
    if dtypes.is_inexact(x.dtype):
        score = flip_negatives(bits_of(score)) + _turn(score.dtype, largest)
    loser = (MAX if largest else MIN).identity(score.dtype)
    return score if counts is None else where_rows(counts, score, loser)


_SCORES = {largest: functools.partial(_score, largest) for largest in (False, True)}


def extreme(slots: Array, offsets: Array, largest: bool, read: Read = _AS_IS) -> Array:
    """Each sequence's maximum or minimum, widened and without gradient. NaN wins.

    `read` is a `jax.tree_util.Partial`.
    """
    slots, read = lax.stop_gradient((slots, read))
    best = reduce(MAX if largest else MIN, slots, offsets, Partial(_SCORES[largest], read))
    dtype = dtypes.accumulator(jax.eval_shape(read, slots)[0].dtype)
    if not dtypes.is_inexact(dtype):
        return best
    return lax.bitcast_convert_type(flip_negatives(best - _turn(dtype, largest)), dtype)


def key_of(x: Array) -> Array:
    """Integers that are equal where the numbers in `x` are: their bits, with one zero."""
    x = _comparable(x)
    if not dtypes.is_inexact(x.dtype):
        return x
    bits = bits_of(x)
    return jnp.where(bits == np.iinfo(bits.dtype).min, 0, bits)


def slot_if_reached(read: Read, slots: Array, index: Array, key: Array) -> Array:
    """`index` where what is read has the given key or is NaN; elsewhere a slot past any buffer."""
    x, counts = read(slots)
    none = np.int32(checks.MAX_SIZE + 1)
    slot = jnp.where((key_of(x) == key) | (x != x), per_row(index, x.ndim), none)
    return slot if counts is None else where_rows(counts, slot, none)


def first_reaching(best: Array, x: Array, offsets: Array) -> Array:
    """The first slot of each sequence that holds `best`; out of range if none does.

    `x` must be `pinned`, and `best` must come from it.
    """
    return reduce(
        MIN, lax.stop_gradient(x), offsets, Partial(slot_if_reached, _AS_IS), key_of(best)
    )


@custom_jvp
def segment_extreme(x: Array, offsets: Array, *, largest: bool) -> Array:
    """`extreme` in the dtype of `x`. The first slot that reaches it gets the whole gradient."""
    return extreme(x, offsets, largest).astype(x.dtype)


def _segment_extreme_jvp(primals: Any, tangents: Any, *, largest: bool) -> tuple[Array, Array]:
    x, offsets = pinned(primals[0]), primals[1]
    result = segment_extreme(x, offsets, largest=largest)
    return result, gather_along(tangents[0], first_reaching(result, x, offsets))


segment_extreme.defjvp(_segment_extreme_jvp)
