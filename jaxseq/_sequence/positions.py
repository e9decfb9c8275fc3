"""Reading and writing at a list of places for each sequence."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks, coerce, dtypes
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import from_blocks, per_row, take_rows, where_rows, within
from jaxseq._base.transforms import jit
from jaxseq._core import unpacking
from jaxseq._core.levels import common_levels
from jaxseq._core.ragged import Ragged, V, nest, unpack, unpack_together
from jaxseq._kernels import gather_scatter, runs, validity
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels.offsets import Levels


@jit()
def _take_along(x: Array, levels: Levels, places: Array, their_levels: Levels) -> Ragged[Any]:
    offsets, cuts = offset_math.innermost(levels), offset_math.innermost(their_levels)
    ids = offset_math.segment_ids(cuts, len(places))
    starts, lengths = (per_row(take_rows(part, ids), places.ndim) for part in runs.runs_of(offsets))
    source = jnp.where(within(places, lengths), starts + places, len(x))
    source = where_rows(offset_math.used(cuts, len(places)), source, -1)

    def read(x: Array, source: Array) -> Array:
        if source.ndim > 1:
            return jax.vmap(read, 1, 1)(x, source)
        return runs.read(x, source, repeats=None)

    bad = ~validity.all_valid(levels, len(x))
    wrong = ~validity.is_readable(levels[-1], len(x))
    inner = validity.invalidate(their_levels[-1], len(places), wrong, bad=bad)
    return nest(read(x, source), (*their_levels[:-1], inner))


def take_along(r: Ragged[V], positions: Ragged[V]) -> Ragged[V]:
    """Reads each sequence at its own list of positions.

    Args:
        r: B sequences with values `[N, ...]`.
        positions: B sequences of places within them. Values `[M]` pick whole rows. Values
            `[M, ...]`, as `argsort` and `top_k` return, pick for each feature on its own:
            `[M, 2]` is a position for each of two features, and not a pair of rows.

    Returns:
        Values `[M, ...]` with the offsets of `positions`.

    Example:
        >>> js.take_along(js.from_list([[10, 20, 30], [40]]), js.from_list([[2, 0], [0, 0, 0]]))
        Ragged([[30, 10], [40, 40, 40]], dtype=int32, capacity=5)
    """
    (values, levels), (places, theirs) = unpack(r, "r"), unpack(positions, "positions")
    places = coerce.as_indices(places, "positions")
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
    host = unpacking.host_values(places, theirs)
    lengths, counts = unpacking.host_lengths(levels), unpacking.host_lengths(theirs)
    if host is not None and lengths is not None and counts is not None:
        ids = np.repeat(np.arange(len(lengths)), counts)
        outside = np.argwhere(~within(host, per_row(lengths[ids], host.ndim)))
        if len(outside):
            owner = ids[outside[0, 0]]
            fix = f"Sequence {owner} has {lengths[owner]} elements."
            checks.check_range(host[tuple(outside[0])], lengths[owner], "positions", fix)
    return _take_along(values, levels, places, theirs)


@jit()
def _scatter_add(x: Array, ids: Array, updates: Array, offsets: Array) -> Array:
    width = x.shape[1]
    lands = offset_math.used(offsets, len(ids)) & within(ids, width)
    target = jnp.where(lands, offset_math.segment_ids(offsets, len(ids)) * width + ids, -1)
    result = gather_scatter.scatter_add(from_blocks(x), target, updates)
    readable = validity.is_readable(offsets, len(ids))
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
    x = coerce.as_array(x, "x")
    (index, terms), levels = unpack_together([ids, updates], ["ids", "updates"])
    unpacking.refuse_nested(levels, "ids", "scatter_add")
    index = coerce.as_indices(index, "ids", ndim=1)
    if x.ndim < 2 or len(x) != len(ids) or x.shape[2:] != terms.shape[1:]:
        raise ValueError(
            f"x must be [B, W, ...] with a row for each of the {len(ids)} sequences and the "
            f"trailing shape {terms.shape[1:]} of updates, got shape {x.shape}."
        )
    checks.check_same_dtype(x, "x", terms, "updates")
    checks.check_size(x.shape[0] * x.shape[1], "B * W")
    if (host := unpacking.host_values(index, levels)) is not None:
        checks.check_range(host, x.shape[1], "ids", f"x has {x.shape[1]} columns.")
    return _scatter_add(x, index, terms, levels[0])
