"""Derivatives of the recurrent loop by implicit differentiation, as it has no reverse mode.

With `F` the cell applied to every slot at once, all carries `S` satisfy

    S = F(weights, x, previous(S)).

Differentiate, with `J` the Jacobian of `F` in the carry and `u` its tangent in all else:

    dS = u + J previous(dS),   so   (I - J previous) dS = u.

That system is block bidiagonal. One pass of the same loop solves it, and a pass the other way,
which is backpropagation through time, solves its transpose. `u` is computed outside any loop, so
the gradients of weights and inputs are large matrix products.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import row_count, where_rows
from jaxseq._base.jaxprs.callables import TracedFunction
from jaxseq._base.tracing.transforms import is_zero, jit, jvp_of_perturbed, vary_like, varying_axes
from jaxseq._kernels.offsets import offset_math, tail, validity
from jaxseq._kernels.recurrence import loop
from jaxseq._kernels.scan.segment_scan import shift
from jaxseq._kernels.scatter.gather_scatter import gather, scatter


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


def _entangle(tree: Any) -> Any:
    """Makes every leaf depend on all: a solve cannot be transposed if some are known zeros."""
    nothing = (lax.slice_in_dim(x, 0, 0).real.astype(jnp.float32) for x in jax.tree.leaves(tree))
    zero = sum((x.sum() for x in nothing), jnp.float32(0))  # XLA folds it away.
    return jax.tree.map(lambda x: x + zero.astype(x.dtype), tree)


def _replicated_like(x: Array, original: Array) -> Array:
    """Undoes `vary_like`."""
    added = tuple(varying_axes(x) - varying_axes(original))
    return lax.pmean(x, added) if added else x


def _with_carries(cell: loop.Cell) -> loop.Cell:
    """Makes the new carry part of the output. XLA drops whichever part nothing reads."""

    def step(carry: Any, x: Any) -> Any:
        carry, y = cell(carry, x)
        return carry, (carry, y)

    return step


def _mask(tree: Any, used: Array) -> Any:
    return jax.tree.map(lambda x: where_rows(used, x), tree)


def _fill_tails(tree: Any, used: Array) -> Any:
    return jax.tree.map(lambda x: tail.fill_tail(x, used), tree)


def _solve(cell: TracedFunction, inputs: Any, offsets: Array, reverse: bool, rhs: Any) -> Any:
    """The tangents of all carries and outputs, given `u` as `rhs`."""

    def partial_in_carry(
        cell: TracedFunction, carry: Any, x: Any
    ) -> tuple[Callable[[Any], Any], Any]:
        def step(floats: Sequence[Array]) -> Any:
            return tuple(map(_floats, cell(_with_floats(carry, floats), x)))

        return step, _floats(carry)

    def carry_jvp(cell: TracedFunction, at: Any, dot: Any) -> Any:
        step, carry = partial_in_carry(cell, *at)
        return jax.jvp(step, (carry,), (dot,))[1]

    varying = vary_like(_floats(cell), offsets)
    used = offset_math.in_use(offsets, row_count(inputs))

    def matvec(dots: Any) -> Any:
        # Second derivatives go through here, and must not sum a replicated weight's twice.
        weights = map(_replicated_like, varying, _floats(cell))
        before = shift(dots[0], offsets, 0, reverse) if dots[0] else []
        operands = _with_floats(cell, list(weights)), _fill_tails(inputs, used), before
        return jax.tree.map(
            lax.sub, dots, _mask(jax.vmap(carry_jvp, (None, 0, 0))(*operands), used)
        )

    def forward(dot: Any, slot: Any) -> Any:
        return _add(carry_jvp(cell, slot[0], dot), slot[1])

    def backward(cotangent: Any, slot: Any) -> Any:
        step, carry = partial_in_carry(cell, *slot[0])
        total = _add(cotangent, slot[1][0])
        return jax.vjp(step, carry)[1]((total, slot[1][1]))[0], total

    batch = len(offsets) - 1
    zeros = vary_like([jnp.zeros((batch, *x.shape[1:]), x.dtype) for x in rhs[0]], offsets)

    @jax.jit
    def solve(b: Any) -> Any:
        return loop.run(_with_carries(forward), zeros, (inputs, b), offsets, reverse)[1]

    @jax.jit
    def solve_transposed(b: Any) -> Any:
        return loop.run(backward, zeros, (inputs, b), offsets, not reverse)[1], b[1]

    # Under shard_map this casts all that its functions close over to varying, after tracing
    # them. Each is jitted, so that it keeps the types it was traced with.
    system = jax.jit(lambda dots: _entangle(matvec(_entangle(dots))))
    return _entangle(
        lax.custom_linear_solve(
            system, _entangle(rhs), lambda _, b: solve(b), lambda _, b: solve_transposed(b)
        )
    )


# The cell's weights keep the types that it was traced with, so `run` casts only the rest.
@functools.partial(jax.custom_jvp, nondiff_argnums=(5,))  # noqa: TID251
def _run(
    cell: TracedFunction,
    recompute: TracedFunction | None,
    init: Any,
    xs: Any,
    offsets: Array,
    reverse: bool,
) -> tuple[Any, Any, Any]:
    """The final carries, and each slot's carry and output. Differentiable, in the weights too."""
    final, (carries, outputs) = loop.run(_with_carries(cell), init, xs, offsets, reverse)
    return final, carries, outputs


def _run_jvp(reverse: bool, primals: Any, tangents: Any) -> tuple[Any, Any]:
    cell, recompute, init, xs, offsets = primals
    cell_dot, recompute_dot, init_dot, xs_dot, _ = tangents
    result = final, carries, outputs = _run(*primals, reverse)
    no_output_dots = jax.tree.map(_no_tangent, outputs)
    if recompute is not None:
        cell, cell_dot = recompute, recompute_dot
        xs, xs_dot = (xs, outputs), (xs_dot, no_output_dots)
    capacity = row_count(xs)
    used, empty = offset_math.in_use(offsets, capacity), offset_math.lengths(offsets) == 0
    ends = jnp.where(empty, -1, offsets[:-1]), jnp.where(empty, -1, offsets[1:] - 1)
    first, last = ends[::-1] if reverse else ends

    def previous(start: Array, carry: Array) -> Array:
        return scatter(jnp.roll(carry, -1 if reverse else 1, 0), first, start)

    def init_tangent(dot: Any, carry: Array) -> Any:
        return dot if is_zero(dot) else scatter(jnp.zeros_like(carry), first, dot)

    def all_slots(cell: TracedFunction, inputs: Any) -> Any:
        outputs = jax.vmap(tail.freeze_if_unused(cell, used))(*_fill_tails(inputs, used))
        return _mask(tuple(map(_floats, outputs)), used)

    inputs = jax.tree.map(previous, init, carries), xs
    input_dots = jax.tree.map(init_tangent, init_dot, carries), xs_dot
    rhs = jvp_of_perturbed(all_slots, (cell, inputs), (cell_dot, input_dots))
    carry_dots, output_dots = _solve(cell, inputs, offsets, reverse, rhs)

    init_dots = jvp_of_perturbed(_floats, [init], [init_dot])
    final_dots = [
        where_rows(empty, first, gather(dot, last, repeats=1))
        for first, dot in zip(init_dots, carry_dots, strict=True)
    ]
    dots = _with_floats((final, carries), [*final_dots, *carry_dots], _no_tangent)
    if recompute is not None:
        return result, (*dots, no_output_dots)
    return result, (*dots, _with_floats(outputs, output_dots, _no_tangent))


_run.defjvp(_run_jvp, symbolic_zeros=True)


@jit("reverse")
def run(
    cell: TracedFunction,
    init: Any,
    xs: Any,
    offsets: Array,
    reverse: bool,
    recompute: TracedFunction | None = None,
) -> tuple[Any, Any]:
    """Returns the final carries, and each slot's output.

    With `recompute`, the cell's outputs are only residuals for its derivative, and each slot's new
    carry is returned instead. `recompute(carry, (x, residuals))` gives that carry for less work.
    """
    final, carries, outputs = _run(cell, recompute, *vary_like((init, xs, offsets)), reverse)
    final = jax.tree.map(lambda x: validity.mark_unreadable(x, offsets, row_count(xs)), final)
    return final, outputs if recompute is None else carries
