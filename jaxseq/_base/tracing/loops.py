"""`lax`'s control flow, with carries and branches cast to consistent `shard_map` types."""

from collections.abc import Callable
from typing import Any, cast

import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base.tracing.transforms import Tree, max_over_vmap, vary_branches, vary_carry


def fori_loop(steps: int | Array, body: Callable[[Array, Tree], Tree], carry: Tree) -> Tree:
    """`lax.fori_loop` from zero, with an int32 counter."""
    return for_range(jnp.int32(0), jnp.int32(steps), body, carry)


def for_range(start: Array, stop: Array, body: Callable[[Array, Tree], Tree], carry: Tree) -> Tree:
    """`lax.fori_loop`."""
    carry = vary_carry(lambda carry: body(start, carry), carry)
    return cast(Tree, lax.fori_loop(start, stop, body, carry))


def while_loop(test: Callable[[Tree], Array], body: Callable[[Tree], Tree], carry: Tree) -> Tree:
    """`lax.while_loop`."""
    carry = vary_carry(lambda carry: (test(carry), body(carry)), carry)
    return lax.while_loop(test, body, carry)


def scan(
    body: Callable[[Tree, Any], tuple[Tree, Any]], carry: Tree, xs: Any, **options: Any
) -> tuple[Tree, Any]:
    """`lax.scan`."""

    def next_carries(carry: Tree) -> Any:
        return lax.scan(lambda _, x: (None, body(carry, x)[0]), None, xs)[1]

    return lax.scan(body, vary_carry(next_carries, carry), xs, **options)


def cond(predicate: Array, if_true: Callable[[], Tree], if_false: Callable[[], Tree]) -> Tree:
    """`lax.cond`. Under `vmap` all batches take `if_true` if any does."""
    return cast(Tree, lax.cond(max_over_vmap(predicate), *vary_branches([if_true, if_false])))


def update_if(predicate: Array, update: Callable[[Tree], Tree], x: Tree) -> Tree:
    """`update(x)` if `predicate`, or under `vmap` if it holds for any batch. Has no reverse mode.

    A loop of at most one step works in place, where `lax.cond` would copy `x`.
    """
    return fori_loop(max_over_vmap(predicate.astype(jnp.int32)), lambda _, x: update(x), x)
