"""Closure conversion: a user's function as a pytree that `jit` can cache.

A callable as a static argument would compile again for every new lambda, and would return stale
results once an object's weights change. So it is traced on every call, the arrays that it closes
over become ordinary arguments, and compiled code is reused whenever the trace is the same.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from jaxseq._base import dtypes
from jaxseq._base.indexing import take_rows
from jaxseq._base.jaxprs import replay
from jaxseq._base.jaxprs.fingerprint import derivative_order, fingerprint
from jaxseq._base.tracing.transforms import Tree, vary_like, varying_axes

Retype = Callable[[Any], Any]
_COSTLY = "sort", "top_k", "conv_general_dilated", "fft", "jaxseq_linear", "jaxseq_dispatch"


@dataclasses.dataclass(frozen=True)
class Trace:
    key: Hashable
    out_tree: Any
    jaxpr: core.Jaxpr = dataclasses.field(compare=False)
    out_types: Any = dataclasses.field(compare=False)

    @functools.cached_property
    def work(self) -> float:
        return _work(self.jaxpr)

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.key)

    def __hash__(self) -> int:
        return self._hash


def _work(jaxpr: Any) -> float:
    """Roughly the time that `jaxpr` takes, where copying one element takes 1."""
    total = 0.0
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        elements = sum(math.prod(getattr(x.aval, "shape", ())) for x in eqn.outvars)
        if (body := replay.body_of(eqn)) is not None:
            total += _work(body)
        elif name == "dot_general":
            axes = eqn.params["dimension_numbers"][0][0]
            total += elements * (1 + math.prod(eqn.invars[0].aval.shape[a] for a in axes) / 32)
        elif name in _COSTLY or any(core.jaxprs_in_params(eqn.params)):
            total += 64 * max(math.prod(getattr(x.aval, "shape", ())) for x in eqn.invars)
        else:
            total += elements / 2  # Most of them fuse.
    return total


@functools.partial(jax.tree_util.register_dataclass, data_fields=["consts"], meta_fields=["trace"])
@dataclasses.dataclass(frozen=True)
class TracedFunction:
    """A traced function, whose leaves are the arrays that it closed over."""

    consts: list[Array]
    trace: Trace

    def __call__(self, *args: Any) -> Any:
        jaxpr, leaves = self.trace.jaxpr, jax.tree.leaves(args)
        const_vars: list[Any] = jaxpr.invars[: len(self.consts)]
        is_half = any(dtypes.is_half(x.aval.dtype) for x in const_vars)
        if is_half or any(map(replay.may_sum_in_half, jaxpr.eqns)):
            outputs = replay.with_wide_gradients(jaxpr, self.consts, leaves)
        else:
            outputs = jax.core.eval_jaxpr(jaxpr, [], *self.consts, *leaves)
        return jax.tree.unflatten(self.trace.out_tree, outputs)

    @property
    def out_types(self) -> Any:
        """The result, as a pytree of `ShapeDtypeStruct`."""
        return self.trace.out_types


@functools.lru_cache(maxsize=256)
def _intern(x: Trace) -> Trace:
    """`jit` compares its cache key on every call, which is instant for the same object."""
    return x


def _as_const(x: Any) -> Any:
    """Copies host data, which JAX may read after the call has returned."""
    return x if isinstance(x, Array) else np.array(x)


def hoist_constants(closed: Any) -> core.Jaxpr:
    """The jaxpr with its constants as its first arguments."""
    inputs, info = [*closed.constvars, *closed.invars], closed.debug_info._replace(arg_names=None)
    return core.Jaxpr([], inputs, closed.outvars, closed.eqns, closed.effects, info)


def trace_function(
    fn: Callable[..., Any], args: Any, retype: Retype = lambda t: t, carries: int = 0
) -> TracedFunction:
    """Traces `fn(*args)`, where a leaf may be a type. Each type passes through `retype`.

    The first `carries` leaves lose their weak types, which a loop would not keep.
    """
    if not callable(fn):
        raise TypeError(f"Expected a function, got a {type(fn).__name__}.")
    leaves, tree = jax.tree.flatten(args)
    # A new lambda each time, or JAX would answer from its own cache.
    make_jaxpr = jax.make_jaxpr(lambda *xs: fn(*jax.tree.unflatten(tree, xs)), return_shape=True)
    types = [retype(x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)) for x in leaves]
    types[:carries] = [x.strip_weak_type() for x in types[:carries]]
    with jax.disable_jit(False):
        closed, out_types = make_jaxpr(*types)
    consts = list(map(_as_const, closed.consts))
    jaxpr = hoist_constants(closed)
    key = fingerprint(jaxpr, functools.cache(lambda: derivative_order([*leaves, *consts])))
    return TracedFunction(
        consts, _intern(Trace(key, jax.tree.structure(out_types), jaxpr, out_types))
    )


def trace(
    fn: Callable[..., Any], args: Tree, levels: Any, retype: Retype = lambda t: t, carries: int = 0
) -> tuple[TracedFunction, Tree]:
    """`trace_function` for a function of slots.

    Also returns `args` in the types that it was traced on. Under `shard_map` they are masked by
    `levels`, and so vary as those do.
    """
    args = vary_like(args, levels)
    return trace_function(fn, args, retype, carries), args


def trace_loop(
    fn: Callable[..., Any], args: Tree, levels: Any, retype: Retype
) -> tuple[TracedFunction, Tree]:
    """`trace` for a loop's body, whose carry ends up varying as anything in the loop does.

    The carry is the first of `args`.
    """
    carries = len(jax.tree.leaves(args[0]))  # type: ignore[index]  # A tuple.

    def body(*args: Any) -> Any:
        return vary_like(fn(*args), args)

    program, args = trace(body, args, levels, retype, carries)
    if varying_axes(program) <= varying_axes(args):
        return program, args
    return trace(body, args, program, retype, carries)


def row_type(array_type: Any) -> Any:
    """The type of one row of an array."""
    return core.mapped_aval(array_type.shape[0], 0, array_type)


def check_like(result: Any, expected: Any, rule: str) -> None:
    """Raises unless a callable's `result` has the structure, shapes and dtypes of `expected`."""
    got, wanted = (
        jax.tree.map(lambda x: f"{jax.typeof(x).dtype}{list(jnp.shape(x))}", tree)
        for tree in (result, expected)
    )
    if jax.tree.flatten(got) != jax.tree.flatten(wanted):
        raise TypeError(f"{rule}: expected {wanted}, got {got}.")


def initialize(fn: Any, *args: Any) -> None:
    """Lets a Flax linen module under `init` create its weights, which a trace would lose."""
    if (
        getattr(fn, "scope", None) is not None
        and hasattr(fn, "is_initializing")
        and fn.is_initializing()
    ):
        fn(*take_rows(args, jnp.zeros(1, jnp.int32)))
