"""Sums over all pairs of tags at every slot, with no `[N, V, V]` array in memory."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxseq._base import loops, platform
from jaxseq._kernels import log_space


def _from_one_tag(before: Array, moves: Array, after: Array, dots: Array) -> Array:
    chances = jnp.exp(log_space.at_most_zero(before[:, None] + moves[None] + after))
    return jnp.dot(chances, dots, precision="highest")


def _tag_by_tag(before: Array, moves: Array, after: Array, dots: Array) -> Array:
    """On CPU, XLA stores whatever it reduces."""

    @jax.checkpoint
    def add(total: Array, tag: Any) -> tuple[Array, None]:
        return total + _from_one_tag(tag[0], tag[1], after, tag[2]), None

    return loops.scan(add, jnp.zeros(len(before), before.dtype), (before.T, moves, dots))[0]


@platform.transparent_kernel(cpu=_tag_by_tag)
def expected(before: Array, moves: Array, after: Array, dots: Array) -> Array:
    """For each slot n, the sum of `exp(before[n, i] + moves[i, j] + after[n, j]) * dots[i, j]`."""

    @jax.checkpoint
    def fused(before: Array, moves: Array, after: Array, dots: Array) -> Array:
        logs = before[:, :, None] + moves[None] + after[:, None]
        return (jnp.exp(log_space.at_most_zero(logs)) * dots[None]).sum((1, 2))

    result: Array = fused(before, moves, after, dots)
    return result
