"""All pairs of two batches' sequences."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks
from jaxseq._base.indexing import iota, take_rows, where_rows
from jaxseq._core import bucketing, pairing
from jaxseq._core.bucketing import Offsets, Rows, Size, sizes_of
from jaxseq._core.concrete import host_lengths
from jaxseq._core.ragged import Ragged, V, nest_result, unpack
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.offsets.offset_math import Levels
from jaxseq._kernels.rearrange import ranges
from jaxseq._kernels.scatter.gather_scatter import gather
from jaxseq._kernels.segment import segment_reduce


@bucketing.jit("capacity")
def _cartesian(a: Array, levels: Levels, b: Array, b_levels: Levels, capacity: int) -> Any:
    a_offsets, b_offsets = offset_math.innermost(levels), offset_math.innermost(b_levels)
    rows = offset_math.lengths(a_offsets)
    starts, columns = ranges.from_offsets(b_offsets)
    fits = rows <= capacity // jnp.maximum(columns, 1)
    offsets = validity.from_lengths(where_rows(fits, rows * columns, -1), capacity)
    # The pairs of one slot of `a` are a range, as long as the sequence of `b` and read from it.
    per_sequence = jnp.stack([offsets[:-1] - a_offsets[:-1] * columns, columns, starts], 1)
    base, width, start = take_rows(per_sequence, offset_math.segment_ids(a_offsets, len(a))).T
    end = jnp.minimum(offsets[-1], capacity)
    pair_starts = offset_math.mask_tail(base + iota(len(a)) * width, a_offsets, end)
    pair_offsets = jnp.append(jnp.clip(pair_starts, 0, end), end)
    first = segment_reduce.broadcast(a, pair_offsets, capacity)
    second = gather(b, ranges.source_slots(start, pair_offsets, capacity))
    offsets = validity.inherit(offsets, capacity, levels[-1], len(a))
    offsets = validity.inherit(offsets, capacity, b_levels[-1], len(b))
    return tuple(nest_result(x, (*levels[:-1], offsets)) for x in (first, second))


def cartesian(
    a: Ragged[V], b: Ragged[V], *, capacity: int | None = None
) -> tuple[Ragged[V], Ragged[V]]:
    """Pairs each element of `a` with each of the same sequence of `b`, which varies fastest.

    Args:
        a: B sequences with values `[N, ...]`.
        b: B sequences with values `[M, ...]`.
        capacity: The most pairs in all. Defaults to an exact fit; required when traced.

    Returns:
        The first and the second element of each pair, as two batches with equal offsets.

    Example:
        >>> first, second = js.cartesian(js.from_list([[1, 2], [3]]), js.from_list([[7, 8], [9]]))
        >>> first.tolist(), second.tolist()
        ([[1, 1, 2, 2], [3]], [[7, 8, 7, 8], [9]])
    """
    left, own_levels = unpack(a, "a")
    right, b_levels = unpack(b, "b")
    levels = pairing.paired_levels(own_levels, b_levels, "a", "b")
    rows, columns = host_lengths(levels), host_lengths(b_levels)
    needed = None if rows is None or columns is None else int(rows.astype(np.int64) @ columns)
    size = checks.resolve_size(needed, capacity, "capacity")
    batches = Rows(left), Offsets(levels), Rows(right), Offsets(b_levels)
    pairs: tuple[Ragged[V], Ragged[V]] = _cartesian(
        *batches, Size(size), trim_to=sizes_of(levels, size)
    )
    return pairs
