"""Everyday one-liners in a notebook, where every batch has a new size."""

import statistics
import time
from multiprocessing import get_context

import jax
import jax.numpy as jnp
import numpy as np

import jaxseq as js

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
