"""Prefix scans within each sequence."""

from collections.abc import Callable
from typing import Any, cast

import jax
from jax import Array

from jaxseq._base import dtypes
from jaxseq._base.indexing import row_count, where_rows
from jaxseq._base.jaxprs import callables, hazards
from jaxseq._base.tracing.transforms import Tree
from jaxseq._core import nesting, unpacking
from jaxseq._core.ragged import Ragged, V, unpack
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.offsets import offset_math, tail
from jaxseq._kernels.scan import segment_scan


@nesting.per_slot
def _cumsum(x: Array, offsets: Array, *, reverse: bool, exclusive: bool) -> Array:
    if x.dtype == bool:
        x = x.astype(dtypes.sum_dtype(x.dtype))
    return segment_scan.cumsum(x, offsets, reverse, exclusive)


def cumsum(r: Ragged[V], *, reverse: bool = False, exclusive: bool = False) -> Ragged[V]:
    """The running sum within each sequence. Shapes are kept.

    As in `jnp.cumsum`, integers keep their dtype: cast narrow ones first if they could overflow.

    Args:
        r: The batch.
        reverse: Sum from each sequence's end.
        exclusive: Leave each element out of its own sum.

    Example:
        >>> js.cumsum(js.from_list([[1, 2, 3], [4, 5]]))
        Ragged([[1, 3, 6], [4, 9]], dtype=int32, capacity=5)
    """
    return _cumsum(*unpack(r, "r"), reverse=bool(reverse), exclusive=bool(exclusive))


@nesting.per_slot
def _associative_scan(
    xs: Any, offsets: Array, combine: callables.TracedFunction, *, reverse: bool
) -> Any:
    used = offset_math.in_use(offsets, row_count(xs))
    # The derivative of a maximum compares its result with the inputs.
    filled = jax.tree.map(lambda x: tail.fill_tail(dtypes.widen(materialize(x)), used), xs)
    combine = tail.freeze_if_unused(combine, used)
    result = segment_scan.inclusive(jax.vmap(combine), filled, offsets, reverse)
    return jax.tree.map(lambda y, x: where_rows(used, y.astype(x.dtype)), result, xs)


def _widened_row(array_type: Any) -> Any:
    return callables.row_type(array_type).update(dtype=dtypes.accumulator(array_type.dtype))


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
    return cast(Tree, _associative_scan(xs, levels, combine, reverse=bool(reverse)))
