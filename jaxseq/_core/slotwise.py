"""Slot-by-slot computation in which the tail cannot reach a result or a gradient."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import unsqueeze_to, where_rows
from jaxseq._base.jaxprs import callables, hazards
from jaxseq._base.tracing.transforms import PyTree
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, offsets_only, unpack_together
from jaxseq._core.roles import PerSlot, Shared, SlotFunction
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.offsets.offset_math import Levels
from jaxseq._kernels.offsets.tail import fill_tail, freeze_if_unused


def _weak_like(x: Array, like: Any) -> Array:
    return dtypes.weaken(x) if dtypes.is_weak(like) else x


@op(cost=lambda like, xs, fn: fn.trace.work)
def _map(like: Ragged, xs: PerSlot[Sequence[Array]], fn: SlotFunction) -> PerSlot[PyTree]:
    used = offset_math.in_use(like.offsets, like.capacity)
    result = freeze_if_unused(fn, used)(*(_weak_like(fill_tail(x, used), x) for x in xs))
    return jax.tree.map(lambda y, t: _weak_like(where_rows(used, y), t), result, fn.out_types)


def apply(fn: Callable[..., PyTree], batches: Mapping[str, Ragged[Any]]) -> PyTree:
    """Runs a user's function of whole `[N, ...]` arrays on the `batches` of these names."""
    values, levels = unpack_together(list(batches.values()), list(batches))
    callables.initialize(fn, *values)
    program, xs = callables.trace(fn, tuple(values), levels)
    slots, shapes = len(xs[0]), [y.shape for y in jax.tree.leaves(program.out_types)]
    if not shapes or any(shape[:1] != (slots,) for shape in shapes):
        got = f"shape {' and '.join(map(str, shapes))}" if shapes else "no array"
        raise ValueError(
            f"fn must return arrays with a row for each of the {slots} slots, got {got}. "
            "To reduce sequences, use pool."
        )
    hazards.refuse_mixing(program, slots)
    return _map(offsets_only(levels, slots), xs, program)


def _broadcast(operand: Array, shape: tuple[int, ...]) -> Array:
    """Broadcasts such that the gradient of half precision is summed in float32."""
    if dtypes.is_weak(operand):
        return jnp.broadcast_to(operand, shape)
    return jnp.broadcast_to(dtypes.widen(operand), shape).astype(operand.dtype)


# In the next two, each operand is in one of `slots` and `rows`, and the other has None there.
@op(cost=1)
def _elementwise(
    like: Ragged, slots: PerSlot[Any], rows: Shared[Any], *, fn: Callable[..., Any]
) -> PerSlot[PyTree]:
    operands = [jnp.asarray(y)[None] if x is None else x for x, y in zip(slots, rows, strict=True)]
    row = jnp.broadcast_shapes(*(x.shape[1:] for x in operands))
    used = offset_math.in_use(like.offsets, like.capacity)

    def prepare(x: Array) -> Array:
        x = _broadcast(jnp.expand_dims(x, range(1, 2 + len(row) - x.ndim)), (like.capacity, *row))
        # Selected here and in the result, so that no derivative in the tail reaches a gradient.
        return jnp.where(unsqueeze_to(used, x.ndim), x, lax.full_like(x, 1, shape=()))

    return jax.tree.map(lambda y: _weak_like(where_rows(used, y), y), fn(*map(prepare, operands)))


def _products(like: Ragged, slots: Any, rows: Any) -> float:
    return like.capacity * sum(x.size for x in rows if x is not None) / 32


@op(cost=_products)
def _matmul(like: Ragged, slots: PerSlot[Any], rows: Shared[Any]) -> PerSlot[Array]:
    """Multiplies matrices or vectors slot by slot."""
    used = offset_math.in_use(like.offsets, like.capacity)
    pairs = zip(slots, rows, strict=True)
    operands = [y if x is None else _weak_like(where_rows(used, x), x) for x, y in pairs]
    result = jax.vmap(jnp.matmul, [None if x is None else 0 for x in slots])(*operands)
    return _weak_like(where_rows(used, result), result)


def elementwise(
    fn: Callable[..., Any], ragged: tuple[bool, ...], operands: Sequence[Any], levels: Levels
) -> Any:
    """Applies an operator to operands that are `[N, ...]` where `ragged`, else one row."""
    slots = [x if has_slots else None for x, has_slots in zip(operands, ragged, strict=True)]
    rows = [None if has_slots else x for x, has_slots in zip(operands, ragged, strict=True)]
    like = offsets_only(levels, len(operands[ragged.index(True)]))
    if fn is operator.matmul:
        return _matmul(like, slots, rows)
    return _elementwise(like, slots, rows, fn=fn)
