"""Slot-by-slot computation in which the tail cannot reach a result or a gradient."""

import math
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import per_row, where_rows
from jaxseq._base.transforms import PyTree, jit, varying_axes
from jaxseq._core import callables, dataflow
from jaxseq._core.callables import Program
from jaxseq._kernels import offsets, validity
from jaxseq._kernels.offsets import Levels

_INSTEAD = {
    "product": "Within each sequence use js.attention, js.gram or js.matmul.",
    "sort": "Within each sequence use js.sort, js.argsort, js.top_k or js.quantile.",
    "scan": "Within each sequence use js.cumsum, js.associative_scan or js.scan.",
    "convolution": "Within each sequence use js.conv1d.",
    "sliding reduction": "Within each sequence use js.windows.",
    "Fourier transform": "Cut frames with js.windows, and transform their own axis.",
    "reduction": (
        "Within each sequence use js.softmax, or js.sum, js.mean, js.max and the like with "
        "js.broadcast. For BatchNorm take the statistics outside, with where=r.mask[:, None]. To "
        "reduce the features of each slot, pass axis=-1."
    ),
    "reversal or shift": (
        "Within each sequence use js.reverse, js.shift, js.windows or js.associative_scan, or "
        "js.first with js.broadcast."
    ),
}
"""For each way of mixing slots, what to use. Of several, the first here is reported."""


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

    return cast(Program, jax.tree.map(gate, program))


def _refuse_mixing(program: Program, xs: Sequence[Array]) -> None:
    """Raises if the trace shows that a slot's result depends on another slot."""
    own = dataflow.Rows("slots")
    inputs = [*([] for _ in program.weights), *([own] for _ in xs)]
    facts = set().union(*dataflow.follow(program.code.jaxpr, inputs, len(xs[0]))) - {own}
    if not facts:
        return
    events = {x.event for x in facts if isinstance(x, dataflow.Mark)}
    event = next((event for event in _INSTEAD if event in events), "reversal or shift")
    raise ValueError(
        f"fn must treat slots independently, but it has a {event} along the slot axis (axis 0), "
        f"which would mix the sequences with each other and with the tail. {_INSTEAD[event]}"
    )


@jit()
def _apply(program: Program, xs: Sequence[Array], levels: Levels) -> PyTree:
    if len(xs[0]) > 1:
        _refuse_mixing(program, xs)  # Here, so that it runs once for each distinct function.
    used = offsets.used(offsets.innermost(levels), len(xs[0]))
    result = freeze_if_unused(program, used)(*(fill_tail(x, used) for x in xs))
    return validity.mark_slots(jax.tree.map(lambda y: where_rows(used, y), result), levels)


def apply(fn: Callable[..., PyTree], xs: Sequence[Array], levels: Levels) -> PyTree:
    """Runs a user's function of whole `[N, ...]` arrays."""
    callables.initialise(fn, *xs)
    program, xs = callables.trace(fn, tuple(xs), levels)
    shapes = [y.shape for y in jax.tree.leaves(program.out_types)]
    if not shapes or any(shape[:1] != (len(xs[0]),) for shape in shapes):
        got = f"shape {' and '.join(map(str, shapes))}" if shapes else "no array"
        raise ValueError(
            f"fn must return arrays with a row for each of the {len(xs[0])} slots, got {got}. "
            "To reduce sequences, use pool."
        )
    return _apply(program, xs, levels)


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

    return validity.mark_slots(where_rows(used, op(*(prepare(*pair) for pair in pairs))), levels)


@jit(0)
def matmul(ragged: tuple[bool, ...], operands: Sequence[Array], levels: Levels) -> Array:
    """Multiplies matrices or vectors slot by slot."""
    used = offsets.used(offsets.innermost(levels), len(operands[ragged.index(True)]))
    pairs = zip(operands, ragged, strict=True)
    operands = [where_rows(used, x) if has_slots else x for x, has_slots in pairs]
    axes = [0 if has_slots else None for has_slots in ragged]
    return validity.mark_slots(where_rows(used, jax.vmap(jnp.matmul, axes)(*operands)), levels)
