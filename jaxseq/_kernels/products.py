"""Each sequence times a matrix of its own, and the sum of its outer products.

A matrix is the one slot of its sequence in a second batch, so both are sums over pairs.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxseq._base.indexing import iota
from jaxseq._base.linear import bilinear
from jaxseq._kernels import pair_loop
from jaxseq._kernels.pair_sums import Summing
from jaxseq._kernels.pair_tiles import Sides, Tile, Tiling

_EDGE = 256


@dataclasses.dataclass(frozen=True)
class _Times:
    axis: int
    precision: Any

    def __call__(self, tile: Tile, blocks: Sides) -> Sides:
        w = blocks.right[:, 0]
        return Sides(jnp.matmul(blocks.left, w.T if self.axis else w, precision=self.precision))


@dataclasses.dataclass(frozen=True)
class _Outer:
    precision: Any

    def __call__(self, tile: Tile, blocks: Sides) -> Sides:
        a, b = blocks.right
        return Sides(jnp.matmul(a.T, b, precision=self.precision)[:, None])


def _times(x: Array, w: Array, offsets: Array, *, axis: int, precision: Any) -> Array:
    """`[N, X]` times `axis` of each sequence's matrix."""
    visitor = Summing(_Times(axis, precision), Tiling(_EDGE, 1))
    like = Sides(jax.ShapeDtypeStruct((len(x), w.shape[2 - axis]), x.dtype))
    out: Array = pair_loop.walk(visitor, (offsets, iota(len(offsets))), Sides(x, w), like).left
    return out.astype(x.dtype)


def _outer(a: Array, b: Array, offsets: Array, *, precision: Any) -> Array:
    visitor, own = Summing(_Outer(precision), Tiling(1, _EDGE)), iota(len(offsets))
    like = Sides(jax.ShapeDtypeStruct((len(offsets) - 1, a.shape[1], b.shape[1]), a.dtype))
    out: Array = pair_loop.walk(visitor, (own, offsets), Sides(own[1:, None], (a, b)), like).left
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
