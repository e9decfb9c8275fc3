"""The position of each sequence's maximum or minimum."""

from typing import cast

from jax import Array

from typing import Any, cast, overload
from collections.abc import Mapping, Sequence
import numpy as np
import jax
import jax.numpy as jnp
from jax import lax
from jaxseq._base import checks, coerce, dtypes
from jaxseq._core import axes, unpacking
from jaxseq._core import levels as level_checks
from jaxseq._core.axes import INNERMOST, Axes, Default
from jaxseq._core.op import op
from jaxseq._core.roles import Count, Indices, Padded, PerSequence, PerSlot, Resized, Rows, Shared, Size
from jaxseq._core.ragged import Ragged, V, is_batch, nest, offsets_only, sizes_of, unpack
from jaxseq._base.tracing.transforms import PyTree, Tree
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._base.indexing import unsqueeze_to
from jaxseq._core.ragged import Ragged, V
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
    return jnp.argmax(x, *axis).astype(np.int32)


def _dense_argmin(x: Array, axis: tuple[int, ...]) -> Array:
    return jnp.argmin(x, *axis).astype(np.int32)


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
