"""Padding the ends of each sequence."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxseq._base import checks, coerce
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import in_range, iota, take_rows, where_rows
from jaxseq._base.tracing.transforms import Tree
from jaxseq._core import unpacking
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, unpack
from jaxseq._core.roles import PerSequence, Resized, Shared
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.scatter.gather_scatter import gather


def _capacity(r: Ragged[Any], *_: Any, sides: tuple[int, int], **__: Any) -> int:
    return len(r.flat_values) + (len(r.levels[-1]) - 1) * sum(sides)


def _reflect(position: Array, last: Array) -> Array:
    """Folds a position into `[0, last]`. Reflections repeat with the period `2 * last`."""
    laps, rest = jnp.divmod(position, jnp.maximum(last, 1))
    return where_rows(last > 0, jnp.where(laps % 2 == 0, rest, last - rest))


@op(cost=2, sizes=_capacity, moves=True)
def _pad(
    r: Ragged,
    is_real: PerSequence[Array],
    fill: Shared[Array | None],
    *,
    sides: tuple[int, int],
    mode: str,
) -> Resized[Ragged]:
    """`is_real` tells an empty sequence from one in an outer level's tail, which stays empty."""
    lengths, capacity = offset_math.lengths(r.offsets), _capacity(r, sides=sides)
    grows = is_real if mode == "constant" else lengths > 0
    offsets = r.offsets + offset_math.prefix_sums(grows) * sum(sides)
    per_sequence = jnp.stack([r.offsets[:-1], lengths, offsets[:-1] + sides[0]], 1)
    start, length, origin = take_rows(per_sequence, offset_math.segment_ids(offsets, capacity)).T
    position, used = iota(capacity) - origin, offset_math.in_use(offsets, capacity)
    if mode == "constant":
        is_inside = used & in_range(position, length)
        rows = gather(r.values, jnp.where(is_inside, start + position, -1), repeats=1)
        return Ragged.unchecked(where_rows(is_inside | ~used, rows, fill), offsets)
    inside = position.clip(0, length - 1) if mode == "edge" else _reflect(position, length - 1)
    rows = gather(r.values, jnp.where(used, start + inside, -1), repeats=1 + sum(sides))
    return Ragged.unchecked(rows, offsets)


def pad(
    r: Tree,
    width: int | Sequence[int],
    *,
    mode: str = "constant",
    fill: Values | Mapping[Any, Values] = 0,
) -> Tree:
    """Pads both ends of each sequence, as `np.pad` does. For a dense array use `to_padded`.

    Args:
        r: A batch of B sequences, or a pytree of them.
        width: Static: `(left, right)`, or one int for both.
        mode: `"constant"` adds `fill`. `"edge"` repeats the element at the end, and `"reflect"`
            mirrors the sequence there. Those two leave an empty sequence empty.
        fill: A scalar or one row. For a dict, perhaps a dict of those.

    Returns:
        A batch whose capacity has grown by `B * (left + right)`.

    Example:
        >>> r = js.from_list([[1, 2, 3], [], [4]])
        >>> js.pad(r, (1, 0), fill=9)
        Ragged([[9, 1, 2, 3], [9], [9, 4]], dtype=int32, capacity=7)
        >>> js.pad(r, 2, mode="reflect").tolist()
        [[3, 2, 1, 2, 3, 2, 1], [], [4, 4, 4, 4, 4]]
    """
    sides = checks.as_sides(width, "width")
    mode = checks.as_choice(mode, "mode", ["constant", "edge", "reflect"])

    def apply(r: Any, name: str, fill: Any = 0) -> Ragged[Any]:
        values, _ = unpack(r, name)
        checks.check_size(_capacity(r, sides=sides), "The capacity with the padding")
        if mode == "constant":
            fill = coerce.as_fill(fill, values.dtype, "fill", values.shape[1:])
        elif not (isinstance(fill, int | float) and fill == 0):
            raise ValueError(f'fill is for mode="constant", but mode is "{mode}". Leave one out.')
        return _pad(r, True, fill if mode == "constant" else None, sides=sides, mode=mode)

    return unpacking.each_batch(apply, r, "r", fill=fill)
