"""Loops and conditionals whose carries and branches get their `shard_map` types by themselves."""

from collections.abc import Callable
from typing import Any, cast

import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base.transforms import Tree, alike, max_over_vmap, steady_carry


def repeat(steps: int | Array, step: Callable[[Array, Tree], Tree], carry: Tree) -> Tree:
    """`lax.fori_loop` from zero, with an int32 counter."""
    zero = jnp.int32(0)
    carry = steady_carry(lambda carry: step(zero, carry), carry)
    return cast(Tree, lax.fori_loop(zero, jnp.int32(steps), step, carry))


def repeat_while(test: Callable[[Tree], Array], step: Callable[[Tree], Tree], carry: Tree) -> Tree:
    """`lax.while_loop`."""
    return lax.while_loop(test, step, steady_carry(lambda carry: (test(carry), step(carry)), carry))


def scan(
    step: Callable[[Tree, Any], tuple[Tree, Any]], carry: Tree, xs: Any, **options: Any
) -> tuple[Tree, Any]:
    """`lax.scan`."""

    def one_step(carry: Tree) -> Any:
        return lax.scan(lambda _, x: (None, step(carry, x)[0]), None, xs)[1]

    return lax.scan(step, steady_carry(one_step, carry), xs, **options)


def cond(flag: Array, if_set: Callable[[], Tree], otherwise: Callable[[], Tree]) -> Tree:
    """`lax.cond`. Under `vmap` all batches take `if_set` if any does."""
    return cast(Tree, lax.cond(max_over_vmap(flag), *alike([if_set, otherwise])))


def update_if(needed: Array, update: Callable[[Tree], Tree], x: Tree) -> Tree:
    """`update(x)` if `needed`, or under `vmap` if any batch needs it. Has no reverse mode.

    A loop of at most one step works in place, where `lax.cond` would copy `x`.
    """
    return repeat(max_over_vmap(needed.astype(jnp.int32)), lambda _, x: update(x), x)
