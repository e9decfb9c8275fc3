"""The embedding bag."""

from __future__ import annotations

from jax import Array

from jaxseq._base import checks, coerce, dtypes
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import batched_like, in_range, row_size, where_rows
from jaxseq._core import unpacking
from jaxseq._core.concrete import host_values
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, V, repack, unpack_together
from jaxseq._core.roles import PerSequence, PerSlot, Shared
from jaxseq._kernels.embedding import bag
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.segment.segment_reduce import count, normalize

_MODES = ("sum", "mean", "average", "sqrt", "max", "min")


@op(cost=lambda bags, _, table, **__: len(bags.flat_values) * (4 + row_size(table)))
def _embedding_bag(
    bags: Ragged,
    weights: PerSlot[Array | None],
    table: Shared[Array],
    *,
    mode: str,
    padding: int | None,
) -> PerSequence[Array]:
    ids, offsets = bags.values, bags.offsets
    dtype = table.dtype if weights is None else dtypes.promote(table, weights)
    dtype = dtypes.pool_dtype(dtype, mode)
    is_kept = offset_math.in_use(offsets, len(ids))
    if padding is not None:
        is_kept &= ids != padding
    out_of_range = is_kept & ~in_range(ids, len(table))
    ids = where_rows(is_kept & ~out_of_range, ids, bag.SKIP)
    counts = offset_math.lengths(offsets) if padding is None else count(is_kept, offsets)
    table, padded = table.astype(dtype), padding is not None
    if mode in ("max", "min"):
        result = bag.bag_extreme(table, ids, offsets, largest=mode == "max", padded=padded)
        result = where_rows(counts > 0, result)
    else:
        factors = (
            None if weights is None else batched_like(dtypes.widen(weights.astype(dtype)), ids)
        )
        result = normalize(bag.bag_sum(table, factors, ids, offsets, padded), counts, mode)
    return where_rows(
        count(out_of_range, offsets) == 0, result.astype(dtype), dtypes.missing(dtype)
    )


def embedding_bag(
    table: Values,
    ids: Ragged[V],
    *,
    mode: str = "sum",
    weights: Ragged[V] | None = None,
    padding_idx: int | None = None,
) -> V:
    """Looks up `table[ids]` and pools each sequence, without storing the `[N, D]` rows.

    Args:
        table: `[V, ...]`.
        ids: Integers `[N]` in `[0, V)`. A traced id out of range makes its bag NaN.
        mode: `"sum"`, `"mean"`, `"sqrt"`, `"max"` or `"min"`.
        weights: `[N]` with the offsets of `ids`: a factor for each row. For `"sum"` only.
        padding_idx: An id that does not count, not even towards a mean. It is compared as it is,
            so it may lie outside the table, and -1 does not mean the last row.

    Returns:
        `[B, ...]`; zeros for an empty bag. For nested `ids`, a `Ragged` one level less deep.

    Example:
        >>> table = jnp.array([[1.0, 0.0], [0.0, 1.0], [4.0, 4.0]])
        >>> js.embedding_bag(table, js.from_list([[0, 2], [], [1]]), mode="mean").tolist()
        [[2.5, 2.0], [0.0, 0.0], [0.0, 1.0]]
    """
    mode = checks.as_choice(mode, "mode", _MODES).replace("average", "mean")
    table = coerce.as_array(table, "table")
    if table.ndim == 0:
        raise ValueError("table must have shape [V, ...], got a scalar.")
    if mode in ("max", "min"):
        checks.check_real(table.dtype, "table")
    if weights is not None and mode != "sum":
        raise ValueError(f"weights works with mode='sum' only, got mode={mode!r}.")
    given = [ids] if weights is None else [ids, weights]
    (index, *factors), levels = unpack_together(given, ["ids", "weights"][: len(given)])
    if factors and factors[0].ndim != 1:
        raise ValueError(f"weights must be one number per id, got shape {factors[0].shape}.")
    index = unpacking.as_index_values(index, levels, "ids", ndim=1)
    padding = None if padding_idx is None else checks.as_int32(padding_idx, "padding_idx")
    host = host_values(index, levels)
    if host is not None:
        host = host if padding is None else host[host != padding]
        checks.check_range(host, len(table), "ids", "Mark ids to ignore with padding_idx=.")
    factor = factors[0] if factors else None
    return _embedding_bag(repack(index, levels), factor, table, mode=mode, padding=padding)
