"""Finding places in sorted sequences."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks, dtypes
from jaxseq._base.indexing import per_row
from jaxseq._base.transforms import jit
from jaxseq._core import pairing, unpacking
from jaxseq._core.concrete import host_lengths, host_values
from jaxseq._core.ragged import Ragged, V, nest, unpack
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels.barrier import pinned
from jaxseq._kernels.offsets import Levels
from jaxseq._kernels.order import order_key
from jaxseq._kernels.search import insertion_slots


@jit(4)
def _searchsorted(x: Array, levels: Levels, wanted: Array, theirs: Levels, right: bool) -> Array:
    offsets, cuts = offset_math.innermost(levels), offset_math.innermost(theirs)
    starts, ends = (offset_math.expand(at, cuts, len(wanted)) for at in (offsets[:-1], offsets[1:]))

    def search(keys: Array, wanted: Array) -> Array:
        if keys.ndim > 1:
            return jax.vmap(search, 1, 1)(keys, wanted)
        first, end = (
            jnp.broadcast_to(per_row(x, wanted.ndim), wanted.shape) for x in (starts, ends)
        )
        return insertion_slots(keys, wanted, first, end, right) - first

    places = search(order_key(pinned(x)), order_key(pinned(wanted)))
    return offset_math.without_tail(places, cuts)


def _check_sorted(values: Array, levels: Levels) -> None:
    host, lengths = host_values(values, levels), host_lengths(levels)
    if host is None or lengths is None:
        return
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
        r: B ascending sequences, as `sort` orders them: each feature on its own.
        x: B sequences, of any shape if `r` holds scalars, and else with its trailing shape.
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
    _check_sorted(values, levels)
    values, wanted = unpacking.in_common_dtype([values, wanted], [levels, theirs], ["r", "x"])
    cuts = pairing.result_offsets(theirs[-1], len(wanted), levels[-1], len(values), "x and r")
    return nest(_searchsorted(values, levels, wanted, theirs, right), (*theirs[:-1], cuts))
