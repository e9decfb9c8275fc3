"""One chunk of linear attention by matrix products (Yang et al., 2025, arXiv:2412.06464).

Let S be the state before the chunk, g[i] the sum of its log decays up to row i, and
Γ[i, j] = exp(g[i] - g[j]) for j <= i, else 0. If row j adds outer(K[j], U[j]) to the state, then

    O  = exp(g) Q S + (Γ ∘ Q Kᵀ) U
    S' = exp(g[-1]) S + Kᵀ (Γ[-1] U).

Without the delta rule U = V. With it, U[i] is beta[i] times V[i] less what K[i] reads, and that
depends on the rows of U before it. So U solves a triangular system:

    (I + A) U = beta (V - exp(g) K S),    A = beta (Γ ∘ K Kᵀ), below the diagonal.

A chunk has C rows, in G groups of R heads. A row of padding is zero, and changes nothing.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base.tracing.transforms import custom_jvp

_GRID = 2**10  # On a grid this fine, float32 adds up a chunk's clipped log decays exactly.


class Rows(NamedTuple):
    q: Array  # [C, G, D].
    k: Array
    v: Array  # [C, G, R, E].
    coarse: Array  # [C, G, R]. These two add up to g: see `cumulative_log_decay`.
    fine: Array
    beta: Array | None


class Terms(NamedTuple):
    """All that does not depend on the state."""

    q: Array  # [G, C, D].
    k: Array
    v: Array  # [G, R, C, E].
    from_start: Array  # [G, R, C, 1]: exp(g).
    to_end: Array  # [G, R, C, 1]: Γ[-1].
    scores: Array  # [G, R, C, C]: Γ ∘ Q Kᵀ.
    solve: Array | None  # [G, R, C, C]: (I + A)⁻¹ beta.


def cumulative_log_decay(log_decay: Array, axis: int) -> tuple[Array, Array]:
    """g, as a coarse part whose differences are exact, and a small rest.

    After one strong decay, a plain `g[i] - g[j]` would round the weak ones away. After -inf it
    would be NaN, so each is clipped to where its exponential is zero already.
    """
    lowest = np.floor(np.log(np.finfo(log_decay.dtype).smallest_subnormal)) - 2
    clipped = jnp.where(log_decay < lowest, lowest, log_decay)
    coarse = jnp.round(lax.stop_gradient(clipped) * _GRID) / _GRID
    return jnp.cumsum(coarse, axis), jnp.cumsum(clipped - coarse, axis)


def _exact_product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision="highest")


@custom_jvp
def _invert(a: Array) -> Array:
    """`(I + a)⁻¹` for strictly lower triangular `[..., C, C]`, where C is a power of two.

    Each round doubles the inverted diagonal blocks, by  [[P, 0], [L, Q]]⁻¹ = T - T L T,  where T
    holds P⁻¹ and Q⁻¹. A Neumann series would take as many products, but cancels on similar keys.
    """
    size = a.shape[-1]
    i, j = np.indices((size, size)).reshape(2, *(1,) * (a.ndim - 2), size, size)
    inverse: Array = (i == j).astype(a.dtype) - jnp.where(i ^ j == 1, a, 0)
    for level in range(1, size.bit_length() - 1):
        # The highest bit in which i and j differ is the round that joins their blocks.
        corners = jnp.where((i ^ j) >> level == 1, a, 0)
        inverse -= _exact_product(inverse, _exact_product(corners, inverse))
    return inverse


def _invert_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    inverse = _invert(*primals)
    return inverse, -_exact_product(inverse, _exact_product(tangents[0], inverse))


_invert.defjvp(_invert_jvp)


def prepare(rows: Rows, precision: Any) -> Terms:
    wide = rows.fine.dtype
    q, k, v = (jnp.moveaxis(x.astype(wide), 0, -2) for x in (rows.q, rows.k, rows.v))
    coarse, fine = (jnp.moveaxis(x, 0, -1)[..., None] for x in (rows.coarse, rows.fine))
    i, j = np.indices((len(rows.q),) * 2)[:, None, None]
    # The diagonal is a constant, as its two gradients would only cancel.
    above = np.where(i == j, 0, -np.inf).astype(wide)
    decay = jnp.exp(jnp.where(i > j, (coarse - coarse.mT) + (fine - fine.mT), above))

    def with_keys(x: Array) -> Array:
        return decay * jnp.einsum("gid,gjd->gij", x, k, precision=precision)[:, None]

    solve = None
    if rows.beta is not None:
        beta = jnp.moveaxis(rows.beta.astype(wide), 0, -1)[..., None]
        solve = _invert(jnp.where(i > j, beta * with_keys(k), 0)) * beta.mT
    return Terms(q, k, v, jnp.exp(coarse + fine), decay[..., -1, :, None], with_keys(q), solve)


def _read(terms: Terms, x: Array, state: Array, precision: Any) -> Array:
    """exp(g) X S."""
    return terms.from_start * jnp.einsum("gcd,grde->grce", x, state, precision=precision)


def advance(terms: Terms, state: Array, precision: Any) -> tuple[Array, Array]:
    """S' and U, from S, which is `[G, R, D, E]`."""
    u = terms.v
    if terms.solve is not None:
        u = jnp.matmul(
            terms.solve, u - _read(terms, terms.k, state, precision), precision=precision
        )
    added = jnp.einsum("gcd,grce->grde", terms.k, terms.to_end * u, precision=precision)
    return terms.from_start[..., -1:, :] * state + added, u


def outputs(terms: Terms, state: Array, u: Array, precision: Any) -> Array:
    """O, as `[C, G, R, E]`."""
    within = jnp.matmul(terms.scores, u, precision=precision)
    return jnp.moveaxis(_read(terms, terms.q, state, precision) + within, -2, 0)
