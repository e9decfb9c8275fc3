"""A cache key for a jaxpr, which covers its custom derivative rules too."""

import contextlib
import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxseq._base import dtypes
from jaxseq._base.jaxprs import replay
from jaxseq._base.tracing.transforms import custom_jvp

_JVP, _VJP = core.primitives.custom_jvp_call_p, core.primitives.custom_vjp_call_p

Order = Callable[[], int | None]
"""How often the program will be differentiated, or None if that is not known yet."""


class _ByIdentity:
    """Compares an object by identity, and keeps it alive so that its id is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


def _constant(x: Any) -> Hashable:
    if isinstance(x, jax.core.Tracer) or (isinstance(x, jax.Array) and x.size > 2**10):
        return _ByIdentity(x)
    if isinstance(x, jax.Array) and not dtypes.is_numeric(x.dtype):
        return _ByIdentity(x)
    return hashlib.blake2b(np.asarray(x).tobytes()).digest()  # NumPy's may change in place.


def trace_rule(eqn: core.JaxprEqn) -> Any:
    """The jaxpr of the first derivative of a call that has a custom rule."""
    types: list[Any] = [x.aval for x in eqn.invars]
    # What the call closes over comes first, and has no derivative.
    first = eqn.params.get("num_consts", 0)
    inexact = [i for i, x in enumerate(types) if i >= first and dtypes.is_inexact(x.dtype)]

    def derivative(operands: Sequence[Any], dots: Sequence[Any], cotangents: Sequence[Any]) -> Any:
        def call(*floats: Any) -> Any:
            given = dict(zip(inexact, floats, strict=True))
            args = [given.get(i, x) for i, x in enumerate(operands)]
            return _floats(eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params)))

        floats = [operands[i] for i in inexact]
        if eqn.primitive is _JVP:
            return jax.jvp(call, floats, dots)
        results, vjp = jax.vjp(call, *floats)
        return results, vjp(cotangents)

    results = _floats([y.aval for y in eqn.outvars])
    return jax.make_jaxpr(derivative)(types, [types[i] for i in inexact], results)


def _floats(xs: Sequence[Any]) -> list[Any]:
    return [x for x in xs if dtypes.is_inexact(x.dtype)]


def _rule(eqn: core.JaxprEqn, order: int | None) -> Hashable:
    """A custom rule is a new object in every trace, so it is compared by what it computes."""
    if order == 0:
        return None
    if order is not None:
        # A rule that cannot be traced is an error only if JAX comes to need it, and says so then.
        with contextlib.suppress(Exception):
            return fingerprint(trace_rule(eqn), lambda: order - 1)
    return _ByIdentity(eqn)


def fingerprint(jaxpr: Any, order: Order) -> Hashable:
    """A key that is equal only for jaxprs that compute the same, up to derivatives of `order`."""
    numbers: dict[Any, int] = {}

    def atom(x: Any) -> Hashable:
        if isinstance(x, core.Literal):
            return x.aval, np.asarray(x.val).tobytes()
        return x.aval, numbers.setdefault(x, len(numbers))

    def param(x: Any) -> Hashable:
        if isinstance(x, core.Jaxpr | core.ClosedJaxpr):
            return fingerprint(x, order)
        if isinstance(x, tuple | list):
            return tuple(map(param, x))
        if isinstance(x, float | complex | np.generic | np.ndarray):  # For -0.0 and NaN.
            return np.result_type(x), np.shape(x), _constant(x)
        return x if isinstance(x, Hashable) else _ByIdentity(x)

    def equation(eqn: core.JaxprEqn) -> Hashable:
        params, rule = eqn.params, None
        if eqn.primitive in (_JVP, _VJP) or eqn.primitive.name == replay.HIJAX:
            params, rule = {"body": replay.body_of(eqn)}, _rule(eqn, order())
        atoms = tuple(map(atom, (*eqn.invars, *eqn.outvars)))
        return eqn.primitive, eqn.ctx, atoms, rule, tuple((k, param(x)) for k, x in params.items())

    constants = tuple(map(_constant, getattr(jaxpr, "consts", ())))
    inputs = tuple(map(atom, (*jaxpr.constvars, *jaxpr.invars)))
    return constants, inputs, tuple(map(equation, jaxpr.eqns)), tuple(map(atom, jaxpr.outvars))


def derivative_order(leaves: Sequence[Any]) -> int | None:
    """How many derivatives are being taken of `leaves`; None while they are staged for later.

    An eager transformation calls a custom rule at once, and the function itself on real arrays.
    """
    orders: list[int | None] = []

    def probe(order: int, *xs: Any) -> Any:
        def reached(*xs: Any) -> Any:
            orders.append(None if any(isinstance(x, jax.core.Tracer) for x in xs) else order)
            return xs

        identity = custom_jvp(reached)
        identity.defjvp(lambda xs, dots: (probe(order + 1, *xs), dots))
        return identity(*xs)

    probe(0, *_floats([x for x in leaves if isinstance(x, jax.core.Tracer)]))
    return None if None in orders else max(order or 0 for order in orders)
