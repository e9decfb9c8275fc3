"""Helpers for code that runs under `jit`, `vmap` and `shard_map`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

Tree = TypeVar("Tree")
Function = TypeVar("Function", bound=Callable[..., Any])


def jit(*static: int | str) -> Callable[[Function], Function]:
    """`jax.jit` with the given static positions or names, keeping the signature for mypy."""
    numbers = [x for x in static if isinstance(x, int)] or None
    names = [x for x in static if isinstance(x, str)] or None
    return lambda fn: cast(Any, jax.jit(fn, static_argnums=numbers, static_argnames=names))


def varying_axes(tree: Any) -> frozenset[Any]:
    """The `shard_map` axes over which any leaf differs from device to device."""
    traced = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.core.Tracer)]
    return frozenset().union(*[jax.typeof(x).manual_axis_type.varying for x in traced])


def vary_like(tree: Tree, *others: Any) -> Tree:
    """Marks every leaf as varying over all `shard_map` axes that `tree` or `others` vary over.

    Loop carries need this to keep their type. A custom derivative rule needs it to be right:
    the cast's transpose is what adds up the devices' gradients for a replicated operand.
    """
    axes = varying_axes((tree, others))

    def vary(leaf: Array) -> Any:
        lacking = tuple(sorted(axes - varying_axes(leaf), key=str))
        return lax.pcast(leaf, lacking, to="varying") if lacking else leaf

    return jax.tree.map(vary, tree) if axes else tree


@jax.custom_batching.custom_vmap
def max_over_vmap(x: Array) -> Array:
    """Returns `x`, or under `vmap` its unbatched maximum over the mapped axes.

    A batched loop bound or predicate would make every step select over the whole carry.
    """
    return x


@max_over_vmap.def_vmap
def _max_over_vmap_rule(size: int, batched: Sequence[bool], x: Array) -> tuple[Array, bool]:
    return max_over_vmap(jnp.max(x, axis=0, initial=jnp.zeros((), x.dtype))), False


def update_if(needed: Array, update: Callable[[Array], Array], x: Array) -> Array:
    """`update(x)` if `needed`, or under `vmap` if any batch needs it. Has no reverse mode.

    A loop of at most one step works in place, where `lax.cond` would copy `x`.
    """
    steps = max_over_vmap(needed.astype(jnp.int32))
    return lax.fori_loop(jnp.int32(0), steps, lambda _, x: update(x), x)  # type: ignore[no-any-return]
