"""Attention by cuDNN's fused kernel, on a padded copy of the batch.

It goes through `jax.nn.dot_product_attention`, and avoids all that differs or is undefined there:

- Its causal mask is aligned top-left, so each query is put in the row of its own position.
- No length is zero. A sequence without queries or keys becomes one row of zeros.
- Padded rows hold zeros. Those of its results and gradients are undefined, and are never read.
- A window comes with `is_causal`, without which JAX passes on only its left side.
- JAX gives a gradient only if the padded lengths are even.

In decoding there are no more queries than sequences. Each query then counts as a sequence, with
just the keys that it may see, and so takes one row and no mask.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks, dtypes
from jaxseq._base.indexing import from_blocks, in_range, iota, put_rows, take_rows, where_rows
from jaxseq._base.tracing import foreign
from jaxseq._base.tracing.transforms import auto_sharded
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged
from jaxseq._core.roles import PerSequence, PerSlot, Shared
from jaxseq._kernels.blockwise.tiles import Window
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.rearrange import ranges
from jaxseq._kernels.rearrange.ranges import Ranges
from jaxseq._kernels.scatter.gather_scatter import gather

_MAX_HEAD = 256  # From Hopper on. JAX refuses more than 128 on older GPUs.
_BLACKWELL, _MAX_BLACKWELL_HEAD = 10, 128  # Its compute capability, and a head size.


def limits(qkv: Sequence[Array], window: Window, scale: Any) -> dict[str, Any]:
    """What the kernel needs, and whether the call lacks it."""
    dtype, factor = dtypes.promote(*qkv), checks.concrete(scale)
    size, _, value_size = (x.shape[-1] for x in qkv)
    return {
        f"needs q, k and v in bfloat16 or float16, got {dtype}": (
            dtype not in (jnp.bfloat16, np.float16)
        ),
        f"needs a head size that is a multiple of 8, up to {_MAX_HEAD}, got {size}": (
            size % 8 or not 0 < size <= _MAX_HEAD
        ),
        f"needs one head size for k and v, got {size} and {value_size}": size != value_size,
        "needs a window of (left, 0), or causal=True beside it": (
            window != Window() and window.right != 0
        ),
        f"needs a scale that is one static, positive number, got {scale!r}": (
            factor is None or factor.ndim or not 0 < factor < math.inf
        ),
    }


class _Layout(NamedTuple):
    """The padded batch, and the mask that cuDNN applies to it."""

    queries: int  # The rows of each sequence.
    keys: int
    window: Window
    is_decoding: bool

    @staticmethod
    def of(q: Ragged, k: Ragged, max_length: int, window: Window) -> "_Layout":
        keys = min(max_length, k.capacity)
        is_decoding = q.capacity <= len(q)
        if is_decoding:
            queries, keys = 1, keys if window.left is None else min(keys, window.left + 1)
        else:
            queries = _even(keys if window.right == 0 else min(max_length, q.capacity))
        checks.check_size(len(q) * max(queries, _even(keys)), "B * max_length")
        return _Layout(queries, _even(keys), window, is_decoding)


def _even(length: int) -> int:
    return max(length + length % 2, 2)


def _gather(x: Array, index: Array, repeats: int) -> Array:
    """Rows of `[N, heads, D]`, whose heads stay sharded as they are."""
    spec = [None] * index.ndim + [jax.typeof(x).sharding.spec[1]]
    return auto_sharded(functools.partial(gather, repeats=repeats), (x, index), spec)


def _each_query(
    queries: Ranges, keys: Ranges, offsets: Array, capacity: int, window: Window
) -> Any:
    """Every slot of the queries as a sequence, and the keys in its window."""
    ids, slots = offset_math.segment_ids(offsets, capacity), iota(capacity)
    queries, keys = take_rows((queries, keys), ids)
    position = slots - queries.starts + keys.lengths - queries.lengths
    first = 0 if window.left is None else jnp.maximum(position - window.left, 0)
    stop = keys.lengths if window.right is None else position + 1
    is_used = offset_math.in_use(offsets, capacity) & (queries.lengths > 0) & (stop > first)
    ones = is_used.astype(np.int32)
    return Ranges(slots, ones), Ranges(keys.starts + first, ones * (stop - first))


@op
def _pad(
    q: Ragged,
    k: Ragged,
    v: PerSlot[Array],
    key_lengths: PerSequence[Array | None],
    *,
    layout: _Layout,
    max_length: int,
) -> Shared[tuple[list[Array], list[Array], Array]]:
    """q, k and v as `[B, rows, heads, D]`, the lengths of q and k, and the slots of q's rows."""
    queries, keys = ranges.readable(q.offsets, q.capacity), ranges.readable(k.offsets, k.capacity)
    counts = keys.lengths if key_lengths is None else jnp.clip(key_lengths, 0, keys.lengths)
    is_active = (queries.lengths > 0) & (counts > 0)
    is_active &= jnp.maximum(queries.lengths, counts) <= max_length
    queries = Ranges(queries.starts, where_rows(is_active, queries.lengths))
    keys = Ranges(keys.starts, where_rows(is_active, counts))
    if layout.is_decoding:
        queries, keys = _each_query(queries, keys, q.offsets, q.capacity, layout.window)
    is_shifted = layout.window.right == 0 and not layout.is_decoding
    first = keys.lengths - queries.lengths if is_shifted else jnp.zeros_like(keys.lengths)

    def slots(sequences: Ranges, rows: Array) -> Array:
        is_real = in_range(rows, sequences.lengths[:, None])
        return jnp.where(is_real, sequences.starts[:, None] + rows, -1)

    def read(x: Array, index: Array) -> Array:
        x = x.astype(dtypes.promote(q.values, k.values, v))
        repeats = q.capacity if layout.is_decoding else 1  # Queries of one sequence share keys.
        return _gather(x if x.ndim == 3 else x[:, None], index, repeats)

    q_slots = slots(queries, iota(layout.queries)[None] - first[:, None])
    k_slots = slots(keys, iota(layout.keys)[None])
    lengths = [jnp.maximum(first + queries.lengths, 1), jnp.maximum(keys.lengths, 1)]
    return [read(q.values, q_slots), read(k.values, k_slots), read(v, k_slots)], lengths, q_slots


@op
def _unpad(q: Ragged, k: Ragged, padded: Shared[Array], slots: Shared[Array]) -> PerSlot[Array]:
    """`k` only makes the result invalid where it is."""
    rows = jnp.full(q.capacity, -1, np.int32)
    rows = put_rows(rows, slots.ravel(), iota(slots.size), unique=True)
    return _gather(from_blocks(padded), rows, repeats=1).reshape(q.values.shape)


def _forward(
    qkv: Sequence[Array], lengths: Any, is_training: bool, *, window: Window, scale: float
) -> Any:
    def run(q: Array, k: Array, v: Array) -> Array:
        rows = q.shape[1]
        return jax.nn.dot_product_attention(
            jnp.pad(q, [(0, 0), (0, rows % 2), (0, 0), (0, 0)]) if is_training else q,
            k,
            v,
            scale=scale,
            is_causal=window.right == 0,
            query_seq_lengths=lengths[0],
            key_value_seq_lengths=lengths[1],
            local_window_size=None if window.left is None else (window.left, 0),
            implementation="cudnn",
        )[:, :rows]

    try:
        if is_training:
            _check_gradient(qkv[0].shape[-1])
        return jax.vjp(run, *qkv) if is_training else (run(*qkv), None)
    except RuntimeError as error:  # JAX's own checks of cuDNN and of the device.
        fix = "Leave implementation out for jaxseq's own kernel."
        if "not detected" in str(error):
            reason = f"needs cuDNN and an NVIDIA GPU, but JAX runs on {jax.default_backend()}."
            fix = "Install jax[cuda13] on such a machine, or leave implementation out."
        else:
            reason = f'cannot run this call: "{error}"'
        raise ValueError(f'implementation="cudnn" {reason} {fix}') from error


def _check_gradient(size: int) -> None:
    """JAX does not check this limit, and cuDNN would fail later with no cause."""
    capability = float(getattr(jax.local_devices()[0], "compute_capability", 0))
    if capability >= _BLACKWELL and size > _MAX_BLACKWELL_HEAD:
        raise NotImplementedError(
            f"On Blackwell a gradient needs a head size up to {_MAX_BLACKWELL_HEAD}, got {size}."
        )


def attend(
    q: Ragged,
    k: Ragged,
    v: Array,
    key_lengths: Array | None,
    max_length: int,
    window: Window,
    scale: Any,
) -> Ragged:
    layout = _Layout.of(q, k, max_length, window)
    qkv, lengths, slots = _pad(q, k, v, key_lengths, layout=layout, max_length=max_length)
    left = None if window.left is None or window.left >= layout.keys - 1 else window.left
    mask = Window() if layout.is_decoding else Window(left, window.right)
    forward = functools.partial(_forward, window=mask, scale=float(np.asarray(scale)))
    kernel = foreign.Kernel("cudnn", forward, lambda pull, x: pull(x), needs="an NVIDIA GPU")
    result: Ragged = _unpad(q, k, foreign.call(kernel, qkv, lengths), slots)
    return result
