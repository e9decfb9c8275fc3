"""Rows that are to be added somewhere, and are only computed where they are needed."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array
from jax.tree_util import Partial


class Terms(NamedTuple):
    """The rows `make(each)`. Cutting or reordering `each` does the same to the rows."""

    each: Any
    """A pytree of `[n, ...]`."""
    make: Callable[[Any], Array] = Partial(lambda rows: rows)
    """A `jax.tree_util.Partial`."""
