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


def _solve(
    cell: Program,
    inputs: Any,
    offsets: Array,
    reverse: bool,
    forcing: Any,
    mask: Callable[[Any], Any],
) -> Any:
    """The tangents of all carries and outputs, given their direct parts `forcing`."""

    def of_carry(cell: Program, carry: Any, x: Any) -> tuple[Callable[[Any], Any], Any]:
        def step(floats: Sequence[Array]) -> Any:
            return tuple(map(_floats, cell(_with_floats(carry, floats), x)))

        return step, _floats(carry)

    def push(cell: Program, at: Any, dot: Any) -> Any:
        step, carry = of_carry(cell, *at)
        return jax.jvp(step, (carry,), (dot,))[1]

    varying = vary_like(_floats(cell), offsets)

    def matvec(dots: Any) -> Any:
        # Second derivatives go through here, and must not add up a replicated weight's twice.
        weights = map(_replicated_like, varying, _floats(cell))
        before = [shift(dot, offsets, 0, reverse) for dot in dots[0]]
        pushed = jax.vmap(push, (None, 0, 0))(_with_floats(cell, list(weights)), inputs, before)
        return jax.tree.map(lax.sub, dots, mask(pushed))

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
@functools.partial(jax.custom_jvp, nondiff_argnums=(4,))  # noqa: TID251
def _run(cell: Program, init: Any, xs: Any, offsets: Array, reverse: bool) -> tuple[Any, Any, Any]:
    """The final carries, and each slot's carry and output. Differentiable, in the weights too."""
    final, (carries, outputs) = recurrence.run(_with_carries(cell), init, xs, offsets, reverse)
    return final, carries, outputs


def _run_jvp(reverse: bool, primals: Any, tangents: Any) -> tuple[Any, Any]:
    cell, init, xs, offsets = primals
    result = _, carries, _ = _run(*primals, reverse)
    capacity = row_count(xs)
    used, empty = offset_math.used(offsets, capacity), offset_math.lengths(offsets) == 0
    ends = jnp.where(empty, -1, offsets[:-1]), jnp.where(empty, -1, offsets[1:] - 1)
    first, last = ends[::-1] if reverse else ends

    def mask(tree: Any) -> Any:
        return jax.tree.map(lambda x: where_rows(used, x), tree)

    def fill_tails(tree: Any) -> Any:
        return jax.tree.map(lambda x: slotwise.fill_tail(x, used), tree)

    def previous(start: Array, carry: Array) -> Array:
        return scatter(jnp.roll(carry, -1 if reverse else 1, 0), first, start)

    def from_init(dot: Any, carry: Array) -> Any:
        return dot if is_zero(dot) else scatter(jnp.zeros_like(carry), first, dot)

    def every_slot(cell: Program, inputs: Any) -> Any:
        outputs = jax.vmap(slotwise.freeze_if_unused(cell, used))(*fill_tails(inputs))
        return mask(tuple(map(_floats, outputs)))

    inputs = jax.tree.map(previous, init, carries), xs
    input_dots = jax.tree.map(from_init, tangents[1], carries), tangents[2]
    forcing = jvp_of_perturbed(every_slot, (cell, inputs), (tangents[0], input_dots))
    carry_dots, output_dots = _solve(cell, fill_tails(inputs), offsets, reverse, forcing, mask)

    init_dots = jvp_of_perturbed(_floats, [init], [tangents[1]])
    final_dots = [
        where_rows(empty, first, gather(dot, last, repeats=1))
        for first, dot in zip(init_dots, carry_dots, strict=True)
    ]
    floats = [*final_dots, *carry_dots, *output_dots]
    return result, _with_floats(result, floats, _no_tangent)


_run.defjvp(_run_jvp, symbolic_zeros=True)


@jit(4, 5)
def run(
    cell: Program, init: Any, xs: Any, offsets: Array, reverse: bool, carries: bool = False
) -> tuple[Any, Any]:
    """Returns the final carries, and each slot's output or, if `carries`, its new carry."""
    final, *per_slot = _run(cell, *vary_like((init, xs, offsets)), reverse)
    final = jax.tree.map(lambda x: validity.mark_unreadable(x, offsets, row_count(xs)), final)
    return final, per_slot[0 if carries else 1]
