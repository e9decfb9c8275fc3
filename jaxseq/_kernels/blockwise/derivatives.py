"""Forward mode and higher orders from a backward pass alone, as one JAX primitive.

A backward pass is a sum over tiles, `y = Σ L(tile, primals) x`, and is linear in the cotangents x.
Its transpose is the JVP, and its own derivatives are such sums again. So every order runs on the
same loop, and recomputes its tiles instead of storing them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxseq._base.tracing.transforms import PyTree, is_zero, vary_like
from jaxseq._kernels.blockwise import loop
from jaxseq._kernels.blockwise.tiles import Sides, Tile, Tiling
from jaxseq._kernels.rearrange.ranges import Ranges


class _TileSum(NamedTuple):
    """The primitive's operands are the leaves of `(ranges, primals, x)`."""

    backward: Callable[[Tile, Sides, Sides], Sides]  # Of a tile, its primals and cotangents.
    transposed: bool
    tiling: Tiling
    operands: Any = None  # Their tree structure.
    results: Any = None
    like: tuple[jax.ShapeDtypeStruct, ...] = ()
    in_axes: tuple[tuple[int | None, ...], ...] = ()  # Of each `vmap`. All of them map x and y.

    def terms(self, tile: Tile, blocks: Sides) -> Sides:
        primals, x = _unzip(blocks)
        backward = functools.partial(self.backward, tile, primals)
        if not self.transposed:
            return backward(x)
        sizes = len(tile.rows.slots), len(tile.columns.slots)
        zeros = loop.zero_blocks(self.results.unflatten(self.like), *sizes)
        return cast(Sides, jax.vjp(backward, zeros)[1](x)[0])


def _zip(first: Sides, second: Sides) -> Sides:
    return Sides(*zip(first, second, strict=True))


def _unzip(both: Sides) -> tuple[Sides, Sides]:
    first, second = zip(*both, strict=True)
    return Sides(*first), Sides(*second)


def _select(tree: PyTree, chosen: Sequence[bool]) -> PyTree:
    """`tree`, with None for the leaves that are not chosen."""
    leaves, structure = jax.tree.flatten(tree)
    kept = [x if keep else None for x, keep in zip(leaves, chosen, strict=True)]
    return jax.tree.unflatten(structure, kept)


def _bind(params: _TileSum, operands: Any, like: Sides) -> list[Array]:
    leaves, structure = jax.tree.flatten(operands)
    shapes, results = jax.tree.flatten(like)
    params = params._replace(operands=structure, results=results, like=tuple(shapes))
    return list(_tile_sum_p.bind(*vary_like(leaves), params=params))


def jvp_from_backward(
    backward: Callable[[Tile, Sides, Sides, Sides], Sides],
    tiling: Tiling,
    ranges: tuple[Ranges, Ranges],
    inputs: Sides,
    residuals: Sides,
    tangents: Sides,
    like: Sides,
) -> Sides:
    """The results' tangents, shaped `like`, from those of `inputs`, which may be symbolic zeros.

    `backward(tile, inputs, residuals, cotangents)` gives one tile's terms of the inputs' gradients.
    """
    perturbed = [not is_zero(x) and x.dtype != jax.float0 for x in jax.tree.leaves(tangents)]

    def gradients(tile: Tile, primals: Sides, cotangents: Sides) -> Any:
        return _select(backward(tile, *_unzip(primals), cotangents), perturbed)

    operands = ranges, _zip(inputs, residuals), _select(tangents, perturbed)
    results = _bind(_TileSum(gradients, True, tiling), operands, like)
    return cast(Sides, jax.tree.unflatten(jax.tree.structure(like), results))


def _run(*operands: Array, params: _TileSum) -> list[Array]:
    def run(*operands: Array) -> list[Array]:
        ranges, *inputs = params.operands.unflatten(operands)
        like = params.results.unflatten(params.like)
        sums = loop.reduce_tiles(
            loop.summed(params.tiling, params.terms), ranges, _zip(*inputs), like
        )
        return jax.tree.leaves(sums)

    for axes in reversed(params.in_axes):
        run = jax.vmap(run, axes + (0,) * (len(operands) - len(axes)))
    return run(*operands)


def _result_types(*operands: Any, params: _TileSum) -> Any:
    if any(any(x.sharding.spec) for x in operands):  # Only a trace knows the results' sharding.
        types = jax.make_jaxpr(functools.partial(_run, params=params))(*operands).out_avals
        return [x.update(manual_axis_type=operands[0].manual_axis_type) for x in types]
    mapped = operands[-1].shape[: len(params.in_axes)]
    plain = {"weak_type": False, "sharding": operands[0].sharding.update(spec=jax.P())}
    return [operands[0].update(shape=mapped + x.shape, dtype=x.dtype, **plain) for x in params.like]


def _broadcast(x: Array, other: Array, in_axes: Sequence[tuple[int | None, int]]) -> Array:
    """`x`, with a leading axis for each `vmap`, sharded as that maps `other`."""

    return cast(Array, functools.reduce(jax.vmap, reversed(in_axes), lambda x, _: x)(x, other))


def _jvp(operands: Any, tangents: Any, *, params: _TileSum) -> Any:
    def regroup(leaves: Sequence[Any]) -> tuple[Any, Sides]:
        """The old primals and x together are the new primals."""
        ranges, *inputs = params.operands.unflatten(leaves)
        return ranges, _zip(*inputs)

    in_axes = [axes + (0,) * (len(operands) - len(axes)) for axes in params.in_axes]
    dots = [
        None
        if type(dot) is ad.Zero or dot.dtype == jax.float0
        else _broadcast(dot, operands[-1], [(a[i], 0) for a in in_axes])
        for i, dot in enumerate(tangents)
    ]
    order = jax.tree.leaves(regroup(range(len(operands))))
    perturbed = [dots[i] is not None for i in jax.tree.leaves(regroup(range(len(operands)))[1])]

    def backward(tile: Tile, blocks: Sides, cotangents: Sides) -> Sides:
        def terms(varied: Sides) -> Sides:
            return params.terms(
                tile, jax.tree.map(lambda x, y: x if y is None else y, blocks, varied)
            )

        return cast(Sides, jax.vjp(terms, _select(blocks, perturbed))[1](cotangents)[0])

    axes = tuple(tuple(axes[i] for i in order) for axes in in_axes)
    jvp = _TileSum(backward, True, params.tiling, in_axes=axes)
    like = params.results.unflatten(params.like)
    y_dot = _bind(jvp, (*regroup(operands), regroup(dots)[1]), like)
    return _tile_sum_p.bind(*operands, params=params), y_dot


def _transpose(cotangents: Any, *operands: Any, params: _TileSum) -> Any:
    def shape_of(x: Any) -> jax.ShapeDtypeStruct:
        aval = x.aval if ad.is_undefined_primal(x) else x
        return jax.ShapeDtypeStruct(aval.shape[len(params.in_axes) :], aval.dtype)

    ranges, primals, _ = params.operands.unflatten(operands)
    like = params.operands.unflatten(map(shape_of, operands))[2]
    y = params.results.unflatten(map(ad.instantiate_zeros, cotangents))
    results = _bind(params._replace(transposed=not params.transposed), (ranges, primals, y), like)
    pairs = zip(operands, [None] * (len(operands) - len(results)) + results, strict=True)
    return [result if ad.is_undefined_primal(x) else None for x, result in pairs]


def _batch(_: Any, operands: Any, axes: Any, *, params: _TileSum) -> Any:
    mapped = [pair for pair in zip(operands, axes, strict=True) if pair[1] is not None]
    if not mapped:
        return _tile_sum_p.bind(*operands, params=params), [None] * len(params.like)
    other, other_axis = mapped[0]
    fixed = len(operands) - params.operands.children()[2].num_leaves
    moved = [
        x if axis is None and i < fixed else _broadcast(x, other, [(axis, other_axis)])
        for i, (x, axis) in enumerate(zip(operands, axes, strict=True))
    ]
    in_axes = tuple(None if axis is None else 0 for axis in axes[:fixed]), *params.in_axes
    return _tile_sum_p.bind(*moved, params=params._replace(in_axes=in_axes)), [0] * len(params.like)


_tile_sum_p = Primitive("jaxseq_tile_sum")
_tile_sum_p.multiple_results = True
_tile_sum_p.def_impl(jax.jit(_run, static_argnames="params"))
_tile_sum_p.def_abstract_eval(_result_types)
mlir.register_lowering(_tile_sum_p, mlir.lower_fun(_run))
ad.primitive_jvps[_tile_sum_p] = _jvp
ad.primitive_transposes[_tile_sum_p] = _transpose
batching.fancy_primitive_batchers[_tile_sum_p] = _batch
