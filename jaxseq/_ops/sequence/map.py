"""A function of several batches, slot by slot."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, overload

from jax import Array

from jaxseq._base.tracing.transforms import PyTree
from jaxseq._core import slotwise
from jaxseq._core.ragged import (
    Ragged,
    V,
)

_OfArrays = (
    Callable[[Array], Array]
    | Callable[[Array, Array], Array]
    | Callable[[Array, Array, Array], Array]
)


@overload
def map(fn: _OfArrays, *rs: Ragged[V]) -> Ragged[V]: ...
@overload
def map(fn: Callable[..., PyTree], *rs: Ragged[Any]) -> PyTree: ...
def map(fn: Callable[..., PyTree], *rs: Ragged[Any]) -> PyTree:
    """Applies a function of slots, such as a dense layer, to one batch or several.

    As with `Ragged.map`, none of their tails can put NaN into any gradient.

    Args:
        fn: A pure function of one `[N, ...]` array for each batch, which treats slots
            independently, or else is refused. It returns such an array, or a pytree of them.
        rs: Batches with equal offsets and capacity.

    Returns:
        A `Ragged` with those offsets for each array that `fn` returns.

    Example:
        >>> a = js.from_list([[2.0, 9.0], [4.0]], capacity=4)
        >>> js.map(lambda x, y: jnp.minimum(x, 3) / y, a, a)
        Ragged([[1., 0.3333], [0.75]], dtype=float32, capacity=4)
    """
    if not rs:
        raise TypeError("map needs at least one Ragged after fn, got none.")
    return slotwise.apply(fn, {f"rs[{i}]": r for i, r in enumerate(rs)})
