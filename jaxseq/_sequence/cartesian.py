"""All pairs of two batches' sequences."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks
from jaxseq._base.indexing import iota, take_rows, where_rows
from jaxseq._base.transforms import jit
from jaxseq._core import pairing
from jaxseq._core.concrete import host_lengths
from jaxseq._core.ragged import Ragged, V, nest_result, unpack
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels import runs, segment_reduce, validity
from jaxseq._kernels.gather_scatter import gather
from jaxseq._kernels.offsets import Levels


@jit(4)
def _cartesian(a: Array, levels: Levels, b: Array, theirs: Levels, capacity: int) -> Any:
    cuts, their_cuts = offset_math.innermost(levels), offset_math.innermost(theirs)
    rows, (starts, columns) = offset_math.lengths(cuts), runs.runs_of(their_cuts)
    fits = rows <= capacity // jnp.maximum(columns, 1)
    offsets = validity.from_lengths(where_rows(fits, rows * columns, -1), capacity)
    # The pairs of one slot of `a` are a run, as long as the sequence of `b` and read from it.
    facts = jnp.stack([offsets[:-1] - cuts[:-1] * columns, columns, starts], 1)
    base, width, start = take_rows(facts, offset_math.segment_ids(cuts, len(a))).T
    end = jnp.minimum(offsets[-1], capacity)
    begins = jnp.clip(offset_math.without_tail(base + iota(len(a)) * width, cuts, end), 0, end)
    pairs = jnp.append(begins, end)
    first = segment_reduce.broadcast(a, pairs, capacity)
    second = gather(b, runs.sources(start, pairs, capacity))
    offsets = validity.inherit(offsets, capacity, levels[-1], len(a))
    offsets = validity.inherit(offsets, capacity, theirs[-1], len(b))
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
    (left, own_levels), (right, theirs) = unpack(a, "a"), unpack(b, "b")
    levels = pairing.paired_levels(own_levels, theirs, "a", "b")
    rows, columns = host_lengths(levels), host_lengths(theirs)
    needed = None if rows is None or columns is None else int(rows.astype(np.int64) @ columns)
    size = checks.fit(needed, capacity, "capacity")
    pairs: tuple[Ragged[V], Ragged[V]] = _cartesian(left, levels, right, theirs, size)
    return pairs
