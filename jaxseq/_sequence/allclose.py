"""Comparing two batches."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxseq._base import dtypes
from jaxseq._base.indexing import any_set, fold, where_rows
from jaxseq._base.transforms import jit
from jaxseq._core.ragged import Ragged, unpack
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels import order, validity
from jaxseq._kernels.barrier import pinned
from jaxseq._kernels.offsets import Levels


def _is_close(a: Array, b: Array, rtol: Any, atol: Any, equal_nan: bool) -> Array:
    dtype = dtypes.promote(a, b)
    if dtype.kind == "c" or (dtypes.is_inexact(a.dtype) and dtypes.is_inexact(b.dtype)):
        a, b = (x.astype(dtypes.accumulator(dtype)) for x in (a, b))
        return jnp.isclose(a, b, rtol, atol, equal_nan)
    gap = abs(order.difference(a, b))
    close: Array = jnp.isfinite(gap) & (gap <= atol + rtol * abs(b.astype(gap.dtype)))
    return close


@jit(6)
def _allclose(
    a: Array, levels: Levels, b: Array, theirs: Levels, rtol: Any, atol: Any, equal_nan: bool
) -> Array:
    agree = [validity.all_valid(levels, len(a)), validity.all_valid(theirs, len(b))]
    for depth in range(1, len(levels) + 1):
        mine, other = offset_math.innermost(levels[:depth]), offset_math.innermost(theirs[:depth])
        agree.append(~any_set(mine[: len(other)] != other[: len(mine)]))
    used = offset_math.used(mine, min(len(a), len(b)))
    a, b = (where_rows(used, pinned(x)[: len(used)]) for x in (a, b))
    differs = where_rows(used, ~_is_close(a, b, rtol, atol, equal_nan))
    return fold(jnp.logical_and, [*agree, ~any_set(differs)])


def allclose(
    a: Ragged[Any],
    b: Ragged[Any],
    *,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
) -> Array:
    """Whether two batches hold the same sequences, whatever their capacities and tails.

    Shapes and lengths must be equal, and `abs(a - b) <= atol + rtol * abs(b)` for every element.
    An invalid batch is close to none.

    Returns:
        A boolean scalar. Traceable.

    Example:
        >>> bool(js.allclose(js.from_list([[1.0], []], capacity=9), js.from_list([[1.000001], []])))
        True
    """
    (mine, levels), (other, theirs) = unpack(a, "a"), unpack(b, "b")
    if a.shape != b.shape:
        return jnp.asarray(False)
    return _allclose(mine, levels, other, theirs, rtol, atol, bool(equal_nan))
