"""The main workloads at realistic sizes and lengths, with the most that each may cost."""

import dataclasses
from collections.abc import Callable
from functools import partial

import numpy as np

import jaxseq as js
from tests.accelerators.gradients import with_gradient
from tests.records.shapes import array, params_of


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    fn: Callable
    args: tuple
    megabytes: float
    waits: int = 0
    flops: float = 0  # Of the products that the result needs.

    def __repr__(self):
        return self.name

    def with_gradient(self, factor, megabytes, waits):
        name = f"{self.name.partition(',')[0]}, with gradient"
        fn, args = with_gradient(self.fn, self.args)
        return Workload(name, fn, args, megabytes, waits, factor * self.flops)


def log_normal(count, capacity):
    """Lengths with a sigma of 0.8 that fill 95% of `capacity`."""
    lengths = np.random.default_rng(0).lognormal(0, 0.8, count)
    return np.round(lengths * 0.95 * capacity / lengths.sum()).astype(np.int64)


def batch(lengths, *shape, dtype="float32"):
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    return js.Ragged.unchecked(array(*shape, dtype=dtype), offsets)


def attention():
    lengths = log_normal(16, 32_768)
    documents = Workload(
        "attention on documents, 16 causal ones in 32,768 slots, 32 heads of 128, bfloat16",
        partial(js.attention, causal=True),
        (batch(lengths, 32_768, 32, 128, dtype="bfloat16"),) * 3,
        megabytes=58_000,
        waits=101,
        flops=2 * 32 * 128 * (lengths**2).sum(),
    )
    yield documents
    yield documents.with_gradient(3.5, megabytes=136_000, waits=298)

    def decoding(name, lengths, room, **limits):
        q = batch([1] * len(lengths), len(lengths), 32, 128, dtype="bfloat16")
        cache = batch(lengths, room, 8, 128, dtype="bfloat16")
        name, flops = f"decoding, {name}", 4 * 32 * 128 * sum(lengths)
        return Workload(name, js.attention, (q, cache, cache), flops=flops, **limits)

    name = "64 requests of 2048 keys, 32 heads of 128 in 8 groups, bfloat16"
    yield decoding(name, [2048] * 64, 2**17, megabytes=1830, waits=5)
    yield decoding("log-normal lengths", log_normal(64, 2**17), 2**17, megabytes=2280, waits=6)
    yield decoding("one request of 65,536 keys", [2**16], 2**16, megabytes=910, waits=3)

    lengths = log_normal(256, 7168)
    sentences = Workload(
        "attention on sentences, 256 in 7168 slots, 12 heads of 32",
        js.attention,
        (batch(lengths, 7168, 12, 32),) * 3,
        megabytes=1250,
        waits=13,
        flops=4 * 12 * 32 * (lengths**2).sum(),
    )
    yield sentences
    yield sentences.with_gradient(3.5, megabytes=3290, waits=26)


def products():
    lengths = log_normal(64, 65_536)
    experts = Workload(
        "matmul, 64 groups, 65536 x 2048 x 1024, bfloat16",
        js.matmul,
        (batch(lengths, 65_536, 2048, dtype="bfloat16"), array(64, 2048, 1024, dtype="bfloat16")),
        megabytes=3530,
        waits=7,
        flops=2 * 2048 * 1024 * lengths.sum(),
    )
    yield experts
    yield experts.with_gradient(3, megabytes=13_300, waits=31)


def others():
    scalars, rows = (log_normal(4096, size) for size in (2**20, 2**18))
    yield Workload("softmax, 1M scalars", js.softmax, (batch(scalars, 2**20),), 75)
    yield Workload("top-10, 1M scalars", partial(js.top_k, k=10), (batch(scalars, 2**20),), 71)
    yield Workload("sum, [262k, 128]", js.sum, (batch(rows, 2**18, 128),), 210)
    bags = array(100_000, 64), batch(rows, 2**18, dtype="int32")
    yield Workload("embedding bag, 262k ids, table [100k, 64]", js.embedding_bag, bags, 71)
    lengths = log_normal(256, 16_384)
    gru = Workload(
        "GRU, 256 sequences in 16,384 slots, I=128 H=256",
        js.gru,
        (params_of(js.GRUParams), batch(lengths, 16_384, 128)),
        megabytes=3300,
        waits=65,
        flops=2 * 3 * 256 * (128 + 256) * lengths.sum(),
    )
    yield gru
    yield gru.with_gradient(3, megabytes=10_900, waits=130)


WORKLOADS = [workload for family in (attention, products, others) for workload in family()]
