"""Checking a paged cache: its pools, and the page table."""

from typing import Any

import numpy as np
from jax import Array

from jaxseq._base import checks, coerce
from jaxseq._core.ragged import is_batch


def as_pool(x: Any, name: str) -> Array:
    """Returns `[pages, page_size, ...]`."""
    if is_batch(x):
        raise TypeError(
            f"With page_table, {name} must be a plain array [pages, page_size, ...], got a Ragged. "
            "Leave page_table out for a cache that has offsets."
        )
    pool = coerce.as_array(x, name)
    if pool.ndim < 2 or pool.shape[1] == 0:
        raise ValueError(
            f"With page_table, {name} must be [pages, page_size, ...] with a page_size of at least "
            f"1, got shape {pool.shape}."
        )
    checks.check_size(pool.shape[0] * pool.shape[1], f"pages * page_size of {name}")
    return pool


def as_table(table: Any, batch: int, page_size: int) -> Array:
    """Returns int32 `[B, P]`."""
    if is_batch(table):
        raise TypeError("page_table must be an array [B, P], got a Ragged. Use to_padded on it.")
    entries = coerce.as_indices(table, "page_table", ndim=2)
    if len(entries) != batch:
        raise ValueError(
            f"page_table must have a row for each of the {batch} sequences, got shape "
            f"{entries.shape}."
        )
    checks.check_size(entries.size, "The size of page_table")
    checks.check_size(entries.shape[1] * page_size, "P * page_size")
    return entries


def is_known_to_fit(table: Array, pool: Array, starts: Any, lengths: Any, what: str) -> bool:
    """Raises unless `lengths` positions from `starts` on have pages. False while any is traced."""
    first, counts = checks.concrete(starts), checks.concrete(lengths)
    if first is None or counts is None:
        return False
    (batch, width), (pages, page_size) = table.shape, pool.shape[:2]
    first, counts = (np.broadcast_to(x, batch).astype(np.int64) for x in (first, counts))
    ends = np.where(counts > 0, first + counts, 0)
    for at in np.flatnonzero(ends > width * page_size):
        raise ValueError(
            f"{what} of sequence {at} ends at position {ends[at]}, but a row of page_table holds "
            f"only {width} pages of {page_size}. Give the table more columns."
        )
    if (entries := checks.concrete(table)) is None:
        return False
    column = np.arange(width) * page_size
    is_used = (column + page_size > first[:, None]) & (column < ends[:, None])
    checks.check_range(entries[is_used], pages, "page_table", "Give each position in use a page.")
    return True
