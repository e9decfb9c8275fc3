"""Sliding windows that stop at the ends of each sequence."""

import jax
from jax import Array

from jaxseq._base import checks, coerce
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import iota, where_rows
from jaxseq._core import nesting
from jaxseq._core.ragged import Ragged, V, unpack
from jaxseq._kernels import neighbours
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels.gather_scatter import gather


@nesting.per_slot
def _windows(x: Array, offsets: Array, start: int, fill: Array, *, size: int) -> Array:
    reach = neighbours.reach(offsets, len(x))
    source = jax.vmap(neighbours.at, (None, 0), 1)(reach, start + iota(size))
    found = where_rows(source >= 0, gather(x, source, repeats=size), fill)
    return where_rows(offset_math.used(offsets, len(x)), found)


def windows(r: Ragged[V], size: int, *, start: int = 0, fill: Values = 0) -> Ragged[V]:
    """Gives each position `t` the elements `t + start` to `t + start + size - 1` of its sequence.

    Args:
        r: Values `[N, ...]`.
        size: The window's length.
        start: Where the window begins, relative to `t`. May be negative.
        fill: Stands in beyond the ends of the sequence: a scalar or one row.

    Returns:
        Values `[N, size, ...]` with the same offsets.

    Example:
        >>> js.windows(js.from_list([[1, 2, 3], [4]]), 2)
        Ragged([[[1, 2], [2, 3], [3, 0]], [[4, 0]]], dtype=int32, capacity=4)
    """
    values, levels = unpack(r, "r")
    size = checks.as_size(size, "size", minimum=1)
    checks.check_size(len(values) * size, "capacity * size")
    fill = coerce.as_fill(fill, values.dtype, "fill", values.shape[1:])
    return _windows(values, levels, checks.as_start(start, size), fill, size=size)
