"""Table lookup fused with pooling."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._core import checks, dtypes, nesting, rows, tiles
from jaxseq._core import offsets as offset_math
from jaxseq._core.arrays import per_row, stored, take_rows, where_rows, within
from jaxseq._core.checks import Values
from jaxseq._core.primitives import linear, per_platform
from jaxseq._core.ragged import Ragged, unpack_together
from jaxseq._core.transforms import jit, vary_like
from jaxseq._sequence.reduce import Pooled, comparable, normalise, result_dtype, slot_if_reached

_MODES = ("sum", "mean", "average", "sqrt", "max", "min")
_SKIP = -1  # Stands, below, for every id that adds nothing: padding, the tail, out of range.


def _counts(ids: Array) -> Array:
    return ids != _SKIP


def _lookup(table: Array) -> tiles.Term:
    return lambda ids, index, context: comparable(take_rows(table, ids))


def _unmapped(kernel: Callable[..., Array], *operands: Array) -> Array:
    """On CPU a mapped lookup is stored instead of fused, so there `vmap` becomes a loop."""
    return per_platform(kernel, kernel, jax.eval_shape(kernel, *operands), *operands)


def _reduce(monoid: tiles.Monoid, padded: bool, table: Array, ids: Array, offsets: Array) -> Array:
    @jit()
    def kernel(table: Array, ids: Array, offsets: Array) -> Array:
        # Without padding, only bags that end up NaN hold an id to skip, and the test is saved.
        return tiles.by_tiles(
            monoid, ids, offsets, _lookup(table), eligible=_counts if padded else None
        )

    return _unmapped(kernel, table, ids, offsets)


def _count(flags: Array, offsets: Array) -> Array:
    """How many of each sequence's slots are flagged."""
    return tiles.reduce(tiles.ADD, flags.astype(jnp.int32), offsets)


def _sum(padded: bool, table: Array, ids: Array, offsets: Array) -> Array:
    shape, dtype = table.shape, table.dtype

    def transpose(cotangent: Array, ids: Array, offsets: Array) -> Array:
        bags = offset_math.segment_ids(offsets, len(ids))
        return vary_like(rows.accumulate(jnp.zeros(shape, dtype), ids, cotangent, bags), ids)

    return linear(functools.partial(_reduce, tiles.ADD, padded), transpose, table, ids, offsets)


@jit()
def _weighted_kernel(table: Array, weights: Array, ids: Array, offsets: Array) -> Array:
    def term(slot: tuple[Array, Array], index: Array, context: Any) -> Array:
        found = _lookup(table)(slot[0], index, context)
        return found * per_row(slot[1], found.ndim)

    return tiles.by_tiles(
        tiles.ADD, (ids, weights), offsets, term, eligible=lambda slot: _counts(slot[0])
    )


@jax.custom_jvp
def _weighted_sum(table: Array, weights: Array, ids: Array, offsets: Array) -> Array:
    return _unmapped(_weighted_kernel, table, weights, ids, offsets)


@_weighted_sum.defjvp
def _weighted_sum_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    table, weights, ids, offsets = primals

    def unfused(table: Array, weights: Array) -> Array:
        found = rows.gather(dtypes.widen(table), ids)
        return tiles.segment_sum(found * per_row(weights, found.ndim), offsets)

    return _weighted_sum(*primals), jax.jvp(unfused, (table, weights), tangents[:2])[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _extreme(monoid: tiles.Monoid, padded: bool, table: Array, ids: Array, offsets: Array) -> Array:
    return _reduce(monoid, padded, table, ids, offsets)


@_extreme.defjvp
def _extreme_jvp(
    monoid: tiles.Monoid, padded: bool, primals: Any, tangents: Any
) -> tuple[Array, Array]:
    table, ids, offsets = primals
    result = _extreme(monoid, padded, table, ids, offsets)

    def term(ids: Array, index: Array, extreme: Array) -> Array:
        return slot_if_reached(take_rows(lax.stop_gradient(table), ids), index, extreme)

    slot = tiles.by_tiles(tiles.MIN, ids, offsets, term, lax.stop_gradient(result), _counts)
    winner = where_rows(within(slot, len(ids)), take_rows(ids, slot), _SKIP)
    width = math.prod(table.shape[1:])
    columns = dtypes.widen(tangents[0]).reshape(len(table), width)
    chosen = jax.vmap(rows.gather, 1, 1)(columns, winner.reshape(len(winner), width))
    return result, chosen.reshape(result.shape)


@nesting.per_sequence
def _embedding_bag(
    ids: Array,
    offsets: Array,
    table: Array,
    weights: Array | None,
    *,
    mode: str,
    padding: int | None,
) -> Array:
    dtype = result_dtype(table.dtype if weights is None else dtypes.promote(table, weights), mode)
    counted = offset_math.used(offsets, len(ids))
    if padding is not None:
        counted &= ids != padding
    stray = counted & ~within(ids, len(table))
    ids = where_rows(counted & ~stray, ids, _SKIP)
    counts = offset_math.lengths(offsets) if padding is None else _count(counted, offsets)
    table, padded = table.astype(dtype), padding is not None
    if mode in ("max", "min"):
        monoid = tiles.MAX if mode == "max" else tiles.MIN
        result = where_rows(counts > 0, _extreme(monoid, padded, *vary_like((table, ids, offsets))))
    elif weights is None:
        result = normalise(_sum(padded, table, ids, offsets), counts, mode)
    else:
        weights = stored(where_rows(_counts(ids), dtypes.widen(weights.astype(dtype))))
        result = _weighted_sum(*vary_like((table, weights, ids, offsets)))
    return where_rows(_count(stray, offsets) == 0, result.astype(dtype), dtypes.missing(dtype))


def embedding_bag(
    table: Values,
    ids: Ragged,
    *,
    mode: str = "sum",
    weights: Ragged | None = None,
    padding_idx: int | None = None,
) -> Pooled:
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
    table = checks.as_array(table, "table")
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
    index = checks.as_indices(index, "ids", ndim=1)
    padding = (
        None
        if padding_idx is None
        else int(checks.as_indices(checks.as_int(padding_idx, "padding_idx"), "padding_idx"))
    )
    host = nesting.host_values(index, levels)
    if host is not None:
        host = host if padding is None else host[host != padding]
        checks.check_range(host, len(table), "ids", "Mark ids to ignore with padding_idx=.")
    return _embedding_bag(
        index, levels, table, factors[0] if factors else None, mode=mode, padding=padding
    )
