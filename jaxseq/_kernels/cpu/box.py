"""Windows on CPU, where a branch is free and shifting a window costs copies."""

from collections.abc import Callable

from jax import Array

from jaxseq._base import loops


def by_branching(needed: Array, general: Callable[[], Array], simple: Callable[[], Array]) -> Array:
    return loops.cond(needed, general, simple)
