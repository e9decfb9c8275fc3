"""Attention by jaxseq's own kernel, on keys that have offsets or lie in pages."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxseq._base import dtypes
from jaxseq._base.indexing import from_blocks, iota
from jaxseq._base.jaxprs.callables import TracedFunction
from jaxseq._base.tracing.transforms import PyTree, auto_sharded
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged
from jaxseq._core.roles import PerSequence, PerSlot, Shared
from jaxseq._kernels.blockwise import attention
from jaxseq._kernels.blockwise.tiles import SequencePairs, Window
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.rearrange import pages, ranges


class Keys(NamedTuple):
    """The arrays with a row for each key."""

    k: Array
    v: Array
    data: PyTree


class Scoring(NamedTuple):
    """The arguments that all pairs share."""

    scale: Array
    score_mod: TracedFunction | None
    key: Array | None  # For dropout.


class Static(NamedTuple):
    window: Window
    dropout: float
    precision: Any
    residual: bool  # Whether the logsumexp follows the result.


def _attend(
    queries: Ragged,
    q_data: PyTree,
    keys: Keys,
    pairs: SequencePairs,
    scoring: Scoring,
    static: Static,
    page_size: int = 0,
) -> list[Array]:
    qkv = queries.values, keys.k, keys.v
    dtype = dtypes.promote_to_float(*qkv)
    wide = dtypes.accumulator(dtype)
    # Half precision stays as it is, so that a cache is never copied.
    q, k, v = (x if dtypes.accumulator(x.dtype) == wide else x.astype(wide) for x in qkv)
    q, k, v = (x if x.ndim == 3 else x[:, None] for x in (q, k, v))
    run = functools.partial(
        attention.attend,
        window=static.window,
        page_size=page_size,
        dropout=static.dropout,
        precision=static.precision,
    )
    operands = (q, k, v), pairs, (q_data, keys.data), *scoring
    out, logsumexp = auto_sharded(run, operands, (None, jax.typeof(q).sharding.spec[1]))
    results = [out.astype(dtype), offset_math.mask_tail(logsumexp, queries.offsets)]
    return [x if qkv[0].ndim == 3 else x[:, 0] for x in results[: 1 + static.residual]]


@op
def attend(
    q: Ragged,
    q_data: PerSlot[PyTree],
    k: Ragged,
    keys: PerSlot[Keys],
    key_lengths: PerSequence[Array | None],
    scoring: Shared[Scoring],
    *,
    static: Static,
) -> PerSlot[list[Array]]:
    columns = ranges.readable(k.offsets, k.capacity)
    if key_lengths is not None:
        columns = columns._replace(lengths=jnp.clip(key_lengths, 0, columns.lengths))
    pairs = SequencePairs(ranges.readable(q.offsets, q.capacity), columns)
    return _attend(q, q_data, keys, pairs, scoring, static)


@op
def attend_to_pages(
    q: Ragged,
    q_data: PerSlot[PyTree],
    page_table: PerSequence[Array],
    pools: Shared[Keys],
    key_lengths: PerSequence[Array],
    scoring: Shared[Scoring],
    *,
    static: Static,
) -> PerSlot[list[Array]]:
    count, page_size = pools.k.shape[:2]
    lengths = jnp.clip(key_lengths, 0, pages.capacities(page_table, count, page_size))
    columns = ranges.Ranges(iota(len(lengths)), lengths)
    pairs = SequencePairs(ranges.readable(q.offsets, q.capacity), columns, page_table)
    return _attend(q, q_data, jax.tree.map(from_blocks, pools), pairs, scoring, static, page_size)
