"""The spread of each sequence."""

from typing import cast

import jax.numpy as jnp
from jax import Array

from jaxseq._base import checks, coerce, dtypes
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import per_row, take_rows
from jaxseq._core import nesting
from jaxseq._core.ragged import Ragged, V
from jaxseq._core.unpacking import unpack_real
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels import order
from jaxseq._kernels.barrier import pinned
from jaxseq._kernels.segment_reduce import normalise
from jaxseq._kernels.variance import squared_deviations


@nesting.per_sequence
def _variance(x: Array, offsets: Array, empty: Array, *, ddof: int, root: bool) -> Array:
    lengths = offset_math.lengths(offsets)
    x = pinned(x)
    if order.is_wide_integer(x.dtype):  # As floats, times and ids would lose their differences.
        x = order.difference(x, offset_math.expand(take_rows(x, offsets[:-1]), offsets, len(x)))
    squares = squared_deviations(dtypes.as_float(x), offsets)
    result = normalise(offset_math.or_empty(squares, offsets, 0), lengths - ddof, "mean")
    if root:
        flat = result == 0
        result = jnp.where(flat, 0, jnp.sqrt(jnp.where(flat, 1, result)))
    return jnp.where(per_row(lengths > ddof, x.ndim), result.astype(empty.dtype), empty)


def _spread_of(r: Ragged[V], ddof: int, empty: Values, root: bool) -> V:
    values, levels = unpack_real(r)
    ddof = checks.as_size(ddof, "ddof")
    fill = coerce.as_fill(empty, dtypes.of_mean(values.dtype), "empty", values.shape[1:])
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
    return _spread_of(r, ddof, empty, root=False)


def std(r: Ragged[V], *, ddof: int = 0, empty: Values = 0) -> V:
    """The square root of `var`, `[N, ...]` to `[B, ...]`. Its gradient at zero variance is zero.

    Example:
        >>> js.std(js.from_list([[1.0, 5.0], [5.0]]))
        Array([2., 0.], dtype=float32)
    """
    return _spread_of(r, ddof, empty, root=True)
