"""Sorting on CPU, where XLA sorts one operand three times as fast as two. So all are packed.

Packed keys are distinct, but a stable sort is still the faster: on long rows, up to twice.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base.indexing import any_true, iota, take_rows
from jaxseq._base.tracing import loops, platform
from jaxseq._kernels.offsets import offset_math

# XLA sorts rows on all cores, and one of this length stays in cache.
_ROW, _OVERLAP = 2**16, 2**13

_for_int32 = platform.only_if(lambda keys, *_: keys.dtype == jnp.int32)


@_for_int32
def sort_with_indices(keys: Array) -> tuple[Array, Array]:
    """Sorts the int64 `key * 2**32 + index` along the last axis."""
    with jax.enable_x64(True):
        indices = lax.broadcasted_iota(jnp.int64, keys.shape, keys.ndim - 1)
        packed = lax.sort((keys.astype(jnp.int64) << 32) | indices)
        return (packed >> 32).astype(jnp.int32), packed.astype(jnp.int32)


@_for_int32
def segment_argsort(keys: Array, offsets: Array) -> Array:
    """Sorts the int64 `(start - 2**30) * 2**33 + unsigned key * span + position`.

    `span` is the length, rounded up to a power of two. So the last two terms stay below
    `length * 2**33`, and sequences do not overlap. The tail counts as one more sequence. A large
    buffer is sorted as overlapping rows, if each sequence ends within the row in which it starts.
    """
    size = len(keys)
    with_tail = jnp.pad(jnp.minimum(offsets, size), (0, 1), constant_values=size)
    starts = offset_math.expand(with_tail[:-1], with_tail, size)
    log2_spans = 32 - lax.clz(jnp.diff(with_tail) - 1)
    bits = offset_math.expand(log2_spans, with_tail, size)

    def pack(*operands: Array) -> Array:
        key, start, shift, slot = (x.astype(jnp.int64) for x in operands)
        return ((start - 2**30) << 33) + ((key + 2**31) << shift) + (slot - start)

    def unpack(packed: Array) -> Array:
        position_mask = ~(np.int32(-1) << bits)
        return starts + (packed.astype(jnp.int32) & position_mask)

    def whole() -> Array:
        return unpack(lax.sort(pack(keys, starts, bits, iota(size))))

    def by_rows() -> Array:
        slots = iota(-(-size // _ROW))[:, None] * _ROW + iota(_ROW + _OVERLAP)[None]
        packed = pack(*take_rows((keys, starts, bits), slots), slots)
        rows = lax.sort(jnp.where(slots < size, packed, np.iinfo(np.int64).max))
        own_row = starts // _ROW  # Each row before it adds its overlap to the flat index.
        found = unpack(take_rows(rows.ravel(), iota(size) + own_row * _OVERLAP))
        return jnp.where(iota(size) < offsets[-1], found, iota(size))  # The tail may not fit.

    too_long = offsets[:-1] % _ROW + jnp.diff(offsets) > _ROW + _OVERLAP
    with jax.enable_x64(True):
        if not 2 * _ROW <= size <= 2**30:  # With the overlaps, more would overflow int32.
            return whole()
        return loops.cond(any_true(too_long), whole, by_rows)
