"""Each sequence's maximum or minimum, and the first slot that holds it.

Floats are compared by their bits. That is faster, and exact on subnormal numbers, which float
comparisons flush to zero.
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
from jaxseq._base.indexing import unsqueeze_to, where_rows
from jaxseq._base.tracing.transforms import custom_jvp
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.scatter.gather_scatter import gather_along
from jaxseq._kernels.segment.segment_reduce import reduce
from jaxseq._kernels.segment.tiles import MAX, MIN
from jaxseq._kernels.sort.order import bits_of, flip_negatives

Read = Callable[[Array], tuple[Array, Array | None]]
"""Maps rows of the input to the rows that are compared, and a mask of those (None for all)."""


def _identity(x: Array) -> tuple[Array, None]:
    return x, None


_IDENTITY = Partial(_identity)


def _comparable(x: Array) -> Array:
    """`x` in a dtype that every backend can scatter with max and min."""
    return x.astype(jnp.int32) if x.dtype == bool else dtypes.widen(x)


def _nan_shift(dtype: Any, largest: bool) -> int:
    """What to add to the result of `flip_negatives`, so that NaN of either sign wins.

    Those integers have the order  -NaN < -inf < ... < +inf < +NaN,  and fill their dtype. For a
    maximum, subtracting the number of negative NaNs wraps these around to the top. It also makes
    -inf the lowest integer, which is the result of an empty sequence. A minimum mirrors this.
    """
    nans = (1 << np.finfo(dtype).nmant) - 1  # Of one sign: every mantissa but zero.
    return -nans if largest else nans


def _order_key(largest: bool, read: Read, xs: Array, slots: Array, context: None) -> Array:
    x, mask = read(xs)
    key = _comparable(x)
    if dtypes.is_inexact(x.dtype):
        key = flip_negatives(bits_of(key)) + _nan_shift(key.dtype, largest)
    identity = (MAX if largest else MIN).identity(key.dtype)
    return key if mask is None else where_rows(mask, key, identity)


# Made once, as a `Partial` of a new function would be traced anew.
_ORDER_KEYS = {largest: functools.partial(_order_key, largest) for largest in (False, True)}


def extreme(
    xs: Array, offsets: Array, largest: bool, read: Read = _IDENTITY, stored: bool = True
) -> Array:
    """Each sequence's maximum or minimum, widened and without gradient. NaN wins.

    `read` is a `jax.tree_util.Partial`, and `stored` is as for `reduce`.
    """
    xs, read = lax.stop_gradient((xs, read))
    term = Partial(_ORDER_KEYS[largest], read)
    best = reduce(MAX if largest else MIN, xs, offsets, term, stored=stored)
    dtype = dtypes.accumulator(jax.eval_shape(read, xs)[0].dtype)
    if not dtypes.is_inexact(dtype):
        return best
    return lax.bitcast_convert_type(flip_negatives(best - _nan_shift(dtype, largest)), dtype)


def equality_key(x: Array) -> Array:
    """Integers that are equal where the numbers in `x` are: their bits, with one zero."""
    x = _comparable(x)
    if not dtypes.is_inexact(x.dtype):
        return x
    bits = bits_of(x)
    return jnp.where(bits == np.iinfo(bits.dtype).min, 0, bits)  # The sign bit alone is -0.0.


def slot_if_equal(read: Read, xs: Array, slots: Array, key: Array) -> Array:
    """`slots` where the row that is read has `key` or is NaN; elsewhere a slot past any buffer."""
    x, mask = read(xs)
    no_slot = np.int32(checks.MAX_SIZE + 1)
    slot = jnp.where((equality_key(x) == key) | (x != x), unsqueeze_to(slots, x.ndim), no_slot)
    return slot if mask is None else where_rows(mask, slot, no_slot)


def first_slot_of(best: Array, x: Array, offsets: Array) -> Array:
    """The first slot of each sequence that holds `best`; out of range if none does.

    `x` must be materialized, and `best` must come from it.
    """
    term = Partial(slot_if_equal, _IDENTITY)
    return reduce(MIN, lax.stop_gradient(x), offsets, term, equality_key(best))


@custom_jvp
def segment_extreme(x: Array, offsets: Array, *, largest: bool, stored: bool) -> Array:
    """`extreme` in the dtype of `x`. The first slot that holds it gets the whole gradient."""
    return extreme(x, offsets, largest, stored=stored).astype(x.dtype)


def _segment_extreme_jvp(
    primals: Any, tangents: Any, *, largest: bool, stored: bool
) -> tuple[Array, Array]:
    (x, offsets), (x_dot, _) = primals, tangents
    x = materialize(x)
    result = segment_extreme(x, offsets, largest=largest, stored=True)
    return result, gather_along(x_dot, first_slot_of(result, x, offsets))


segment_extreme.defjvp(_segment_extreme_jvp)
