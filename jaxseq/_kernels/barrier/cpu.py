"""A barrier that XLA's fusion on CPU respects."""

from typing import cast

import jax
import jax.numpy as jnp
from jax import lax

from jaxseq._base.tracing import loops
from jaxseq._base.tracing.transforms import Tree

# Below this many elements, the time to compile matters more than the time to run.
LARGE = 2**14


def loop_barrier(tree: Tree) -> Tree:
    """Has `tree` written to memory, so that how it is computed is not fused into its readers.

    jax 0.10 drops an `optimization_barrier` before it fuses, but late enough to hide that this
    loop takes no step. A loop's carry is always stored, and one that stays as it is is not copied.
    """
    if jax.__version_info__ >= (0, 12, 2):
        return cast(Tree, lax.optimization_barrier(tree))
    never = lax.optimization_barrier(jnp.zeros((), bool))
    _, stored = loops.while_loop(lambda carry: carry[0], lax.optimization_barrier, (never, tree))
    return stored


def barrier_if_large(tree: Tree) -> Tree:
    """For speed: in jax 0.10 a gather that is fused into a loop stops it from being vectorized."""
    return loop_barrier(tree) if any(x.size >= LARGE for x in jax.tree.leaves(tree)) else tree
