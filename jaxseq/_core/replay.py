"""Runs a trace again, with some of its equations changed."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import core

from jaxseq._base import dtypes

Equation = Callable[[core.JaxprEqn, Sequence[Any]], Sequence[Any]]
"""Gives the results of an equation from its operands."""


def replay(jaxpr: Any, equation: Equation, *args: Any) -> list[Any]:
    inputs = *jaxpr.constvars, *jaxpr.invars
    values = dict(zip(inputs, (*getattr(jaxpr, "consts", ()), *args), strict=True))

    def read(x: Any) -> Any:
        return x.val if isinstance(x, core.Literal) else values[x]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, equation(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def bind(primitive: core.Primitive, operands: Sequence[Any], params: Any) -> Sequence[Any]:
    results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def has_half_lookup(eqn: Any) -> bool:
    """Whether `eqn` indexes a half-precision array, itself or in a jitted function."""
    if eqn.primitive is core.primitives.jit_p:
        return any(map(has_half_lookup, eqn.params["jaxpr"].eqns))
    if eqn.primitive not in (core.primitives.gather_p, core.primitives.dynamic_slice_p):
        return False
    return dtypes.is_half(eqn.invars[0].aval.dtype)


def with_wide_lookups(jaxpr: Any, weights: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    """Runs `jaxpr`, and indexes its half-precision weights as float32.

    The values are the same. But a lookup's gradient is a scatter-add in the dtype of its table,
    which in bfloat16 stalls after 256 terms.
    """
    from_args = {id(x): x for x in args}  # Holding them keeps their ids in use.

    def equation(eqn: core.JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
        if has_half_lookup(eqn) and eqn.primitive is core.primitives.jit_p:
            return replay(eqn.params["jaxpr"], equation, *operands)
        with eqn.ctx.manager:
            if has_half_lookup(eqn) and id(operands[0]) not in from_args:
                table, *indices = operands
                (rows,) = bind(eqn.primitive, [dtypes.widen(table), *indices], eqn.params)
                results: Sequence[Any] = [rows.astype(table.dtype)]
            else:
                results = bind(eqn.primitive, operands, eqn.params)
        if any(id(x) in from_args for x in operands):
            from_args.update((id(x), x) for x in results)
        return results

    return replay(jaxpr, equation, *weights, *args)
