"""Comparing two batches."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import any_set, fold, where_rows
from jaxseq._base.transforms import jit
from jaxseq._core import unpacking
from jaxseq._core.ragged import Ragged, unpack
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels import validity
from jaxseq._kernels.barrier import pinned
from jaxseq._kernels.offsets import Levels


def _is_close(a: Array, b: Array, rtol: Any, atol: Any, equal_nan: bool) -> Array:
    if dtypes.is_inexact(a.dtype):
        return jnp.isclose(dtypes.widen(a), dtypes.widen(b), rtol, atol, equal_nan)
    if a.dtype == bool:
        a, b = a.astype(jnp.uint8), b.astype(jnp.uint8)
    # The gap is taken first, as float32 would merge large integers.
    gap = jnp.maximum(a, b) - jnp.minimum(a, b)
    gap = lax.bitcast_convert_type(gap, f"uint{8 * a.dtype.itemsize}")
    close: Array = dtypes.as_float(gap) <= atol + rtol * abs(dtypes.as_float(b))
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
    mine, other = unpacking.in_common_dtype([mine, other], [levels, theirs], ["a", "b"])
    return _allclose(mine, levels, other, theirs, rtol, atol, bool(equal_nan))
