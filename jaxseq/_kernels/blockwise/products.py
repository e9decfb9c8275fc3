"""Grouped matrix products: each sequence times a matrix of its own, and its `a.T @ b`.

The matrices count as a batch with one slot in each sequence, so both are sums over tiles.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxseq._base.indexing import iota
from jaxseq._base.linear import bilinear
from jaxseq._kernels import runs
from jaxseq._kernels.blockwise.loop import reduce_tiles, summed
from jaxseq._kernels.blockwise.tiles import Sides, Tile, Tiling


def _times(x: Array, w: Array, offsets: Array, *, axis: int, precision: Any) -> Array:
    """`[N, X]` times `axis` of each sequence's matrix."""

    def terms(tile: Tile, blocks: Sides) -> Sides:
        matrix = blocks.columns[:, 0]
        return Sides(jnp.matmul(blocks.rows, matrix.T if axis else matrix, precision=precision))

    sequences = runs.readable_runs(offsets, len(x)), runs.runs_of(iota(len(offsets)))
    like = Sides(jax.ShapeDtypeStruct((len(x), w.shape[2 - axis]), x.dtype))
    reduction = summed(Tiling(256, 1, min_edge=256), terms)
    out: Array = reduce_tiles(reduction, sequences, Sides(x, w), like).rows
    return out.astype(x.dtype)


def _outer(a: Array, b: Array, offsets: Array, *, precision: Any) -> Array:
    def terms(tile: Tile, blocks: Sides) -> Sides:
        a, b = blocks.columns
        return Sides(jnp.matmul(a.T, b, precision=precision)[:, None])

    batch = len(offsets) - 1
    sequences = runs.runs_of(iota(len(offsets))), runs.readable_runs(offsets, len(a))
    like = Sides(jax.ShapeDtypeStruct((batch, a.shape[1], b.shape[1]), a.dtype))
    reduction = summed(Tiling(1, 256, min_edge=128), terms)
    out: Array = reduce_tiles(reduction, sequences, Sides(iota(batch), (a, b)), like).rows
    return out.astype(a.dtype)


def product(
    x: Array | None, y: Array | None, w: Array | None, offsets: Array, precision: Any
) -> Array:
    """Whichever is None of `x = y @ w.T`, `y = x @ w` and `w = x.T @ y`, in each sequence."""
    times = functools.partial(_times, precision=precision)
    kernels = (
        functools.partial(times, axis=1),
        functools.partial(times, axis=0),
        functools.partial(_outer, precision=precision),
    )
    return bilinear(kernels, (x, y, w), offsets)
