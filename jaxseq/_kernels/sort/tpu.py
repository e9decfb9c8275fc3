"""Sorting on a TPU, whose sort takes any number of operands, and so saves their gathers."""

import jax
from jax import Array, lax

from jaxseq._base.tracing import platform
from jaxseq._base.tracing.transforms import Tree


@platform.only_if(lambda keys, tree: all(x.ndim == 1 for x in jax.tree.leaves(tree)))
def sort_by(keys: Array, tree: Tree) -> tuple[Array, Tree]:
    leaves, structure = jax.tree.flatten(tree)
    sorted_keys, *sorted_leaves = lax.sort((keys, *leaves))
    return sorted_keys, jax.tree.unflatten(structure, sorted_leaves)
