"""Users' callables as pytrees that `jit` can cache.

A callable as a static argument would compile again for every new lambda, and would return stale
results once an object's weights change. So it is traced on every call, the arrays that it closes
over become ordinary arguments, and compiled code is reused whenever the trace is the same.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from jaxseq._base import dtypes
from jaxseq._base.indexing import take_rows
from jaxseq._base.transforms import Tree, vary_like, varying_axes
from jaxseq._core import replay
from jaxseq._core.fingerprint import fingerprint, order_of

Retype = Callable[[Any], Any]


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
        jaxpr, leaves = self.code.jaxpr, jax.tree.leaves(args)
        weights: list[Any] = jaxpr.invars[: len(self.weights)]
        is_half = any(dtypes.is_half(x.aval.dtype) for x in weights)
        if is_half or any(map(replay.may_sum_in_half, jaxpr.eqns)):
            outputs = replay.with_wide_gradients(jaxpr, self.weights, leaves)
        else:
            outputs = jax.core.eval_jaxpr(jaxpr, [], *self.weights, *leaves)
        return jax.tree.unflatten(self.code.out_tree, outputs)

    @property
    def out_types(self) -> Any:
        """The result, as a pytree of `ShapeDtypeStruct`."""
        return self.code.out_types


@functools.lru_cache(maxsize=256)
def _intern(code: _Code) -> _Code:
    """`jit` compares its cache key on every call, which is instant for the same object."""
    return code


def _as_weight(x: Any) -> Any:
    """Copies host data, which JAX may read after the call has returned."""
    return x if isinstance(x, Array) else np.array(x)


def opened(closed: Any) -> core.Jaxpr:
    """A trace that takes its constants as its first arguments."""
    inputs, info = [*closed.constvars, *closed.invars], closed.debug_info._replace(arg_names=None)
    return core.Jaxpr([], inputs, closed.outvars, closed.eqns, closed.effects, info)


def as_program(fn: Callable[..., Any], args: Any, retype: Retype = lambda t: t) -> Program:
    """Traces `fn(*args)`, with the type of each leaf passed through `retype`."""
    if not callable(fn):
        raise TypeError(f"Expected a function, got a {type(fn).__name__}.")
    leaves, tree = jax.tree.flatten(args)
    # A new lambda each time, or JAX would answer from its own cache.
    closed, out_types = jax.make_jaxpr(
        lambda *leaves: fn(*jax.tree.unflatten(tree, leaves)), return_shape=True
    )(*(retype(jax.typeof(x).strip_weak_type()) for x in leaves))
    weights = list(map(_as_weight, closed.consts))
    jaxpr = opened(closed)
    key = fingerprint(jaxpr, functools.cache(lambda: order_of([*leaves, *weights])))
    return Program(weights, _intern(_Code(key, jax.tree.structure(out_types), jaxpr, out_types)))


def trace(
    fn: Callable[..., Any], args: Tree, levels: Any, retype: Retype = lambda t: t
) -> tuple[Program, Tree]:
    """`as_program` for a function of slots.

    Also returns `args` in the types that it was traced on. Under `shard_map` they meet `levels`
    in a mask, and so vary as those do.
    """
    args = vary_like(args, levels)
    return as_program(fn, args, retype), args


def trace_loop(
    fn: Callable[..., Any], args: Tree, levels: Any, retype: Retype
) -> tuple[Program, Tree]:
    """`trace` for a loop's body, whose carry ends up varying as anything in the loop does."""

    def body(*args: Any) -> Any:
        return vary_like(fn(*args), args)

    program, args = trace(body, args, levels, retype)
    if varying_axes(program) <= varying_axes(args):
        return program, args
    return trace(body, args, program, retype)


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


def initialise(fn: Any, *args: Any) -> None:
    """Lets a Flax linen module under `init` create its weights, which a trace would not survive."""
    if (
        getattr(fn, "scope", None) is not None
        and hasattr(fn, "is_initializing")
        and fn.is_initializing()
    ):
        fn(*take_rows(args, jnp.zeros(1, jnp.int32)))
