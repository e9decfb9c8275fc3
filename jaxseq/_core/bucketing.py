"""Shape bucketing, so that a cheap eager call of a new size compiles nothing.

The host pads each size up to its bucket, runs the program for the buckets, and trims the result.
The padding is a longer tail and more empty sequences. Equal sizes get equal buckets, so arguments
that fit together still do.
"""

import bisect
import math
from collections.abc import Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxseq._base import coerce, dtypes
from jaxseq._base.tracing.transforms import PyTree
from jaxseq._core.ragged import Ragged, is_batch, nest
from jaxseq._kernels.offsets.offset_math import Levels

BUCKETS = 0, 64, 256, 1024, 4096, 16_384, 32_768
BUDGET = 2**17
"""The most work in a padded call. The unit is the time that copying one element takes."""

with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


class Unpadded(Exception):
    """The call is better compiled for its own size."""


def is_possible(leaves: Sequence[Any]) -> bool:
    """Whether a call with these arrays is eager, and would run on the default CPU."""
    return (
        get_opaque_trace_state() == _EAGER
        and not any(isinstance(x, jax.Array) and x.committed for x in leaves)
        and not (jax.debug_nans.value or jax.debug_infs.value)  # The padding may compute NaN.
        and jax.sharding.get_abstract_mesh().empty
        and jax.default_backend() == "cpu"
    )


def bucket(size: int) -> int:
    if size > BUCKETS[-1]:
        raise Unpadded
    return BUCKETS[bisect.bisect_left(BUCKETS, size)]


class Padder:
    """Pads the arguments of one call, and gives up as soon as they exceed `max_elements`."""

    def __init__(self, max_elements: float) -> None:
        self.elements, self.max_elements = 0, max_elements

    def _count(self, elements: int) -> None:
        self.elements += elements
        if self.elements > self.max_elements:
            raise Unpadded

    def _array(self, x: Any, fill: int, axes: int) -> Any:
        if not dtypes.is_numeric(x.dtype):
            raise Unpadded
        shape = (*map(bucket, x.shape[:axes]), *x.shape[axes:])
        self._count(math.prod(shape))
        padded = np.full(shape, fill, x.dtype) if fill else np.zeros(shape, x.dtype)
        padded[tuple(map(slice, x.shape[:axes]))] = np.asarray(x)
        return coerce.on_device(padded, like=x) if dtypes.is_weak(x) else padded

    def _offsets(self, offsets: Any) -> Any:
        self._count(size := bucket(len(offsets) - 1) + 1)
        return np.asarray(offsets).take(np.arange(size), mode="clip")

    def rows(self, tree: PyTree, fill: int = 0, axes: int = 1) -> PyTree:
        """Pads the leading `axes` of each array, and every level of each batch."""

        def pad(x: Any) -> Any:
            if not isinstance(x, Ragged):
                return self._array(x, fill, axes)
            return nest(self._array(x.flat_values, 0, 1), list(map(self._offsets, x.levels)))

        return pad(tree) if is_batch(tree) else jax.tree.map(pad, tree, is_leaf=is_batch)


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


def trim(tree: PyTree, sizes: Any) -> PyTree:
    """`sizes` has the leading sizes of each array, or B and the capacities of each batch.

    For a list of results it may be a list.
    """
    if isinstance(sizes, list):
        return list(map(trim, tree, sizes))
    trimmed = jax.tree.map(
        lambda x: (_trim_batch if is_batch(x) else _trim_array)(x, sizes), tree, is_leaf=is_batch
    )
    if any(map(dtypes.is_weak, jax.tree.leaves(tree))):
        return jax.tree.map(coerce.on_device, trimmed, tree)
    return jax.device_put(trimmed)  # All at once, as each call has a fixed cost.
