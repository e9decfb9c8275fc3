"""Pooling: one result for each sequence."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, overload

import jax.numpy as jnp
from jax import Array

from jaxseq._base import checks, dtypes
from jaxseq._base.coerce import Values
from jaxseq._base.tracing.transforms import PyTree
from jaxseq._core import axes, unpacking
from jaxseq._core.axes import INNERMOST, Axes, Default
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, V, unpack
from jaxseq._core.roles import PerSequence, Shared
from jaxseq._kernels import native
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.offsets.offset_math import fill_empty
from jaxseq._kernels.scan.segment_scan import segment_product
from jaxseq._kernels.scatter.gather_scatter import gather
from jaxseq._kernels.segment import extremes
from jaxseq._kernels.segment.segment_reduce import normalize, segment_sum

_MODES = ("sum", "mean", "average", "sqrt", "max", "min", "first", "last")
_DENSE: dict[str, Any] = {"sum": jnp.sum, "mean": jnp.mean, "max": jnp.max, "min": jnp.min}


@op(cost=2)
def _pool(r: Ragged, empty: Shared[Array], *, mode: str, stored: bool) -> PerSequence[Array]:
    x, offsets = r.values, r.offsets
    if mode in ("max", "min"):
        result = extremes.segment_extreme(x, offsets, largest=mode == "max", stored=stored)
    else:
        total = segment_sum(x.astype(empty.dtype), offsets, stored and x.dtype == empty.dtype)
        result = normalize(total, offset_math.lengths(offsets), mode)
    return fill_empty(result.astype(empty.dtype), offsets, empty)


@op(cost=1, moves=True)
def _end(r: Ragged, empty: Shared[Array], *, mode: str) -> PerSequence[Array]:
    slot = r.offsets[:-1] if mode == "first" else r.offsets[1:] - 1
    rows = gather(r.values, jnp.where(offset_math.lengths(r.offsets) > 0, slot, -1), repeats=1)
    return fill_empty(rows, r.offsets, empty)


def _checked_pool(r: Any, name: str, mode: str, axis: Any = INNERMOST, empty: Any = 0) -> Any:
    values, _ = unpack(r, name)
    if mode in ("max", "min"):
        checks.check_real(values.dtype, name)
    reduced = axes.parse(axis, r)
    fill = axes.as_empty(empty, dtypes.pool_dtype(values.dtype, mode), r, reduced)
    if mode in ("first", "last"):
        return axes.reduce(_end, r, reduced, fill, mode=mode)
    options: Any = {"mode": mode, "stored": native.is_stored(values)}
    return axes.reduce(_pool, r, reduced, fill, dense=_DENSE.get(mode), **options)


@overload
def pool(r: Ragged[V], mode: str, *, empty: Values = 0) -> V: ...
@overload
def pool(r: Ragged[V], mode: str, *, axis: Axes, empty: Values = 0) -> V | Ragged[V] | Array: ...
def pool(r: Ragged[V], mode: str, *, axis: Axes | Default = INNERMOST, empty: Values = 0) -> Any:
    """Reduces each sequence to one row, each feature independently.

    Args:
        r: Values `[N, ...]`.
        mode: `"sum"`, `"mean"` (or `"average"`), `"sqrt"` (the sum over the square root of the
            length), `"max"`, `"min"`, `"first"` or `"last"`, in any letter case.
        axis: What to reduce instead of each sequence, as for `Ragged.sum`. It counts in `r.shape`,
            and None reduces everything. The other reductions take it too.
        empty: The result for an empty sequence: a scalar or one row.

    Returns:
        `[B, ...]`. For nested input, a `Ragged` one level less deep.

    Example:
        >>> js.pool(js.from_list([[1.0, 3.0, 2.0, 2.0], [], [5.0]]), "sqrt", empty=-1)
        Array([ 4., -1.,  5.], dtype=float32)
    """
    mode = checks.as_choice(mode, "mode", _MODES).replace("average", "mean")
    return _checked_pool(r, "r", mode, axis, empty)


@overload
def sum(r: Ragged[V], *, empty: Values = 0) -> V: ...
@overload
def sum(r: Ragged[V], *, axis: Axes, empty: Values = 0) -> V | Ragged[V] | Array: ...
def sum(r: Ragged[V], *, axis: Axes | Default = INNERMOST, empty: Values = 0) -> Any:
    """Sums each sequence, `[N, ...]` to `[B, ...]`, without drift at any length.

    With `axis`, which counts in `r.shape`, this and the other reductions work as `Ragged.sum` does.

    Example:
        >>> js.sum(js.from_list([[1, 2], [], [3]]))
        Array([3, 0, 3], dtype=int32)
        >>> js.sum(js.from_list([[[1, 2], [3, 4]], [[5, 6]]]), axis=-1).tolist()
        [[3, 7], [11]]
    """
    return _checked_pool(r, "r", "sum", axis, empty)


@overload
def mean(r: Ragged[V], *, empty: Values = 0) -> V: ...
@overload
def mean(r: Ragged[V], *, axis: Axes, empty: Values = 0) -> V | Ragged[V] | Array: ...
def mean(r: Ragged[V], *, axis: Axes | Default = INNERMOST, empty: Values = 0) -> Any:
    """Averages each sequence, `[N, ...]` to `[B, ...]`.

    Example:
        >>> js.mean(js.from_list([[1, 2], [], [3]]))
        Array([1.5, 0. , 3. ], dtype=float32)
    """
    return _checked_pool(r, "r", "mean", axis, empty)


@overload
def max(r: Ragged[V], *, empty: Values = 0) -> V: ...
@overload
def max(r: Ragged[V], *, axis: Axes, empty: Values = 0) -> V | Ragged[V] | Array: ...
def max(r: Ragged[V], *, axis: Axes | Default = INNERMOST, empty: Values = 0) -> Any:
    """The maximum of each sequence, `[N, ...]` to `[B, ...]`.

    NaN propagates. The first slot that holds the maximum gets the whole gradient.

    Example:
        >>> js.max(js.from_list([[-1, -2], [], [3]]))
        Array([-1,  0,  3], dtype=int32)
    """
    return _checked_pool(r, "r", "max", axis, empty)


@overload
def min(r: Ragged[V], *, empty: Values = 0) -> V: ...
@overload
def min(r: Ragged[V], *, axis: Axes, empty: Values = 0) -> V | Ragged[V] | Array: ...
def min(r: Ragged[V], *, axis: Axes | Default = INNERMOST, empty: Values = 0) -> Any:
    """The minimum of each sequence, `[N, ...]` to `[B, ...]`; otherwise as `max`.

    Example:
        >>> js.min(js.from_list([[1, 2], [], [3]]), empty=9)
        Array([1, 9, 3], dtype=int32)
    """
    return _checked_pool(r, "r", "min", axis, empty)


@overload
def first(r: Ragged[V], *, empty: Values = 0) -> V: ...
@overload
def first(r: PyTree, *, empty: Values | Mapping[Any, Values] = 0) -> PyTree: ...
def first(r: PyTree, *, empty: Values | Mapping[Any, Values] = 0) -> PyTree:
    """The first element of each sequence, `[N, ...]` to `[B, ...]`.

    `r` is a batch, or a pytree of them.

    Example:
        >>> js.first(js.from_list([[1, 2], [], [3]]))
        Array([1, 0, 3], dtype=int32)
    """
    return unpacking.each_batch(_checked_pool, r, "r", mode="first", empty=empty)


@overload
def last(r: Ragged[V], *, empty: Values = 0) -> V: ...
@overload
def last(r: PyTree, *, empty: Values | Mapping[Any, Values] = 0) -> PyTree: ...
def last(r: PyTree, *, empty: Values | Mapping[Any, Values] = 0) -> PyTree:
    """The last element of each sequence, `[N, ...]` to `[B, ...]`.

    `r` is a batch, or a pytree of them.

    Example:
        >>> js.last(js.from_list([[1, 2], [], [3]]))
        Array([2, 0, 3], dtype=int32)
    """
    return unpacking.each_batch(_checked_pool, r, "r", mode="last", empty=empty)


@op(cost=4)
def _prod(r: Ragged, empty: Shared[Array]) -> PerSequence[Array]:
    result = segment_product(dtypes.widen(r.values.astype(empty.dtype)), r.offsets)
    return fill_empty(result.astype(empty.dtype), r.offsets, empty)


@overload
def prod(r: Ragged[V], *, empty: Values = 1) -> V: ...
@overload
def prod(r: Ragged[V], *, axis: Axes, empty: Values = 1) -> V | Ragged[V] | Array: ...
def prod(r: Ragged[V], *, axis: Axes | Default = INNERMOST, empty: Values = 1) -> Any:
    """Multiplies each sequence, `[N, ...]` to `[B, ...]`. The gradient is right at zeros too.

    Example:
        >>> js.prod(js.from_list([[2, -3], [], [4]]))
        Array([-6,  1,  4], dtype=int32)
    """
    values, reduced = unpack(r, "r")[0], axes.parse(axis, r)
    fill = axes.as_empty(empty, dtypes.sum_dtype(values.dtype), r, reduced)
    return axes.reduce(_prod, r, reduced, fill, dense=jnp.prod)


@op(cost=2)
def _any_or_all(r: Ragged, *, every: bool) -> PerSequence[Array]:
    return extremes.extreme(r.values.astype(bool), r.offsets, largest=not every, stored=False) > 0


@overload
def any(r: Ragged[V]) -> V: ...
@overload
def any(r: Ragged[V], *, axis: Axes) -> V | Ragged[V] | Array: ...
def any(r: Ragged[V], *, axis: Axes | Default = INNERMOST) -> Any:
    """Whether a sequence has a nonzero element, `[N, ...]` to bool `[B, ...]`.

    Example:
        >>> js.any(js.from_list([[1, 5], [], [2]]) > 3)
        Array([ True, False, False], dtype=bool)
    """
    unpack(r, "r")
    return axes.reduce(_any_or_all, r, axes.parse(axis, r), dense=jnp.any, every=False)


@overload
def all(r: Ragged[V]) -> V: ...
@overload
def all(r: Ragged[V], *, axis: Axes) -> V | Ragged[V] | Array: ...
def all(r: Ragged[V], *, axis: Axes | Default = INNERMOST) -> Any:
    """Whether all of a sequence's elements are nonzero, `[N, ...]` to bool `[B, ...]`.

    Example:
        >>> js.all(js.from_list([[1, 5], [], [4]]) > 3)
        Array([False,  True,  True], dtype=bool)
    """
    unpack(r, "r")
    return axes.reduce(_any_or_all, r, axes.parse(axis, r), dense=jnp.all, every=True)
