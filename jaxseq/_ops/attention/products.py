"""Matrix products with one matrix for each sequence."""

from __future__ import annotations

from typing import Any

import numpy as np
from jax import Array, lax

from jaxseq._base import coerce, dtypes
from jaxseq._base.coerce import Values
from jaxseq._base.tracing.transforms import with_auto_sharding
from jaxseq._core import unpacking
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged
from jaxseq._core.roles import PerSequence, PerSlot
from jaxseq._kernels.blockwise.products import product


def _product(factors: list[Array | None], offsets: Array, precision: Any) -> Array:
    dtype = dtypes.promote(*(x for x in factors if x is not None))
    inner = np.int32 if dtype == np.bool_ else dtype
    x, y, w = (None if x is None else x.astype(inner) for x in factors)
    return with_auto_sharding(product)(x, y, w, offsets, precision=precision).astype(dtype)


@op(cost=8)
def _matmul(r: Ragged, w: PerSequence[Array], *, precision: Any) -> PerSlot[Array]:
    return _product([r.values, None, w], r.offsets, precision)


@op(cost=8)
def _gram(a: Ragged, b: PerSlot[Array], *, precision: Any) -> PerSequence[Array]:
    return _product([a.values, b, None], a.offsets, precision)


def matmul(r: Ragged, w: Values, *, precision: lax.PrecisionLike = None) -> Ragged:
    """Multiplies each sequence by a matrix of its own, as a mixture of experts does.

    Args:
        r: Values `[N, D]`. Not nested.
        w: `[B, D, F]`. For one matrix that all sequences share, use `r @ w`.
        precision: Of the matrix products.

    Returns:
        Values `[N, F]` with the same offsets.

    Example:
        >>> js.matmul(js.from_list([[[1], [2]], [[3]]]), [[[1, 10]], [[-1, 0]]])
        Ragged([[[1, 10], [2, 20]], [[-3, 0]]], dtype=int32, capacity=3)
    """
    values, _ = unpacking.unpack_flat(r, "r", "matmul")
    w = coerce.as_array(w, "w")
    if values.ndim != 2 or w.ndim != 3 or w.shape[:2] != (len(r), values.shape[1]):
        raise ValueError(
            f"matmul needs values [N, D] and w [B, D, F], with a matrix for each of the {len(r)} "
            f"sequences; got {values.shape} and {w.shape}. For one shared matrix use r @ w."
        )
    return _matmul(r, w, precision=precision)


def gram(a: Ragged, b: Ragged | None = None, *, precision: lax.PrecisionLike = None) -> Array:
    """Each sequence's `a.T @ b`: the sum of its slots' outer products.

    Args:
        a: Values `[N, D]`. Not nested.
        b: Values `[N, F]` with the same offsets. Defaults to `a`.
        precision: Of the matrix products.

    Returns:
        `[B, D, F]`; zeros for an empty sequence.

    Example:
        >>> js.gram(js.from_list([[[1, 2], [3, 4]], []])).tolist()
        [[[10, 14], [14, 20]], [[0, 0], [0, 0]]]
    """
    batches = [a, a if b is None else b]
    for r, name in zip(batches, "ab", strict=True):
        values, _ = unpacking.unpack_flat(r, name, "gram")
        if values.ndim != 2:
            raise ValueError(f"{name} must have values [N, features], got shape {values.shape}.")
    return _gram(*batches, precision=precision)
