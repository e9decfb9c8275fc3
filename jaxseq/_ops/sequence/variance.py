"""Variance and standard deviation of each sequence."""

from __future__ import annotations

from typing import Any, overload

import jax.numpy as jnp
from jax import Array

from jaxseq._base import checks, dtypes
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import take_rows, unsqueeze_to
from jaxseq._core import axes
from jaxseq._core.axes import INNERMOST, Axes, Default
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, V
from jaxseq._core.roles import PerSequence, Shared
from jaxseq._core.unpacking import unpack_real
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.segment.segment_reduce import normalize
from jaxseq._kernels.segment.variance import squared_deviations
from jaxseq._kernels.sort import order


@op(cost=2)
def _variance(r: Ragged, empty: Shared[Array], *, ddof: int, root: bool) -> PerSequence[Array]:
    x, offsets, lengths = materialize(r.values), r.offsets, offset_math.lengths(r.offsets)
    if order.is_wide_integer(x.dtype):  # As floats, times and ids would lose their differences.
        x = order.difference(x, offset_math.expand(take_rows(x, offsets[:-1]), offsets, len(x)))
    squares = squared_deviations(dtypes.as_float(x), offsets)
    result = normalize(offset_math.fill_empty(squares, offsets, 0), lengths - ddof, "mean")
    if root:
        is_zero = result == 0
        result = jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, result)))
    return jnp.where(unsqueeze_to(lengths > ddof, x.ndim), result.astype(empty.dtype), empty)


def _var_or_std(r: Ragged[Any], axis: Any, ddof: int, empty: Values, root: bool) -> Any:
    values, reduced = unpack_real(r)[0], axes.parse(axis, r)
    fill = axes.as_empty(empty, dtypes.mean_dtype(values.dtype), r, reduced)
    return axes.reduce(_variance, r, reduced, fill, ddof=checks.as_size(ddof, "ddof"), root=root)


@overload
def var(r: Ragged[V], *, ddof: int = 0, empty: Values = 0) -> V: ...
@overload
def var(r: Ragged[V], *, axis: Axes, ddof: int = 0, empty: Values = 0) -> V | Ragged[V] | Array: ...
def var(r: Ragged[V], *, axis: Axes | Default = INNERMOST, ddof: int = 0, empty: Values = 0) -> Any:
    """The variance of each sequence, `[N, ...]` to `[B, ...]`.

    Args:
        r: The batch.
        axis: What to reduce instead of each sequence, as for `sum`.
        ddof: The divisor is the length minus this.
        empty: The result where the length is at most `ddof`.

    Example:
        >>> js.var(js.from_list([[10000.0, 10002.0], [5.0]]), ddof=1)
        Array([2., 0.], dtype=float32)
    """
    return _var_or_std(r, axis, ddof, empty, root=False)


@overload
def std(r: Ragged[V], *, ddof: int = 0, empty: Values = 0) -> V: ...
@overload
def std(r: Ragged[V], *, axis: Axes, ddof: int = 0, empty: Values = 0) -> V | Ragged[V] | Array: ...
def std(r: Ragged[V], *, axis: Axes | Default = INNERMOST, ddof: int = 0, empty: Values = 0) -> Any:
    """The square root of `var`, `[N, ...]` to `[B, ...]`. Its gradient at zero variance is zero.

    Example:
        >>> js.std(js.from_list([[1.0, 5.0], [5.0]]))
        Array([2., 0.], dtype=float32)
    """
    return _var_or_std(r, axis, ddof, empty, root=True)
