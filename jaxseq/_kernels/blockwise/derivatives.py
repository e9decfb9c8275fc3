"""Forward mode and higher orders from a backward pass alone, as one JAX primitive.

A backward pass is a sum over tiles that is linear in the cotangents x:

    y = Σ L(tile, primals) x.

The primitive computes such a *tile sum*, with L or with its transpose, and each rule binds another:

    transpose   x = Σ L(tile, primals)ᵀ y. Of a backward pass, that is the JVP.
    JVP         y_dot = Σ J(tile, primals, x) (primals_dot, x_dot), with J the Jacobian of a term.
                So the old primals and x are the new primals, and their tangents are the new x.
    vmap        The same sum. It records which operands are mapped, and maps the loop when it runs.

So every order runs on the same loop, and recomputes its tiles instead of storing them.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxseq._base.tracing import settings
from jaxseq._base.tracing.settings import Settings
from jaxseq._base.tracing.transforms import PyTree, is_zero, vary_like
from jaxseq._kernels.blockwise import loop
from jaxseq._kernels.blockwise.tiles import SequencePairs, Sides, Tile, Tiling


def _zip(first: Sides, second: Sides) -> Sides:
    """Both, as the loop's inputs: each side holds a pair."""
    return Sides(*zip(first, second, strict=True))


def _unzip(both: Sides) -> tuple[Sides, Sides]:
    first, second = zip(*both, strict=True)
    return Sides(*first), Sides(*second)


class _Operands(NamedTuple):
    """The primitive's operands, or a tangent, shape or flag for each of them."""

    pairs: SequencePairs
    primals: Sides
    x: Sides

    @property
    def inputs(self) -> Sides:
        """What the loop cuts into blocks."""
        return _zip(self.primals, self.x)


class _Terms(NamedTuple):
    """What each tile adds: L x, or Lᵀ x if `transposed`."""

    backward: Callable[[Tile, Sides, Sides], Sides]  # `(tile, primals, x) -> L x`.
    tiling: Tiling
    transposed: bool
    settings: Settings  # Those of the call, as the loop is traced only when it is lowered.


class _TileSum(NamedTuple):
    """The primitive's parameters. They must be hashable, so their pytrees are flattened."""

    terms: _Terms
    operand_tree: Any
    result_tree: Any
    result_shapes: tuple[jax.ShapeDtypeStruct, ...]  # Without the axes of `vmap`.
    mapped: tuple[tuple[bool, ...], ...]
    """For each `vmap`, outermost first, which operands have its axis. All of x and y do."""

    def operands(self, leaves: Iterable[Any]) -> _Operands:
        return cast(_Operands, self.operand_tree.unflatten(leaves))

    def results(self, leaves: Iterable[Any]) -> Sides:
        return cast(Sides, self.result_tree.unflatten(leaves))

    @property
    def like(self) -> Sides:
        return self.results(self.result_shapes)

    def term(self, tile: Tile, blocks: Sides) -> Sides:
        primals, x = _unzip(blocks)
        backward = functools.partial(self.terms.backward, tile, primals)
        if not self.terms.transposed:
            return backward(x)
        # The VJP of a linear function is its transpose, at any point.
        zeros = loop.zero_blocks(self.like, len(tile.rows.slots), len(tile.columns.slots))
        return cast(Sides, jax.vjp(backward, zeros)[1](x)[0])


def _mapping_all_of(x: Sides, mapped: _Operands) -> tuple[bool, ...]:
    """The flags of one `vmap`. It maps all of `x`, so that a transpose need not sum over it."""
    return tuple(jax.tree.leaves(mapped._replace(x=jax.tree.map(lambda _: True, x))))


def _tile_sum(
    terms: _Terms, operands: _Operands, like: Sides, mapped: Sequence[_Operands] = ()
) -> Sides:
    """Binds the primitive. `mapped` flags the pairs and primals that each `vmap` maps."""
    leaves, operand_tree = jax.tree.flatten(operands)
    shapes, result_tree = jax.tree.flatten(like)
    flags = tuple(_mapping_all_of(operands.x, each) for each in mapped)
    params = _TileSum(terms, operand_tree, result_tree, tuple(shapes), flags)
    return params.results(_tile_sum_p.bind(*vary_like(leaves), params=params))


def _is_perturbed(tangent: Any) -> bool:
    return not (is_zero(tangent) or type(tangent) is ad.Zero or tangent.dtype == jax.float0)


def _select(tree: PyTree, flags: PyTree) -> PyTree:
    """`tree`, with None for each leaf whose flag is false."""
    return jax.tree.map(lambda x, keep: x if keep else None, tree, flags)


def jvp_from_backward(
    backward: Callable[[Tile, Sides, Sides, Sides], Sides],
    tiling: Tiling,
    pairs: SequencePairs,
    inputs: Sides,
    *,
    residuals: Sides,
    tangents: Sides,
    like: Sides,
) -> Sides:
    """The results' tangents, shaped `like`, from those of `inputs`, which may be symbolic zeros.

    `backward(tile, inputs, residuals, cotangents)` gives one tile's terms of the inputs' gradients.
    """
    perturbed = jax.tree.map(_is_perturbed, tangents)

    def gradients(tile: Tile, primals: Sides, cotangents: Sides) -> Any:
        return _select(backward(tile, *_unzip(primals), cotangents), perturbed)

    operands = _Operands(pairs, _zip(inputs, residuals), _select(tangents, perturbed))
    return _tile_sum(_Terms(gradients, tiling, True, settings.current()), operands, like)


def _in_axes(mapped: Iterable[bool]) -> tuple[int | None, ...]:
    return tuple(0 if is_mapped else None for is_mapped in mapped)


def _run(*leaves: Array, params: _TileSum) -> list[Array]:
    def run(*leaves: Array) -> list[Array]:
        operands, reduction = params.operands(leaves), loop.summed(params.terms.tiling, params.term)
        sums = loop.reduce_tiles(reduction, operands.pairs, operands.inputs, params.like)
        return jax.tree.leaves(sums)

    for mapped in reversed(params.mapped):
        run = jax.vmap(run, _in_axes(mapped))
    with params.terms.settings.restored():
        return run(*leaves)


def _result_types(*leaves: Any, params: _TileSum) -> Any:
    first = leaves[0]  # All operands have the same `shard_map` type, and so do the results.
    if any(any(x.sharding.spec) for x in leaves):  # Only a trace knows the results' sharding.
        types = jax.make_jaxpr(functools.partial(_run, params=params))(*leaves).out_avals
        return [x.update(manual_axis_type=first.manual_axis_type) for x in types]
    sizes = _fully_mapped(leaves).shape[: len(params.mapped)]
    plain = {"weak_type": False, "sharding": first.sharding.update(spec=jax.P())}
    return [
        first.update(shape=sizes + y.shape, dtype=y.dtype, **plain) for y in params.result_shapes
    ]


def _fully_mapped(leaves: Sequence[Any]) -> Any:
    """An operand that has the axis of every `vmap`: the last, as it belongs to x."""
    return leaves[-1]


def _broadcast(x: Array, other: Array, in_axes: Sequence[tuple[int | None, int]]) -> Array:
    """`x`, with a leading axis for each `vmap`, sharded as that maps `other`.

    `in_axes` has the axes of the two in each `vmap`, outermost first.
    """
    return cast(Array, functools.reduce(jax.vmap, reversed(in_axes), lambda x, _: x)(x, other))


def _jvp(leaves: Any, dots: Any, *, params: _TileSum) -> Any:
    def as_x(dot: Any, *mapped: bool) -> Array | None:
        """A tangent becomes part of x, so it needs the axes that its primal lacks."""
        in_axes = [(axis, 0) for axis in _in_axes(mapped)]
        return _broadcast(dot, _fully_mapped(leaves), in_axes) if _is_perturbed(dot) else None

    tangents = params.operands(map(as_x, dots, *params.mapped)).inputs
    perturbed = params.operands(map(_is_perturbed, dots)).inputs

    def backward(tile: Tile, blocks: Sides, cotangents: Sides) -> Sides:
        """Jᵀ, for the perturbed blocks alone."""

        def term(varied: Sides) -> Sides:
            merged = jax.tree.map(lambda x, new: x if new is None else new, blocks, varied)
            return params.term(tile, merged)

        return cast(Sides, jax.vjp(term, _select(blocks, perturbed))[1](cotangents)[0])

    def next_order(old: _Operands) -> _Operands:
        return _Operands(old.pairs, primals=old.inputs, x=tangents)

    terms = params.terms._replace(backward=backward, transposed=True)
    mapped = [next_order(params.operands(flags)) for flags in params.mapped]
    y_dot = _tile_sum(terms, next_order(params.operands(leaves)), params.like, mapped)
    return _tile_sum_p.bind(*leaves, params=params), jax.tree.leaves(y_dot)


def _transpose(cotangents: Any, *leaves: Any, params: _TileSum) -> Any:
    def unmapped_shape(x: Any) -> jax.ShapeDtypeStruct:
        aval = x.aval if ad.is_undefined_primal(x) else x
        return jax.ShapeDtypeStruct(aval.shape[len(params.mapped) :], aval.dtype)

    terms = params.terms._replace(transposed=not params.terms.transposed)
    d_y = params.results(map(ad.instantiate_zeros, cotangents))
    operands = params.operands(leaves)._replace(x=d_y)
    like = params.operands(map(unmapped_shape, leaves)).x
    mapped = list(map(params.operands, params.mapped))
    d_x = jax.tree.leaves(_tile_sum(terms, operands, like, mapped))
    padded = [None] * (len(leaves) - len(d_x)) + d_x  # The leaves of x come last.
    return [d if ad.is_undefined_primal(x) else None for x, d in zip(leaves, padded, strict=True)]


def _batch(_: Any, leaves: Any, axes: Any, *, params: _TileSum) -> Any:
    count = len(params.result_shapes)
    batched = [(x, axis) for x, axis in zip(leaves, axes, strict=True) if axis is not None]
    if not batched:
        return _tile_sum_p.bind(*leaves, params=params), [None] * count
    other, other_axis = batched[0]
    flags = params.operands(axis is not None for axis in axes)
    mapped = _mapping_all_of(flags.x, flags)
    moved = [
        _broadcast(x, other, [(axis, other_axis)]) if is_mapped else x
        for x, axis, is_mapped in zip(leaves, axes, mapped, strict=True)
    ]
    params = params._replace(mapped=(mapped, *params.mapped))
    return _tile_sum_p.bind(*moved, params=params), [0] * count


_tile_sum_p = Primitive("jaxseq_tile_sum")
_tile_sum_p.multiple_results = True
_tile_sum_p.def_impl(jax.jit(_run, static_argnames="params"))
_tile_sum_p.def_abstract_eval(_result_types)
mlir.register_lowering(_tile_sum_p, mlir.lower_fun(_run))
ad.primitive_jvps[_tile_sum_p] = _jvp
ad.primitive_transposes[_tile_sum_p] = _transpose
batching.fancy_primitive_batchers[_tile_sum_p] = _batch
