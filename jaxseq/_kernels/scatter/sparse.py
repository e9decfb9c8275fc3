"""Writing a few rows of a large table, with scratch memory for those rows alone."""

from collections.abc import Callable

from jax import Array

from jaxseq._base.indexing import put_rows, row_size, take_rows
from jaxseq._kernels.sort.stable import unique_inverse

# Sorting an index costs about as much as a pass over this many rows of the table.
_ROWS_PER_WRITE = 16


def is_sparse(index: Array, table: Array) -> bool:
    """Whether a copy of `table` would dwarf the rows that are written."""
    return 0 < _ROWS_PER_WRITE * len(index) < len(table)


def is_very_sparse(index: Array, table: Array) -> bool:
    """Whether even a counter for each row of `table` would outweigh the rows that are written."""
    return 0 < max(_ROWS_PER_WRITE, row_size(table)) * len(index) < len(table)


def on_touched_rows(table: Array, index: Array, write: Callable[[Array, Array], Array]) -> Array:
    """`write(table, index)`, run on a compact copy of the rows in `index`. Not differentiable."""
    rows, inverse = unique_inverse(index, len(table))
    written = write(take_rows(table, rows), inverse)
    return put_rows(table, rows, written, ordered=True, unique=True)
