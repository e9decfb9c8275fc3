"""All pairs of two batches' sequences."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxseq._base import checks
from jaxseq._base.indexing import iota, take_rows, where_rows
from jaxseq._base.tracing.transforms import Tree
from jaxseq._core import levels as level_checks
from jaxseq._core import unpacking
from jaxseq._core.concrete import host_lengths
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, unpack
from jaxseq._core.roles import Resized, Size
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.rearrange import ranges
from jaxseq._kernels.scatter.gather_scatter import gather
from jaxseq._kernels.segment import segment_reduce


@op(cost=2, sizes=lambda a, b, capacity: capacity, moves=True)
def _cartesian(
    left: Ragged, right: Ragged, *, capacity: Size[int]
) -> Resized[tuple[Ragged, Ragged]]:
    a, a_offsets, b, b_offsets = left.values, left.offsets, right.values, right.offsets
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
    return Ragged.unchecked(first, offsets), Ragged.unchecked(second, offsets)


def _pairs(a: Any, name: str, b: Any, b_name: str, capacity: Any = None) -> Any:
    levels, b_levels = unpack(a, name)[1], unpack(b, b_name)[1]
    level_checks.paired(levels, b_levels, name, b_name)
    rows, columns = host_lengths(levels), host_lengths(b_levels)
    needed = None if rows is None or columns is None else int(rows.astype(np.int64) @ columns)
    return _cartesian(a, b, capacity=checks.resolve_size(needed, capacity, "capacity"))


def cartesian(
    a: Tree, b: Tree, *, capacity: int | Mapping[Any, int] | None = None
) -> tuple[Tree, Tree]:
    """Pairs each element of `a` with each of the same sequence of `b`, which varies fastest.

    Args:
        a: B sequences with values `[N, ...]`, or a pytree of such batches.
        b: B sequences with values `[M, ...]`, or a pytree. If both have one structure, their
            leaves pair up. Otherwise all of `a` must have equal lengths, and all of `b` too.
        capacity: The most pairs in all. Defaults to an exact fit; required when traced.

    Returns:
        The first and the second element of each pair, as two batches with equal offsets.

    Example:
        >>> first, second = js.cartesian(js.from_list([[1, 2], [3]]), js.from_list([[7, 8], [9]]))
        >>> first.tolist(), second.tolist()
        ([[1, 1, 2, 2], [3]], [[7, 8, 7, 8], [9]])
    """
    (lefts, structure), (rights, other) = map(unpacking.named_leaves, (a, b), "ab")
    if structure == other:
        return unpacking.unzip(unpacking.each_batch(_pairs, a, "a", (b, "b"), capacity=capacity), a)
    # Each side is laid out by its own lengths and the other's, so any batch of that will do.
    unpacking.unpack_tree(a, "a"), unpacking.unpack_tree(b, "b")
    (a_name, any_a), (b_name, any_b) = (next(iter(x.items())) for x in (lefts, rights))
    firsts = unpacking.each_batch(lambda x, n: _pairs(x, n, any_b, b_name, capacity)[0], a, "a")
    return firsts, unpacking.each_batch(
        lambda y, n: _pairs(any_a, a_name, y, n, capacity)[1], b, "b"
    )
