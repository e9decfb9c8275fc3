"""Pooling: one result for each sequence."""

from typing import cast

import jax.numpy as jnp
from jax import Array

from jaxseq._base import checks, coerce, dtypes
from jaxseq._base.coerce import Values
from jaxseq._core import nesting
from jaxseq._core.ragged import Ragged, V, unpack
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.offsets.offset_math import fill_empty
from jaxseq._kernels.scan.segment_scan import segment_product
from jaxseq._kernels.scatter.gather_scatter import gather
from jaxseq._kernels.segment import extremes
from jaxseq._kernels.segment.segment_reduce import normalize, segment_sum

_MODES = ("sum", "mean", "average", "sqrt", "max", "min", "first", "last")


@nesting.per_sequence
def _pool(x: Array, offsets: Array, empty: Array, *, mode: str) -> Array:
    lengths = offset_math.lengths(offsets)
    if mode in ("max", "min"):
        result = extremes.segment_extreme(x, offsets, largest=mode == "max")
    elif mode in ("first", "last"):
        slot = offsets[:-1] if mode == "first" else offsets[1:] - 1
        result = gather(x, jnp.where(lengths > 0, slot, -1), repeats=1)
    else:
        result = normalize(segment_sum(x.astype(empty.dtype), offsets), lengths, mode)
    return fill_empty(result.astype(empty.dtype), offsets, empty)


def pool(r: Ragged[V], mode: str, *, empty: Values = 0) -> V:
    """Reduces each sequence to one row, each feature independently.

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
    fill = coerce.as_fill(empty, dtypes.pool_dtype(values.dtype, mode), "empty", values.shape[1:])
    return cast(V, _pool(values, levels, fill, mode=mode))


def sum(r: Ragged[V], *, empty: Values = 0) -> V:
    """Sums each sequence, `[N, ...]` to `[B, ...]`, without drift at any length.

    Example:
        >>> js.sum(js.from_list([[1, 2], [], [3]]))
        Array([3, 0, 3], dtype=int32)
    """
    return pool(r, "sum", empty=empty)


def mean(r: Ragged[V], *, empty: Values = 0) -> V:
    """Averages each sequence, `[N, ...]` to `[B, ...]`.

    Example:
        >>> js.mean(js.from_list([[1, 2], [], [3]]))
        Array([1.5, 0. , 3. ], dtype=float32)
    """
    return pool(r, "mean", empty=empty)


def max(r: Ragged[V], *, empty: Values = 0) -> V:
    """The maximum of each sequence, `[N, ...]` to `[B, ...]`.

    NaN propagates. The first slot that holds the maximum gets the whole gradient.

    Example:
        >>> js.max(js.from_list([[-1, -2], [], [3]]))
        Array([-1,  0,  3], dtype=int32)
    """
    return pool(r, "max", empty=empty)


def min(r: Ragged[V], *, empty: Values = 0) -> V:
    """The minimum of each sequence, `[N, ...]` to `[B, ...]`; otherwise as `max`.

    Example:
        >>> js.min(js.from_list([[1, 2], [], [3]]), empty=9)
        Array([1, 9, 3], dtype=int32)
    """
    return pool(r, "min", empty=empty)


def first(r: Ragged[V], *, empty: Values = 0) -> V:
    """The first element of each sequence, `[N, ...]` to `[B, ...]`.

    Example:
        >>> js.first(js.from_list([[1, 2], [], [3]]))
        Array([1, 0, 3], dtype=int32)
    """
    return pool(r, "first", empty=empty)


def last(r: Ragged[V], *, empty: Values = 0) -> V:
    """The last element of each sequence, `[N, ...]` to `[B, ...]`.

    Example:
        >>> js.last(js.from_list([[1, 2], [], [3]]))
        Array([2, 0, 3], dtype=int32)
    """
    return pool(r, "last", empty=empty)


@nesting.per_sequence
def _prod(x: Array, offsets: Array, empty: Array) -> Array:
    result = segment_product(dtypes.widen(x.astype(empty.dtype)), offsets)
    return fill_empty(result.astype(empty.dtype), offsets, empty)


def prod(r: Ragged[V], *, empty: Values = 1) -> V:
    """Multiplies each sequence, `[N, ...]` to `[B, ...]`. The gradient is right at zeros too.

    Example:
        >>> js.prod(js.from_list([[2, -3], [], [4]]))
        Array([-6,  1,  4], dtype=int32)
    """
    values, levels = unpack(r, "r")
    fill = coerce.as_fill(empty, dtypes.sum_dtype(values.dtype), "empty", values.shape[1:])
    return cast(V, _prod(values, levels, fill))


@nesting.per_sequence
def _any_or_all(x: Array, offsets: Array, *, every: bool) -> Array:
    return extremes.extreme(x.astype(bool), offsets, largest=not every) > 0


def any(r: Ragged[V]) -> V:
    """Whether a sequence has a nonzero element, `[N, ...]` to bool `[B, ...]`.

    Example:
        >>> js.any(js.from_list([[1, 5], [], [2]]) > 3)
        Array([ True, False, False], dtype=bool)
    """
    return cast(V, _any_or_all(*unpack(r, "r"), every=False))


def all(r: Ragged[V]) -> V:
    """Whether all of a sequence's elements are nonzero, `[N, ...]` to bool `[B, ...]`.

    Example:
        >>> js.all(js.from_list([[1, 5], [], [4]]) > 3)
        Array([False,  True,  True], dtype=bool)
    """
    return cast(V, _any_or_all(*unpack(r, "r"), every=True))
