"""Choosing between two operands, slot by slot."""

from __future__ import annotations

from typing import Any, overload

import jax.numpy as jnp
import numpy as np

from jaxseq._base.coerce import Values
from jaxseq._core import operators, slotwise
from jaxseq._core.ragged import (
    Ragged,
    V,
    unpack_together,
)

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
