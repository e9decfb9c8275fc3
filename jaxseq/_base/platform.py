"""The one place that chooses which form of a kernel a device runs.

A kernel has a portable form, which runs anywhere and suits an accelerator, and may have variants:

- `cpu`, `gpu` and `tpu`, for that platform;
- `serial`, for a CPU on which XLA splits no array over devices. It may walk the buffer in a loop,
  whose every step would otherwise communicate. Under `vmap` it runs on one batch at a time.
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

from jaxseq._base.transforms import Function, alike, vary_like

PLATFORMS = {"cpu": ("cpu",), "gpu": ("cuda", "rocm"), "tpu": ("tpu",)}
"""Each platform, with JAX's names for it."""

_Form = Callable[..., Any]
_NO_MESH = jax.sharding.AbstractMesh((), ())
_forced = jax.make_user_context(None)  # Part of the key of every cache of `jit`.


@contextlib.contextmanager
def force(platform: str | None) -> Iterator[None]:
    """For tests: kernels take the form that they have on `platform`, on whatever device."""
    if platform is not None and platform not in PLATFORMS:
        raise ValueError(f"platform must be one of {list(PLATFORMS)}, got {platform!r}.")
    with _forced(platform):
        yield


def only_if(applies: Callable[..., bool]) -> Callable[[Function], Function]:
    """Limits a variant to some shapes and dtypes. `applies` gets the kernel's arguments."""

    def limit(variant: Function) -> Function:
        vars(variant)["applies"] = applies
        return variant

    return limit


def _choose(forms: Mapping[str, _Form], platform: str, partitioned: bool = False) -> _Form:
    if platform == "cpu" and not partitioned and "serial" in forms:
        return forms["serial"]
    return forms.get(platform, forms["portable"])


def _dispatcher(run: _Form, variants: Mapping[str, _Form]) -> Callable[[Function], Function]:
    def decorate(portable: Function) -> Function:
        @functools.wraps(portable)
        def dispatch(*operands: Any, **options: Any) -> Any:
            forms = {
                name: form
                for name, form in variants.items()
                if not hasattr(form, "applies") or form.applies(*operands, **options)
            }
            if not forms:
                return portable(*operands, **options)
            return run({**forms, "portable": portable}, operands, options)

        return cast(Function, dispatch)

    return decorate


def kernel(**variants: _Form) -> Callable[[Function], Function]:
    """Gives the decorated portable form its variants. Only the form that is lowered is traced.

    Positional arguments are pytrees of arrays, and keywords are static. No form may close over an
    array or be differentiated, so call the kernel beneath `linear` or `custom_jvp`. A variant
    never sees the types of `shard_map`.
    """
    return _dispatcher(_when_lowered, variants)


def transparent_kernel(**variants: _Form) -> Callable[[Function], Function]:
    """As `kernel`, but all forms are traced at once, and JAX sees into them. There is no `serial`.

    This is for kernels that JAX differentiates, or that call a user's function, with whatever
    effects and collectives it has. Their arguments may be anything.
    """
    return _dispatcher(_when_traced, variants)


def _when_traced(forms: Mapping[str, _Form], operands: Any, options: Any) -> Any:
    if _forced.value:
        return _choose(forms, _forced.value)(*operands, **options)
    calls = alike([functools.partial(form, *operands, **options) for form in forms.values()])
    named = zip(forms, calls, strict=True)
    branches = {name: call for key, call in named for name in PLATFORMS.get(key, ["default"])}
    return lax.platform_dependent(**branches)


@dataclasses.dataclass(frozen=True)
class _Flat:
    """A form as a function of leaves. Equal ones share their traces and their lowered code."""

    form: _Form
    tree: Any
    options: tuple[tuple[str, Any], ...]

    def __call__(self, *leaves: Array) -> Any:
        return self.form(*jax.tree.unflatten(self.tree, leaves), **dict(self.options))


@dataclasses.dataclass(frozen=True)
class _Mapped:
    """A form under `vmap`, with each mapped axis in front."""

    form: _Form
    mapped: tuple[bool, ...]
    in_turn: bool

    def __call__(self, *leaves: Array) -> Any:
        def one(rows: Sequence[Array | None]) -> Any:
            pairs = zip(leaves, rows, strict=True)
            return self.form(*(x if row is None else row for x, row in pairs))

        stacks = [x if mapped else None for x, mapped in zip(leaves, self.mapped, strict=True)]
        return lax.map(one, stacks) if self.in_turn else jax.vmap(one)(stacks)


@dataclasses.dataclass(frozen=True)
class _Choice:
    """The forms of one call, and the settings that it was traced with."""

    forms: tuple[tuple[str, _Form], ...]
    x64: bool
    forced: str | None

    def run(self, *leaves: Array, platform: str = "portable", partitioned: bool = False) -> Any:
        form = _choose(dict(self.forms), self.forced or platform, partitioned)
        with jax.enable_x64(self.x64), _forced(self.forced):
            return _traced_once(form)(*leaves)


@functools.lru_cache(maxsize=1024)
def _traced_once(form: _Form) -> _Form:
    return jax.jit(lambda *leaves: form(*leaves), inline=True)


def _when_lowered(forms: Mapping[str, _Form], operands: Any, options: Any) -> Any:
    leaves, tree = jax.tree.flatten(operands)
    flat = tuple((name, _Flat(form, tree, tuple(options.items()))) for name, form in forms.items())
    return _bind(_Choice(flat, jax.enable_x64.value, _forced.value), leaves)


def _platform_of(device: Any) -> str:
    name = getattr(device, "platform", None)  # An abstract mesh may name no device.
    return next((key for key, names in PLATFORMS.items() if name in (key, *names)), "portable")


def _bind(choice: _Choice, leaves: Sequence[Array]) -> Any:
    types = tuple(map(jax.typeof, leaves))
    for x in types:
        if any(x.sharding.spec):  # The result's sharding is part of its type, so trace it now.
            device = x.sharding.mesh.abstract_device
            return choice.run(*leaves, platform=_platform_of(device), partitioned=True)
    results, tree = _result_shapes(choice, tuple((x.shape, x.dtype) for x in types))
    outputs = _dispatch_p.bind(*vary_like(leaves), choice=choice, results=results)
    return jax.tree.unflatten(tree, outputs)


@functools.lru_cache(maxsize=1024)
def _result_shapes(choice: _Choice, operands: Any) -> tuple[Any, Any]:
    """By the form that is likely to be lowered, which then needs no second trace."""
    shapes = [jax.ShapeDtypeStruct(*x) for x in operands]
    run = functools.partial(choice.run, platform=jax.default_backend())
    with jax.sharding.use_abstract_mesh(_NO_MESH):
        results, tree = jax.tree.flatten(jax.eval_shape(run, *shapes))
    return tuple((x.shape, x.dtype) for x in results), tree


def _result_types(first: Any, *_: Any, choice: _Choice, results: Any) -> Any:
    plain = {"weak_type": False, "sharding": first.sharding.update(spec=jax.P())}
    return [first.update(shape=shape, dtype=dtype, **plain) for shape, dtype in results]


def _may_be_partitioned(module: Any) -> bool:
    context = module.axis_context
    if isinstance(context, mlir.SPMDAxisContext):  # Inside shard_map.
        return any(n > 1 and a not in context.manual_axes for a, n in context.mesh.shape.items())
    return bool(context.num_devices > 1)


def _lower(platform: str, ctx: Any, *values: Any, choice: _Choice, results: Any) -> Any:
    partitioned = _may_be_partitioned(ctx.module_context)

    def run(*leaves: Array) -> list[Array]:
        return jax.tree.leaves(choice.run(*leaves, platform=platform, partitioned=partitioned))

    ctx = ctx.replace(
        avals_in=[jax.core.ShapedArray(x.shape, x.dtype) for x in ctx.avals_in],
        avals_out=[jax.core.ShapedArray(*x) for x in results],
    )
    with jax.enable_x64(choice.x64), jax.sharding.use_abstract_mesh(_NO_MESH):
        return mlir.lower_fun(run)(ctx, *values)


def _batch(_: Any, leaves: Any, axes: Any, *, choice: _Choice, results: Any) -> Any:
    mapped = tuple(axis is not None for axis in axes)
    if not any(mapped):
        return _dispatch_p.bind(*leaves, choice=choice, results=results), [None] * len(results)
    leaves = [x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(leaves, axes, strict=True)]
    forms = tuple((name, _Mapped(form, mapped, name == "serial")) for name, form in choice.forms)
    outputs = _bind(dataclasses.replace(choice, forms=forms), leaves)
    return jax.tree.leaves(outputs), [0] * len(results)


_dispatch_p = Primitive("jaxseq_dispatch")
_dispatch_p.multiple_results = True
_dispatch_p.def_impl(lambda *leaves, choice, results: jax.tree.leaves(choice.run(*leaves)))
_dispatch_p.def_abstract_eval(_result_types)
batching.fancy_primitive_batchers[_dispatch_p] = _batch
mlir.register_lowering(_dispatch_p, functools.partial(_lower, "portable"))
for _platform in PLATFORMS:
    mlir.register_lowering(_dispatch_p, functools.partial(_lower, _platform), platform=_platform)
