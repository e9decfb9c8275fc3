"""Attention by cuDNN's fused kernel, on a padded copy of the batch.

It goes through `jax.nn.dot_product_attention`, and avoids all that differs or is undefined there:

- Its causal mask is aligned top-left, so each query is put in the row of its own position.
- No length is zero. A sequence without queries or keys becomes one row of zeros.
- Padded rows hold zeros. Those of its results and gradients are undefined, and are never read.
- A window comes with `is_causal`, without which JAX passes on only its left side.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import checks, dtypes
from jaxseq._base.indexing import from_blocks, in_range, iota, put_rows
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged
from jaxseq._core.roles import PerSequence, PerSlot, Shared
from jaxseq._kernels.blockwise.tiles import Window
from jaxseq._kernels.rearrange import ranges
from jaxseq._kernels.scatter.gather_scatter import gather

_MAX_HEAD = 256  # From Hopper on. JAX refuses more than 128 on older GPUs.


def check_supported(
    qkv: tuple[Array, ...], window: Window, scale: Any, precision: Any, **unsupported: bool
) -> None:
    """Refuses, by name, what cuDNN cannot do as jaxseq defines it."""
    dtype = dtypes.promote(*qkv)
    size, _, value_size = (x.shape[-1] for x in qkv)
    factor = checks.concrete(scale)
    limits = {
        **{f"takes no {name}": given for name, given in unsupported.items()},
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
        "has no choice of precision": precision not in (None, "default", lax.Precision.DEFAULT),
    }
    for reason, is_broken in limits.items():
        if is_broken:
            raise ValueError(
                f'implementation="cudnn" {reason}. Leave implementation out for jaxseq\'s own '
                "kernel, which has no such limit."
            )


@op
def _pad(
    query: Ragged,
    key: Ragged,
    value: PerSlot[Array],
    key_lengths: PerSequence[Array | None],
    *,
    length: int,
    causal: bool,
) -> Shared[tuple[list[Array], list[Array], Array]]:
    """q, k and v as `[B, length, heads, D]`, the lengths of q and k, and the slots of q's rows."""
    qkv, offsets, key_offsets = (query.values, key.values, value), query.offsets, key.offsets
    q, k, v = (x.astype(dtypes.promote(*qkv)) for x in qkv)
    q_starts, queries = ranges.readable(offsets, len(q))
    k_starts, keys = ranges.readable(key_offsets, len(k))
    keys = keys if key_lengths is None else jnp.clip(key_lengths, 0, keys)
    is_active = (queries > 0) & (keys > 0) & (jnp.maximum(queries, keys) <= length)
    queries, keys = jnp.where(is_active, queries, 0), jnp.where(is_active, keys, 0)
    first = keys - queries if causal else jnp.zeros_like(keys)

    def slots(starts: Array, lengths: Array, rows: Array) -> Array:
        return jnp.where(in_range(rows, lengths[:, None]), starts[:, None] + rows, -1)

    q_slots = slots(q_starts, queries, iota(length)[None] - first[:, None])
    k_slots = slots(k_starts, keys, iota(length)[None])
    padded = [
        gather(x if x.ndim == 3 else x[:, None], index, repeats=1)
        for x, index in [(q, q_slots), (k, k_slots), (v, k_slots)]
    ]
    return padded, [jnp.maximum(first + queries, 1), jnp.maximum(keys, 1)], q_slots


@op
def _unpad(
    query: Ragged, key: Ragged, padded: Shared[Array], slots: Shared[Array]
) -> PerSlot[Array]:
    """`key` only makes the result invalid where it is."""
    rows = jnp.full(query.capacity, -1, np.int32)
    rows = put_rows(rows, slots.ravel(), iota(slots.size), unique=True)
    return gather(from_blocks(padded), rows, repeats=1).reshape(query.values.shape)


def attend(
    query: Ragged,
    key: Ragged,
    value: Array,
    key_lengths: Array | None,
    max_length: int,
    window: Window,
    scale: Any,
) -> Ragged:
    length, causal = max(max_length, 2), window.right == 0  # cuDNN has no gradient for 1 x 1.
    checks.check_size(len(query) * length, "B * max_length")
    (q, k, v), lengths, slots = _pad(query, key, value, key_lengths, length=length, causal=causal)
    left = None if window.left is None or window.left >= length - 1 else window.left
    try:
        out = jax.nn.dot_product_attention(
            q,
            k,
            v,
            scale=float(np.asarray(scale)),
            is_causal=causal,
            query_seq_lengths=lengths[0],
            key_value_seq_lengths=lengths[1],
            local_window_size=None if left is None else (left, 0),
            implementation="cudnn",
        )
    except jax.errors.JaxRuntimeError:
        raise
    except RuntimeError as error:  # JAX's own check of cuDNN and of the device.
        raise ValueError(
            f'implementation="cudnn" needs cuDNN and an NVIDIA GPU, Ampere or newer. JAX runs on '
            f'{jax.default_backend()}, and says: "{error}" Install jax[cuda13] on such a machine, '
            "or leave implementation out."
        ) from error
    return _unpad(query, key, out, slots)
