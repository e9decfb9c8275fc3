"""NumPy's ufuncs, functions and reductions on a `Ragged`, and what to write for the rest."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxseq as js
from jaxseq._base import checks, dtypes
from jaxseq._base.indexing import iota
from jaxseq._core import bucketing, host_indexing, nesting, operators
from jaxseq._core.bucketing import Offsets, Rows
from jaxseq._core.ragged import Ragged, operate, unpack
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.offsets.offset_math import Levels

# These go through the operators, which compare integers with floats exactly.
_OPERATORS = {
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
    np.divide: operator.truediv,
    np.power: operator.pow,
    np.matmul: operator.matmul,
}
_REDUCTIONS = ["sum", "prod", "mean", "var", "std", "max", "min", "any", "all"]
_ALONG_ONE_AXIS = ["argmax", "argmin", "cumsum"]
_ELEMENTWISE = [
    "clip",
    "round",
    "around",
    "nan_to_num",
    "real",
    "imag",
    "zeros_like",
    "ones_like",
    "full_like",
]

_HINTS = {
    "at put fill mask_where fillna fill_none": "js.where(condition, new, r), or js.spread",
    "T transpose swapaxes moveaxis": "js.to_padded(r), or r.map(f) for the feature axes",
    "size count": "r.lengths, or r.lengths.sum()",
    "flatten flat explode hstack": "r.ravel(), or js.flatten(r) to merge two levels",
    "to_numpy numpy array asarray stack vstack pad": "js.to_list(r), js.to_padded(r) or r.ravel()",
    "to_list item": "r.tolist()",
    "copy": "jax.tree.map(jnp.copy, r), though a Ragged never changes",
    "apply transform apply_along_axis": "r.map(f) for each element, or js.scan along each sequence",
    "groupby agg": "js.group_by(values, keys, num_sequences), and then js.mean or the like",
    "head tail iloc loc": "r[:, :n] or r[:, -n:] within each sequence, or r[:n]",
    "diff ediff1d pct_change": "r[:, 1:] - r[:, :-1]",
    "flip fliplr": "js.reverse(r)",
    "roll": "js.shift(r, n), or js.concatenate([r[:, -n:], r[:, :-n]], axis=1)",
    "rolling convolve": "js.windows(r, size).mean(axis=2), or js.conv1d",
    "sort_values": "js.sort(r)",
    "nlargest partition argpartition": "js.top_k(r, k)",
    "rank": "js.argsort(js.argsort(r))",
    "value_counts nunique bincount": "js.unique(r, return_counts=True)",
    "percentile describe": "js.quantile(r, q), with q from 0 to 1",
    "cumprod cummax cummin": "js.associative_scan(jnp.multiply, r), or with jnp.maximum",
    "dropna nansum nanmean nanmax nanmin nanstd": "r[~np.isnan(r)], and then the reduction",
    "isna isnull": "np.isnan(r)",
    "nonzero count_nonzero": "(r != 0).sum(), or r.with_values(r.positions)[r != 0]",
    "take_along_axis": "js.take_along(r, positions)",
    "array_equal isclose equals": "js.allclose(a, b)",
    "dot": "r @ w, or (a * b).sum(axis=1)",
    "norm": "np.sqrt((r * r).sum(axis=-1))",
    "append": "js.concatenate([a, b], axis=1)",
    "idxmax idxmin": "r.argmax(axis=1) or r.argmin(axis=1)",
    "average": "r.mean(), or (w * r).sum() / w.sum()",
    "ptp": "r.max(axis) - r.min(axis)",
    "save savez": "pickle.dump(r, file), or js.to_arrow(r) for Parquet",
    "nbytes device": "r.values.nbytes or r.values.device",
    "block_until_ready": "jax.block_until_ready(r)",
    "squeeze expand_dims": "r[..., 0] or r[..., None]",
}
_HINT_OF = {name: hint for names, hint in _HINTS.items() for name in names.split()}


def _hint(name: str) -> str:
    if name in _HINT_OF:
        return f"Write {_HINT_OF[name]}."
    if name in js.__all__:
        return f"Write js.{name}(r, ...), which works on each sequence."
    if name in _ELEMENTWISE or isinstance(getattr(np, name, None), np.ufunc):
        return f"Write np.{name}(r, ...)."
    return "For each element use r.map(f); for NumPy arrays, r.ravel() or js.to_list(r)."


def missing_attribute(name: str) -> Callable[..., NoReturn]:
    message = f"A Ragged has no attribute {name!r}. {_hint(name)}"

    def refuse(*args: Any, **options: Any) -> NoReturn:
        raise TypeError(message)

    if name == "to_numpy":  # Without it, matplotlib would plot `values`, tail and all.
        return refuse
    raise AttributeError(message)


def _refuse_options(name: str, options: dict[str, Any]) -> None:
    for option in (x for x in options if options[x] is not None and options[x] is not False):
        fix = {
            "out": "It is immutable, so assign the result.",
            "dtype": "Use astype.",
            "where": "Use js.where, or select with r[mask].",
            "keepdims": "To get a value for each slot, write js.broadcast(result, r).",
        }
        raise TypeError(
            f"{name} of a Ragged takes no {option}= here. {fix.get(option, '')}".strip()
        )


def ravel(r: Ragged[Any]) -> np.ndarray:
    return host_indexing.trimmed(*unpack(r, "r"), "ravel")[0].ravel()


def ufunc(fn: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    name = fn.__name__
    if method != "__call__":
        raise TypeError(
            f"np.{name}.{method} does not take a Ragged. Write a method such as r.sum(axis=1), "
            "js.associative_scan, or js.cartesian for all pairs."
        )
    op = _OPERATORS.get(fn) or (not fn.signature and getattr(jnp, name, None))
    if not op:
        raise TypeError(f"jax.numpy has no elementwise {name}. Write r.map(f) with a JAX function.")
    _refuse_options(f"np.{name}", options)
    if not all(isinstance(x, Ragged) or operators.is_operand(x) for x in inputs):
        return NotImplemented
    # NumPy passes a scalar on as a 0-d array, in which a float64 threshold would be rounded.
    return operate(op, *(x[()] if isinstance(x, np.ndarray) else x for x in inputs))


def function(fn: Any, *args: Any, **options: Any) -> Any:
    name = {"amax": "max", "amin": "min"}.get(fn.__name__, fn.__name__)
    if fn.__module__ != "numpy":  # Such as np.linalg.norm.
        raise TypeError(f"{fn.__module__}.{name} does not take a Ragged. {_hint(name)}")
    if name in ("shape", "ndim"):
        return getattr(args[0], name)
    if name in (*_REDUCTIONS, *_ALONG_ONE_AXIS, "ravel") and isinstance(args[0], Ragged):
        return getattr(args[0], name)(*args[1:], **options)
    if name in _ELEMENTWISE:
        others = [*args[1:], *options.values()]
        if isinstance(args[0], Ragged) and not any(isinstance(x, Ragged) for x in others):
            return args[0].map(lambda x: getattr(jnp, name)(x, *args[1:], **options))
        raise TypeError(f"For np.{name} of several batches write js.map(jnp.{name}, a, b, ...).")
    if name == "where":
        return js.where(*args) if len(args) == 3 else function(np.nonzero, *args)
    if name == "concatenate":
        axis = args[1] if len(args) > 1 else options.pop("axis", 0)
        _refuse_options("np.concatenate", options)
        # jaxseq's axis 1 is the innermost level, and NumPy's would be the outermost.
        first = next(r for r in args[0] if isinstance(r, Ragged))
        depth, axis = len(first.levels), checks.as_axis(axis, first.ndim, "the batches")
        if axis not in (0, depth):
            raise ValueError(
                f"np.concatenate of batches takes axis 0, or {depth} to join their sequences; got "
                f"{axis}. For features write js.map(lambda *xs: jnp.concatenate(xs, -1), a, b)."
            )
        return js.concatenate(args[0], axis=min(axis, 1))
    raise TypeError(f"np.{name} does not take a Ragged. {_hint(name)}")


def _op(name: str, ddof: int | None) -> Callable[[Ragged[Any]], Any]:
    op: Callable[..., Any] = getattr(js, name)
    return op if ddof is None else functools.partial(op, ddof=ddof)


def _features_as_slots(x: Array, axes: Sequence[int]) -> tuple[Array, int]:
    """`[N * count, ...]`, with each slot's elements along the feature `axes` in a row."""
    count = math.prod(x.shape[axis] for axis in axes)
    x = jnp.moveaxis(x, axes, range(1, 1 + len(axes)))
    return x.reshape(checks.check_size(len(x) * count, "r.size"), *x.shape[1 + len(axes) :]), count


@bucketing.jit("name", "axes", "ddof")
def _over_all_slots(x: Array, levels: Levels, name: str, axes: tuple[int, ...], ddof: Any) -> Any:
    """Reduces the batch as a single sequence."""
    values, count = _features_as_slots(x, axes)
    offsets = iota(2) * offset_math.innermost(levels)[-1] * count
    is_invalid = ~validity.all_valid(levels, len(x))
    offsets = validity.invalidate(offsets, len(values), bad_batch=is_invalid)
    return _op(name, ddof)(Ragged.unchecked(values, offsets))[0]


@nesting.per_slot
def _over_features(
    x: Array, offsets: Array, *, name: str, axes: tuple[int, ...], ddof: Any, keepdims: bool
) -> Array:
    x = offset_math.mask_tail(materialize(x), offsets)
    if name == "cumsum":
        return jnp.cumsum(dtypes.widen(x), axes[0]).astype(jnp.cumsum(x[:0]).dtype)
    values, count = _features_as_slots(x, axes)
    if name in ("var", "std") or count == 0:  # jnp's would round large integers, or raise.
        result = _op(name, ddof)(Ragged.unchecked(values, iota(len(x) + 1) * count))
    elif name in ("argmax", "argmin"):
        result = getattr(jnp, name)(x, axes[0]).astype(np.int32)
    else:
        result = getattr(jnp, name)(x, axes)
    return offset_math.mask_tail(jnp.expand_dims(result, axes) if keepdims else result, offsets)


def reduce(name: str, r: Ragged[Any], axis: Any, **options: Any) -> Any:
    """`r.<name>(axis)`."""
    values, levels = unpack(r, "r")
    ddof = checks.as_size(options.pop("ddof", 0), "ddof") if name in ("var", "std") else None
    depth = len(levels)
    if name in _ALONG_ONE_AXIS and (axis is None or np.iterable(axis)):
        raise ValueError(
            f"{name} of a Ragged needs one axis, got {axis}. Write r.{name}(axis={depth}) within "
            f"each sequence, or r.ravel().{name}() over all elements."
        )
    given = range(r.ndim) if axis is None else axis if np.iterable(axis) else [axis]
    axes = sorted(checks.as_axis(x, r.ndim, "r") for x in given)
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis names an axis twice: {axis}.")
    ragged = [x for x in axes if x <= depth]
    features = tuple(x - depth for x in axes if x > depth)
    keepdims = not ragged and name != "cumsum" and bool(options.pop("keepdims", False))
    _refuse_options(name, options)
    if not ragged:
        return _over_features(
            values, levels, name=name, axes=features, ddof=ddof, keepdims=keepdims
        )
    if axes == [depth]:
        return _op(name, ddof)(r)
    if len(ragged) == depth + 1:
        return _over_all_slots(Rows(values), Offsets(levels), name, features, ddof, trim_to=())
    raise ValueError(
        f"{name} cannot take axis={axis} of a Ragged of shape {r.shape}. Use axis={depth} for each "
        f"sequence, {tuple(range(depth + 1))} for all slots, a feature axis, or None. To reduce "
        "across sequences position by position, use js.to_padded."
    )
