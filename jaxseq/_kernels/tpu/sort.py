"""Sorting on a TPU, which carries any number of operands along."""

import jax
from jax import Array, lax

from jaxseq._base import platform
from jaxseq._base.transforms import Tree


@platform.only_if(lambda keys, tree: all(x.ndim == 1 for x in jax.tree.leaves(tree)))
def sort_by(keys: Array, tree: Tree) -> tuple[Array, Tree]:
    leaves, structure = jax.tree.flatten(tree)
    ordered, *moved = lax.sort((keys, *leaves))
    return ordered, jax.tree.unflatten(structure, moved)
