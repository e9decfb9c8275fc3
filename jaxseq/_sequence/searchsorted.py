"""Finding places in sorted sequences."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks, dtypes
from jaxseq._base.indexing import per_row, row_size
from jaxseq._base.transforms import jit
from jaxseq._core import pairing, unpacking
from jaxseq._core.concrete import host_lengths, host_values
from jaxseq._core.ragged import Ragged, V, nest, nest_result, unpack
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels import validity
from jaxseq._kernels.barrier import pinned
from jaxseq._kernels.offsets import Levels
from jaxseq._kernels.order import order_key
from jaxseq._kernels.search import insertion_slots
from jaxseq._kernels.segment_reduce import count


def _unsorted(x: Array, offsets: Array) -> Array:
    """`[B]`: which sequences descend somewhere."""
    keys = order_key(x).reshape(len(x), row_size(x))
    falls = (keys < jnp.roll(keys, 1, 0)).astype(np.float32).sum(1) > 0
    return count(falls & (offset_math.entries(offsets, len(x), False) == 0), offsets) > 0


@jit(4, 5)
def _searchsorted(
    x: Array, levels: Levels, wanted: Array, theirs: Levels, right: bool, checked: bool
) -> Ragged[Any]:
    x, wanted = pinned(x), pinned(wanted)
    offsets, cuts = offset_math.innermost(levels), offset_math.innermost(theirs)
    starts, ends = (offset_math.expand(at, cuts, len(wanted)) for at in (offsets[:-1], offsets[1:]))

    def search(x: Array, wanted: Array) -> Array:
        if x.ndim > 1:
            return jax.vmap(search, 1, 1)(x, wanted)
        first, end = (
            jnp.broadcast_to(per_row(at, wanted.ndim), wanted.shape) for at in (starts, ends)
        )
        return insertion_slots(x, wanted, first, end, right) - first

    places, inner = offset_math.without_tail(search(x, wanted), cuts), theirs[-1]
    if not checked:
        wrong = _unsorted(x, offsets) | ~validity.is_readable(levels[-1], len(x))
        inner = validity.invalidate(
            inner, len(wanted), wrong, bad=~validity.is_valid(levels[-1], len(x))
        )
    return nest_result(places, (*theirs[:-1], inner))


def _check_sorted(host: np.ndarray, lengths: np.ndarray) -> None:
    host = host.astype(dtypes.accumulator(host.dtype))
    falls = (host[1:] < host[:-1]) | (np.isnan(host[:-1]) & ~np.isnan(host[1:]))
    owners = np.repeat(np.arange(len(lengths)), lengths)
    found = np.argwhere(falls & per_row(owners[1:] == owners[:-1], host.ndim))
    if len(found):
        raise ValueError(
            f"r must be ascending, but sequence {owners[found[0, 0]]} is not. Use sort."
        )


def searchsorted(r: Ragged[V], x: Ragged[V], *, side: str = "left") -> Ragged[V]:
    """Where each element of `x` would go in the same sequence of `r` to keep it sorted.

    Args:
        r: B ascending sequences, as `sort` orders them: each feature on its own. A traced one
            that is not makes the result invalid.
        x: B sequences, of any shape if `r` holds scalars, and else with its trailing shape.
            Integers and floats are compared exactly.
        side: `"left"` for the first such place, `"right"` for the last.

    Returns:
        int32 positions, shaped like `x` and with its offsets.

    Example:
        >>> js.searchsorted(js.from_list([[1, 3, 3], [5]]), js.from_list([[3, 9], [0]]))
        Ragged([[1, 3], [0]], dtype=int32, capacity=3)
    """
    (values, levels), (wanted, own_levels) = unpacking.unpack_real(r), unpack(x, "x")
    checks.check_real(wanted.dtype, "x")
    right = checks.as_choice(side, "side", ["left", "right"]) == "right"
    theirs = pairing.paired_levels(own_levels, levels, "x", "r")
    if values.shape[1:] != wanted.shape[1 : values.ndim]:
        raise ValueError(
            f"x must have the trailing shape {values.shape[1:]} of r, got {wanted.shape[1:]}."
        )
    host, lengths = host_values(values, levels), host_lengths(levels)
    if host is None or lengths is None:
        return _searchsorted(values, levels, wanted, theirs, right, False)
    _check_sorted(host, lengths)
    # With the offsets as given, so that concrete ones stay concrete.
    return nest(_searchsorted(values, levels, wanted, theirs, right, True).flat_values, theirs)
