"""What each of the CPU's own kernels is worth, beside the form that would run without it."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxseq as js
from benchmarks import measure
from benchmarks.usability import sample
from benchmarks.workload import normal
from jaxseq._kernels import edit_distance, table_rows, transitions
from jaxseq._kernels.cpu import (
    bag,
    box,
    convolution,
    gather_scatter,
    offsets,
    recurrence,
    scatter_add,
    segment_reduce,
    segment_scan,
    segment_top_k,
    sort,
    strided,
    top_k,
)


def batch(*row, count=4096, total=2**20):
    return sample("log-normal", count, total, row)


def ids(size, count):
    return jnp.asarray(np.random.default_rng(0).integers(0, size, count))


def floats(*shape, dtype="float32"):
    return jnp.asarray(normal(*shape), dtype)


def gradient(fn):
    return jax.grad(lambda *args: (fn(*args) ** 2).sum())


def cases():
    """Each variant, a job that uses it, and the job's arguments."""
    scalars, rows, small = batch(), batch(64, total=2**17), batch(count=8, total=60)
    bags, table = sample("log-normal", 4096, 2**17, None), floats(10_000, 64)
    text, grid, corner = batch(64, count=64, total=4096), floats(2048, 2048), jnp.array([9, 9, 0])
    add = functools.partial(js.spread, mode="add")
    strides = {"dst_strides": (2048, 1), "src_strides": (2048, 1)}

    def running_maximum(x):
        return js.associative_scan(jnp.maximum, rows.with_values(x)).values

    def weighted(weights):
        return js.embedding_bag(table, bags, weights=bags.with_values(weights))

    def merge(rows, terms):
        return table_rows.merge(rows, terms, 10**6)

    def likelihood(moves, r):
        return js.crf_log_likelihood(r, r.with_values(r.positions % 64), moves)

    return [
        (segment_reduce.by_walking, js.sum, scalars),
        (segment_reduce.by_columns, js.sum, rows),
        (segment_scan.running_sum, js.cumsum, scalars),
        (segment_scan.in_blocks_of_steps, gradient(running_maximum), rows.values[:, 0]),
        (
            segment_scan.products_both_ways,
            gradient(lambda x: js.prod(scalars.with_values(x))),
            scalars.values,
        ),
        (offsets.running_count, lambda r: js.filter(r, r > 0), scalars),
        (offsets.ids_by_filling, lambda r: r.segment_ids, scalars),
        (offsets.ids_by_comparing, lambda r: r.segment_ids, small),
        (offsets.expand, js.reverse, scalars),
        (
            sort.with_places,
            lambda x, keys: js.group_by(x, keys, 999),
            scalars.values,
            ids(999, 2**20),
        ),
        (sort.sorted_slots, js.sort, scalars),
        (sort.by_digits, lambda x: js.unique_ids(x, 10**6), ids(10**6, 20_000)),
        (top_k.best_of_rows, lambda x: js.top_k(x, 50), floats(64, 50_000)),
        (segment_top_k.best_slots, lambda r: js.top_k(r, 10), scalars),
        (gather_scatter.gather, js.gather, table, ids(10_000, 2**16)),
        (
            gather_scatter.from_large_table,
            lambda x, rows: js.gather(x, rows) ** 2 + 1,
            floats(2**20, 32),
            ids(2**20, 20_000),
        ),
        (
            scatter_add.put_terms,
            gradient(functools.partial(js.embedding_bag, mode="max")),
            table,
            bags,
        ),
        (scatter_add.add_carefully, add, table, rows.values, bags.values),
        (scatter_add.sums_of_rows, gradient(js.gather), floats(400_000, 8), ids(400_000, 20_000)),
        (bag.in_cache, gradient(weighted), floats(2**17)),
        (table_rows._distinct_if_needed, merge, jnp.arange(20_000), floats(20_000, 32)),
        (table_rows._add_if_needed, merge, jnp.arange(20_000), floats(20_000, 32)),
        (
            box.by_branching,
            lambda x, at: js.crop(x, at, (224, 224, 3)),
            floats(256, 256, 3),
            corner,
        ),
        (
            strided.write_in_place,
            lambda x, at: js.strided_copy(x, x, (1024, 1024), dst_offset=at, **strides),
            grid,
            corner[0],
        ),
        (convolution.block_by_block, js.conv1d, rows, floats(5, 64, 64)),
        (recurrence.in_wrapped_lanes, js.gru, js.GRUParams.init(jax.random.key(0), 64, 64), text),
        (transitions._tag_by_tag, gradient(likelihood), floats(64, 64), text),
        (edit_distance._rolled, js.edit_distance, bags, js.reverse(bags)),
    ]


def name_of(variant):
    return f"{variant.__module__.rpartition('.')[2]}.{variant.__name__.lstrip('_')}"


def measure_all(pattern, runs):
    """By name: the milliseconds, and then the seconds to compile, with the variant and without."""
    found = {}
    for variant, fn, *args in cases():
        if not pattern.search(f"variants {name_of(variant)}"):
            continue
        calls, seconds = {}, []
        for name, change in [("with", {}), ("without", {"applies": lambda *_, **__: False})]:
            with mock.patch.dict(vars(variant), change):
                jax.clear_caches()
                calls[name], spent, _ = measure.compiled(fn, *args)
                seconds.append(spent)
        found[name_of(variant)] = [*measure.race(calls, runs).values(), *seconds]
    return found
