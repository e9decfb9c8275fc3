"""The operands that Python's operators accept beside a `Ragged`."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks, coerce, dtypes
from jaxseq._core import slotwise
from jaxseq._kernels.offsets import Levels

_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


def is_operand(x: Any) -> bool:
    return isinstance(x, int | float | complex | np.generic | np.ndarray | jax.Array | list | tuple)


@functools.cache
def cast_to(dtype: np.dtype) -> Callable[[Array], Array]:
    return lambda x: x.astype(dtype)


@functools.cache
def _power(exponent: int) -> Callable[[Array], Array]:
    return lambda x: x**exponent


@functools.cache
def _constant(answer: bool) -> Callable[[Array], Array]:
    return lambda x: jnp.full(x.shape, answer)


def _check_rows(op: Any, operands: Sequence[Any], ragged: tuple[bool, ...]) -> None:
    rows = [np.shape(x)[has_slots:] for x, has_slots in zip(operands, ragged, strict=True)]
    if op is operator.matmul:
        if not all(rows) or rows[0][-1] != rows[1][-min(2, len(rows[1]))]:
            raise ValueError(f"@ works slot by slot, and cannot multiply {rows[0]} by {rows[1]}.")
        return
    fits = all(a == b or 1 in (a, b) for a, b in zip(rows[0][::-1], rows[-1][::-1], strict=False))
    if not fits or max(map(len, rows)) > max(len(rows[i]) for i in range(len(rows)) if ragged[i]):
        raise ValueError(
            f"Operators work slot by slot, and the trailing shapes {rows[0]} and {rows[-1]} do not "
            "match. For one value per sequence use broadcast(x, r); for one per slot, "
            "r.with_values(x)."
        )


def apply(op: Any, operands: list[Any], ragged: tuple[bool, ...], levels: Levels) -> Array:
    """Checks the operands, which are flat values where `ragged`, and applies `op` to them."""
    values = operands[ragged.index(True)]
    if not all(ragged):
        at = ragged.index(False)
        other = operands[at]
        if type(other) is int and op is operator.pow and at == 1:
            # A static exponent is exact, and smooth at zero and negative bases.
            power = _power(checks.as_int32(other, "The exponent"))
            return slotwise.elementwise(power, (True,), [values], levels)
        if type(other) is int and (dtypes.is_inexact(values.dtype) or op is operator.truediv):
            operands[at] = float(other)
        elif type(other) is int:
            dtype = dtypes.canonical(int) if values.dtype == bool else values.dtype
            low, high = dtypes.limits(dtype)
            if op in _COMPARISONS and not low <= other <= high:  # One answer for all values.
                answer = _constant(op(other, 0) if at == 0 else op(0, other))
                return slotwise.elementwise(answer, (True,), [values], levels)
            exact = coerce.cast_exactly(coerce.as_numpy(other, "The operand"), dtype, "The operand")
            operands[at] = other if values.dtype == bool else exact
        elif type(other) not in (bool, float, complex):  # Python scalars stay weakly typed.
            operands[at] = coerce.as_array(other, "The operand")
    _check_rows(op, operands, ragged)
    if op is operator.matmul:
        return slotwise.matmul(ragged, operands, levels)
    return slotwise.elementwise(op, ragged, operands, levels)
