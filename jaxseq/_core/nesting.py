"""Turns a kernel on one level of offsets into a compiled op on batches of any depth.

A kernel takes `(values, offsets, *arrays, **static)`. It sees the innermost level, where the
sequences in an outer level's tail are empty. The op takes `levels` in place of `offsets`.
"""

import inspect
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxseq._base.indexing import row_count, where_rows
from jaxseq._core.ragged import Ragged, nest, nest_each
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.offsets.offset_math import Levels


def _compile(run: Callable[..., Any], kernel: Callable[..., Any]) -> Callable[..., Any]:
    parameters = inspect.signature(kernel).parameters.values()
    run.__name__ = run.__qualname__ = kernel.__name__.lstrip("_")
    return jax.jit(run, static_argnames=[p.name for p in parameters if p.kind is p.KEYWORD_ONLY])


def per_slot(kernel: Callable[..., Any]) -> Callable[..., Ragged[Any]]:
    """For a kernel that returns `[N, ...]` arrays: they get the offsets of the input."""

    def run(values: Any, levels: Levels, *args: Any, **static: Any) -> Any:
        result = kernel(values, offset_math.innermost(levels), *args, **static)
        return validity.mark_slots(result, levels)

    compiled = _compile(run, kernel)

    def op(values: Any, levels: Levels, *args: Any, **static: Any) -> Any:
        # Outside jit, so that concrete offsets stay concrete.
        return nest_each(compiled(values, levels, *args, **static), levels)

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
        return nest(
            result,
            (*levels[:-2], validity.invalidate(levels[-2], len(result), bad_batch=bad_batch)),
        )

    return _compile(run, kernel)


def resizing(kernel: Callable[..., tuple[Any, Array]]) -> Callable[..., Ragged[Any]]:
    """For a kernel that returns new `(values, offsets)` for the same sequences."""

    def run(values: Any, levels: Levels, *args: Any, **static: Any) -> Any:
        result, new_offsets = kernel(values, offset_math.innermost(levels), *args, **static)
        new_offsets = validity.inherit(
            new_offsets, row_count(result), levels[-1], row_count(values)
        )
        levels = (*levels[:-1], new_offsets)
        return nest_each(validity.mark_slots(result, levels), levels)

    return _compile(run, kernel)
