"""Hooks into JAX's transformations: custom transposes, `vmap` and `shard_map`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Tree = TypeVar("Tree")
Function = TypeVar("Function", bound=Callable[..., Any])
Kernel = Callable[..., Array]
Pull = Callable[..., Sequence[Array]]


def jit(*static: int | str) -> Callable[[Function], Function]:
    """`jax.jit` with the given static positions or names, keeping the signature for mypy."""
    numbers = [x for x in static if isinstance(x, int)] or None
    names = [x for x in static if isinstance(x, str)] or None
    return lambda fn: cast(Any, jax.jit(fn, static_argnums=numbers, static_argnames=names))


def varying_axes(tree: Any) -> frozenset[Any]:
    """The `shard_map` axes over which any leaf differs from device to device."""
    leaves = jax.tree.leaves(tree)
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in leaves))


def vary_like(tree: Tree, *others: Any) -> Tree:
    """Marks every leaf as varying over all `shard_map` axes that `tree` or `others` vary over.

    Loop carries need this to keep their type. A custom derivative rule needs it to be right:
    the cast's transpose is what adds up the devices' gradients for a replicated operand.
    """
    axes = varying_axes((tree, others))

    def vary(leaf: Array) -> Any:
        lacking = tuple(sorted(axes - varying_axes(leaf), key=str))
        return lax.pcast(leaf, lacking, to="varying") if lacking else leaf

    return jax.tree.map(vary, tree) if axes else tree


@jax.custom_batching.custom_vmap
def max_over_vmap(x: Array) -> Array:
    """Returns `x`, or under `vmap` its unbatched maximum over the mapped axes.

    A batched loop bound or predicate would make every step select over the whole carry.
    """
    return x


@max_over_vmap.def_vmap
def _max_over_vmap_rule(size: int, batched: Sequence[bool], x: Array) -> tuple[Array, bool]:
    return max_over_vmap(jnp.max(x, axis=0, initial=jnp.zeros((), x.dtype))), False


def update_if(needed: Array, update: Callable[[Array], Array], x: Array) -> Array:
    """`update(x)` if `needed`, or under `vmap` if any batch needs it. Has no reverse mode.

    A loop of at most one step works in place, where `lax.cond` would copy `x`.
    """
    steps = max_over_vmap(needed.astype(jnp.int32))
    return lax.fori_loop(jnp.int32(0), steps, lambda _, x: update(x), x)  # type: ignore[no-any-return]


def linear(forward: Kernel, transpose: Kernel, x: Array, *indices: Array) -> Array:
    """Returns `forward(x, *indices)`, a linear function of `x` with the given transpose.

    Neither kernel is ever differentiated, so both may hold loops with traced bounds and
    per-platform code, and derivatives of every order run on these same two kernels.
    """

    def pull(cotangent: Array, *indices: Array) -> tuple[Array]:
        return (linear(transpose, forward, cotangent, *indices),)

    return jointly_linear(jax.jit(forward), pull, [x], *indices)


def jointly_linear(kernel: Kernel, pull: Pull | None, xs: Sequence[Array], *indices: Any) -> Array:
    """Returns a jitted `kernel(*xs, *indices)`, which is linear in all `xs` together.

    `pull(cotangent, *indices)` gives their cotangents, in ops that have derivatives of their own.
    """
    return _linear_p.bind(*vary_like((*xs, *indices)), kernel=kernel, pull=pull, arity=len(xs))  # type: ignore[no-any-return]


def opaque(kernel: Kernel, x: Array, *others: Any) -> Array:
    """Calls a jitted kernel that has no derivative, as a single primitive."""
    return jointly_linear(kernel, None, [x], *others)


def _apply(*operands: Array, kernel: Kernel, **_: Any) -> Array:
    return kernel(*operands)


def _result_type(*operands: Any, kernel: Kernel, **_: Any) -> Any:
    return jax.make_jaxpr(kernel)(*operands).out_avals[0]


def _jvp(primals: Any, tangents: Any, *, kernel: Kernel, pull: Pull | None, arity: int) -> Any:
    result = jointly_linear(kernel, pull, primals[:arity], *primals[arity:])
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    if pull is None:
        raise NotImplementedError("An opaque kernel must stay beneath a derivative rule.")
    dots = list(map(ad.instantiate_zeros, tangents[:arity]))
    return result, jointly_linear(kernel, pull, dots, *primals[arity:])


def _transpose(cotangent: Any, *operands: Any, kernel: Kernel, pull: Pull, arity: int) -> Any:
    pulled = pull(ad.instantiate_zeros(cotangent), *operands[arity:])
    return [pulled[i] if ad.is_undefined_primal(x) else None for i, x in enumerate(operands)]


@functools.lru_cache(maxsize=256)
def _mapped(kernel: Kernel, axes: tuple[int | None, ...]) -> Kernel:
    return jax.jit(jax.vmap(kernel, axes))


def _batch(
    mapped: Any, operands: Any, axes: Any, *, kernel: Kernel, pull: Pull | None, arity: int
) -> tuple[Array, int | None]:
    if all(axis is None for axis in axes):
        return jointly_linear(kernel, pull, operands[:arity], *operands[arity:]), None

    def pull_mapped(cotangent: Array, *indices: Array) -> list[Array]:
        pulled = jax.vmap(cast(Pull, pull), (0, *axes[arity:]))(cotangent, *indices)
        pairs = zip(pulled, axes, strict=False)
        return [x.sum(0) if axis is None else jnp.moveaxis(x, 0, axis) for x, axis in pairs]

    xs, indices = operands[:arity], operands[arity:]
    return jointly_linear(_mapped(kernel, tuple(axes)), pull and pull_mapped, xs, *indices), 0


_linear_p = Primitive("jaxseq_linear")
_linear_p.def_impl(_apply)
_linear_p.def_abstract_eval(_result_type)
mlir.register_lowering(_linear_p, mlir.lower_fun(_apply, multiple_results=False))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.fancy_primitive_batchers[_linear_p] = _batch
