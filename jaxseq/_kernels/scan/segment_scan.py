"""The segmented prefix scans behind `cumsum`, `associative_scan` and the gradient of `prod`.

Any associative ⊕ becomes a segmented one on pairs of a start flag and a value:

    (f, a) ⊕' (g, b) = (f | g, b if g else a ⊕ b).
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import (
    from_blocks,
    iota,
    pad_rows,
    reduce_pairwise,
    row_count,
    to_blocks,
    where_rows,
)
from jaxseq._base.tracing import platform
from jaxseq._base.tracing.linear import linear
from jaxseq._base.tracing.transforms import Tree, custom_jvp
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.scan import cpu
from jaxseq._kernels.segment.segment_reduce import reduce, segment_sum
from jaxseq._kernels.segment.tiles import ADD, MULTIPLY, Monoid

_WIDTH = 16  # Of a block, which is read this often, from cache, to save passes.


def _restarts(offsets: Array, capacity: int, reverse: bool) -> Array:
    """`[N]` start flags. Every slot of the tail has one."""
    starts = offset_math.start_flags(offsets, capacity, reverse) > 0
    return starts | ~offset_math.in_use(offsets, capacity)


def _where(flags: Array, a: Any, b: Any) -> Any:
    return jax.tree.map(lambda x, y: where_rows(flags, x, y), a, b)


def _combine_or_restart(combine: Callable[[Any, Any], Any], a: Any, b: Any, restart: Array) -> Any:
    """`combine(a, b)`, or `b` at a restart, which not even a NaN gradient crosses."""
    constant = lax.stop_gradient(b)
    combined = combine(_where(restart, constant, a), _where(restart, constant, b))
    return _where(restart, b, combined)


@platform.traced_kernel(cpu=cpu.associative_scan)
def _associative_scan(combine: cpu.Combine, xs: Tree, offsets: Array, reverse: bool) -> Tree:
    def segmented(left: tuple[Array, Tree], right: tuple[Array, Tree]) -> tuple[Array, Tree]:
        (f, a), (g, b) = left, right
        return f | g, combine(a, b, g)

    flags = _restarts(offsets, row_count(xs), reverse)
    result: Tree = lax.associative_scan(segmented, (flags, xs), reverse)[1]
    return result


def inclusive(
    combine: Callable[[Tree, Tree], Tree], xs: Tree, offsets: Array, reverse: bool = False
) -> Tree:
    """Scans a pytree of `[N, ...]` arrays within each sequence. The tail passes through."""
    if row_count(xs) == 0:
        return xs
    return _associative_scan(functools.partial(_combine_or_restart, combine), xs, offsets, reverse)


def shift(xs: Tree, offsets: Array, identity: Any, reverse: bool = False) -> Tree:
    """Shifts each sequence by one slot, which makes an inclusive scan exclusive."""
    continues = ~_restarts(offsets, row_count(xs), reverse)
    rolled = jax.tree.map(lambda x: jnp.roll(x, -1 if reverse else 1, 0), xs)
    result: Tree = jax.tree.map(lambda x: where_rows(continues, x, identity), rolled)
    return result


def _blocked_scan(monoid: Monoid, x: Array, ids: Array, reverse: bool = False) -> Array:
    """The inclusive scan of each run of equal `ids`, which are sorted. Differentiable.

    Scan-then-propagate: scans each block, scans the blocks' totals, and combines the two.
    """
    if reverse:
        return _blocked_scan(monoid, x[::-1], ids[::-1])[::-1]
    size, width, identity = len(x), min(len(x), _WIDTH), monoid.identity(x.dtype)
    x = to_blocks(pad_rows(x, after=-size % width, value=identity), width)  # [blocks, width, ...]
    ids = to_blocks(pad_rows(ids, after=-size % width), width)

    def from_column(j: int) -> Array:
        """Column `j`, in all columns whose prefix includes it."""
        is_included = (ids == ids[:, j : j + 1]) & (iota(width)[None] >= j)
        return where_rows(is_included, x[:, j : j + 1], identity)

    result = reduce_pairwise(monoid.combine, list(map(from_column, range(width))))
    if len(x) > 1:
        # The scan up to the end of the block before, for the run that goes on from there.
        carries = pad_rows(_blocked_scan(monoid, result[:, -1], ids[:, -1]), 1, -1, identity)
        continues = ids == pad_rows(ids[:, -1:], 1, -1)
        result = monoid.combine(result, where_rows(continues, carries[:, None], identity))
    return from_blocks(result)[:size]


@platform.kernel(serial=cpu.cumsum)
def _inclusive_sum(x: Array, offsets: Array, *, reverse: bool) -> Array:
    sums = _blocked_scan(ADD, x, offset_math.segment_ids(offsets, len(x)), reverse)
    return offset_math.mask_tail(sums, offsets)


def _cumsum(x: Array, offsets: Array, reverse: bool, exclusive: bool) -> Array:
    if x.size == 0:
        return x
    sums = _inclusive_sum(dtypes.widen(x), offsets, reverse=reverse).astype(x.dtype)
    return shift(sums, offsets, 0, reverse) if exclusive else sums


def cumsum(x: Array, offsets: Array, reverse: bool, exclusive: bool) -> Array:
    """The prefix sum within each sequence, with a zero tail. Its transpose runs the other way."""
    forward = functools.partial(_cumsum, reverse=reverse, exclusive=exclusive)
    transpose = functools.partial(_cumsum, reverse=not reverse, exclusive=exclusive)
    return linear(forward, transpose, x, offsets)


@custom_jvp
def segment_product(x: Array, offsets: Array) -> Array:
    """`[N, ...]` to `[B, ...]`."""
    return reduce(MULTIPLY, x, offsets, stored=False)


@platform.traced_kernel(cpu=cpu.prefix_and_suffix_products)
def _prefix_and_suffix_products(x: Array, offsets: Array, ids: Array) -> list[Array]:
    return [_blocked_scan(MULTIPLY, x, ids, reverse) for reverse in (False, True)]


def _segment_product_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """d Π x = Σ_i (Π_{j<i} x_j) (Π_{j>i} x_j) dx_i. It never divides, and so is right at zeros."""
    (x, offsets), (x_dot, _) = primals, tangents
    others = offset_math.mask_tail(x, offsets, 1)
    if len(x):
        ids = offset_math.segment_ids(offsets, len(x))
        prefix, suffix = _prefix_and_suffix_products(others, offsets, ids)
        continues = pad_rows(ids[1:] == ids[:-1], 1, 1)  # [N + 1], between the slots.
        before = where_rows(continues[:-1], pad_rows(prefix, 1, -1), 1)
        after = where_rows(continues[1:], pad_rows(suffix, -1, 1), 1)
        others = before * after
    return segment_product(x, offsets), segment_sum(others * x_dot, offsets)


segment_product.defjvp(_segment_product_jvp)
