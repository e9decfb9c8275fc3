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
    operands = vary_like((x, *indices))
    return _linear_p.bind(*operands, forward=jax.jit(forward), transpose=jax.jit(transpose))  # type: ignore[no-any-return]


def opaque(kernel: Kernel, x: Array, *others: Any) -> Array:
    """Calls a jitted kernel that has no derivative, as a single primitive."""
    return _linear_p.bind(*vary_like((x, *others)), forward=kernel, transpose=None)  # type: ignore[no-any-return]


def _apply(*operands: Array, forward: Kernel, transpose: Kernel) -> Array:
    return forward(*operands)


def _result_type(*operands: Any, forward: Kernel, transpose: Kernel) -> Any:
    return jax.make_jaxpr(forward)(*operands).out_avals[0]


def _jvp(primals: Sequence[Array], tangents: Sequence[Array], **kernels: Any) -> Any:
    result = _linear_p.bind(*primals, **kernels)
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    if kernels["transpose"] is None:
        raise NotImplementedError("An opaque kernel must stay beneath a derivative rule.")
    return result, _linear_p.bind(tangents[0], *primals[1:], **kernels)


def _transpose(cotangent: Any, x: Any, *indices: Array, forward: Kernel, transpose: Kernel) -> Any:
    cotangent = ad.instantiate_zeros(cotangent)
    result = _linear_p.bind(cotangent, *indices, forward=transpose, transpose=forward)
    return result, *(None for _ in indices)


@functools.lru_cache(maxsize=256)
def _mapped(kernel: Kernel, axes: tuple[int | None, ...]) -> Kernel:
    return jax.jit(jax.vmap(kernel, axes))


def _batch(
    mapped: Any, operands: Sequence[Array], axes: Sequence[int | None], **kernels: Any
) -> tuple[Array, int | None]:
    if all(axis is None for axis in axes):
        return _linear_p.bind(*operands, **kernels), None
    x = batching.bdim_at_front(operands[0], axes[0], mapped.size, mapped.explicit_mesh_axis)
    batched = {name: fn and _mapped(fn, (0, *axes[1:])) for name, fn in kernels.items()}
    return _linear_p.bind(x, *operands[1:], **batched), 0


_linear_p = Primitive("jaxseq_linear")
_linear_p.def_impl(_apply)
_linear_p.def_abstract_eval(_result_type)
mlir.register_lowering(_linear_p, mlir.lower_fun(_apply, multiple_results=False))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.fancy_primitive_batchers[_linear_p] = _batch
