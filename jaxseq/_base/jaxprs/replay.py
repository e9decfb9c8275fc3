"""A jaxpr interpreter that lets the caller replace equations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from jaxseq._base import dtypes

Equation = Callable[[core.JaxprEqn, Sequence[Any]], Sequence[Any]]
"""Gives the results of an equation from its operands."""

HIJAX = "call_hi_primitive"
"""What remat, scan and custom derivatives are traced to under flags such as `jax_remat3`."""
_BODY_PARAMS = {"jit": "jaxpr", "remat2": "jaxpr", "custom_vmap_call": "call"}
# Arithmetic broadcasts too, if not in the trace then under `vmap`.
_TRANSPOSE_TO_SUMS = {
    *(lax.gather_p, lax.dynamic_slice_p, lax.broadcast_in_dim_p, lax.select_n_p),
    *(lax.add_p, lax.sub_p, lax.mul_p, lax.div_p, lax.pow_p, lax.max_p, lax.min_p),
}
_LOSSLESS = {lax.convert_element_type_p, lax.reshape_p, lax.squeeze_p, lax.slice_p}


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


def body_of(eqn: Any, kernels: bool = False) -> Any:
    """The jaxpr that `eqn` calls once on its operands, or None if it is no call.

    With `kernels`, jaxseq's own primitives count as calls of their default implementations.
    """
    name, params = eqn.primitive.name, eqn.params
    if (body := params.get(_BODY_PARAMS.get(name, "call_jaxpr"))) is not None:
        return body
    if name == HIJAX:
        hijax = params["_prim"]

        def call(*leaves: Any) -> Any:
            return hijax.expand(*hijax.in_tree.unflatten(leaves))

    elif kernels and name.startswith("jaxseq_"):
        call = functools.partial(eqn.primitive.impl, **params)
    else:
        return None
    return jax.make_jaxpr(call)(*(x.aval for x in eqn.invars))


def may_sum_in_half(eqn: Any) -> bool:
    """Whether `eqn`, or a jitted function in it, indexes or broadcasts half precision."""
    if eqn.primitive is core.primitives.jit_p:
        return any(map(may_sum_in_half, eqn.params["jaxpr"].eqns))
    return eqn.primitive in _TRANSPOSE_TO_SUMS and dtypes.is_half(eqn.outvars[0].aval.dtype)


def with_wide_gradients(jaxpr: Any, weights: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    """Runs `jaxpr`, and indexes and broadcasts its half-precision weights as float32.

    The gradient of either is a sum in the dtype of the weight, which in bfloat16 stalls after 256
    terms. `weights` may be widened already, so that their gradients are never rounded.
    """
    # Both hold their keys' arrays, which keeps the ids in use.
    from_args = {id(x): x for x in args if dtypes.is_half(x.dtype)}
    originals: dict[int, tuple[Any, Any]] = {}

    def narrow(x: Any, variable: Any) -> Any:
        if x.dtype == variable.aval.dtype:
            return x
        rounded = x.astype(variable.aval.dtype)
        originals[id(rounded)] = rounded, x
        return rounded

    def widen(x: Any) -> Any:
        return originals[id(x)][1] if id(x) in originals else dtypes.widen(jnp.asarray(x))

    def equation(eqn: core.JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
        if may_sum_in_half(eqn) and eqn.primitive is core.primitives.jit_p:
            return replay(eqn.params["jaxpr"], equation, *operands)
        halves = {id(x) for x in operands if isinstance(x, Array) and dtypes.is_half(x.dtype)}
        sums = may_sum_in_half(eqn) and halves - from_args.keys()
        with eqn.ctx.manager:
            if sums or (eqn.primitive in _LOSSLESS and id(operands[0]) in originals):
                (result,) = bind(eqn.primitive, list(map(widen, operands)), eqn.params)
                results: Sequence[Any] = [narrow(result, eqn.outvars[0])]
            else:
                results = bind(eqn.primitive, operands, eqn.params)
        if any(id(x) in from_args for x in operands):
            from_args.update((id(x), x) for x in results)
        return results

    return replay(jaxpr, equation, *map(narrow, weights, jaxpr.invars), *args)
