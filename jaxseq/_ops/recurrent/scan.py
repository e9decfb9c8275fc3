"""`lax.scan` for every sequence at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, overload

import jax
from jax import Array

from jaxseq._base import coerce, host_arrays
from jaxseq._base.indexing import row_count
from jaxseq._base.jaxprs import callables, hazards
from jaxseq._base.tracing.transforms import PyTree, Tree
from jaxseq._core import unpacking
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, offsets_only
from jaxseq._core.roles import PerSequence, PerSlot, Shared
from jaxseq._kernels.recurrence import derivatives
from jaxseq._kernels.recurrence.cells import trace_cell
from jaxseq._kernels.recurrence.loop import Cell

_KEYS = (
    "Give each slot a key: put r.with_values(jax.random.split(key, r.capacity)) among xs, and draw "
    "from its element."
)


def _work(like: Ragged, xs: Any, init: Any, cell: callables.TracedFunction, **_: Any) -> float:
    return like.capacity * (16 + cell.trace.work)


@op(cost=_work)
def _scan(
    like: Ragged,
    xs: PerSlot[PyTree],
    init: PerSequence[PyTree],
    cell: Shared[callables.TracedFunction],
    *,
    reverse: bool,
) -> tuple[PerSequence[PyTree], PerSlot[PyTree]]:
    return derivatives.run(cell, init, xs, like.offsets, reverse)


@overload
def scan(
    f: Callable[[Tree, Array], tuple[Tree, Array]], init: Tree, xs: Ragged, *, reverse: bool = False
) -> tuple[Tree, Ragged]: ...
@overload
def scan(f: Cell, init: Tree, xs: PyTree, *, reverse: bool = False) -> tuple[Tree, PyTree]: ...
def scan(f: Cell, init: Tree, xs: PyTree, *, reverse: bool = False) -> tuple[Tree, PyTree]:
    """Runs a recurrent cell along every sequence, with no work spent on padding.

    There is no maximum length, and every mode and order of differentiation works, also for
    weights that `f` closes over.

    Args:
        f: A pure `f(carry, x) -> (carry, y)` for one sequence's carry and one element. A Flax
            cell fits as it is, an Equinox one as `lambda h, x: (cell(x, h),) * 2`. Random numbers
            need a key from `x` or the carry: a draw from one that `f` closes over is refused.
        init: A pytree of `[B, ...]` arrays. An empty sequence returns its row of it.
        xs: A `Ragged`, or a pytree of them with equal offsets. Not nested.
        reverse: Start at each sequence's own end. Outputs still line up with inputs.

    Returns:
        The final carries, shaped like `init`, and a `Ragged` for each leaf of `y`.

    Example:
        >>> r = js.from_list([[1, 2, 3], [], [4]])
        >>> total, before = js.scan(lambda c, x: (c + x, c), jnp.zeros(3, int), r)
        >>> total
        Array([6, 0, 4], dtype=int32)
        >>> before
        Ragged([[0, 1, 3], [], [0]], dtype=int32, capacity=4)
    """
    values, levels = unpacking.unpack_tree(xs, "xs")
    unpacking.refuse_nested(levels, "xs", "scan")
    offsets, batch = levels[0], len(levels[0]) - 1

    def as_carry(path: Any, leaf: Any) -> Array:
        name = f"init{jax.tree_util.keystr(path)}"
        array = coerce.as_array(leaf, name)
        if array.shape[:1] != (batch,):
            raise ValueError(
                f"{name} must have a leading axis with a row for each of the {batch} sequences, "
                f"got shape {array.shape}."
            )
        return array

    host_arrays.leaf_types(init, "init")
    init = jax.tree.map_with_path(as_carry, init)
    callables.initialize(f, init, values)
    cell, init, values = trace_cell(f, init, values, offsets)
    hazards.refuse_constant_draws(cell, "f", "step of every sequence", _KEYS)
    return _scan(offsets_only(levels, row_count(values)), values, init, cell, reverse=bool(reverse))
