"""The position of each sequence's maximum or minimum."""

from __future__ import annotations

from typing import Any, overload

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base.indexing import unsqueeze_to
from jaxseq._core import axes
from jaxseq._core.axes import INNERMOST, Default
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, V
from jaxseq._core.roles import PerSequence
from jaxseq._core.unpacking import unpack_real
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.offsets.offset_math import fill_empty
from jaxseq._kernels.segment.extremes import extreme, first_slot_of


@op(cost=2)
def _arg_extreme(r: Ragged, *, largest: bool) -> PerSequence[Array]:
    x, offsets = materialize(r.values), r.offsets
    slot = first_slot_of(extreme(x, offsets, largest), x, offsets)
    return fill_empty(slot - unsqueeze_to(offsets[:-1], slot.ndim), offsets, -1)


def _dense_argmax(x: Array, axis: tuple[int, ...]) -> Array:
    return jnp.argmax(x, axis[0]).astype(np.int32)


def _dense_argmin(x: Array, axis: tuple[int, ...]) -> Array:
    return jnp.argmin(x, axis[0]).astype(np.int32)


def _checked(r: Ragged[Any], axis: Any, largest: bool) -> Any:
    unpack_real(r)
    reduced = axes.parse(axes.single(axis, r, "argmax" if largest else "argmin"), r)
    dense = _dense_argmax if largest else _dense_argmin
    return axes.reduce(_arg_extreme, r, reduced, dense=dense, largest=largest)


@overload
def argmax(r: Ragged[V]) -> V: ...
@overload
def argmax(r: Ragged[V], *, axis: int) -> V | Ragged[V]: ...
def argmax(r: Ragged[V], *, axis: int | Default = INNERMOST) -> Any:
    """The position of each sequence's first maximum or first NaN: int32 `[B, ...]`, -1 if empty.

    `axis` counts in `r.shape`, and may be a feature axis instead.

    Example:
        >>> js.argmax(js.from_list([[1, 5, 5], [], [2]]))
        Array([ 1, -1,  0], dtype=int32)
    """
    return _checked(r, axis, largest=True)


@overload
def argmin(r: Ragged[V]) -> V: ...
@overload
def argmin(r: Ragged[V], *, axis: int) -> V | Ragged[V]: ...
def argmin(r: Ragged[V], *, axis: int | Default = INNERMOST) -> Any:
    """The position of each sequence's first minimum or first NaN; otherwise as `argmax`.

    Example:
        >>> js.argmin(js.from_list([[5, 1, 1], [], [2]]))
        Array([ 1, -1,  0], dtype=int32)
    """
    return _checked(r, axis, largest=False)
