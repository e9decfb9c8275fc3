"""Splitting flat values into sequences: by lengths, by sorted ids or by keys."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxseq._base import checks, coerce
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import any_true, in_range, put_rows, where_rows
from jaxseq._base.tracing.transforms import PyTree, jit
from jaxseq._core import unpacking
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, V, as_values, is_batch, nest, sizes_of
from jaxseq._core.roles import Indices, Rows, Size
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.rearrange import ranges
from jaxseq._kernels.scatter.gather_scatter import gather
from jaxseq._kernels.sort.stable import sort_with_indices

K = TypeVar("K")
_offsets_from_lengths = jit("capacity")(validity.from_lengths)


@overload
def from_lengths(values: Ragged[V], lengths: Values) -> Ragged[Ragged[V]]: ...
@overload
def from_lengths(values: ArrayLike | list[Any], lengths: Values) -> Ragged: ...
@overload
def from_lengths(values: PyTree, lengths: Values) -> PyTree: ...
def from_lengths(values: PyTree, lengths: Values) -> PyTree:
    """Splits `values` into sequences of the given lengths. What is left over is the tail.

    Args:
        values: `[N, ...]`, a `Ragged` of N sequences to nest, or a tuple, dict or other pytree of
            those. A list of rows is one array.
        lengths: `[B]`, adding up to at most N.

    Example:
        >>> js.from_lengths(jnp.arange(5), [2, 0, 1])
        Ragged([[0, 1], [], [2]], dtype=int32, capacity=5)
    """
    counts = coerce.as_counts(lengths, "lengths")
    host = checks.concrete(counts)
    sums = None if host is None else np.concatenate([[0], host.cumsum(dtype=np.int64)])

    @functools.cache  # The same offsets, which ops then need not compare.
    def offsets_for(capacity: int) -> Array:
        if sums is None:
            return _offsets_from_lengths(counts, capacity)
        return coerce.on_device(sums.astype(np.int32), like=counts)

    def split(x: Any, name: str) -> Ragged[Any]:
        slots = as_values(x)
        if sums is not None and sums[-1] > len(slots):
            raise ValueError(
                f"lengths add up to {sums[-1]}, past the capacity: {name} has {len(slots)} slots."
            )
        return Ragged.unchecked(slots, offsets_for(len(slots)))

    return unpacking.each_array(split, values, "values")


def _check_ids(
    values: Any, ids: Any, name: str, num_sequences: Any, drop: bool
) -> tuple[Any, Array, int]:
    slots, batch = as_values(values), checks.as_size(num_sequences, "num_sequences")
    ids = coerce.as_indices(ids, name, ndim=1)
    if len(ids) != len(slots):
        raise ValueError(f"{name} has {len(ids)} entries, but values has {len(slots)} slots.")
    if not drop:
        fix = "They count from 0. Raise num_sequences, or pass drop=True to leave such slots out."
        checks.check_range(ids, batch, name, fix)
    return slots, ids, batch


@jit("batch", "is_sorted", "drop")
def _offsets_from_ids(ids: Array, batch: int, is_sorted: bool, drop: bool) -> Array:
    is_valid_id = in_range(ids, batch)
    ids, is_bad = where_rows(is_valid_id, ids, batch), ~(is_valid_id | drop)
    if is_sorted:
        is_bad |= ids < jnp.pad(ids, (1, 0))[:-1]
    lengths = put_rows(jnp.zeros(batch, jnp.int32), ids, 1, "add", ordered=is_sorted)
    # No sequence can be trusted: any may lack the element, and one in front shifts them all.
    is_invalid, offsets = any_true(is_bad), offset_math.prefix_sums(lengths)
    return validity.invalidate(
        offsets, len(ids), jnp.broadcast_to(is_invalid, batch), bad_batch=is_invalid
    )


@overload
def from_segment_ids(
    values: Ragged[V], ids: Values, num_sequences: int, *, drop: bool = False
) -> Ragged[Ragged[V]]: ...
@overload
def from_segment_ids(
    values: Values, ids: Values, num_sequences: int, *, drop: bool = False
) -> Ragged: ...
def from_segment_ids(
    values: Values | Ragged[Any], ids: Values, num_sequences: int, *, drop: bool = False
) -> Ragged[Any]:
    """Builds a batch from the segment id of each slot.

    Args:
        values: `[N, ...]`, or a `Ragged` of N sequences to nest.
        ids: `[N]` integers in `[0, B)`, sorted.
        num_sequences: B.
        drop: Allow ids out of range at the end, as in `r.segment_ids`. Their slots are the tail.

    Example:
        >>> js.from_segment_ids(jnp.array([1, 2, 3, 99]), [0, 0, 2, 3], 3, drop=True)
        Ragged([[1, 2], [], [3]], dtype=int32, capacity=4)
    """
    slots, ids, batch = _check_ids(values, ids, "ids", num_sequences, drop)
    given = checks.concrete(ids)
    if given is None:
        return Ragged.unchecked(slots, _offsets_from_ids(ids, batch, True, bool(drop)))
    host = np.where(in_range(given, batch), given, batch)
    if (decreases := host[1:] < host[:-1]).any():
        at = int(decreases.argmax())
        raise ValueError(
            f"ids must be sorted, with any that are dropped last, but go from {given[at]} to "
            f"{given[at + 1]} at index {at + 1}. Use group_by for unsorted keys."
        )
    offsets = host.searchsorted(np.arange(batch + 1, dtype=np.int32))
    return Ragged.unchecked(slots, coerce.on_device(offsets.astype(np.int32)))


@op(cost=8, sizes=lambda xs, keys, batch, drop: [(batch, *sizes_of(x)) for x in xs], moves=True)
def _group_by(
    xs: Rows[list[Any]], keys: Indices[Array], *, batch: Size[int], drop: bool
) -> Rows[list[Ragged]]:
    keys = materialize(keys)
    offsets = _offsets_from_ids(keys, batch, False, drop)
    sorted_keys, order = sort_with_indices(where_rows(keys >= 0, keys, batch))
    order = where_rows(sorted_keys < batch, order, -1)

    def move(x: Any) -> Any:
        if not is_batch(x):
            return gather(x, order, repeats=1)
        return nest(*ranges.take(x.flat_values, x.levels, order, sizes_of(x)[1:], repeats=1))

    return [Ragged.unchecked(move(x), offsets) for x in xs]


@overload
def group_by(
    values: Ragged[V], keys: Values, num_sequences: int, *, drop: bool = False
) -> Ragged[Ragged[V]]: ...
@overload
def group_by(
    values: ArrayLike | list[Any], keys: Values, num_sequences: int, *, drop: bool = False
) -> Ragged: ...
@overload
def group_by(
    values: Mapping[K, Any], keys: Values, num_sequences: int, *, drop: bool = False
) -> dict[K, Ragged[Any]]: ...
@overload
def group_by(values: PyTree, keys: Values, num_sequences: int, *, drop: bool = False) -> PyTree: ...
def group_by(values: PyTree, keys: Values, num_sequences: int, *, drop: bool = False) -> PyTree:
    """Collects the values of each key into a sequence, keeping their order.

    Args:
        values: `[N, ...]`, a `Ragged` of N sequences to nest, or a pytree of those. A list of
            numbers is one array, and a list of arrays a pytree: to group its items, stack them.
        keys: `[N]` integers in `[0, B)`, in any order.
        num_sequences: B.
        drop: Allow keys out of range, and leave their values out.

    Example:
        >>> js.group_by(jnp.array([10, 20, 30, 40]), [2, 0, 2, -1], 3, drop=True)
        Ragged([[20], [], [10, 30]], dtype=int32, capacity=4)
    """
    ids = coerce.as_indices(keys, "keys", ndim=1)

    def is_row(x: Any) -> bool:
        return hasattr(x, "shape") and x.shape[:1] != (len(ids),)

    given, structure = jax.tree.flatten(values, unpacking.is_array_or_batch)
    if type(values) in (list, tuple) and len(given) == len(ids) and any(map(is_row, given)):
        raise ValueError(
            f"values is a {type(values).__name__} of {len(ids)} arrays, and so a pytree of "
            f"[N, ...] arrays, but not all have {len(ids)} rows. To group the arrays themselves, "
            "pass np.stack(values)."
        )
    leaves = []
    for leaf in given or [values]:
        slots, ids, batch = _check_ids(leaf, ids, "keys", num_sequences, drop)
        leaves.append(slots)
    if (host := checks.concrete(ids)) is not None:  # Checked above, against the true B.
        ids, drop = coerce.as_indices(np.where(host < batch, host, -1), "keys"), True
    groups: list[Ragged[Any]] = _group_by(leaves, ids, batch=batch, drop=bool(drop))
    return jax.tree.unflatten(structure, groups) if given else groups[0]
