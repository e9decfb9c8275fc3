"""Segmented reductions on CPU, as the loop that one would write in C.

    for each chunk of each sequence:    # Only a sum of floats has more than one.
        for each step:                  # A row, or enough narrow ones to fill a SIMD vector.
            partial ⊕= terms
        total ⊕= partial                # In float64, so that a long sum does not drift.

XLA compiles the whole nest to one native function. That runs on one core and reads its operand
from memory, where the tiles of `cpu` run on all cores and fuse with what computes theirs.
"""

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

# LLVM unrolls a narrower vector, and with a wider one jax 0.10 does not compile the nest whole.
_VECTOR_BYTES = 128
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
    if like.size > native.NARROW_ROW:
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


class _Step(NamedTuple):
    """How the inner loop reads a sequence."""

    monoid: Monoid
    xs: Any
    term: Term
    width: int  # Its rows.
    like: Any  # One slot's term.
    dtype: np.dtype  # Of the partial result.

    def terms(self, first: Array, context: Any) -> Array:
        rows = _unflatten(_flat_rows(self.xs, first, self.width), self.xs, self.width)
        return self.term(rows, first + iota(self.width), context).ravel().astype(self.dtype)

    def reduce(self, start: Array, stop: Array, context: Any) -> Array:
        """The slots from `start` to `stop`, as one flattened row."""
        combine, width, features = self.monoid.combine, self.width, self.like.size
        identity = np.asarray(self.monoid.identity(self.dtype), self.dtype)
        lanes = jnp.full(width * features, identity)
        if width == 1:
            return loops.for_range(
                start, stop, lambda i, lanes: combine(lanes, self.terms(i, context)), lanes
            )

        def step(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            slot, lanes = carry
            first = jnp.minimum(slot, row_count(self.xs) - width)  # The last step moves back.
            end, lane = slot + jnp.minimum(stop - slot, width), iota(width * features)
            is_new = (lane >= (slot - first) * features) & (lane < (end - first) * features)
            return end, combine(lanes, jnp.where(is_new, self.terms(first, context), identity))

        _, lanes = loops.while_loop(lambda carry: carry[0] < stop, step, (start, lanes))
        return reduce_pairwise(combine, list(lanes.reshape(width, features)))


class _Progress(NamedTuple):
    """Where the next chunk starts, and what has been reduced so far."""

    sequence: Array
    slot: Array
    total: Array | None  # Of the sequence's earlier chunks.
    results: Array


@platform.only_if(_applies)
def reduce(
    xs: Any, offsets: Array, term: Term, context: Any, *, monoid: Monoid, stored: bool
) -> Array:
    if not native.WIDE_LOOPS:
        xs = dtypes.widen(xs)  # jax 0.10 would do it again in every step.
    size, batch = row_count(xs), len(offsets) - 1
    like = jax.eval_shape(_term_type, xs, term, context)
    width = _rows_per_step(xs, batch, like)
    exact = dtypes.double(like.dtype) if monoid is ADD else like.dtype
    is_scalar_code = width == 1 and like.size <= native.NARROW_ROW  # There float64 costs nothing.
    step = _Step(monoid, xs, term, width, like, exact if is_scalar_code else like.dtype)
    copies, chunk = width if like.size > 1 else 1, _STEPS_PER_CHUNK * width
    may_drift = step.dtype != exact and size > chunk

    def next_chunk(progress: _Progress) -> _Progress:
        sequence, start, total, results = progress
        # Clamped, so that the loop ends on invalid offsets too.
        end = lax.clamp(start, get_row(offsets, sequence + 1), np.int32(size))
        stop = start + jnp.minimum(end - start, chunk) if may_drift else end
        own = _flat_rows(context, sequence, 1)
        if copies > 1:  # Broadcast within a step, a row would not be vectorized.
            own = lax.optimization_barrier(jax.tree.map(lambda x: jnp.tile(x, copies), own))
        result = step.reduce(start, stop, _unflatten(own, context, copies))
        if total is not None:
            is_first = start == get_row(offsets, sequence)
            result = total = jnp.where(is_first, 0, total) + result.astype(total.dtype)
        results = set_rows(results, result.astype(like.dtype)[None], sequence)
        return _Progress(sequence + (stop == end).astype(jnp.int32), stop, total, results)

    with jax.enable_x64(True):
        total = jnp.zeros(like.size, exact) if may_drift else None
        init = _Progress(
            jnp.int32(0), jnp.int32(0), total, jnp.zeros((batch, like.size), like.dtype)
        )
        done = loops.while_loop(lambda progress: progress.sequence < batch, next_chunk, init)
        return done.results.reshape(batch, *like.shape[1:])
