"""Brute-force nearest neighbors: a running top k of each query along its tiles of points.

Distances come from a matrix product, as |q|² + |p|² - 2 q.p. Where that cancels, as it does within
a cluster, it only picks candidates, whose distances are then computed by subtracting.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import any_true, iota, put_rows, reduce_pairwise, take_rows, where_rows
from jaxseq._base.tracing import loops
from jaxseq._base.tracing.transforms import custom_jvp, jvp_of_perturbed, max_over_vmap
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.blockwise.loop import Reduction, reduce_tiles
from jaxseq._kernels.blockwise.tiles import Sides, Tile, Tiling, Window
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.rearrange import ranges
from jaxseq._kernels.scatter.gather_scatter import gather
from jaxseq._kernels.sort import order
from jaxseq._kernels.top_k import top_k

# Up to this many features, subtracting each pair's is as fast as a matrix product.
_FEW_FEATURES = 8
# The product is trusted while it cancels at most four bits.
_MAX_CANCELLATION = 16
# Its error, in units of eps (|q|² + |p|²).
_ERROR_BOUND = 8

Parts = tuple[Array, ...]
"""Floats `[..., D]` that add up to the coordinates. Wide integers need two."""


def _difference(q: Parts, p: Parts) -> Array:
    return reduce_pairwise(jnp.add, [a - b for a, b in zip(q, p, strict=True)])


def _direct_distances(q: Parts, p: Parts) -> Array:
    """`[T, S]` squared distances, feature by feature."""
    p = tuple(materialize(x.T) for x in p)  # So that each feature is read as a vector.
    squares = [
        jnp.square(_difference(tuple(x[:, i, None] for x in q), tuple(x[None, i] for x in p)))
        for i in range(len(p[0]))
    ]
    return reduce_pairwise(jnp.add, squares or [jnp.zeros((len(q[0]), p[0].shape[1]), q[0].dtype)])


def _expanded_distances(
    q: Parts, p: Parts, tile: Tile, mask: Array, k: int, precision: Any
) -> Array:
    """`[T, S]` squared distances by a product. Only each query's k smallest are accurate."""
    center = tuple(x[:1] for x in q)
    centered_q, centered_p = _difference(q, center), _difference(p, center)
    norms = jnp.square(centered_q).sum(1)[:, None] + jnp.square(centered_p).sum(1)[None]
    distances = norms - 2 * jnp.matmul(centered_q, centered_p.T, precision=precision or "highest")
    # A search among the queries themselves would otherwise have to refine every tile.
    diagonal_points = take_rows(p, tile.rows.indices - tile.columns.indices[0])
    is_diagonal = tile.rows.indices[:, None] == tile.columns.indices[None]
    is_self = is_diagonal & (jnp.abs(_difference(q, diagonal_points)).sum(1) == 0)[:, None]
    cancels = mask & ~is_self & ~((distances >= norms / _MAX_CANCELLATION) & jnp.isfinite(norms))
    distances = jnp.where(is_self, 0, distances)

    def refine(carry: Any) -> Any:
        """Recomputes the candidates with the lowest bounds, until k are below all the others."""
        _, distances, bounds = carry
        count = min(np.clip(2 * k, 16, 64), bounds.shape[1])
        lowest, chosen = top_k.dense_top_k(bounds, int(count), False, 1)
        exact = jnp.square(_difference(tuple(x[:, None] for x in q), take_rows(p, chosen))).sum(2)
        where, limit = (iota(len(chosen))[:, None], chosen), lowest[:, -1:]
        distances, bounds = put_rows(distances, where, exact), put_rows(bounds, where, np.inf)
        settled = (mask & (bounds == np.inf) & (distances <= limit)).sum(1, np.int32)
        return max_over_vmap(any_true((settled < k) & (limit[:, 0] < np.inf))), distances, bounds

    def refined() -> Array:
        bounds = distances - _ERROR_BOUND * np.finfo(norms.dtype).eps * norms
        bounds = jnp.where(mask, jnp.where((bounds > 0) & (bounds < np.inf), bounds, 0), np.inf)
        carry = jnp.ones((), bool), jnp.maximum(distances, 0), bounds
        return loops.while_loop(lambda carry: carry[0], refine, carry)[1]

    return loops.cond(any_true(cancels), refined, lambda: distances)


def _as_rank(x: Array, nan_wins: bool) -> Array:
    """Floats in the order of `x`, all above -inf, which is left to mean "no point".

    The infinities and NaN move to the very largest magnitudes.
    """
    top = np.finfo(x.dtype).max
    low = np.nextafter(-top, top)
    return jnp.where(x != x, top if nan_wins else -top, jnp.clip(x, low, -low))


def _from_rank(rank: Array) -> Array:
    top, size = np.finfo(rank.dtype).max, jnp.abs(rank)
    x = jnp.where(size >= np.nextafter(top, -top), jnp.copysign(np.inf, rank), rank)
    return jnp.where(size == top, np.nan, x)


def _search(k: int, dot: bool, exclude_self: bool, precision: Any) -> Reduction:
    def init(zeros: Sides) -> Any:
        ranks, indices = zeros.rows
        return ranks - np.inf, indices - 1

    def step(state: Any, tile: Tile, blocks: Sides) -> Any:
        ranks, indices = state
        q, p, _ = blocks
        mask = tile.mask(Window())
        if exclude_self:
            mask &= tile.rows.indices[:, None] != tile.columns.indices[None]
        if dot:
            scores = jnp.matmul(q[0], p[0].T, precision=precision)
        elif q[0].shape[1] <= _FEW_FEATURES:
            scores = -_direct_distances(q, p)
        else:
            scores = -_expanded_distances(q, p, tile, mask, k, precision)
        # Ties go to the earlier candidate, and so to the lower index.
        # Fused into the concatenation, the new ones would be computed a number at a time.
        candidates = [ranks, materialize(jnp.where(mask, _as_rank(scores, dot), -np.inf))]
        ranks, candidate = top_k.dense_top_k(jnp.concatenate(candidates, 1), k, True, 1)
        kept = jax.vmap(take_rows)(indices, candidate)
        return (ranks, jnp.where(candidate < k, kept, candidate - k + tile.columns.indices[0])), ()

    def finish(state: Any) -> Sides:
        ranks, indices = state
        scores = _from_rank(ranks)
        return Sides((scores if dot else -scores, where_rows(ranks > -np.inf, indices, -1)))

    # Merging into the top k costs as much as hundreds of columns do, so tiles are wide.
    return Reduction(Tiling(128, 2048, depth=8, min_edge=1024), init, step, finish)


def _recompute(q: Array, points: Array, slots: Array, dot: bool, dtype: np.dtype) -> Array:
    """The values of the `[N, k]` chosen `slots`, in a form that JAX can differentiate."""
    q, points = q.astype(dtype), points.astype(dtype)

    def values_at(slots: Array) -> Array:
        queries = where_rows(slots >= 0, jnp.broadcast_to(q, (*slots.shape, q.shape[1])))
        chosen = gather(points, slots)
        return (queries * chosen if dot else jnp.square(queries - chosen)).sum(-1)

    if min(slots.shape[1], q.shape[1]) <= _FEW_FEATURES:
        return values_at(slots.T).T
    # One neighbor at a time, as all together would take k times the memory of q.
    values: Array = lax.map(jax.checkpoint(values_at), slots.T)
    return values.T


@custom_jvp
def _differentiable(values: Array, q: Array, points: Array, slots: Array, *, dot: bool) -> Array:
    """The `values` that the search found, with the derivatives of `_recompute`."""
    return values


def _differentiable_jvp(primals: Any, tangents: Any, *, dot: bool) -> tuple[Array, Array]:
    recompute = functools.partial(_recompute, slots=primals[3], dot=dot, dtype=primals[0].dtype)
    dots = jvp_of_perturbed(recompute, primals[1:3], tangents[1:3])
    return _differentiable(*primals, dot=dot), dots


_differentiable.defjvp(_differentiable_jvp, symbolic_zeros=True)


def nearest(
    q: Array,
    points: Array,
    offsets: tuple[Array, Array],
    *,
    k: int,
    dtype: np.dtype,
    dot: bool,
    exclude_self: bool,
    precision: Any,
) -> tuple[Array, Array]:
    """Values and indices `[Nq, k]` for `[N, D]` operands. `dtype` is float32 or float64."""
    if k == 0:
        return q[:, :0].astype(dtype), jnp.zeros((len(q), 0), np.int32)

    def parts(x: Array) -> Parts:
        if not dot and any(order.is_wide_integer(y.dtype) for y in (q, points)):
            return order.split_exactly(x, dtype)
        return (x if dtypes.accumulator(x.dtype) == dtype else x.astype(dtype),)

    inputs = lax.stop_gradient(Sides(parts(q), parts(points)))
    sequences = ranges.readable(offsets[0], len(q)), ranges.readable(offsets[1], len(points))
    like = Sides(tuple(jax.ShapeDtypeStruct((len(q), k), x) for x in (dtype, np.int32)))
    search = _search(k, dot, exclude_self, precision)
    values, indices = reduce_tiles(search, sequences, inputs, like).rows
    starts = offset_math.expand(offsets[1][:-1], offsets[0], len(q))[:, None]
    found = (indices >= 0) & offset_math.in_use(offsets[0], len(q))[:, None]
    slots = where_rows(found, starts + indices, -1)
    return _differentiable(values, q, points, slots, dot=dot), indices
