"""Attention by JAX's splash kernel for a TPU, on the packed buffer with segment ids.

The kernel walks a static band of blocks, as wide as `max_length`. Its tables say which of those
to compute, and they are data, so the blocks that share no sequence are struck out on each call.

A block holds several sequences, and `0 * NaN` in its products would cross the mask. So the kernel
sees only finite numbers, and a sequence that had any other gets NaN afterwards.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import dtypes
from jaxseq._base.indexing import iota, take_rows, where_rows
from jaxseq._base.tracing import foreign
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged
from jaxseq._core.roles import PerSlot, Shared
from jaxseq._kernels.blockwise.schedule import power_of_two
from jaxseq._kernels.blockwise.tiles import Window
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.segment.segment_reduce import count

_LANES, _MAX_BLOCK = 128, 512  # Of a TPU's vector; and the edge of a block, in slots.
_MAX_MAGNITUDE = 2.0**56  # The product of two larger rows could overflow float32.


def limits(qkv: Sequence[Array]) -> dict[str, Any]:
    """What the kernel needs, and whether the call lacks it."""
    return {"has no float64": dtypes.promote_to_float(*qkv) == np.float64}


def _prune(info: Any, first: Array, last: Array) -> Any:
    """Keeps the blocks from `first` to `last` in each line of one of the kernel's tables.

    `data_next` is the block that a step of the grid loads. A step that is struck out gets that of
    its neighbor, and so loads nothing. These tables are not public. Without them the band remains.
    """
    if getattr(info, "data_next", None) is None or getattr(info, "block_mask", None) is None:
        return info
    wanted = info.data_next.astype(jnp.int32)
    kept = jnp.clip(wanted, first, last)
    block_mask = jnp.where(kept == wanted, info.block_mask, 0)
    return info._replace(block_mask=block_mask, data_next=kept.astype(info.data_next.dtype))


def make_kernel(offsets: Array, slots: int, heads: int, block: int, band: Window) -> Any:
    """For `slots` that fill whole blocks."""
    # It takes a second to import, and few users need it.
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    mask = splash.MultiHeadMask([splash.LocalMask((slots, slots), band, 0)] * heads)
    sizes = splash.BlockSizes(block, block, block, block, block, block, block, block)
    kernel = splash.make_splash_mha_single_device(mask, block_sizes=sizes)
    # Each block reaches from the start of its first sequence to the end of its last. One in the
    # tail keeps only itself, without which its softmax would divide by zero.
    own = iota(slots // block)
    ends = own * block, jnp.minimum(own * block + block, offsets[-1]) - 1
    first_id, last_id = (jnp.searchsorted(offsets, x, "right", method="compare_all") for x in ends)
    is_used = ends[0] < offsets[-1]
    first = jnp.where(is_used, take_rows(offsets, first_id - 1) // block, own)
    last = jnp.where(is_used, (take_rows(offsets, last_id) - 1) // block, own)
    # Invalid offsets must not send the kernel outside its operands.
    first, last = jnp.clip(first, 0, own), jnp.clip(last, own, len(own) - 1)
    for name, shape in [("fwd", (1, -1, 1)), ("dq", (1, -1, 1)), ("dkv", (1, 1, -1))]:
        if info := getattr(kernel, f"{name}_mask_info", None):
            setattr(
                kernel, f"{name}_mask_info", _prune(info, first.reshape(shape), last.reshape(shape))
            )
    return functools.partial(
        kernel, segment_ids=splash.SegmentIds(*[offset_math.segment_ids(offsets, slots)] * 2)
    )


def _exceeds_range(arrays: Sequence[Array], offsets: Array) -> Array:
    """`[N]`: the slots of each sequence that has a number which the kernel must not see."""
    is_bad = jnp.stack([(~(jnp.abs(x) < _MAX_MAGNITUDE)).any((1, 2)) for x in arrays]).any(0)
    return offset_math.expand(count(is_bad, offsets), offsets, len(is_bad)) > 0


def _masked(x: Array, is_excluded: Array, offsets: Array, fill: float = 0) -> Array:
    return offset_math.mask_tail(where_rows(~is_excluded, x, fill), offsets)


def _forward(
    qkv: Sequence[Array], offsets: Array, is_training: bool, *, block: int, band: Window
) -> Any:
    (capacity, heads, _), size = qkv[0].shape, qkv[2].shape[2]

    def run(*qkv: Array) -> Array:
        def padded(x: Array) -> Array:
            widths = [
                (0, -capacity % block),
                (0, 0),
                (0, -x.shape[2] % _LANES if x.size else _LANES),
            ]
            return jnp.pad(x, widths).swapaxes(0, 1)

        kernel = make_kernel(offsets, capacity + -capacity % block, heads, block, band)
        out: Array = kernel(*map(padded, qkv))
        return out.swapaxes(0, 1)[:capacity, :, :size]

    is_excluded = _exceeds_range(qkv, offsets)
    clean = [_masked(x, is_excluded, offsets) for x in qkv]
    out, pull = jax.vjp(run, *clean) if is_training else (run(*clean), None)
    return _masked(out, is_excluded, offsets, np.nan), (pull, is_excluded, offsets)


def _backward(residuals: Any, cotangent: Array) -> list[Array]:
    pull, is_excluded, offsets = residuals
    is_excluded |= _exceeds_range([cotangent], offsets)
    gradients = pull(_masked(cotangent, is_excluded, offsets))
    return [_masked(x, is_excluded, offsets, np.nan) for x in gradients]


@op
def _prepare(
    q: Ragged, k: PerSlot[Array], v: PerSlot[Array], scale: Shared[Array]
) -> Shared[list[Array]]:
    """q, k and v as `[N, heads, features]`, with q scaled. A TPU has no float16."""
    is_narrow = dtypes.promote(q.values, k, v) == jnp.bfloat16
    scaled = offset_math.mask_tail(q.values, q.offsets).astype(scale.dtype) * scale
    qkv = [x.astype(jnp.bfloat16 if is_narrow else jnp.float32) for x in (scaled, k, v)]
    return [x if x.ndim == 3 else x[:, None] for x in qkv]


@op
def _finish(q: Ragged, out: Shared[Array], *, dtype: np.dtype) -> PerSlot[Array]:
    return (out if q.values.ndim == 3 else out[:, 0]).astype(dtype)


def attend(q: Ragged, k: Array, v: Array, max_length: int, window: Window, scale: Array) -> Ragged:
    """`k` and `v` have the offsets of `q`."""
    longest = max(min(max_length, q.capacity), 1)
    band = Window(*(longest - 1 if side is None else min(side, longest - 1) for side in window))
    # A block at a sequence's edge is partly masked, so a sequence of the mean length spans two.
    block = max(power_of_two(min(q.capacity / len(q), longest) / 2, _MAX_BLOCK), _LANES)
    forward = functools.partial(_forward, block=block, band=band)
    kernel = foreign.Kernel("splash", forward, _backward, needs="a TPU")
    out = foreign.call(kernel, _prepare(q, k, v, scale), q.offsets)
    result: Ragged = _finish(q, out, dtype=dtypes.promote_to_float(q.values, k, v))
    return result
