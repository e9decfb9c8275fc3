"""Offset arithmetic on CPU, where a scatter and `jnp.cumsum` each cost more than a plain loop."""

import jax.numpy as jnp
from jax import Array

from jaxseq._base import platform
from jaxseq._base.indexing import iota
from jaxseq._kernels.cpu import serial

_FEW = 16  # Work on this many sequences fuses into one kernel.


def _is_tiny(offsets: Array, *, capacity: int) -> bool:
    """Whether comparing every slot with every offset, which compiles fastest, takes no time."""
    return len(offsets) <= _FEW + 1 and capacity <= 64


@platform.only_if(lambda counts: len(counts) > _FEW)
def running_count(counts: Array) -> Array:
    return serial.running_sum(counts)


@platform.only_if(_is_tiny)
def ids_by_comparing(offsets: Array, *, capacity: int) -> Array:
    return (offsets[None, 1:] <= iota(capacity)[:, None]).sum(1, jnp.int32)


@platform.only_if(lambda offsets, capacity: not _is_tiny(offsets, capacity=capacity))
def ids_by_filling(offsets: Array, *, capacity: int) -> Array:
    with_tail = jnp.pad(offsets, (0, 1), constant_values=capacity)
    return serial.expand(iota(len(offsets)), with_tail, capacity)


def _can_fill(x: Array, offsets: Array, *, capacity: int) -> bool:
    scalars = x.ndim == 1 and len(x) > 0 and x.dtype.itemsize in (4, 8)
    return scalars and not _is_tiny(offsets, capacity=capacity)


@platform.only_if(_can_fill)
def expand(x: Array, offsets: Array, *, capacity: int) -> Array:
    return serial.expand(x, offsets, capacity)
