"""Slot-by-slot computation in which the tail cannot reach a result or a gradient."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._core import dtypes, offsets
from jaxseq._core.arrays import per_row, where_rows
from jaxseq._core.program import Program
from jaxseq._core.transforms import jit, varying_axes

Levels = Sequence[Array]


def fill_tail(x: Array, used: Array) -> Array:
    """Replaces the tail by the first slot, on which the caller's function is known to be fine.

    No constant would do: a zero gradient times an infinite derivative there is NaN.
    """
    if len(x) == 0 or not dtypes.is_numeric(x.dtype):
        return x
    # With no slot in use: distinct values in (0, 1), where few functions are singular.
    spare = np.linspace(0.25, 0.75, math.prod(x.shape[1:])).reshape(x.shape[1:])
    filler = jnp.where(used[0], lax.stop_gradient(x[0]), spare.astype(x.dtype))
    return where_rows(used, x, filler)


def freeze_if_unused(program: Program, used: Array) -> Program:
    """Cuts the gradient to the weights when no slot is in use, whatever the filler did."""
    if len(used) == 0:
        return program

    def gate(weight: Array) -> Array:
        # Selecting on a per-device flag would change the type of a replicated weight.
        if dtypes.is_inexact(weight.dtype) and varying_axes(used) <= varying_axes(weight):
            return jnp.where(used[0], weight, lax.stop_gradient(weight))
        return weight

    return jax.tree.map(gate, program)  # type: ignore[no-any-return]


@jit()
def apply(program: Program, x: Array, levels: Levels) -> Array:
    """Runs a function of the whole `[N, ...]` array."""
    used = offsets.used(offsets.innermost(levels), len(x))
    return where_rows(used, freeze_if_unused(program, used)(fill_tail(x, used)))


def _repeat(operand: Array, shape: tuple[int, ...]) -> Array:
    """Broadcasts such that the gradient of half precision is summed in float32."""
    if jax.typeof(operand).weak_type:
        return jnp.broadcast_to(operand, shape)
    return jnp.broadcast_to(dtypes.widen(operand), shape).astype(operand.dtype)


@jit(0, 1)
def elementwise(
    op: Callable[..., Array], ragged: tuple[bool, ...], operands: Sequence[Array], levels: Levels
) -> Array:
    """Applies an operator to operands that are `[N, ...]` where `ragged`, else one row."""
    pairs = list(zip(operands, ragged, strict=True))
    capacity = len(operands[ragged.index(True)])
    row = jnp.broadcast_shapes(*(x.shape[has_slots:] for x, has_slots in pairs))
    used = offsets.used(offsets.innermost(levels), capacity)

    def prepare(x: Array, has_slots: bool) -> Array:
        if has_slots:
            x = jnp.expand_dims(x, range(1, 2 + len(row) - x.ndim))
        # Every operator is smooth where all its operands are 1.
        x = _repeat(x, (capacity, *row))
        return jnp.where(per_row(used, x.ndim), x, lax.full_like(x, 1, shape=()))

    return where_rows(used, op(*(prepare(*pair) for pair in pairs)))


@jit(0)
def matmul(ragged: tuple[bool, ...], operands: Sequence[Array], levels: Levels) -> Array:
    """Multiplies matrices or vectors slot by slot."""
    used = offsets.used(offsets.innermost(levels), len(operands[ragged.index(True)]))
    pairs = zip(operands, ragged, strict=True)
    operands = [where_rows(used, x) if has_slots else x for x, has_slots in pairs]
    axes = [0 if has_slots else None for has_slots in ragged]
    return where_rows(used, jax.vmap(jnp.matmul, axes)(*operands))
