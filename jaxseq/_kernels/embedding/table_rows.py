"""Reading and writing some rows of a table, which may be sharded by rows under `shard_map`."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base.indexing import iota, where_rows
from jaxseq._base.tracing.linear import linear
from jaxseq._base.tracing.transforms import PyTree
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.scatter.add import add_rows
from jaxseq._kernels.scatter.gather_scatter import gather, scatter, scatter_add_unique
from jaxseq._kernels.scatter.updates import Updates
from jaxseq._kernels.sort.stable import unique_inverse


def count_rows(shard_rows: int, axis_name: Hashable) -> int:
    return shard_rows if axis_name is None else shard_rows * lax.axis_size(axis_name)


def _to_local(rows: Array, shard: Array, axis_name: Hashable) -> Array:
    """`rows`, counted from the start of this device's shard."""
    return rows if axis_name is None else rows - lax.axis_index(axis_name) * len(shard)


def read(table: Array, rows: Array, axis_name: Hashable) -> Array:
    """`table[rows]`, and zero where that is out of range. Every device gets all of them."""
    local = gather(table, _to_local(rows, table, axis_name))
    return local if axis_name is None else lax.psum(local, axis_name).astype(table.dtype)


def zero_after_read(table: Array, rows: Array, axis_name: Hashable) -> Array:
    """An int32 zero that depends on the caller's `read` of `rows`, which XLA merges with this one.

    Adding it to an index orders a write after that read. The gradient of a linear loss has no such
    dependency, and XLA would copy the table to write it.
    """
    first = gather(lax.stop_gradient(table), _to_local(rows, table, axis_name)).ravel()[:1].real
    never = (first > 0) & (first < -first)  # XLA cannot tell that this is false.
    return never.sum(dtype=rows.dtype)


def write(table: Array, rows: Array, new: Array, axis_name: Hashable) -> Array:
    """`table[rows] = new` for sorted and unique `rows`, in place if the table is donated."""
    # Were the read of the old rows fused into this write, XLA would copy the table first.
    return scatter(table, _to_local(rows, table, axis_name), materialize(new), ordered=True)


def add(table: Array, rows: Array, steps: Array, axis_name: Hashable) -> Array:
    """As `write`, for `table[rows] += steps`. It visits each row once, where a read would twice."""
    return scatter_add_unique(table, _to_local(rows, table, axis_name), materialize(steps))


def all_gather(x: Array, axis_name: Hashable) -> Array:
    """`[devices, N]`. Unlike that of `lax.all_gather`, the result's type is replicated."""
    is_own = iota(lax.axis_size(axis_name)) == lax.axis_index(axis_name)
    gathered: Array = lax.psum(where_rows(is_own, x[None]), axis_name)
    return gathered


def _sum_duplicates(grads: Array, inverse: Array) -> Array:
    return add_rows(jnp.zeros(grads.shape, grads.dtype), inverse, Updates(grads))


def coalesce(rows: Array, grads: PyTree, size: int) -> tuple[Array, PyTree]:
    """The unique `rows`, padded with `size`, and the sum of the `grads` for each."""
    unique, inverse = unique_inverse(rows, size)
    return unique, jax.tree.map(lambda x: linear(_sum_duplicates, gather, x, inverse), grads)
