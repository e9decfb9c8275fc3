"""Moving elements within each sequence."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._core import checks, dtypes, nesting, rows
from jaxseq._core import offsets as offset_math
from jaxseq._core.arrays import any_set, iota, per_row, put_rows, take_rows, where_rows, within
from jaxseq._core.checks import Values
from jaxseq._core.nesting import Levels
from jaxseq._core.primitives import linear
from jaxseq._core.ragged import Ragged, common_levels, nest, unpack, unpack_together
from jaxseq._core.transforms import jit
from jaxseq._sequence import runs


def _mirror(x: Array, offsets: Array) -> Array:
    source = offset_math.expand(offsets[:-1] + offsets[1:] - 1, offsets, len(x)) - iota(len(x))
    return where_rows(offset_math.used(offsets, len(x)), take_rows(x, source))


@nesting.per_slot
def _reverse(x: Array, offsets: Array) -> Array:
    return linear(_mirror, _mirror, x, offsets)


def reverse(r: Ragged) -> Ragged:
    """Reverses each sequence. Offsets and shapes are kept.

    Example:
        >>> js.reverse(js.from_list([[1, 2, 3], [4, 5]]))
        Ragged([[3, 2, 1], [5, 4]], dtype=int32, capacity=5)
    """
    return _reverse(*unpack(r, "r"))


@nesting.resizing
def _slice(
    x: Array, offsets: Array, levels: Levels, start: Array, length: Array, *, clip: bool
) -> tuple[Array, Array]:
    lengths = offset_math.lengths(offsets)
    bad = (start < 0) | (length < 0)
    if not clip:
        bad |= length > lengths - start
    skipped = jnp.clip(start, 0, lengths)
    kept = offsets[:-1] + skipped, jnp.clip(length, 0, lengths - skipped)
    return runs.pack(x, kept, len(x), any_set(bad & offset_math.innermost_in_use(levels)))


def slice(
    r: Ragged, start: Values | Ragged, *, length: Values | Ragged, clip: bool = False
) -> Ragged:
    """Keeps `length` elements of each sequence, from position `start` on. Capacity is kept.

    Args:
        r: The batch.
        start: A scalar or `[B]`, not negative.
        length: A scalar or `[B]`, not negative.
        clip: Stop at the end of a sequence. Otherwise running past it is an error.

    Example:
        >>> js.slice(js.from_list([[1, 2, 3], [4, 5]]), 1, length=2, clip=True)
        Ragged([[2, 3], [5]], dtype=int32, capacity=5)
    """
    values, own_levels = unpack(r, "r")
    start, levels = nesting.counts_per_sequence(start, own_levels, "start")
    length, levels = nesting.counts_per_sequence(length, levels, "length")
    first, count = checks.concrete(start), checks.concrete(length)
    lengths = None if clip else nesting.host_lengths(levels)
    if first is not None and count is not None and lengths is not None:
        ends = (np.zeros(len(levels[-1]) - 1, np.int64) + first + count)[: len(lengths)]
        if (ends > lengths).any():
            at = int((ends > lengths).argmax())
            raise ValueError(
                f"start + length is {ends[at]} for sequence {at}, past its length of "
                f"{lengths[at]}. Pass clip=True to stop at the end."
            )
    return _slice(values, levels, levels, start, length, clip=bool(clip))


@jit()
def _take_along(x: Array, levels: Levels, places: Array, their_levels: Levels) -> Ragged:
    offsets, cuts = offset_math.innermost(levels), offset_math.innermost(their_levels)
    ids = offset_math.segment_ids(cuts, len(places))
    starts, lengths = (per_row(take_rows(part, ids), places.ndim) for part in runs.runs_of(offsets))
    source = jnp.where(within(places, lengths), starts + places, len(x))
    source = where_rows(offset_math.used(cuts, len(places)), source, -1)

    def read(x: Array, source: Array) -> Array:
        if source.ndim > 1:
            return jax.vmap(read, 1, 1)(x, source)
        return runs.read(x, source, unique=False)

    bad = ~offset_math.all_valid(levels, len(x))
    inner = offset_math.invalidate(their_levels[-1], bad, len(places))
    return nest(read(x, source), (*their_levels[:-1], inner))  # type: ignore[no-any-return]


def take_along(r: Ragged, positions: Ragged) -> Ragged:
    """Reads each sequence at its own list of positions.

    Args:
        r: B sequences with values `[N, ...]`.
        positions: B sequences of places within them. Values `[M]` pick whole rows. Values
            `[M, ...]`, as `argsort` and `top_k` return, pick for each feature on its own.

    Returns:
        Values `[M, ...]` with the offsets of `positions`.

    Example:
        >>> js.take_along(js.from_list([[10, 20, 30], [40]]), js.from_list([[2, 0], [0, 0, 0]]))
        Ragged([[30, 10], [40, 40, 40]], dtype=int32, capacity=5)
    """
    (values, levels), (places, theirs) = unpack(r, "r"), unpack(positions, "positions")
    places = checks.as_indices(places, "positions")
    batches = len(levels[-1]) - 1, len(theirs[-1]) - 1
    if len(levels) != len(theirs) or batches[0] != batches[1]:
        raise ValueError(
            f"positions must have a sequence for each one of r: got {batches[1]} sequences in "
            f"{len(theirs)} levels for {batches[0]} in {len(levels)}."
        )
    if places.shape[1:] != values.shape[1 : places.ndim]:
        raise ValueError(
            f"positions must be scalars or match the trailing shape {values.shape[1:]} of r, "
            f"got trailing shape {places.shape[1:]}."
        )
    if len(levels) > 1:
        outer = common_levels(
            theirs[:-1], levels[:-1], batches, "The outer levels of positions and r"
        )
        theirs = (*outer, theirs[-1])
    host, lengths = nesting.host_values(places, theirs), nesting.host_lengths(levels)
    if host is not None and lengths is not None:
        ids = np.repeat(np.arange(len(lengths)), nesting.host_lengths(theirs))
        outside = np.argwhere(~within(host, per_row(lengths[ids], host.ndim)))
        if len(outside):
            owner = ids[outside[0, 0]]
            fix = f"Sequence {owner} has {lengths[owner]} elements."
            checks.check_range(host[tuple(outside[0])], lengths[owner], "positions", fix)
    return _take_along(values, levels, places, theirs)


def compact(keep: Array, offsets: Array, capacity: int) -> tuple[Array, Array]:
    """The slots where `keep`, in order and then -1, and the offsets that cut them."""
    keep &= offset_math.used(offsets, len(keep))
    before = offset_math.count_before(keep)
    source = jnp.full(capacity, -1, jnp.int32)
    return put_rows(source, jnp.where(keep, before[:-1], -1), iota(len(keep))), take_rows(
        before, offsets
    )


@nesting.resizing
def _filter(x: Array, offsets: Array, keep: Array) -> tuple[Array, Array]:
    source, offsets = compact(keep, offsets, len(x))
    return rows.gather(x, source, unique=True), offsets


def filter(r: Ragged, keep: Values | Ragged) -> Ragged:
    """Keeps the elements where `keep` is true, in order. Capacity is kept.

    Args:
        r: The batch.
        keep: One bool for each slot: a `Ragged` with the same offsets, or `[N]`.

    Example:
        >>> r = js.from_list([[1, 0, 2], [0], [3]])
        >>> js.filter(r, r != 0)
        Ragged([[1, 2], [], [3]], dtype=int32, capacity=5)
    """
    if isinstance(keep, Ragged):
        (values, flags), levels = unpack_together([r, keep], ["r", "keep"])
    else:
        (values, levels), flags = unpack(r, "r"), checks.as_array(keep, "keep")
    if flags.dtype != bool and flags.size:
        raise TypeError(f"keep must be bool, got dtype {flags.dtype}. Compare it, as in keep != 0.")
    if flags.shape != values.shape[:1]:
        raise ValueError(
            f"keep must have one bool for each of the {len(values)} slots, got shape {flags.shape}."
        )
    return _filter(values, levels, flags if flags.size else np.zeros(0, bool))


@nesting.resizing
def _reshape(x: Array, offsets: Array, *, width: int) -> tuple[Array, Array]:
    row_size, capacity = math.prod(x.shape[1:]), x.size // width
    flat = where_rows(offset_math.used(offsets, len(x)), x).reshape(-1)
    bad = any_set(offsets * row_size % width != 0)
    offsets = offset_math.invalidate(offsets * row_size // width, bad, capacity)
    return flat[: capacity * width].reshape(capacity, width), offsets


def reshape(r: Ragged, width: int) -> Ragged:
    """Regroups each sequence's numbers into rows of `width`: `[N, D]` to `[N * D // width, width]`.

    Every sequence must divide evenly.

    Example:
        >>> js.reshape(js.from_list([[1, 2, 3, 4], [5, 6]]), 2)
        Ragged([[[1, 2], [3, 4]], [[5, 6]]], dtype=int32, capacity=3)
    """
    values, levels = unpack(r, "r")
    width = checks.as_size(width, "width", minimum=1)
    checks.check_size(values.size, "The number of elements in r")
    lengths = nesting.host_lengths(levels)
    if lengths is not None:
        sizes = lengths.astype(np.int64) * math.prod(values.shape[1:])
        if (sizes % width).any():
            at = int((sizes % width != 0).argmax())
            raise ValueError(
                f"width {width} does not divide the {sizes[at]} numbers of sequence {at}. "
                "Every sequence must divide evenly."
            )
    return _reshape(values, levels, width=width)


@jit()
def _scatter_add(x: Array, ids: Array, updates: Array, offsets: Array) -> Any:
    batch, width = x.shape[:2]
    lands = offset_math.used(offsets, len(ids)) & within(ids, width)
    target = jnp.where(lands, offset_math.segment_ids(offsets, len(ids)) * width + ids, -1)
    result = rows.scatter_add(x.reshape(batch * width, *x.shape[2:]), target, updates)
    readable = offset_math.is_readable(offsets, len(ids))
    return where_rows(readable, result.reshape(x.shape), dtypes.missing(x.dtype))


def scatter_add(x: Values, ids: Ragged, updates: Ragged) -> Array:
    """Adds into one row for each sequence: `out[i, ids[j]] += updates[j]` for `j` in sequence `i`.

    Args:
        x: `[B, W, ...]`.
        ids: Integers `[N]` in `[0, W)`, not nested. A traced id out of range is dropped.
        updates: `[N, ...]` in the dtype of `x`, with the offsets of `ids`.

    Example:
        >>> ids = js.from_list([[0, 2, 0], [1]])
        >>> js.scatter_add(jnp.zeros((2, 3)), ids, ids.with_values(jnp.ones(4))).tolist()
        [[2.0, 0.0, 1.0], [0.0, 1.0, 0.0]]
    """
    x = checks.as_array(x, "x")
    (index, terms), levels = unpack_together([ids, updates], ["ids", "updates"])
    nesting.refuse_nested(levels, "ids", "scatter_add")
    index = checks.as_indices(index, "ids", ndim=1)
    if x.ndim < 2 or len(x) != len(ids) or x.shape[2:] != terms.shape[1:]:
        raise ValueError(
            f"x must be [B, W, ...] with a row for each of the {len(ids)} sequences and the "
            f"trailing shape {terms.shape[1:]} of updates, got shape {x.shape}."
        )
    checks.check_same_dtype(x, "x", terms, "updates")
    checks.check_size(x.shape[0] * x.shape[1], "B * W")
    if (host := nesting.host_values(index, levels)) is not None:
        checks.check_range(host, x.shape[1], "ids", f"x has {x.shape[1]} columns.")
    return _scatter_add(x, index, terms, levels[0])  # type: ignore[no-any-return]
