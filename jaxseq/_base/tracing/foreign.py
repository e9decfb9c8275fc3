"""Calling a fused kernel of JAX's under `vmap`, `shard_map` and explicit sharding.

Those kernels know nothing of the types of `shard_map`: one gives wrong gradients there, and another
refuses to trace. Some of their batching rules need every operand mapped. So a kernel is traced on
plain types, and runs as one primitive that maps and varies all of its operands alike.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxseq._base.tracing.transforms import PyTree, vary_like

_NO_MESH, _ONE_DEVICE = jax.sharding.AbstractMesh((), ()), jax.sharding.AbstractMesh((1,), ("_",))


class Kernel(NamedTuple):
    """A function of arrays `[..., heads, features]`, in which the heads do not meet."""

    name: str  # As the user gave it.
    forward: Callable[[Sequence[Array], PyTree, bool], tuple[Array, PyTree]]
    """`(operands, indices, is_training)` to the result, and in training its residuals."""
    backward: Callable[[PyTree, Array], Sequence[Array]]
    """`(residuals, cotangent)` to the gradients of the operands."""
    needs: str  # The device, for an error.


@contextlib.contextmanager
def _plain_settings() -> Iterator[None]:
    """The kernels were written for JAX's defaults."""
    promotion = jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow")
    with promotion[0], promotion[1], jax.enable_x64(False):
        yield


def _trace(fn: Callable[..., Any], leaves: Sequence[Array]) -> tuple[core.ClosedJaxpr, Any]:
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves]
    traced = []

    def trace() -> None:
        traced.append(jax.make_jaxpr(fn, return_shape=True)(*shapes))

    is_manual = jax.sharding.get_abstract_mesh().manual_axes
    with jax.sharding.use_abstract_mesh(_NO_MESH), _plain_settings():
        if is_manual:  # Only another `shard_map` can turn `check_vma` off.

            def inside() -> None:
                with jax.sharding.use_abstract_mesh(_NO_MESH):
                    trace()

            options: Any = {"in_specs": (), "out_specs": jax.P(), "check_vma": False}
            jax.eval_shape(jax.shard_map(inside, mesh=_ONE_DEVICE, **options))
        else:
            trace()
    jaxpr, results = traced[0]
    return jaxpr, jax.tree.structure(results)


def _bind(kernel: Kernel, fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    leaves, tree = jax.tree.flatten(args)
    jaxpr, results = _trace(lambda *leaves: fn(*jax.tree.unflatten(tree, leaves)), leaves)
    return jax.tree.unflatten(results, _call_p.bind(*vary_like(leaves), jaxpr=jaxpr, kernel=kernel))


def _on_one_device(kernel: Kernel, operands: Sequence[Array], indices: PyTree) -> Array:
    def forward(is_training: bool, operands: Sequence[Array], indices: PyTree) -> Any:
        return _bind(kernel, lambda x, at: kernel.forward(x, at, is_training), operands, indices)

    def backward(residuals: PyTree, cotangent: Array) -> Any:
        return tuple(_bind(kernel, kernel.backward, residuals, cotangent)), None

    run = jax.custom_vjp(lambda *args: forward(False, *args)[0])
    run.defvjp(functools.partial(forward, True), backward)
    result: Array = run(*vary_like((tuple(operands), indices)))
    return result


def call(kernel: Kernel, operands: Sequence[Array], indices: PyTree) -> Array:
    """The kernel's result, sharded as the first operand. It has first-order reverse gradients."""
    run = functools.partial(_on_one_device, kernel)
    shardings = [jax.typeof(x).sharding for x in operands]
    if not any(any(sharding.spec) for sharding in shardings):
        return run(operands, indices)
    mesh, heads = shardings[0].mesh, shardings[0].spec[-2]
    # A single head of keys serves all devices.
    specs = [jax.P(*[None] * (x.ndim - 2), heads if x.shape[-2] > 1 else None) for x in operands]
    with jax.sharding.use_abstract_mesh(mesh):
        split = jax.shard_map(run, mesh=mesh, in_specs=(specs, jax.P()), out_specs=specs[0])
        result: Array = split(jax.reshard(list(operands), specs), indices)
    return result


@contextlib.contextmanager
def _running(kernel: Kernel) -> Iterator[None]:
    """Pallas' own error on another device names neither the option nor the fix."""
    try:
        with _plain_settings():
            yield
    except ValueError as error:
        if "interpret mode" not in str(error):
            raise
        raise ValueError(
            f'implementation="{kernel.name}" needs {kernel.needs}, but JAX runs on '
            f"{jax.default_backend()}. Leave implementation out for jaxseq's own kernel."
        ) from error


def _evaluate(*leaves: Array, jaxpr: core.ClosedJaxpr, kernel: Kernel) -> Any:
    with _running(kernel):
        return core.jaxpr_as_fun(jaxpr)(*leaves)


def _result_types(first: Any, *_: Any, jaxpr: core.ClosedJaxpr, kernel: Kernel) -> Any:
    plain = {"weak_type": False, "sharding": first.sharding.update(spec=jax.P())}
    types = [first.update(shape=x.shape, dtype=x.dtype, **plain) for x in jaxpr.out_avals]
    return types, jaxpr.effects


def _lower(ctx: Any, *values: Any, jaxpr: core.ClosedJaxpr, kernel: Kernel) -> Any:
    plain = ctx.replace(avals_in=jaxpr.in_avals, avals_out=jaxpr.out_avals)
    with _running(kernel), jax.sharding.use_abstract_mesh(_NO_MESH):
        results = mlir.lower_fun(core.jaxpr_as_fun(jaxpr))(plain, *values)
    if plain.tokens_out is not None:  # Pallas' interpreter has effects.
        ctx.set_tokens_out(plain.tokens_out)
    return results


def _batch(_: Any, leaves: Any, axes: Any, *, jaxpr: core.ClosedJaxpr, kernel: Kernel) -> Any:
    count = len(jaxpr.out_avals)
    if all(axis is None for axis in axes):
        return _call_p.bind(*leaves, jaxpr=jaxpr, kernel=kernel), [None] * count
    mapped = jax.vmap(lambda *leaves: leaves, tuple(axes))(*leaves)  # Broadcasts the others.
    return _bind(kernel, jax.vmap(core.jaxpr_as_fun(jaxpr)), *mapped), [0] * count


def _refuse_jvp(*_: Any, jaxpr: core.ClosedJaxpr, kernel: Kernel) -> Any:
    raise TypeError(
        f'implementation="{kernel.name}" has first-order reverse gradients only. Leave '
        "implementation out for jaxseq's own kernel, which has all derivatives."
    )


_call_p = core.Primitive("jaxseq_foreign")
_call_p.multiple_results = True
# JAX must see the jaxpr, to find that cuDNN needs the devices, but leave its lowering to `_lower`.
vars(_call_p)["is_high"] = lambda *_, **__: False
_call_p.def_impl(_evaluate)
_call_p.def_effectful_abstract_eval(_result_types)
mlir.register_lowering(_call_p, _lower)
batching.fancy_primitive_batchers[_call_p] = _batch
ad.primitive_jvps[_call_p] = _refuse_jvp
