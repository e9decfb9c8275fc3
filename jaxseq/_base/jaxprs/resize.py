"""Retracing a row-wise function for another number of rows, from its jaxpr alone.

Calling the user's function again would repeat its side effects, and change any `len(x)` in it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jaxseq._base.jaxprs import callables, replay
from jaxseq._base.jaxprs.callables import Trace, TracedFunction

_SHAPE_PARAMS = "shape", "new_sizes", "limit_indices", "slice_sizes"


def with_rows(program: TracedFunction, rows: int) -> TracedFunction | None:
    """`program` for arguments padded to `rows`, without custom derivatives. None if it is unsure.

    It is sure if every array that depends on the arguments keeps their rows as its axis 0.
    """
    if (resized := _with_rows(program.trace, len(program.consts), rows)) is None:
        return None
    return TracedFunction([*resized.consts, *program.consts], resized.trace)


@functools.lru_cache(maxsize=256)
def _with_rows(trace: Trace, consts: int, rows: int) -> TracedFunction | None:
    """A function of the old one's consts, and then its arguments."""
    types: list[Any] = [x.aval for x in trace.jaxpr.invars]
    old_rows = types[-1].shape[0]
    if old_rows == rows:
        return TracedFunction([], trace)
    from_xs: dict[int, Any] = {}  # Holds the arrays, which keeps their ids in use.

    def equation(eqn: core.JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
        params = dict(eqn.params)
        if (body := replay.body_of(eqn)) is not None:
            return replay.replay(body, equation, *operands)
        old_types: list[Any] = [x.aval for x in (*eqn.invars, *eqn.outvars)]
        is_resized = [
            jnp.shape(x) != old.shape for x, old in zip(operands, old_types, strict=False)
        ]
        has_rows = any(id(x) in from_xs for x in operands)
        # A constant that is broadcast to the rows may only be combined with them.
        is_fill = eqn.primitive is lax.broadcast_in_dim_p and params["shape"][:1] == (old_rows,)
        is_fill = is_fill and 0 not in params["broadcast_dimensions"]
        if not has_rows and not is_fill and not any(is_resized):
            return replay.bind(eqn.primitive, operands, params)
        if not has_rows and not is_fill:
            raise ValueError("A constant depends on the number of rows.")
        for name in _SHAPE_PARAMS if is_fill or is_resized[0] else ():
            if name in params:
                if params[name][:1] != (old_rows,):
                    raise ValueError("It picks some of the rows.")
                params[name] = rows, *params[name][1:]
        results = replay.bind(eqn.primitive, operands, params)
        for result, old in zip(results, old_types[len(operands) :], strict=True):
            if old.shape[:1] != (old_rows,) or result.shape != (rows, *old.shape[1:]):
                raise ValueError("The rows have left axis 0.")
        if has_rows:
            from_xs.update((id(x), x) for x in results)
        return results

    def run(*args: Any) -> Any:
        from_xs.update((id(x), x) for x in args[consts:])
        try:
            results = replay.replay(trace.jaxpr, equation, *args)
        finally:
            from_xs.clear()  # `jax.checking_leaks` would find the tracers.
        if any(jnp.shape(x)[:1] != (rows,) for x in results):
            raise ValueError("A result is a constant.")
        return jax.tree.unflatten(trace.out_tree, results)

    if old_rows < 2 or trace.jaxpr.effects:  # One row broadcasts against anything.
        return None
    types[consts:] = [x.update(shape=(rows, *x.shape[1:])) for x in types[consts:]]
    try:
        return callables.trace_function(run, types)
    except (TypeError, ValueError):  # From above, or from a primitive's rule for shapes.
        return None
