"""How many edits turn one sequence into another."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxseq._base import dtypes
from jaxseq._base.indexing import where_rows
from jaxseq._base.tracing.transforms import jit
from jaxseq._core import pairing, unpacking
from jaxseq._core.concrete import is_empty
from jaxseq._core.ragged import Ragged
from jaxseq._kernels.alignment.edit_distance import distances
from jaxseq._kernels.offsets import validity
from jaxseq._kernels.rearrange.ranges import readable


@jit()
def _edit_distance(a: Array, a_offsets: Array, b: Array, b_offsets: Array) -> Array:
    result = distances(a, readable(a_offsets, len(a)), b, readable(b_offsets, len(b)))
    is_readable = validity.is_readable(a_offsets, len(a)) & validity.is_readable(b_offsets, len(b))
    return where_rows(is_readable, result, dtypes.missing(result.dtype))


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
    """The Levenshtein distance: the fewest insertions, deletions and substitutions.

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
    left, a_offsets = _unpack_symbols(a, "a")
    right, b_offsets = _unpack_symbols(b, "b")
    pairing.check_same_batch(a_offsets, b_offsets, "a and b")
    left, right = unpacking.in_common_dtype([left, right], [[a_offsets], [b_offsets]], "ab")
    return _edit_distance(left, a_offsets, right, b_offsets)
