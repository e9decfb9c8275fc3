"""When a CPU kernel may be a plain loop, which XLA compiles to one native function."""

import os

import jax
from jax import Array

WIDE_LOOPS = jax.__version_info__ >= (0, 12)
"""Whether XLA compiles a loop over rows of any width. Before, a step had to touch under 1 KB."""

NARROW_ROW = 48
"""LLVM unrolls a loop over up to this many numbers into scalar code, unless it is masked."""

# A loop runs on one core. Beyond this many, large buffers are left to kernels that use them all.
_MAX_CORES = 4
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Up to this many elements, an operand that has to be written to memory first stays in cache.
_CACHED = 2**20


def suits(elements: int, stored: bool = True) -> bool:
    """Whether to loop over an operand of this size, which is in memory anyway if `stored`."""
    return WIDE_LOOPS and (elements <= _CACHED or (stored and _CORES <= _MAX_CORES))


def is_stored(x: Array) -> bool:
    """Whether `x` is known to be in memory: it is concrete, or an argument of a jitted function.

    Only speed depends on this. A tracer's `parent` is the equation that computes it, and the
    tracers of other transformations have none.
    """
    return not isinstance(x, jax.core.Tracer) or getattr(x, "parent", True) is None
