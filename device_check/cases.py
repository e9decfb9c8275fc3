"""Numbers for the workloads, and their peers in torch.

Lengths are log-normal, the first sequence is empty, and the tail is NaN.
"""

import dataclasses
import itertools
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxseq as js
from workloads import WORKLOADS

WITH_PRODUCTS = "attention", "linear_attention", "conv1d", "conv2d", "matmul", "gru"


@dataclasses.dataclass
class Case:
    fn: Callable  # Of `floats` and then `ints`.
    floats: list
    ints: list
    peers: list  # Each takes torch and `ints`, and gives a function of `floats`.
    has_products: bool
    fused: dict[str, Callable]  # `fn` by each fused kernel that takes this workload.


def offsets_of(r):
    if isinstance(r.offsets, np.ndarray):
        return r.offsets
    lengths = np.random.default_rng(0).lognormal(0, 0.8, len(r) - 1)
    ends = np.cumsum(lengths) / lengths.sum() * 0.97 * r.capacity
    return np.concatenate([[0, 0], ends]).astype(np.int32)


def numbers(op, shapes):
    """Floats are such as bfloat16 holds exactly, so that one reference serves every dtype."""
    seeds = itertools.count()

    def normal(x, scale=1.0):
        x = scale * np.random.default_rng(next(seeds)).standard_normal(x.shape, np.float32)
        return x.astype(jnp.bfloat16).astype(np.float32)

    def fill(x):
        if isinstance(x, np.ndarray):  # Lengths, or a page table.
            return x
        if not isinstance(x, js.Ragged):  # Large weights would saturate a recurrence.
            return jax.tree.map(partial(normal, scale=0.05 if op == "gru" else 1.0), x)
        offsets = offsets_of(x)
        if x.dtype == np.int32:  # Rows of the table that comes first.
            ids = np.random.default_rng(0).zipf(1.1, x.capacity) % len(shapes[0])
            return js.Ragged.unchecked(ids.astype(np.int32), offsets)
        # Points are on a grid, so that ties are exact.
        values = np.round(normal(x.values, 3)) if op == "knn" else normal(x.values)
        values[offsets[-1] :] = np.nan
        return js.Ragged.unchecked(values, offsets)

    return list(map(fill, shapes))


def build(name, factor):
    """The workload on `factor` times its number of sequences."""
    workload, op = WORKLOADS[name], name.partition(",")[0]
    count, *size = workload.check
    leaves, tree = jax.tree.flatten(numbers(op, workload.args(factor * count, *size)))
    order = np.argsort([x.dtype != np.float32 for x in leaves], stable=True)
    floats, ints = ([x for x in leaves if x.dtype == dtype] for dtype in (np.float32, np.int32))

    def fn(*arrays, **options):
        """The largest array of floats in the result."""
        args = tree.unflatten(arrays[i] for i in order.argsort())
        # The constructor's check of the offsets should run on the device too.
        args = [js.Ragged(x.values, x.offsets) if isinstance(x, js.Ragged) else x for x in args]
        results = jax.tree.leaves(workload.fn(*args, **options))
        return max((x for x in results if jnp.issubdtype(x.dtype, jnp.floating)), key=np.size)

    fused = {}
    if workload.fn is js.attention or name == "attention, causal documents":
        longest = int(np.diff(ints[-1]).max())
        kernels = ["cudnn"] if "decoding" in name else ["cudnn", "splash"]
        fused = {x: partial(fn, implementation=x, max_length=longest) for x in kernels}
    return Case(fn, floats, ints, PEERS.get(name, []), op in WITH_PRODUCTS, fused)


def _lengths(offsets):
    return offsets.diff().tolist()


def _split(x, lengths):
    return x[: sum(lengths)].split(lengths)


def _sdpa(torch, *qkv, **options):
    heads_first = (x.transpose(1, 2) for x in qkv)
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, **options).transpose(1, 2)


def each_sequence(torch, *offsets, **options):
    lengths = list(map(_lengths, offsets))

    def one(q, k, v):
        return _sdpa(torch, q[None], k[None], v[None], **options)[0] if len(k) else 0 * q

    return lambda *qkv: torch.cat(list(map(one, *map(_split, qkv, lengths))))


def jagged(torch, offsets, *_, **options):
    offsets, lengths = offsets.unique(), [n for n in _lengths(offsets) if n]
    bounds = {"min_seqlen": min(lengths), "max_seqlen": max(lengths)}

    def nested(x):
        return torch.nested.nested_tensor_from_jagged(x[: sum(lengths)], offsets, **bounds)

    return lambda *qkv: _sdpa(torch, *map(nested, qkv), **options).values()


def matmul(torch, offsets):
    lengths = _lengths(offsets)
    return lambda x, w: torch.cat(list(map(torch.matmul, _split(x, lengths), w.unbind())))


def embedding_bag(torch, ids, offsets, mode="sum"):
    bag = partial(torch.nn.functional.embedding_bag, ids[: offsets[-1]])
    return lambda table: bag(table, offsets[:-1], mode=mode)


def pool(torch, offsets, mode):
    return embedding_bag(torch, torch.arange(offsets[-1], device=offsets.device), offsets, mode)


def softmax(torch, offsets):
    ids = torch.repeat_interleave(offsets.diff())

    def run(x):
        x = x[: len(ids)].float()
        weights = (x - torch.segment_reduce(x.detach(), "max", offsets=offsets)[ids]).exp()
        return weights / torch.segment_reduce(weights, "sum", offsets=offsets)[ids]

    return run


def sort(torch, offsets):
    ids = torch.repeat_interleave(offsets.diff())

    def run(x):
        ordered, places = x[: len(ids)].sort()
        return ordered[ids[places].argsort(stable=True)]

    return run


def gru(torch, offsets):
    lengths, rnn = [n for n in _lengths(offsets) if n], torch.nn.utils.rnn
    slots = torch.arange(sum(lengths), device=offsets.device)
    order = rnn.pack_sequence(slots.split(lengths), enforce_sorted=False)
    layer = torch.nn.GRU(*WORKLOADS["gru"].check[2:], device=offsets.device)
    names, back = list(layer.state_dict()), order.data.argsort()
    # The gates are z, r, n here, and r, z, n in torch.
    gates = torch.arange(3 * layer.hidden_size).view(3, -1)[[1, 0, 2]].ravel().to(offsets.device)

    def run(*floats):
        *weights, x = floats
        params = {
            name: w.t().index_select(0, gates) for name, w in zip(names, weights, strict=True)
        }
        packed = rnn.PackedSequence(x[order.data], order.batch_sizes)
        return torch.func.functional_call(layer, params, (packed,))[0].data[back]

    return run


PEERS = {
    "attention, causal documents": [partial(f, is_causal=True) for f in (each_sequence, jagged)],
    "attention, decoding": [partial(each_sequence, enable_gqa=True)],
    "attention, sentences": [each_sequence, jagged],
    "matmul": [matmul],
    "softmax": [softmax],
    "sort": [sort],
    "top_k, dense": [lambda torch: lambda x: x.topk(**WORKLOADS["top_k, dense"].fn.keywords)[0]],
    "sum": [partial(pool, mode="sum")],
    "max": [partial(pool, mode="max")],
    "embedding_bag": [embedding_bag],
    "gru": [gru],
}
CASES = {name: partial(build, name) for name, workload in WORKLOADS.items() if workload.check}
