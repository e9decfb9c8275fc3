"""Attention over tiles of pairs.

The forward pass keeps each query's highest score so far, and rescales its sums when that rises.
Given the final one, a tile's weights depend on no other tile, so derivatives are `pair_sums`.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import iota
from jaxseq._base.transforms import custom_jvp, jvp_of_perturbed
from jaxseq._kernels import compensated, pair_loop
from jaxseq._kernels.barrier import pinned
from jaxseq._kernels.pair_sums import Summing, pair_sums
from jaxseq._kernels.pair_tiles import Band, Sides, Tile, Tiling


def _mix(bits: Array) -> Array:
    """A 32-bit hash, with the constants of MurmurHash3's last step."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def _grouped(a: Array, b: Array, axis: int, precision: Any) -> Array:
    """`[H, T, X]` times `axis` of `[G, ., .]`. The heads of a group are one tall matrix."""
    tall = a.reshape(len(b), len(a) // len(b) * a.shape[1], a.shape[2])
    product = lax.dot_general(tall, b, (([2], [axis]), ([0], [0])), precision)
    return product.reshape(*a.shape[:2], product.shape[2])


@dataclasses.dataclass(frozen=True)
class _Attending:
    """Its inputs are `Sides((q, noise), (k, v, noise), (scale, score_mod))`."""

    tiling: Tiling
    dropout: float
    precision: Any

    def scores(self, tile: Tile, blocks: Sides) -> Array:
        """`[H, rows, columns]`, and -inf where there is no pair."""
        (q, *_), (k, *_), (scale, score_mod) = blocks
        scores = _grouped(q, k * scale, 2, self.precision)
        allowed = tile.allowed(self.tiling.band)[None]
        if score_mod is None:
            return jnp.where(allowed, scores, -np.inf)
        # Where there is no pair it may be undefined, and a mask would not keep NaN from a gradient.
        places = jnp.broadcast_arrays(*tile.nearest_pairs(self.tiling.band))
        of_head = jax.vmap(jax.vmap(score_mod, (0, None, 0, 0)), (0, None, 0, 0))
        scores = jnp.where(allowed, scores, 1)
        modified = jax.vmap(of_head, (0, 0, None, None))(scores, iota(len(q)), *places)
        return pinned(jnp.where(allowed, modified.astype(scores.dtype), -np.inf))

    def average(self, weights: Array, blocks: Sides) -> Array:
        (_, rows, *_), (_, v, columns) = blocks.left, blocks.right
        if self.dropout:
            # A pair's draw follows from its two slots', so every pass sees the same in any tile.
            kept = _mix(rows + columns.T[None]) >= np.uint32(self.dropout * (2**32 - 1))
            weights = jnp.where(kept, weights / ((1 - self.dropout) or math.inf), 0)
        return _grouped(weights, v, 1, self.precision)

    def start(self, zeros: Sides, long: bool) -> Any:
        out, total = zeros.left[0], zeros.left[1][..., :1]
        return total + np.finfo(total.dtype).min, compensated.starting_at((out, total), long)

    def step(self, state: Any, tile: Tile, blocks: Sides) -> Any:
        old_peak, sums = state
        scores = self.scores(tile, blocks)
        peak = jnp.maximum(old_peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
        terms = self.average(weights, blocks), weights.sum(-1, keepdims=True)
        return (peak, compensated.add(jax.tree.map(lambda x: x * decay, sums), terms)), ()

    def finish(self, state: Any) -> Sides:
        out, total = compensated.totals(state[1])
        empty = total == 0
        total = jnp.where(empty, 1, total)
        return Sides((jnp.where(empty, 0, out / total), jnp.concatenate([state[0], 1 / total], -1)))

    def __call__(self, tile: Tile, blocks: Sides) -> Sides:
        """The tile's share of the result and of the weights' sum, given the forward pass."""
        peak, factor = jnp.split(blocks.left[-1], 2, -1)
        weights = jnp.exp(self.scores(tile, blocks) - peak) * factor
        return Sides((self.average(weights, blocks), weights.sum(-1, keepdims=True)))


def _results_like(inputs: Sides, extra: int) -> Sides:
    """The result, and `extra` numbers for each query and head."""
    q, v = inputs.left[0], inputs.right[1]
    shapes = ((*q.shape[:2], size) for size in (v.shape[2], extra))
    return Sides(tuple(jax.ShapeDtypeStruct(x, dtypes.accumulator(q.dtype)) for x in shapes))


@custom_jvp
def _attend(offsets: Sequence[Array], inputs: Sides, *, visitor: _Attending) -> Any:
    """The result, and each query's highest score beside one over its sum of `exp(score - that)`."""
    return pair_loop.walk(visitor, offsets, inputs, _results_like(inputs, 2)).left


def _attend_jvp(primals: Any, tangents: Any, *, visitor: _Attending) -> Any:
    offsets, inputs = primals
    out, norms = _attend(offsets, inputs, visitor=visitor)

    def sums(inputs: Sides) -> Any:
        given, like = inputs._replace(left=(*inputs.left, norms)), _results_like(inputs, 1)
        return pair_sums(Summing(visitor, visitor.tiling), offsets, given, like).left

    weighted, total = jvp_of_perturbed(sums, [inputs], [tangents[1]])
    # The result does not depend on the highest score, which may thus count as a constant.
    factor = jnp.where(iota(2)[None, None] == 1, norms, 0)
    return (out, norms), (weighted - out * total, -factor * total)


_attend.defjvp(_attend_jvp, symbolic_zeros=True)


def attend(
    q: Array,
    k: Array,
    v: Array,
    offsets: Sequence[Array],
    shared: tuple[Array, Any],
    key: Array | None,
    *,
    band: Band,
    dropout: float,
    precision: Any,
) -> Array:
    """The widened `[Nq, H, E]`, for floats of one dtype. `shared` is the scale and `score_mod`."""
    heads = q.shape[1]
    noise: list[Any] = [None, None]
    if key is not None:
        shapes = (len(q), heads, 1), (len(k), 1)
        noise = [
            jax.random.bits(*x, np.uint32) for x in zip(jax.random.split(key), shapes, strict=True)
        ]
    edge = 128 if heads >= 4 else 256
    visitor = _Attending(Tiling(edge, edge, band, heads), dropout, precision)
    # The backward pass reads q and k again, and must find no score above the peak.
    inputs = Sides((pinned(q), noise[0]), (pinned(k), v, noise[1]), shared)
    out: Array = _attend(offsets, inputs, visitor=visitor)[0]
    return out
