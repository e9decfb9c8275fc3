"""Convolution along each sequence."""

from typing import Any

from jax import Array, lax

from jaxseq._base import checks, coerce, dtypes
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import where_rows
from jaxseq._core import nesting
from jaxseq._core.ragged import Ragged, V, unpack
from jaxseq._kernels import neighbours
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels.convolution import convolve


@nesting.per_slot
def _conv1d(x: Array, offsets: Array, kernel: Array, *, start: int, precision: Any) -> Array:
    dtype = dtypes.promote(x, kernel)
    x, kernel = (dtypes.widen(a.astype(dtype)) for a in (x, kernel))
    total = convolve(x, kernel, neighbours.reach(offsets, len(x)), start, precision)
    return where_rows(offset_math.used(offsets, len(x)), total.astype(dtype))


def conv1d(
    r: Ragged[V], kernel: Values, *, start: int | None = None, precision: lax.PrecisionLike = None
) -> Ragged[V]:
    """`out[t] = sum(x[t + start + j] @ kernel[j])`, with zeros beyond the ends of the sequence.

    Args:
        r: Values `[N, D]`.
        kernel: `[K, D, F]`, not flipped.
        start: Where the kernel begins, relative to `t`. Defaults to `-(K // 2)`; `1 - K` is causal.
        precision: Of the matrix products.

    Returns:
        Values `[N, F]` with the same offsets.

    Example:
        >>> js.conv1d(js.from_list([[[1.0], [2.0], [3.0]], [[4.0]]]), jnp.ones((3, 1, 1)))
        Ragged([[[3.], [6.], [5.]], [[4.]]], dtype=float32, capacity=4)
    """
    values, levels = unpack(r, "r")
    kernel = coerce.as_array(kernel, "kernel")
    if values.ndim != 2 or kernel.ndim != 3 or kernel.shape[1] != values.shape[1]:
        raise ValueError(
            f"conv1d needs values [N, D] and a kernel [K, D, F], got {values.shape} and "
            f"{kernel.shape}."
        )
    start = checks.as_start(-(len(kernel) // 2) if start is None else start, len(kernel))
    return _conv1d(values, levels, kernel, start=start, precision=precision)
