"""A roofline estimate of an H100 program's time, from its optimized HLO and its loops' real trips.

A launch takes the longest of its bytes at full bandwidth, its FLOPs at the tensor cores' peak, and
a fixed minimum. Each wait for the host adds a round trip. A real device can only be slower.
"""

import collections
import contextlib
import dataclasses
import inspect
import re
import statistics
import zlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxseq._base.tracing import loops, platform
from tests.accelerators import h100, hlo

BANDWIDTH = 3.35e12
FLOPS = {2: 989e12, 4: 494e12}  # By the operands' width: half precision, and TF32.
LAUNCH, WAIT = 1.5e-6, 10e-6

_SLICES = ("gather", "dynamic-slice", "slice")
_IN_PLACE = {"scatter": -1, "dynamic-update-slice": 1}  # With the place of the updates.


@dataclasses.dataclass(frozen=True)
class Cost:
    bytes: float = 0
    flops: float = 0
    waits: float = 0
    seconds: float = 0

    def __add__(self, other):
        return Cost(*map(sum, zip(vars(self).values(), vars(other).values(), strict=True)))

    def __mul__(self, times):
        return Cost(*(x * times for x in vars(self).values()))


_WAIT = Cost(waits=1, seconds=WAIT)


def roofline(size, flops=0, width=4):
    return Cost(size, flops, 0, max(size / BANDWIDTH, flops / FLOPS[width], LAUNCH))


def _written(op):
    """The share of its result that `op` writes."""
    if op.opcode in _IN_PLACE:
        return op.operands[_IN_PLACE[op.opcode]].size / max(op.size, 1)
    return _written(op.operands[0]) if op.opcode == "bitcast" else 1


def _traffic(launch):
    """Each operand counts once, and only as much of it as the kernel's slices and gathers read."""
    body = launch.calls[0] if launch.opcode in ("fusion", "fusion-start") else [launch]
    root, read = body[-1], collections.defaultdict(float)
    results = root.operands if root.opcode == "tuple" else [root]
    read[root] = 1
    for op in reversed(body):
        for place, operand in enumerate(op.operands):
            share = min(read[op], 1)
            if place == 0 and op.opcode in _SLICES:
                share *= op.size / max(operand.size, 1)
            elif place == 0 and op.opcode in _IN_PLACE:  # An add reads what a write replaces.
                share *= _written(op) * any(len(combiner) > 2 for combiner in op.calls)
            read[operand] += share
    inputs = [op for op in body if op.opcode == "parameter"] or set(launch.operands)
    return sum(op.bytes * min(read[op], 1) for op in inputs) + sum(
        op.bytes * _written(op) for op in results
    )


def launch_cost(launch):
    products = [op for op in hlo.walk([launch]) if op.contracted]
    flops = sum(2 * op.size * op.contracted for op in products)
    width = max((op.operands[0].width for op in products), default=4)
    return roofline(_traffic(launch), flops, width)


def _cost(computation, trips):
    total = Cost()
    for op in computation:
        if op.opcode == "while" and op.trips is None:
            count = trips[re.findall(r"loop\d+", op.text)[-1]]
            total += (_cost(op.body, trips) + _WAIT) * count + _WAIT if count else _WAIT
        elif op.opcode == "while":
            total += _cost(op.body, trips) * op.trips
        elif op.opcode in ("conditional", "call"):
            total += max((_cost(branch, trips) for branch in op.calls), key=lambda x: x.seconds)
            total += _WAIT * (op.opcode == "conditional")
        elif op.is_launch:
            total += launch_cost(op)
    return total


@contextlib.contextmanager
def _each_loop(run):
    """Gives every loop a name that is the same in every trace, and has `run` run it."""

    def repeat(steps, step, carry):
        # The loops of two size classes differ only in their tiles.
        tiles = getattr(inspect.getclosurevars(step).nonlocals.get("lanes"), "shape", None)
        signature = f"{step.__qualname__}{jax.tree.map(jnp.shape, carry)}{tiles}"
        name = f"loop{zlib.crc32(signature.encode())}"
        with jax.named_scope(name):
            return run(name, steps, step, carry)

    jax.clear_caches()
    with mock.patch.object(loops, "fori_loop", repeat):
        yield
    jax.clear_caches()


def _mean_trips(fn, args):
    """Runs a GPU's variant of `fn` on the CPU, with all but its loop bounds as dead code."""
    seen = collections.defaultdict(list)

    def count(name, steps, step, carry):
        jax.debug.callback(lambda steps: seen[name].append(int(steps)), steps)
        lax.fori_loop(0, steps, lambda i, _: (step(i, carry), None)[1], None)
        return carry

    def run():
        filled = jax.tree.map(lambda x: x if isinstance(x, np.ndarray) else jnp.zeros_like(x), args)
        return [x.ravel()[:0] for x in jax.tree.leaves(fn(*filled))]

    with _each_loop(count), platform.force("gpu"):
        jax.block_until_ready(jax.jit(run)())
        jax.effects_barrier()
    return {name: statistics.mean(counts) for name, counts in seen.items()}


def estimate(fn, *args):
    """The cost of one call. `args` hold shapes, and NumPy arrays for what bounds a loop."""
    repeat = loops.fori_loop
    with _each_loop(lambda _, *others: repeat(*others)):
        program, _ = h100.program(fn, *args)
    waits = any(op.waits for op in hlo.walk(program))
    return _cost(program, _mean_trips(fn, args) if waits else {})
