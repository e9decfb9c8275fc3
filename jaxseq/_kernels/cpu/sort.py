"""Sorting on CPU, where XLA sorts one operand five times as fast as two. So all go in one int64."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import platform
from jaxseq._base.indexing import iota, put_rows, take_rows
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels.cpu import serial

_DIGIT = 13  # The most bits that one pass of the radix sort takes.
_for_int32 = platform.only_if(lambda keys, *_: keys.dtype == jnp.int32)


@_for_int32
def with_places(keys: Array) -> tuple[Array, Array]:
    """Works along the last axis."""
    with jax.enable_x64(True):
        places = lax.broadcasted_iota(jnp.int64, keys.shape, keys.ndim - 1)
        packed = lax.sort((keys.astype(jnp.int64) << 32) | places, is_stable=False)
        return (packed >> 32).astype(jnp.int32), packed.astype(jnp.int32)


@_for_int32
def sorted_slots(keys: Array, offsets: Array) -> Array:
    """Packs sequence, key and position.

    A sequence of length L has the range of L * 2**32 numbers from its start * 2**32 on, which
    `key * L + position` fills. The tail counts as one more sequence.
    """
    size = len(keys)
    cuts = jnp.pad(jnp.minimum(offsets, size), (0, 1), constant_values=size)
    ids = offset_math.segment_ids(offsets, size)
    starts, lengths = take_rows(cuts, ids), jnp.maximum(take_rows(jnp.diff(cuts), ids), 1)
    with jax.enable_x64(True):
        base, length = starts.astype(jnp.int64) << 32, lengths.astype(jnp.int64)
        place = (iota(size) - starts).astype(jnp.int64)
        packed = base + (keys.astype(jnp.int64) + 2**31) * length + place
        return starts + lax.rem(lax.sort(packed, is_stable=False) - base, length).astype(jnp.int32)


@platform.only_if(lambda keys, size: len(keys) >= 2**13)
def by_digits(keys: Array, *, size: int) -> tuple[Array, Array]:
    """A radix sort, which is three times as fast, and takes 0.15 s longer to compile."""
    passes = -(-max(size.bit_length(), 1) // _DIGIT)
    bits, origin = -(-size.bit_length() // passes), iota(len(keys))
    for shift in range(passes):
        places = serial.ranks((keys >> shift * bits) & (2**bits - 1), 2**bits)
        keys, origin = (put_rows(x, places, x, unique=True) for x in (keys, origin))
    return keys, origin
