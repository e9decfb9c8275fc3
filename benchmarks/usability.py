"""Costs beside raw speed: vmap, eager dispatch, growth with size, and the batcher."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxseq as js
from benchmarks.measure import best_ms, compiled, race
from benchmarks.workload import make_lengths, normal


def batch(shape, count, total, row, seed=0):
    return js.from_lengths(normal(total, *row, seed=seed), make_lengths(shape, count, total, seed))


def ops():
    """Name, function, and the benchmark size: sequences, slots and trailing shape."""
    params = js.GRUParams.init(jax.random.key(0), 64, 64)
    table = jnp.asarray(normal(10_000, 64))

    def gru_gradient(r):
        return jax.grad(lambda p: js.gru(p, r)[0].sum())(params)

    return [
        ("sum", js.sum, (4096, 2**18, (16,))),
        ("max", js.max, (4096, 2**18, (16,))),
        ("softmax", js.softmax, (4096, 2**20, ())),
        ("cumsum", js.cumsum, (4096, 2**20, ())),
        ("top_k", lambda r: js.top_k(r, 10), (4096, 2**20, ())),
        ("sort", js.sort, (1024, 2**18, ())),
        ("reverse", js.reverse, (4096, 2**18, (16,))),
        ("embedding_bag", lambda r: js.embedding_bag(table, r), (4096, 2**18, None)),
        ("gru", lambda r: js.gru(params, r), (32, 6400, (64,))),
        ("gru gradient", gru_gradient, (32, 6400, (64,))),
    ]


def sample(shape, count, total, row, seed=0):
    r = batch(shape, count, total, row or (), seed)
    if row is None:
        return r.with_values(np.random.default_rng(seed).integers(0, 10_000, total))
    return r


def vmap_ratio(fn, count, total, row, copies=4):
    """The time under vmap over that of the same batches one by one."""
    singles = [sample("log-normal", count, total // copies, row, seed) for seed in range(copies)]
    one, stacked = jax.jit(fn), jax.tree.map(lambda *leaves: jnp.stack(leaves), *singles)
    times = race(
        {"vmap": compiled(jax.vmap(fn), stacked)[0], "loop": lambda: list(map(one, singles))}
    )
    return times["vmap"] / times["loop"]


def eager_overhead_us(fn, row):
    r, jitted = sample("log-normal", 4, 32, row), jax.jit(fn)
    times = race({"eager": lambda: fn(r), "jit": lambda: jitted(r)}, rounds=3, repeats=200)
    return 1e3 * (times["eager"] - times["jit"])


def growth(fn, count, total, row):
    """The time on ten times the data over the time on the benchmark size, with one giant."""
    small, large = (
        best_ms(compiled(fn, sample("giant", count * n, total * n, row))[0]) for n in (1, 10)
    )
    return large / small


def run_ops(pattern):
    for name, fn, size in ops():
        if pattern.search(f"usability {name}"):
            yield {
                "name": name,
                "vmap_ratio": vmap_ratio(fn, *size),
                "eager_overhead_us": None if "gradient" in name else eager_overhead_us(fn, size[2]),
                "growth_at_10x": growth(fn, *size),
            }


def batcher_rates():
    """Examples a second, each of about 16 tokens and a label."""
    lengths = make_lengths("log-normal", 50_000, 800_000)
    arrays = np.split(np.arange(lengths.sum(), dtype=np.int32), lengths.cumsum()[:-1])
    rates = {}
    for name, rows, shards in [
        ("arrays", arrays, None),
        ("lists", [row.tolist() for row in arrays], None),
        ("arrays, 4 shards", arrays, 4),
    ]:
        examples = [{"tokens": row, "label": i % 7} for i, row in enumerate(rows)]
        options = {"capacity": {"tokens": 8192}, "num_sequences": 640, "num_shards": shards}

        def count(examples=examples, options=options):
            return sum(batch.mask.sum() for batch in js.batches(examples, **options))

        assert count() == len(examples)
        rates[name] = 1e3 * len(examples) / best_ms(count)
    return rates
