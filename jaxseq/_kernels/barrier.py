"""Making XLA compute a value once.

XLA copies a cheap computation into every kernel that reads its result, and the copies can round
differently: one keeps excess precision or fuses a multiply and an add, and another does not. Then
`x == max(x)` holds nowhere, and `x - max(x)` is not zero at the maximum. So an op that reads a
value twice, and compares or subtracts the readings, pins it first.
"""

from typing import Any

from jax import Array, lax

from jaxseq._base import platform
from jaxseq._base.transforms import custom_jvp
from jaxseq._kernels.cpu.barrier import stored


@platform.kernel(cpu=stored)
def _barrier(x: Array) -> Any:
    return lax.optimization_barrier(x)


@custom_jvp
def pinned(x: Array) -> Array:
    """`x`, with the same bits for every reader. An `x` that is in memory already is not copied."""
    with platform.force(None):  # Which barrier holds depends on the compiler that really runs.
        result: Array = _barrier(x)
    return result


pinned.defjvp(lambda primals, tangents: (pinned(*primals), tangents[0]))
