"""The loop behind every recurrence. It is never differentiated: see `derivatives`.

    carry[i], y[slot] = cell(carry[i], x[slot]), for the slots of sequence i in turn.

Each sequence has a lane, and a step runs the cell on all lanes. The number of steps is data, and an
accelerator waits for the host whenever it checks that. So an iteration unrolls several steps, with
one gather of their inputs and one scatter of their outputs. If there are too many lanes, the
sequences are bucketed by length.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import (
    batched_like,
    from_blocks,
    iota,
    pad_rows,
    put_rows,
    row_count,
    row_size,
    take_rows,
    to_blocks,
)
from jaxseq._base.tracing import loops, platform
from jaxseq._base.tracing.transforms import max_over_vmap, vary_like
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.recurrence import tpu
from jaxseq._kernels.recurrence.cpu import loop as cpu
from jaxseq._kernels.sort.stable import sort_with_indices

Cell = Callable[[Any, Any], tuple[Any, Any]]

_UNROLL = 8
# A step has up to this many lanes, or more while they hold no more than this many numbers.
_MIN_LANES, _STEP_ELEMENTS = 1024, 2**20


def _run_lanes(
    cell: Cell, init: Any, buffers: Any, xs: Any, starts: Array, lengths: Array, reverse: bool
) -> Any:
    """Runs one lane for each of `starts`. Returns the final carries, and the filled buffers."""

    def step(carry: Any, inputs: tuple[Any, Array]) -> Any:
        x, is_active = inputs

        def keep_if_done(new: Array, old: Array) -> Array:
            return lax.select(lax.broadcast_in_dim(is_active, new.shape, [0]), new, old)

        new, y = cell(carry, x)
        return jax.tree.map(keep_if_done, new, carry), y

    def iteration(number: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
        carry, buffers = state
        times = number * _UNROLL + iota(_UNROLL)[:, None]
        is_active = times < lengths[None]  # [_UNROLL, lanes]
        times = jnp.minimum(times, lengths[None] - 1)  # A lane that is done rereads its last slot.
        slots = starts[None] + (lengths[None] - 1 - times if reverse else times)
        carry, results = loops.scan(step, carry, (take_rows(xs, slots), is_active), unroll=True)
        targets = jnp.where(is_active, slots, -1)
        return carry, jax.tree.map(
            lambda buffer, rows: put_rows(buffer, targets, rows, unique=True), buffers, results
        )

    iterations = -(-max_over_vmap(lengths.max()) // _UNROLL)
    return loops.fori_loop(iterations, iteration, (init, buffers))


def _run_buckets(
    cell: Cell, init: Any, buffers: Any, xs: Any, offsets: Array, reverse: bool
) -> Any:
    """`_run_lanes` on sequences of similar length at a time, so that few lanes idle."""
    starts, lengths, batch = offsets[:-1], offset_math.lengths(offsets), len(offsets) - 1
    buckets = -(-batch // max(_MIN_LANES, _STEP_ELEMENTS // max(row_size((init, xs)), 1)))
    if buckets == 1:
        return _run_lanes(cell, init, buffers, xs, starts, lengths, reverse)

    def run_bucket(buffers: Any, bucket: Any) -> Any:
        init, starts, lengths = bucket
        final, buffers = _run_lanes(cell, init, buffers, xs, starts, lengths, reverse)
        return buffers, final

    width, padding = -(-batch // buckets), -batch % buckets
    lengths, order = sort_with_indices(lengths)
    # The spare lanes are empty, and go in front, with the shortest sequences.
    lengths, order = pad_rows(lengths, padding), pad_rows(order, padding, value=-1)
    lanes = jax.tree.map(
        lambda x: to_blocks(x, width), (*take_rows((init, starts), order), lengths)
    )
    buffers, finals = loops.scan(run_bucket, buffers, lanes)
    finals = jax.tree.map(
        lambda x, y: put_rows(x, order, from_blocks(y), unique=True), init, finals
    )
    return finals, buffers


_variants = {"cpu": cpu.run_packed, "tpu": tpu.with_concatenated_inputs(_run_buckets)}
_run = platform.traced_kernel(**_variants)(_run_buckets)


def run(cell: Cell, init: Any, xs: Any, offsets: Array, reverse: bool) -> tuple[Any, Any]:
    """Returns each sequence's final carry, and each slot's output. The tail is zero."""

    def mapped(x: Array) -> Array:
        return batched_like(x, offsets[0]) if dtypes.is_numeric(x.dtype) else x

    capacity, lanes = row_count(xs), jax.vmap(cell)
    y_types = jax.eval_shape(lambda: lanes(*take_rows((init, xs), iota(1)))[1])
    buffers = jax.tree.map(lambda y: jnp.zeros((capacity, *y.shape[1:]), y.dtype), y_types)
    final, buffers = vary_like((init, buffers), xs, offsets)
    if capacity and len(offsets) > 1:
        final, buffers = jax.tree.map(mapped, (final, buffers))
        final, buffers = _run(lanes, final, buffers, xs, jnp.clip(offsets, 0, capacity), reverse)
    return final, buffers
