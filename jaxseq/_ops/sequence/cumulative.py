"""Prefix scans within each sequence."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import pad_rows, row_count, where_rows
from jaxseq._base.jaxprs import callables, hazards
from jaxseq._base.tracing.transforms import PyTree, Tree
from jaxseq._core import axes, unpacking
from jaxseq._core.axes import INNERMOST, Default
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, V, offsets_only, unpack
from jaxseq._core.roles import PerSlot, Shared
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.offsets import offset_math, tail
from jaxseq._kernels.scan import segment_scan


@op(cost=2)
def _cumsum(r: Ragged, *, axis: int, reverse: bool, exclusive: bool) -> PerSlot[Array]:
    x = r.values.astype(dtypes.sum_dtype(r.dtype))
    if not axis:
        return segment_scan.cumsum(x, r.offsets, reverse, exclusive)
    terms = dtypes.widen(offset_math.mask_tail(x, r.offsets))
    if exclusive and x.shape[axis]:
        step = -1 if reverse else 1
        terms = jnp.moveaxis(pad_rows(jnp.moveaxis(terms, axis, 0), step, -step), 0, axis)
    return lax.cumsum(terms, axis, reverse).astype(x.dtype)


def cumsum(
    r: Ragged[V], *, axis: int | Default = INNERMOST, reverse: bool = False, exclusive: bool = False
) -> Ragged[V]:
    """The running sum within each sequence. Shapes are kept, and the dtype is that of `sum`.

    Args:
        r: The batch.
        axis: It counts in `r.shape`, and may be a feature axis instead.
        reverse: Sum from each sequence's end.
        exclusive: Leave each element out of its own sum.

    Example:
        >>> js.cumsum(js.from_list([[1, 2, 3], [4, 5]]))
        Ragged([[1, 3, 6], [4, 9]], dtype=int32, capacity=5)
    """
    unpack(r, "r")
    number = axes.of_values(axes.single(axis, r, "cumsum"), r, "r")
    return _cumsum(r, axis=number, reverse=bool(reverse), exclusive=bool(exclusive))


@op(cost=lambda like, xs, combine, reverse: 8 * len(like.flat_values) * combine.trace.work)
def _associative_scan(
    like: Ragged, xs: PerSlot[PyTree], combine: Shared[callables.TracedFunction], *, reverse: bool
) -> PerSlot[PyTree]:
    offsets = like.offsets
    used = offset_math.in_use(offsets, like.capacity)
    # The derivative of a maximum compares its result with the inputs.
    filled = jax.tree.map(lambda x: tail.fill_tail(dtypes.widen(materialize(x)), used), xs)
    combine = tail.freeze_if_unused(combine, used)
    result = segment_scan.inclusive(jax.vmap(combine), filled, offsets, reverse)
    return jax.tree.map(lambda y, x: where_rows(used, y.astype(x.dtype)), result, xs)


def _widened_row(array_type: Any) -> Any:
    return callables.row_type(array_type).update(
        dtype=dtypes.accumulator(array_type.dtype), weak_type=False
    )


def associative_scan(fn: Callable[[Any, Any], Any], elems: Tree, *, reverse: bool = False) -> Tree:
    """`lax.associative_scan` within each sequence, in parallel.

    Args:
        fn: An associative `fn(earlier, later)` on pytrees like `elems`, whose arrays have a
            leading axis over which it works independently. Half precision arrives as float32.
        elems: A `Ragged`, or a tuple or other pytree of them with equal offsets.
        reverse: Scan from each sequence's end; `earlier` then holds what comes after.

    Returns:
        The running results, shaped like `elems`.

    Example:
        Discounted returns, as the linear recurrence `g[t] = reward[t] + 0.5 * g[t + 1]`:

        >>> reward = js.from_list([[1.0, 1.0, 1.0], [4.0, 4.0]])
        >>> decay = reward.map(lambda v: jnp.full_like(v, 0.5))
        >>> def chain(a, b):
        ...     return a[0] * b[0], b[0] * a[1] + b[1]
        >>> js.associative_scan(chain, (decay, reward), reverse=True)[1]
        Ragged([[1.75, 1.5, 1.], [6., 4.]], dtype=float32, capacity=5)
    """
    xs, levels = unpacking.unpack_tree(elems, "elems")

    def on_rows(a: Any, b: Any) -> Any:
        pair = jax.tree.map(lambda x: x[None], (a, b))
        result = jax.tree.map(dtypes.widen, fn(*pair))
        callables.check_like(result, pair[0], "fn must return what it gets")
        leaves = [x[0] for x in jax.tree.leaves(result)]
        return jax.tree.unflatten(jax.tree.structure(a), leaves)

    combine, (xs, _) = callables.trace_loop(on_rows, (xs, xs), levels, retype=_widened_row)
    hazards.refuse_constant_draws(combine, "fn", "pair", "Draw outside, and put that in elems.")
    return _associative_scan(
        offsets_only(levels, row_count(xs)), xs, combine, reverse=bool(reverse)
    )
