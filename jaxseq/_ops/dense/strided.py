"""Strided views and copies of flat, row-major buffers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxseq._base import checks, coerce
from jaxseq._base.coerce import Values
from jaxseq._core.op import op
from jaxseq._core.roles import Shared
from jaxseq._kernels.strided import views
from jaxseq._kernels.strided.layout import Layout


@op
def _read(x: Shared[Array], offset: Shared[Array], *, layout: Layout) -> Shared[Array]:
    return views.read(x, offset, layout)


@op
def _copy(
    dst: Shared[Array],
    src: Shared[Array],
    dst_offset: Shared[Array],
    src_offset: Shared[Array],
    *,
    dst_layout: Layout,
    src_layout: Layout,
) -> Shared[Array]:
    return views.write(dst, views.read(src, src_offset, src_layout), dst_offset, dst_layout)


def _check_view(
    x: Any, shape: Any, strides: Any, offset: Any, name: str, prefix: str = ""
) -> tuple[Array, Array, Layout]:
    """Returns the array, the offset and the layout."""
    if isinstance(x, jax.Array | np.ndarray):
        checks.check_size(x.size, f"The number of elements in {name}")
    x, shape = coerce.as_array(x, name), checks.as_shape(shape)
    checks.check_size(math.prod(shape), "The number of elements in shape")
    steps = [
        checks.as_int(s, f"{prefix}strides")
        for s in (strides if np.iterable(strides) else [strides])
    ]
    if len(steps) != len(shape):
        raise ValueError(
            f"{prefix}strides must have one entry for each axis of shape {shape}, "
            f"got {tuple(steps)}."
        )
    layout = Layout(shape, tuple(s if n > 1 else 0 for n, s in zip(shape, steps, strict=True)))
    offset = coerce.as_indices(offset, f"{prefix}offset", ndim=0)
    if 0 in shape:
        return x, offset, layout
    host = checks.concrete(offset)
    low = 0 if host is None else int(host) - layout.max_distance(-1)
    high = low + layout.span - 1
    if low < 0 or high >= x.size:
        where = "any offset" if host is None else f"{prefix}offset {host}"
        raise IndexError(
            f"shape {shape} with {prefix}strides {tuple(steps)} at {where} reaches from element "
            f"{low} to {high}, out of range for the {x.size} elements of {name}. "
            "Strides count elements, not bytes."
        )
    return x, offset, layout


def as_strided(
    x: Values, shape: Sequence[int], strides: Sequence[int], *, offset: Values = 0
) -> Array:
    """Reads a strided view of a flat buffer.

    `out[i, j, ...] = x.ravel()[offset + i * strides[0] + j * strides[1] + ...]`.

    Args:
        x: Any array, read as a flat row-major buffer.
        shape: The static shape of the result.
        strides: Static, in elements. They may be zero or negative.
        offset: The flat index of the first element; may be traced, and then reads outside are NaN.

    Example:
        >>> js.as_strided(jnp.arange(15), (2, 2), (5, 1), offset=1).tolist()
        [[1, 2], [6, 7]]
    """
    x, offset, layout = _check_view(x, shape, strides, offset, "x")
    return _read(x, offset, layout=layout)


def strided_copy(
    dst: Values,
    src: Values,
    shape: Sequence[int],
    *,
    dst_strides: Sequence[int],
    src_strides: Sequence[int],
    dst_offset: Values = 0,
    src_offset: Values = 0,
) -> Array:
    """Copies a strided view of `src` onto one of `dst`, each as in `as_strided`.

    Where writes collide the last, in row-major order, wins.

    Args:
        dst: The array to update.
        src: In the same dtype.
        shape: The static shape of the view that is copied.
        dst_strides: Static, in elements.
        src_strides: Likewise.
        dst_offset: May be traced, and then writes outside are dropped.
        src_offset: May be traced, and then reads outside are NaN.

    Returns:
        The new `dst`, in its own shape.

    Example:
        >>> dst, src = jnp.zeros((2, 4), int), jnp.array([[1, 2], [3, 4]])
        >>> js.strided_copy(
        ...     dst, src, (2, 2), dst_strides=(4, 1), src_strides=(2, 1), dst_offset=2
        ... ).tolist()
        [[0, 0, 1, 2], [0, 0, 3, 4]]
    """
    dst, dst_offset, dst_layout = _check_view(dst, shape, dst_strides, dst_offset, "dst", "dst_")
    src, src_offset, src_layout = _check_view(src, shape, src_strides, src_offset, "src", "src_")
    checks.check_same_dtype(dst, "dst", src, "src")
    return _copy(dst, src, dst_offset, src_offset, dst_layout=dst_layout, src_layout=src_layout)
