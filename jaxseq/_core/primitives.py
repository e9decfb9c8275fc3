"""The two JAX primitives of the library: a custom transpose, and a choice of kernel by platform."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxseq._core.transforms import vary_like

Kernel = Callable[..., Array]
Pull = Callable[..., Sequence[Array]]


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


def per_platform(cpu: Kernel, default: Kernel, like: Any, *operands: Array) -> Array:
    """Returns `cpu(*operands)` on one CPU device and `default(*operands)` anywhere else.

    Unlike `lax.platform_dependent`, this traces only the kernel that is lowered, runs `cpu` on
    one batch at a time under `vmap`, and hides `shard_map`'s types from both. Neither may close
    over an array or be differentiated. The result has the shape and dtype of `like`.
    """
    if any(any(jax.typeof(x).sharding.spec) for x in operands):
        return default(*operands)
    result = jax.core.ShapedArray(like.shape, like.dtype)
    return _platform_p.bind(  # type: ignore[no-any-return]
        *vary_like(operands), cpu=cpu, default=default, result=result, x64=jax.enable_x64.value
    )


def _platform_type(first: Any, *_: Any, result: Any, **__: Any) -> Any:
    sharding = first.sharding.update(spec=jax.P())
    return first.update(shape=result.shape, dtype=result.dtype, weak_type=False, sharding=sharding)


def _platform_lowering(on_cpu: bool) -> Any:
    def lower(ctx: Any, *values: Any, cpu: Kernel, default: Kernel, result: Any, x64: bool) -> Any:
        kernel = cpu if on_cpu and not _may_be_partitioned(ctx.module_context) else default
        types = [jax.core.ShapedArray(x.shape, x.dtype) for x in ctx.avals_in]
        with jax.enable_x64(x64):
            rule = mlir.lower_fun(kernel, multiple_results=False)
            return rule(ctx.replace(avals_in=types, avals_out=[result]), *values)

    return lower


def _may_be_partitioned(module: Any) -> bool:
    """Whether XLA may split arrays over devices. Each step of a loop would then communicate."""
    context = module.axis_context
    if isinstance(context, mlir.SPMDAxisContext):  # Inside shard_map.
        return any(n > 1 and a not in context.manual_axes for a, n in context.mesh.shape.items())
    return bool(context.num_devices > 1)


def _platform_batch(
    operands: Any, axes: Any, *, cpu: Kernel, default: Kernel, result: Any, x64: bool
) -> tuple[Array, int]:
    pairs = list(zip(operands, axes, strict=True))
    operands = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    mapped = jax.vmap(default, [None if axis is None else 0 for axis in axes])

    def in_turn(*operands: Array) -> Array:
        def one(rows: Sequence[Array | None]) -> Array:
            return cpu(*(x if row is None else row for x, row in zip(operands, rows, strict=True)))

        return lax.map(one, [None if a is None else x for x, a in zip(operands, axes, strict=True)])  # type: ignore[no-any-return]

    like = jax.ShapeDtypeStruct((size, *result.shape), result.dtype)
    with jax.enable_x64(x64):
        return per_platform(in_turn, mapped, like, *operands), 0


_platform_p = Primitive("jaxseq_per_platform")
_platform_p.def_impl(lambda *operands, default, **_: default(*operands))
_platform_p.def_abstract_eval(_platform_type)
mlir.register_lowering(_platform_p, _platform_lowering(on_cpu=False))
mlir.register_lowering(_platform_p, _platform_lowering(on_cpu=True), platform="cpu")
batching.primitive_batchers[_platform_p] = _platform_batch
