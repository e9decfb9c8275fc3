"""The rows of a large table that a batch touches."""

import itertools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import checks, coerce, host_arrays
from jaxseq._base.indexing import get_row, in_range, pad_rows, where_rows
from jaxseq._base.tracing.transforms import Tree, jit
from jaxseq._core import unpacking
from jaxseq._core.concrete import host_values
from jaxseq._core.ragged import Ragged, nest, unpack
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.embedding import table_rows
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.offsets.offset_math import Levels
from jaxseq._kernels.sort.unique import unique_inverse

_Leaf = tuple[Array, Levels]


def _mask_tail(ids: Array, levels: Levels, other: int) -> Array:
    return offset_math.mask_tail(ids, offset_math.innermost(levels), other) if levels else ids


def _as_local(inverse: Array, levels: Levels) -> Array:
    return validity.mark_slots(_mask_tail(inverse, levels, 0), levels) if levels else inverse


@jit("size", "capacity", "axis_name")
def _unique_ids(
    leaves: list[_Leaf], size: int, capacity: int, axis_name: Hashable
) -> tuple[Array, list[Array]]:
    flat = materialize(jnp.concatenate([_mask_tail(*leaf, size).ravel() for leaf in leaves]))
    if axis_name is None:
        rows, inverse = unique_inverse(flat, size)
    else:
        all_ids = table_rows.all_gather(flat, axis_name)
        rows, inverse = unique_inverse(all_ids.ravel(), size)
        inverse = get_row(inverse.reshape(all_ids.shape), lax.axis_index(axis_name))
    inverse = where_rows(in_range(inverse, capacity), inverse, capacity)
    parts = jnp.split(inverse, list(itertools.accumulate(ids.size for ids, _ in leaves))[:-1])
    pairs = zip(parts, leaves, strict=True)
    local = [_as_local(part.reshape(ids.shape), levels) for part, (ids, levels) in pairs]
    return pad_rows(rows, after=capacity - len(rows), value=size), local


def _as_leaf(x: Any, name: str) -> _Leaf:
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
    rows, local = _unique_ids(leaves, size, max_rows, axis_name)
    return rows, jax.tree.unflatten(structure, map(nest, local, (levels for _, levels in leaves)))
