"""Linear kernels with a given transpose, as one JAX primitive.

No kernel is ever differentiated, so each may hold loops with traced bounds and per-platform code,
and derivatives of every order run on the same few kernels.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxseq._base.tracing import settings
from jaxseq._base.tracing.settings import Settings
from jaxseq._base.tracing.transforms import vary_like

Kernel = Callable[..., Array]
Transpose = Callable[..., Sequence[Array | None]]


class _Rule(NamedTuple):
    kernel: Kernel  # Jitted, so that it is traced once.
    transpose: Transpose | None  # `(cotangent, *operands)`, with None for the linear ones.
    arity: int  # How many operands it is linear in. The rest are indices.
    multilinear: bool = False  # Linear in each operand separately, as a product is.
    settings: Settings | None = None  # Those at the call, which derivatives inherit.


def _bind(rule: _Rule, *operands: Any) -> Array:
    rule = rule if rule.settings else rule._replace(settings=settings.current())
    return cast(Array, _linear_p.bind(*vary_like(operands), rule=rule))


def linear(forward: Kernel, backward: Kernel, x: Array, *indices: Array) -> Array:
    """Returns `forward(x, *indices)`, a linear function of `x` whose transpose is `backward`."""

    def transpose(cotangent: Array, *indices: Array) -> tuple[Array]:
        return (linear(backward, forward, cotangent, *indices),)

    return jointly_linear(forward, transpose, [x], *indices)


def jointly_linear(
    kernel: Kernel, transpose: Transpose, xs: Sequence[Array], *indices: Array
) -> Array:
    """Returns `kernel(*xs, *indices)`, which is linear in all `xs` together.

    `transpose(cotangent, *indices)` gives their cotangents, and must itself be differentiable.
    """
    arity = len(xs)

    def transpose_all(cotangent: Array, *operands: Any) -> Sequence[Array | None]:
        return transpose(cotangent, *operands[arity:])

    return _bind(_Rule(jax.jit(kernel), transpose_all, arity), *xs, *indices)


def bilinear(kernels: Sequence[Kernel], factors: Sequence[Array | None], *indices: Array) -> Array:
    """Returns the one of three `factors` that is None, as a product of the other two.

    `kernels[i](*the other two, *indices)` gives factor `i`. The three are each other's transposes,
    as are the products that give `C = A @ B`, the gradient of `A` and the gradient of `B`.
    """
    (output,) = (i for i, x in enumerate(factors) if x is None)

    def transpose(cotangent: Array, a: Array | None, b: Array | None, *indices: Array) -> Any:
        known = [a, b]
        known.insert(output, cotangent)
        result = bilinear(kernels, known, *indices)
        return (result, None) if a is None else (None, result)

    rule = _Rule(jax.jit(kernels[output]), transpose, 2, multilinear=True)
    return _bind(rule, *(x for x in factors if x is not None), *indices)


def opaque(kernel: Kernel, x: Array, *others: Any) -> Array:
    """Calls a jitted kernel that has no derivative, as a single primitive."""
    return _bind(_Rule(kernel, None, 1), x, *others)


def _apply(*operands: Array, rule: _Rule) -> Array:
    return rule.kernel(*operands)


def _result_type(*operands: Any, rule: _Rule) -> Any:
    result = jax.make_jaxpr(rule.kernel)(*operands).out_avals[0]
    return result.update(manual_axis_type=operands[0].manual_axis_type)


def _jvp(primals: Any, tangents: Any, *, rule: _Rule) -> Any:
    result = _bind(rule, *primals)
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    if rule.transpose is None:
        raise NotImplementedError("An opaque kernel must stay beneath a derivative rule.")
    dots = tangents[: rule.arity]
    if not rule.multilinear:
        return result, _bind(rule, *map(ad.instantiate_zeros, dots), *primals[rule.arity :])
    perturbed = [i for i, dot in enumerate(dots) if not isinstance(dot, ad.Zero)]
    terms = [_bind(rule, *primals[:i], dots[i], *primals[i + 1 :]) for i in perturbed]
    return result, functools.reduce(lax.add, terms)


def _transpose(cotangent: Any, *operands: Any, rule: _Rule) -> Any:
    if isinstance(cotangent, ad.Zero):
        return [None] * len(operands)
    known = [None if ad.is_undefined_primal(x) else x for x in operands]
    cotangents = cast(Transpose, rule.transpose)(cotangent, *known)
    return [cotangents[i] if x is None else None for i, x in enumerate(known)]


@functools.lru_cache(maxsize=256)
def _vmapped(kernel: Kernel, axes: tuple[int | None, ...]) -> Kernel:
    return jax.jit(jax.vmap(kernel, axes))


def _batch(mapped: Any, operands: Any, axes: Any, *, rule: _Rule) -> tuple[Array, int | None]:
    if all(axis is None for axis in axes):
        return _bind(rule, *operands), None

    def unbatch(x: Array | None, axis: int | None) -> Array | None:
        return x if x is None else x.sum(0) if axis is None else jnp.moveaxis(x, 0, axis)

    def transpose(cotangent: Array, *known: Any) -> list[Array | None]:
        cotangents = jax.vmap(cast(Transpose, rule.transpose), (0, *axes))(cotangent, *known)
        return list(map(unbatch, cotangents, axes))

    kernel = _vmapped(rule.kernel, tuple(axes))
    return _bind(rule._replace(kernel=kernel, transpose=rule.transpose and transpose), *operands), 0


def _as_called(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Runs a rule that traces the kernel under the settings of the call."""

    def run(*args: Any, rule: Any) -> Any:
        with rule.settings.restored():
            return fn(*args, rule=rule)

    return run


_linear_p = Primitive("jaxseq_linear")
_linear_p.def_impl(_as_called(_apply))
_linear_p.def_abstract_eval(_as_called(_result_type))
mlir.register_lowering(_linear_p, _as_called(mlir.lower_fun(_apply, multiple_results=False)))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _as_called(_transpose)
batching.fancy_primitive_batchers[_linear_p] = _batch
