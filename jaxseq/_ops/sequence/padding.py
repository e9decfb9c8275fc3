"""To and from padded arrays."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import checks, coerce, dtypes
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import from_blocks, in_range, iota, row_size, where_rows
from jaxseq._core import bucketing, unpacking
from jaxseq._core.bucketing import Offsets, Rows, Size
from jaxseq._core.concrete import host_lengths
from jaxseq._core.ragged import Ragged, nest_result
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.offsets import validity
from jaxseq._kernels.rearrange import ranges
from jaxseq._kernels.scatter.gather_scatter import gather


def _as_width(width: int, others: int) -> Size | int:
    """Marks a padded length for bucketing, unless the result would then be large."""
    return Size(width) if 16 * width * others <= bucketing.MAX_ELEMENTS else width


def _as_padded(x: Values) -> Array:
    if isinstance(x, jax.Array | np.ndarray) and x.ndim > 1:
        checks.check_size(x.shape[0] * x.shape[1], "B * T")
    return coerce.as_array(x, "x")


@bucketing.jit("capacity")
def _from_padded(x: Array, lengths: Array, capacity: int) -> Ragged:
    batch, width = x.shape[:2]
    prefixes = iota(batch) * width, jnp.where(lengths > width, -1, lengths)
    values, offsets = ranges.pack(from_blocks(x), prefixes, capacity)
    return nest_result(values, [offsets])


def from_padded(x: Values, lengths: Values, *, capacity: int | None = None) -> Ragged:
    """Unpads a `[B, T, ...]` array, keeping the first `lengths[i]` steps of row `i`.

    Args:
        x: `[B, T, ...]`. The padding may hold anything.
        lengths: `[B]`, each at most T.
        capacity: The slots of the result; `B * T` by default.

    Example:
        >>> js.from_padded(jnp.array([[1, 2, 0], [3, 0, 0]]), [2, 1])
        Ragged([[1, 2], [3]], dtype=int32, capacity=6)
    """
    x, counts = _as_padded(x), coerce.as_counts(lengths, "lengths")
    if x.ndim < 2 or len(x) != len(counts):
        raise ValueError(
            f"x must be [B, T, ...] with a row for each of the {len(counts)} lengths, "
            f"got shape {x.shape}."
        )
    host = checks.concrete(counts)
    if host is not None and host.max(initial=0) > x.shape[1]:
        raise ValueError(f"lengths holds {host.max()}, but x has only {x.shape[1]} steps.")
    needed = None if host is None else int(host.sum(dtype=np.int64))
    size = checks.resolve_size(
        needed, len(x) * x.shape[1] if capacity is None else capacity, "capacity"
    )
    return _from_padded(Rows(x, axes=2), Rows(counts), Size(size), trim_to=(len(x), size))


@bucketing.jit("capacity")
def _from_mask(x: Array, mask: Array, capacity: int) -> Ragged:
    batch, width = mask.shape
    mask = materialize(mask)
    keep = mask.astype(bool)
    source, offsets = ranges.compact(keep.ravel(), iota(batch + 1) * width, capacity)
    if mask.dtype != bool:
        not_binary = (mask != keep.astype(mask.dtype)).astype(np.float32).sum(1)
        offsets = validity.invalidate(offsets, capacity, not_binary > 0)
    return nest_result(gather(from_blocks(x), source, repeats=1), [offsets])


def from_mask(x: Values, mask: Values, *, capacity: int | None = None) -> Ragged:
    """Unpads a `[B, T, ...]` array by a mask, so padding may be on either side, or inside.

    Args:
        x: `[B, T, ...]`. The padding may hold anything.
        mask: `[B, T]`: true or 1 for a real step, and false or 0 for padding.
        capacity: The slots of the result; `B * T` by default.

    Example:
        >>> js.from_mask(jnp.array([[0, 1, 2], [3, 0, 4]]), [[0, 1, 1], [1, 0, 1]])
        Ragged([[1, 2], [3, 4]], dtype=int32, capacity=6)
    """
    x, mask = _as_padded(x), coerce.as_array(mask, "mask")
    if mask.ndim != 2 or x.shape[:2] != mask.shape:
        raise ValueError(f"x must be [B, T, ...] and mask [B, T], got {x.shape} and {mask.shape}.")
    host = checks.concrete(mask)
    if host is not None and len(not_binary := host[(host != 0) & (host != 1)]):
        raise ValueError(
            f"mask must hold only 0 and 1, got {not_binary[0]}. Compare it, as in mask != 0."
        )
    needed = None if host is None else int(np.count_nonzero(host))
    size = checks.resolve_size(needed, mask.size if capacity is None else capacity, "capacity")
    return _from_mask(Rows(x, axes=2), Rows(mask, axes=2), Size(size), trim_to=(len(x), size))


@bucketing.jit("length", "truncate", "left")
def _to_padded(
    x: Array, offsets: Array, fill: Array, length: int, truncate: bool, left: bool
) -> Array:
    starts, lengths = ranges.from_offsets(offsets)
    positions = iota(length)[None] - (jnp.maximum(length - lengths, 0)[:, None] if left else 0)
    fits = validity.is_readable(offsets, len(x)) & (truncate | (lengths <= length))
    real = in_range(positions, where_rows(fits, lengths)[:, None])
    slots = jnp.where(real, starts[:, None] + positions, -1)
    fill = jnp.broadcast_to(fill, (len(fits), 1, *x.shape[1:]))
    fill = where_rows(fits, fill, dtypes.missing(x.dtype))
    # This equals `real`. Spelled as `gather` spells it, the two selects can become one.
    return where_rows(in_range(slots, len(x)), gather(x, slots, repeats=1), fill)


def to_padded(
    r: Ragged,
    length: int | None = None,
    *,
    fill: Values = 0,
    truncate: bool = False,
    side: str = "right",
) -> Array:
    """Pads each sequence, `[N, ...]` to `[B, length, ...]`.

    Args:
        r: A batch that is not nested.
        length: Defaults to the longest sequence, which needs concrete offsets.
        fill: The padding: a scalar or one row.
        truncate: Truncate longer sequences. Otherwise they are an error or, when traced, a
            row of NaN, or of the lowest integer.
        side: `"left"` pads in front. To truncate there too, pass `r[:, -length:]`.

    Example:
        >>> js.to_padded(js.from_list([[1, 2], [], [3]]), fill=-1).tolist()
        [[1, 2], [-1, -1], [3, -1]]
    """
    values, offsets = unpacking.unpack_flat(r, "r", "to_padded")
    lengths = host_lengths([offsets])
    longest = None if lengths is None else int(lengths.max(initial=0))
    width = checks.resolve_size(longest if length is None else None, length, "length")
    if lengths is not None and longest is not None and longest > width and not truncate:
        raise ValueError(
            f"length is {width}, but sequence {lengths.argmax()} has {longest} elements. "
            "Raise length or pass truncate=True."
        )
    checks.check_size(len(r) * width, "B * length")
    fill = coerce.as_fill(fill, values.dtype, "fill", values.shape[1:])
    left = checks.as_choice(side, "side", ["left", "right"]) == "left"
    steps = width if truncate else _as_width(width, len(r) * row_size(values))
    sizes = len(r), -width if left else width
    return _to_padded(
        Rows(values), Offsets(offsets), fill, steps, bool(truncate), left, trim_to=sizes
    )


@bucketing.jit("length")
def _sequence_mask(lengths: Array, length: int) -> Array:
    return (
        lax.broadcasted_iota(jnp.int32, (*lengths.shape, length), lengths.ndim) < lengths[..., None]
    )


def sequence_mask(lengths: Values, length: int | None = None) -> Array:
    """The padding mask for `lengths`: `mask[..., t] = t < lengths[...]`.

    Args:
        lengths: Of any shape. The result is bool `[..., length]`.
        length: Defaults to the largest, which needs concrete lengths. A smaller one truncates.

    Example:
        >>> js.sequence_mask([2, 0, 1]).tolist()
        [[True, True], [False, False], [True, False]]
    """
    counts = coerce.as_counts(lengths, "lengths", ndim=None)
    host = checks.concrete(counts) if length is None else None
    longest = None if host is None else int(host.max(initial=0))
    width = checks.resolve_size(longest, length, "length")
    rows = Rows(counts, axes=counts.ndim)
    return _sequence_mask(rows, _as_width(width, counts.size), trim_to=(*counts.shape, width))
