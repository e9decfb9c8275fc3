"""Nearest neighbors within each sequence."""

from __future__ import annotations

from typing import Any

from jax import Array, lax

from jaxseq._base import checks, dtypes
from jaxseq._base.tracing.transforms import with_auto_sharding
from jaxseq._core import unpacking
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged
from jaxseq._core.results import TopK
from jaxseq._core.roles import PerSlot
from jaxseq._kernels.blockwise.knn import nearest


def _pairs(q: Ragged, points: Ragged, **_: Any) -> float:
    """The tiles follow the capacities, so all may be padding."""
    return q.capacity * (points.capacity + points.values.size / 32)


@op(cost=_pairs)
def _knn(
    q: Ragged, points: Ragged, *, k: int, dot: bool, exclude_self: bool, precision: Any
) -> PerSlot[TopK[Array]]:
    dtype = dtypes.promote_to_float(q.values, points.values)
    values, indices = with_auto_sharding(nearest)(
        q.values,
        points.values,
        (q.offsets, points.offsets),
        dtype=dtypes.accumulator(dtype),
        k=k,
        dot=dot,
        exclude_self=exclude_self,
        precision=precision,
    )
    return TopK(values.astype(dtype), indices)


def knn(
    q: Ragged,
    points: Ragged,
    k: int,
    *,
    metric: str = "euclidean",
    exclude_self: bool = False,
    precision: lax.PrecisionLike = None,
) -> TopK[Ragged]:
    """The `k` nearest neighbors of each slot of `q` in the same sequence of `points`.

    Every pair is compared, in linear memory. Of equal values the lower index comes first; above 8
    features, rounding may tell equal distances apart.

    Args:
        q: `[Nq, D]`. Not nested.
        points: `[Np, D]`, with as many sequences as `q`.
        k: How many to find for each query.
        metric: `"euclidean"` for squared distances, smallest first, or `"dot"` for products,
            largest first. NaN counts as the largest value.
        exclude_self: Skip the point whose index is the query's own, but not its duplicates.
        precision: Of the matrix products. For distances it defaults to the highest.

    Returns:
        Values and indices within the sequence, both `[Nq, k]` with the offsets of `q`. Where
        points run out, the index is -1 and the value inf, or -inf for `"dot"`. Values have a
        gradient. `gather(points, indices, fill=0)` reads the neighbors' rows.

    Example:
        >>> r = js.from_list([[[0.0], [1.0], [3.0]], [[5.0]]])
        >>> distances, indices = js.knn(r, r, 1, exclude_self=True)
        >>> indices
        Ragged([[[1], [0], [1]], [[-1]]], dtype=int32, capacity=4)
        >>> distances
        Ragged([[[1.], [1.], [4.]], [[inf]]], dtype=float32, capacity=4)
    """
    queries, _ = unpacking.unpack_flat(q, "q", "knn")
    others, _ = unpacking.unpack_flat(points, "points", "knn")
    checks.check_real(queries.dtype, "q")
    checks.check_real(others.dtype, "points")
    if queries.ndim != 2 or others.shape[1:] != queries.shape[1:]:
        raise ValueError(
            f"q and points must both have values [N, D], with the same D; got shapes "
            f"{queries.shape} and {others.shape}."
        )
    return _knn(
        q,
        points,
        k=checks.as_size(k, "k"),
        dot=checks.as_choice(metric, "metric", ("euclidean", "dot")) == "dot",
        exclude_self=bool(exclude_self),
        precision=precision,
    )
