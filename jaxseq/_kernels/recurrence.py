"""The loop behind every recurrence. It is never differentiated: see `_recurrent/derivative`.

The number of steps is data, and an accelerator waits for the host each time that it checks it. So
a trip of the loop takes several steps, with one gather of their inputs and one scatter of their
results. Each sequence has a lane. Where that makes too many, they run in groups of similar length.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import dtypes, loops, platform
from jaxseq._base.indexing import (
    from_blocks,
    in_blocks,
    iota,
    mapped_like,
    pad_rows,
    put_rows,
    row_count,
    row_size,
    take_rows,
)
from jaxseq._base.transforms import max_over_vmap, vary_like
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels.cpu import recurrence as cpu
from jaxseq._kernels.sort import with_places
from jaxseq._kernels.tpu import recurrence as tpu

Cell = Callable[[Any, Any], tuple[Any, Any]]

_STEPS = 8  # In each trip.
# A step has up to this many lanes, or more while they hold no more than this many numbers.
_LANES, _ELEMENTS = 1024, 2**20


def _side_by_side(
    cell: Cell, init: Any, buffers: Any, xs: Any, starts: Array, lengths: Array, reverse: bool
) -> Any:
    """Runs one lane for each of `starts`. Returns the final carries, and the filled buffers."""

    def step(carry: Any, inputs: tuple[Any, Array]) -> Any:
        def keep_if_done(new: Array, old: Array) -> Array:
            return lax.select(lax.broadcast_in_dim(inputs[1], new.shape, [0]), new, old)

        new, y = cell(carry, inputs[0])
        return jax.tree.map(keep_if_done, new, carry), y

    def trip(number: Array, state: Any) -> Any:
        times = number * _STEPS + iota(_STEPS)[:, None]
        live, done = times < lengths[None], jnp.minimum(times, lengths[None] - 1)
        slots = starts[None] + (lengths[None] - 1 - done if reverse else done)
        carry, results = loops.scan(step, state[0], (take_rows(xs, slots), live), unroll=True)
        targets = jnp.where(live, slots, -1)
        return carry, jax.tree.map(
            lambda buffer, rows: put_rows(buffer, targets, rows, unique=True), state[1], results
        )

    return loops.repeat(-(-max_over_vmap(lengths.max()) // _STEPS), trip, (init, buffers))


def _in_groups(cell: Cell, init: Any, buffers: Any, xs: Any, offsets: Array, reverse: bool) -> Any:
    starts, lengths, batch = offsets[:-1], offset_math.lengths(offsets), len(offsets) - 1
    groups = -(-batch // max(_LANES, _ELEMENTS // max(row_size((init, xs)), 1)))
    if groups == 1:
        return _side_by_side(cell, init, buffers, xs, starts, lengths, reverse)

    def run_group(buffers: Any, group: Any) -> Any:
        init, starts, lengths = group
        final, buffers = _side_by_side(cell, init, buffers, xs, starts, lengths, reverse)
        return buffers, final

    width, spare = -(-batch // groups), -batch % groups
    lengths, order = with_places(lengths)
    lengths, order = pad_rows(lengths, spare), pad_rows(order, spare, value=-1)
    lanes = jax.tree.map(
        lambda x: in_blocks(x, width), (*take_rows((init, starts), order), lengths)
    )
    buffers, finals = loops.scan(run_group, buffers, lanes)
    finals = jax.tree.map(
        lambda x, y: put_rows(x, order, from_blocks(y), unique=True), init, finals
    )
    return finals, buffers


_variants = {"cpu": cpu.in_wrapped_lanes, "tpu": tpu.with_joined_inputs(_in_groups)}
_run = platform.transparent_kernel(**_variants)(_in_groups)


def run(cell: Cell, init: Any, xs: Any, offsets: Array, reverse: bool) -> tuple[Any, Any]:
    """Returns each sequence's final carry, and each slot's output. The tail is zero."""

    def mapped(x: Array) -> Array:
        return mapped_like(x, offsets[0]) if dtypes.is_numeric(x.dtype) else x

    capacity, lanes = row_count(xs), jax.vmap(cell)
    one = jax.eval_shape(lambda: lanes(*take_rows((init, xs), iota(1)))[1])
    buffers = jax.tree.map(lambda y: jnp.zeros((capacity, *y.shape[1:]), y.dtype), one)
    final, buffers = vary_like((init, buffers), xs, offsets)
    if capacity and len(offsets) > 1:
        final, buffers = jax.tree.map(mapped, (final, buffers))
        final, buffers = _run(lanes, final, buffers, xs, jnp.clip(offsets, 0, capacity), reverse)
    return final, buffers
