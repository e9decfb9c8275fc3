"""The embedding bag: a lookup fused with pooling. Neither direction stores the `[N, D]` rows.

out[b] = Σ_{n in bag b} weights[n] table[ids[n]]
d_table[v] = Σ_{n: ids[n] = v} weights[n] d_out[bag(n)]
d_weights[n] = d_out[bag(n)] · table[ids[n]]
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jaxseq._base import dtypes
from jaxseq._base.indexing import in_range, iota, row_size, take_rows, unsqueeze_to, where_rows
from jaxseq._base.tracing import platform
from jaxseq._base.tracing.linear import bilinear, linear
from jaxseq._base.tracing.transforms import custom_jvp
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.embedding import cpu
from jaxseq._kernels.offsets.offset_math import segment_ids
from jaxseq._kernels.scatter import sparse
from jaxseq._kernels.scatter.add import put_updates, sum_by_index
from jaxseq._kernels.scatter.gather_scatter import gather
from jaxseq._kernels.scatter.updates import Updates
from jaxseq._kernels.segment import extremes
from jaxseq._kernels.segment.segment_reduce import reduce
from jaxseq._kernels.segment.tiles import ADD
from jaxseq._kernels.sort.stable import unique_inverse

SKIP = -1
"""Stands for every id that adds nothing: padding, the tail, one out of range.

Only a `padded` kernel tests for it. Without padding it occurs in no bag whose result is kept.
"""


class _Lookups(NamedTuple):
    rows: Array  # Ids in the table; for its gradient, bags in `d_out`.
    weights: Array | None


def _weighted_rows(table: Array, lookups: _Lookups) -> Array:
    rows = dtypes.widen(take_rows(table, lookups.rows))
    return rows if lookups.weights is None else rows * unsqueeze_to(lookups.weights, rows.ndim)


def _term(table: Array, lookups: _Lookups, slots: Array, context: None) -> Array:
    return _weighted_rows(table, lookups)


def _padded_term(table: Array, lookups: _Lookups, slots: Array, context: None) -> Array:
    return where_rows(lookups.rows != SKIP, _weighted_rows(table, lookups))


@cpu.sequential_vmap
def _sum(table: Array, weights: Array | None, ids: Array, offsets: Array, *, padded: bool) -> Array:
    term = Partial(_padded_term if padded else _term, table)
    return reduce(ADD, _Lookups(ids, weights), offsets, term)


def _row_dots(d_out: Array, table: Array, args: tuple[Array, Array]) -> Array:
    bags, ids = args
    products = take_rows(d_out, bags) * dtypes.widen(take_rows(table, ids))
    return where_rows(ids != SKIP, products.sum(range(1, table.ndim), products.dtype))


@platform.kernel(cpu=cpu.evaluate_in_chunks)
def _evaluate(rows: Updates) -> Array:
    return rows.fn(rows.args)


def bag_sum(table: Array, weights: Array | None, ids: Array, offsets: Array, padded: bool) -> Array:
    """Each bag's sum of `table[ids] * weights`. Weights and result are widened."""
    like = jax.ShapeDtypeStruct(table.shape, table.dtype)

    def out(table: Array, weights: Array | None, ids: Array, offsets: Array, _: Array) -> Array:
        return _sum(table, weights, ids, offsets, padded=padded)

    def d_table(d_out: Array, weights: Array | None, ids: Array, _: Array, bags: Array) -> Array:
        updates = Updates(_Lookups(bags, weights), Partial(_weighted_rows, d_out))
        return sum_by_index(ids, updates, like)

    def d_weights(d_out: Array, table: Array, ids: Array, _: Array, bags: Array) -> Array:
        return _evaluate(Updates((bags, ids), Partial(_row_dots, d_out, table)))

    indices = ids, offsets, segment_ids(offsets, len(ids))
    if weights is not None:
        return bilinear((out, d_table, d_weights), (None, table, weights), *indices)
    return linear(
        lambda table, *indices: out(table, None, *indices),
        lambda d_out, *indices: d_table(d_out, None, *indices),
        table,
        *indices,
    )


def _read(table: Array, ids: Array) -> tuple[Array, None]:
    return take_rows(table, ids), None


def _read_padded(table: Array, ids: Array) -> tuple[Array, Array]:
    return take_rows(table, ids), ids != SKIP


@cpu.sequential_vmap
def _extreme(table: Array, ids: Array, offsets: Array, *, largest: bool, padded: bool) -> Array:
    read = Partial(_read_padded if padded else _read, table)
    return extremes.extreme(ids, offsets, largest, read)


@custom_jvp
def bag_extreme(table: Array, ids: Array, offsets: Array, *, largest: bool, padded: bool) -> Array:
    """Each bag's maximum or minimum, widened. The first id that holds it gets the gradient."""
    return _extreme(table, ids, offsets, largest=largest, padded=padded)


def _slot_if_best(table: Array, keys: Array, args: tuple[Array, Array, Array]) -> Array:
    ids, bags, slots = args
    return extremes.slot_if_equal(Partial(_read_padded, table), ids, slots, take_rows(keys, bags))


def _first_slot_of(best: Array, table: Array, ids: Array, offsets: Array) -> Array:
    """As `extremes.first_slot_of`, with which XLA would store the rows that both passes read."""
    bags = segment_ids(offsets, len(ids))
    fn = Partial(_slot_if_best, lax.stop_gradient(table), extremes.equality_key(best))
    slots = Updates((ids, bags, iota(len(ids))), fn)
    return put_updates(
        jnp.full(best.shape, len(ids), jnp.int32), bags, slots, how="min", ordered=True
    )


def _bag_extreme_jvp(primals: Any, tangents: Any, **options: bool) -> tuple[Array, Array]:
    """Each element of the result has a winning id of its own, so each column is a gather."""
    (table, ids, offsets), (table_dot, _, _) = primals, tangents
    table = materialize(table)
    result = bag_extreme(table, ids, offsets, **options)
    slot = _first_slot_of(result, table, ids, offsets)  # [B, ...]
    if sparse.is_sparse(ids, table):  # Widening the whole table would copy it.
        rows, ids = unique_inverse(ids, len(table))
        table_dot = gather(table_dot, rows)
    winners = where_rows(in_range(slot, len(ids)), take_rows(ids, slot), SKIP)
    width = row_size(table_dot)
    columns = dtypes.widen(table_dot).reshape(len(table_dot), width)
    result_dot = jax.vmap(gather, 1, 1)(columns, winners.reshape(len(winners), width))
    return result, result_dot.reshape(result.shape)


bag_extreme.defjvp(_bag_extreme_jvp)
