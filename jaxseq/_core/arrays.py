"""Row-wise primitives with explicit out-of-range behaviour, on which the kernels are written."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxseq._core.transforms import vary_like


def iota(size: int) -> Array:
    return lax.iota(jnp.int32, size)


def per_row(x: Array, ndim: int) -> Array:
    """Appends unit axes to `x`, so that it lines up with the leading axes of an `ndim` array."""
    return x.reshape(x.shape + (1,) * (ndim - x.ndim))


def where_rows(keep: Array, x: Array, other: Any = 0) -> Array:
    """Selects `x` where `keep`, which covers its leading axes, and `other` elsewhere."""
    return jnp.where(per_row(keep, x.ndim), x, jnp.asarray(other, x.dtype))


def take_rows(x: Array, index: Array) -> Array:
    """Returns `x[index]`. Out-of-range rows are unspecified, so the caller masks them."""
    if x.shape[0] == 0:
        return vary_like(jnp.zeros(index.shape + x.shape[1:], x.dtype), x, index)
    return x.at[index].get(mode="clip", wrap_negative_indices=False)


def put_rows(x: Array, index: Array, rows: Any, how: str = "set", **hints: bool) -> Array:
    """Returns `x.at[index].<how>(rows)`, dropping out-of-range rows, negative ones too."""
    if x.shape[0] == 0:
        return x
    update = getattr(x.at[index], how)
    return update(rows, mode="drop", wrap_negative_indices=False, **hints)  # type: ignore[no-any-return]


def within(index: Array, stop: Any) -> Array:
    return (index >= 0) & (index < stop)


def fold(combine: Callable[[Array, Array], Array], terms: Sequence[Array]) -> Array:
    """Combines `terms` pairwise. XLA fuses this with its inputs, which a `reduce` would store."""
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    return combine(fold(combine, terms[:half]), fold(combine, terms[half:]))
