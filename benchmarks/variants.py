"""What each CPU variant gains over the implementation that would run without it."""

import functools
import pkgutil
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxseq as js
from benchmarks import measure
from benchmarks.samples import normal
from benchmarks.usability import sample


def batch(*row, count=4096, total=2**20):
    return sample("log-normal", count, total, row)


def ids(size, count):
    return jnp.asarray(np.random.default_rng(0).integers(0, size, count))


def floats(*shape, dtype="float32"):
    return jnp.asarray(normal(*shape), dtype)


def gradient(fn):
    return jax.grad(lambda *args: (fn(*args) ** 2).sum())


def cases():
    """Each variant by its path in `jaxseq._kernels`, a realistic job, and the job's arguments."""
    scalars, rows = batch(), batch(64, total=2**17)
    bags, table = sample("log-normal", 4096, 2**17, None), floats(10_000, 64)
    text, grid, corner = batch(64, count=64, total=4096), floats(2048, 2048), jnp.array([9, 9])
    clips = batch(64, count=16, total=2**15)
    gru = js.GRUParams.init(jax.random.key(0), 64, 64)
    add = functools.partial(js.spread, mode="add")
    strides = {"dst_strides": (2048, 1), "src_strides": (2048, 1)}

    def running_maximum(x):
        return js.associative_scan(jnp.maximum, rows.with_values(x)).values

    def product(x):
        return js.prod(scalars.with_values(x))

    def weighted(weights):
        return js.embedding_bag(table, bags, weights=bags.with_values(weights))

    def copy_window(x, at):
        return js.strided_copy(x, x, (1024, 1024), dst_offset=at, **strides)

    def likelihood(transitions, r):
        return js.crf_log_likelihood(r, r.with_values(r.positions % 64), transitions)

    return {
        "offsets.cpu.cumsum": (lambda r: js.filter(r, r > 0), scalars),
        "offsets.cpu.segment_ids": (lambda r: r.segment_ids, scalars),
        "offsets.cpu.expand": (js.softmax, scalars),
        "sort.cpu.sort_with_indices": (
            functools.partial(js.group_by, num_sequences=999),
            scalars.values,
            ids(999, 2**20),
        ),
        "sort.cpu.segment_argsort": (js.sort, scalars),
        "scatter.cpu.gather": (js.gather, floats(100_000, 64), ids(100_000, 100_000)),
        "scatter.cpu.put_updates": (
            gradient(functools.partial(js.embedding_bag, mode="max")),
            table,
            bags,
        ),
        "scatter.cpu.add_unsorted": (add, table, rows.values, bags.values),
        "scatter.cpu.add_sorted": (lambda r: js.sum(r * r), batch(128, total=2**18)),
        "segment.serial.reduce": (js.sum, batch(8)),
        "segment.cpu.reduce_unrolled": (lambda r: js.sum(r * r), rows),
        "scan.cpu.cumsum": (js.cumsum, scalars),
        "scan.cpu.associative_scan": (gradient(running_maximum), rows.values[:, 0]),
        "scan.cpu.prefix_and_suffix_products": (gradient(product), scalars.values),
        "top_k.cpu.rows.top_k_indices": (lambda x: js.top_k(x, 50), floats(64, 50_000)),
        "top_k.cpu.sequences.top_k_slots": (lambda r: js.top_k(r, 10), scalars),
        "embedding.cpu.evaluate_in_chunks": (gradient(weighted), floats(2**17)),
        "strided.box.branch_on_cpu": (lambda x, at: js.crop(x, at, (1024, 1024)), grid, corner),
        "strided.cpu.write_in_place": (copy_window, grid, corner[0]),
        "convolution.cpu.spaced": (js.conv1d, clips, floats(7, 64, 64)),
        "convolution.cpu.in_cache_blocks": (
            functools.partial(js.conv1d, groups=64),
            text,
            floats(31, 1, 64),
        ),
        "recurrence.cpu.loop.run_packed": (js.gru, gru, text),
        "alignment.cpu.expectation": (gradient(likelihood), floats(64, 64), text),
        "alignment.edit_distance.rolled": (js.edit_distance, bags, js.reverse(bags)),
        "blockwise.loop.loop_on_cpu": (
            lambda r: js.attention(r, r, r),
            batch(8, 64, count=32, total=4096),
        ),
    }


def measure_all(pattern, runs):
    """By name: the milliseconds, and then the seconds to compile, with the variant and without."""
    found = {}
    for path, (fn, *args) in cases().items():
        if not pattern.search(f"variants {path}"):
            continue
        variant = pkgutil.resolve_name(f"jaxseq._kernels.{path}")
        calls, seconds = {}, []
        for name, change in [("with", {}), ("without", {"applies": lambda *_, **__: False})]:
            with mock.patch.dict(vars(variant), change):
                jax.clear_caches()
                calls[name], spent, _ = measure.compiled(fn, *args)
                seconds.append(spent)
        found[path] = [*measure.race(calls, runs).values(), *seconds]
    return found
