"""Reading and writing some rows of a table, which may be sharded by rows under `shard_map`."""

from collections.abc import Hashable

import jax
from jax import Array, lax

from jaxseq._base import loops, platform
from jaxseq._base.indexing import any_set, iota, where_rows, within
from jaxseq._base.linear import linear
from jaxseq._base.transforms import PyTree
from jaxseq._kernels.barrier import pinned
from jaxseq._kernels.distinct import distinct
from jaxseq._kernels.gather_scatter import add_once, gather, scatter
from jaxseq._kernels.scatter_add import sum_by_index
from jaxseq._kernels.terms import Terms


def count_rows(shard_rows: int, axis_name: Hashable) -> int:
    return shard_rows if axis_name is None else shard_rows * lax.axis_size(axis_name)


def _own(rows: Array, shard: Array, axis_name: Hashable) -> Array:
    """`rows`, counted from the start of this device's shard."""
    return rows if axis_name is None else rows - lax.axis_index(axis_name) * len(shard)


def read(table: Array, rows: Array, axis_name: Hashable) -> Array:
    """`table[rows]`, and zero where that is out of range. Every device gets all of them."""
    found = gather(table, _own(rows, table, axis_name))
    return found if axis_name is None else lax.psum(found, axis_name).astype(table.dtype)


def zero_once_read(table: Array, rows: Array, axis_name: Hashable) -> Array:
    """An int32 zero that waits for the caller's `read` of `rows`, which XLA merges with this one.

    The gradient of a linear loss does not wait for it, and XLA would copy the table to write it.
    """
    first = gather(lax.stop_gradient(table), _own(rows, table, axis_name)).ravel()[:1].real
    return ((first > 0) & (first < -first)).sum(dtype=rows.dtype)


def write(table: Array, rows: Array, new: Array, axis_name: Hashable) -> Array:
    """`table[rows] = new` for ascending and distinct `rows`, in place if the table is donated."""
    # Were the read of the old rows fused into this write, XLA would copy the table first.
    return scatter(table, _own(rows, table, axis_name), pinned(new), ordered=True)


def add(table: Array, rows: Array, steps: Array, axis_name: Hashable) -> Array:
    """As `write`, for `table[rows] += steps`. It visits each row once, where a read would twice."""
    return add_once(table, _own(rows, table, axis_name), pinned(steps))


def from_all_devices(x: Array, axis_name: Hashable) -> Array:
    """`[devices, N]`. Unlike that of `all_gather`, its type says that all devices agree."""
    is_own = iota(lax.axis_size(axis_name)) == lax.axis_index(axis_name)
    gathered: Array = lax.psum(where_rows(is_own, x[None]), axis_name)
    return gathered


def _add(terms: Array, places: Array) -> Array:
    return sum_by_index(places, Terms(terms), jax.ShapeDtypeStruct(terms.shape, terms.dtype))


def _distinct_if_needed(rows: Array, *, size: int) -> tuple[Array, Array]:
    """A conditional is free on CPU, and rows from `unique_ids` need no sort."""
    rows = where_rows(within(rows, size), rows, size)
    needed = any_set((rows[1:] <= rows[:-1]) & (rows[1:] < size))
    places = where_rows(rows < size, iota(len(rows)), -1)
    return loops.cond(needed, lambda: distinct(rows, size), lambda: (rows, places))


def _add_if_needed(terms: Array, places: Array) -> Array:
    needed = any_set((places >= 0) & (places != iota(len(places))))

    def add(terms: Array) -> Array:
        # Tied to the carry, or XLA would hoist work out of the loop and always do it.
        return _add(*lax.optimization_barrier((terms, places)))

    return where_rows(
        iota(len(places)) <= places.max(initial=-1), loops.update_if(needed, add, terms)
    )


_find_places = platform.kernel(cpu=_distinct_if_needed)(distinct)
_add_to_places = platform.kernel(cpu=_add_if_needed)(_add)


def merge(rows: Array, terms: PyTree, size: int) -> tuple[Array, PyTree]:
    """The distinct `rows`, ascending and then `size`, and the sum of the `terms` for each."""
    merged, places = _find_places(rows, size=size)
    return merged, jax.tree.map(lambda x: linear(_add_to_places, gather, x, places), terms)
