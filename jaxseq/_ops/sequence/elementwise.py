"""Slot by slot: `map`, `where`, and `broadcast` of a row for each sequence."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, overload

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import coerce
from jaxseq._base.coerce import Values
from jaxseq._base.tracing.transforms import PyTree
from jaxseq._core import operators, slotwise, unpacking
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, V, offsets_only, unpack, unpack_together
from jaxseq._core.roles import PerSequence, PerSlot
from jaxseq._kernels.segment import segment_reduce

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


_Operand = Values | Ragged[Any]


@overload
def where(condition: Ragged[V], a: _Operand, b: _Operand) -> Ragged[V]: ...
@overload
def where(condition: Values, a: _Operand, b: _Operand) -> Ragged[Any]: ...
def where(condition: _Operand, a: _Operand, b: _Operand) -> Ragged[Any]:
    """`a` where `condition` holds, and `b` elsewhere.

    As in arithmetic, each operand is a scalar, an array that matches the trailing axes, or a
    `Ragged` of equal offsets, and trailing axes broadcast. At least one is a `Ragged`.

    Example:
        >>> r = js.from_list([[1, -2], [-3]])
        >>> js.where(r > 0, r, 0)
        Ragged([[1, 0], [0]], dtype=int32, capacity=3)
    """
    given: dict[str, Any] = {"condition": condition, "a": a, "b": b}
    batches = {name: x for name, x in given.items() if isinstance(x, Ragged)}
    if not batches:
        raise TypeError("where needs a Ragged among condition, a and b. For arrays use jnp.where.")
    values, levels = unpack_together(list(batches.values()), list(batches))
    given |= dict(zip(batches, values, strict=True))
    # Python integers come last, as they must fit the dtype of the other choice.
    for name in sorted(given.keys() - batches.keys(), key=lambda name: type(given[name]) is int):
        other = {"a": given["b"], "b": given["a"]}.get(name)
        other_dtype = getattr(other, "dtype", np.dtype(float if type(other) is float else bool))
        given[name] = operators.as_operand(given[name], other_dtype, name)
    operands, ragged = list(given.values()), tuple(name in batches for name in given)
    operators.check_rows(jnp.where, operands, ragged)
    return slotwise.elementwise(jnp.where, ragged, operands, levels)


@op(cost=1, moves=True)
def _broadcast(like: Ragged, x: PerSequence[Array]) -> PerSlot[Array]:
    return segment_reduce.broadcast(x, like.offsets, like.capacity)


def broadcast(x: Values | Ragged[Any], like: Ragged[V]) -> Ragged[V]:
    """Copies row `i` of `x` to every slot of sequence `i`: the transpose of `sum`.

    Args:
        x: `[B, ...]`. For nested `like`, a row for each innermost sequence, as `sum` returns.
        like: The batch whose offsets and capacity the result takes.

    Example:
        >>> r = js.from_list([[1.0, 3.0], [5.0]])
        >>> r - js.broadcast(js.mean(r), r)
        Ragged([[-1., 1.], [0.]], dtype=float32, capacity=3)
    """
    values, own_levels = unpack(like, "like")
    x, levels = unpacking.one_per_sequence(x, own_levels, "x")
    source, batch = coerce.as_array(x, "x"), len(levels[-1]) - 1
    if source.shape[:1] != (batch,):
        raise ValueError(
            f"x must have one row for each of the {batch} sequences, got shape {source.shape}."
        )
    return _broadcast(offsets_only(levels, len(values)), source)
