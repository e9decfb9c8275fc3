"""The members of `Ragged` that are built on ops."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxseq import _numpy
from jaxseq._core import operators, slotwise, subscripts
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, methods, offsets_only, unpack
from jaxseq._core.roles import Count, Rows
from jaxseq._kernels.offsets import offset_math
from jaxseq._ops.dense.spread import gather

# These are plain arrays, and show no invalid input: an index of NaN would help nobody.
_of_slots = op(cost=2, sizes=lambda r, **_: (r.capacity,))


@_of_slots
def _segment_ids(r: Rows[Ragged], *, batch: Count[int]) -> Rows[Array]:
    """Added sequences would give the tail a larger id than `batch`."""
    return jnp.minimum(offset_math.segment_ids(r.offsets, r.capacity), batch)


@_of_slots
def _positions(r: Rows[Ragged]) -> Rows[Array]:
    return offset_math.positions(r.offsets, r.capacity)


@_of_slots
def _mask(r: Rows[Ragged]) -> Rows[Array]:
    return offset_math.in_use(r.offsets, r.capacity)


def _outermost(r: Ragged[Any]) -> Ragged[Any]:
    return offsets_only(unpack(r, "r")[1][:1], r.capacity)


def _getitem(r: Ragged[Any], index: Any) -> Any:
    if not isinstance(index, Ragged):
        return subscripts.apply(*unpack(r, "r"), index)
    return gather(r, index) if index.dtype.kind in "iu" else subscripts.by_mask(r, index, "r")


def attach(public_names: Iterable[str]) -> None:
    _numpy.public_names.update(public_names)
    methods.segment_ids = lambda r: _segment_ids(_outermost(r), batch=len(r))
    methods.positions = lambda r: _positions(_outermost(r))
    methods.mask = lambda r: _mask(_outermost(r))
    methods.getitem, methods.map = _getitem, slotwise.apply
    methods.operate, methods.astype = operators.operate, operators.astype
    methods.reduce, methods.missing_attribute = _numpy.reduce, _numpy.missing_attribute
    methods.ufunc, methods.function = _numpy.ufunc, _numpy.function
