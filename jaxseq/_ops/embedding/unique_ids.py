"""The rows of a large table that a batch touches."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import checks, coerce, host_arrays
from jaxseq._base.indexing import get_row, in_range, pad_rows, where_rows
from jaxseq._base.tracing.transforms import Tree
from jaxseq._core import unpacking
from jaxseq._core.concrete import host_values
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, is_batch, nest, unpack
from jaxseq._core.roles import Rows, Shared
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.embedding import table_rows
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.offsets.offset_math import Levels
from jaxseq._kernels.sort.stable import unique_inverse


def _flat(ids: Any, tail: int) -> Array:
    if not is_batch(ids):
        return cast(Array, ids)
    return offset_math.mask_tail(ids.flat_values, offset_math.innermost(ids.levels), tail)


def _as_local(inverse: Array, ids: Any) -> Any:
    if not is_batch(ids):
        return inverse.reshape(ids.shape)
    return nest(_flat(ids.with_flat_values(inverse.reshape(ids.flat_values.shape)), 0), ids.levels)


@op
def _unique_ids(
    leaves: Rows[list[Any]], *, size: int, capacity: int, axis_name: Hashable
) -> tuple[Shared[Array], Rows[list[Any]]]:
    columns = [_flat(ids, size).ravel() for ids in leaves]
    flat = materialize(jnp.concatenate(columns))
    if axis_name is None:
        rows, inverse = unique_inverse(flat, size)
    else:
        all_ids = table_rows.all_gather(flat, axis_name)
        rows, inverse = unique_inverse(all_ids.ravel(), size)
        inverse = get_row(inverse.reshape(all_ids.shape), lax.axis_index(axis_name))
    inverse = where_rows(in_range(inverse, capacity), inverse, capacity)
    parts = jnp.split(inverse, list(itertools.accumulate(map(len, columns)))[:-1])
    local = list(map(_as_local, parts, leaves))
    return pad_rows(rows, after=capacity - len(rows), value=size), local


def _as_leaf(x: Any, name: str) -> tuple[Array, Levels]:
    if not isinstance(x, Ragged):
        return coerce.as_indices(x, name), ()
    values, levels = unpack(x, name)
    return unpacking.as_index_values(values, levels, name), levels


def _is_leaf(x: Any) -> bool:
    """A list of numbers is an array."""
    return isinstance(x, Ragged) or (type(x) is list and host_arrays.leaf_types(x, "ids") <= {int})


def unique_ids(
    ids: Tree, num_rows: int, *, capacity: int | None = None, axis_name: Hashable = None
) -> tuple[Array, Tree]:
    """Finds the rows of a table that a batch uses, so that a step can work on those alone.

    A traced id that is out of range, or does not fit, gets the index `capacity`. Read through
    `embedding_bag` or `gather` it gives NaN, where plain indexing would clamp it.

    Args:
        ids: A pytree of integer batches and arrays that index one table. Tails do not count, but
            padding ids do: drop them first, as in `ids[ids != 0]`.
        num_rows: The rows of the whole table.
        capacity: The most distinct ids. Defaults to the number of id slots, or `num_rows` if less.
        axis_name: Under `shard_map`, a mesh axis whose devices hold different ids. All get the
            same `rows`, with the ids of all of them.

    Returns:
        `rows`, int32 `[capacity]`: the distinct ids, ascending, and then `num_rows`. And `ids` with
        each replaced by its index in `rows`.

    Example:
        >>> rows, local = js.unique_ids(js.from_list([[70, 5], [70]]), 100)
        >>> rows.tolist(), local.tolist()
        ([5, 70, 100], [[1, 0], [1]])
    """
    size = checks.as_size(num_rows, "num_rows")
    paths, structure = jax.tree.flatten_with_path(ids, _is_leaf)
    if not paths:
        raise TypeError(f"ids must hold at least one Ragged or array, got {ids!r}.")
    names = ["ids" + jax.tree_util.keystr(path) for path, _ in paths]
    leaves = [_as_leaf(x, name) for (_, x), name in zip(paths, names, strict=True)]
    known = []
    for (values, levels), name in zip(leaves, names, strict=True):
        if (host := host_values(values, levels) if levels else checks.concrete(values)) is not None:
            checks.check_range(host, size, name, f"num_rows is {size}.")
            known.append(host.ravel())
    slots = table_rows.count_rows(sum(values.size for values, _ in leaves), axis_name)
    checks.check_size(slots, "The number of id slots")
    needed = len(np.unique(np.concatenate(known))) if known and capacity is not None else None
    max_rows = checks.resolve_size(
        needed, min(size, slots) if capacity is None else capacity, "capacity", "rows"
    )
    given = [nest(*leaf) for leaf in leaves]
    rows, local = _unique_ids(given, size=size, capacity=max_rows, axis_name=axis_name)
    # The outermost offsets have not changed, and should stay concrete if they were.
    local = [
        x.with_values(y.values) if is_batch(x) else y for x, y in zip(given, local, strict=True)
    ]
    return rows, jax.tree.unflatten(structure, local)
