"""Table lookup fused with pooling. Going either way, no `[N, D]` rows are stored."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jaxseq._base import dtypes, platform
from jaxseq._base.indexing import iota, per_row, row_size, take_rows, where_rows, within
from jaxseq._base.linear import bilinear, linear
from jaxseq._base.transforms import custom_jvp
from jaxseq._kernels import distinct, extremes
from jaxseq._kernels.barrier import pinned
from jaxseq._kernels.cpu import bag as cpu
from jaxseq._kernels.gather_scatter import gather
from jaxseq._kernels.offsets import segment_ids
from jaxseq._kernels.scatter_add import put_terms, sum_by_index
from jaxseq._kernels.segment_reduce import reduce
from jaxseq._kernels.terms import Terms
from jaxseq._kernels.tiles import ADD

SKIP = -1
"""Stands for every id that adds nothing: padding, the tail, one out of range.

Only a `padded` kernel tests for it. Without padding it occurs in no bag whose result is kept.
"""


def _scaled(table: Array, slots: tuple[Array, Array | None]) -> Array:
    ids, weights = slots
    found = dtypes.widen(take_rows(table, ids))
    return found if weights is None else found * per_row(weights, found.ndim)


def _term(table: Array, slots: Any, index: Array, context: None) -> Array:
    return _scaled(table, slots)


def _padded_term(table: Array, slots: Any, index: Array, context: None) -> Array:
    return where_rows(slots[0] != SKIP, _scaled(table, slots))


@cpu.one_batch_at_a_time
def _pool(
    table: Array, weights: Array | None, ids: Array, offsets: Array, *, padded: bool
) -> Array:
    return reduce(ADD, (ids, weights), offsets, Partial(_padded_term if padded else _term, table))


def _unpool(pooled: Array, weights: Array | None, ids: Array, bags: Array, like: Any) -> Array:
    return sum_by_index(ids, Terms((bags, weights), Partial(_scaled, pooled)), like)


def _dot_rows(pooled: Array, table: Array, slots: tuple[Array, Array]) -> Array:
    bags, ids = slots
    products = take_rows(pooled, bags) * dtypes.widen(take_rows(table, ids))
    return where_rows(ids != SKIP, products.sum(range(1, table.ndim), products.dtype))


@platform.kernel(cpu=cpu.in_cache)
def _compute(terms: Terms) -> Array:
    return terms.make(terms.each)


def total(table: Array, weights: Array | None, ids: Array, offsets: Array, padded: bool) -> Array:
    """Each bag's sum of `table[ids] * weights`. Weights and result are widened."""
    like = jax.ShapeDtypeStruct(table.shape, table.dtype)

    def pool(table: Array, weights: Array | None, ids: Array, offsets: Array, _: Array) -> Array:
        return _pool(table, weights, ids, offsets, padded=padded)

    def unpool(pooled: Array, weights: Array | None, ids: Array, _: Array, bags: Array) -> Array:
        return _unpool(pooled, weights, ids, bags, like)

    def dots(pooled: Array, table: Array, ids: Array, _: Array, bags: Array) -> Array:
        return _compute(Terms((bags, ids), Partial(_dot_rows, pooled, table)))

    indices = ids, offsets, segment_ids(offsets, len(ids))
    if weights is not None:
        return bilinear((pool, unpool, dots), (None, table, weights), *indices)
    return linear(
        lambda table, *indices: pool(table, None, *indices),
        lambda pooled, *indices: unpool(pooled, None, *indices),
        table,
        *indices,
    )


def _read(table: Array, ids: Array) -> tuple[Array, None]:
    return take_rows(table, ids), None


def _read_padded(table: Array, ids: Array) -> tuple[Array, Array]:
    return take_rows(table, ids), ids != SKIP


@cpu.one_batch_at_a_time
def _extreme(table: Array, ids: Array, offsets: Array, *, largest: bool, padded: bool) -> Array:
    return extremes.extreme(
        ids, offsets, largest, Partial(_read_padded if padded else _read, table)
    )


@custom_jvp
def extreme(table: Array, ids: Array, offsets: Array, *, largest: bool, padded: bool) -> Array:
    """Each bag's maximum or minimum, widened. The first id that reaches it gets the gradient."""
    return _extreme(table, ids, offsets, largest=largest, padded=padded)


def _slot_if_best(table: Array, keys: Array, slots: tuple[Array, Array, Array]) -> Array:
    ids, bags, places = slots
    return extremes.slot_if_reached(
        Partial(_read_padded, table), ids, places, take_rows(keys, bags)
    )


def _first_reaching(best: Array, table: Array, ids: Array, offsets: Array) -> Array:
    """As `extremes.first_reaching`, with which XLA would store the rows that both passes read."""
    bags, none = segment_ids(offsets, len(ids)), jnp.full(best.shape, len(ids), jnp.int32)
    make = Partial(_slot_if_best, lax.stop_gradient(table), extremes.key_of(best))
    return put_terms(none, bags, Terms((ids, bags, iota(len(ids))), make), how="min", ordered=True)


def _extreme_jvp(primals: Any, tangents: Any, **options: bool) -> tuple[Array, Array]:
    (table, ids, offsets), dot = primals, tangents[0]
    table = pinned(table)
    result = extreme(table, ids, offsets, **options)
    slot = _first_reaching(result, table, ids, offsets)
    if ids.size and distinct.are_few(len(ids), len(table)):
        rows, ids = distinct.distinct(ids, len(table))
        dot = gather(dot, rows)
    winner = where_rows(within(slot, len(ids)), take_rows(ids, slot), SKIP)
    columns = dtypes.widen(dot).reshape(len(dot), row_size(dot))
    chosen = jax.vmap(gather, 1, 1)(columns, winner.reshape(len(winner), row_size(dot)))
    return result, chosen.reshape(result.shape)


extreme.defjvp(_extreme_jvp)
