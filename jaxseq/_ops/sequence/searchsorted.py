"""Binary search in sorted sequences."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks, dtypes
from jaxseq._base.indexing import row_size, take_rows, unsqueeze_to
from jaxseq._core import levels as level_checks
from jaxseq._core import unpacking
from jaxseq._core.concrete import host_lengths, host_values
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, V, nest, unpack
from jaxseq._core.roles import PerSlot, Shared
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.segment.segment_reduce import count
from jaxseq._kernels.sort import order
from jaxseq._kernels.sort.order import order_key


def _is_before(x: Array, queries: Array, right: bool) -> Array:
    """`x < queries` in the order of `sort`, or `x <= queries` if `right`."""
    if order.is_mixed(x.dtype, queries.dtype):
        difference = order.difference(x, queries)
        # NaN sorts last, so all of `x` is before it.
        return (difference <= 0 if right else difference < 0) | (queries != queries)
    dtype = dtypes.promote(x, queries)
    x, queries = (order_key(a.astype(dtype)) for a in (x, queries))
    return x <= queries if right else x < queries


def _insertion_slots(x: Array, queries: Array, starts: Array, ends: Array, right: bool) -> Array:
    """For each of `queries`, the slot where it belongs among the sorted `x[start:end]`."""
    slots = starts
    for stride in (2**bit for bit in reversed(range(len(x).bit_length()))):
        # A slot advances if the last element that it would pass sorts before its query.
        before = _is_before(take_rows(x, slots + (stride - 1)), queries, right)
        slots = jnp.where(before & (ends - slots >= stride), slots + stride, slots)
    return slots


@op
def _invalidate_unsorted(r: Ragged, offsets: Shared[Array], *, capacity: int) -> Shared[Array]:
    """The `offsets` of the queries, made invalid from the first sequence of `r` that descends."""
    x = materialize(r.values)
    keys = order_key(x).reshape(len(x), row_size(x))
    decreases = (keys < jnp.roll(keys, 1, 0)).astype(np.float32).sum(1) > 0
    is_inside = offset_math.start_flags(r.offsets, len(x), False) == 0
    return validity.invalidate(offsets, capacity, count(decreases & is_inside, r.offsets) > 0)


@op(cost=8)
def _searchsorted(batch: Ragged, r: Ragged, *, right: bool) -> PerSlot[Array]:
    x, offsets = materialize(r.values), r.offsets
    queries, query_offsets = materialize(batch.values), batch.offsets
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
        return _insertion_slots(x, queries, first, end, right) - first

    return offset_math.mask_tail(search(x, queries), query_offsets)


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
    level_checks.paired(own_levels, levels, "x", "r")
    if values.shape[1:] != queries.shape[1 : values.ndim]:
        raise ValueError(
            f"x must have the trailing shape {values.shape[1:]} of r, got {queries.shape[1:]}."
        )
    host, lengths = host_values(values, levels), host_lengths(levels)
    if host is None or lengths is None:
        offsets = _invalidate_unsorted(r, own_levels[-1], capacity=len(queries))
        x = nest(queries, (*own_levels[:-1], offsets))
    else:
        _check_sorted(host, lengths)
    return _searchsorted(x, r, right=right)
