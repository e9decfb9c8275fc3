"""Sorting on CPU, where XLA sorts one operand five times as fast as two. So all are packed."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base.indexing import iota, take_rows
from jaxseq._base.tracing import platform
from jaxseq._kernels.offsets import offset_math

_for_int32 = platform.only_if(lambda keys, *_: keys.dtype == jnp.int32)


@_for_int32
def sort_with_indices(keys: Array) -> tuple[Array, Array]:
    """Sorts the int64 `key * 2**32 + index` along the last axis."""
    with jax.enable_x64(True):
        indices = lax.broadcasted_iota(jnp.int64, keys.shape, keys.ndim - 1)
        packed = lax.sort((keys.astype(jnp.int64) << 32) | indices, is_stable=False)
        return (packed >> 32).astype(jnp.int32), packed.astype(jnp.int32)


@_for_int32
def segment_argsort(keys: Array, offsets: Array) -> Array:
    """Sorts the int64 `start * 2**32 + unsigned key * length + position`.

    The last two terms stay below `length * 2**32`, so sequences do not overlap. The tail counts as
    one more sequence.
    """
    size = len(keys)
    with_tail = jnp.pad(jnp.minimum(offsets, size), (0, 1), constant_values=size)
    ids = offset_math.segment_ids(offsets, size)
    starts = take_rows(with_tail, ids)
    lengths = jnp.maximum(take_rows(jnp.diff(with_tail), ids), 1)
    with jax.enable_x64(True):
        base, length = starts.astype(jnp.int64) << 32, lengths.astype(jnp.int64)
        position = (iota(size) - starts).astype(jnp.int64)
        packed = base + (keys.astype(jnp.int64) + 2**31) * length + position
        sorted_positions = lax.rem(lax.sort(packed, is_stable=False) - base, length)
        return starts + sorted_positions.astype(jnp.int32)
