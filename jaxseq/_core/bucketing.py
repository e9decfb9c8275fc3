"""Shape bucketing, so that a cheap eager call of a new size compiles nothing.

The host pads each size up to its bucket, runs the program for the buckets, and trims the result.
The padding is a longer tail and more empty sequences. Equal sizes get equal buckets, so arguments
that fit together still do.
"""

import bisect
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxseq._base import coerce, dtypes
from jaxseq._base.jaxprs import resize
from jaxseq._base.tracing.transforms import PyTree
from jaxseq._core.ragged import Ragged, is_batch, nest, sizes_of
from jaxseq._core.roles import Role, Signature
from jaxseq._kernels.offsets import validity
from jaxseq._kernels.offsets.offset_math import Levels

BUCKETS = 0, 64, 256, 1024, 4096, 16_384, 32_768
BUDGET = 2**17
"""The most work in a padded call. The unit is the time that copying one element takes."""
# Up to this many elements, optimizing the machine code takes far longer than running it.
_MAX_UNOPTIMIZED, _UNOPTIMIZED = 2**12, {"xla_backend_optimization_level": 0}

Cost = float | Callable[..., float]

with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


class _Unpadded(Exception):
    """The call is better compiled for its own size."""


def _is_possible(leaves: Sequence[Any]) -> bool:
    """Whether a call with these arrays is eager, and would run on the default CPU."""
    return (
        get_opaque_trace_state() == _EAGER
        and not any(isinstance(x, jax.Array) and x.committed for x in leaves)
        and not (jax.debug_nans.value or jax.debug_infs.value)  # The padding may compute NaN.
        and jax.sharding.get_abstract_mesh().empty
        and jax.default_backend() == "cpu"
    )


def _bucket(size: int) -> int:
    if size > BUCKETS[-1]:
        raise _Unpadded
    return BUCKETS[bisect.bisect_left(BUCKETS, size)]


class _Padder:
    """Pads the arguments of one call, and gives up as soon as they exceed `max_elements`."""

    def __init__(self, max_elements: float) -> None:
        self.elements, self.max_elements = 0, max_elements

    def _count(self, elements: int) -> None:
        self.elements += elements
        if self.elements > self.max_elements:
            raise _Unpadded

    def _array(self, x: Any, fill: int, axes: int) -> Any:
        if not dtypes.is_numeric(x.dtype):
            raise _Unpadded
        shape = (*map(_bucket, x.shape[:axes]), *x.shape[axes:])
        self._count(math.prod(shape))
        padded = np.full(shape, fill, x.dtype) if fill else np.zeros(shape, x.dtype)
        padded[tuple(map(slice, x.shape[:axes]))] = np.asarray(x)
        return coerce.on_device(padded, like=x) if dtypes.is_weak(x) else padded

    def _offsets(self, offsets: Any) -> Any:
        self._count(size := _bucket(len(offsets) - 1) + 1)
        return np.asarray(offsets).take(np.arange(size), mode="clip")

    def rows(self, tree: PyTree, fill: int, axes: int) -> PyTree:
        """Pads the leading `axes` of each array, and every level of each batch."""

        def pad(x: Any) -> Any:
            if not isinstance(x, Ragged):
                return self._array(x, fill, axes)
            return nest(self._array(x.flat_values, 0, 1), list(map(self._offsets, x.levels)))

        return pad(tree) if is_batch(tree) else jax.tree.map(pad, tree, is_leaf=is_batch)


def _pad_operand(padder: _Padder, first: Any, role: Role, x: Any) -> Any:
    if role is Role.SHARED:
        return x
    if role is Role.FUNCTION:
        if (resized := resize.with_rows(x, _bucket(len(first.flat_values)))) is None:
            raise _Unpadded
        return resized
    if role is Role.SEQUENCES:  # A scalar must not reach the added sequences.
        x = jax.tree.map(lambda x: x if x.ndim else np.full(sizes_of(first)[-2], np.asarray(x)), x)
    return padder.rows(x, -1 if role is Role.INDICES else 0, 2 if role is Role.PADDED else 1)


def _trim_array(x: Any, sizes: Sequence[int]) -> np.ndarray:
    return np.array(np.asarray(x)[tuple(map(slice, sizes))])


def _trim_batch(r: Ragged[Any], sizes: Sequence[int]) -> Ragged[Any]:
    levels, in_use = [], sizes[0]
    for offsets, size in zip(r.levels, sizes, strict=False):
        levels.append(_trim_array(offsets, [size + 1]))
        in_use = levels[-1][in_use]
    values = _trim_array(r.flat_values, sizes[-1:])
    values[in_use:] = 0  # An op that needs elements has marked the added sequences as missing.
    return nest(values, cast(Levels, levels))


def _trim(tree: PyTree, sizes: Any) -> PyTree:
    """`sizes` has the leading sizes of each array, or B and the capacities of each batch.

    For a list of results it may be a list.
    """
    if isinstance(sizes, list):
        return list(map(_trim, tree, sizes))
    trimmed = jax.tree.map(
        lambda x: (_trim_batch if is_batch(x) else _trim_array)(x, sizes), tree, is_leaf=is_batch
    )
    if any(map(dtypes.is_weak, jax.tree.leaves(tree))):
        return jax.tree.map(coerce.on_device, trimmed, tree)
    return jax.device_put(trimmed)  # All at once, as each call has a fixed cost.


def _type_of(x: Any) -> tuple[Any, ...]:
    """`jax.typeof` is slow for a NumPy array."""
    x = x if isinstance(x, np.ndarray) else jax.typeof(x)
    return x.shape, x.dtype, dtypes.is_weak(x)


@functools.lru_cache(maxsize=4096)
def _result_elements(jitted: Any, tree: Any, types: tuple[Any, ...], options: Any) -> float:
    """Compiling the call reuses this trace."""
    operands, counts = tree.unflatten(jax.core.ShapedArray(*x) for x in types)
    results = jax.tree.leaves(jitted.eval_shape(operands, options, counts))
    return sum(x.size if dtypes.is_numeric(x.dtype) else math.inf for x in results)


class Bucketed:
    """The padded calls of one op. `op` explains `cost` and `sizes`."""

    def __init__(
        self, run: Callable[..., list[Any]], signature: Signature, cost: Cost, sizes: Any
    ) -> None:
        self.signature, self.cost, self.sizes = signature, cost, sizes

        def padded(operands: list[Any], options: Any, counts: dict[str, Any]) -> list[Any]:
            with validity.checked_on_host(True):  # A fifth less to compile.
                return run(operands, (*options, *counts.items()))

        padded.__name__ = run.__name__
        self._optimized = jax.jit(padded, static_argnums=1)
        self._unoptimized = jax.jit(padded, static_argnums=1, compiler_options=_UNOPTIMIZED)

    def __call__(self, operands: list[Any], options: dict[str, Any]) -> list[Any] | None:
        """None unless the call is eager, and cheap even when it is padded."""
        if not _is_possible(jax.tree.leaves(operands)):
            return None
        factor = 1 if callable(self.cost) else self.cost
        padder, first = _Padder(BUDGET / factor), self.signature.first_batch(operands)
        try:
            pairs = zip(self.signature.arguments.values(), operands, strict=True)
            padded = [_pad_operand(padder, first, *pair) for pair in pairs]
            static, counts = self._pad_options(options)
        except _Unpadded:
            return None
        leaves, tree = jax.tree.flatten((padded, counts))
        types = tuple(map(_type_of, leaves))
        elements = padder.elements + _result_elements(self._optimized, tree, types, static)
        more = self.cost(*padded, **dict(static), **counts) if callable(self.cost) else 0
        if factor * elements + more > BUDGET:
            return None
        padded, counts = coerce.explicitly_moved((padded, counts))
        compiled = self._unoptimized if max(elements, more) <= _MAX_UNOPTIMIZED else self._optimized
        results = zip(self.signature.results, compiled(padded, static, counts), strict=True)
        return [
            y if role is Role.SHARED else _trim(y, self._true_sizes(role, operands, options))
            for role, y in results
        ]

    def _pad_options(self, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Those that stay static, and the counts."""
        static, counts = dict(options), {}
        for name, role in self.signature.options.items():
            if role is Role.SIZE:
                static[name] = jax.tree.map(_bucket, static[name])
            else:
                counts[name] = jax.tree.map(np.int32, static.pop(name))
        return tuple(static.items()), counts

    def _true_sizes(self, role: Role, operands: list[Any], options: dict[str, Any]) -> Any:
        if role is Role.ROWS:
            return self.sizes(*operands, **options)
        *outer, slots = sizes_of(self.signature.first_batch(operands))
        if role is Role.RESIZED:
            return (*outer, self.sizes(*operands, **options) if self.sizes else slots)
        return (slots,) if role is Role.SLOTS else tuple(outer)
