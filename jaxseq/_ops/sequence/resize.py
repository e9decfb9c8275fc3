"""The same sequences in other sizes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxseq._base import checks, dtypes
from jaxseq._base.indexing import pad_rows
from jaxseq._base.tracing.transforms import Tree
from jaxseq._core import unpacking
from jaxseq._core.concrete import host_lengths, slots_in_use
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, nest, sizes_of, unpack
from jaxseq._core.roles import Rows, Size
from jaxseq._kernels.offsets import offset_math, validity

_Sizes = int | Sequence[int | None] | None


def _pad_or_truncate(x: Array, size: int) -> Array:
    """To `size` entries, padding with the last."""
    return jnp.concatenate([x[:size], jnp.broadcast_to(x[-1], max(size - len(x), 0))])


@op(cost=1, sizes=lambda r, sizes: sizes, moves=True)
def _resize(r: Rows[Ragged], *, sizes: Size[tuple[int, ...]]) -> Rows[Ragged]:
    """`sizes` is B and then each level's capacity. The result is invalid if anything is lost."""
    result, levels, capacities = [], r.levels, sizes_of(r)[1:]
    for level, (batch, size) in enumerate(itertools.pairwise(sizes)):
        offsets = offset_math.innermost(levels[: level + 1])
        new_offsets = _pad_or_truncate(offsets, batch + 1)
        is_cut = new_offsets[-1] != offsets[-1]
        bad_batch = is_cut | ~validity.is_valid(levels[level], capacities[level])
        unreadable = ~validity.is_readable(levels[level], capacities[level])
        bad_sequences = pad_rows(unreadable, after=batch - len(unreadable))
        result.append(validity.invalidate(new_offsets, size, bad_sequences, bad_batch=bad_batch))
    x = offset_math.mask_tail(r.flat_values, offsets)
    if not dtypes.is_numeric(x.dtype):  # lax.pad takes no random keys.
        x = jnp.concatenate([x, jnp.zeros((sizes[-1], *x.shape[1:]), x.dtype)])
        return nest(x[: sizes[-1]], result)
    return nest(pad_rows(x, after=sizes[-1] - len(x)), result)


def _checked_resize(r: Any, name: str, num_sequences: Any = None, capacity: Any = None) -> Any:
    _, levels = unpack(r, name)
    lengths = host_lengths(levels[:1])
    filled = None if lengths is None else int(lengths.nonzero()[0].max(initial=-1)) + 1
    batch = len(r) if num_sequences is None else num_sequences
    sizes = [checks.resolve_size(filled, batch, "num_sequences", "sequences")]
    old, new = sizes_of(r)[1:], checks.per_level(capacity, len(levels))
    for needed, kept, given in zip(slots_in_use(levels), old, new, strict=True):
        sizes.append(checks.resolve_size(needed, kept if given is None else given, "capacity"))
    return _resize(r, sizes=tuple(sizes))


def resize(
    r: Tree, *, capacity: _Sizes | Mapping[Any, _Sizes] = None, num_sequences: int | None = None
) -> Tree:
    """Changes the static sizes, and no element. Losing one is an error or, when traced, invalid.

    Args:
        r: A batch, or a pytree of them.
        capacity: The new N; for nested input, one for each level; for a dict, perhaps a dict of
            those. None keeps it.
        num_sequences: The new B. Empty sequences are added to the end, or dropped from it.

    Example:
        >>> js.resize(js.from_list([[1, 2], [3]]), capacity=8, num_sequences=3)
        Ragged([[1, 2], [3], []], dtype=int32, capacity=8)
    """
    sizes: dict[str, Any] = {"num_sequences": num_sequences, "capacity": capacity}
    return unpacking.each_batch(_checked_resize, r, "r", **sizes)
