"""Cutting flat values into sequences: by lengths, by sorted ids or by keys."""

from collections.abc import Mapping
from typing import Any, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxseq._base import checks, coerce
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import any_set, put_rows, where_rows, within
from jaxseq._base.transforms import PyTree, jit
from jaxseq._core.ragged import Ragged, V, as_values, nest_result, unpack
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels import runs, validity
from jaxseq._kernels.barrier import pinned
from jaxseq._kernels.gather_scatter import gather
from jaxseq._kernels.offsets import Levels
from jaxseq._kernels.sort import with_places

K = TypeVar("K")
_offsets_from_lengths = jit(1)(validity.from_lengths)


@overload
def from_lengths(values: Ragged[V], lengths: Values) -> Ragged[Ragged[V]]: ...
@overload
def from_lengths(values: Values, lengths: Values) -> Ragged: ...
def from_lengths(values: Values | Ragged[Any], lengths: Values) -> Ragged[Any]:
    """Cuts `values` into sequences of the given lengths. What is left over is the tail.

    Args:
        values: `[N, ...]`, or a `Ragged` of N sequences to nest.
        lengths: `[B]`, adding up to at most N.

    Example:
        >>> js.from_lengths(jnp.arange(5), [2, 0, 1])
        Ragged([[0, 1], [], [2]], dtype=int32, capacity=5)
    """
    slots, counts = as_values(values), coerce.as_counts(lengths, "lengths")
    host = checks.concrete(counts)
    if host is None:
        return Ragged.unchecked(slots, _offsets_from_lengths(counts, len(slots)))
    offsets = np.concatenate([[0], host.cumsum(dtype=np.int64)])
    if offsets[-1] > len(slots):
        raise ValueError(
            f"lengths add up to {offsets[-1]}, past the capacity: values has {len(slots)} slots."
        )
    return Ragged.unchecked(slots, coerce.on_device(offsets.astype(np.int32)))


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


@jit(1, 2, 3)
def _offsets_from_ids(ids: Array, batch: int, ordered: bool, drop: bool) -> Array:
    in_range = within(ids, batch)
    ids, bad = where_rows(in_range, ids, batch), ~(in_range | drop)
    if ordered:
        bad |= ids < jnp.pad(ids, (1, 0))[:-1]
    lengths = put_rows(jnp.zeros(batch, jnp.int32), ids, 1, "add", ordered=ordered)
    # No sequence can be trusted: any may lack the element, and one in front shifts them all.
    spoilt, offsets = any_set(bad), offset_math.count_before(lengths)
    return validity.invalidate(offsets, len(ids), jnp.broadcast_to(spoilt, batch), bad=spoilt)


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
    """Builds a batch from the sequence number of each slot.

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
    host = np.where(within(given, batch), given, batch)
    if (falls := host[1:] < host[:-1]).any():
        at = int(falls.argmax())
        raise ValueError(
            f"ids must be sorted, with any that are dropped last, but go from {given[at]} to "
            f"{given[at + 1]} at index {at + 1}. Use group_by for unsorted keys."
        )
    offsets = host.searchsorted(np.arange(batch + 1, dtype=np.int32))
    return Ragged.unchecked(slots, coerce.on_device(offsets.astype(np.int32)))


@jit(2, 3)
def _group_by(
    leaves: list[tuple[Array, Levels]], keys: Array, batch: int, drop: bool
) -> list[Ragged[Any]]:
    keys = pinned(keys)
    offsets = _offsets_from_ids(keys, batch, False, drop)
    ordered, origin = with_places(where_rows(keys >= 0, keys, batch))
    order = where_rows(ordered < batch, origin, -1)

    def move(x: Array, levels: Levels) -> Ragged[Any]:
        if levels:
            sizes = offset_math.capacities(levels, len(x))
            x, levels = runs.take(x, levels, order, sizes, repeats=1)
        else:
            x = gather(x, order, repeats=1)
        return nest_result(x, (offsets, *levels))

    return [move(*leaf) for leaf in leaves]


def _are_columns(values: Any, count: int) -> bool:
    """Whether a list or tuple holds arrays to move alike, and not the `count` rows of one."""
    shapes = {getattr(item, "shape", None) for item in values}
    are_rows = len(values) == count and len(shapes) <= 1
    nested = any(isinstance(item, Ragged | Mapping) for item in values)
    return nested or (not are_rows and all(shapes))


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
        values: `[N, ...]`, a `Ragged` of N sequences to nest, or a pytree of those. A list or
            tuple of N arrays of one shape is one `[N, ...]` array.
        keys: `[N]` integers in `[0, B)`, in any order.
        num_sequences: B.
        drop: Allow keys out of range, and leave their values out.

    Example:
        >>> js.group_by(jnp.array([10, 20, 30, 40]), [2, 0, 2, -1], 3, drop=True)
        Ragged([[20], [], [10, 30]], dtype=int32, capacity=4)
    """
    ids = coerce.as_indices(keys, "keys", ndim=1)

    def is_leaf(x: Any) -> bool:
        return isinstance(x, Ragged) or (type(x) in (list, tuple) and not _are_columns(x, len(ids)))

    given, structure = jax.tree.flatten(values, is_leaf)
    leaves: list[tuple[Array, Levels]] = []
    for leaf in given or [values]:
        slots, ids, batch = _check_ids(leaf, ids, "keys", num_sequences, drop)
        leaves.append(unpack(slots, "values") if isinstance(slots, Ragged) else (slots, ()))
    return jax.tree.unflatten(structure, _group_by(leaves, ids, batch, bool(drop)))
