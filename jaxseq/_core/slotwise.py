"""Slot-by-slot computation in which the tail cannot reach a result or a gradient."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import unsqueeze_to, where_rows
from jaxseq._base.jaxprs import callables, hazards, resize
from jaxseq._base.jaxprs.callables import TracedFunction
from jaxseq._base.tracing.transforms import PyTree
from jaxseq._core import bucketing
from jaxseq._core.bucketing import Offsets, Rows
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.offsets.offset_math import Levels
from jaxseq._kernels.offsets.tail import fill_tail, freeze_if_unused


@bucketing.jit()
def _apply(program: TracedFunction, xs: Sequence[Array], levels: Levels) -> PyTree:
    used = offset_math.in_use(offset_math.innermost(levels), len(xs[0]))
    result = freeze_if_unused(program, used)(*(fill_tail(x, used) for x in xs))
    return validity.mark_slots(jax.tree.map(lambda y: where_rows(used, y), result), levels)


def apply(fn: Callable[..., PyTree], xs: Sequence[Array], levels: Levels) -> PyTree:
    """Runs a user's function of whole `[N, ...]` arrays."""
    callables.initialize(fn, *xs)
    program, xs = callables.trace(fn, tuple(xs), levels)
    shapes = [y.shape for y in jax.tree.leaves(program.out_types)]
    if not shapes or any(shape[:1] != (len(xs[0]),) for shape in shapes):
        got = f"shape {' and '.join(map(str, shapes))}" if shapes else "no array"
        raise ValueError(
            f"fn must return arrays with a row for each of the {len(xs[0])} slots, got {got}. "
            "To reduce sequences, use pool."
        )
    slots = len(xs[0])
    hazards.refuse_mixing(program, slots)
    if bucketing.applies(program, Rows(xs), Offsets(levels)):
        padded = resize.with_rows(program, xs, bucketing.bucket(slots))
        if padded is not None:
            return _apply(padded, Rows(xs), Offsets(levels), trim_to=(slots,))
    return _apply.exact(program, xs, levels)


def _broadcast(operand: Array, shape: tuple[int, ...]) -> Array:
    """Broadcasts such that the gradient of half precision is summed in float32."""
    if jax.typeof(operand).weak_type:
        return jnp.broadcast_to(operand, shape)
    return jnp.broadcast_to(dtypes.widen(operand), shape).astype(operand.dtype)


@bucketing.jit("op", "ragged")
def _elementwise(
    op: Callable[..., Array], ragged: tuple[bool, ...], operands: Sequence[Array], levels: Levels
) -> Any:
    pairs = list(zip(operands, ragged, strict=True))
    capacity = len(operands[ragged.index(True)])
    row = jnp.broadcast_shapes(*(x.shape[has_slots:] for x, has_slots in pairs))
    used = offset_math.in_use(offset_math.innermost(levels), capacity)

    def prepare(x: Array, has_slots: bool) -> Array:
        if has_slots:
            x = jnp.expand_dims(x, range(1, 2 + len(row) - x.ndim))
        # Selected here and in the result, so that no derivative in the tail reaches a gradient.
        x = _broadcast(x, (capacity, *row))
        return jnp.where(unsqueeze_to(used, x.ndim), x, lax.full_like(x, 1, shape=()))

    result = op(*(prepare(*pair) for pair in pairs))
    return validity.mark_slots(jax.tree.map(lambda y: where_rows(used, y), result), levels)


@bucketing.jit("op", "ragged")
def _matmul(op: Any, ragged: tuple[bool, ...], operands: Sequence[Array], levels: Levels) -> Array:
    """Multiplies matrices or vectors slot by slot."""
    used = offset_math.in_use(offset_math.innermost(levels), len(operands[ragged.index(True)]))
    pairs = zip(operands, ragged, strict=True)
    operands = [where_rows(used, x) if has_slots else x for x, has_slots in pairs]
    axes = [0 if has_slots else None for has_slots in ragged]
    return validity.mark_slots(where_rows(used, jax.vmap(jnp.matmul, axes)(*operands)), levels)


def elementwise(
    op: Callable[..., Any], ragged: tuple[bool, ...], operands: Sequence[Any], levels: Levels
) -> Any:
    """Applies an operator to operands that are `[N, ...]` where `ragged`, else one row."""
    marked = [Rows(x) if has_slots else x for x, has_slots in zip(operands, ragged, strict=True)]
    compiled = _matmul if op is operator.matmul else _elementwise
    slots = len(operands[ragged.index(True)])
    return compiled(op, ragged, marked, Offsets(levels), trim_to=(slots,))
