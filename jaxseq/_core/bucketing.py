"""Shape bucketing for eager calls, so that a small batch of a new size compiles nothing.

The host pads each size up to its bucket, runs the program for the buckets, and trims the result.
That changes no value, as the padding is a longer tail and more empty sequences. A caller marks the
arguments that have such sizes, and says what sizes the result has:

    _take(Rows(x), Offsets(levels), Rows(index, fill=-1), Size(n), trim_to=(len(index), n))

Equal sizes get equal buckets, so arguments that fit together still do. Traced, large and sharded
calls go straight to an ordinary `jit`.
"""

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar, cast

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxseq._base import dtypes
from jaxseq._kernels.offsets import validity
from jaxseq._kernels.offsets.offset_math import Levels, capacities

Result = TypeVar("Result")

BUCKETS = 0, 64, 256, 1024, 4096, 16_384, 32_768, 65_536
MAX_ELEMENTS = 2**20  # Of a padded argument. Beyond it the copies cost more than they save.
# Up to this size, optimizing the machine code takes far longer than running it unoptimized.
_MAX_UNOPTIMIZED, _UNOPTIMIZED = 4096, {"xla_backend_optimization_level": 0}

with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


def bucket(size: int) -> int:
    return BUCKETS[bisect.bisect_left(BUCKETS, size)]


def sizes_of(levels: Levels, capacity: int) -> tuple[int, ...]:
    """B, and the capacity of each level."""
    return (len(levels[0]) - 1, *capacities(levels, capacity)) if levels else (capacity,)


@dataclasses.dataclass
class _Marked:
    """A pytree whose leaves have sizes to pad."""

    value: Any

    def sizes(self, leaf: Any) -> Sequence[int]:
        raise NotImplementedError

    def pad(self, leaf: Any) -> Any:
        raise NotImplementedError


@dataclasses.dataclass
class Rows(_Marked):
    """Arrays whose leading `axes` run over slots or sequences. Scalars pass as they are."""

    fill: int = 0
    axes: int = 1

    def sizes(self, leaf: Any) -> Sequence[int]:
        return cast(Sequence[int], leaf.shape[: self.axes])

    def pad(self, leaf: Any) -> Any:
        sizes = self.sizes(leaf)
        padded = np.full((*map(bucket, sizes), *leaf.shape[self.axes :]), self.fill, leaf.dtype)
        padded[tuple(map(slice, sizes))] = np.asarray(leaf)
        return padded


class Offsets(_Marked):
    def sizes(self, leaf: Any) -> Sequence[int]:
        return [len(leaf) - 1]

    def pad(self, leaf: Any) -> Any:
        return np.asarray(leaf).take(np.arange(bucket(len(leaf) - 1) + 1), mode="clip")


class Size(_Marked):
    """Static sizes of the result."""

    def sizes(self, leaf: Any) -> Sequence[int]:
        return [leaf]

    def pad(self, leaf: Any) -> Any:
        return bucket(leaf)


def _is_eager() -> bool:
    # The padding may compute NaN, which these would report.
    is_debugging = jax.debug_nans.value or jax.debug_infs.value
    no_mesh = jax.sharding.get_abstract_mesh().empty
    return bool(get_opaque_trace_state() == _EAGER and no_mesh and not is_debugging)


def _largest_size(args: Sequence[Any]) -> int | None:
    """The largest of the marked sizes, or None if the call is not to be padded."""
    if not _is_eager():
        return None
    largest, weak, array_dtypes = 0, False, set()
    for arg in args:
        is_marked = isinstance(arg, _Marked)
        for leaf in jax.tree.leaves(arg.value) if is_marked else [arg]:
            if isinstance(leaf, jax.Array) and leaf.committed:
                return None
            if isinstance(leaf, jax.Array | np.ndarray) and not isinstance(arg, Offsets):
                array_dtypes.add(leaf.dtype)
            if not is_marked:
                continue
            sizes = arg.sizes(leaf)
            largest = max([largest, *sizes])
            if largest > BUCKETS[-1]:
                return None
            if isinstance(arg, Rows):
                elements = math.prod(map(bucket, sizes)) * math.prod(leaf.shape[arg.axes :])
                if elements > MAX_ELEMENTS or not dtypes.is_numeric(leaf.dtype):
                    return None
                weak |= getattr(leaf, "weak_type", False)
    # NumPy has no weak types, so a padded copy would promote differently beside another dtype.
    return None if weak and len(array_dtypes) > 1 else largest


def applies(*args: Any) -> bool:
    """Whether a call with these arguments would be padded."""
    return _largest_size(jax.tree.leaves(args)) is not None


def _trim_array(x: Any, sizes: Sequence[int]) -> np.ndarray:
    """A negative size keeps the end of its axis."""
    return np.array(np.asarray(x)[tuple(slice(n, None) if n < 0 else slice(n) for n in sizes)])


def _trim(x: Any, sizes: Sequence[int]) -> Any:
    """For an array, or for a batch: anything with `flat_values` and `levels`."""
    if not hasattr(x, "levels"):
        return _trim_array(x, sizes)
    trimmed, in_use = {}, sizes[0]
    for offsets, size in zip(x.levels, sizes, strict=False):
        trimmed[id(offsets)] = _trim_array(offsets, [size + 1])
        in_use = trimmed[id(offsets)][in_use]
    values = trimmed[id(x.flat_values)] = _trim_array(x.flat_values, sizes[-1:])
    values[in_use:] = 0  # An op that needs elements has marked the added sequences as missing.
    return jax.tree.map(lambda leaf: trimmed[id(leaf)], x)


def _trim_all(result: Any, sizes: Any) -> Any:
    if isinstance(sizes, list):
        return list(map(_trim_all, result, sizes))
    return jax.tree.map(lambda x: _trim(x, sizes), result, is_leaf=lambda x: hasattr(x, "levels"))


class Bucketed(Generic[Result]):
    """A jitted function that takes marked arguments."""

    def __init__(self, fn: Callable[..., Result], static: Sequence[str]) -> None:
        self.exact: Callable[..., Result] = jax.jit(fn, static_argnames=static)

        @functools.wraps(fn)
        def trusting(*args: Any, **kwargs: Any) -> Result:
            with validity.checked_on_host(True):  # A fifth less to compile.
                return fn(*args, **kwargs)

        self._unoptimized = jax.jit(trusting, static_argnames=static, compiler_options=_UNOPTIMIZED)

    def __call__(self, *args: Any, trim_to: Any, **kwargs: Any) -> Result:
        """`trim_to` has the leading sizes of each array, or `sizes_of` each batch, in the result.

        For a list of results it is a list.
        """
        leaves, tree = jax.tree.flatten((args, kwargs))
        largest = _largest_size(leaves)
        if largest is None:
            args, kwargs = jax.tree.unflatten(
                tree, (x.value if isinstance(x, _Marked) else x for x in leaves)
            )
            return self.exact(*args, **kwargs)
        padded = (jax.tree.map(x.pad, x.value) if isinstance(x, _Marked) else x for x in leaves)
        args, kwargs = jax.tree.unflatten(tree, padded)
        compiled = self._unoptimized if largest <= _MAX_UNOPTIMIZED else self.exact
        return cast(Result, jax.device_put(_trim_all(compiled(*args, **kwargs), trim_to)))


def jit(*static_argnames: str) -> Callable[[Callable[..., Result]], Bucketed[Result]]:
    return lambda fn: Bucketed(fn, static_argnames)
