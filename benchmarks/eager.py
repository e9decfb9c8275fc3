"""Eager calls: one-liners in a notebook, where every batch has a new size, and repeated calls."""

import functools
import statistics
import time
from multiprocessing import get_context

import jax
import jax.numpy as jnp
import numpy as np

import jaxseq as js
from benchmarks.measure import race

ONE_LINERS = [
    js.sum,
    js.mean,
    js.max,
    js.argmax,
    js.std,
    js.softmax,
    js.cumsum,
    js.sort,
    js.reverse,
    lambda r: js.top_k(r, 3),
    lambda r: r[:, 1:],
    lambda r: r[r > 0],
    lambda r: r - js.broadcast(js.mean(r), r),
    lambda r: r.map(jnp.exp),
    js.to_padded,
]
MUSTS = {"the first batch": 3, "a new size": 0.1}


def seconds_for(count):
    rng = np.random.default_rng(count)
    r = js.from_list([rng.normal(size=n) for n in rng.poisson(8, count)])
    start = time.perf_counter()
    for fn in ONE_LINERS:
        jax.block_until_ready(fn(r))
    return time.perf_counter() - start


def session():
    first, *later = map(seconds_for, range(80, 100))
    return first, statistics.median(later)


def measure(runs):
    """Seconds for all one-liners on about 90 sequences of mean 8, and their target."""
    with get_context("spawn").Pool(1, maxtasksperchild=1) as pool:  # Each run starts afresh.
        sessions = [pool.apply(session) for _ in range(runs)]
    seconds = map(statistics.median, zip(*sessions, strict=True))
    return {name: (x, must) for (name, must), x in zip(MUSTS.items(), seconds, strict=True)}


def repeated_calls():
    """Name, function, and the batch's sequences, slots and trailing shape."""
    head = jnp.ones((256, 32_000))
    return [
        ("sum, 32 slots", js.sum, (4, 32, ())),
        ("r + 1, [300, 64]", lambda r: r + 1, (30, 300, (64,))),
        ("sort, 4100 slots", js.sort, (500, 4100, ())),
        ("map of exp, 32 slots", lambda r: r.map(jnp.exp), (4, 32, ())),
        ("gram, [200, 2048]", js.gram, (1, 200, (2048,))),
        ("to_padded, [16000, 64]", lambda r: js.to_padded(r, 4400), (4, 16_000, (64,))),
        ("softmax, [4000, 256]", js.softmax, (20, 4000, (256,))),
        ("knn, [4000, 3]", lambda r: js.knn(r, r, 8), (1, 4000, (3,))),
        ("map to 32,000 logits", lambda r: r.map(lambda x: x @ head), (8, 1100, (256,))),
    ]


def measure_repeated():
    """Milliseconds for each eager call, for the jitted one, and the target."""
    results, rng = {}, np.random.default_rng(0)
    for name, fn, (count, slots, row) in repeated_calls():
        lengths = rng.multinomial(slots, np.ones(count) / count)
        r = js.from_lengths(rng.standard_normal((slots, *row), np.float32), lengths)
        calls = {"eager": functools.partial(fn, r), "jit": functools.partial(jax.jit(fn), r)}
        ms = race(calls, runs=10)
        results[name] = ms["eager"], ms["jit"], max(1.5 * ms["jit"], ms["jit"] + 0.5)
    return results
