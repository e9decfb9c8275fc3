"""How many edits turn one sequence into another."""

from __future__ import annotations

from typing import Any

import numpy as np
from jax import Array

from jaxseq._base import coerce, dtypes
from jaxseq._core import unpacking
from jaxseq._core.concrete import is_empty
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, repack
from jaxseq._core.roles import PerSequence
from jaxseq._kernels.alignment.edit_distance import distances
from jaxseq._kernels.rearrange.ranges import readable


@op
def _edit_distance(a: Ragged, b: Ragged) -> PerSequence[Array]:
    x, y = (r.values.astype(dtypes.promote(a.values, b.values)) for r in (a, b))
    return distances(x, readable(a.offsets, len(x)), y, readable(b.offsets, len(y)))


def _as_symbols(r: Any, name: str) -> Ragged:
    values, offsets = unpacking.unpack_flat(r, name, "edit_distance")
    if dtypes.is_inexact(values.dtype) and is_empty(values, [offsets]):
        values = coerce.as_array(np.zeros(values.shape, bool), name)
    if dtypes.is_inexact(values.dtype):
        raise TypeError(f"{name} must hold integers, got dtype {values.dtype}. Number the symbols.")
    if values.ndim != 1:
        raise ValueError(f"{name} must hold scalars, got trailing shape {values.shape[1:]}.")
    return repack(values, [offsets])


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
    a, b = _as_symbols(a, "a"), _as_symbols(b, "b")
    unpacking.check_common_dtype({"a": a, "b": b})
    return _edit_distance(a, b)
