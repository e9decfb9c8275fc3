"""Writing a few rows of a large table with scratch memory for those rows alone."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxseq._base.indexing import iota, put_rows, take_rows, where_rows, within
from jaxseq._kernels.offsets import running_count
from jaxseq._kernels.sort import bounded_with_places

# Sorting an index costs about as much as a pass over this many rows of the table.
_SPARSE = 16


def are_few(writes: int, size: int) -> bool:
    """Whether a copy of a table of `size` rows would dwarf the rows that are written."""
    return size > _SPARSE * writes


def are_very_few(writes: int, table: Array) -> bool:
    """Whether even one number for each row of `table` would outweigh the rows that are written."""
    return len(table) > max(_SPARSE, math.prod(table.shape[1:])) * writes


def last_of_each(ordered: Array) -> Array:
    """Sorted rows, with -1 for all but the last entry of each."""
    is_last = (ordered != jnp.roll(ordered, -1)) | (iota(len(ordered)) == len(ordered) - 1)
    return where_rows(is_last, ordered, -1)


def distinct(index: Array, size: int) -> tuple[Array, Array]:
    """The distinct rows in `index`, ascending and then `size`, and `index` as places among those.

    An entry outside `[0, size)` gets the place -1.
    """
    ordered, origin = bounded_with_places(where_rows(within(index, size), index, size), size=size)
    is_new = (ordered != jnp.roll(ordered, 1)) | (iota(len(index)) == 0)
    place = running_count(is_new.astype(jnp.int32)) - 1
    rows = put_rows(jnp.full_like(index, size), place, ordered, ordered=True)
    return rows, put_rows(index, origin, where_rows(ordered < size, place, -1), unique=True)


def on_written_rows(table: Array, index: Array, write: Callable[[Array, Array], Array]) -> Array:
    """`write(table, index)`, done on a copy of the rows in `index`. Not differentiable."""
    rows, local = distinct(index, len(table))
    return put_rows(table, rows, write(take_rows(table, rows), local), ordered=True, unique=True)
