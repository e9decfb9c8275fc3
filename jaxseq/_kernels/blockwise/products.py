"""Grouped matrix products: each sequence times a matrix of its own, and its `a.T @ b`.

The matrices count as a batch with one slot in each sequence, so both are sums over tiles.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import platform
from jaxseq._base.indexing import iota
from jaxseq._base.linear import bilinear
from jaxseq._kernels import runs
from jaxseq._kernels.blockwise.loop import reduce_tiles, summed
from jaxseq._kernels.blockwise.tiles import Sides, Tile, Tiling
from jaxseq._kernels.tpu import ragged_dot


def _dot(tile: Tile, a: Array, b: Array, dtype: np.dtype, precision: Any) -> Array:
    narrow = (tile.operand(x, dtype) for x in (a, b))
    return jnp.matmul(*narrow, precision=precision, preferred_element_type=a.dtype)


def _times_in_tiles(x: Array, w: Array, offsets: Array, *, axis: int, precision: Any) -> Array:
    """`[N, X]` times `axis` of each sequence's matrix."""

    def terms(tile: Tile, blocks: Sides) -> Sides:
        matrix = blocks.columns[:, 0]
        return Sides(_dot(tile, blocks.rows, matrix.T if axis else matrix, x.dtype, precision))

    sequences = runs.readable_runs(offsets, len(x)), runs.runs_of(iota(len(offsets)))
    like = Sides(jax.ShapeDtypeStruct((len(x), w.shape[2 - axis]), x.dtype))
    reduction = summed(Tiling(256, 1, min_edge=128), terms)
    out: Array = reduce_tiles(reduction, sequences, Sides(x, w), like).rows
    return out


def _outer_in_tiles(a: Array, b: Array, offsets: Array, *, precision: Any) -> Array:
    def terms(tile: Tile, blocks: Sides) -> Sides:
        left, right = blocks.columns
        return Sides(_dot(tile, left.T, right, a.dtype, precision)[:, None])

    batch = len(offsets) - 1
    sequences = runs.runs_of(iota(len(offsets))), runs.readable_runs(offsets, len(a))
    like = Sides(jax.ShapeDtypeStruct((batch, a.shape[1], b.shape[1]), a.dtype))
    reduction = summed(Tiling(1, 256, min_edge=128), terms)
    out: Array = reduce_tiles(reduction, sequences, Sides(iota(batch), (a, b)), like).rows
    return out


def _on_any_device(native: Any, in_tiles: Any) -> Any:
    return platform.kernel(tpu=ragged_dot.isolated(native, in_tiles))(in_tiles)


_times = _on_any_device(ragged_dot.times, _times_in_tiles)
_outer = _on_any_device(ragged_dot.outer, _outer_in_tiles)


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
