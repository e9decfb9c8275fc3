"""Brute-force nearest neighbors: a running top k of each query along its tiles of points.

Distances come from a matrix product, as |q|² + |p|² - 2 q.p. Where that cancels, as it does within
a cluster, it only picks candidates, whose distances are then computed by subtracting.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import any_true, iota, put_rows, reduce_pairwise, take_rows, where_rows
from jaxseq._base.tracing import loops
from jaxseq._base.tracing.transforms import PyTree, custom_jvp, jvp_of_perturbed, max_over_vmap
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.blockwise.loop import Reduction, reduce_tiles
from jaxseq._kernels.blockwise.tiles import SequencePairs, Sides, Tile, Tiling, Window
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
# A round of refinement recomputes 2k distances of each query, within these bounds.
_MIN_ROUND, _MAX_ROUND = 16, 64
# Merging into the top k costs as much as hundreds of columns do, so tiles are wide.
_TILING = Tiling(max_height=128, max_width=2048, min_edge=1024, depth=8, class_starts=(20, 200))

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


class _Refinement(NamedTuple):
    unsettled: Array  # Whether any query needs another round.
    distances: Array  # [T, S].
    bounds: Array  # [T, S] lower bounds on the true distances; inf once exact, or if masked.


def _refine(q: Parts, p: Parts, distances: Array, norms: Array, mask: Array, k: int) -> Array:
    """Recomputes the `distances` with the lowest bounds, until k are below all the others."""
    count = min(max(2 * k, _MIN_ROUND), _MAX_ROUND, distances.shape[1])

    def next_round(state: _Refinement) -> _Refinement:
        lowest, chosen = top_k.dense_top_k(state.bounds, count, largest=False, axis=1)
        exact = jnp.square(_difference(tuple(x[:, None] for x in q), take_rows(p, chosen))).sum(2)
        where = iota(len(chosen))[:, None], chosen
        limit = lowest[:, -1:]  # No point that is left is nearer. If it is inf, none is left.
        distances = put_rows(state.distances, where, exact)
        bounds = put_rows(state.bounds, where, np.inf)
        settled = (mask & (bounds == np.inf) & (distances <= limit)).sum(1, np.int32)
        unsettled = max_over_vmap(any_true((settled < k) & (limit[:, 0] < np.inf)))
        return _Refinement(unsettled, distances, bounds)

    bounds = distances - _ERROR_BOUND * np.finfo(norms.dtype).eps * norms
    # Where the product overflowed or is NaN, zero is the only bound.
    bounds = jnp.where(mask, jnp.where((bounds > 0) & (bounds < np.inf), bounds, 0), np.inf)
    init = _Refinement(jnp.ones((), bool), jnp.maximum(distances, 0), bounds)
    return loops.while_loop(lambda state: state.unsettled, next_round, init).distances


def _expanded_distances(
    q: Parts, p: Parts, tile: Tile, mask: Array, k: int, precision: Any
) -> Array:
    """`[T, S]` squared distances by a product. Only each query's k smallest are accurate."""
    center = tuple(x[:1] for x in q)  # Norms from the first query cancel less than from the origin.
    centered_q, centered_p = _difference(q, center), _difference(p, center)
    norms = jnp.square(centered_q).sum(1)[:, None] + jnp.square(centered_p).sum(1)[None]
    distances = norms - 2 * jnp.matmul(centered_q, centered_p.T, precision=precision or "highest")
    # A search among the queries themselves would otherwise have to refine every tile.
    diagonal_points = take_rows(p, tile.rows.indices - tile.columns.indices[0])
    is_diagonal = tile.rows.indices[:, None] == tile.columns.indices[None]
    is_self = is_diagonal & (jnp.abs(_difference(q, diagonal_points)).sum(1) == 0)[:, None]
    cancels = mask & ~is_self & ~((distances >= norms / _MAX_CANCELLATION) & jnp.isfinite(norms))
    distances = jnp.where(is_self, 0, distances)
    refined = functools.partial(_refine, q, p, distances, norms, mask, k)
    return loops.cond(any_true(cancels), refined, lambda: distances)


def _as_rank(x: Array, nan_wins: bool) -> Array:
    """Floats in the order of `x`, all above -inf, which is left to mean "no point".

    The infinities and NaN move to the very largest magnitudes.
    """
    top = np.finfo(x.dtype).max
    low = np.nextafter(-top, top)
    return jnp.where(x != x, top if nan_wins else -top, jnp.clip(x, low, -low))


def _from_rank(rank: Array) -> Array:
    """Undoes `_as_rank`."""
    top, size = np.finfo(rank.dtype).max, jnp.abs(rank)
    x = jnp.where(size >= np.nextafter(top, -top), jnp.copysign(np.inf, rank), rank)
    return jnp.where(size == top, np.nan, x)


class _Best(NamedTuple):
    """`[T, k]`: each query's best points so far, in order."""

    ranks: Array  # Their scores `_as_rank`. A score is a dot product, or a negated distance.
    indices: Array


def _search(k: int, dot: bool, exclude_self: bool, precision: Any) -> Reduction[_Best]:
    def init(zeros: Sides) -> _Best:
        ranks, indices = zeros.rows
        return _Best(ranks - np.inf, indices - 1)

    def step(best: _Best, tile: Tile, blocks: Sides) -> tuple[_Best, PyTree]:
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
        # Fused into the concatenation, these would be computed a number at a time.
        new = materialize(jnp.where(mask, _as_rank(scores, nan_wins=dot), -np.inf))
        # Ties go to the earlier candidate, and so to the lower index.
        candidates = jnp.concatenate([best.ranks, new], 1)
        ranks, chosen = top_k.dense_top_k(candidates, k, largest=True, axis=1)
        kept = jax.vmap(take_rows)(best.indices, chosen)
        return _Best(ranks, jnp.where(chosen < k, kept, chosen - k + tile.columns.indices[0])), ()

    def finish(best: _Best) -> Sides:
        scores = _from_rank(best.ranks)
        values = scores if dot else -scores
        return Sides((values, where_rows(best.ranks > -np.inf, best.indices, -1)))

    return Reduction(_TILING, init, step, finish)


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
    (values, q, points, slots), (_, q_dot, points_dot, _) = primals, tangents
    recompute = functools.partial(_recompute, slots=slots, dot=dot, dtype=values.dtype)
    dots = jvp_of_perturbed(recompute, (q, points), (q_dot, points_dot))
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
    q_offsets, p_offsets = offsets
    rows, columns = ranges.readable(q_offsets, len(q)), ranges.readable(p_offsets, len(points))
    like = Sides(tuple(jax.ShapeDtypeStruct((len(q), k), x) for x in (dtype, np.int32)))
    search = _search(k, dot, exclude_self, precision)
    values, indices = reduce_tiles(search, SequencePairs(rows, columns), inputs, like).rows
    starts = offset_math.expand(p_offsets[:-1], q_offsets, len(q))[:, None]
    found = (indices >= 0) & offset_math.in_use(q_offsets, len(q))[:, None]
    slots = where_rows(found, starts + indices, -1)
    return _differentiable(values, q, points, slots, dot=dot), indices
