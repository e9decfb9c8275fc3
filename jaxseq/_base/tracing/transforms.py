"""Helpers for code that runs under `jit`, `vmap` and `shard_map`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base.tracing import settings

PyTree: TypeAlias = Any
"""Arrays or batches in any structure of tuples, dicts and the like, which no type can describe."""
Tree = TypeVar("Tree")
Function = TypeVar("Function", bound=Callable[..., Any])
Arguments = ParamSpec("Arguments")


def jit(*static_argnames: str) -> Callable[[Function], Function]:
    """`jax.jit` as a decorator that keeps the signature for mypy."""
    return lambda fn: cast(Any, jax.jit(fn, static_argnames=static_argnames))


def profiled(name: str) -> Callable[[Function], Function]:
    """Makes a function show as `jaxseq.<name>` in profiles: on the host, and in traced programs."""
    label = f"jaxseq.{name}"

    def decorate(fn: Function) -> Function:
        @functools.wraps(fn)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with jax.profiler.TraceAnnotation(label), jax.named_scope(label):
                return fn(*args, **kwargs)

        return cast(Function, wrapper)

    return decorate


def varying_axes(tree: Any) -> frozenset[Any]:
    """The `shard_map` axes over which any leaf differs from device to device."""
    traced = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.core.Tracer)]
    return frozenset().union(*[jax.typeof(x).manual_axis_type.varying for x in traced])


def check_replicated(tree: Any, axis_name: Any, name: str, fix: str) -> None:
    """Refuses values that differ between the devices of a mesh axis, or of a tuple of them."""
    if varying_axes(tree) & set(axis_name if isinstance(axis_name, tuple) else [axis_name]):
        raise ValueError(f"{name} must be the same on all devices along {axis_name!r}. {fix}")


def _vary_over(tree: Tree, axes: frozenset[Any]) -> Tree:
    def vary(leaf: Array) -> Any:
        missing = tuple(sorted(axes - varying_axes(leaf), key=str))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(vary, tree) if axes else tree


def vary_like(tree: Tree, *others: Any) -> Tree:
    """Marks every leaf as varying over all `shard_map` axes that `tree` or `others` vary over.

    Loop carries need this to keep their type. A custom derivative rule needs it to be right:
    the cast's transpose is what adds up the devices' gradients for a replicated operand. The
    helpers for rules and loops apply it, so a kernel needs it only around a differentiated branch.
    """
    return _vary_over(tree, varying_axes((tree, others)))


def _axes_of_result(fn: Callable[..., Any], *args: Any) -> frozenset[Any]:
    """The `shard_map` axes that `fn(*args)` would vary over, through what it closes over too."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return frozenset()
    types = jax.make_jaxpr(fn)(*args).out_avals
    return frozenset().union(*[x.manual_axis_type.varying for x in types])


def vary_carry(step: Callable[[Tree], Any], carry: Tree) -> Tree:
    """Casts a loop's first carry to the type that it would have after any number of steps."""
    carry = vary_like(carry)
    return _vary_over(carry, _axes_of_result(step, carry))


def vary_branches(branches: Sequence[Callable[[], Tree]]) -> list[Callable[[], Tree]]:
    """Casts the results of a conditional's branches to one type."""
    axes = frozenset().union(*map(_axes_of_result, branches))

    def run(branch: Callable[[], Tree]) -> Tree:
        return _vary_over(branch(), axes)

    return [functools.partial(run, branch) for branch in branches]


class custom_jvp(Generic[Arguments, Tree]):
    """`jax.custom_jvp` with `shard_map` types, whose rule runs under the settings of the call.

    Keywords are static, and reach the rule too.
    """

    def __init__(self, fn: Callable[Arguments, Tree]) -> None:
        self.fn: Callable[..., Tree] = fn

    def defjvp(self, rule: Callable[..., tuple[Tree, Any]], symbolic_zeros: bool = False) -> None:
        self.rule, self.symbolic_zeros = rule, symbolic_zeros

    def __call__(self, *operands: Arguments.args, **options: Arguments.kwargs) -> Tree:
        at_call = settings.current()

        def rule(primals: Any, tangents: Any) -> Any:
            with at_call.restored():
                return self.rule(primals, tangents, **options)

        fn = jax.custom_jvp(functools.partial(self.fn, **options))
        fn.defjvp(rule, self.symbolic_zeros)
        return fn(*vary_like(operands))


def transpose(fn: Callable[[Array], Array], like: Any, cotangent: Array) -> Array:
    """`jax.linear_transpose(fn, like)(cotangent)` for this device alone.

    Under `shard_map`, an input that does not vary would get the sum over all devices.
    """
    x = vary_like(jnp.zeros(like.shape, like.dtype), cotangent)
    result: Array = jax.linear_transpose(fn, x)(cotangent)[0]
    return result


def auto_sharded(fn: Callable[..., Tree], operands: Sequence[Any], spec: Sequence[Any]) -> Tree:
    """`fn(*operands)` with explicit mesh axes made automatic. Its results are sharded by `spec`.

    This is for code whose every array would otherwise need its sharding specified.
    """
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(operands)]
    mesh = next((x for x in [jax.sharding.get_abstract_mesh(), *meshes] if x.explicit_axes), None)
    if mesh is None:
        return fn(*operands)
    result = jax.NamedSharding(mesh, jax.P(*spec))
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=result)
        return cast(Tree, automatic(*operands))


def with_auto_sharding(fn: Function) -> Function:
    """`auto_sharded` for a function whose results are replicated. Keywords are static."""

    @functools.wraps(fn)
    def run(*operands: Any, **options: Any) -> Any:
        return auto_sharded(functools.partial(fn, **options), operands, ())

    return cast(Function, run)


def is_zero(tangent: Any) -> bool:
    """Whether a custom rule got a symbolic zero, for an operand that is not perturbed."""
    return isinstance(tangent, jax.custom_derivatives.SymbolicZero)


def jvp_of_perturbed(fn: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    """The tangent of `fn(*primals)`, with no work spent on symbolic zeros."""
    leaves, tree = jax.tree.flatten(primals)
    dots = jax.tree.leaves(tangents)
    perturbed = [i for i, dot in enumerate(dots) if not is_zero(dot)]

    def partial_fn(*values: Array) -> Any:
        given = dict(zip(perturbed, values, strict=True))
        return fn(*jax.tree.unflatten(tree, [given.get(i, x) for i, x in enumerate(leaves)]))

    return jax.jvp(partial_fn, [leaves[i] for i in perturbed], [dots[i] for i in perturbed])[1]


@jax.custom_batching.custom_vmap
def max_over_vmap(x: Array) -> Array:
    """Returns `x`, or under `vmap` its unbatched maximum over the mapped axes.

    A batched loop bound or predicate would make every step select over the whole carry.
    """
    return x


@max_over_vmap.def_vmap
def _max_over_vmap_rule(size: int, batched: Sequence[bool], x: Array) -> tuple[Array, bool]:
    return max_over_vmap(jnp.max(x, axis=0, initial=jnp.zeros((), x.dtype))), False
