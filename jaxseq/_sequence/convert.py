"""Traceable conversions: lengths, padding, segment ids and keys."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._core import checks, dtypes, nesting, rows
from jaxseq._core import offsets as offset_math
from jaxseq._core.arrays import any_set, iota, put_rows, where_rows, within
from jaxseq._core.checks import Values
from jaxseq._core.ragged import Ragged, as_values, unpack
from jaxseq._core.transforms import jit
from jaxseq._sequence import runs
from jaxseq._sequence.batchwise import take_checked
from jaxseq._sequence.sort import sorted_slots

_offsets_from_lengths = jit(1)(offset_math.from_lengths)


def from_lengths(values: Values | Ragged, lengths: Values) -> Ragged:
    """Cuts `values` into sequences of the given lengths. What is left over is the tail.

    Args:
        values: `[N, ...]`, or a `Ragged` of N sequences to nest.
        lengths: `[B]`, adding up to at most N.

    Example:
        >>> js.from_lengths(jnp.arange(5), [2, 0, 1])
        Ragged([[0, 1], [], [2]], dtype=int32, capacity=5)
    """
    slots, counts = as_values(values), checks.as_counts(lengths, "lengths")
    host = checks.concrete(counts)
    if host is None:
        return Ragged.unchecked(slots, _offsets_from_lengths(counts, len(slots)))
    offsets = np.concatenate([[0], host.cumsum(dtype=np.int64)])
    if offsets[-1] > len(slots):
        raise ValueError(
            f"lengths add up to {offsets[-1]}, past the capacity: values has {len(slots)} slots."
        )
    return Ragged.unchecked(slots, checks.on_device(offsets.astype(np.int32)))


@jit(2)
def _from_padded(x: Array, lengths: Array, capacity: int) -> Ragged:
    batch, width = x.shape[:2]
    kept = iota(batch) * width, jnp.minimum(lengths, width)
    flat = x.reshape(batch * width, *x.shape[2:])
    return Ragged.unchecked(*runs.pack(flat, kept, capacity, any_set(lengths > width)))


def from_padded(x: Values, lengths: Values, *, capacity: int | None = None) -> Ragged:
    """Keeps the first `lengths[i]` steps of row `i`.

    Args:
        x: `[B, T, ...]`. The padding may hold anything.
        lengths: `[B]`, each at most T.
        capacity: The slots of the result; `B * T` by default.

    Example:
        >>> js.from_padded(jnp.array([[1, 2, 0], [3, 0, 0]]), [2, 1])
        Ragged([[1, 2], [3]], dtype=int32, capacity=6)
    """
    if isinstance(x, jax.Array | np.ndarray) and x.ndim > 1:
        checks.check_size(x.shape[0] * x.shape[1], "B * T")
    x, counts = checks.as_array(x, "x"), checks.as_counts(lengths, "lengths")
    if x.ndim < 2 or len(x) != len(counts):
        raise ValueError(
            f"x must be [B, T, ...] with a row for each of the {len(counts)} lengths, "
            f"got shape {x.shape}."
        )
    host = checks.concrete(counts)
    if host is not None and host.max(initial=0) > x.shape[1]:
        raise ValueError(f"lengths holds {host.max()}, but x has only {x.shape[1]} steps.")
    needed = None if host is None else int(host.sum(dtype=np.int64))
    size = checks.fit(needed, len(x) * x.shape[1] if capacity is None else capacity, "capacity")
    return _from_padded(x, counts, size)


@jit(3, 4)
def _to_padded(x: Array, offsets: Array, fill: Array, length: int, truncate: bool) -> Array:
    starts, lengths = runs.runs_of(offsets)
    real = iota(length)[None] < lengths[:, None]
    found = runs.read(x, jnp.where(real, starts[:, None] + iota(length)[None], -1), unique=True)
    whole = offset_math.is_readable(offsets, len(x)) & (truncate | (lengths <= length))
    return where_rows(whole, where_rows(real, found, fill), dtypes.missing(x.dtype))


def to_padded(
    r: Ragged, length: int | None = None, *, fill: Values = 0, truncate: bool = False
) -> Array:
    """Pads each sequence on the right, `[N, ...]` to `[B, length, ...]`.

    Args:
        r: A batch that is not nested.
        length: Defaults to the longest sequence, which needs concrete offsets.
        fill: The padding: a scalar or one row.
        truncate: Cut longer sequences. Otherwise they are an error or, when traced, a row of NaN.

    Example:
        >>> js.to_padded(js.from_list([[1, 2], [], [3]]), fill=-1).tolist()
        [[1, 2], [-1, -1], [3, -1]]
    """
    values, offsets = nesting.unpack_flat(r, "r", "to_padded")
    lengths = nesting.host_lengths([offsets])
    longest = None if lengths is None else int(lengths.max(initial=0))
    width = checks.fit(longest if length is None else None, length, "length")
    if longest is not None and longest > width and not truncate:
        raise ValueError(
            f"length is {width}, but sequence {lengths.argmax()} has {longest} elements. "
            "Raise length or pass truncate=True."
        )
    checks.check_size(len(r) * width, "B * length")
    fill = checks.as_fill(fill, values.dtype, "fill", values.shape[1:])
    return _to_padded(values, offsets, fill, width, bool(truncate))


@jit(1)
def _sequence_mask(lengths: Array, length: int) -> Array:
    return (
        lax.broadcasted_iota(jnp.int32, (*lengths.shape, length), lengths.ndim) < lengths[..., None]
    )


def sequence_mask(lengths: Values, length: int | None = None) -> Array:
    """`mask[..., t] = t < lengths[...]`, as bool `[..., length]`.

    Args:
        lengths: Of any shape.
        length: Defaults to the largest, which needs concrete lengths. A smaller one cuts the mask.

    Example:
        >>> js.sequence_mask([2, 0, 1]).tolist()
        [[True, True], [False, False], [True, False]]
    """
    counts = checks.as_counts(lengths, "lengths", ndim=None)
    host = checks.concrete(counts) if length is None else None
    longest = None if host is None else int(host.max(initial=0))
    return _sequence_mask(counts, checks.fit(longest, length, "length"))


def _check_ids(values: Any, ids: Any, name: str, num_sequences: Any) -> tuple[Any, Array, int]:
    slots, batch = as_values(values), checks.as_size(num_sequences, "num_sequences")
    ids = checks.as_indices(ids, name, ndim=1)
    if len(ids) != len(slots):
        raise ValueError(f"{name} has {len(ids)} entries, but values has {len(slots)} slots.")
    fix = f"Raise num_sequences, or use {batch} to leave a slot out."
    checks.check_range(ids, batch + 1, name, fix, ValueError)
    return slots, ids, batch


@jit(1, 2)
def _offsets_from_ids(ids: Array, batch: int, ordered: bool) -> Array:
    bad = ~within(ids, batch + 1)
    if ordered:
        bad |= ids < jnp.pad(ids, (1, 0))[:-1]
    lengths = put_rows(jnp.zeros(batch, jnp.int32), ids, 1, "add")
    return offset_math.from_lengths(lengths, len(ids), any_set(bad))


def from_segment_ids(values: Values | Ragged, ids: Values, num_sequences: int) -> Ragged:
    """Builds a batch from the sequence number of each slot.

    Args:
        values: `[N, ...]`, or a `Ragged` of N sequences to nest.
        ids: `[N]`, sorted. The id `num_sequences` marks the tail.
        num_sequences: B.

    Example:
        >>> js.from_segment_ids(jnp.array([1, 2, 3, 99]), [0, 0, 2, 3], 3)
        Ragged([[1, 2], [], [3]], dtype=int32, capacity=4)
    """
    slots, ids, batch = _check_ids(values, ids, "ids", num_sequences)
    host = checks.concrete(ids)
    if host is None:
        return Ragged.unchecked(slots, _offsets_from_ids(ids, batch, True))
    if (falls := host[1:] < host[:-1]).any():
        at = int(falls.argmax())
        raise ValueError(
            f"ids must be sorted, but go from {host[at]} to {host[at + 1]} at index {at + 1}. "
            "Use group_by for unsorted keys."
        )
    offsets = host.searchsorted(np.arange(batch + 1, dtype=np.int32))
    return Ragged.unchecked(slots, checks.on_device(offsets.astype(np.int32)))


@jit(3)
def _group_by(x: Array, levels: nesting.Levels, keys: Array, batch: int) -> Ragged:
    offsets = _offsets_from_ids(keys, batch, False)
    order = sorted_slots(keys, jnp.array([0, len(keys)], jnp.int32))
    order = where_rows(offset_math.used(offsets, len(keys)), order, -1)
    if not levels:
        return Ragged.unchecked(rows.gather(x, order, unique=True), offsets)
    sizes = offset_math.capacities(levels, len(x))
    return Ragged.unchecked(take_checked(x, levels, order, sizes, False), offsets)


def group_by(values: Values | Ragged, keys: Values, num_sequences: int) -> Ragged:
    """Collects the values of each key into a sequence, keeping their order.

    Args:
        values: `[N, ...]`, or a `Ragged` of N sequences to nest.
        keys: `[N]`, in any order. The key `num_sequences` is left out.
        num_sequences: B.

    Example:
        >>> js.group_by(jnp.array([10, 20, 30, 40]), [2, 0, 2, 3], 3)
        Ragged([[20], [], [10, 30]], dtype=int32, capacity=4)
    """
    slots, keys, batch = _check_ids(values, keys, "keys", num_sequences)
    flat, levels = unpack(slots, "values") if isinstance(slots, Ragged) else (slots, ())
    return _group_by(flat, levels, keys, batch)
