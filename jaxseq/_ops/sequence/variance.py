"""Variance and standard deviation of each sequence."""

from typing import cast

import jax.numpy as jnp
from jax import Array

from jaxseq._base import checks, coerce, dtypes
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import take_rows, unsqueeze_to
from jaxseq._core import nesting
from jaxseq._core.ragged import Ragged, V
from jaxseq._core.unpacking import unpack_real
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.segment.segment_reduce import normalize
from jaxseq._kernels.segment.variance import squared_deviations
from jaxseq._kernels.sort import order


@nesting.per_sequence
def _variance(x: Array, offsets: Array, empty: Array, *, ddof: int, root: bool) -> Array:
    lengths = offset_math.lengths(offsets)
    x = materialize(x)
    if order.is_wide_integer(x.dtype):  # As floats, times and ids would lose their differences.
        x = order.difference(x, offset_math.expand(take_rows(x, offsets[:-1]), offsets, len(x)))
    squares = squared_deviations(dtypes.as_float(x), offsets)
    result = normalize(offset_math.fill_empty(squares, offsets, 0), lengths - ddof, "mean")
    if root:
        is_zero = result == 0
        result = jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, result)))
    return jnp.where(unsqueeze_to(lengths > ddof, x.ndim), result.astype(empty.dtype), empty)


def _var_or_std(r: Ragged[V], ddof: int, empty: Values, root: bool) -> V:
    values, levels = unpack_real(r)
    ddof = checks.as_size(ddof, "ddof")
    fill = coerce.as_fill(empty, dtypes.mean_dtype(values.dtype), "empty", values.shape[1:])
    return cast(V, _variance(values, levels, fill, ddof=ddof, root=root))


def var(r: Ragged[V], *, ddof: int = 0, empty: Values = 0) -> V:
    """The variance of each sequence, `[N, ...]` to `[B, ...]`.

    Args:
        r: The batch.
        ddof: The divisor is the length minus this.
        empty: The result where the length is at most `ddof`.

    Example:
        >>> js.var(js.from_list([[10000.0, 10002.0], [5.0]]), ddof=1)
        Array([2., 0.], dtype=float32)
    """
    return _var_or_std(r, ddof, empty, root=False)


def std(r: Ragged[V], *, ddof: int = 0, empty: Values = 0) -> V:
    """The square root of `var`, `[N, ...]` to `[B, ...]`. Its gradient at zero variance is zero.

    Example:
        >>> js.std(js.from_list([[1.0, 5.0], [5.0]]))
        Array([2., 0.], dtype=float32)
    """
    return _var_or_std(r, ddof, empty, root=True)
