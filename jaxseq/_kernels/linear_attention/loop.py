"""Linear attention on ragged batches: one loop over the chunks of all sequences in turn.

Each sequence is cut into chunks from its own start, so no product mixes two of them. There are at
most N / C + B chunks, and the loop always takes that many steps: an accelerator never waits for the
host, and JAX differentiates it. The state restarts at each sequence's first chunk.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxseq._base.indexing import ceil_div, from_blocks, iota, max_blocks, take_rows, where_rows
from jaxseq._base.tracing import loops, platform
from jaxseq._kernels.linear_attention import chunk
from jaxseq._kernels.linear_attention.chunk import Rows
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.rearrange import ranges
from jaxseq._kernels.scatter.gather_scatter import gather


class Inputs(NamedTuple):
    q: Array  # [N, G, D].
    k: Array
    v: Array  # [N, G, R, E].
    log_decay: Array  # [N, G, R], in the dtype of the state.
    beta: Array | None


class _Restart(NamedTuple):
    """Whether each chunk is its sequence's first, and the state that it then starts from."""

    is_first: Array
    state: Array | None  # None for zeros.

    def of(self, carried: Array) -> Array:
        return jnp.where(self.is_first, 0 if self.state is None else self.state, carried)


class _Device(NamedTuple):
    scan: Callable[[Rows, _Restart, Array, Any], tuple[Array, Array]]
    """Gives the state after each chunk, and its outputs."""
    max_chunk: int
    step_cost: int  # What a step costs beside its rows, counted in rows.


def _scan_states(rows: Rows, restarts: _Restart, zeros: Array, precision: Any) -> Any:
    """Only the states are computed in the loop. All else is batched over the chunks."""

    def step(carried: Array, x: tuple[chunk.Terms, _Restart]) -> Any:
        terms, restart = x
        state = restart.of(carried)
        after, u = chunk.advance(terms, state, precision)
        return after, (after, state, u)

    terms = jax.vmap(functools.partial(chunk.prepare, precision=precision))(rows)
    _, (after, before, u) = loops.scan(step, zeros, (terms, restarts))
    return after, jax.vmap(functools.partial(chunk.outputs, precision=precision))(terms, before, u)


def _scan_whole_chunks(rows: Rows, restarts: _Restart, zeros: Array, precision: Any) -> Any:
    """On a CPU a chunk stays in cache, and computing it again is faster than storing its terms."""

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(carried: Array, x: tuple[Rows, _Restart]) -> Any:
        terms, state = chunk.prepare(x[0], precision), x[1].of(carried)
        after, u = chunk.advance(terms, state, precision)
        return after, (after, chunk.outputs(terms, state, u, precision))

    return loops.scan(step, zeros, (rows, restarts))[1]


def _chunk_size(mean_length: float, device: _Device) -> int:
    """The power of two that minimizes (N / C + B) (step_cost + C)."""
    ideal = min(math.sqrt(device.step_cost * mean_length), mean_length, device.max_chunk)
    return 1 << round(math.log2(max(ideal, 1)))


def _run(
    inputs: Inputs, init: Array | None, offsets: Array, precision: Any, device: _Device
) -> tuple[Array, Array]:
    capacity, batch = len(inputs.q), len(offsets) - 1
    size = _chunk_size(capacity / batch, device)
    count = max_blocks(capacity, batch, size)
    starts, lengths = ranges.readable(offsets, capacity)
    chunk_offsets = offset_math.prefix_sums(ceil_div(lengths, size))
    ids = offset_math.segment_ids(chunk_offsets, count)  # Each chunk's sequence; B if it is unused.
    index = iota(count) - take_rows(chunk_offsets, ids)  # Within that sequence.
    positions = index[:, None] * size + iota(size)[None]
    is_real = (positions < take_rows(lengths, ids)[:, None]) & (ids < batch)[:, None]
    slots = jnp.where(is_real, take_rows(starts, ids)[:, None] + positions, -1)

    x = jax.tree.map(lambda x: gather(x, slots, repeats=1), inputs)
    rows = Rows(x.q, x.k, x.v, *chunk.cumulative_log_decay(x.log_decay, 1), x.beta)
    first_states = (
        None if init is None else gather(init, where_rows(index == 0, ids, -1), repeats=1)
    )
    (_, groups, heads, values), keys = inputs.v.shape, inputs.k.shape[2]
    zeros = jnp.zeros((groups, heads, keys, values), x.log_decay.dtype)
    states, out = device.scan(rows, _Restart(index == 0, first_states), zeros, precision)

    final = gather(states, where_rows(lengths > 0, chunk_offsets[1:] - 1, -1), repeats=1)
    sources = ranges.source_slots(chunk_offsets[:-1] * size, offsets, capacity)
    out = gather(from_blocks(out), sources, repeats=1)
    return final if init is None else where_rows(lengths > 0, final, init), out


on_cpu = functools.partial(_run, device=_Device(_scan_whole_chunks, max_chunk=32, step_cost=4))
_on_accelerator = functools.partial(_run, device=_Device(_scan_states, max_chunk=64, step_cost=16))
run = platform.traced_kernel(cpu=on_cpu)(_on_accelerator)
"""`(inputs, init, offsets, precision)` to the final states `[B, G, R, D, E]`, and the outputs.

The outputs are shaped like v, and not yet scaled. There must be a sequence, and a slot.
"""
