"""Bisection within sorted sequences."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import loops, platform
from jaxseq._base.indexing import take_rows


def _halving(keys: Array, wanted: Array, ends: Array, right: bool) -> Callable[..., Array]:
    """Moves each place on by `stride`, if all the keys that it passes belong before it."""

    def step(stride: Array | int, places: Array) -> Array:
        passed = take_rows(keys, places + (stride - 1))
        before = passed <= wanted if right else passed < wanted
        return jnp.where(before & (ends - places >= stride), places + stride, places)

    return step


def _up_to_the_longest(
    keys: Array, wanted: Array, starts: Array, ends: Array, *, right: bool
) -> Array:
    step, bits = _halving(keys, wanted, ends, right), 32 - lax.clz((ends - starts).max(initial=0))
    return loops.repeat(bits, lambda i, places: step(1 << (bits - 1 - i), places), starts)


@platform.kernel(serial=_up_to_the_longest)
def insertion_slots(
    keys: Array, wanted: Array, starts: Array, ends: Array, *, right: bool
) -> Array:
    """For each of `wanted`, the slot where it belongs among the sorted `keys[start:end]`."""
    step, places = _halving(keys, wanted, ends, right), starts
    for bit in reversed(range(len(keys).bit_length())):
        places = step(2**bit, places)
    return places
