"""Choosing and repeating whole sequences."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks, coerce, dtypes
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import in_range, take_rows
from jaxseq._base.tracing.transforms import Tree
from jaxseq._core import bucketing, unpacking
from jaxseq._core.bucketing import Offsets, Rows, Size
from jaxseq._core.concrete import host_lengths
from jaxseq._core.ragged import Ragged, nest_result, unpack
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.offsets.offset_math import Levels
from jaxseq._kernels.rearrange import ranges
from jaxseq._kernels.scatter.gather_scatter import gather

_Sizes = int | Sequence[int] | None


@bucketing.jit("sizes")
def _take(x: Array, levels: Levels, index: Array, sizes: tuple[int, ...]) -> Ragged[Any]:
    values, (outer, *inner) = ranges.take(x, levels, index, sizes)
    outer = validity.invalidate(outer, sizes[0], ~in_range(index, len(levels[0]) - 1))
    return nest_result(values, [outer, *inner])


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


@bucketing.jit()
def _take_rows(x: Array, index: Array) -> Array:
    return gather(x, index, jnp.asarray(dtypes.missing(x.dtype)))


def take(r: Tree, index: Values, *, capacity: _Sizes | Mapping[Any, _Sizes] = None) -> Tree:
    """Picks whole sequences of the outermost level, in any order and with repeats.

    Args:
        r: A batch of B sequences, or a pytree of such batches and `[B, ...]` arrays.
        index: `[M]` integers in `[0, B)`. For a mask write `r[mask]`.
        capacity: The slots of the result; for nested input, one number for each level; for a
            dict, perhaps a dict of those. Defaults to an exact fit, and is required when `index`
            or the offsets are traced.

    Returns:
        M sequences or rows in place of B.

    Example:
        >>> js.take(js.from_list([[1, 2], [], [3]]), [2, 0, 2])
        Ragged([[3], [1, 2], [3]], dtype=int32, capacity=4)
    """
    leaves, _ = unpacking.named_leaves(r, "r")
    batches = [x for x in leaves.values() if isinstance(x, Ragged)]
    if not batches:
        unpack(r, "r")
    rows, batch = coerce.as_indices(index, "index", ndim=1), len(batches[0])
    checks.check_range(rows, batch, "index", f"The batch has {batch} sequences.")
    given = dict.fromkeys(leaves, capacity)
    if isinstance(capacity, Mapping):
        given = {f"r[{key!r}]": size for key, size in capacity.items()}
        for name in given.keys() - leaves.keys():
            raise ValueError(f"capacity has an entry for {name}, but r holds {list(leaves)}.")

    def apply(x: Any, name: str) -> Any:
        x = x if isinstance(x, Ragged) else coerce.as_array(x, name)
        if x.shape[:1] != (batch,):
            raise ValueError(f"{name} must have {batch} rows like the others, got shape {x.shape}.")
        if not isinstance(x, Ragged):
            return _take_rows(Rows(x), Rows(rows), trim_to=(len(rows),))
        values, levels = unpack(x, name)
        sizes = checks.per_level(given.get(name), len(levels))
        pairs = zip(_slots_taken(levels, rows), sizes, strict=True)
        capacities = tuple(checks.resolve_size(*pair, "capacity") for pair in pairs)
        marked = Rows(values), Offsets(levels), Rows(rows, fill=-1), Size(capacities)
        return _take(*marked, trim_to=(len(rows), *capacities))

    return unpacking.each_batch(apply, r, "r")


@bucketing.jit("capacity", "batch")
def _repeat(x: Array, offsets: Array, counts: Array, capacity: int, batch: int) -> Ragged:
    copies = validity.from_lengths(jnp.broadcast_to(counts, len(offsets) - 1), batch)
    index = offset_math.segment_ids(copies, batch)
    values, (new_offsets,) = ranges.take(x, [offsets], index, [capacity])
    # Copies that did not all fit, or a negative count.
    bad_sequences = take_rows(copies, index + 1) > batch
    return nest_result(
        values,
        [validity.invalidate(new_offsets, capacity, bad_sequences, bad_batch=copies[-1] > batch)],
    )


def repeat(
    r: Ragged, counts: Values, *, capacity: int | None = None, num_sequences: int | None = None
) -> Ragged:
    """Repeats sequence `i` `counts[i]` times, each copy a sequence of its own.

    Args:
        r: A batch of B sequences, not nested.
        counts: A scalar or `[B]`, not negative.
        capacity: The slots of the result. Defaults to an exact fit; required when traced.
        num_sequences: The sequences of the result, likewise. Extra ones are empty.

    Example:
        >>> js.repeat(js.from_list([[1, 2], [3], [4]]), [2, 0, 1])
        Ragged([[1, 2], [1, 2], [4]], dtype=int32, capacity=5)
    """
    values, offsets = unpacking.unpack_flat(r, "r", "repeat")
    counts, _ = unpacking.counts_per_sequence(counts, [offsets], "counts")
    times, lengths = checks.concrete(counts), host_lengths([offsets])
    copies = slots = None
    if times is not None:
        times = np.zeros(len(offsets) - 1, np.int64) + times
        counts = coerce.as_indices(times, "counts")  # A scalar would repeat added sequences too.
        copies, slots = times.sum(), None if lengths is None else times @ lengths
    batch = checks.resolve_size(copies, num_sequences, "num_sequences", "sequences")
    size = checks.resolve_size(slots, capacity, "capacity")
    marked = Rows(values), Offsets(offsets), Rows(counts), Size(size), Size(batch)
    return _repeat(*marked, trim_to=(batch, size))
