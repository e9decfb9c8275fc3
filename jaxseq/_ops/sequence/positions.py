"""Reading and writing at a list of positions in each sequence."""

from __future__ import annotations

from typing import Any, cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks, coerce, dtypes
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import from_blocks, in_range, unsqueeze_to, where_rows
from jaxseq._core import local_indices, unpacking
from jaxseq._core.concrete import host_lengths, host_values
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, V, repack, unpack, unpack_together
from jaxseq._core.roles import PerSequence, PerSlot, Shared
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.offsets.offset_math import Levels
from jaxseq._kernels.rearrange import ranges
from jaxseq._kernels.scatter import gather_scatter
from jaxseq._kernels.segment.segment_reduce import count

_FIX = "Pass fill= to allow that."


def _read(x: Array, source: Array, fill: Array | None, repeats: int | None) -> Array:
    """Each feature by its own `source`: zero where that is negative, and past the end `fill`."""
    if source.ndim > 1:
        return jax.vmap(lambda x, source: _read(x, source, fill, repeats), 1, 1)(x, source)
    if fill is None:
        return ranges.read(x, source, repeats=repeats)
    return where_rows(source >= 0, gather_scatter.gather(x, source, fill, repeats=repeats))


@op(cost=2, moves=True)
def _take_along(positions: Ragged, r: Ragged, fill: Shared[Array | None]) -> PerSlot[Array]:
    return _read(r.values, local_indices.to_slots(positions, r), fill, None)


@op(cost=1, moves=True)
def _take_one(
    r: Ragged, index: PerSequence[Array], fill: Shared[Array | None]
) -> PerSequence[Array]:
    x, offsets = r.values, r.offsets
    starts, lengths = (unsqueeze_to(part, index.ndim) for part in ranges.from_offsets(offsets))
    source = jnp.where(in_range(index, lengths), starts + index, len(x))
    if fill is None:
        source = jnp.where((lengths == 0) & (index == -1), -1, source)
    return _read(x, source, fill, 1)


def _check_trailing(index: Array, values: Array) -> None:
    if index.shape[1:] != values.shape[1 : index.ndim]:
        raise ValueError(
            f"positions must be scalars or match the trailing shape {values.shape[1:]} of r, "
            f"got trailing shape {index.shape[1:]}. To read a whole row for each, use gather."
        )


def _take_one_per_sequence(values: Array, levels: Levels, positions: Any, fill: Any) -> Any:
    positions, levels = unpacking.one_per_sequence(positions, levels, "positions")
    index, batch = coerce.as_indices(positions, "positions"), len(levels[-1]) - 1
    if index.shape[:1] != (batch,):
        raise ValueError(
            f"positions must be a Ragged, or have one row for each of the {batch} sequences; got "
            f"shape {index.shape}."
        )
    _check_trailing(index, values)
    host, lengths = checks.concrete(index), host_lengths(levels)
    if fill is None and host is not None and lengths is not None:
        host = host[: len(lengths)]
        (sequences,) = np.nonzero((lengths > 0) | (host != -1).any(tuple(range(1, host.ndim))))
        local_indices.check_positions(host[sequences], sequences, lengths, "positions", _FIX)
    return _take_one(repack(values, levels), index, fill)


@overload
def take_along(r: Ragged[V], positions: Ragged[V], *, fill: Values | None = None) -> Ragged[V]: ...
@overload
def take_along(
    r: Ragged[V], positions: Values | Ragged[Any], *, fill: Values | None = None
) -> V: ...
def take_along(
    r: Ragged[Any], positions: Values | Ragged[Any], *, fill: Values | None = None
) -> Array | Ragged[Any]:
    """Reads each sequence at its own positions.

    Scalar positions pick whole rows. Positions with trailing axes, as `argsort`, `top_k` and
    `argmax` return, pick for each feature independently: `[M, 2]` is a position for each of two
    features, and not a pair of rows. For rows, such as the neighbors from `knn`, use `gather`.

    Args:
        r: B sequences with values `[N, ...]`.
        positions: B sequences of positions, with values `[M, ...]`. Or one for each sequence,
            `[B, ...]`, where the -1 that `argmax` gives for an empty sequence reads zero.
        fill: A scalar for positions outside their sequence, that -1 included. Without it they are
            an error or, when traced, NaN.

    Returns:
        Values `[M, ...]` with the offsets of `positions`, or `[B, ...]`.

    Example:
        >>> r = js.from_list([[10, 20, 30], [40]])
        >>> js.take_along(r, js.from_list([[2, 0], [0, 0, 0]]))
        Ragged([[30, 10], [40, 40, 40]], dtype=int32, capacity=5)
        >>> js.take_along(r, js.argmax(r))
        Array([30, 40], dtype=int32)
    """
    values, levels = unpack(r, "r")
    fill = None if fill is None else coerce.as_fill(fill, values.dtype, "fill")
    if not isinstance(positions, Ragged) or len(positions.levels) == len(levels) - 1:
        return cast(Array, _take_one_per_sequence(values, levels, positions, fill))
    index = local_indices.as_index(positions, "positions", levels, "r")
    _check_trailing(index.flat_values, values)
    if fill is None:
        local_indices.check_range(index, levels, "positions", _FIX)
    return _take_along(index, r, fill)


@op(cost=2)
def _scatter_add(ids: Ragged, updates: PerSlot[Array], x: PerSequence[Array]) -> PerSequence[Array]:
    width, offsets = x.shape[1], ids.offsets
    used, is_inside = offset_math.in_use(offsets, ids.capacity), in_range(ids.values, width)
    slots = offset_math.segment_ids(offsets, ids.capacity) * width + ids.values
    result = gather_scatter.scatter_add(
        from_blocks(x), jnp.where(used & is_inside, slots, -1), updates
    )
    is_whole = count(~is_inside, offsets) == 0
    return where_rows(is_whole, result.reshape(x.shape), dtypes.missing(x.dtype))


def scatter_add(x: Values, ids: Ragged, updates: Ragged) -> Array:
    """Adds into one row for each sequence: `out[i, ids[j]] += updates[j]` for `j` in sequence `i`.

    Args:
        x: `[B, W, ...]`.
        ids: Integers `[N]` in `[0, W)`, not nested. A traced id out of range makes its row NaN.
        updates: `[N, ...]` in the dtype of `x`, with the offsets of `ids`.

    Example:
        >>> ids = js.from_list([[0, 2, 0], [1]])
        >>> js.scatter_add(jnp.zeros((2, 3)), ids, ids.with_values(jnp.ones(4))).tolist()
        [[2.0, 0.0, 1.0], [0.0, 1.0, 0.0]]
    """
    x = coerce.as_array(x, "x")
    (index, rows), levels = unpack_together([ids, updates], ["ids", "updates"])
    unpacking.refuse_nested(levels, "ids", "scatter_add")
    index = unpacking.as_index_values(index, levels, "ids", ndim=1)
    if x.ndim < 2 or len(x) != len(ids) or x.shape[2:] != rows.shape[1:]:
        raise ValueError(
            f"x must be [B, W, ...] with a row for each of the {len(ids)} sequences and the "
            f"trailing shape {rows.shape[1:]} of updates, got shape {x.shape}."
        )
    checks.check_same_dtype(x, "x", rows, "updates")
    checks.check_size(x.shape[0] * x.shape[1], "B * W")
    if (host := host_values(index, levels)) is not None:
        checks.check_range(host, x.shape[1], "ids", f"x has {x.shape[1]} columns.")
    return _scatter_add(repack(index, levels), rows, x)
