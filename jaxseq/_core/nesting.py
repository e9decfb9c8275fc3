"""Turns a kernel on one level of offsets into a compiled op on batches of any depth.

A kernel takes `(values, offsets, *arrays, **static)`. It sees the innermost level, where the
sequences in an outer level's tail are empty. The op takes `levels` in place of `offsets`. Any other
argument with a row for each slot or sequence must be marked as `bucketing.Rows`.
"""

import inspect
from collections.abc import Callable
from typing import Any

from jax import Array

from jaxseq._base.indexing import row_count, where_rows
from jaxseq._core import bucketing
from jaxseq._core.bucketing import Offsets, Rows, sizes_of
from jaxseq._core.ragged import Ragged, nest, nest_each
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.offsets.offset_math import Levels


def _compile(run: Callable[..., Any], kernel: Callable[..., Any]) -> Callable[..., Any]:
    parameters = inspect.signature(kernel).parameters.values()
    run.__name__ = run.__qualname__ = kernel.__name__.lstrip("_")
    return bucketing.jit(*(p.name for p in parameters if p.kind is p.KEYWORD_ONLY))(run)


def per_slot(kernel: Callable[..., Any]) -> Callable[..., Ragged[Any]]:
    """For a kernel that returns `[N, ...]` arrays: they get the offsets of the input."""

    def run(values: Any, levels: Levels, *args: Any, **static: Any) -> Any:
        result = kernel(values, offset_math.innermost(levels), *args, **static)
        return validity.mark_slots(result, levels)

    compiled = _compile(run, kernel)

    def op(values: Any, levels: Levels, *args: Any, **static: Any) -> Any:
        slots = static["capacity"].value if "capacity" in static else row_count(values)
        result = compiled(Rows(values), Offsets(levels), *args, trim_to=(slots,), **static)
        return nest_each(result, levels)  # Outside jit, so that concrete offsets stay concrete.

    return op


def per_sequence(kernel: Callable[..., Array]) -> Callable[..., Any]:
    """For a kernel that returns `[B, ...]`: the result is one level less deep than the input."""

    def run(values: Any, levels: Levels, *args: Any, **static: Any) -> Any:
        inner, capacity = offset_math.innermost(levels), row_count(values)
        result = validity.mark_unreadable(kernel(values, inner, *args, **static), inner, capacity)
        if len(levels) == 1:
            return result
        result = where_rows(offset_math.innermost_in_use(levels), result)
        bad_batch = ~validity.is_valid(levels[-1], capacity)
        outer = validity.invalidate(levels[-2], len(result), bad_batch=bad_batch)
        return nest(result, (*levels[:-2], outer))

    compiled = _compile(run, kernel)

    def op(values: Any, levels: Levels, *args: Any, **static: Any) -> Any:
        sizes = sizes_of(levels, 0)[:-1]
        return compiled(Rows(values), Offsets(levels), *args, trim_to=sizes, **static)

    return op


def resizing(kernel: Callable[..., tuple[Any, Array]]) -> Callable[..., Ragged[Any]]:
    """For a kernel that returns new `(values, offsets)` for the same sequences.

    If the result's capacity is not N, the op needs it as `slots=`.
    """

    def run(values: Any, levels: Levels, *args: Any, **static: Any) -> Any:
        result, offsets = kernel(values, offset_math.innermost(levels), *args, **static)
        offsets = validity.inherit(offsets, row_count(result), levels[-1], row_count(values))
        levels = (*levels[:-1], offsets)
        return nest_each(validity.mark_slots(result, levels), levels)

    compiled = _compile(run, kernel)

    def op(values: Any, levels: Levels, *args: Any, slots: int | None = None, **static: Any) -> Any:
        sizes = sizes_of(levels, row_count(values) if slots is None else slots)
        return compiled(Rows(values), Offsets(levels), *args, trim_to=sizes, **static)

    return op
