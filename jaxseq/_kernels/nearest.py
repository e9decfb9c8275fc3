"""Each query's best points, kept as a running top k along its row of tiles."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import loops
from jaxseq._base.indexing import any_set, fold, pad_rows, take_rows, where_rows
from jaxseq._base.transforms import custom_jvp, jvp_of_perturbed
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels import order, pair_loop, top_k
from jaxseq._kernels.barrier import pinned
from jaxseq._kernels.gather_scatter import gather
from jaxseq._kernels.pair_tiles import Sides, Tile, Tiling

# Up to so many features, subtracting each pair's is as fast as a matrix product.
_FEW = 8
# `|q|² + |p|² - 2 q.p` is trusted while it cancels at most four bits.
_CANCELS = 16


def _by_subtracting(q: Array, p: Array) -> Array:
    """`[rows, columns]` squared distances, a few features at a time."""

    def some(q: Array, p: Array) -> Array:
        return fold(jnp.add, [jnp.square(a[:, None] - b[None]) for a, b in zip(q, p, strict=True)])

    zeros = jnp.zeros((len(q), len(p)), q.dtype)
    if q.shape[1] <= _FEW:  # Stored, so that each feature is read as a vector.
        return some(q.T, pinned(p.T)) if q.shape[1] else zeros
    chunks = [pad_rows(x.T, after=-x.shape[1] % _FEW).reshape(-1, _FEW, len(x)) for x in (q, p)]
    return loops.scan(lambda total, pair: (total + some(*pair), None), zeros, chunks)[0]


def _between_integers(q: Array, p: Array) -> Array:
    """The same for the two parts `[2, T, D]` of `order.split_exactly`."""

    def add_feature(total: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
        high, low = pair[0][:, :, None] - pair[1][:, None]
        return total + jnp.square(high + low), None

    zeros = jnp.zeros((q.shape[1], p.shape[1]), q.dtype)
    return loops.scan(add_feature, zeros, (jnp.moveaxis(q, 2, 0), jnp.moveaxis(p, 2, 0)))[0]


def _by_multiplying(q: Array, p: Array, tile: Tile, wanted: Array, precision: Any) -> Array:
    """The same by a matrix product. It subtracts only if that is inexact for a wanted pair."""
    centre = take_rows(q, tile.rows.first - tile.rows.places[0])[None]
    near_q, near_p = q - centre, p - centre
    norms = jnp.square(near_q).sum(1)[:, None] + jnp.square(near_p).sum(1)[None]
    rough = norms - 2 * jnp.matmul(near_q, near_p.T, precision=precision or "highest")
    # A search among the queries themselves would otherwise subtract in every row of tiles.
    twin = tile.rows.places - tile.columns.places[0]
    same = jnp.abs(q - take_rows(p, twin)).sum(1) == 0
    itself = same[:, None] & (tile.rows.places[:, None] == tile.columns.places[None])
    unsure = wanted & ~itself & ~((rough >= norms / _CANCELS) & jnp.isfinite(norms))

    rough = jnp.where(itself, 0, rough)
    return loops.cond(
        any_set(unsure), lambda: jnp.where(unsure, _by_subtracting(q, p), rough), lambda: rough
    )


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


@dataclasses.dataclass(frozen=True)
class _Searching:
    tiling: Tiling
    dot: bool
    exclude_self: bool
    precision: Any

    def start(self, zeros: Sides, long: bool) -> Any:
        ranks, places = zeros.left
        return ranks - np.inf, places - 1

    def step(self, state: Any, tile: Tile, blocks: Sides) -> Any:
        (ranks, places), q, p = state, blocks.left, blocks.right
        wanted, k = tile.allowed(self.tiling.band), ranks.shape[1]
        if self.exclude_self:
            wanted &= tile.rows.places[:, None] != tile.columns.places[None]
        if self.dot:
            merits = jnp.matmul(q, p.T, precision=self.precision)
        elif q.ndim == 3:
            merits = -_between_integers(q, p)
        elif q.shape[1] <= _FEW:
            merits = -_by_subtracting(q, p)
        else:
            merits = -_by_multiplying(q, p, tile, wanted, self.precision)
        # Ties go to the earlier entry, and so to the lower place.
        # Fused into the concatenation, the new ones would be computed a number at a time.
        entries = [ranks, pinned(jnp.where(wanted, _as_rank(merits, self.dot), -np.inf))]
        ranks, entry = top_k.along_axis(jnp.concatenate(entries, 1), k, True, 1)
        kept = jax.vmap(take_rows)(places, entry)
        return (ranks, jnp.where(entry < k, kept, entry - k + tile.columns.places[0])), ()

    def finish(self, state: Any) -> Sides:
        ranks, places = state
        merits = _from_rank(ranks)
        return Sides((merits if self.dot else -merits, where_rows(ranks > -np.inf, places, -1)))


def _measure(q: Array, points: Array, slots: Array, dot: bool) -> Array:
    """The values of the `[N, k]` chosen `slots`, as JAX can differentiate them."""

    def of(slots: Array) -> Array:
        own, chosen = (
            where_rows(slots >= 0, jnp.broadcast_to(q, (*slots.shape, q.shape[1]))),
            gather(points, slots),
        )
        return (own * chosen if dot else jnp.square(own - chosen)).sum(-1)

    if min(slots.shape[1], q.shape[1]) <= _FEW:
        return of(slots.T).T
    # One neighbour at a time, as all together would take k times the memory of q.
    values: Array = lax.map(jax.checkpoint(of), slots.T)
    return values.T


@custom_jvp
def _differentiable(values: Array, q: Array, points: Array, slots: Array, *, dot: bool) -> Array:
    """The `values` that the search found, with the derivatives of `_measure`."""
    return values


def _differentiable_jvp(primals: Any, tangents: Any, *, dot: bool) -> tuple[Array, Array]:
    measure = functools.partial(_measure, slots=primals[3], dot=dot)
    dots = jvp_of_perturbed(measure, primals[1:3], tangents[1:3])
    return _differentiable(*primals, dot=dot), dots


_differentiable.defjvp(_differentiable_jvp, symbolic_zeros=True)


def nearest(
    q: Array,
    points: Array,
    offsets: Sequence[Array],
    *,
    k: int,
    dtype: np.dtype,
    dot: bool,
    exclude_self: bool,
    precision: Any,
) -> tuple[Array, Array]:
    """Values and places `[Nq, k]` for `[N, D]` operands. `dtype` is a float of at least 32 bits."""
    given, q, points = (q, points), q.astype(dtype), points.astype(dtype)
    if k == 0:
        return q[:, :0], jnp.zeros((len(q), 0), np.int32)
    visitor = _Searching(Tiling(128, 2048), dot, exclude_self, precision)
    like = Sides(tuple(jax.ShapeDtypeStruct((len(q), k), dtype) for dtype in (q.dtype, np.int32)))
    inputs = Sides(q, points)
    if not dot and any(order.is_wide_integer(x.dtype) for x in given):
        inputs = Sides(*(jnp.stack(order.split_exactly(x, dtype), 1) for x in given))
    values, places = pair_loop.walk(visitor, offsets, lax.stop_gradient(inputs), like).left
    starts = offset_math.expand(offsets[1][:-1], offsets[0], len(q))[:, None]
    found = (places >= 0) & offset_math.used(offsets[0], len(q))[:, None]
    slots = where_rows(found, starts + places, -1)
    return _differentiable(values, q, points, slots, dot=dot), places
