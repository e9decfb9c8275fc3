"""Grouped matrix products: each sequence times a matrix of its own, and its `a.T @ b`.

The matrices count as a batch with one slot in each sequence, so both are sums over tiles.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base.indexing import iota
from jaxseq._base.tracing import platform
from jaxseq._base.tracing.linear import bilinear
from jaxseq._kernels.blockwise import tpu
from jaxseq._kernels.blockwise.loop import reduce_tiles, summed
from jaxseq._kernels.blockwise.tiles import SequencePairs, Sides, Tile, Tiling
from jaxseq._kernels.rearrange import ranges

_TILING = Tiling(max_height=256, max_width=256, min_edge=128)
_MIN_UNCACHED = 2**18  # Elements of a matrix.


def _dot(tile: Tile, a: Array, b: Array, dtype: np.dtype, precision: Any) -> Array:
    narrow = (tile.operand(x, dtype) for x in (a, b))
    return jnp.matmul(*narrow, precision=precision, preferred_element_type=a.dtype)


def _tiled_matmul(x: Array, w: Array, offsets: Array, *, axis: int, precision: Any) -> Array:
    """`[N, X]` times `axis` of each sequence's matrix."""

    def terms(tile: Tile, blocks: Sides) -> Sides:
        matrix = blocks.columns[:, 0]
        return Sides(_dot(tile, blocks.rows, matrix.T if axis else matrix, x.dtype, precision))

    pairs = SequencePairs(ranges.readable(offsets, len(x)), ranges.from_offsets(iota(len(offsets))))
    like = Sides(jax.ShapeDtypeStruct((len(x), w.shape[2 - axis]), x.dtype))
    reduction = summed(_TILING._replace(single_column=True), terms)
    out: Array = reduce_tiles(reduction, pairs, Sides(x, w), like).rows
    return out


def _tiled_gram(a: Array, b: Array, offsets: Array, *, precision: Any) -> Array:
    """`[B, X, Y]`: each sequence's `a.T @ b`."""

    def terms(tile: Tile, blocks: Sides) -> Sides:
        left, right = blocks.columns
        return Sides(_dot(tile, left.T, right, a.dtype, precision)[:, None])

    batch = len(offsets) - 1
    pairs = SequencePairs(ranges.from_offsets(iota(len(offsets))), ranges.readable(offsets, len(a)))
    like = Sides(jax.ShapeDtypeStruct((batch, a.shape[1], b.shape[1]), a.dtype))
    tiling = _TILING._replace(single_row=True)
    if a.shape[1] * b.shape[1] >= _MIN_UNCACHED:  # Adding a tile's term costs more than padding.
        tiling = tiling._replace(min_edge=tiling.max_width)
    reduction = summed(tiling, terms)
    inputs = Sides(iota(batch), (a, b))  # The rows are never read, but give the loop their number.
    out: Array = reduce_tiles(reduction, pairs, inputs, like).rows
    return out


def _with_tpu_variant(native: Any, tiled: Any) -> Any:
    return platform.kernel(tpu=tpu.with_nan_isolation(native, tiled))(tiled)


_matmul = _with_tpu_variant(tpu.matmul, _tiled_matmul)
_gram = _with_tpu_variant(tpu.gram, _tiled_gram)


def product(
    x: Array | None, y: Array | None, w: Array | None, offsets: Array, precision: Any
) -> Array:
    """Whichever is None of `x = y @ w.T`, `y = x @ w` and `w = x.T @ y`, in each sequence."""
    matmul = functools.partial(_matmul, precision=precision)
    kernels = (
        functools.partial(matmul, axis=1),
        functools.partial(matmul, axis=0),
        functools.partial(_gram, precision=precision),
    )
    return bilinear(kernels, (x, y, w), offsets)
