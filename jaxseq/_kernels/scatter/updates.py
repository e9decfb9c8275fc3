"""The rows that a scatter adds, and how many of them one accumulator may take."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array
from jax.tree_util import Partial

# A float32 sum of this many terms is within 1e-5 in any order.
SAFE_TERMS = 128
# Of a summation tree. A run has loose ends in two blocks, which together must be `SAFE_TERMS`.
FAN_IN = SAFE_TERMS // 2


class Updates(NamedTuple):
    """The rows `fn(args)`, computed lazily. Slicing or permuting `args` does so to the rows."""

    args: Any
    """A pytree of `[n, ...]`."""
    fn: Callable[[Any], Array] = Partial(lambda rows: rows)
    """A `jax.tree_util.Partial`."""
