"""The recurrent loop on CPU, where a lane that idles costs as much as one that works."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import get_row, put_rows, row_count, row_size, set_rows, take_rows
from jaxseq._base.tracing import loops
from jaxseq._kernels.barrier.cpu import loop_barrier
from jaxseq._kernels.recurrence.cpu import schedule

Cell = Callable[[Any, Any], tuple[Any, Any]]

_VECTORIZE_FROM = 64  # From this many numbers in a carry and an input on, vector code pays.
# XLA multithreads a gather from an array of this many bytes, however few rows it reads.
_THREADED_BYTES, _FEW_LANES = 2**17, 8


class _State(NamedTuple):
    """A sequence changes lanes, so its carry lives in a table between steps."""

    carries: Any  # [B, ...].
    outputs: Any  # [N, ...].


def _read(tree: Any, index: Array) -> Any:
    def read(x: Array) -> Array:
        if len(index) > _FEW_LANES or x.size * x.dtype.itemsize < _THREADED_BYTES:
            return take_rows(x, index)
        return jnp.stack([get_row(x, i) for i in index])

    return jax.tree.map(read, tree)


def _write(tree: Any, index: Array, rows: Any) -> Any:
    """Sets `rows`, dropping those past the end."""

    def write(x: Array, rows: Array) -> Array:
        if len(index) > 1:
            return put_rows(x, index, rows)
        # Without a scatter, XLA compiles the loop of a light cell as a whole.
        at = jnp.minimum(index[0], len(x) - 1)
        row = lax.select(index[0] < len(x), rows[0], get_row(x, at))
        return set_rows(x, row[None], at)

    return jax.tree.map(write, tree, rows)


def _run_phase(
    cell: Cell, xs: Any, plan: schedule.Plan, phase: schedule.Phase, state: _State
) -> _State:
    # A gather that is fused into the cell stops it from being vectorized.
    has_barrier = phase.width > 1 and row_size((state.carries, xs)) >= _VECTORIZE_FROM

    def prefetch(carries: Any, time: Array) -> Any:
        """With no barrier, a carry must be read right after the write, or XLA copies the table."""
        if has_barrier:
            return None
        sequences, _ = plan.assignment(phase, time)
        return _read(carries, sequences)

    def step(time: Array, loop_carry: tuple[_State, Any]) -> tuple[_State, Any]:
        (carries, outputs), carry = loop_carry
        sequences, slots = plan.assignment(phase, time)
        x = _read(xs, slots)
        if has_barrier:
            carry, x = loop_barrier((_read(carries, sequences), x))
        carry, y = cell(carry, x)
        carries = _write(carries, sequences, carry)
        return _State(carries, _write(outputs, slots, y)), prefetch(carries, time + 1)

    state, _ = loops.fori_loop(phase.steps, step, (state, prefetch(state.carries, jnp.int32(0))))
    return state


def _widen(tree: Any) -> Any:
    """XLA would convert a whole half-precision buffer in every step."""
    return jax.tree.map(lambda x: dtypes.widen(x) if dtypes.is_numeric(x.dtype) else x, tree)


def _cast_like(tree: Any, like: Any) -> Any:
    return jax.tree.map(lambda x, y: x if x.dtype == y.dtype else x.astype(y.dtype), tree, like)


def run_packed(cell: Cell, init: Any, buffers: Any, xs: Any, offsets: Array, reverse: bool) -> Any:
    """Runs the phases of `schedule` in turn. Returns the final carries, and the filled buffers."""
    plan = schedule.plan(offsets, row_count(xs), row_size((init, xs)), reverse)

    def widened(*operands: Any) -> Any:
        return _widen(cell(*_cast_like(operands, (init, xs))))

    state, inputs = _widen((_State(init, buffers), xs))
    for phase in plan.phases:
        state = _run_phase(widened, inputs, plan, phase, state)
    return _cast_like(tuple(state), (init, buffers))
