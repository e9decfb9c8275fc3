"""Choosing the top k, of each row of an array or of each sequence."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import dtypes, platform
from jaxseq._base.indexing import each_feature, take_rows
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels import runs
from jaxseq._kernels.barrier import pinned
from jaxseq._kernels.cpu import segment_top_k as cpu_segments
from jaxseq._kernels.cpu import top_k as cpu
from jaxseq._kernels.gather_scatter import gather_along
from jaxseq._kernels.order import bits_of, order_key
from jaxseq._kernels.sort import sorted_slots


def as_ranked(x: Array, largest: bool) -> Array:
    """`x` in its own dtype, which may have a fast `lax.top_k`, such that this ranks it our way.

    XLA orders floats by sign and magnitude, so it gets one zero. Its small-k kernel for a GPU
    misorders a NaN whose sign is set, so it gets none of those.
    """
    if not dtypes.is_inexact(x.dtype):
        return x if largest else ~x
    if x.dtype.itemsize == 1:  # 8-bit floats differ in how they spell inf and NaN.
        x = x.astype(jnp.bfloat16)
    signed = bits_of(x).dtype
    infinity, nan = (int(np.asarray(y, x.dtype).view(signed)) for y in (np.inf, np.nan))
    # To rank NaN last it becomes -inf, and every number moves up by one representable value.
    key = order_key(x) if largest else 1 - order_key(x)
    magnitude = jnp.where(key > infinity, nan, abs(key)).astype(signed)
    bits = jnp.where(key < 0, magnitude | np.iinfo(signed).min, magnitude)
    return lax.bitcast_convert_type(bits, x.dtype)


@platform.kernel(cpu=cpu.best_of_rows)
def _best_of_rows(rows: Array, *, k: int, largest: bool) -> Array:
    return lax.top_k(as_ranked(rows, largest), k)[1]


def along_axis(x: Array, k: int, largest: bool, axis: int) -> tuple[Array, Array]:
    """Values and indices, for a `k` that is at most the length of `axis`."""
    moved = jnp.moveaxis(x, axis, -1)
    shape = (*moved.shape[:-1], k)
    if 0 in shape:
        values, index = moved[..., :k], jnp.zeros(shape, jnp.int32)
    else:
        rows = pinned(moved.reshape(-1, moved.shape[-1]))
        index = _best_of_rows(lax.stop_gradient(rows), k=k, largest=largest)
        values, index = gather_along(rows, index, 1).reshape(shape), index.reshape(shape)
    return jnp.moveaxis(values, -1, axis), jnp.moveaxis(index, -1, axis)


@platform.kernel(cpu=cpu_segments.best_slots)
def _best_slots(keys: Array, offsets: Array, cuts: Array, *, k: int, capacity: int) -> Array:
    return take_rows(sorted_slots(~keys, offsets), runs.sources(offsets[:-1], cuts, capacity))


def of_sequences(x: Array, offsets: Array, k: int, largest: bool) -> tuple[Array, Array]:
    """The slots of each sequence's top k, in order (-1 in the tail), and their offsets.

    `x` must be `pinned`.
    """
    k, batch = min(k, len(x)), len(offsets) - 1
    capacity = min(len(x), batch * k)
    cuts = offset_math.count_before(jnp.clip(offset_math.lengths(offsets), 0, k))
    keys = order_key(x, flip=not largest)
    if capacity == 0 or x.size == 0:
        slots = jnp.zeros((capacity, *x.shape[1:]), jnp.int32)
    else:
        slots = each_feature(lambda x: _best_slots(x, offsets, cuts, k=k, capacity=capacity), keys)
    return offset_math.without_tail(slots, cuts, -1), cuts
