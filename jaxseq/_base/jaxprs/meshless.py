"""Strips sharding and `shard_map` types from a user's function, so that a kernel can call it.

Kernels never see a mesh, nor which values differ from device to device: their derivative rules
account for that outside. A function that was traced with those types is retraced without.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from jaxseq._base import dtypes
from jaxseq._base.jaxprs import callables, fingerprint, replay
from jaxseq._base.jaxprs.callables import TracedFunction
from jaxseq._base.tracing.transforms import custom_jvp


def _plain(array_type: Any) -> Any:
    return jax.core.ShapedArray(array_type.shape, array_type.dtype, array_type.weak_type)


def _param(x: Any, mesh: Any) -> Any:
    if isinstance(x, core.ClosedJaxpr):
        return jax.make_jaxpr(functools.partial(_replay, x, mesh))(*map(_plain, x.in_avals))
    if isinstance(x, jax.NamedSharding):
        return None
    return tuple(_param(item, mesh) for item in x) if type(x) is tuple else x


def _with_rule(eqn: core.JaxprEqn, mesh: Any, operands: Sequence[Any]) -> Any:
    def rule(primals: Any, tangents: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            derivative = fingerprint.trace_rule(eqn)
        pairs = list(zip(primals, tangents, strict=True))[eqn.params["num_consts"] :]
        dots = [dot for x, dot in pairs if dtypes.is_inexact(x.dtype)]
        results = call(*primals)
        return results, _replay(derivative, mesh, *primals, *dots, *results)[len(results) :]

    call = custom_jvp(functools.partial(_replay, eqn.params["call_jaxpr"], mesh))
    call.defjvp(rule)
    return call(*operands)


def _equation(mesh: Any, eqn: core.JaxprEqn, operands: Sequence[Any]) -> Any:
    primitive = eqn.primitive
    if primitive.name == "pvary":  # `jax.extend` does not export this primitive.
        return operands
    if primitive is core.primitives.jit_p:
        return _replay(eqn.params["jaxpr"], mesh, *operands)
    if primitive is core.primitives.custom_jvp_call_p:
        return _with_rule(eqn, mesh, operands)
    types: list[Any] = [x.aval for x in eqn.invars]
    varies = any(x.manual_axis_type.varying for x in types)
    if primitive is core.primitives.custom_vjp_call_p and varies:
        raise TypeError(
            "Under shard_map, score_mod cannot pass a value that differs between devices to a "
            "custom_vjp function. Apply that function to the weights first, or use custom_jvp."
        )
    params = {name: _param(x, mesh) for name, x in eqn.params.items()}
    return replay.bind(primitive, operands, params)


def _replay(jaxpr: Any, mesh: Any, *args: Any) -> list[Any]:
    return replay.replay(jaxpr, functools.partial(_equation, mesh), *args)


def meshless(program: TracedFunction, args: Sequence[Any]) -> TracedFunction:
    """The same function of `args`, with one result, and the same weights."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return program

    def run(*leaves: Any) -> Any:
        return _replay(program.trace.jaxpr, mesh, *leaves)[0]

    types = [_plain(jax.typeof(x)) for x in (*program.consts, *args)]
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        retraced = jax.make_jaxpr(run)(*types)
    trace = dataclasses.replace(program.trace, jaxpr=callables.hoist_constants(retraced))
    return TracedFunction([*retraced.consts, *program.consts], trace)
