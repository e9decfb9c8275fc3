"""The main workloads: what each calls, the shapes of its inputs, and its size for each use.

A size holds the arguments of the workload's `inputs`. It starts with the number of sequences and
their mean length, which counts the tail. Each use fills the shapes with its own random numbers.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

import jaxseq as js


class Workload(NamedTuple):
    fn: Callable
    inputs: Callable  # From a size to the abstract argument of `fn`, or a tuple of them.
    bench: tuple = ()  # `make bench` times it beside a peer. Stored results are for this size.
    check: tuple = ()  # `make device-check` runs it, with 4 times the sequences on an accelerator.
    h100: tuple = ()  # `make accelerators` estimates its cost, and holds it to limits.
    large: tuple = ()  # It is a `Large` case in the record of its op.

    def args(self, *size):
        args = self.inputs(*size)
        return args if isinstance(args, tuple) else (args,)


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def batch(count, *shape, dtype="float32"):
    return js.Ragged.unchecked(array(*shape, dtype=dtype), array(count + 1, dtype="int32"))


def ragged(count, mean, *row, dtype="float32", equal=False):
    """Its offsets are left to the use, unless the lengths are `equal`."""
    r = batch(count, count * mean, *row, dtype=dtype)
    return js.Ragged.unchecked(r.values, np.arange(count + 1, dtype="int32") * mean) if equal else r


def qkv(count, mean, heads, size, dtype="float32"):
    return (ragged(count, mean, heads, size, dtype=dtype),) * 3


def giant_among_tiny(count, giant, *row, dtype="float32"):
    """Sequences of 2, after one of length `giant`."""
    offsets = np.append(0, giant + 2 * np.arange(count + 1)).astype("int32")
    return (js.Ragged.unchecked(array(int(offsets[-1]), *row, dtype=dtype), offsets),) * 3


def cached(count, mean, heads, groups, size, dtype="float32", equal=False):
    cache = ragged(count, mean, groups, size, dtype=dtype, equal=equal)
    return ragged(count, 1, heads, size, dtype=dtype, equal=True), cache, cache


def paged(count, length, heads, groups, size, dtype="float32", page_size=16):
    """One query for each full cache, whose pages are shuffled."""
    width = length // page_size
    table = np.random.default_rng(0).permutation(count * width).reshape(count, width)
    pool = array(count * width, page_size, groups, size, dtype=dtype)
    q = ragged(count, 1, heads, size, dtype=dtype, equal=True)
    return q, pool, pool, np.full(count, length, "int32"), table.astype("int32")


def gated(count, mean, heads, size, dtype="float32"):
    return *qkv(count, mean, heads, size, dtype), ragged(count, mean, heads, dtype=dtype)


def experts(count, mean, inputs, outputs, dtype="float32"):
    return ragged(count, mean, inputs, dtype=dtype), array(count, inputs, outputs, dtype=dtype)


def filters(count, mean, *row, taps):
    return ragged(count, mean, *row), array(*taps, row[-1], row[-1])


def bags(count, mean, rows, width):
    return array(rows, width), ragged(count, mean, dtype="int32")


def tagged(count, mean, tags):
    return ragged(count, mean, tags), ragged(count, mean, dtype="int32"), array(tags, tags)


def layer(count, mean, inputs, hidden, cls=js.GRUParams):
    params = jax.eval_shape(lambda: cls.init(jax.random.key(0), inputs, hidden))
    return params, ragged(count, mean, inputs)


def through_pages(q, k, v, lengths, table):
    return js.attention(q, k, v, key_lengths=lengths, page_table=table)


def linear_attention(q, k, v, gate, delta):
    """Normal keys are scaled to a norm of about 1, which keeps the delta rule stable."""
    k, beta = k * k.shape[-1] ** -0.5, gate.map(jax.nn.sigmoid)
    return js.linear_attention(q, k, v, log_decay=-beta / 8, beta=beta if delta else None)[1]


def knn(r, k):
    return js.knn(r, r, k)


SCALARS = {"bench": (4096, 256), "check": (1024, 256), "large": (4096, 256)}
ROWS = {"bench": (4096, 64, 128), "check": (1024, 64, 128), "large": (4096, 64, 128)}
BAGS, TEXT = (4096, 64, 100_000, 64), (256, 64, 128, 256)
GROUPS, TAGS = (64, 256, 256), (256, 25, 17)
SHORT_TEXT, LONG_TEXT = (24, 260, 6, 64), (16, 2048, 16, 128, "bfloat16")
GROUPED_HEADS = 32, 8, 128, "bfloat16"

# A name is that of the op, and may go on after a comma.
WORKLOADS = {
    "attention, causal documents": Workload(
        partial(js.attention, causal=True),
        qkv,
        bench=(14, 480, 8, 64),
        check=(4, 1024, 8, 64),
        h100=(16, 2048, 32, 128, "bfloat16"),
        large=(16, 512, 8, 64),
    ),
    "attention, decoding equal lengths": Workload(
        js.attention, partial(cached, equal=True), h100=(64, 2048, *GROUPED_HEADS)
    ),
    "attention, decoding": Workload(
        js.attention, cached, check=(8, 512, 16, 4, 128), h100=(64, 2048, *GROUPED_HEADS)
    ),
    "attention, decoding one request": Workload(
        js.attention, partial(cached, equal=True), h100=(1, 65_536, *GROUPED_HEADS)
    ),
    "attention, decoding through pages": Workload(
        through_pages,
        paged,
        bench=(16, 2048, 8, 8, 64),
        check=(8, 512, 16, 4, 128),
        h100=(64, 2048, *GROUPED_HEADS),
        large=(16, 2048, 32, 2, 64),
    ),
    "attention, sentences": Workload(
        js.attention,
        qkv,
        bench=(230, 30, 12, 32),
        check=(128, 28, 12, 32),
        h100=(256, 28, 12, 32),
        large=(256, 28, 12, 32),
    ),
    "attention, one long among tiny": Workload(
        js.attention, giant_among_tiny, bench=(4000, 8000, 4, 32), h100=(4000, 8000, 4, 32)
    ),
    "attention, passages": Workload(js.attention, qkv, bench=(56, 140, 12, 64)),
    "attention, long": Workload(js.attention, qkv, bench=(3, 1500, 8, 64)),
    "linear_attention": Workload(
        partial(linear_attention, delta=False), gated, h100=LONG_TEXT, large=SHORT_TEXT
    ),
    "linear_attention, delta rule": Workload(
        partial(linear_attention, delta=True),
        gated,
        bench=SHORT_TEXT,
        check=(8, 260, 6, 64),
        h100=LONG_TEXT,
        large=SHORT_TEXT,
    ),
    "matmul": Workload(
        js.matmul,
        experts,
        bench=(64, 256, 256, 256),
        check=(16, 512, 256, 512),
        h100=(64, 1024, 2048, 1024, "bfloat16"),
        large=(64, 256, 256, 256),
    ),
    "gram": Workload(js.gram, lambda *size: (ragged(*size),) * 2, bench=GROUPS, large=GROUPS),
    "conv1d": Workload(js.conv1d, partial(filters, taps=[7]), check=(8, 1024, 64)),
    "conv2d": Workload(
        partial(js.conv2d, stride=2), partial(filters, taps=[3, 3]), check=(8, 128, 40, 32)
    ),
    "softmax": Workload(js.softmax, ragged, **SCALARS, h100=(4096, 256)),
    "cumsum": Workload(js.cumsum, ragged, **SCALARS),
    "sort": Workload(js.sort, ragged, **SCALARS),
    "top_k, ragged": Workload(partial(js.top_k, k=10), ragged, **SCALARS, h100=(4096, 256)),
    "top_k, dense": Workload(
        partial(js.top_k, k=50), array, bench=(64, 50_000), check=(16, 50_000), large=(64, 50_000)
    ),
    "top_k, short rows": Workload(partial(js.top_k, k=3), array, bench=(70_000, 5)),
    "top_k, large k": Workload(partial(js.top_k, k=1024), array, bench=(32, 128_000)),
    "sum": Workload(js.sum, ragged, **ROWS, h100=(4096, 64, 128)),
    "sum, scalars": Workload(js.sum, ragged, bench=(65_536, 64), large=(4096, 256)),
    "sum, narrow rows": Workload(js.sum, ragged, bench=(16_384, 64, 8)),
    "sum, short sequences": Workload(js.sum, ragged, bench=(40_000, 6, 64)),
    "mean, a model's size": Workload(js.mean, ragged, bench=(128, 40, 768)),
    "max": Workload(js.max, ragged, **ROWS),
    "reverse": Workload(js.reverse, ragged, bench=(4096, 64, 16), large=(4096, 64, 16)),
    "embedding_bag": Workload(
        js.embedding_bag, bags, bench=BAGS, check=(1024, 64, 100_000, 64), h100=BAGS, large=BAGS
    ),
    "gru": Workload(js.gru, layer, bench=(64, 40, 128, 128), check=(64, 40, 128, 128)),
    "gru, wide": Workload(js.gru, layer, bench=(256, 40, 128, 256), h100=TEXT, large=TEXT),
    "gru, long": Workload(js.gru, layer, bench=(32, 200, 64, 64)),
    "lstm": Workload(
        js.lstm, partial(layer, cls=js.LSTMParams), bench=(64, 40, 128, 128), large=TEXT
    ),
    "crf_log_likelihood": Workload(js.crf_log_likelihood, tagged, bench=TAGS, large=TAGS),
    "knn": Workload(
        partial(knn, k=16), ragged, bench=(32, 1000, 3), check=(8, 512, 3), large=(32, 1000, 3)
    ),
    "knn, wide": Workload(partial(knn, k=16), ragged, bench=(32, 1000, 64)),
}
