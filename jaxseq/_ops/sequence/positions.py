"""Reading and writing at a list of positions in each sequence."""

from typing import Any, cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks, coerce
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import from_blocks, in_range, take_rows, unsqueeze_to
from jaxseq._base.tracing.transforms import jit
from jaxseq._core import nesting, pairing, unpacking
from jaxseq._core.concrete import host_lengths, host_values
from jaxseq._core.ragged import Ragged, V, nest_result, unpack, unpack_together
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.offsets.offset_math import Levels
from jaxseq._kernels.rearrange import ranges
from jaxseq._kernels.scatter import gather_scatter


def _read(x: Array, source: Array, repeats: int | None) -> Array:
    if source.ndim > 1:
        return jax.vmap(_read, (1, 1, None), 1)(x, source, repeats)
    return ranges.read(x, source, repeats=repeats)


@jit()
def _take_along(x: Array, levels: Levels, index: Array, index_levels: Levels) -> Ragged[Any]:
    offsets, index_offsets = offset_math.innermost(levels), offset_math.innermost(index_levels)
    ids = offset_math.segment_ids(index_offsets, len(index))
    starts, lengths = (
        unsqueeze_to(take_rows(part, ids), index.ndim) for part in ranges.from_offsets(offsets)
    )
    source = jnp.where(in_range(index, lengths), starts + index, len(x))
    source = offset_math.mask_tail(source, index_offsets, -1)
    bad_batch = ~validity.all_valid(levels, len(x))
    bad_sequences = ~validity.is_readable(levels[-1], len(x))
    inner = validity.invalidate(index_levels[-1], len(index), bad_sequences, bad_batch=bad_batch)
    return nest_result(_read(x, source, None), (*index_levels[:-1], inner))


@nesting.per_sequence
def _take_one(x: Array, offsets: Array, index: Array) -> Array:
    starts, lengths = (unsqueeze_to(part, index.ndim) for part in ranges.from_offsets(offsets))
    source = jnp.where(in_range(index, lengths), starts + index, len(x))
    return _read(x, jnp.where((lengths == 0) & (index == -1), -1, source), 1)


def _check_positions(index: np.ndarray, sequences: np.ndarray, lengths: np.ndarray) -> None:
    outside = np.argwhere(~in_range(index, unsqueeze_to(lengths[sequences], index.ndim)))
    if len(outside):
        sequence = sequences[outside[0, 0]]
        fix = f"Sequence {sequence} has {lengths[sequence]} elements."
        checks.check_range(index[tuple(outside[0])], lengths[sequence], "positions", fix)


def _check_trailing(index: Array, values: Array) -> None:
    if index.shape[1:] != values.shape[1 : index.ndim]:
        raise ValueError(
            f"positions must be scalars or match the trailing shape {values.shape[1:]} of r, "
            f"got trailing shape {index.shape[1:]}."
        )


def _take_one_per_sequence(values: Array, levels: Levels, positions: Any) -> Any:
    positions, levels = unpacking.one_per_sequence(positions, levels, "positions")
    index, batch = coerce.as_indices(positions, "positions"), len(levels[-1]) - 1
    if index.shape[:1] != (batch,):
        raise ValueError(
            f"positions must be a Ragged, or have one row for each of the {batch} sequences; got "
            f"shape {index.shape}."
        )
    _check_trailing(index, values)
    host, lengths = checks.concrete(index), host_lengths(levels)
    if host is not None and lengths is not None:
        host = host[: len(lengths)]
        (sequences,) = np.nonzero((lengths > 0) | (host != -1).any(tuple(range(1, host.ndim))))
        _check_positions(host[sequences], sequences, lengths)
    return _take_one(values, levels, index)


@overload
def take_along(r: Ragged[V], positions: Ragged[V]) -> Ragged[V]: ...
@overload
def take_along(r: Ragged[V], positions: Values | Ragged[Any]) -> V: ...
def take_along(r: Ragged[Any], positions: Values | Ragged[Any]) -> Array | Ragged[Any]:
    """Reads each sequence at its own positions.

    Scalar positions pick whole rows. Positions with trailing axes, as `argsort`, `top_k` and
    `argmax` return, pick for each feature independently: `[M, 2]` is a position for each of two
    features, and not a pair of rows. For pairs, call this once for each column.

    Args:
        r: B sequences with values `[N, ...]`.
        positions: B sequences of positions, with values `[M, ...]`. Or one for each sequence,
            `[B, ...]`, where the -1 that `argmax` gives for an empty sequence reads zero.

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
    if not isinstance(positions, Ragged) or len(positions.levels) == len(levels) - 1:
        return cast(Array, _take_one_per_sequence(values, levels, positions))
    index, own_levels = unpack(positions, "positions")
    index = unpacking.as_index_values(index, own_levels, "positions")
    index_levels = pairing.paired_levels(own_levels, levels, "positions", "r")
    _check_trailing(index, values)
    host = host_values(index, index_levels)
    lengths, counts = host_lengths(levels), host_lengths(index_levels)
    if host is not None and lengths is not None and counts is not None:
        _check_positions(host, np.repeat(np.arange(len(lengths)), counts), lengths)
    return _take_along(values, levels, index, index_levels)


@jit()
def _scatter_add(x: Array, ids: Array, updates: Array, offsets: Array) -> Array:
    width = x.shape[1]
    is_kept = offset_math.in_use(offsets, len(ids)) & in_range(ids, width)
    target = jnp.where(is_kept, offset_math.segment_ids(offsets, len(ids)) * width + ids, -1)
    result = gather_scatter.scatter_add(from_blocks(x), target, updates)
    return validity.mark_unreadable(result.reshape(x.shape), offsets, len(ids))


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
    return _scatter_add(x, index, rows, levels[0])
