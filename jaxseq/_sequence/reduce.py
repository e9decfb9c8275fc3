"""Pooling: one result for each sequence."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._core import checks, dtypes, nesting, order, prefix, rows, tiles
from jaxseq._core import offsets as offset_math
from jaxseq._core.arrays import per_row, where_rows
from jaxseq._core.checks import Values
from jaxseq._core.ragged import Ragged, unpack
from jaxseq._core.transforms import vary_like

Pooled = Any
"""`[B, ...]`; for nested input, a `Ragged` one level less deep."""

_MODES = ("sum", "mean", "average", "sqrt", "max", "min", "first", "last")


def or_empty(result: Array, offsets: Array, empty: Any) -> Array:
    return where_rows(offset_math.lengths(offsets) > 0, result, empty)


def normalise(total: Array, counts: Array, mode: str) -> Array:
    """Turns the sums of `counts` terms into the result of the mode sum, mean or sqrt."""
    if mode == "sum":
        return total
    divisor = per_row(jnp.maximum(counts, 1).astype(total.dtype), total.ndim)
    return total / (jnp.sqrt(divisor) if mode == "sqrt" else divisor)


def result_dtype(dtype: np.dtype, mode: str) -> np.dtype:
    if mode == "sum":
        return dtypes.of_sum(dtype)
    return dtypes.of_mean(dtype) if mode in ("mean", "sqrt") else dtype


def comparable(x: Array) -> Array:
    """`x` in a dtype that every backend can scatter with max and min."""
    return x.astype(jnp.int32) if x.dtype == bool else dtypes.widen(x)


def slot_if_reached(x: Array, index: Array, extreme: Array) -> Array:
    """A term whose minimum is the first slot that holds `extreme` or NaN; out of range if none."""
    x = comparable(x)
    return jnp.where((x == extreme) | (x != x), per_row(index, x.ndim), checks.MAX_SIZE + 1)


def _first_reaching(extreme: Array, x: Array, offsets: Array) -> Array:
    x, extreme = lax.stop_gradient((x, comparable(extreme)))
    return tiles.reduce(tiles.MIN, x, offsets, slot_if_reached, extreme)


def _as_is(x: Array, index: Array, context: Any) -> Array:
    return comparable(x)


def extreme(x: Array, offsets: Array, largest: bool) -> Array:
    """Each sequence's maximum or minimum, widened and without gradient."""
    monoid, x = tiles.MAX if largest else tiles.MIN, lax.stop_gradient(x)
    if dtypes.accumulator(x.dtype) != jnp.float32:
        return tiles.reduce(monoid, x, offsets, _as_is)
    # Integers compare and scatter faster. The turn wraps NaN of both signs to the winning end.
    turn = 1 - 2**23 if largest else 2**23 - 1

    def as_integer(x: Array, index: Array, context: Any) -> Array:
        return order.flip_negatives(lax.bitcast_convert_type(dtypes.widen(x), jnp.int32)) + turn

    bits = order.flip_negatives(tiles.reduce(monoid, x, offsets, as_integer) - turn)
    return lax.bitcast_convert_type(bits, jnp.float32)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _extreme_with_gradient(x: Array, offsets: Array, largest: bool) -> Array:
    return extreme(x, offsets, largest).astype(x.dtype)


@_extreme_with_gradient.defjvp
def _extreme_jvp(largest: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    x, offsets = primals
    result = _extreme_with_gradient(x, offsets, largest)
    winner = _first_reaching(result, x, offsets)
    return result, rows.gather_each_feature(tangents[0], winner)


@nesting.per_sequence
def _pool(x: Array, offsets: Array, empty: Array, *, mode: str) -> Array:
    lengths = offset_math.lengths(offsets)
    if mode in ("max", "min"):
        result = _extreme_with_gradient(*vary_like((x, offsets)), mode == "max")
    elif mode in ("first", "last"):
        slot = offsets[:-1] if mode == "first" else offsets[1:] - 1
        result = rows.gather(x, jnp.where(lengths > 0, slot, -1), unique=True)
    else:
        result = normalise(tiles.segment_sum(x.astype(empty.dtype), offsets), lengths, mode)
    return or_empty(result.astype(empty.dtype), offsets, empty)


def pool(r: Ragged, mode: str, *, empty: Values = 0) -> Pooled:
    """Reduces each sequence to one row, each feature on its own.

    Args:
        r: Values `[N, ...]`.
        mode: `"sum"`, `"mean"` (or `"average"`), `"sqrt"` (the sum over the square root of the
            length), `"max"`, `"min"`, `"first"` or `"last"`, in any letter case.
        empty: The result for an empty sequence: a scalar or one row.

    Returns:
        `[B, ...]`. For nested input, a `Ragged` one level less deep.

    Example:
        >>> js.pool(js.from_list([[1.0, 3.0, 2.0, 2.0], [], [5.0]]), "sqrt", empty=-1)
        Array([ 4., -1.,  5.], dtype=float32)
    """
    values, levels = unpack(r, "r")
    mode = checks.as_choice(mode, "mode", _MODES).replace("average", "mean")
    if mode in ("max", "min"):
        checks.check_real(values.dtype, "r")
    fill = checks.as_fill(empty, result_dtype(values.dtype, mode), "empty", values.shape[1:])
    return _pool(values, levels, fill, mode=mode)


def sum(r: Ragged, *, empty: Values = 0) -> Pooled:
    """Sums each sequence, `[N, ...]` to `[B, ...]`, without drift at any length.

    Example:
        >>> js.sum(js.from_list([[1, 2], [], [3]]))
        Array([3, 0, 3], dtype=int32)
    """
    return pool(r, "sum", empty=empty)


def mean(r: Ragged, *, empty: Values = 0) -> Pooled:
    """Averages each sequence, `[N, ...]` to `[B, ...]`.

    Example:
        >>> js.mean(js.from_list([[1, 2], [], [3]]))
        Array([1.5, 0. , 3. ], dtype=float32)
    """
    return pool(r, "mean", empty=empty)


def max(r: Ragged, *, empty: Values = 0) -> Pooled:
    """The maximum of each sequence, `[N, ...]` to `[B, ...]`.

    NaN propagates. The first slot that reaches the maximum gets the whole gradient.

    Example:
        >>> js.max(js.from_list([[-1, -2], [], [3]]))
        Array([-1,  0,  3], dtype=int32)
    """
    return pool(r, "max", empty=empty)


def min(r: Ragged, *, empty: Values = 0) -> Pooled:
    """The minimum of each sequence, `[N, ...]` to `[B, ...]`; otherwise as `max`.

    Example:
        >>> js.min(js.from_list([[1, 2], [], [3]]), empty=9)
        Array([1, 9, 3], dtype=int32)
    """
    return pool(r, "min", empty=empty)


def first(r: Ragged, *, empty: Values = 0) -> Pooled:
    """The first element of each sequence, `[N, ...]` to `[B, ...]`.

    Example:
        >>> js.first(js.from_list([[1, 2], [], [3]]))
        Array([1, 0, 3], dtype=int32)
    """
    return pool(r, "first", empty=empty)


def last(r: Ragged, *, empty: Values = 0) -> Pooled:
    """The last element of each sequence, `[N, ...]` to `[B, ...]`.

    Example:
        >>> js.last(js.from_list([[1, 2], [], [3]]))
        Array([2, 0, 3], dtype=int32)
    """
    return pool(r, "last", empty=empty)


@jax.custom_jvp
def _product(x: Array, offsets: Array) -> Array:
    return tiles.reduce(tiles.MULTIPLY, x, offsets)


@_product.defjvp
def _product_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    x, offsets = primals
    factors = where_rows(offset_math.used(offsets, len(x)), x, 1)

    def others(reverse: bool) -> Array:  # Never a division, so right at zeros.
        return prefix.shift(
            prefix.inclusive(lax.mul, factors, offsets, reverse), offsets, 1, reverse
        )

    return _product(x, offsets), tiles.segment_sum(
        others(False) * others(True) * tangents[0], offsets
    )


@nesting.per_sequence
def _prod(x: Array, offsets: Array, empty: Array) -> Array:
    result = _product(*vary_like((dtypes.widen(x.astype(empty.dtype)), offsets)))
    return or_empty(result.astype(empty.dtype), offsets, empty)


def prod(r: Ragged, *, empty: Values = 1) -> Pooled:
    """Multiplies each sequence, `[N, ...]` to `[B, ...]`. The gradient is right at zeros too.

    Example:
        >>> js.prod(js.from_list([[2, -3], [], [4]]))
        Array([-6,  1,  4], dtype=int32)
    """
    values, levels = unpack(r, "r")
    fill = checks.as_fill(empty, dtypes.of_sum(values.dtype), "empty", values.shape[1:])
    return _prod(values, levels, fill)


@nesting.per_sequence
def _truth(x: Array, offsets: Array, *, every: bool) -> Array:
    return extreme(x.astype(bool), offsets, largest=not every) > 0


def any(r: Ragged) -> Pooled:
    """Whether a sequence has a nonzero element, `[N, ...]` to bool `[B, ...]`.

    Example:
        >>> js.any(js.from_list([[1, 5], [], [2]]) > 3)
        Array([ True, False, False], dtype=bool)
    """
    return _truth(*unpack(r, "r"), every=False)


def all(r: Ragged) -> Pooled:
    """Whether all of a sequence's elements are nonzero, `[N, ...]` to bool `[B, ...]`.

    Example:
        >>> js.all(js.from_list([[1, 5], [], [4]]) > 3)
        Array([False,  True,  True], dtype=bool)
    """
    return _truth(*unpack(r, "r"), every=True)


@nesting.per_sequence
def _arg_extreme(x: Array, offsets: Array, *, largest: bool) -> Array:
    slot = _first_reaching(extreme(x, offsets, largest), x, offsets)
    return or_empty(slot - per_row(offsets[:-1], slot.ndim), offsets, -1)


def unpack_real(r: Ragged) -> tuple[Array, nesting.Levels]:
    values, levels = unpack(r, "r")
    checks.check_real(values.dtype, "r")
    return values, levels


def argmax(r: Ragged) -> Pooled:
    """The position of each sequence's first maximum or first NaN: int32 `[B, ...]`, -1 if empty.

    Example:
        >>> js.argmax(js.from_list([[1, 5, 5], [], [2]]))
        Array([ 1, -1,  0], dtype=int32)
    """
    return _arg_extreme(*unpack_real(r), largest=True)


def argmin(r: Ragged) -> Pooled:
    """The position of each sequence's first minimum or first NaN: int32 `[B, ...]`, -1 if empty.

    Example:
        >>> js.argmin(js.from_list([[5, 1, 1], [], [2]]))
        Array([ 1, -1,  0], dtype=int32)
    """
    return _arg_extreme(*unpack_real(r), largest=False)


@nesting.per_slot
def _broadcast(x: Array, offsets: Array, *, capacity: int) -> Array:
    return tiles.broadcast(x, offsets, capacity)


def broadcast(x: Values | Ragged, like: Ragged) -> Ragged:
    """Copies row `i` of `x` to every slot of sequence `i`: the transpose of `sum`.

    Args:
        x: `[B, ...]`. For nested `like`, a row for each innermost sequence, as `sum` returns.
        like: The batch whose offsets and capacity the result takes.

    Example:
        >>> r = js.from_list([[1.0, 3.0], [5.0]])
        >>> r - js.broadcast(js.mean(r), r)
        Ragged([[-1., 1.], [0.]], dtype=float32, capacity=3)
    """
    values, own_levels = unpack(like, "like")
    x, levels = nesting.one_per_sequence(x, own_levels, "x")
    source, batch = checks.as_array(x, "x"), len(levels[-1]) - 1
    if source.shape[:1] != (batch,):
        raise ValueError(
            f"x must have one row for each of the {batch} sequences, got shape {source.shape}."
        )
    return _broadcast(source, levels, capacity=len(values))
