"""Top-k: of dense rows by `lax.top_k`, and of sequences by a segmented sort."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import take_rows, vmap_features
from jaxseq._base.tracing import platform
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.rearrange import ranges
from jaxseq._kernels.scatter.gather_scatter import gather_along
from jaxseq._kernels.sort.order import bits_of, order_key
from jaxseq._kernels.sort.stable import segment_argsort
from jaxseq._kernels.top_k.cpu import rows as cpu_rows
from jaxseq._kernels.top_k.cpu import sequences as cpu_sequences


def top_k_keys(x: Array, largest: bool) -> Array:
    """Keys that `lax.top_k` ranks as `order_key` does, but in a dtype for which it may be fast.

    XLA orders floats by sign and magnitude, so the keys have one zero. Its small-k kernel for a
    GPU misorders a NaN whose sign is set, so they have none of those.
    """
    if not dtypes.is_inexact(x.dtype):
        return x if largest else ~x
    if x.dtype.itemsize == 1:  # 8-bit floats differ in how they encode inf and NaN.
        x = x.astype(jnp.bfloat16)
    signed = bits_of(x).dtype
    infinity, nan = (int(np.asarray(y, x.dtype).view(signed)) for y in (np.inf, np.nan))
    # To rank NaN last it becomes -inf, and every number moves up by one representable value.
    key = order_key(x) if largest else 1 - order_key(x)
    # Back from two's complement to sign and magnitude.
    magnitude = jnp.where(key > infinity, nan, abs(key)).astype(signed)
    bits = jnp.where(key < 0, magnitude | np.iinfo(signed).min, magnitude)
    return lax.bitcast_convert_type(bits, x.dtype)


@platform.kernel(cpu=cpu_rows.top_k_indices)
def _top_k_indices(rows: Array, *, k: int, largest: bool) -> Array:
    return lax.top_k(top_k_keys(rows, largest), k)[1]


def dense_top_k(x: Array, k: int, largest: bool, axis: int) -> tuple[Array, Array]:
    """Values and indices, for a `k` that is at most the length of `axis`."""
    moved = jnp.moveaxis(x, axis, -1)
    shape = (*moved.shape[:-1], k)
    if 0 in shape:
        values, index = moved[..., :k], jnp.zeros(shape, jnp.int32)
    else:
        rows = materialize(moved.reshape(-1, moved.shape[-1]))
        index = _top_k_indices(lax.stop_gradient(rows), k=k, largest=largest)
        values = gather_along(rows, index, 1).reshape(shape)
        index = index.reshape(shape)
    return jnp.moveaxis(values, -1, axis), jnp.moveaxis(index, -1, axis)


@platform.kernel(cpu=cpu_sequences.top_k_slots)
def _top_k_slots(
    keys: Array, offsets: Array, result_offsets: Array, *, k: int, capacity: int
) -> Array:
    descending = segment_argsort(~keys, offsets)  # Unlike `-`, `~` cannot overflow.
    return take_rows(descending, ranges.source_slots(offsets[:-1], result_offsets, capacity))


def segment_top_k(x: Array, offsets: Array, k: int, largest: bool) -> tuple[Array, Array]:
    """The slots of each sequence's top k, in order (-1 in the tail), and their offsets.

    `x` must be materialized.
    """
    k, batch = min(k, len(x)), len(offsets) - 1
    capacity = min(len(x), batch * k)
    result_offsets = offset_math.prefix_sums(jnp.clip(offset_math.lengths(offsets), 0, k))
    keys = order_key(x, flip=not largest)
    if capacity == 0 or x.size == 0:
        slots = jnp.zeros((capacity, *x.shape[1:]), jnp.int32)
    else:
        slots = vmap_features(
            lambda x: _top_k_slots(x, offsets, result_offsets, k=k, capacity=capacity), keys
        )
    return offset_math.mask_tail(slots, result_offsets, -1), result_offsets
