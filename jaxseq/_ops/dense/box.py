"""`crop` and `paste`: rectangular windows of a dense array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax import Array

from jaxseq._base import checks, coerce, dtypes
from jaxseq._base.coerce import Values
from jaxseq._core.op import op
from jaxseq._core.roles import Shared
from jaxseq._kernels.strided import box
from jaxseq._kernels.strided.box import Shape


@op
def _crop(
    x: Shared[Array], start: Shared[Array], fill: Shared[Array], *, shape: Shape, in_bounds: bool
) -> Shared[Array]:
    return box.read(x, start.reshape(x.ndim), fill, shape, in_bounds)


@op
def _paste(
    dst: Shared[Array], block: Shared[Array], start: Shared[Array], *, in_bounds: bool
) -> Shared[Array]:
    return box.write(dst, block, start.reshape(dst.ndim), in_bounds)


def _check_window(start: Any, shape: Shape, outer: Shape, fix: str | None) -> tuple[Array, bool]:
    """Returns `start` and whether the window is known to fit. Given a `fix`, raises if not."""
    corner = coerce.as_indices(start, "start")
    if corner.ndim > 1 or corner.size != len(outer) or len(shape) != len(outer):
        raise ValueError(
            f"start and the window's shape must each have one entry for each of the {len(outer)} "
            f"axes, got a start of shape {corner.shape} and a window of shape {shape}."
        )
    host = checks.concrete(corner)
    first = [0] * len(outer) if host is None else host.ravel().tolist()
    fits = all(
        0 <= at <= size - extent for at, extent, size in zip(first, shape, outer, strict=True)
    )
    if fix and not fits:
        where = "" if host is None else f" at start {tuple(first)}"
        raise IndexError(
            f"A window of shape {shape}{where} is out of range for an array of shape {outer}. "
            f"Negative starts do not wrap. Pass {fix} to clip it."
        )
    return corner, fits and host is not None


def crop(x: Values, start: Values, shape: Sequence[int], *, fill: Values | None = None) -> Array:
    """Reads the window of `x` that begins at `start`.

    Args:
        x: An array of any rank.
        start: One integer for each axis; may be traced.
        shape: The window's static shape, which is that of the result.
        fill: A scalar for elements outside `x`. Without it they are an error or, when traced, NaN.

    Example:
        >>> js.crop(jnp.arange(10, 15), [3], [3], fill=0)
        Array([13, 14,  0], dtype=int32)
    """
    x, shape = coerce.as_array(x, "x"), checks.as_shape(shape)
    corner, fits = _check_window(start, shape, x.shape, "fill=" if fill is None else None)
    outside = coerce.as_fill(dtypes.missing(x.dtype) if fill is None else fill, x.dtype, "fill")
    return _crop(x, corner, outside, shape=shape, in_bounds=fits and fill is None)


def paste(dst: Values, block: Values, start: Values, *, drop: bool = False) -> Array:
    """Returns `dst` with `block` written at `start`.

    Args:
        dst: An array of any rank.
        block: Of the same rank and dtype.
        start: One integer for each axis; may be traced.
        drop: Drop what lies outside. With a traced `start` it is always dropped.

    Example:
        >>> js.paste(jnp.zeros(5, int), jnp.array([1, 2, 3]), [3], drop=True)
        Array([0, 0, 0, 1, 2], dtype=int32)
    """
    dst, block = coerce.as_array(dst, "dst"), coerce.as_array(block, "block")
    checks.check_same_dtype(dst, "dst", block, "block")
    corner, fits = _check_window(start, block.shape, dst.shape, None if drop else "drop=True")
    return _paste(dst, block, corner, in_bounds=fits and not drop)
