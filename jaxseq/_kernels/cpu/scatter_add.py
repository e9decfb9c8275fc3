"""Scatter-adds on CPU, where a sort costs thirty times as much as a scatter of scalars."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import dtypes, loops
from jaxseq._base.indexing import WIDE, any_set, put_rows, row_size, take_rows, where_rows, within
from jaxseq._kernels import distinct, offsets
from jaxseq._kernels.cpu.segment_reduce import add_grouped
from jaxseq._kernels.sorted_add import SAFE_TERMS
from jaxseq._kernels.terms import Terms

_TERMS_PER_BIN = 32
# XLA stores computed rows before it scatters or reduces them. Chunks of this size stay in cache.
_CHUNK_ELEMENTS = 2**16


def in_chunks(count: int, width: int, step: Any, result: Array) -> Array:
    """Runs `step(result, start, size)` over `count` rows of `width` elements."""
    size = max(_CHUNK_ELEMENTS // max(width, 1), 1)
    chunks, rest = divmod(count, size)
    if chunks < 16:
        chunks, rest = 0, count
    else:
        result = loops.repeat(chunks, lambda i, result: step(result, i * size, size), result)
    return step(result, chunks * size, rest) if rest else result


def put_terms(
    total: Array, index: Array, terms: Terms, *, how: str = "add", ordered: bool = False
) -> Array:
    def put(total: Array, start: Any, size: int) -> Array:
        at, each = jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, start, size), (index, terms.each)
        )
        return put_rows(total, at, terms.make(each).astype(total.dtype), how)

    if not jax.tree.leaves(terms.make) and terms.each.dtype == total.dtype:  # Nothing to compute.
        return put(total, 0, len(index))
    return in_chunks(len(index), row_size(total), put, total)


def _add_through_bins(total: Array, index: Array, terms: Terms, safe: int) -> Array:
    """Deals the terms of each "hot" row, which gets too many, among bins that sum as a tree."""
    counts = put_rows(jnp.zeros(len(total), jnp.int32), index, 1, "add")
    cold = jnp.where(take_rows(counts, index) > safe, -1, index)
    total = put_terms(total, cold, terms)

    def add_hot(total: Array) -> Array:
        # Tied to the carry, or XLA would hoist this work out of the loop and always do it.
        total, hits, rows = lax.optimization_barrier((total, counts, index))
        bins = where_rows(hits > safe, hits // _TERMS_PER_BIN)
        row_bins = where_rows(within(rows, len(total)), take_rows(bins, rows))
        size = len(index) // _TERMS_PER_BIN
        first_bin = offsets.count_before(bins)
        # Hashed, so that no periodic pattern of indices fills one bin.
        mixed = lax.iota(jnp.uint32, len(index)) * jnp.uint32(0x9E3779B1)
        mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(0x85EBCA6B)
        choice = lax.rem((mixed >> 1).astype(jnp.int32), jnp.maximum(row_bins, 1))
        target = jnp.where(row_bins > 0, take_rows(first_bin, rows) + choice, -1)
        empty = jnp.zeros((size, *total.shape[1:]), total.dtype)
        partials = put_terms(empty, target, terms)
        owner = offsets.segment_ids(first_bin, size)
        sums = add_grouped(empty, take_rows(first_bin, owner), partials)  # In the first bins.
        return put_rows(total, owner, sums, "add")

    return loops.update_if(any_set(counts > safe), add_hot, total)


def add_carefully(total: Array, index: Array, terms: Terms, *, safe: int = SAFE_TERMS) -> Array:
    if distinct.are_very_few(len(index), total):
        return distinct.on_written_rows(
            total, index, partial(add_carefully, terms=terms, safe=safe)
        )
    if row_size(total) >= WIDE:
        return _add_through_bins(total, index, terms, safe)
    with jax.enable_x64(True):  # Counting would cost more than adding.
        return put_terms(total.astype(jnp.float64), index, terms).astype(total.dtype)


def sums_of_rows(index: Array, terms: Terms, *, size: int) -> tuple[Array, Array]:
    rows, local = distinct.distinct(index, size)
    zeros = dtypes.widen(jnp.zeros_like(jax.eval_shape(terms.make, terms.each)))
    drifts = zeros.dtype == jnp.float32 and len(index) > SAFE_TERMS
    return rows, (add_carefully if drifts else put_terms)(zeros, local, terms)
