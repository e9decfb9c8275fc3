"""A scan-then-propagate prefix scan: scan each block, scan the blocks' totals, combine the two."""

from jax import Array

from jaxseq._base.indexing import (
    from_blocks,
    iota,
    pad_rows,
    reduce_pairwise,
    to_blocks,
    where_rows,
)
from jaxseq._kernels.segment.tiles import Monoid

_WIDTH = 16  # Each block is read this often, from cache, to save passes.


def blocked_scan(monoid: Monoid, x: Array, ids: Array, reverse: bool = False) -> Array:
    """The inclusive scan of each run of equal `ids`, which are sorted. Differentiable."""
    if reverse:
        return blocked_scan(monoid, x[::-1], ids[::-1])[::-1]
    size, width, identity = len(x), min(len(x), _WIDTH), monoid.identity(x.dtype)
    x = to_blocks(pad_rows(x, after=-size % width, value=identity), width)  # [blocks, width, ...]
    ids = to_blocks(pad_rows(ids, after=-size % width), width)

    def from_column(j: int) -> Array:
        """Column `j`, in all columns whose prefix includes it."""
        is_included = (ids == ids[:, j : j + 1]) & (iota(width)[None] >= j)
        return where_rows(is_included, x[:, j : j + 1], identity)

    result = reduce_pairwise(monoid.combine, list(map(from_column, range(width))))
    if len(x) > 1:
        carries = pad_rows(blocked_scan(monoid, result[:, -1], ids[:, -1]), 1, -1, identity)
        continues = ids == pad_rows(ids[:, -1:], 1, -1)
        result = monoid.combine(result, where_rows(continues, carries[:, None], identity))
    return from_blocks(result)[:size]
