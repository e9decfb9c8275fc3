"""Segmented reductions on CPU, as the loop that one would write in C.

    for each sequence:
        for each chunk of it:       # Only a sum of floats has more than one.
            for each step:          # A row, or enough narrow ones to fill a SIMD vector.
                partial ⊕= terms
            total ⊕= partial        # In float64, so that a long sum does not drift.

XLA compiles the whole nest to one native function. That runs on one core and reads its operand
from memory, where the tiles of `cpu` run on all cores and fuse with what computes theirs.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import checks, dtypes
from jaxseq._base.indexing import (
    get_row,
    iota,
    reduce_pairwise,
    row_count,
    row_size,
    set_rows,
    slice_rows,
)
from jaxseq._base.tracing import loops, platform
from jaxseq._kernels import native
from jaxseq._kernels.segment.tiles import ADD, Monoid, Term

# LLVM unrolls a loop over up to `_NARROW_ROW` numbers into scalar code, unless it is masked and
# covers a vector. With a wider vector, jax 0.10 does not compile the nest as a whole.
_NARROW_ROW, _VECTOR_BYTES = 48, 128
_SMALL = 128  # Up to this capacity, only the time to compile matters.
# Each sequence ends in a mispredicted branch. With scalars, tiles win from this many sequences on.
_MAX_SCALAR_BATCH = 2**14
_STEPS_PER_CHUNK = 64  # The most terms that a float32 accumulator takes.


def _term_type(xs: Any, term: Term, context: Any) -> Any:
    """The shape and dtype of one slot's term, with a leading axis of 1."""
    rows, context = jax.tree.map(lambda x: x[:1], (xs, context))
    return term(rows, iota(1), context)


def _rows_per_step(xs: Any, batch: int, like: Any) -> int:
    """One, unless the rows are narrow and the mean sequence fills half a vector."""
    if like.size > _NARROW_ROW:
        return 1
    itemsize = max(4, *(x.dtype.itemsize for x in [like, *jax.tree.leaves(xs)]))
    width = max(-(-_VECTOR_BYTES // (itemsize * like.size)), 2)
    return width if row_count(xs) > max(_SMALL, batch * width // 2 - 1) else 1


def _applies(xs: Any, offsets: Array, term: Term, context: Any, *, stored: bool, **_: Any) -> bool:
    batch, elements = len(offsets) - 1, row_count(xs) * row_size(xs)
    is_lookup = bool(jax.tree.leaves(term))  # Tiles have more of its cache misses in flight.
    if is_lookup or not batch or not 0 < elements <= checks.MAX_SIZE:
        return False
    like = jax.eval_shape(_term_type, xs, term, context)
    if like.size != 1:
        return native.suits(elements, stored)
    if batch >= _MAX_SCALAR_BATCH:
        return False
    return native.suits(elements, stored) or _rows_per_step(xs, batch, like) > 1


def _flat_rows(tree: Any, first: Array, count: int) -> Any:
    """`count` rows of each leaf, flattened. LLVM vectorizes only the innermost axis."""
    return jax.tree.map(
        lambda x: slice_rows(x.ravel(), first * row_size(x), count * row_size(x)), tree
    )


def _unflatten(flat: Any, like: Any, count: int) -> Any:
    return jax.tree.map(lambda x, y: x.reshape(count, *y.shape[1:]), flat, like)


class _Progress(NamedTuple):
    slot: Array  # The first one that has not been read.
    result: Array


@dataclasses.dataclass(frozen=True)
class _Sequence:
    """The reduction of one sequence's slots, to a flattened row."""

    monoid: Monoid
    xs: Any
    term: Term
    context: Any  # The sequence's own, once for each row of a step.
    width: int  # The rows in a step.
    identity: np.ndarray  # A flattened row of them.

    def terms(self, first: Array) -> Array:
        rows = _unflatten(_flat_rows(self.xs, first, self.width), self.xs, self.width)
        return self.term(rows, first + iota(self.width), self.context).ravel()

    def reduce(self, start: Array, stop: Array) -> Array:
        combine, width, features = self.monoid.combine, self.width, self.identity.size
        lanes = jnp.full(width * features, self.identity[0])
        if width == 1:
            return loops.for_range(start, stop, lambda i, x: combine(x, self.terms(i)), lanes)

        def step(progress: _Progress) -> _Progress:
            slot, lanes = progress
            first = jnp.minimum(slot, row_count(self.xs) - width)  # The last step moves back.
            end, lane = slot + jnp.minimum(stop - slot, width), iota(width * features)
            is_new = (lane >= (slot - first) * features) & (lane < (end - first) * features)
            terms = jnp.where(is_new, self.terms(first), self.identity[0])
            return _Progress(end, combine(lanes, terms))

        done = loops.while_loop(lambda x: x.slot < stop, step, _Progress(start, lanes))
        return reduce_pairwise(combine, list(done.result.reshape(width, features)))

    def sum_in_chunks(self, start: Array, stop: Array) -> Array:
        def add_chunk(progress: _Progress) -> _Progress:
            slot, total = progress
            end = slot + jnp.minimum(stop - slot, _STEPS_PER_CHUNK * self.width)
            return _Progress(end, total + self.reduce(slot, end).astype(total.dtype))

        zeros = jnp.zeros(self.identity.size, dtypes.double(self.identity.dtype))
        done = loops.while_loop(lambda x: x.slot < stop, add_chunk, _Progress(start, zeros))
        return done.result.astype(self.identity.dtype)


@platform.only_if(_applies)
def reduce(
    xs: Any, offsets: Array, term: Term, context: Any, *, monoid: Monoid, stored: bool
) -> Array:
    if not native.WIDE_LOOPS:
        xs = dtypes.widen(xs)  # jax 0.10 would do it again in every step.
    size, batch = row_count(xs), len(offsets) - 1
    like = jax.eval_shape(_term_type, xs, term, context)
    identity = np.full(like.size, monoid.identity(like.dtype), like.dtype)
    width = _rows_per_step(xs, batch, like)
    is_inexact_sum = monoid is ADD and dtypes.double(like.dtype) != like.dtype
    may_drift = is_inexact_sum and size > _STEPS_PER_CHUNK * width

    def next_sequence(i: Array, progress: _Progress) -> _Progress:
        start, results = progress
        # Clamped, so that no slot is read twice on invalid offsets.
        stop = lax.clamp(start, get_row(offsets, i + 1), np.int32(size))
        own = jax.tree.map(lambda x: jnp.tile(x, width), _flat_rows(context, i, 1))
        if width > 1 and like.size > 1:  # Fused into a step, the tiling would not be vectorized.
            own = lax.optimization_barrier(own)
        sequence = _Sequence(monoid, xs, term, _unflatten(own, context, width), width, identity)
        result = (sequence.sum_in_chunks if may_drift else sequence.reduce)(start, stop)
        return _Progress(stop, set_rows(results, result[None], i))

    with jax.enable_x64(True):
        init = _Progress(jnp.int32(0), jnp.zeros((batch, like.size), like.dtype))
        return loops.fori_loop(batch, next_sequence, init).result.reshape(batch, *like.shape[1:])
