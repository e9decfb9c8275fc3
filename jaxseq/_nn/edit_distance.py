"""How many edits turn one sequence into another."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxseq._base import dtypes
from jaxseq._base.indexing import where_rows
from jaxseq._base.transforms import jit
from jaxseq._core import pairing, unpacking
from jaxseq._core.concrete import is_empty
from jaxseq._core.ragged import Ragged
from jaxseq._kernels import validity
from jaxseq._kernels.edit_distance import distances
from jaxseq._kernels.runs import readable_runs


@jit()
def _edit_distance(a: Array, offsets: Array, b: Array, cuts: Array) -> Array:
    result = distances(a, readable_runs(offsets, len(a)), b, readable_runs(cuts, len(b)))
    readable = validity.is_readable(offsets, len(a)) & validity.is_readable(cuts, len(b))
    return where_rows(readable, result, dtypes.missing(result.dtype))


def _unpack_symbols(r: Any, name: str) -> tuple[Array, Array]:
    values, offsets = unpacking.unpack_flat(r, name, "edit_distance")
    if dtypes.is_inexact(values.dtype) and is_empty(values, [offsets]):
        values = jnp.zeros_like(values, bool)
    if dtypes.is_inexact(values.dtype):
        raise TypeError(f"{name} must hold integers, got dtype {values.dtype}. Number the symbols.")
    if values.ndim != 1:
        raise ValueError(f"{name} must hold scalars, got trailing shape {values.shape[1:]}.")
    return values, offsets


def edit_distance(a: Ragged, b: Ragged) -> Array:
    """Levenshtein's distance: the fewest insertions, deletions and substitutions.

    There is no bound on the lengths. Time follows the longest of `a` times the capacity of `b`.

    Args:
        a: B sequences of integers.
        b: B sequences of integers.

    Returns:
        int32 `[B]`.

    Example:
        >>> a, b = js.from_list([list(b"kitten"), []]), js.from_list([list(b"sitting"), [7]])
        >>> js.edit_distance(a, b)
        Array([3, 1], dtype=int32)
    """
    (left, offsets), (right, cuts) = _unpack_symbols(a, "a"), _unpack_symbols(b, "b")
    pairing.check_same_batch(offsets, cuts, "a and b")
    left, right = unpacking.in_common_dtype([left, right], [[offsets], [cuts]], "ab")
    return _edit_distance(left, offsets, right, cuts)
