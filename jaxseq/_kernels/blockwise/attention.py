"""FlashAttention-2 (Dao, 2023, arXiv:2307.08691) on ragged batches.

The forward pass is an online softmax. Each tile of scores S = scale Q Kᵀ updates, for every query,

    m' = max(m, rowmax(S))    P = exp(S - m')
    l' = exp(m - m') l + rowsum(P)
    O' = exp(m - m') O + P V                          and at the end  O = O / l.

The backward pass recomputes P = exp(S - m). With dO = dO / l and delta = rowsum(dO ∘ O), it adds up

    dV = Pᵀ dO    dP = dO Vᵀ    dS = P ∘ (dP - delta)    dQ = scale dS K    dK = scale dSᵀ Q.

It keeps `row_max` m and `row_sum` l apart, as m + log(l) would round l away when m is large.
A tile has T queries in H heads, and S keys in G heads.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import get_row, iota, where_rows
from jaxseq._base.tracing.transforms import PyTree, custom_jvp
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.blockwise import tiles
from jaxseq._kernels.blockwise.derivatives import jvp_from_backward
from jaxseq._kernels.blockwise.in_place import Unread
from jaxseq._kernels.blockwise.loop import ReduceLanes, Reduction, reduce_tiles
from jaxseq._kernels.blockwise.tiles import SequencePairs, Sides, Tile, Tiling, Window

# The bound on S - m. It is not zero, as `minimum` halves the derivative at a tie.
_MAX_EXPONENT = 2**-10
# With more query heads to a key head, a copy of the keys and values pays for itself.
_MAX_IN_PLACE_GROUP = 16


class _Softmax(NamedTuple):
    """The online softmax of a block of queries."""

    out: Array  # [H, T, E]: O, not yet divided by l.
    row_max: Array  # [H, T]: m.
    row_sum: Array  # [H, T]: l.


def _modify(tile: Tile, window: Window, scores: Array, score_mod: Any, *data: PyTree) -> Array:
    """Applies `score_mod` to the scores `[H, T, S]`, and masks them with -inf."""
    mask = tile.mask(window)
    if score_mod is None:
        return jnp.where(mask[None], scores, -np.inf)

    # score_mod may be NaN on masked pairs, and masking its result would not keep that out of the
    # gradients. So they all get the arguments of one unmasked pair, in the first column.
    first = tile.columns.indices[0] - tile.positions[0]
    # The first row whose window reaches that column.
    row = jnp.int32(0) if window.right is None else first - window.right

    def per_query(x: Array) -> Array:
        return where_rows(mask, x[:, None], lax.stop_gradient(get_row(x, row))[None, None])

    def per_key(x: Array) -> Array:
        return where_rows(mask, x[None], lax.stop_gradient(x[:1])[None])

    q_rows, k_rows = jax.tree.map(tiles.as_rows, data)
    pairs = [per_query(tile.positions), per_key(tile.columns.indices)]
    pairs += [jax.tree.map(per_query, q_rows), jax.tree.map(per_key, k_rows)]

    def modify_head(scores: Array, head: Array) -> Array:
        modify_pairs = jax.vmap(jax.vmap(score_mod, (0, None, 0)), (0, None, 0))
        modified = modify_pairs(jnp.where(mask, scores, 1), head, pairs)
        return jnp.where(mask, modified.astype(scores.dtype), -np.inf)

    return materialize(jax.vmap(modify_head)(scores, iota(len(scores))))


def _hash(bits: Array) -> Array:
    """MurmurHash3's finalizer."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


@dataclasses.dataclass(frozen=True)
class _Flash:
    """Its inputs are `Sides((q, q_data), (k, v, k_data), (scale, score_mod, seeds))`."""

    tiling: Tiling
    groups: int  # G.
    rate: float  # Of dropout.
    precision: Any
    dtype: np.dtype  # For the operands of products.

    def dot(self, tile: Tile, dtype: np.dtype, a: Array, b: Array | Unread, layout: str) -> Array:
        """`a @ b`, where "t" transposes an operand as in BLAS. A key head's queries are stacked."""
        groups, (heads, queries, _), wide = self.groups, a.shape, a.dtype
        if isinstance(b, Unread):
            multiply = b.scores if layout == "nt" else b.weighted_sum
            product = multiply(a.reshape(groups, heads // groups * queries, a.shape[2]))
            return product.reshape(heads, queries, product.shape[2])
        a, b = (tile.operand(x, dtype) for x in (a, b))
        a, b = (x.reshape(groups, len(x) // groups * x.shape[1], x.shape[2]) for x in (a, b))
        axes = {"nn": ([2], [1]), "nt": ([2], [2]), "tn": ([1], [1])}[layout]
        product = lax.dot_general(a, b, (axes, ([0], [0])), self.precision, wide)
        return product if layout == "tn" else product.reshape(heads, queries, product.shape[2])

    def scores(self, tile: Tile, q: Array, k: Array, scale: Array) -> Array:
        if not tile.tensor_cores or self.dtype == q.dtype:  # Fewer numbers to scale.
            return self.dot(tile, self.dtype, q * scale, k, "nt")
        return self.dot(tile, self.dtype, q, k, "nt") * scale

    def dropout(self, x: Array, tile: Tile, seeds: Array | None) -> Array:
        """Draws by hashing a pair's head and slots, so that every pass drops the same pairs."""
        if seeds is None:
            return x
        rows, columns = (_hash(x.slots.astype(np.uint32)[None]) for x in (tile.rows, tile.columns))
        bits = _hash(_hash(rows ^ seeds[0])[:, :, None] + _hash(columns ^ seeds[1])[:, None])
        kept = bits >= np.uint32(self.rate * (2**32 - 1))
        return jnp.where(kept, x / ((1 - self.rate) or math.inf), 0)  # The rate may be 1.

    def init(self, zeros: Sides) -> _Softmax:
        """The maximum starts finite, as S - m would be NaN where both are -inf."""
        out, row_max, row_sum = zeros.rows
        return _Softmax(out, row_max[..., 0] + np.finfo(row_max.dtype).min, row_sum[..., 0])

    def forward(self, state: _Softmax, tile: Tile, blocks: Sides) -> tuple[_Softmax, PyTree]:
        out, row_max, row_sum = state
        (q, q_data), (k, v, k_data), (scale, score_mod, seeds) = blocks
        s = self.scores(tile, q, k, scale)
        s = _modify(tile, self.tiling.window, s, score_mod, q_data, k_data)
        new_max = jnp.maximum(row_max, s.max(-1))
        p, correction = jnp.exp(s - new_max[..., None]), jnp.exp(row_max - new_max)
        row_sum = correction * row_sum + p.sum(-1)
        pv = self.dot(tile, self.dtype, self.dropout(p, tile, seeds), v, "nn")
        return _Softmax(correction[..., None] * out + pv, new_max, row_sum), ()

    def merge(self, state: _Softmax, reduce: ReduceLanes) -> _Softmax:
        out, row_max, row_sum = state
        new_max = reduce(jnp.max, row_max, -np.inf)
        correction = jnp.exp(row_max - new_max)
        out = reduce(jnp.sum, correction[..., None] * out, 0)
        return _Softmax(out, new_max, reduce(jnp.sum, correction * row_sum, 0))

    def finish(self, state: _Softmax) -> Sides:
        out, row_max, row_sum = state
        out = where_rows(row_sum != 0, out / _or_one(row_sum)[..., None])
        return Sides((out, row_max[..., None], row_sum[..., None]))

    def backward(self, tile: Tile, blocks: Sides, residuals: Sides, cotangents: Sides) -> Sides:
        """One tile's terms of the gradients, in the structure of the inputs."""
        (q, q_data), (k, v, k_data), (scale, score_mod, seeds) = blocks
        row_max, (d_out, delta) = residuals.rows, cotangents.rows
        modify = functools.partial(_modify, tile, self.tiling.window)
        s, modify_vjp = jax.vjp(modify, self.scores(tile, q, k, scale), score_mod, q_data, k_data)
        # A recomputed score may round to above the maximum, which must not overflow.
        p = jnp.exp(jnp.minimum(s - row_max, _MAX_EXPONENT))

        # Gradients can be too small or too large for float16.
        dtype = p.dtype if self.dtype == np.float16 else self.dtype
        dot, p = functools.partial(self.dot, tile, dtype), tile.rounded(p, dtype)
        dv = dot(self.dropout(p, tile, seeds), d_out, "tn")
        dp = self.dropout(dot(d_out, v, "nt"), tile, seeds)
        ds, d_score_mod, d_q_data, d_k_data = modify_vjp(p * tile.rounded(dp - delta, dtype))
        dq, dk = dot(ds, k, "nn"), dot(ds, q, "tn") * scale
        d_scale = (dq * q).sum()  # Σ dS ∘ Q Kᵀ, as `dq` is still dS K.
        shared = d_scale, d_score_mod, seeds  # The seeds have no gradient, and only hold its place.
        return Sides((dq * scale, d_q_data), (dk, dv, d_k_data), shared)


def _or_one(row_sum: Array) -> Array:
    """The sum is zero for a query with no key."""
    return jnp.where(row_sum == 0, 1, row_sum)


def _like(inputs: Sides, statistics: int) -> Sides:
    """A result `[Nq, H, E]`, and some `statistics` `[Nq, H, 1]`."""
    (q, _), (_, v, _) = inputs.rows, inputs.columns
    shapes = [(*q.shape[:2], size) for size in [v.shape[2]] + [1] * statistics]
    return Sides(tuple(jax.ShapeDtypeStruct(x, dtypes.accumulator(q.dtype)) for x in shapes))


@custom_jvp
def _attend(pairs: SequencePairs, inputs: Sides, *, flash: _Flash) -> Any:
    """O, m and l."""
    heads, groups = inputs.rows[0].shape[1], flash.groups
    tiling = flash.tiling._replace(unread=2 if heads <= _MAX_IN_PLACE_GROUP * groups else 0)
    reduction = Reduction(tiling, flash.init, flash.forward, flash.finish, flash.merge)
    return reduce_tiles(reduction, pairs, inputs, _like(inputs, statistics=2)).rows


def _attend_jvp(primals: Any, tangents: Any, *, flash: _Flash) -> Any:
    """Neither O nor m + log(l) depends on m, which may therefore count as a constant. Then

        O = P V / l    l = rowsum(P)    O_dot = ((P V)_dot - O l_dot) / l.

    `backward` gives P the cotangent dO Vᵀ - delta, so it is the VJP of the pair (P V, -l), with
    the cotangents (dO, delta). Its transpose is that pair's JVP, and gives (P V)_dot and -l_dot.
    In reverse mode JAX transposes the line for O_dot, which divides dO by l and computes delta.
    """
    (pairs, inputs), (_, input_dots) = primals, tangents
    out, row_max, row_sum = results = _attend(pairs, inputs, flash=flash)
    pv_dot, minus_sum_dot = jvp_from_backward(
        flash.backward,
        flash.tiling,
        pairs,
        inputs,
        residuals=Sides(rows=row_max),
        tangents=input_dots,
        like=_like(inputs, statistics=1),
    ).rows
    out_dot = (pv_dot + out * minus_sum_dot) / _or_one(row_sum)
    return results, (out_dot, jnp.zeros_like(row_max), -minus_sum_dot)


_attend.defjvp(_attend_jvp, symbolic_zeros=True)


def attend(
    qkv: tuple[Array, Array, Array],
    pairs: SequencePairs,
    data: tuple[PyTree, PyTree],
    scale: Array,
    score_mod: Any,
    key: Array | None,
    *,
    window: Window,
    page_size: int,
    dropout: float,
    precision: Any,
) -> tuple[Array, Array]:
    """The result `[Nq, H, E]` and the logsumexp `[Nq, H]`, in the dtype of `scale`.

    q, k and v have that dtype or half precision. `data` holds that of the queries and that of the
    keys. `score_mod` takes a score, its head, and a list of the two positions and the two rows of
    `data`.
    """
    (q, k, v), (q_data, k_data), heads = qkv, data, qkv[0].shape[1]
    seeds = None if key is None else jax.random.bits(key, (2, heads, 1), np.uint32)
    shared = scale, jax.tree.map(dtypes.widen, score_mod), seeds
    dtype = tiles.operand_dtype(qkv, precision)
    tiling = Tiling(
        max_height=512, max_width=128, min_edge=32, depth=heads, window=window, page_size=page_size
    )
    flash = _Flash(tiling, groups=k.shape[1], rate=dropout, precision=precision, dtype=dtype)
    out, row_max, row_sum = _attend(pairs, Sides((q, q_data), (k, v, k_data), shared), flash=flash)
    logsumexp = jnp.where(row_sum == 0, -np.inf, row_max + jnp.log(_or_one(row_sum)))
    return out, logsumexp[..., 0]
