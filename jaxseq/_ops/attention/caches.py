"""Checking the keys of `attention`, which have offsets or lie in pages."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks
from jaxseq._base.indexing import where_rows
from jaxseq._base.tracing.transforms import PyTree, jit
from jaxseq._core import levels as level_checks
from jaxseq._core import page_tables, unpacking
from jaxseq._core.concrete import host_lengths
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, repack, unpack_together
from jaxseq._core.roles import PerSequence, PerSlot
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.rearrange import pages
from jaxseq._ops.attention import xla


@op
def mark_overruns(
    out: Ragged, key_lengths: PerSequence[Array], capacities: PerSequence[Array], *, limit: int
) -> PerSlot[Array]:
    """NaN for each request that has outgrown its cache. Invalid offsets would spoil the others."""
    fits = (key_lengths >= 0) & (key_lengths <= jnp.minimum(capacities, limit))
    is_kept = offset_math.expand(fits, out.offsets, out.capacity)
    return where_rows(is_kept | ~offset_math.in_use(out.offsets, out.capacity), out.values, np.nan)


def _is_known_to_fit(lengths: Array, key_offsets: Array) -> bool:
    """False while either is traced. Raises for a length beyond its sequence's."""
    given, capacities = checks.concrete(lengths), host_lengths([key_offsets])
    if given is None or capacities is None:
        return False
    given = np.broadcast_to(given, capacities.shape)
    for at in np.flatnonzero(given > capacities):
        raise ValueError(
            f"key_lengths is {given[at]} for sequence {at}, but k has only {capacities[at]} keys "
            "there. Give the cache longer sequences, or stop when one is full."
        )
    return True


def unpack_with_data(
    batches: list[Ragged], names: str, data: PyTree
) -> tuple[list[Array], PyTree, Array]:
    """The values of `batches` and of the pytree `data`, and the offsets that all of them share."""
    for r, name in zip(batches, names, strict=True):
        unpacking.unpack_flat(r, name, "attention")
    leaves: dict[str, Any] = {}
    tree = jax.tree.structure(None)
    if data is not None:
        leaves, tree = unpacking.named_leaves(data, f"{names[0]}_data")
    values, (offsets,) = unpack_together([*batches, *leaves.values()], [*names, *leaves])
    return values[: len(batches)], jax.tree.unflatten(tree, values[len(batches) :]), offsets


_page_capacities = jit("pages", "page_size")(pages.capacities)


class Cache(NamedTuple):
    """The keys of a call, checked."""

    keys: xla.Keys
    like: xla.Keys  # Their shapes with one axis of slots, where a pool has two.
    places: Any  # The batch of k, or the page table.
    lengths: Array | None
    capacities: Array | None  # Each sequence's, unless `lengths` are known to fit.


def contiguous_cache(k: Any, v: Any, k_data: PyTree, key_lengths: Any, offsets: Array) -> Cache:
    (keys, values), data, key_offsets = unpack_with_data([k, v], "kv", k_data)
    level_checks.paired([offsets], [key_offsets], "q", "k")
    lengths, batch = None, repack(keys, [key_offsets])
    if key_lengths is not None:
        lengths, _ = unpacking.counts_per_sequence(key_lengths, [key_offsets], "key_lengths")
    fits = lengths is None or _is_known_to_fit(lengths, key_offsets)
    arrays = xla.Keys(keys, values, data)
    return Cache(arrays, arrays, batch, lengths, None if fits else batch.lengths)


def paged_cache(
    k: Any, v: Any, k_data: PyTree, key_lengths: Any, offsets: Array, page_table: Any
) -> Cache:
    if key_lengths is None:
        raise TypeError("page_table needs key_lengths, which say how many keys each sequence has.")
    data = None if k_data is None else unpacking.each_array(page_tables.as_pool, k_data, "k_data")
    pools = xla.Keys(page_tables.as_pool(k, "k"), page_tables.as_pool(v, "v"), data)
    if len(sizes := {x.shape[:2] for x in jax.tree.leaves(pools)}) > 1:
        raise ValueError(
            f"k, v and any k_data must have the same pages and page_size, got {sorted(sizes)}."
        )
    ((count, page_size),) = sizes
    table = page_tables.as_table(page_table, len(offsets) - 1, page_size)
    lengths, _ = unpacking.counts_per_sequence(key_lengths, [offsets], "key_lengths")
    fits = page_tables.is_known_to_fit(table, pools.k, 0, lengths, "key_lengths")
    slots = count * page_size
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct((slots, *x.shape[2:]), x.dtype), pools)
    capacities = None if fits else _page_capacities(table, count, page_size)
    return Cache(pools, like, table, lengths, capacities)
