"""An optimization barrier, which makes XLA compute a value once.

XLA duplicates a cheap producer into every fusion that reads it, and the copies can round
differently: one keeps excess precision or uses a fused multiply-add, and another does not. Then
`x == max(x)` holds nowhere, and `x - max(x)` is not zero at the maximum. So an op that reads a
value twice, and compares or subtracts the two, materializes it first.
"""

from typing import Any

from jax import Array, lax

from jaxseq._base.tracing import platform
from jaxseq._base.tracing.transforms import custom_jvp
from jaxseq._kernels.barrier import cpu


@platform.kernel(cpu=cpu.loop_barrier)
def _barrier(x: Array) -> Any:
    return lax.optimization_barrier(x)


@custom_jvp
def materialize(x: Array) -> Array:
    """`x`, with the same bits for every reader. An `x` that is in memory already is not copied."""
    with platform.force(None):  # Which barrier holds depends on the compiler that really runs.
        result: Array = _barrier(x)
    return result


materialize.defjvp(lambda primals, tangents: (materialize(*primals), tangents[0]))


def materialize_if_large(x: Array, readers: Array) -> Array:
    """For speed alone, where `x` would be computed again for each element of `readers`."""
    return materialize(x) if readers.size >= cpu.LARGE else x
