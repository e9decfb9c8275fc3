"""The recurrent loop on CPU, where a lane that idles costs as much as one that works."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import dtypes, loops
from jaxseq._base.indexing import paste_rows, put_rows, row_at, row_count, row_size, take_rows
from jaxseq._kernels.cpu import lanes
from jaxseq._kernels.cpu.barrier import stored

Cell = Callable[[Any, Any], tuple[Any, Any]]

_HEAVY = 64  # From this many numbers in a carry and an input on, vector code pays.
# XLA shares a gather from this many bytes on among threads, however few rows it reads.
_THREADED_BYTES, _FEW_LANES = 2**17, 8


def _read(tree: Any, index: Array) -> Any:
    def read(x: Array) -> Array:
        if len(index) > _FEW_LANES or x.size * x.dtype.itemsize < _THREADED_BYTES:
            return take_rows(x, index)
        return jnp.stack([row_at(x, i) for i in index])

    return jax.tree.map(read, tree)


def _write(tree: Any, index: Array, rows: Any) -> Any:
    """Sets `rows`, dropping those past the end."""

    def write(x: Array, rows: Array) -> Array:
        if len(index) > 1:
            return put_rows(x, index, rows)
        # Without a scatter, XLA compiles the loop of a light cell as a whole.
        at = jnp.minimum(index[0], len(x) - 1)
        row = lax.select(index[0] < len(x), rows[0], row_at(x, at))
        return paste_rows(x, row[None], at)

    return jax.tree.map(write, tree, rows)


def _sweep(cell: Cell, xs: Any, plan: lanes.Plan, phase: lanes.Phase, state: Any) -> Any:
    """Runs one phase on the table of carries and the result buffers."""
    # A gather that is fused into the cell makes that scalar code.
    apart = phase.width > 1 and row_size((state[0], xs)) >= _HEAVY

    def fetch(carries: Any, time: Array) -> Any:
        """Unless it is stored, a carry is read right after the write, or XLA copies the table."""
        return None if apart else _read(carries, plan.work(phase, time)[0])

    def step(time: Array, state: Any) -> Any:
        (carries, buffers), carry = state
        sequences, slots = plan.work(phase, time)
        x = _read(xs, slots)
        carry, y = cell(*stored((_read(carries, sequences), x))) if apart else cell(carry, x)
        carries = _write(carries, sequences, carry)
        return (carries, _write(buffers, slots, y)), fetch(carries, time + 1)

    return loops.repeat(phase.steps, step, (state, fetch(state[0], jnp.int32(0))))[0]


def _widen(tree: Any) -> Any:
    """XLA would convert a whole half-precision buffer in every step."""
    return jax.tree.map(lambda x: dtypes.widen(x) if dtypes.is_numeric(x.dtype) else x, tree)


def _cast_like(tree: Any, like: Any) -> Any:
    return jax.tree.map(lambda x, y: x if x.dtype == y.dtype else x.astype(y.dtype), tree, like)


def in_wrapped_lanes(
    cell: Cell, init: Any, buffers: Any, xs: Any, offsets: Array, reverse: bool
) -> Any:
    plan = lanes.plan(offsets, row_count(xs), row_size((init, xs)), reverse)

    def widened(*operands: Any) -> Any:
        return _widen(cell(*_cast_like(operands, (init, xs))))

    state, inputs = _widen(((init, buffers), xs))
    for phase in plan.phases:
        state = _sweep(widened, inputs, plan, phase, state)
    return _cast_like(state, (init, buffers))
