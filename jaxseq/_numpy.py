"""NumPy's ufuncs, functions and reductions on a `Ragged`, and what to write for the rest."""

import inspect
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks, coerce, dtypes, narrowing
from jaxseq._core import axes
from jaxseq._core.concrete import host_values
from jaxseq._core.operators import COMPARISONS, operate
from jaxseq._core.ragged import Ragged, is_batch, unpack
from jaxseq._ops.sequence import argmax, concatenate, cumulative, elementwise, pool, variance


def _dividing(fn: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy gives 0 for an integer over zero, where XLA gives an arbitrary number."""

    def divide(a: Array, b: Array) -> Any:
        def fix(y: Array) -> Array:
            return y if dtypes.is_inexact(y.dtype) else jnp.where(b.astype(bool), y, 0)

        return jax.tree.map(fix, fn(a, b))

    return divide


_DIVISIONS = np.floor_divide, np.divmod, np.mod, np.fmod
_UFUNCS: dict[Any, Any] = {
    **{fn: _dividing(getattr(jnp, fn.__name__)) for fn in _DIVISIONS},
    # These go through the operators, which compare integers with floats exactly.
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
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(pool, name) for name in ["sum", "prod", "mean", "max", "min", "any", "all"]},
    "var": variance.var,
    "std": variance.std,
    "argmax": argmax.argmax,
    "argmin": argmax.argmin,
    "cumsum": cumulative.cumsum,
}
_PARAMETERS = {name: {*inspect.signature(fn).parameters} for name, fn in _REDUCTIONS.items()}

# NumPy's options that a batch takes only at their defaults, with what to write instead.
_OPTIONS: dict[str, tuple[tuple[Any, ...], str]] = {
    "out": ((None,), "It is immutable, so assign the result."),
    "copy": ((True,), "It is immutable, so assign the result."),
    "dtype": ((None,), "Use astype."),
    "where": ((True,), "Use js.where, or select with r[mask]."),
    "keepdims": ((False,), "To get a value for each slot, write js.broadcast(result, r)."),
    "initial": ((), "For the result of an empty sequence, the method takes empty=."),
    "shape": ((None,), "For another shape use js.from_lengths."),
    "order": (("C", "K", None), ""),
    "casting": (("same_kind",), ""),
    "subok": ((True,), ""),
    "device": ((None,), "Use jax.device_put."),
}

_HINTS = {
    "at put fill mask_where fillna fill_none": "js.where(condition, new, r), or js.spread",
    "T transpose swapaxes moveaxis": "js.to_padded(r), or r.map(f) for the feature axes",
    "take": "js.take(r, index) for whole sequences, or js.take_along(r, positions) within each",
    "split array_split": "js.split(r, starts), with a bool for each slot, or slices of r",
    "reshape": "r.map(f) for the feature axes, or js.reshape(r, width) to regroup each sequence",
    "repeat": "js.repeat(r, n, axis=1) for each element n times, or js.repeat(r, n) for sequences",
    "pad": "js.pad(r, width) for the ends of each sequence, or js.to_padded(r) for an array",
    "size count": "r.lengths, or r.lengths.sum()",
    "flatten flat explode hstack": "r.ravel(), or js.flatten(r) to merge two levels",
    "to_numpy numpy array asarray stack vstack": "js.to_list(r), js.to_padded(r) or r.ravel()",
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
public_names: set[str] = set()
"""Those of `jaxseq`, which fills it."""


def _hint(name: str) -> str:
    if name in _HINT_OF:
        return f"Write {_HINT_OF[name]}."
    if name in public_names:
        return f"Write js.{name}(r, ...), which works on each sequence."
    if getattr(np, name, None) in _FUNCTIONS or isinstance(getattr(np, name, None), np.ufunc):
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
    for option, value in options.items():
        defaults, fix = _OPTIONS.get(option, ((), ""))
        if not any(type(value) is type(x) and value == x for x in defaults):
            raise TypeError(f"{name} of a Ragged takes no {option}= here. {fix}".strip())


def reduce(name: str, r: Ragged[Any], axis: Any, **options: Any) -> Any:
    """`r.<name>(axis)`."""
    own = {key: options.pop(key) for key in options.keys() & _PARAMETERS[name]}
    features = axes.parse(axis, r) if name != "cumsum" and options.get("keepdims") else None
    if features and features.over == "features":
        del options["keepdims"]
    _refuse_options(name, options)
    result = _REDUCTIONS[name](r, axis=axis, **own)
    if not features:
        return result
    kept = range(1, r.flat_values.ndim)
    return result[..., *(None if a in features.features else slice(None) for a in kept)]


def _operand(x: Any) -> Any:
    """NumPy passes a scalar on as a 0-d array, in which a float64 threshold would be rounded."""
    return x[()] if type(x) is np.ndarray else x


def _check_integers(fn: Any, operands: Any) -> None:
    """Refuses concrete integers that JAX's promotion would change, where NumPy's is wider.

    float32 may round them, as in the operators, unless the result depends on their low bits.
    """
    typed = [x for x in operands if hasattr(x, "dtype")]
    if fn is np.reciprocal and typed[0].dtype.kind in "biu":
        raise TypeError("np.reciprocal of integers truncates. Write 1 / r, or 1 // r.")
    integers = [x for x in typed if x.dtype.kind in "iu"]
    if not integers:
        return
    common = dtypes.promote(*(x.flat_values if is_batch(x) else x for x in typed))
    if fn in (np.sin, np.cos, np.tan, np.frexp):
        common = dtypes.mean_dtype(common)
    elif dtypes.is_inexact(common) and not dtypes.is_half(common) and fn not in _DIVISIONS:
        return
    for x in (x for x in integers if not np.can_cast(x.dtype, common)):
        if (host := _on_host(x)) is not None:
            narrowing.cast_exactly(host, common, f"An operand of np.{fn.__name__}")
            narrowing.check_rounding([host], common, f"An operand of np.{fn.__name__}")


def _on_host(x: Any) -> np.ndarray | None:
    return host_values(*unpack(x, "r")) if is_batch(x) else checks.concrete(x)


def ufunc(fn: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    name = fn.__name__
    if method != "__call__":
        raise TypeError(
            f"np.{name}.{method} does not take a Ragged. Write a method such as r.sum(axis=1), "
            "js.associative_scan, or js.cartesian for all pairs."
        )
    op = _UFUNCS.get(fn) or (not fn.signature and getattr(jnp, name, None))
    if not op:
        raise TypeError(f"jax.numpy has no elementwise {name}. Write r.map(f) with a JAX function.")
    _refuse_options(f"np.{name}", options)
    if op not in COMPARISONS:
        _check_integers(fn, inputs)
    return operate(op, *map(_operand, inputs))


def _reduction(name: str) -> Callable[..., Any]:
    def run(a: Ragged[Any], axis: Any = None, **options: Any) -> Any:
        if "correction" in options:
            options["ddof"] = options.pop("correction")
        result = getattr(a, name)(axis, **options)
        if name in ("sum", "prod", "cumsum") and a.dtype.kind in "iu" and a.dtype != np.int64:
            _check_overflow(name, a, result, axis, options)
        return result

    return run


def _check_overflow(name: str, r: Ragged[Any], result: Any, axis: Any, options: Any) -> None:
    """NumPy computes in 64 bits. A concrete result that has wrapped is far from that of floats."""
    if (exact := _on_host(result)) is None or exact.dtype.itemsize == 8:
        return
    rough: Any = _on_host(getattr(r.astype(np.float32), name)(axis, **options))
    if (abs(rough - exact) > 2**31).any():
        raise ValueError(
            f"np.{name} of these integers does not fit in {exact.dtype}. Cast them with "
            "r.astype(float), or turn on jax_enable_x64."
        )


def _clip(a: Any, a_min: Any = None, a_max: Any = None, **options: Any) -> Any:
    low, high = (options.pop(key, x) for key, x in [("min", a_min), ("max", a_max)])
    _refuse_options("np.clip", options)
    if getattr(a, "dtype", np.dtype(float)).kind in "iu":  # A bound beyond the dtype cuts nothing.
        lowest, highest = dtypes.limits(a.dtype)
        low = None if type(low) is int and low <= lowest else low
        high = None if type(high) is int and high >= highest else high
    bounds = [(fn, x) for fn, x in [(np.maximum, low), (np.minimum, high)] if x is not None]
    for fn, bound in bounds:
        a = fn(a, bound)
    return a


def _round(a: Ragged[Any], decimals: Any = 0, **options: Any) -> Any:
    _refuse_options("np.round", options)
    digits = checks.as_int(decimals, "decimals")
    if dtypes.is_inexact(a.dtype):
        return a.map(lambda x: jnp.round(x, digits))
    if digits < 0:
        raise ValueError(f"np.round cannot round integers to decimals={digits}. Use astype or //.")
    return a


def _nan_to_num(x: Ragged[Any], **options: Any) -> Any:
    fills = {key: options.pop(key) for key in options.keys() & {"nan", "posinf", "neginf"}}
    _refuse_options("np.nan_to_num", options)
    if not dtypes.is_inexact(x.dtype):
        return x
    real = np.empty(0, x.dtype).real.dtype
    fills = {key: coerce.as_fill(y, real, key) for key, y in fills.items() if y is not None}
    return x.map(lambda values: jnp.nan_to_num(values, **fills))


def _full_like(a: Ragged[Any], fill_value: Any, dtype: Any = None, **options: Any) -> Any:
    _refuse_options("np.full_like", options)
    dtype = a.dtype if dtype is None else narrowing.as_dtype(dtype)
    row = coerce.as_fill(fill_value, dtype, "fill_value", a.flat_values.shape[1:])
    return a.map(lambda x: jnp.broadcast_to(row, x.shape))


def _ravel(a: Ragged[Any], **options: Any) -> Any:
    _refuse_options("np.ravel", options)
    return a.ravel()


def _where(condition: Any, *choices: Any) -> Any:
    if len(choices) != 2:
        raise TypeError(f"np.where of a Ragged needs both choices. {_hint('nonzero')}")
    _check_integers(np.where, choices)
    return elementwise.where(condition, *choices)


def _concatenate(arrays: Any, axis: Any = 0, out: Any = None, **options: Any) -> Any:
    _refuse_options("np.concatenate", {"out": out, **options})
    return concatenate.concatenate(arrays, axis=axis)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(np, name): _reduction(name) for name in _REDUCTIONS},
    np.amax: _reduction("max"),
    np.amin: _reduction("min"),
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.ravel: _ravel,
    np.clip: _clip,
    np.round: _round,
    np.around: _round,
    np.nan_to_num: _nan_to_num,
    np.real: lambda val: operate(jnp.real, val),
    np.imag: lambda val: operate(jnp.imag, val),
    np.full_like: _full_like,
    np.zeros_like: lambda **options: _full_like(fill_value=0, **options),
    np.ones_like: lambda **options: _full_like(fill_value=1, **options),
}
# Before NumPy 2.4 these have no signature to bind.
_BUILT_IN: dict[Any, Callable[..., Any]] = {np.where: _where, np.concatenate: _concatenate}


def function(fn: Any, *args: Any, **options: Any) -> Any:
    if fn in _BUILT_IN:
        return _BUILT_IN[fn](*args, **options)
    name = fn.__name__
    module = "np" if fn.__module__ == "numpy" else fn.__module__
    if fn not in _FUNCTIONS:
        raise TypeError(f"{module}.{name} does not take a Ragged. {_hint(name)}")
    given = inspect.signature(fn).bind(*args, **options).arguments
    given |= given.pop("kwargs", {})
    if fn is not np.clip and not is_batch(next(iter(given.values()))):
        raise TypeError(f"np.{name} takes a Ragged only as its first argument.")
    return _FUNCTIONS[fn](**given)
