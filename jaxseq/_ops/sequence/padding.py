"""To and from padded arrays."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxseq._base import checks, coerce, dtypes
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import from_blocks, in_range, iota, where_rows
from jaxseq._base.tracing.transforms import PyTree
from jaxseq._core import unpacking
from jaxseq._core.concrete import host_lengths
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged
from jaxseq._core.roles import Count, Padded, Rows, Shared, Size
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.offsets import validity
from jaxseq._kernels.rearrange import ranges
from jaxseq._kernels.scatter.gather_scatter import gather


def _as_padded(x: Values, name: str) -> Array:
    if isinstance(x, jax.Array | np.ndarray) and x.ndim > 1:
        checks.check_size(x.shape[0] * x.shape[1], "B * T")
    return coerce.as_array(x, name)


_unpadding = op(cost=2, sizes=lambda x, _, capacity: (len(x), capacity), moves=True)


@_unpadding
def _from_padded(x: Padded[Array], lengths: Rows[Array], *, capacity: Size[int]) -> Rows[Ragged]:
    batch, width = x.shape[:2]
    prefixes = ranges.Ranges(iota(batch) * width, jnp.where(lengths > width, -1, lengths))
    return Ragged.unchecked(*ranges.pack(from_blocks(x), prefixes, capacity))


@overload
def from_padded(
    x: ArrayLike | list[Any], lengths: Values, *, capacity: int | None = None
) -> Ragged: ...
@overload
def from_padded(x: PyTree, lengths: Values, *, capacity: int | None = None) -> PyTree: ...
def from_padded(x: PyTree, lengths: Values, *, capacity: int | None = None) -> PyTree:
    """Unpads a `[B, T, ...]` array, keeping the first `lengths[i]` steps of row `i`.

    Args:
        x: `[B, T, ...]`, or a tuple, dict or other pytree of those. The padding may hold anything.
        lengths: `[B]`, each at most T.
        capacity: The slots of the result; `B * T` by default.

    Example:
        >>> js.from_padded(jnp.array([[1, 2, 0], [3, 0, 0]]), [2, 1])
        Ragged([[1, 2], [3]], dtype=int32, capacity=6)
    """
    counts = coerce.as_counts(lengths, "lengths")
    host = checks.concrete(counts)
    needed = None if host is None else int(host.sum(dtype=np.int64))

    def unpad(x: Any, name: str, capacity: int | None = None) -> Ragged:
        x = _as_padded(x, name)
        if x.ndim < 2 or len(x) != len(counts):
            raise ValueError(
                f"{name} must be [B, T, ...] with a row for each of the {len(counts)} lengths, "
                f"got shape {x.shape}."
            )
        if host is not None and host.max(initial=0) > x.shape[1]:
            raise ValueError(f"lengths holds {host.max()}, but {name} has only {x.shape[1]} steps.")
        size = len(x) * x.shape[1] if capacity is None else capacity
        return _from_padded(x, counts, capacity=checks.resolve_size(needed, size, "capacity"))

    return unpacking.each_array(unpad, x, "x", len(counts), capacity=capacity)


@_unpadding
def _from_mask(x: Padded[Array], mask: Padded[Array], *, capacity: Size[int]) -> Rows[Ragged]:
    batch, width = mask.shape
    mask = materialize(mask)
    keep = mask.astype(bool)
    source, offsets = ranges.compact(keep.ravel(), iota(batch + 1) * width, capacity)
    if mask.dtype != bool:
        not_binary = (mask != keep.astype(mask.dtype)).astype(np.float32).sum(1)
        offsets = validity.invalidate(offsets, capacity, not_binary > 0)
    return Ragged.unchecked(gather(from_blocks(x), source, repeats=1), offsets)


@overload
def from_mask(x: ArrayLike | list[Any], mask: Values, *, capacity: int | None = None) -> Ragged: ...
@overload
def from_mask(x: PyTree, mask: Values, *, capacity: int | None = None) -> PyTree: ...
def from_mask(x: PyTree, mask: Values, *, capacity: int | None = None) -> PyTree:
    """Unpads a `[B, T, ...]` array by a mask, so padding may be on either side, or inside.

    Args:
        x: `[B, T, ...]`, or a tuple, dict or other pytree of those. The padding may hold anything.
        mask: `[B, T]`: true or 1 for a real step, and false or 0 for padding.
        capacity: The slots of the result; `B * T` by default.

    Example:
        >>> js.from_mask(jnp.array([[0, 1, 2], [3, 0, 4]]), [[0, 1, 1], [1, 0, 1]])
        Ragged([[1, 2], [3, 4]], dtype=int32, capacity=6)
    """
    flags = coerce.as_array(mask, "mask")
    host = checks.concrete(flags)
    if host is not None and len(not_binary := host[(host != 0) & (host != 1)]):
        raise ValueError(
            f"mask must hold only 0 and 1, got {not_binary[0]}. Compare it, as in mask != 0."
        )
    needed = None if host is None else int(np.count_nonzero(host))

    def unpad(x: Any, name: str, capacity: int | None = None) -> Ragged:
        x = _as_padded(x, name)
        if flags.ndim != 2 or x.shape[:2] != flags.shape:
            raise ValueError(
                f"{name} must be [B, T, ...] and mask [B, T], got {x.shape} and {flags.shape}."
            )
        size = flags.size if capacity is None else capacity
        return _from_mask(x, flags, capacity=checks.resolve_size(needed, size, "capacity"))

    return unpacking.each_array(unpad, x, "x", len(flags) if flags.ndim else 0, capacity=capacity)


@op(cost=1, sizes=lambda r, fill, length, **_: (len(r), length), moves=True)
def _to_padded(
    r: Ragged,
    fill: Shared[Array],
    *,
    length: Count[int],
    width: Size[int],
    truncate: bool,
    left: bool,
) -> Rows[Array]:
    """`width` is `length`, or its bucket."""
    x, offsets = r.values, r.offsets
    starts, lengths = ranges.from_offsets(offsets)
    positions = iota(width)[None] - (jnp.maximum(length - lengths, 0)[:, None] if left else 0)
    fits = validity.is_readable(offsets, len(x)) & (truncate | (lengths <= length))
    real = in_range(positions, where_rows(fits, lengths)[:, None])
    slots = jnp.where(real, starts[:, None] + positions, -1)
    fill = jnp.broadcast_to(fill, (len(fits), 1, *x.shape[1:]))
    fill = where_rows(fits, fill, dtypes.missing(x.dtype))
    # This equals `real`. Spelled as `gather` spells it, the two selects can become one.
    return where_rows(in_range(slots, len(x)), gather(x, slots, repeats=1), fill)


def _checked_to_padded(
    r: Any, name: str, length: Any = None, fill: Any = 0, *, truncate: bool, left: bool
) -> Array:
    values, offsets = unpacking.unpack_flat(r, name, "to_padded")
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
    return _to_padded(r, fill, length=width, width=width, truncate=truncate, left=left)


class _Options(TypedDict, total=False):
    fill: Values | Mapping[Any, Values]
    truncate: bool
    side: str


@overload
def to_padded(r: Ragged, length: int | None = None, **options: Unpack[_Options]) -> Array: ...
@overload
def to_padded(r: PyTree, length: Any = None, **options: Unpack[_Options]) -> PyTree: ...
def to_padded(
    r: PyTree,
    length: int | Mapping[Any, int] | None = None,
    *,
    fill: Values | Mapping[Any, Values] = 0,
    truncate: bool = False,
    side: str = "right",
) -> PyTree:
    """Pads each sequence, `[N, ...]` to `[B, length, ...]`.

    Args:
        r: A batch that is not nested, or a pytree of them. For a dict, `length` and `fill` may be
            dicts too.
        length: Defaults to the longest sequence, which needs concrete offsets.
        fill: The padding: a scalar or one row.
        truncate: Truncate longer sequences. Otherwise they are an error or, when traced, a
            row of NaN, or of the lowest integer.
        side: `"left"` pads in front. To truncate there too, pass `r[:, -length:]`.

    Example:
        >>> js.to_padded(js.from_list([[1, 2], [], [3]]), fill=-1).tolist()
        [[1, 2], [-1, -1], [3, -1]]
    """
    left = checks.as_choice(side, "side", ["left", "right"]) == "left"
    pad = functools.partial(_checked_to_padded, truncate=bool(truncate), left=left)
    return unpacking.each_batch(pad, r, "r", length=length, fill=fill)


@op(cost=1, sizes=lambda lengths, length: (*lengths.shape, length))
def _sequence_mask(lengths: Rows[Array], *, length: Size[int]) -> Rows[Array]:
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
    return _sequence_mask(counts, length=width)
