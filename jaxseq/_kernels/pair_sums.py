"""Sums of a function of tiles, over all tiles of pairs, as one JAX primitive.

The tangent of such a sum is such a sum, and so is the transpose of a linear one. So derivatives of
every order run on the same loop, and each computes its tiles anew instead of storing them.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxseq._base import dtypes
from jaxseq._base.indexing import where_rows
from jaxseq._base.transforms import PyTree, vary_like
from jaxseq._kernels import compensated, pair_loop
from jaxseq._kernels.pair_tiles import Sides, Tile, Tiling

Terms = Callable[[Tile, Sides], Sides]
"""What one tile adds to each result. It is hashable, and gives zeros for absent pairs."""


@dataclasses.dataclass(frozen=True)
class Summing:
    """The visitor that adds up `terms`."""

    terms: Terms
    tiling: Tiling

    def start(self, zeros: Sides, long: bool) -> Any:
        return compensated.starting_at(zeros, long)

    def step(self, state: Any, tile: Tile, blocks: Sides) -> tuple[Any, PyTree]:
        left, right, shared = self.terms(tile, blocks)
        visited = tile.columns.first <= tile.columns.last
        shared = jax.tree.map(lambda x: where_rows(visited, dtypes.widen(x)), shared)
        return compensated.add(state, Sides(left, (), shared)), right

    def finish(self, state: Any) -> Sides:
        return cast(Sides, compensated.totals(state))


def _zip(first: Sides, second: Sides) -> Sides:
    return Sides(*zip(first, second, strict=True))


def _unzip(both: Sides) -> tuple[Sides, Sides]:
    first, second = zip(*both, strict=True)
    return Sides(*first), Sides(*second)


def _of_some(terms: Terms, tile: Tile, blocks: Sides, live: Sequence[bool]) -> tuple[Any, Any]:
    """`terms` as a function of the `live` leaves alone, and those, with None for the others."""
    leaves, tree = jax.tree.flatten(blocks)

    def call(some: Sides) -> Sides:
        given = iter(jax.tree.leaves(some))
        chosen = [next(given) if flag else x for x, flag in zip(leaves, live, strict=True)]
        return terms(tile, jax.tree.unflatten(tree, chosen))

    return call, jax.tree.unflatten(tree, _only(leaves, live))


def _only(leaves: Sequence[Any], live: Sequence[bool]) -> list[Any]:
    return [x if flag else None for x, flag in zip(leaves, live, strict=True)]


@dataclasses.dataclass(frozen=True)
class _Pushed:
    """Takes the blocks of `terms` beside the tangents of the `live` ones."""

    terms: Terms
    live: tuple[bool, ...]

    def __call__(self, tile: Tile, both: Sides) -> Any:
        blocks, dots = _unzip(both)
        call, some = _of_some(self.terms, tile, blocks, self.live)
        return jax.jvp(call, [some], [dots])[1]


@dataclasses.dataclass(frozen=True)
class _Pulled:
    """Takes the blocks of `terms` beside the cotangents of its results."""

    terms: Terms
    live: tuple[bool, ...]

    def __call__(self, tile: Tile, both: Sides) -> Any:
        blocks, cotangents = _unzip(both)
        call, some = _of_some(self.terms, tile, blocks, self.live)
        results, pull = jax.vjp(call, some)
        return pull(jax.tree.map(lambda x, y: x.astype(y.dtype), cotangents, results))[0]


class _Job(NamedTuple):
    visitor: Summing
    inputs: Any  # The structure of the operands that follow the two offsets.
    results: Any
    like: tuple[jax.ShapeDtypeStruct, ...]
    sizes: tuple[int, ...]  # Of each `vmap` around the sum, outermost first. They map every result.
    mapped: tuple[tuple[bool, ...], ...]  # For each operand, which of them map it, in front.


@dataclasses.dataclass(frozen=True)
class _Operand:
    value: Any
    mapped: tuple[bool, ...]


def _bind(visitor: Summing, operands: Any, like: Sides, sizes: tuple[int, ...]) -> list[Array]:
    """`operands` is the offsets and the inputs, with an `_Operand` for each leaf."""
    leaves = jax.tree.leaves(operands)
    inputs, (shapes, results) = jax.tree.structure(operands[1]), jax.tree.flatten(like)
    job = _Job(visitor, inputs, results, tuple(shapes), sizes, tuple(x.mapped for x in leaves))
    return list(_pair_sums_p.bind(*vary_like([x.value for x in leaves]), job=job))


def pair_sums(visitor: Summing, offsets: Sequence[Array], inputs: Sides, like: Sides) -> Sides:
    """`pair_loop.walk` for sums, with derivatives. Its results have the dtypes of `like`."""
    operands = jax.tree.map(lambda x: _Operand(x, ()), (offsets, inputs))
    results = _bind(visitor, operands, like, ())
    return cast(Sides, jax.tree.unflatten(jax.tree.structure(like), results))


def _run(*operands: Array, job: _Job) -> list[Array]:
    def run(*operands: Array) -> list[Array]:
        inputs, like = job.inputs.unflatten(operands[2:]), job.results.unflatten(job.like)
        results = jax.tree.leaves(pair_loop.walk(job.visitor, operands[:2], inputs, like))
        return [x.astype(y.dtype) for x, y in zip(results, job.like, strict=True)]

    for level in reversed(range(len(job.sizes))):
        axes = tuple(0 if flags[level] else None for flags in job.mapped)
        run = jax.vmap(run, axes, axis_size=job.sizes[level])
    return run(*operands)


def _result_types(*operands: Any, job: _Job) -> Any:
    if any(any(x.sharding.spec) for x in operands):  # Only a trace knows the results' sharding.
        types = jax.make_jaxpr(functools.partial(_run, job=job))(*operands).out_avals
        return [x.update(manual_axis_type=operands[0].manual_axis_type) for x in types]
    plain = {"weak_type": False, "sharding": operands[0].sharding.update(spec=jax.P())}
    return [operands[0].update(shape=job.sizes + x.shape, dtype=x.dtype, **plain) for x in job.like]


def _jvp(primals: Any, tangents: Any, *, job: _Job) -> Any:
    live = tuple(not isinstance(dot, ad.Zero) for dot in tangents[2:])
    operands, dots = (list(map(_Operand, xs, job.mapped)) for xs in (primals, tangents))
    both = _zip(job.inputs.unflatten(operands[2:]), job.inputs.unflatten(_only(dots[2:], live)))
    visitor = dataclasses.replace(job.visitor, terms=_Pushed(job.visitor.terms, live))
    pushed = _bind(visitor, (operands[:2], both), job.results.unflatten(job.like), job.sizes)
    return _pair_sums_p.bind(*primals, job=job), pushed


def _transpose(cotangents: Any, *primals: Any, job: _Job) -> Any:
    live = tuple(map(ad.is_undefined_primal, primals[2:]))
    known = [ad.zeros_like_aval(x.aval) if ad.is_undefined_primal(x) else x for x in primals]
    operands, depth = list(map(_Operand, known, job.mapped)), len(job.sizes)
    wanted = [x for x in _only(operands[2:], live) if x]
    shapes = [jax.ShapeDtypeStruct(x.value.shape[sum(x.mapped) :], x.value.dtype) for x in wanted]
    inputs, terms = job.inputs.unflatten(operands[2:]), job.visitor.terms
    given = iter(shapes)
    like = job.inputs.unflatten([next(given) if flag else None for flag in live])
    # The transpose of a tangent is the pullback of the function itself, which traces half as much.
    if isinstance(terms, _Pushed) and all(jax.tree.leaves(_unzip(job.inputs.unflatten(live))[1])):
        inputs, like, pulled = _unzip(inputs)[0], _unzip(like)[1], _Pulled(terms.terms, terms.live)
    else:
        pulled = _Pulled(terms, live)
    dots = [_Operand(ad.instantiate_zeros(x), (True,) * depth) for x in cotangents]
    both = _zip(inputs, job.results.unflatten(dots))
    visitor = dataclasses.replace(job.visitor, terms=pulled)
    results = _bind(visitor, (operands[:2], both), like, job.sizes)
    sums = (
        result.sum([level for level in range(depth) if not x.mapped[level]])
        for result, x in zip(results, wanted, strict=True)
    )
    return [next(sums) if ad.is_undefined_primal(x) else None for x in primals]


def _batch(mapped: Any, operands: Any, axes: Any, *, job: _Job) -> Any:
    if all(axis is None for axis in axes):
        return _pair_sums_p.bind(*operands, job=job), [None] * len(job.like)
    moved = [x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(operands, axes, strict=True)]
    flags = tuple((axis is not None, *old) for axis, old in zip(axes, job.mapped, strict=True))
    job = job._replace(sizes=(mapped.size, *job.sizes), mapped=flags)
    return _pair_sums_p.bind(*moved, job=job), [0] * len(job.like)


_pair_sums_p = Primitive("jaxseq_pair_sums")
_pair_sums_p.multiple_results = True
_pair_sums_p.def_impl(jax.jit(_run, static_argnames="job"))
_pair_sums_p.def_abstract_eval(_result_types)
mlir.register_lowering(_pair_sums_p, mlir.lower_fun(_run))
ad.primitive_jvps[_pair_sums_p] = _jvp
ad.primitive_transposes[_pair_sums_p] = _transpose
batching.fancy_primitive_batchers[_pair_sums_p] = _batch
