"""Constant folding of a jaxpr's index arrays, in NumPy.

It tells `x[arange(N), labels]`, which reads each row from itself, from `x[permutation]`. Values are
float64, so that NaN can stand for an element that is not known.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np


class Constant:
    """An integer or boolean array that is known at least in part. It is computed on first use."""

    def __init__(self, compute: Callable[[], Any]) -> None:
        self.compute = compute

    @functools.cached_property
    def value(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.asarray(self.compute(), np.float64)


def value_of(constant: Constant | None, shape: Sequence[int]) -> np.ndarray:
    return np.broadcast_to(np.nan if constant is None else constant.value, shape)


def _broadcast(x: np.ndarray, shape: Sequence[int], axes: Sequence[int]) -> np.ndarray:
    return np.broadcast_to(np.expand_dims(x, tuple({*range(len(shape))} - {*axes})), shape)


def _select(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    return np.select([which == i for i in range(len(cases))], cases, np.nan)


def _comparison(compare: np.ufunc) -> Callable[..., np.ndarray]:
    return lambda a, b: np.where(np.isnan(a + b), np.nan, compare(a, b))


_ELEMENTWISE: dict[str, Callable[..., np.ndarray]] = {
    **dict.fromkeys(["convert_element_type", "copy", "pvary", "stop_gradient"], np.asarray),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "lt": _comparison(np.less),
    "ge": _comparison(np.greater_equal),
    "select_n": _select,
}
# Each takes the equation's params and the result's shape, and then the operands.
_STRUCTURAL: dict[str, Callable[..., np.ndarray]] = {
    "iota": lambda p, shape: _broadcast(np.arange(shape[p["dimension"]]), shape, [p["dimension"]]),
    "broadcast_in_dim": lambda p, shape, x: _broadcast(x, shape, p["broadcast_dimensions"]),
    "reshape": lambda p, shape, x: x.transpose(p["dimensions"] or range(x.ndim)).reshape(shape),
    "squeeze": lambda p, shape, x: x.reshape(shape),
    "transpose": lambda p, shape, x: x.transpose(p["permutation"]),
    "concatenate": lambda p, shape, *xs: np.concatenate(xs, p["dimension"]),
    "stack": lambda p, shape, *xs: np.stack(xs, p["axis"]),
    "slice": lambda p, shape, x: x[
        tuple(map(slice, p["start_indices"], p["limit_indices"], p["strides"] or [1] * x.ndim))
    ],
}


def is_index(array_type: Any) -> bool:
    return getattr(getattr(array_type, "dtype", None), "kind", "f") in "biu"


def fold(eqn: Any, operands: Sequence[Constant | None]) -> Constant | None:
    """The one result of `eqn`, if anything of it is known."""
    name, result = eqn.primitive.name, eqn.outvars[0].aval
    if name in _STRUCTURAL:
        fn = functools.partial(_STRUCTURAL[name], eqn.params, result.shape)
    elif name in _ELEMENTWISE:
        fn = functools.partial(_ELEMENTWISE[name])
    else:
        return None
    if not is_index(result) or (operands and not any(operands)):
        return None
    return Constant(lambda: fn(*map(value_of, operands, (x.aval.shape for x in eqn.invars))))


class Progression(NamedTuple):
    """An array whose elements are `first + i * stride`, with `i` their index along `axis`."""

    first: int
    axis: int | None = None
    stride: int = 0


def as_progression(x: np.ndarray) -> Progression | None:
    if not x.size or np.isnan(x).any():
        return None
    strides = {axis: steps for axis in range(x.ndim) if (steps := np.diff(x, axis=axis)).any()}
    if not strides:
        return Progression(int(x.flat[0]))
    (axis, steps), *others = strides.items()
    if others or (steps != steps.flat[0]).any():
        return None
    return Progression(int(x.flat[0]), axis, int(steps.flat[0]))
