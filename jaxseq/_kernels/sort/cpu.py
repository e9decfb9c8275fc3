"""Sorting on CPU, where XLA sorts one operand three times as fast as two. So all are packed.

Packed keys are distinct, but a stable sort is still the faster: on long rows, up to twice.
"""

import functools
from typing import NamedTuple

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


class _Fields(NamedTuple):
    """For each slot: its key, where its sequence starts, and the bits of a position in that."""

    keys: Array
    starts: Array
    bits: Array


def _pack(fields: _Fields, slots: Array) -> Array:
    """The int64 `(start - 2**30) * 2**33 + unsigned key * 2**bits + position`.

    `2**bits` is under twice the length, so the last two terms stay below `length * 2**33`, and
    sequences do not overlap. A start has 31 bits, and is centered to fit the signed result.
    """
    key, start, bits, slot = (x.astype(jnp.int64) for x in (*fields, slots))
    return ((start - 2**30) << 33) + ((key + 2**31) << bits) + (slot - start)


def _unpack(packed: Array, fields: _Fields) -> Array:
    """The slots. Sorting keeps each in its sequence, so the unsorted `fields` still apply."""
    position_mask = ~(np.int32(-1) << fields.bits)
    return fields.starts + (packed.astype(jnp.int32) & position_mask)


def _argsort_whole(fields: _Fields) -> Array:
    return _unpack(lax.sort(_pack(fields, iota(len(fields.keys)))), fields)


def _argsort_by_rows(fields: _Fields, offsets: Array) -> Array:
    """Sorts overlapping rows of the buffer, and reads each sequence from the row where it starts.

    Each sequence must end within that row.
    """
    size = len(fields.keys)
    slots = iota(-(-size // _ROW))[:, None] * _ROW + iota(_ROW + _OVERLAP)[None]
    packed = _pack(take_rows(fields, slots), slots)
    rows = lax.sort(jnp.where(slots < size, packed, np.iinfo(np.int64).max))
    own_row = fields.starts // _ROW  # Each row before it adds its overlap to the flat index.
    found = _unpack(take_rows(rows.ravel(), iota(size) + own_row * _OVERLAP), fields)
    return jnp.where(iota(size) < offsets[-1], found, iota(size))  # The tail may not fit.


@_for_int32
def segment_argsort(keys: Array, offsets: Array) -> Array:
    """Sorts sequence, key and position as one int64. The tail counts as one more sequence."""
    size = len(keys)
    with_tail = jnp.pad(jnp.minimum(offsets, size), (0, 1), constant_values=size)
    starts = offset_math.expand(with_tail[:-1], with_tail, size)
    bits = 32 - lax.clz(jnp.diff(with_tail) - 1)  # ceil(log2(length))
    fields = _Fields(keys, starts, offset_math.expand(bits, with_tail, size))
    too_long = offsets[:-1] % _ROW + jnp.diff(offsets) > _ROW + _OVERLAP
    whole = functools.partial(_argsort_whole, fields)
    by_rows = functools.partial(_argsort_by_rows, fields, offsets)
    with jax.enable_x64(True):
        if not 2 * _ROW <= size <= 2**30:  # With the overlaps, more would overflow int32.
            return whole()
        return loops.cond(any_true(too_long), whole, by_rows)
