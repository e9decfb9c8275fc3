"""Choosing, repeating and joining whole sequences."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._core import checks, dtypes, nesting
from jaxseq._core import offsets as offset_math
from jaxseq._core.arrays import any_set, fold, iota, within
from jaxseq._core.checks import Values
from jaxseq._core.nesting import Levels
from jaxseq._core.ragged import Ragged, common_levels, nest, unpack
from jaxseq._core.transforms import jit
from jaxseq._sequence import runs


def take_checked(x: Array, levels: Levels, index: Array, sizes: Sequence[int], bad: Any) -> Ragged:
    bad |= ~offset_math.all_valid(levels, len(x))
    all_runs = [runs.runs_of(offsets) for offsets in levels]
    return nest(*runs.select(x, all_runs, index, sizes, bad, unique=False))  # type: ignore[no-any-return]


@jit(3)
def _take(x: Array, levels: Levels, index: Array, sizes: tuple[int, ...]) -> Ragged:
    return take_checked(x, levels, index, sizes, any_set(~within(index, len(levels[0]) - 1)))


def _slots_taken(levels: Levels, index: Array) -> list[int | None]:
    """How many slots of each level the chosen sequences fill; None where that is traced."""
    needed: list[int | None] = []
    starts = checks.concrete(index)
    ends = None if starts is None else starts + 1
    for offsets in map(checks.concrete, levels):
        if offsets is None or starts is None:
            return needed + [None] * (len(levels) - len(needed))
        starts, ends = offsets[starts], offsets[ends]
        needed.append(int((ends - starts).sum(dtype=np.int64)))
    return needed


def take(r: Ragged, index: Values, *, capacity: int | Sequence[int] | None = None) -> Ragged:
    """Picks whole sequences of the outermost level, in any order and with repeats.

    Args:
        r: A batch of B sequences.
        index: `[M]` integers in `[0, B)`.
        capacity: The slots of the result; for nested input, one number for each level. Defaults
            to an exact fit, and is required when `index` or the offsets are traced.

    Returns:
        A batch of M sequences.

    Example:
        >>> js.take(js.from_list([[1, 2], [], [3]]), [2, 0, 2])
        Ragged([[3], [1, 2], [3]], dtype=int32, capacity=4)
    """
    values, levels = unpack(r, "r")
    index = checks.as_indices(index, "index", ndim=1)
    checks.check_range(index, len(r), "index", f"The batch has {len(r)} sequences.")
    pairs = zip(_slots_taken(levels, index), checks.per_level(capacity, len(levels)), strict=True)
    return _take(values, levels, index, tuple(checks.fit(*pair, "capacity") for pair in pairs))


@jit(3, 4)
def _repeat(x: Array, offsets: Array, counts: Array, capacity: int, batch: int) -> Ragged:
    copies = offset_math.from_lengths(jnp.broadcast_to(counts, len(offsets) - 1), batch)
    index = offset_math.segment_ids(copies, batch)
    return take_checked(x, [offsets], index, [capacity], copies[-1] > batch)


def repeat(
    r: Ragged, counts: Values, *, capacity: int | None = None, num_sequences: int | None = None
) -> Ragged:
    """Repeats sequence `i` `counts[i]` times, each copy a sequence of its own.

    Args:
        r: A batch of B sequences, not nested.
        counts: A scalar or `[B]`, not negative.
        capacity: The slots of the result. Defaults to an exact fit; required when traced.
        num_sequences: The sequences of the result, likewise. Spare ones are empty.

    Example:
        >>> js.repeat(js.from_list([[1, 2], [3], [4]]), [2, 0, 1])
        Ragged([[1, 2], [1, 2], [4]], dtype=int32, capacity=5)
    """
    values, offsets = nesting.unpack_flat(r, "r", "repeat")
    counts, _ = nesting.counts_per_sequence(counts, [offsets], "counts")
    times, lengths = checks.concrete(counts), nesting.host_lengths([offsets])
    copies = slots = None
    if times is not None:
        times = np.zeros(len(offsets) - 1, np.int64) + times
        copies, slots = times.sum(), None if lengths is None else times @ lengths
    batch = checks.fit(copies, num_sequences, "num_sequences", "sequences")
    return _repeat(values, offsets, counts, checks.fit(slots, capacity, "capacity"), batch)


def _any_invalid(xs: Sequence[Array], levels: Sequence[Levels]) -> Array:
    return ~fold(jnp.logical_and, list(map(offset_math.all_valid, levels, map(len, xs))))


@jit()
def _append(xs: Sequence[Array], levels: Sequence[Levels]) -> Ragged:
    sizes = list(zip(*map(offset_math.capacities, levels, map(len, xs)), strict=True))
    joined = []
    for pieces in map(runs.side_by_side, zip(*levels, strict=True), sizes):
        starts, lengths = map(jnp.concatenate, zip(*pieces, strict=True))
        joined.append((starts, lengths))
    index, bad = iota(len(joined[0][0])), _any_invalid(xs, levels)
    totals = [sum(level) for level in sizes]
    return nest(*runs.select(jnp.concatenate(xs), joined, index, totals, bad, unique=True))  # type: ignore[no-any-return]


@jit()
def _interleave(xs: Sequence[Array], levels: Sequence[Levels], outer: Levels) -> Ragged:
    x = jnp.concatenate(xs)
    pieces = runs.side_by_side(list(map(offset_math.innermost, levels)), list(map(len, xs)))
    starts, lengths = (jnp.stack(part, 1).reshape(-1) for part in zip(*pieces, strict=True))
    values, offsets = runs.pack(x, (starts, lengths), len(x), _any_invalid(xs, levels))
    return nest(values, (*outer, offsets[:: len(xs)]))  # type: ignore[no-any-return]


def concatenate(rs: Sequence[Ragged], *, axis: int) -> Ragged:
    """Joins batches. The result's capacity is the sum of theirs, and its dtype the common one.

    Args:
        rs: Batches of equal depth and trailing shape.
        axis: 0 appends the batches. 1 joins sequence `i` of each, at the innermost level.

    Example:
        >>> a, b = js.from_list([[1, 2], [3]]), js.from_list([[7], [8]])
        >>> js.concatenate([a, b], axis=1)
        Ragged([[1, 2, 7], [3, 8]], dtype=int32, capacity=5)
        >>> js.concatenate([a, b], axis=0)
        Ragged([[1, 2], [3], [7], [8]], dtype=int32, capacity=5)
    """
    if not isinstance(rs, list | tuple):
        raise TypeError(f"rs must be a list of Ragged, got {checks.describe(rs)}.")
    if not rs:
        raise ValueError("rs must hold at least one Ragged, got none.")
    if checks.as_int(axis, "axis") not in (0, 1):
        raise ValueError(f"axis must be 0 (append the batches) or 1 (join sequences), got {axis}.")
    xs, levels = zip(*(unpack(r, f"rs[{i}]") for i, r in enumerate(rs)), strict=True)
    outer = levels[0][:-1]
    for i, (x, theirs) in enumerate(zip(xs, levels, strict=True)):
        if (len(theirs), x.shape[1:]) != (len(levels[0]), xs[0].shape[1:]):
            raise ValueError(
                f"rs[{i}] has {len(theirs)} levels and trailing shape {x.shape[1:]}, but rs[0] has "
                f"{len(levels[0])} and {xs[0].shape[1:]}. They must agree."
            )
        batches = len(levels[0][-1]) - 1, len(theirs[-1]) - 1
        if axis == 1 and batches[0] != batches[1]:
            raise ValueError(
                f"axis=1 joins sequence i of each batch, but rs[0] has {batches[0]} sequences and "
                f"rs[{i}] has {batches[1]}. To append batches use axis=0."
            )
        if axis == 1 and outer:
            outer = common_levels(
                outer, theirs[:-1], batches, f"The outer levels of rs[0] and rs[{i}]"
            )
    checks.check_size(sum(map(len, xs)), "The sum of the capacities")
    if len({x.dtype for x in xs}) > 1:
        common = dtypes.promote(*xs)
        for i, (x, theirs) in enumerate(zip(xs, levels, strict=True)):
            if (host := nesting.host_values(x, theirs)) is not None:
                checks.cast_exactly(host, common, f"rs[{i}]")
        xs = tuple(x.astype(common) for x in xs)
    return _interleave(xs, levels, outer) if axis else _append(xs, levels)
