"""Binary search in sorted sequences."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks, dtypes
from jaxseq._base.indexing import row_size, unsqueeze_to
from jaxseq._core import bucketing, pairing, unpacking
from jaxseq._core.bucketing import Offsets, Rows, sizes_of
from jaxseq._core.concrete import host_lengths, host_values
from jaxseq._core.ragged import Ragged, V, nest, nest_result, unpack
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.offsets.offset_math import Levels
from jaxseq._kernels.segment.segment_reduce import count
from jaxseq._kernels.sort.order import order_key
from jaxseq._kernels.sort.search import insertion_slots


def _unsorted(x: Array, offsets: Array) -> Array:
    """`[B]`: which sequences descend somewhere."""
    keys = order_key(x).reshape(len(x), row_size(x))
    decreases = (keys < jnp.roll(keys, 1, 0)).astype(np.float32).sum(1) > 0
    return count(decreases & (offset_math.start_flags(offsets, len(x), False) == 0), offsets) > 0


@bucketing.jit("right", "checked")
def _searchsorted(
    x: Array, levels: Levels, queries: Array, query_levels: Levels, right: bool, checked: bool
) -> Ragged[Any]:
    x, queries = materialize(x), materialize(queries)
    offsets, query_offsets = offset_math.innermost(levels), offset_math.innermost(query_levels)
    starts, ends = (
        offset_math.expand(bound, query_offsets, len(queries))
        for bound in (offsets[:-1], offsets[1:])
    )

    def search(x: Array, queries: Array) -> Array:
        if x.ndim > 1:
            return jax.vmap(search, 1, 1)(x, queries)
        first, end = (
            jnp.broadcast_to(unsqueeze_to(bound, queries.ndim), queries.shape)
            for bound in (starts, ends)
        )
        return insertion_slots(x, queries, first, end, right) - first

    positions, inner = offset_math.mask_tail(search(x, queries), query_offsets), query_levels[-1]
    if not checked:
        bad_sequences = _unsorted(x, offsets) | ~validity.is_readable(levels[-1], len(x))
        inner = validity.invalidate(
            inner, len(queries), bad_sequences, bad_batch=~validity.is_valid(levels[-1], len(x))
        )
    return nest_result(positions, (*query_levels[:-1], inner))


def _check_sorted(host: np.ndarray, lengths: np.ndarray) -> None:
    host = host.astype(dtypes.accumulator(host.dtype))
    decreases = (host[1:] < host[:-1]) | (np.isnan(host[:-1]) & ~np.isnan(host[1:]))
    ids = np.repeat(np.arange(len(lengths)), lengths)
    found = np.argwhere(decreases & unsqueeze_to(ids[1:] == ids[:-1], host.ndim))
    if len(found):
        raise ValueError(f"r must be ascending, but sequence {ids[found[0, 0]]} is not. Use sort.")


def searchsorted(r: Ragged[V], x: Ragged[V], *, side: str = "left") -> Ragged[V]:
    """Where each element of `x` would go in the same sequence of `r` to keep it sorted.

    Args:
        r: B ascending sequences, as `sort` orders them: each feature independently. A traced one
            that is not makes the result invalid.
        x: B sequences, of any shape if `r` holds scalars, and else with its trailing shape.
            Integers and floats are compared exactly.
        side: `"left"` for the first such position, `"right"` for the last.

    Returns:
        int32 positions, shaped like `x` and with its offsets.

    Example:
        >>> js.searchsorted(js.from_list([[1, 3, 3], [5]]), js.from_list([[3, 9], [0]]))
        Ragged([[1, 3], [0]], dtype=int32, capacity=3)
    """
    values, levels = unpacking.unpack_real(r)
    queries, own_levels = unpack(x, "x")
    checks.check_real(queries.dtype, "x")
    right = checks.as_choice(side, "side", ["left", "right"]) == "right"
    query_levels = pairing.paired_levels(own_levels, levels, "x", "r")
    if values.shape[1:] != queries.shape[1 : values.ndim]:
        raise ValueError(
            f"x must have the trailing shape {values.shape[1:]} of r, got {queries.shape[1:]}."
        )
    host, lengths = host_values(values, levels), host_lengths(levels)
    if host is None or lengths is None:
        return _searchsorted.exact(values, levels, queries, query_levels, right, False)
    _check_sorted(host, lengths)
    batches = Rows(values), Offsets(levels), Rows(queries), Offsets(query_levels)
    result = _searchsorted(*batches, right, True, trim_to=sizes_of(query_levels, len(queries)))
    return nest(result.flat_values, query_levels)  # Concrete offsets stay concrete.
