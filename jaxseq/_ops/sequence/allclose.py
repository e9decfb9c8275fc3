"""Comparing two batches."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import coerce, dtypes
from jaxseq._base.indexing import any_true, reduce_pairwise, where_rows
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, unpack
from jaxseq._core.roles import Rows, Shared
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.sort import order


def _is_close(a: Array, b: Array, rtol: Any, atol: Any, equal_nan: bool) -> Array:
    dtype = dtypes.promote(a, b)
    if dtype.kind == "c" or (dtypes.is_inexact(a.dtype) and dtypes.is_inexact(b.dtype)):
        a, b = (x.astype(dtypes.accumulator(dtype)) for x in (a, b))
        return jnp.isclose(a, b, rtol, atol, equal_nan)
    difference = abs(order.difference(a, b))
    close: Array = jnp.isfinite(difference) & (
        difference <= atol + rtol * abs(b.astype(difference.dtype))
    )
    return close


@op(cost=2)
def _allclose(
    first: Rows[Ragged], second: Rows[Ragged], tolerances: Shared[Any], *, equal_nan: bool
) -> Shared[Array]:
    a, levels, b, other_levels = first.flat_values, first.levels, second.flat_values, second.levels
    rtol, atol = tolerances
    agree = [validity.all_valid(levels, len(a)), validity.all_valid(other_levels, len(b))]
    for depth in range(1, len(levels) + 1):
        own = offset_math.innermost(levels[:depth])
        other = offset_math.innermost(other_levels[:depth])
        agree.append(~any_true(own[: len(other)] != other[: len(own)]))
    used = offset_math.in_use(own, min(len(a), len(b)))
    a, b = (where_rows(used, materialize(x)[: len(used)]) for x in (a, b))
    differs = where_rows(used, ~_is_close(a, b, rtol, atol, equal_nan))
    return reduce_pairwise(jnp.logical_and, [*agree, ~any_true(differs)])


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
    unpack(a, "a"), unpack(b, "b")
    if a.shape != b.shape:
        return coerce.on_device(np.asarray(False), like=a.offsets)
    return _allclose(a, b, (rtol, atol), equal_nan=bool(equal_nan))
