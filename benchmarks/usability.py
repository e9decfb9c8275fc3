"""Costs beside raw speed: vmap, eager dispatch, growth with size, and the batcher."""

import itertools
import os
from multiprocessing import get_context
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa

import jaxseq as js
from benchmarks.measure import best_ms, compiled, compiled_cold, race
from benchmarks.samples import make_lengths, normal

SMALL = 4, 32  # Sequences and slots.


def ops():
    """Name, function, and the benchmark size: sequences, slots and trailing shape."""
    params = js.GRUParams.init(jax.random.key(0), 64, 64)
    table, kernel = jnp.asarray(normal(10_000, 64)), jnp.asarray(normal(16, 16) / 4)
    zeros = {count: jnp.zeros((count, 16)) for count in (SMALL[0], 256, 2560)}

    def gru_gradient(r):
        return jax.grad(lambda p: js.gru(p, r)[0].sum())(params)

    def scan(r):
        return js.scan(lambda h, x: (jnp.tanh(h @ kernel + x),) * 2, zeros[len(r)], r)

    rows, scalars = (4096, 2**18, (16,)), (4096, 2**20, ())
    return [
        ("sum", js.sum, rows),
        ("max", js.max, rows),
        ("var", js.var, rows),
        ("softmax", js.softmax, scalars),
        ("cumsum", js.cumsum, scalars),
        ("associative_scan", lambda r: js.associative_scan(jnp.maximum, r), scalars),
        ("map", lambda r: r.map(lambda x: jnp.tanh(x @ kernel)), rows),
        ("top_k", lambda r: js.top_k(r, 10), scalars),
        ("sort", js.sort, (1024, 2**18, ())),
        ("reverse", js.reverse, rows),
        ("slice", lambda r: js.slice(r, 1, length=50, clip=True), rows),
        ("embedding_bag", lambda r: js.embedding_bag(table, r), (4096, 2**18, None)),
        ("scan", scan, (256, 2**14, (16,))),
        ("gru", lambda r: js.gru(params, r), (32, 6400, (64,))),
        ("gru gradient", gru_gradient, (32, 6400, (64,))),
    ]


def sample(shape, count, total, row, seed=0):
    """A batch of floats or, if `row` is None, of ids."""
    ids = np.random.default_rng(seed).integers(0, 10_000, total)
    values = ids if row is None else normal(total, *row, seed=seed)
    return js.from_lengths(values, make_lengths(shape, count, total, seed))


def vmap_ratio(fn, count, total, row, copies=4):
    """The time under vmap over that of the same batches one by one."""
    singles = [sample("log-normal", count, total // copies, row, seed) for seed in range(copies)]
    one, stacked = jax.jit(fn), jax.tree.map(lambda *leaves: jnp.stack(leaves), *singles)
    times = race(
        {"vmap": compiled(jax.vmap(fn), stacked)[0], "loop": lambda: list(map(one, singles))}
    )
    return times["vmap"] / times["loop"]


def eager_overhead_us(fn, row):
    r, jitted = sample("log-normal", *SMALL, row), jax.jit(fn)
    times = race({"eager": lambda: fn(r), "jit": lambda: jitted(r)}, runs=10, repeats=200)
    return 1e3 * (times["eager"] - times["jit"])


def growth(index):
    """The time on ten times the data over the time on the benchmark size, with one giant."""
    _, fn, (count, total, row) = ops()[index]
    calls = {n: compiled(fn, sample("giant", count * n, total * n, row))[0] for n in (1, 10)}
    times = race(calls)
    return times[10] / times[1]


def run_ops(pattern):
    chosen = {i: op for i, op in enumerate(ops()) if pattern.search(f"usability {op[0]}")}
    if not chosen:
        return
    # glibc returns a buffer of over 32 MB to the system, so only the larger size pays page faults.
    keep_memory = {
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(2**40),
        "MALLOC_ARENA_MAX": "1",
    }
    with mock.patch.dict(os.environ, keep_memory), get_context("spawn").Pool(1) as process:
        without_faults = dict(zip(chosen, process.map(growth, chosen), strict=True))
    for index, (name, fn, size) in chosen.items():
        yield {
            "name": name,
            "compile_s": compiled_cold(fn, sample("log-normal", *size))[1],
            "vmap_ratio": vmap_ratio(fn, *size),
            "eager_overhead_us": None if "gradient" in name else eager_overhead_us(fn, size[2]),
            "growth_at_10x": growth(index),
            "growth_without_faults": without_faults[index],
        }


def batcher_rates():
    """Examples a second, each of about 16 tokens and a label."""
    lengths = make_lengths("log-normal", 50_000, 800_000)
    arrays = np.split(np.arange(lengths.sum(), dtype=np.int32), lengths.cumsum()[:-1])
    examples = [{"tokens": row, "label": i % 7} for i, row in enumerate(arrays)]
    table, rates = pa.Table.from_pylist(examples), {}
    sources = {"arrays": examples, "lists": table.to_pylist(), "an Arrow table": table}
    modes = {"": {}, ", 8 open": {"open_batches": 8}, ", 4 shards": {"num_shards": 4}}
    for (mode, more), (name, source) in itertools.product(modes.items(), sources.items()):
        options = {"capacity": {"tokens": 8192}, "num_sequences": 640, **more}

        def count(source=source, options=options):
            return sum(batch.mask.sum() for batch in js.batches(source, **options))

        assert count() == len(examples)
        rates[name + mode] = 1e3 * len(examples) / best_ms(count)
    return rates
