"""Derivatives of the loop, whose traced bounds have no reverse mode of their own.

All carries satisfy `S = F(weights, x, previous(S))`, where `F` applies the cell to every slot at
once. So their tangent solves the linear system `dS - J previous(dS) = u`, with `u` the tangent of
`F` in everything but `S`. One pass of the same loop solves it, and a pass the other way solves its
transpose. Gradients of weights and inputs are thus large products outside any loop.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import row_count, where_rows
from jaxseq._base.transforms import is_zero, jit, jvp_of_perturbed, vary_like, varying_axes
from jaxseq._core import slotwise
from jaxseq._core.callables import Program
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels import recurrence, validity
from jaxseq._kernels.gather_scatter import gather, scatter
from jaxseq._kernels.segment_scan import shift


def _floats(tree: Any) -> list[Array]:
    return [x for x in jax.tree.leaves(tree) if dtypes.is_inexact(x.dtype)]


def _with_floats(
    tree: Any, floats: Sequence[Array], other: Callable[[Any], Any] = lambda x: x
) -> Any:
    """Replaces the leaves that `_floats` picks, and passes the rest through `other`."""
    remaining = iter(floats)
    return jax.tree.map(lambda x: next(remaining) if dtypes.is_inexact(x.dtype) else other(x), tree)


def _no_tangent(x: Array) -> Any:
    return jax.custom_derivatives.zero_from_primal(x, symbolic_zeros=True)


def _add(a: Any, b: Any) -> Any:
    return jax.tree.map(lax.add, a, b)


def _tie(tree: Any) -> Any:
    """Makes every leaf depend on all: a solve cannot be transposed if some are known zeros."""
    nothing = (lax.slice_in_dim(x, 0, 0).real.astype(jnp.float32) for x in jax.tree.leaves(tree))
    zero = sum((x.sum() for x in nothing), jnp.float32(0))  # XLA folds it away.
    return jax.tree.map(lambda x: x + zero.astype(x.dtype), tree)


def _replicated_like(x: Array, original: Array) -> Array:
    """Undoes `vary_like`."""
    added = tuple(varying_axes(x) - varying_axes(original))
    return lax.pmean(x, added) if added else x


def _with_carries(cell: recurrence.Cell) -> recurrence.Cell:
    """Makes the new carry part of the output. XLA drops whichever part nothing reads."""

    def step(carry: Any, x: Any) -> Any:
        carry, y = cell(carry, x)
        return carry, (carry, y)

    return step


def _mask(tree: Any, used: Array) -> Any:
    return jax.tree.map(lambda x: where_rows(used, x), tree)


def _fill_tails(tree: Any, used: Array) -> Any:
    return jax.tree.map(lambda x: slotwise.fill_tail(x, used), tree)


def _solve(cell: Program, inputs: Any, offsets: Array, reverse: bool, forcing: Any) -> Any:
    """The tangents of all carries and outputs, given their direct parts `forcing`."""

    def of_carry(cell: Program, carry: Any, x: Any) -> tuple[Callable[[Any], Any], Any]:
        def step(floats: Sequence[Array]) -> Any:
            return tuple(map(_floats, cell(_with_floats(carry, floats), x)))

        return step, _floats(carry)

    def push(cell: Program, at: Any, dot: Any) -> Any:
        step, carry = of_carry(cell, *at)
        return jax.jvp(step, (carry,), (dot,))[1]

    varying, used = vary_like(_floats(cell), offsets), offset_math.used(offsets, row_count(inputs))

    def matvec(dots: Any) -> Any:
        # Second derivatives go through here, and must not add up a replicated weight's twice.
        weights = map(_replicated_like, varying, _floats(cell))
        before = shift(dots[0], offsets, 0, reverse) if dots[0] else []
        operands = _with_floats(cell, list(weights)), _fill_tails(inputs, used), before
        return jax.tree.map(lax.sub, dots, _mask(jax.vmap(push, (None, 0, 0))(*operands), used))

    def forward(dot: Any, slot: Any) -> Any:
        return _add(push(cell, slot[0], dot), slot[1])

    def backward(later: Any, slot: Any) -> Any:
        step, carry = of_carry(cell, *slot[0])
        total = _add(later, slot[1][0])
        return jax.vjp(step, carry)[1]((total, slot[1][1]))[0], total

    batch = len(offsets) - 1
    zeros = vary_like([jnp.zeros((batch, *x.shape[1:]), x.dtype) for x in forcing[0]], offsets)

    @jax.jit
    def solve(b: Any) -> Any:
        return recurrence.run(_with_carries(forward), zeros, (inputs, b), offsets, reverse)[1]

    @jax.jit
    def solve_transposed(b: Any) -> Any:
        return recurrence.run(backward, zeros, (inputs, b), offsets, not reverse)[1], b[1]

    # Under shard_map this casts all that its functions close over to varying, after tracing
    # them. Each is jitted, so that it keeps the types it was traced with.
    system = jax.jit(lambda dots: _tie(matvec(_tie(dots))))
    return _tie(
        lax.custom_linear_solve(
            system, _tie(forcing), lambda _, b: solve(b), lambda _, b: solve_transposed(b)
        )
    )


# The cell's weights keep the types that it was traced with, so `run` casts only the rest.
@functools.partial(jax.custom_jvp, nondiff_argnums=(5,))  # noqa: TID251
def _run(
    cell: Program, again: Program | None, init: Any, xs: Any, offsets: Array, reverse: bool
) -> tuple[Any, Any, Any]:
    """The final carries, and each slot's carry and output. Differentiable, in the weights too."""
    final, (carries, outputs) = recurrence.run(_with_carries(cell), init, xs, offsets, reverse)
    return final, carries, outputs


def _run_jvp(reverse: bool, primals: Any, tangents: Any) -> tuple[Any, Any]:
    cell, again, init, xs, offsets = primals
    cell_dot, again_dot, init_dot, xs_dot, _ = tangents
    result = final, carries, outputs = _run(*primals, reverse)
    no_output_dots = jax.tree.map(_no_tangent, outputs)
    if again is not None:
        cell, cell_dot, xs, xs_dot = again, again_dot, (xs, outputs), (xs_dot, no_output_dots)
    capacity = row_count(xs)
    used, empty = offset_math.used(offsets, capacity), offset_math.lengths(offsets) == 0
    ends = jnp.where(empty, -1, offsets[:-1]), jnp.where(empty, -1, offsets[1:] - 1)
    first, last = ends[::-1] if reverse else ends

    def previous(start: Array, carry: Array) -> Array:
        return scatter(jnp.roll(carry, -1 if reverse else 1, 0), first, start)

    def from_init(dot: Any, carry: Array) -> Any:
        return dot if is_zero(dot) else scatter(jnp.zeros_like(carry), first, dot)

    def every_slot(cell: Program, inputs: Any) -> Any:
        outputs = jax.vmap(slotwise.freeze_if_unused(cell, used))(*_fill_tails(inputs, used))
        return _mask(tuple(map(_floats, outputs)), used)

    inputs = jax.tree.map(previous, init, carries), xs
    input_dots = jax.tree.map(from_init, init_dot, carries), xs_dot
    forcing = jvp_of_perturbed(every_slot, (cell, inputs), (cell_dot, input_dots))
    carry_dots, output_dots = _solve(cell, inputs, offsets, reverse, forcing)

    init_dots = jvp_of_perturbed(_floats, [init], [init_dot])
    final_dots = [
        where_rows(empty, first, gather(dot, last, repeats=1))
        for first, dot in zip(init_dots, carry_dots, strict=True)
    ]
    dots = _with_floats((final, carries), [*final_dots, *carry_dots], _no_tangent)
    if again is not None:
        return result, (*dots, no_output_dots)
    return result, (*dots, _with_floats(outputs, output_dots, _no_tangent))


_run.defjvp(_run_jvp, symbolic_zeros=True)


@jit(4)
def run(
    cell: Program, init: Any, xs: Any, offsets: Array, reverse: bool, again: Program | None = None
) -> tuple[Any, Any]:
    """Returns the final carries, and each slot's output.

    With `again`, the cell's outputs are only notes for its derivative, and each slot's new carry is
    returned instead. `again(carry, (x, notes))` gives the same carry for less work, and no output.
    """
    final, carries, outputs = _run(cell, again, *vary_like((init, xs, offsets)), reverse)
    final = jax.tree.map(lambda x: validity.mark_unreadable(x, offsets, row_count(xs)), final)
    return final, outputs if again is None else carries
