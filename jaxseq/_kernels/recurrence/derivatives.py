"""Derivatives of the recurrent loop by implicit differentiation, as it has no reverse mode.

With `F` the cell applied to every slot at once, all carries `S` satisfy

    S = F(weights, x, previous(S)).

Differentiate, with `J` the Jacobian of `F` in the carry and `u` its tangent in all else:

    dS = u + J previous(dS),   so   (I - J previous) dS = u.

That system is block bidiagonal. One pass of the same loop solves it, and a pass the other way,
which is backpropagation through time, solves its transpose. `u` is computed outside any loop, so
the gradients of weights and inputs are large matrix products.

The outputs count as part of `S` that `previous` drops.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import row_count, where_rows
from jaxseq._base.jaxprs.callables import TracedFunction
from jaxseq._base.tracing.transforms import is_zero, jit, jvp_of_perturbed, vary_like, varying_axes
from jaxseq._kernels.offsets import offset_math, tail
from jaxseq._kernels.recurrence import loop
from jaxseq._kernels.scan.segment_scan import shift
from jaxseq._kernels.scatter.gather_scatter import gather, scatter


class _Arguments(NamedTuple):
    """Of the cell, at one slot or at all."""

    carry: Any
    x: Any


class _Results(NamedTuple):
    """Of the cell, at one slot or at all. Tangents and cotangents hold lists of the `_floats`."""

    carry: Any
    y: Any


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
        return carry, _Results(carry, y)

    return step


def _mask(tree: Any, used: Array) -> Any:
    return jax.tree.map(lambda x: where_rows(used, x), tree)


def _fill_tails(tree: Any, used: Array) -> Any:
    return jax.tree.map(lambda x: tail.fill_tail(x, used), tree)


def _of_carry(cell: TracedFunction, at: _Arguments) -> Callable[[Sequence[Array]], _Results]:
    """The cell as a function from the floats of its carry to those of its results."""
    return lambda floats: _Results(*map(_floats, cell(_with_floats(at.carry, floats), at.x)))


def _carry_jvp(cell: TracedFunction, at: _Arguments, dot: Sequence[Array]) -> Any:
    """`J dot`, at one slot."""
    return jax.jvp(_of_carry(cell, at), (_floats(at.carry),), (dot,))[1]


def _forward_step(cell: TracedFunction, dot: Any, slot: tuple[_Arguments, _Results]) -> Any:
    """Forward substitution: `dS[t] = J dS[t - 1] + u[t]`."""
    at, u = slot
    return _add(_carry_jvp(cell, at, dot), u)


def _backward_step(cell: TracedFunction, later: Any, slot: tuple[_Arguments, _Results]) -> Any:
    """Back substitution. A carry's cotangent is its `own`, plus what `later` slots pass back."""
    at, own = slot
    total = _Results(_add(later, own.carry), own.y)
    (earlier,) = jax.vjp(_of_carry(cell, at), _floats(at.carry))[1](total)
    return earlier, total.carry


def _solve(
    cell: TracedFunction, inputs: _Arguments, offsets: Array, reverse: bool, u: _Results
) -> Any:
    """`dS`: the tangents of all carries and outputs."""
    varying = vary_like(_floats(cell), offsets)
    used = offset_math.in_use(offsets, row_count(inputs))
    batch = len(offsets) - 1
    zeros = vary_like([jnp.zeros((batch, *x.shape[1:]), x.dtype) for x in u.carry], offsets)

    def matvec(dots: _Results) -> Any:
        """`(I - J previous) dots`, from which JAX derives the derivatives of the solve."""
        # Second derivatives go through here, and must not sum a replicated weight's twice.
        weights = map(_replicated_like, varying, _floats(cell))
        previous = shift(dots.carry, offsets, 0, reverse) if dots.carry else []
        operands = _with_floats(cell, list(weights)), _fill_tails(inputs, used), previous
        products = jax.vmap(_carry_jvp, (None, 0, 0))(*operands)
        return jax.tree.map(lax.sub, dots, _mask(products, used))

    @jax.jit
    def solve(b: _Results) -> Any:
        step = _with_carries(functools.partial(_forward_step, cell))
        _, dots = loop.run(step, zeros, (inputs, b), offsets, reverse)
        return dots

    @jax.jit
    def solve_transposed(b: _Results) -> _Results:
        step = functools.partial(_backward_step, cell)
        _, totals = loop.run(step, zeros, (inputs, b), offsets, not reverse)
        return _Results(totals, b.y)  # No later slot reads an output.

    # Under shard_map this casts all that its functions close over to varying, after tracing
    # them. Each is jitted, so that it keeps the types it was traced with.
    system = jax.jit(lambda dots: _entangle(matvec(_entangle(dots))))
    return _entangle(
        lax.custom_linear_solve(
            system, _entangle(u), lambda _, b: solve(b), lambda _, b: solve_transposed(b)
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
    if recompute is not None:  # It stands in for the cell, with the outputs as constant inputs.
        cell, cell_dot = recompute, recompute_dot
        xs, xs_dot = (xs, outputs), (xs_dot, no_output_dots)
    capacity = row_count(xs)
    used, empty = offset_math.in_use(offsets, capacity), offset_math.lengths(offsets) == 0
    # Each sequence's first and last slot in the order of the loop. Reads and writes skip -1.
    ends = jnp.where(empty, -1, offsets[:-1]), jnp.where(empty, -1, offsets[1:] - 1)
    first, last = ends[::-1] if reverse else ends

    def previous(start: Array, carry: Array) -> Array:
        return scatter(jnp.roll(carry, -1 if reverse else 1, 0), first, start)

    def at_first_slots(dot: Any, carry: Array) -> Any:
        return dot if is_zero(dot) else scatter(jnp.zeros_like(carry), first, dot)

    def all_slots(cell: TracedFunction, inputs: _Arguments) -> Any:
        """`F`. The tail must not reach a gradient, even as NaN."""
        results = jax.vmap(tail.freeze_if_unused(cell, used))(*_fill_tails(inputs, used))
        return _mask(_Results(*map(_floats, results)), used)

    inputs = _Arguments(jax.tree.map(previous, init, carries), xs)
    # Of the carries that go in, `u` covers only `init`. The solve accounts for the others.
    input_dots = _Arguments(jax.tree.map(at_first_slots, init_dot, carries), xs_dot)
    u = jvp_of_perturbed(all_slots, (cell, inputs), (cell_dot, input_dots))
    carry_dots, output_dots = _solve(cell, inputs, offsets, reverse, u)

    init_dots = jvp_of_perturbed(_floats, [init], [init_dot])  # With symbolic zeros instantiated.
    final_dots = [
        where_rows(empty, start_dot, gather(dot, last, repeats=1))
        for start_dot, dot in zip(init_dots, carry_dots, strict=True)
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
    return final, outputs if recompute is None else carries
