"""What `axis` means for a batch: it counts in `r.shape`."""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks, coerce
from jaxseq._base.indexing import iota
from jaxseq._core.op import Op, op
from jaxseq._core.ragged import Ragged
from jaxseq._core.roles import PerSlot, Rows, Shared
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.offsets import offset_math, validity


class Default(enum.Enum):
    INNERMOST = "the innermost ragged axis"

    def __repr__(self) -> str:
        return "innermost"


INNERMOST = Default.INNERMOST
Axes: TypeAlias = int | Sequence[int] | None


def of_values(axis: Any, r: Ragged[Any], name: str) -> int:
    """Turns one axis of `r.shape` into one of the flat values, where 0 is within each sequence."""
    if axis is None or axis is INNERMOST:
        return 0
    depth = len(r.levels)
    number = checks.as_axis(axis, r.ndim, name) - depth
    if number < 0:
        raise ValueError(
            f"axis {axis} of {name} runs across sequences, and a Ragged takes no axis before "
            f"{depth}, which is within each. Use that, or to_padded."
        )
    return number


def single(axis: Any, r: Ragged[Any], name: str) -> Any:
    """Checks the `axis` of an op that takes only one."""
    if axis is None or np.iterable(axis):
        raise ValueError(
            f"{name} of a Ragged needs one axis, got {axis}. Pass axis={len(r.levels)} for within "
            f"each sequence, or write r.ravel().{name}() for all elements."
        )
    return axis


class Reduced(NamedTuple):
    """The axes of a reduction."""

    over: str
    """"sequences", for each one; "features", for each slot; or "slots", for all together."""
    features: tuple[int, ...] = ()
    """As axes of the flat values."""

    def row(self, r: Ragged[Any]) -> tuple[int, ...]:
        """The trailing shape of the result."""
        return tuple(n for a, n in enumerate(r.flat_values.shape) if a and a not in self.features)


def parse(axis: Axes | Default, r: Ragged[Any]) -> Reduced:
    depth = len(r.levels)
    if axis is INNERMOST:
        return Reduced("sequences")
    given: Any = range(r.ndim) if axis is None else axis if np.iterable(axis) else [axis]
    axes = sorted(checks.as_axis(x, r.ndim, "r") for x in given)
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis names an axis twice: {axis}.")
    if axes == [depth]:
        return Reduced("sequences")
    features = tuple(x - depth for x in axes if x > depth)
    if len(axes) - len(features) not in (0, depth + 1):
        raise ValueError(
            f"A Ragged of shape {r.shape} cannot be reduced over axis={axis}. Use axis={depth} for "
            f"each sequence, {tuple(range(depth + 1))} for all slots, a feature axis, or None. To "
            "reduce across sequences position by position, use js.to_padded."
        )
    return Reduced("features" if len(axes) == len(features) else "slots", features)


def as_empty(empty: Any, dtype: Any, r: Ragged[Any], axes: Reduced) -> Array:
    """Checks a reduction's result where it has no element."""
    return coerce.as_fill(empty, dtype, "empty", axes.row(r))


def _features_as_slots(x: Array, axes: Sequence[int]) -> tuple[Array, int]:
    """`[N * count, ...]`, with each slot's elements along the feature `axes` in a row."""
    count = math.prod(x.shape[axis] for axis in axes)
    x = jnp.moveaxis(x, axes, range(1, 1 + len(axes)))
    return x.reshape(checks.check_size(len(x) * count, "r.size"), *x.shape[1 + len(axes) :]), count


def _cost(r: Ragged[Any], *_: Any, reduction: Op, **__: Any) -> float:
    return r.flat_values.size * (reduction.cost if isinstance(reduction.cost, int) else math.inf)


@op(cost=_cost)
def _over_slots(
    r: Rows[Ragged], args: Shared[Any], *, reduction: Op, axes: tuple[int, ...], options: Any
) -> Shared[Array]:
    """Reduces the batch as a single sequence."""
    values, count = _features_as_slots(r.flat_values, axes)
    offsets = iota(2) * offset_math.innermost(r.levels)[-1] * count
    is_invalid = ~validity.all_valid(r.levels, len(r.flat_values))
    offsets = validity.invalidate(offsets, len(values), bad_batch=is_invalid)
    result: Array = reduction(Ragged.unchecked(values, offsets), *args, **dict(options))
    return result[0]


@op(cost=_cost)
def _over_features(
    r: Ragged, args: Shared[Any], *, reduction: Op, axes: tuple[int, ...], options: Any, dense: Any
) -> PerSlot[Array]:
    x = offset_math.mask_tail(materialize(r.values), r.offsets)
    values, count = _features_as_slots(x, axes)
    if dense and count:
        return offset_math.mask_tail(dense(x, axes), r.offsets)
    result = reduction(Ragged.unchecked(values, iota(len(x) + 1) * count), *args, **dict(options))
    return offset_math.mask_tail(result, r.offsets)


def reduce(
    reduction: Op,
    r: Ragged[Any],
    axes: Reduced,
    *args: Any,
    dense: Callable[[Array, tuple[int, ...]], Array] | None = None,
    **options: Any,
) -> Any:
    """Applies an op that reduces each sequence to any `axes`, by making sequences of those.

    `dense(values, axes)` does the same faster for feature axes that are not empty.
    """
    if axes.over == "sequences":
        return reduction(r, *args, **options)
    static = {"reduction": reduction, "axes": axes.features, "options": tuple(options.items())}
    if axes.over == "slots":
        return _over_slots(r, args, **static)
    return _over_features(r, args, **static, dense=dense)
