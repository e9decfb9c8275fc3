"""Choosing whole sequences."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks, coerce, dtypes
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import in_range
from jaxseq._base.tracing.transforms import Tree
from jaxseq._core import unpacking
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, nest, unpack
from jaxseq._core.roles import Indices, Rows, Size
from jaxseq._kernels.offsets import validity
from jaxseq._kernels.offsets.offset_math import Levels
from jaxseq._kernels.rearrange import ranges
from jaxseq._kernels.scatter.gather_scatter import gather

_Sizes = int | Sequence[int] | None


@op(cost=2, sizes=lambda r, index, capacities: (len(index), *capacities), moves=True)
def _take(
    r: Rows[Ragged], index: Indices[Array], *, capacities: Size[tuple[int, ...]]
) -> Rows[Ragged]:
    values, (outer, *inner) = ranges.take(r.flat_values, r.levels, index, capacities)
    outer = validity.invalidate(outer, capacities[0], ~in_range(index, len(r)))
    return nest(values, [outer, *inner])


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


@op(cost=1, sizes=lambda x, index: (len(index),), moves=True)
def _take_rows(x: Rows[Array], index: Rows[Array]) -> Rows[Array]:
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

    def apply(x: Any, name: str, capacity: _Sizes = None) -> Any:
        x = x if isinstance(x, Ragged) else coerce.as_array(x, name)
        if x.shape[:1] != (batch,):
            raise ValueError(f"{name} must have {batch} rows like the others, got shape {x.shape}.")
        if not isinstance(x, Ragged):
            return _take_rows(x, rows)
        _, levels = unpack(x, name)
        pairs = zip(
            _slots_taken(levels, rows), checks.per_level(capacity, len(levels)), strict=True
        )
        return _take(x, rows, capacities=tuple(checks.resolve_size(*n, "capacity") for n in pairs))

    return unpacking.each_batch(apply, r, "r", capacity=capacity)
