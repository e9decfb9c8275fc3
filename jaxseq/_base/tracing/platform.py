"""The dispatcher: the one place that chooses which implementation of a kernel a device runs.

A kernel has a default implementation, which runs anywhere and suits an accelerator. It may have
variants:

- `cpu`, `gpu` and `tpu`, for that platform;
- `serial`, for a CPU on which no array is sharded. It may loop over the buffer, which would
  otherwise communicate in every step. Under `vmap` it runs on one batch at a time.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxseq._base.tracing import settings
from jaxseq._base.tracing.settings import Settings, forced_platform
from jaxseq._base.tracing.transforms import Function, vary_branches, vary_like

PLATFORMS = {"cpu": ("cpu",), "gpu": ("cuda", "rocm"), "tpu": ("tpu",)}
"""Each platform, with JAX's names for it."""

_Implementation = Callable[..., Any]
_NO_MESH = jax.sharding.AbstractMesh((), ())


@contextlib.contextmanager
def force(platform: str | None) -> Iterator[None]:
    """For tests: runs the implementations for `platform` on whatever device there is."""
    if platform is not None and platform not in PLATFORMS:
        raise ValueError(f"platform must be one of {list(PLATFORMS)}, got {platform!r}.")
    with forced_platform(platform):
        yield


def only_if(applies: Callable[..., bool]) -> Callable[[Function], Function]:
    """Limits a variant to some shapes and dtypes. `applies` gets the kernel's arguments."""

    def limit(variant: Function) -> Function:
        vars(variant)["applies"] = applies
        return variant

    return limit


def _choose(
    implementations: Mapping[str, _Implementation], platform: str, partitioned: bool = False
) -> _Implementation:
    if platform == "cpu" and not partitioned and "serial" in implementations:
        return implementations["serial"]
    return implementations.get(platform, implementations["default"])


def _dispatcher(
    run: _Implementation, variants: Mapping[str, _Implementation]
) -> Callable[[Function], Function]:
    def decorate(default: Function) -> Function:
        @functools.wraps(default)
        def dispatch(*operands: Any, **options: Any) -> Any:
            implementations = {
                name: implementation
                for name, implementation in variants.items()
                if not hasattr(implementation, "applies")
                or implementation.applies(*operands, **options)
            }
            if not implementations:
                return default(*operands, **options)
            return run({**implementations, "default": default}, operands, options)

        return cast(Function, dispatch)

    return decorate


def kernel(**variants: _Implementation) -> Callable[[Function], Function]:
    """Adds variants to the decorated default implementation. Only the one lowered is traced.

    Positional arguments are pytrees of arrays, and keywords are static. None may close over an
    array or be differentiated, so call the kernel beneath `linear` or `custom_jvp`. A variant
    never sees the types of `shard_map`.
    """
    return _dispatcher(_choose_when_lowered, variants)


def traced_kernel(**variants: _Implementation) -> Callable[[Function], Function]:
    """As `kernel`, but by `lax.platform_dependent`, which traces all. There is no `serial`.

    This is for kernels that JAX differentiates, or that call a user's function, with whatever
    effects and collectives it has. Their arguments may be anything.
    """
    return _dispatcher(_choose_when_traced, variants)


def _choose_when_traced(
    implementations: Mapping[str, _Implementation], operands: Any, options: Any
) -> Any:
    if forced_platform.value:
        return _choose(implementations, forced_platform.value)(*operands, **options)
    calls = vary_branches(
        [
            functools.partial(implementation, *operands, **options)
            for implementation in implementations.values()
        ]
    )
    named = zip(implementations, calls, strict=True)
    branches = {name: call for key, call in named for name in PLATFORMS.get(key, [key])}
    return lax.platform_dependent(**branches)


@dataclasses.dataclass(frozen=True)
class _Flattened:
    """An implementation as a function of leaves. Equal ones share traces and lowered code."""

    implementation: _Implementation
    tree: Any
    options: tuple[tuple[str, Any], ...]

    def __call__(self, *leaves: Array) -> Any:
        return self.implementation(*jax.tree.unflatten(self.tree, leaves), **dict(self.options))


@dataclasses.dataclass(frozen=True)
class _Vmapped:
    """An implementation under `vmap`, with each mapped axis in front."""

    implementation: _Implementation
    mapped: tuple[bool, ...]
    sequential: bool

    def __call__(self, *leaves: Array) -> Any:
        def one(rows: Sequence[Array | None]) -> Any:
            pairs = zip(leaves, rows, strict=True)
            return self.implementation(*(x if row is None else row for x, row in pairs))

        stacks = [x if mapped else None for x, mapped in zip(leaves, self.mapped, strict=True)]
        return lax.map(one, stacks) if self.sequential else jax.vmap(one)(stacks)


@dataclasses.dataclass(frozen=True)
class _Candidates:
    """The implementations that one call may use, and the settings that it was traced with."""

    implementations: tuple[tuple[str, _Implementation], ...]
    settings: Settings

    def run(self, *leaves: Array, platform: str = "default", partitioned: bool = False) -> Any:
        with self.settings.restored():
            platform = forced_platform.value or platform
            return _traced_once(_choose(dict(self.implementations), platform, partitioned))(*leaves)


@functools.lru_cache(maxsize=1024)
def _traced_once(implementation: _Implementation) -> _Implementation:
    return jax.jit(lambda *leaves: implementation(*leaves), inline=True)


def _choose_when_lowered(
    implementations: Mapping[str, _Implementation], operands: Any, options: Any
) -> Any:
    leaves, tree = jax.tree.flatten(operands)
    flat = tuple(
        (name, _Flattened(implementation, tree, tuple(options.items())))
        for name, implementation in implementations.items()
    )
    return _bind(_Candidates(flat, settings.current()), leaves)


def _platform_of(device: Any) -> str:
    name = getattr(device, "platform", None)  # An abstract mesh may name no device.
    return next((key for key, names in PLATFORMS.items() if name in (key, *names)), "default")


def _bind(candidates: _Candidates, leaves: Sequence[Array]) -> Any:
    types = tuple(map(jax.typeof, leaves))
    for x in types:
        if any(x.sharding.spec):  # The result's sharding is part of its type, so trace it now.
            device = x.sharding.mesh.abstract_device
            return candidates.run(*leaves, platform=_platform_of(device), partitioned=True)
    results, tree = _result_shapes(candidates, tuple((x.shape, x.dtype) for x in types))
    outputs = _dispatch_p.bind(*vary_like(leaves), candidates=candidates, results=results)
    return jax.tree.unflatten(tree, outputs)


@functools.lru_cache(maxsize=1024)
def _result_shapes(candidates: _Candidates, operands: Any) -> tuple[Any, Any]:
    """By the implementation that is likely to be lowered, which then needs no second trace."""
    shapes = [jax.ShapeDtypeStruct(*x) for x in operands]
    run = functools.partial(candidates.run, platform=jax.default_backend())
    with jax.sharding.use_abstract_mesh(_NO_MESH):
        results, tree = jax.tree.flatten(jax.eval_shape(run, *shapes))
    return tuple((x.shape, x.dtype) for x in results), tree


def _result_types(first: Any, *_: Any, candidates: _Candidates, results: Any) -> Any:
    plain = {"weak_type": False, "sharding": first.sharding.update(spec=jax.P())}
    return [first.update(shape=shape, dtype=dtype, **plain) for shape, dtype in results]


def _may_be_partitioned(module: Any) -> bool:
    context = module.axis_context
    if isinstance(context, mlir.SPMDAxisContext):  # Inside shard_map.
        return any(n > 1 and a not in context.manual_axes for a, n in context.mesh.shape.items())
    return bool(context.num_devices > 1)


def _lower(platform: str, ctx: Any, *values: Any, candidates: _Candidates, results: Any) -> Any:
    partitioned = _may_be_partitioned(ctx.module_context)

    def run(*leaves: Array) -> list[Array]:
        return jax.tree.leaves(candidates.run(*leaves, platform=platform, partitioned=partitioned))

    ctx = ctx.replace(
        avals_in=[jax.core.ShapedArray(x.shape, x.dtype) for x in ctx.avals_in],
        avals_out=[jax.core.ShapedArray(*x) for x in results],
    )
    with candidates.settings.restored(), jax.sharding.use_abstract_mesh(_NO_MESH):
        return mlir.lower_fun(run)(ctx, *values)


def _batch(_: Any, leaves: Any, axes: Any, *, candidates: _Candidates, results: Any) -> Any:
    mapped = tuple(axis is not None for axis in axes)
    if not any(mapped):
        return _dispatch_p.bind(*leaves, candidates=candidates, results=results), [None] * len(
            results
        )
    leaves = [x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(leaves, axes, strict=True)]
    implementations = tuple(
        (name, _Vmapped(implementation, mapped, name == "serial"))
        for name, implementation in candidates.implementations
    )
    outputs = _bind(dataclasses.replace(candidates, implementations=implementations), leaves)
    return jax.tree.leaves(outputs), [0] * len(results)


_dispatch_p = Primitive("jaxseq_dispatch")
_dispatch_p.multiple_results = True
_dispatch_p.def_impl(lambda *leaves, candidates, results: jax.tree.leaves(candidates.run(*leaves)))
_dispatch_p.def_abstract_eval(_result_types)
batching.fancy_primitive_batchers[_dispatch_p] = _batch
mlir.register_lowering(_dispatch_p, functools.partial(_lower, "default"))
for _platform in PLATFORMS:
    mlir.register_lowering(_dispatch_p, functools.partial(_lower, _platform), platform=_platform)
