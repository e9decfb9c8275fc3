"""The segmented prefix scans behind `cumsum`, `associative_scan` and the gradient of `prod`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import dtypes, platform
from jaxseq._base.indexing import pad_rows, row_count, where_rows
from jaxseq._base.linear import linear
from jaxseq._base.transforms import Tree, custom_jvp
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels.block_scan import scan_runs
from jaxseq._kernels.cpu import segment_scan as cpu
from jaxseq._kernels.segment_reduce import reduce, segment_sum
from jaxseq._kernels.tiles import ADD, MULTIPLY

_Extend = Callable[[Any, Any, Array], Any]


def _where(keep: Array, a: Any, b: Any) -> Any:
    return jax.tree.map(lambda x, y: where_rows(keep, x, y), a, b)


def _extend(combine: Callable[[Any, Any], Any], before: Any, x: Any, restart: Array) -> Any:
    """`combine(before, x)`, or `x` alone at a restart, where not even a NaN gradient crosses."""
    inert = lax.stop_gradient(x)
    return _where(restart, x, combine(_where(restart, inert, before), _where(restart, inert, x)))


@platform.transparent_kernel(cpu=cpu.in_blocks_of_steps)
def _inclusive(extend: _Extend, xs: Tree, offsets: Array, reverse: bool) -> Tree:
    def join(before: tuple[Array, Tree], after: tuple[Array, Tree]) -> tuple[Array, Tree]:
        return before[0] | after[0], extend(before[1], after[1], after[0])

    afresh = offset_math.restarts(offsets, row_count(xs), reverse)
    result: Tree = lax.associative_scan(join, (afresh, xs), reverse)[1]
    return result


def inclusive(
    combine: Callable[[Tree, Tree], Tree], xs: Tree, offsets: Array, reverse: bool = False
) -> Tree:
    """Scans a pytree of `[N, ...]` arrays within each sequence. The tail passes through."""
    if row_count(xs) == 0:
        return xs
    return _inclusive(functools.partial(_extend, combine), xs, offsets, reverse)


def shift(xs: Tree, offsets: Array, identity: Any, reverse: bool = False) -> Tree:
    """Moves each sequence one slot along, which makes an inclusive scan exclusive."""
    goes_on, way = ~offset_math.restarts(offsets, row_count(xs), reverse), -1 if reverse else 1
    result: Tree = jax.tree.map(lambda x: where_rows(goes_on, jnp.roll(x, way, 0), identity), xs)
    return result


@platform.kernel(serial=cpu.running_sum)
def _running_sum(x: Array, offsets: Array, *, reverse: bool) -> Array:
    return scan_runs(ADD, x, offset_math.segment_ids(offsets, len(x)), reverse)


def _cumsum(x: Array, offsets: Array, reverse: bool, exclusive: bool) -> Array:
    if x.size == 0:
        return x
    sums = _running_sum(dtypes.widen(x), offsets, reverse=reverse).astype(x.dtype)
    if exclusive:
        return shift(sums, offsets, 0, reverse)
    return offset_math.without_tail(sums, offsets)


def cumsum(x: Array, offsets: Array, reverse: bool, exclusive: bool) -> Array:
    """The running sum within each sequence, with a zero tail. Differentiable."""
    kernel = functools.partial(_cumsum, exclusive=exclusive)
    forward, transpose = (functools.partial(kernel, reverse=way) for way in (reverse, not reverse))
    return linear(forward, transpose, x, offsets)


@custom_jvp
def segment_product(x: Array, offsets: Array) -> Array:
    """`[N, ...]` to `[B, ...]`. The derivative never divides, so it is right at zeros."""
    return reduce(MULTIPLY, x, offsets)


@platform.transparent_kernel(cpu=cpu.products_both_ways)
def _products_both_ways(x: Array, offsets: Array, ids: Array) -> list[Array]:
    return [scan_runs(MULTIPLY, x, ids, reverse) for reverse in (False, True)]


def _segment_product_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    x, offsets = primals
    others = offset_math.without_tail(x, offsets, 1)
    if len(x):
        ids = offset_math.segment_ids(offsets, len(x))
        before, after = _products_both_ways(others, offsets, ids)
        goes_on = pad_rows(ids[1:] == ids[:-1], 1, 1)
        before = where_rows(goes_on[:-1], pad_rows(before, 1, -1), 1)
        others = before * where_rows(goes_on[1:], pad_rows(after, -1, 1), 1)
    return segment_product(x, offsets), segment_sum(others * tangents[0], offsets)


segment_product.defjvp(_segment_product_jvp)
