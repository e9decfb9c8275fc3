"""The operands that Python's operators accept beside a `Ragged`."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks, coerce, dtypes, host_arrays, narrowing
from jaxseq._core import slotwise
from jaxseq._core.ragged import Ragged, is_batch, unpack_together
from jaxseq._kernels.offsets.offset_math import Levels
from jaxseq._kernels.sort import order

COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


def _is_operand(x: Any) -> bool:
    return isinstance(x, int | float | complex | np.generic | np.ndarray | jax.Array | list | tuple)


@functools.cache
def _cast_to(dtype: np.dtype) -> Callable[[Array], Array]:
    return lambda x: x.astype(dtype)


@functools.cache
def _power(exponent: int) -> Callable[[Array], Array]:
    return lambda x: x**exponent


@functools.cache
def _constant(result: bool) -> Callable[[Array], Array]:
    return lambda x: jnp.full(x.shape, result)


@functools.cache
def _exact_comparison(compare: Callable[[Array, int], Array]) -> Callable[[Array, Array], Array]:
    return lambda a, b: compare(order.difference(a, b), 0)


def _as_threshold(number: float, compare: Any, is_left: bool) -> float:
    """An int that compares with integers as `number` does, or NaN if none may equal it."""
    if not math.isfinite(number):
        return float(number)
    if compare in (operator.eq, operator.ne):
        return int(number) if number.is_integer() else math.nan
    rounds_up = (compare in (operator.lt, operator.ge)) != is_left
    return math.ceil(number) if rounds_up else math.floor(number)


def check_rows(op: Any, operands: Sequence[Any], ragged: tuple[bool, ...]) -> None:
    rows = [np.shape(x)[has_slots:] for x, has_slots in zip(operands, ragged, strict=True)]
    if op is operator.matmul:
        if not all(rows) or rows[0][-1] != rows[1][-min(2, len(rows[1]))]:
            raise ValueError(f"@ works slot by slot, and cannot multiply {rows[0]} by {rows[1]}.")
        return
    columns = itertools.zip_longest(*(row[::-1] for row in rows), fillvalue=1)
    fits = all(len({1, *extents}) <= 2 for extents in columns)
    if not fits or max(map(len, rows)) > max(len(rows[i]) for i in range(len(rows)) if ragged[i]):
        raise ValueError(
            f"Operators work slot by slot, and the trailing shapes {' and '.join(map(str, rows))} "
            "do not match. For one value per sequence use broadcast(x, r); for one per slot, "
            "r.with_values(x)."
        )


def as_operand(x: Any, other_dtype: np.dtype, name: str) -> Any:
    """Checks an operand without slots, which is combined with values of `other_dtype`."""
    if type(x) is int and dtypes.is_inexact(other_dtype):
        return float(x)
    if type(x) is int:
        dtype = dtypes.canonical(int) if other_dtype.kind == "b" else other_dtype
        exact = narrowing.cast_exactly(host_arrays.as_numpy(x, name), dtype, name)
        return x if -(2**31) <= x < 2**31 or other_dtype.kind == "b" else exact
    # Python scalars stay weakly typed.
    return x if type(x) in (bool, float, complex) else coerce.as_array(x, name)


def _apply(op: Any, operands: list[Any], ragged: tuple[bool, ...], levels: Levels) -> Any:
    """Checks the operands, which are flat values where `ragged`, and applies `op` to them."""
    values = operands[ragged.index(True)]
    if not all(ragged):
        at = ragged.index(False)
        other = operands[at]
        if op in COMPARISONS and isinstance(other, float) and values.dtype.kind in "iu":
            other = _as_threshold(other, op, at == 0)
        if type(other) is int and op is operator.pow and at == 1:
            # A static exponent is exact, and smooth at zero and negative bases.
            power = _power(checks.as_int32(other, "The exponent"))
            return slotwise.elementwise(power, (True,), [values], levels)
        if type(other) is int and op in COMPARISONS:
            low, high = dtypes.limits(
                dtypes.canonical(int) if values.dtype == bool else values.dtype
            )
            if not low <= other <= high:  # One answer for all values.
                result = _constant(op(other, 0) if at == 0 else op(0, other))
                return slotwise.elementwise(result, (True,), [values], levels)
        other_dtype = np.dtype(float) if op is operator.truediv else values.dtype
        if not (op is jnp.ldexp and at == 1):  # Its exponent stays an integer.
            operands[at] = as_operand(other, other_dtype, "The operand")
    check_rows(op, operands, ragged)
    if op in COMPARISONS and order.is_mixed(*map(jnp.result_type, operands)):
        op = _exact_comparison(op)
    return slotwise.elementwise(op, ragged, operands, levels)


def operate(op: Any, *operands: Any) -> Any:
    """Applies an elementwise function to batches, and to one operand without slots."""
    if not all(is_batch(x) or _is_operand(x) for x in operands):
        return NotImplemented
    batches = list(filter(is_batch, operands))
    values, levels = unpack_together(batches, ["The operand", "the other"][: len(batches)])
    flat = [values.pop(0) if is_batch(x) else x for x in operands]
    return _apply(op, flat, tuple(map(is_batch, operands)), levels)


def astype(r: Ragged[Any], dtype: Any) -> Any:
    return operate(_cast_to(narrowing.as_dtype(dtype)), r)
