"""Sliding windows that stop at the ends of each sequence."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._core import checks, dtypes, nesting, rows
from jaxseq._core import offsets as offset_math
from jaxseq._core.arrays import iota, where_rows
from jaxseq._core.checks import Values
from jaxseq._core.ragged import Ragged, unpack
from jaxseq._core.transforms import vary_like


def _reach(offsets: Array, capacity: int) -> tuple[Array, Array]:
    """How many slots of its own sequence each slot has before it, and from itself on."""
    after = offset_math.expand(offsets[1:], offsets, capacity) - iota(capacity)
    used = offset_math.used(offsets, capacity)
    return offset_math.positions(offsets, capacity), where_rows(used, after)


def _neighbours(reach: tuple[Array, Array], step: Array) -> Array:
    """The slot `step` away in the same sequence, or -1."""
    before, after = reach
    return jnp.where((step >= -before) & (step < after), iota(len(before)) + step, -1)


def _steps(start: Any, size: int) -> Array:
    steps = checks.as_int(start, "start") + np.arange(size)
    return checks.as_indices(steps, "start")


@nesting.per_slot
def _windows(x: Array, offsets: Array, steps: Array, fill: Array) -> Array:
    source = jax.vmap(_neighbours, (None, 0), 1)(_reach(offsets, len(x)), steps)
    found = where_rows(source >= 0, rows.gather(x, source), fill)
    return where_rows(offset_math.used(offsets, len(x)), found)


def windows(r: Ragged, size: int, *, start: int = 0, fill: Values = 0) -> Ragged:
    """Gives each position `t` the elements `t + start` to `t + start + size - 1` of its sequence.

    Args:
        r: Values `[N, ...]`.
        size: The window's length.
        start: Where the window begins, relative to `t`. May be negative.
        fill: Stands in beyond the ends of the sequence: a scalar or one row.

    Returns:
        Values `[N, size, ...]` with the same offsets.

    Example:
        >>> js.windows(js.from_list([[1, 2, 3], [4]]), 2)
        Ragged([[[1, 2], [2, 3], [3, 0]], [[4, 0]]], dtype=int32, capacity=4)
    """
    values, levels = unpack(r, "r")
    size = checks.as_size(size, "size", minimum=1)
    checks.check_size(len(values) * size, "capacity * size")
    fill = checks.as_fill(fill, values.dtype, "fill", values.shape[1:])
    return _windows(values, levels, _steps(start, size), fill)


@nesting.per_slot
def _conv1d(x: Array, offsets: Array, kernel: Array, steps: Array, *, precision: Any) -> Array:
    dtype = dtypes.promote(x, kernel)
    x, kernel = vary_like(tuple(dtypes.widen(a.astype(dtype)) for a in (x, kernel)), offsets)
    reach = _reach(offsets, len(x))

    @jax.checkpoint  # One tap at a time, so memory does not grow with K.
    def add_tap(total: Array, tap: tuple[Array, Array]) -> tuple[Array, None]:
        shifted = rows.gather(x, _neighbours(reach, tap[1]), unique=True)
        return total + jnp.dot(shifted, tap[0], precision=precision), None

    total = vary_like(jnp.zeros((len(x), kernel.shape[2]), x.dtype), x)
    total, _ = lax.scan(add_tap, total, (kernel, steps))
    return where_rows(offset_math.used(offsets, len(x)), total.astype(dtype))


def conv1d(
    r: Ragged, kernel: Values, *, start: int | None = None, precision: lax.PrecisionLike = None
) -> Ragged:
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
    kernel = checks.as_array(kernel, "kernel")
    if values.ndim != 2 or kernel.ndim != 3 or kernel.shape[1] != values.shape[1]:
        raise ValueError(
            f"conv1d needs values [N, D] and a kernel [K, D, F], got {values.shape} and "
            f"{kernel.shape}."
        )
    steps = _steps(-(len(kernel) // 2) if start is None else start, len(kernel))
    return _conv1d(values, levels, kernel, steps, precision=precision)
