"""A scan in a few wide passes: within short blocks, then over the blocks' totals, and so on."""

from jax import Array

from jaxseq._base.indexing import fold, from_blocks, in_blocks, iota, pad_rows, where_rows
from jaxseq._kernels.tiles import Monoid

_WIDTH = 16  # Each block is read this often, from cache, to save passes.


def scan_runs(monoid: Monoid, x: Array, ids: Array, reverse: bool = False) -> Array:
    """The inclusive scan of each run of equal `ids`, which are sorted. Differentiable."""
    if reverse:
        return scan_runs(monoid, x[::-1], ids[::-1])[::-1]
    size, width, identity = len(x), min(len(x), _WIDTH), monoid.identity(x.dtype)
    x = in_blocks(pad_rows(x, after=-size % width, value=identity), width)
    ids, place = in_blocks(pad_rows(ids, after=-size % width), width), iota(width)[None]

    def from_column(j: int) -> Array:
        return where_rows((ids == ids[:, j : j + 1]) & (place >= j), x[:, j : j + 1], identity)

    result = fold(monoid.combine, list(map(from_column, range(width))))
    if len(x) > 1:
        totals = pad_rows(scan_runs(monoid, result[:, -1], ids[:, -1]), 1, -1, identity)
        goes_on = ids == pad_rows(ids[:, -1:], 1, -1)
        result = monoid.combine(result, where_rows(goes_on, totals[:, None], identity))
    return from_blocks(result)[:size]
