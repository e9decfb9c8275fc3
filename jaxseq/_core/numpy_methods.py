"""The members that a NumPy user expects of a `Ragged`. `jaxseq/_numpy.py` implements them."""

import importlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxseq._base.tracing.transforms import profiled

Axes = int | Sequence[int] | None


def _implementation() -> Any:
    """It is built on the ops, which import the container."""
    return importlib.import_module("jaxseq._numpy")


def _reduction(name: str) -> Callable[..., Any]:
    @profiled(f"Ragged.{name}")
    def method(self: Any, axis: Axes = None, **options: Any) -> Any:
        return _implementation().reduce(name, self, axis, **options)

    method.__name__, method.__qualname__ = name, f"Ragged.{name}"
    method.__doc__ = f"As `np.{name}`, without the tail. See `Ragged.sum` for `axis`."
    return method


class NumpyMethods:
    __slots__ = ()

    @profiled("Ragged.sum")
    def sum(self, axis: Axes = None, **options: Any) -> Any:
        """As `np.sum`, without the tail. `axis` refers to `shape`.

        ============================================ ===========================================
        `axis`                                       reduces
        ============================================ ===========================================
        None                                         everything, to a scalar
        the innermost ragged axis                    each sequence, as `js.sum(r)` does
        feature axes                                 each slot, to a `Ragged`; takes `keepdims=`
        a tuple with axis 0 and every ragged axis    all slots in use
        ============================================ ===========================================

        `prod`, `mean`, `var`, `std`, `max`, `min`, `any` and `all` work alike, and `var` and `std`
        take `ddof=`. `argmax`, `argmin` and `cumsum` need one axis, ragged or of the features.

        Example:
            >>> r = js.from_list([[1, 2], [], [6]], capacity=8)
            >>> print(r.sum(), r.mean(), r.mean(axis=1))
            9 3.0 [1.5 0.  6. ]
        """
        return _implementation().reduce("sum", self, axis, **options)

    prod, mean = _reduction("prod"), _reduction("mean")
    var, std = _reduction("var"), _reduction("std")
    max, min = _reduction("max"), _reduction("min")
    any, all = _reduction("any"), _reduction("all")
    argmax, argmin, cumsum = _reduction("argmax"), _reduction("argmin"), _reduction("cumsum")

    def ravel(self) -> np.ndarray:
        """All elements as one 1-D NumPy array, without the tail. Runs on the host.

        Example:
            >>> js.from_list([[1, 2], [], [3]], capacity=8).ravel()
            array([1, 2, 3], dtype=int32)
        """
        result: np.ndarray = _implementation().ravel(self)
        return result

    @profiled("Ragged.ufunc")
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return _implementation().ufunc(ufunc, method, *inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return _implementation().function(function, *args, **options)

    if not TYPE_CHECKING:  # Or a type checker would accept any name.

        def __getattr__(self, name):
            if name.startswith("_"):
                raise AttributeError(f"A Ragged has no attribute {name!r}.")
            return _implementation().missing_attribute(name)
