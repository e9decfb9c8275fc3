"""Statistics that centre each sequence first: softmax, logsumexp and variance."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._core import checks, dtypes, nesting, tiles
from jaxseq._core import offsets as offset_math
from jaxseq._core.arrays import per_row, take_rows, where_rows
from jaxseq._core.checks import Values
from jaxseq._core.ragged import Ragged
from jaxseq._core.transforms import vary_like
from jaxseq._sequence.reduce import Pooled, extreme, normalise, or_empty, unpack_real


def _subtract(x: Array, offsets: Array, centre: Array, tail: float) -> Array:
    """`x` minus each sequence's `centre`, with `tail` in the tail."""
    centres = tiles.broadcast(centre, offsets, len(x))
    return where_rows(offset_math.used(offsets, len(x)), x - centres, tail)


@nesting.per_slot
def _softmax(x: Array, offsets: Array, *, log: bool) -> Array:
    peak = extreme(dtypes.as_float(x), offsets, largest=True)
    void = peak == -np.inf  # Nothing to normalise: neither subtract -inf nor divide by 0.
    shifted = _subtract(dtypes.as_float(x), offsets, jnp.where(void, 0, peak), -np.inf)
    weights = jnp.exp(shifted)
    total = jnp.where(void, 1, tiles.segment_sum(weights, offsets))
    total = offset_math.mark_unreadable(total, offsets, len(x))
    if log:
        result = _subtract(shifted, offsets, jnp.log(total), 0)
    else:
        scaled = weights * tiles.broadcast(1 / total, offsets, len(x))
        result = where_rows(offset_math.used(offsets, len(x)), scaled)
    return result.astype(dtypes.of_mean(x.dtype))


def softmax(r: Ragged) -> Ragged:
    """Normalises each sequence to sum to 1, each feature on its own. Shapes are kept.

    A sequence that is all -inf, such as a fully masked one, gives zeros.

    Example:
        >>> js.softmax(js.from_list([[0.0, 0.0], [], [1000.0, -jnp.inf]]))
        Ragged([[0.5, 0.5], [], [1., 0.]], dtype=float32, capacity=4)
    """
    return _softmax(*unpack_real(r), log=False)


def log_softmax(r: Ragged) -> Ragged:
    """The logarithm of `softmax`, without its underflow. Shapes are kept; all -inf stays -inf.

    Example:
        >>> js.log_softmax(js.from_list([[0.0, -200.0], [7.0]]))
        Ragged([[0., -200.], [0.]], dtype=float32, capacity=3)
    """
    return _softmax(*unpack_real(r), log=True)


@nesting.per_sequence
def _logsumexp(x: Array, offsets: Array, empty: Array) -> Array:
    x = dtypes.as_float(x)
    peak = extreme(x, offsets, largest=True)
    infinite = jnp.isinf(peak)  # Then it is the answer, and inf - inf must not be formed.
    shifted = _subtract(x, offsets, jnp.where(infinite, 0, peak), -np.inf)
    total = tiles.segment_sum(jnp.exp(jnp.where(shifted > 0, 0, shifted)), offsets)
    result = peak + jnp.log(jnp.where(infinite, 1, total))
    return or_empty(result.astype(empty.dtype), offsets, empty)


def _as_empty(empty: Values, values: Array) -> Array:
    return checks.as_fill(empty, dtypes.of_mean(values.dtype), "empty", values.shape[1:])


def logsumexp(r: Ragged, *, empty: Values = -np.inf) -> Pooled:
    """`log(sum(exp(x)))` of each sequence without overflow, `[N, ...]` to `[B, ...]`.

    Example:
        >>> js.logsumexp(js.from_list([[1000.0, 0.0], []]))
        Array([1000.,  -inf], dtype=float32)
    """
    values, levels = unpack_real(r)
    return _logsumexp(values, levels, _as_empty(empty, values))


@jax.custom_jvp
def _squared_deviations(x: Array, offsets: Array) -> Array:
    """Each sequence's sum of squares about its mean, with no temporary of the size of `x`."""
    lengths, first = offset_math.lengths(offsets), take_rows(x, offsets[:-1])
    # Measured from its first element, a constant sequence has a variance of exactly zero.
    shift = tiles.reduce(tiles.ADD, x, offsets, lambda x, _, first: x - first, first)
    shift = normalise(shift, lengths, "mean")
    centre = first + shift
    squares = tiles.reduce(tiles.ADD, x, offsets, lambda x, _, c: jnp.square(x - c), centre)
    rounding = jnp.where(jnp.isinf(squares), 0, (first - centre) + shift)  # Of the centre.
    return jnp.maximum(squares - per_row(lengths, x.ndim).astype(x.dtype) * rounding**2, 0)


@_squared_deviations.defjvp
def _squared_deviations_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x, offsets), lengths = primals, offset_math.lengths(primals[1])
    x = _subtract(x, offsets, lax.stop_gradient(take_rows(x, offsets[:-1])), 0)
    x = _subtract(x, offsets, normalise(tiles.segment_sum(x, offsets), lengths, "mean"), 0)
    dot = where_rows(offset_math.used(offsets, len(x)), tangents[0])
    return _squared_deviations(*primals), 2 * tiles.segment_sum(x * dot, offsets)


@nesting.per_sequence
def _variance(x: Array, offsets: Array, empty: Array, *, ddof: int, root: bool) -> Array:
    lengths = offset_math.lengths(offsets)
    squares = _squared_deviations(*vary_like((dtypes.as_float(x), offsets)))
    result = normalise(or_empty(squares, offsets, 0), lengths - ddof, "mean")
    if root:
        flat = result == 0
        result = jnp.where(flat, 0, jnp.sqrt(jnp.where(flat, 1, result)))
    return jnp.where(per_row(lengths > ddof, x.ndim), result.astype(empty.dtype), empty)


def _spread_of(r: Ragged, ddof: int, empty: Values, root: bool) -> Pooled:
    values, levels = unpack_real(r)
    ddof = checks.as_size(ddof, "ddof")
    return _variance(values, levels, _as_empty(empty, values), ddof=ddof, root=root)


def var(r: Ragged, *, ddof: int = 0, empty: Values = 0) -> Pooled:
    """The variance of each sequence, `[N, ...]` to `[B, ...]`.

    Args:
        r: The batch.
        ddof: The divisor is the length minus this.
        empty: The result where the length is at most `ddof`.

    Example:
        >>> js.var(js.from_list([[10000.0, 10002.0], [5.0]]), ddof=1)
        Array([2., 0.], dtype=float32)
    """
    return _spread_of(r, ddof, empty, root=False)


def std(r: Ragged, *, ddof: int = 0, empty: Values = 0) -> Pooled:
    """The square root of `var`, `[N, ...]` to `[B, ...]`. Its gradient at zero variance is zero.

    Example:
        >>> js.std(js.from_list([[1.0, 5.0], [5.0]]))
        Array([2., 0.], dtype=float32)
    """
    return _spread_of(r, ddof, empty, root=True)
