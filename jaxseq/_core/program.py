"""Users' callables as pytrees that `jit` can cache.

A callable as a static argument would compile again for every new lambda, and would return stale
results once an object's weights change. So it is traced again unless a snapshot shows that nothing
has changed, the arrays that it closes over become ordinary arguments, and compiled code is reused
whenever the trace is the same.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from jaxseq._core import snapshot
from jaxseq._core.arrays import take_rows
from jaxseq._core.transforms import vary_like, varying_axes

Retype = Callable[[Any], Any]

_CUSTOM_RULES = (core.primitives.custom_jvp_call_p, core.primitives.custom_vjp_call_p)
# The options that change what a function traces to, or whether it raises.
_settings = operator.attrgetter(
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_numpy_dtype_promotion",
    "jax_numpy_rank_promotion",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_disable_jit",
)


@dataclasses.dataclass(frozen=True)
class _Code:
    key: Hashable
    out_tree: Any
    jaxpr: core.Jaxpr = dataclasses.field(compare=False)
    out_types: Any = dataclasses.field(compare=False)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["weights"], meta_fields=["code"])
@dataclasses.dataclass(frozen=True)
class Program:
    """A traced function, whose leaves are the arrays that it closed over."""

    weights: list[Array]
    code: _Code

    def __call__(self, *args: Any) -> Any:
        outputs = jax.core.eval_jaxpr(self.code.jaxpr, [], *self.weights, *jax.tree.leaves(args))
        return jax.tree.unflatten(self.code.out_tree, outputs)

    @property
    def out_types(self) -> Any:
        """The result, as a pytree of `ShapeDtypeStruct`."""
        return self.code.out_types


class _Same:
    """Compares an array by identity, and keeps it alive so that its id is not reused."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __hash__(self) -> int:
        return id(self.array)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.array is self.array


def _fingerprint(jaxpr: core.Jaxpr, with_rules: bool) -> Hashable:
    """A key that is equal only for jaxprs that compute the same."""
    numbers: dict[Any, int] = {}

    def atom(x: Any) -> Hashable:
        if isinstance(x, core.Literal):
            return x.aval, np.asarray(x.val).tobytes()
        return x.aval, numbers.setdefault(x, len(numbers))

    def param(x: Any) -> Hashable:
        if isinstance(x, core.ClosedJaxpr):
            return _fingerprint(x.jaxpr, with_rules), tuple(map(_Same, x.consts))
        if isinstance(x, core.Jaxpr):
            return _fingerprint(x, with_rules)
        if isinstance(x, tuple | list):
            return tuple(map(param, x))
        return x if isinstance(x, Hashable) else _Same(x)

    def equation(eqn: core.JaxprEqn) -> Hashable:
        params = eqn.params
        if eqn.primitive in _CUSTOM_RULES and not with_rules:  # Its rule is new on every trace.
            params = {"call_jaxpr": params["call_jaxpr"]}
        atoms = tuple(map(atom, (*eqn.invars, *eqn.outvars)))
        return eqn.primitive, atoms, tuple((name, param(x)) for name, x in params.items())

    inputs = tuple(map(atom, (*jaxpr.constvars, *jaxpr.invars)))
    return inputs, tuple(map(equation, jaxpr.eqns)), tuple(map(atom, jaxpr.outvars))


def _trace(fn: Callable[..., Any], tree: Any, types: Any, retype: Retype, traced: bool) -> Program:
    # A new lambda each time, or JAX would answer from its own cache.
    closed, out_types = jax.make_jaxpr(
        lambda *leaves: fn(*jax.tree.unflatten(tree, leaves)), return_shape=True
    )(*(retype(t.strip_weak_type()) for t in types))
    weights, jaxpr = list(closed.consts), closed.jaxpr
    traced = traced or any(isinstance(x, jax.core.Tracer) for x in weights)
    inputs, info = [*jaxpr.constvars, *jaxpr.invars], jaxpr.debug_info._replace(arg_names=None)
    jaxpr = core.Jaxpr([], inputs, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, info)
    key = _fingerprint(jaxpr, with_rules=traced)
    return Program(weights, _intern(_Code(key, jax.tree.structure(out_types), jaxpr, out_types)))


@functools.lru_cache(maxsize=256)
def _intern(code: _Code) -> _Code:
    """`jit` compares its cache key on every call, which is instant for the same object."""
    return code


@functools.lru_cache(maxsize=64)
def _trace_once(
    state: snapshot.Snapshot, tree: Any, types: Any, retype: Retype, settings: Any
) -> Program:
    return _trace(state.fn, tree, types, retype, traced=False)


def trace(fn: Callable[..., Any], *args: Any, retype: Retype = lambda t: t) -> Program:
    """Traces `fn` on arguments like `args`, with the type of each leaf passed through `retype`."""
    if not callable(fn):
        raise TypeError(f"Expected a function, got a {type(fn).__name__}.")
    leaves, tree = jax.tree.flatten(args)
    types = tuple(map(jax.typeof, leaves))
    traced = any(isinstance(x, jax.core.Tracer) for x in leaves)
    if not traced and (state := snapshot.take(fn)):
        return _trace_once(state, tree, types, retype, _settings(jax.config))
    return _trace(fn, tree, types, retype, traced)


def row_type(array_type: Any) -> Any:
    """The type of one row of an array."""
    return core.mapped_aval(array_type.shape[0], 0, array_type)


def trace_loop(
    fn: Callable[..., Any], args: tuple[Any, ...], levels: Any, retype: Retype
) -> tuple[Program, tuple[Any, ...]]:
    """Traces a loop body, and returns it with `args` cast to the types that it was traced on.

    Under `shard_map` a carry ends up varying over every axis that anything in the loop does.
    """
    args = vary_like(args, levels)
    body = trace(fn, *args, retype=retype)
    if (axes := varying_axes(body)) and not axes <= varying_axes(args):
        args = vary_like(args, body)
        body = trace(fn, *args, retype=retype)
    return body, args


def check_like(result: Any, expected: Any, rule: str) -> None:
    """Raises unless a callable's `result` has the structure, shapes and dtypes of `expected`."""
    got, wanted = (
        jax.tree.map(lambda x: f"{jax.typeof(x).dtype}{list(jnp.shape(x))}", tree)
        for tree in (result, expected)
    )
    if jax.tree.flatten(got) != jax.tree.flatten(wanted):
        raise TypeError(f"{rule}: expected {wanted}, got {got}.")


def initialise(fn: Any, *args: Any) -> None:
    """Lets a Flax linen module under `init` create its weights, which a trace would not survive."""
    if (
        getattr(fn, "scope", None) is not None
        and hasattr(fn, "is_initializing")
        and fn.is_initializing()
    ):
        fn(*jax.tree.map(lambda x: take_rows(x, np.zeros(1, np.int32)), args))
