"""The main ops. Each builds its case from a factor for the size, which is 4 on an accelerator.

Lengths are log-normal, the first sequence is empty, and the tail is NaN.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

import jaxseq as js


@dataclasses.dataclass
class Case:
    fn: Callable  # Of `floats` and then `ints`.
    floats: list
    ints: list
    peers: tuple = ()  # Each takes torch and `ints`, and gives a function of `floats`.
    has_products: bool = False
    cudnn: Callable | None = None


def normal(*shape, seed=0, scale=1.0):
    """Numbers that bfloat16 holds exactly, so that one reference serves every dtype."""
    x = scale * np.random.default_rng(seed).standard_normal(shape, np.float32)
    return x.astype(jnp.bfloat16).astype(np.float32)


def offsets_of(count, capacity):
    lengths = np.random.default_rng(0).lognormal(0, 0.8, count - 1)
    ends = np.cumsum(lengths) / lengths.sum() * 0.97 * capacity
    return np.concatenate([[0, 0], ends]).astype(np.int32)


def values(offsets, *shape, **options):
    x = normal(*shape, **options)
    x[offsets[-1] :] = np.nan
    return x


def _lengths(offsets):
    return offsets.diff().tolist()


def _split(x, lengths):
    return x[: sum(lengths)].split(lengths)


def attention(count, capacity, heads, size, causal, factor, decoding=False):
    offsets = offsets_of(count * factor, capacity * factor)
    q_offsets = np.arange(len(offsets), dtype=np.int32) if decoding else offsets
    k, v = (values(offsets, capacity * factor, heads, size, seed=seed) for seed in (1, 2))
    q = values(q_offsets, *((len(q_offsets) - 1, 4 * heads) if decoding else k.shape[:2]), size)

    def ours(q, k, v, q_offsets, offsets, **options):
        batches = map(js.Ragged, (q, k, v), (q_offsets, offsets, offsets))
        return js.attention(*batches, causal=causal, **options).values

    def sdpa(torch, *qkv):
        heads_first = (x.transpose(1, 2) for x in qkv)
        fused = torch.nn.functional.scaled_dot_product_attention
        return fused(*heads_first, is_causal=causal, enable_gqa=decoding).transpose(1, 2)

    def each_sequence(torch, q_offsets, offsets):
        lengths = _lengths(q_offsets), _lengths(offsets), _lengths(offsets)

        def one(q, k, v):
            return sdpa(torch, q[None], k[None], v[None])[0] if len(k) else 0 * q

        return lambda *qkv: torch.cat(list(map(one, *map(_split, qkv, lengths))))

    def jagged(torch, q_offsets, offsets):
        offsets, lengths = offsets.unique(), [n for n in _lengths(offsets) if n]
        bounds = {"min_seqlen": min(lengths), "max_seqlen": max(lengths)}

        def nested(x):
            return torch.nested.nested_tensor_from_jagged(x[: sum(lengths)], offsets, **bounds)

        return lambda *qkv: sdpa(torch, *map(nested, qkv)).values()

    peers = (each_sequence,) if decoding else (each_sequence, jagged)
    longest = int(np.diff(offsets).max())
    cudnn = functools.partial(ours, implementation="cudnn", max_length=longest)
    return Case(ours, [q, k, v], [q_offsets, offsets], peers, True, cudnn)


def matmul(factor):
    offsets = offsets_of(16 * factor, 8192 * factor)

    def peer(torch, offsets):
        lengths = _lengths(offsets)
        return lambda x, w: torch.cat(list(map(torch.matmul, _split(x, lengths), w.unbind())))

    floats = [values(offsets, 8192 * factor, 256), normal(16 * factor, 256, 512, seed=1)]
    return Case(
        lambda x, w, offsets: js.matmul(js.Ragged(x, offsets), w).values,
        floats,
        [offsets],
        (peer,),
        True,
    )


def knn(factor):
    offsets = offsets_of(8 * factor, 4096 * factor)
    points = np.round(values(offsets, 4096 * factor, 3, scale=3))  # On a grid, so ties are exact.

    def ours(x, offsets):
        r = js.Ragged(x, offsets)
        return js.knn(r, r, 8).values.values

    return Case(ours, [points], [offsets])


def pooling(op, factor):
    offsets = offsets_of(1024 * factor, 2**16 * factor)

    def peer(torch, offsets):
        ids = torch.arange(offsets[-1], device=offsets.device)
        bag = torch.nn.functional.embedding_bag
        return lambda x: bag(ids, x, offsets[:-1], mode=op.__name__)

    x = values(offsets, 2**16 * factor, 128)
    return Case(lambda x, offsets: op(js.Ragged(x, offsets)), [x], [offsets], (peer,))


def embedding_bag(factor):
    offsets = offsets_of(1024 * factor, 2**16 * factor)
    ids = np.random.default_rng(0).zipf(1.1, 2**16 * factor) % 100_000

    def peer(torch, ids, offsets):
        bag = functools.partial(torch.nn.functional.embedding_bag, ids[: offsets[-1]])
        return lambda table: bag(table, offsets[:-1], mode="sum")

    def ours(table, ids, offsets):
        return js.embedding_bag(table, js.Ragged(ids, offsets))

    return Case(ours, [normal(100_000, 64)], [ids.astype(np.int32), offsets], (peer,))


def on_scalars(op, peers, factor):
    offsets = offsets_of(1024 * factor, 2**18 * factor)
    x = values(offsets, 2**18 * factor)
    return Case(lambda x, offsets: op(js.Ragged(x, offsets)), [x], [offsets], peers)


def torch_softmax(torch, offsets):
    ids = torch.repeat_interleave(offsets.diff())

    def softmax(x):
        x = x[: len(ids)].float()
        weights = (x - torch.segment_reduce(x.detach(), "max", offsets=offsets)[ids]).exp()
        return weights / torch.segment_reduce(weights, "sum", offsets=offsets)[ids]

    return softmax


def torch_sort(torch, offsets):
    ids = torch.repeat_interleave(offsets.diff())

    def sort(x):
        ordered, places = x[: len(ids)].sort()
        return ordered[ids[places].argsort(stable=True)]

    return sort


def top_k(factor):
    def peer(torch):
        return lambda x: x.topk(50).values

    return Case(lambda x: js.top_k(x, 50).values, [normal(16 * factor, 50_000)], [], (peer,))


def gru(factor):
    offsets = offsets_of(64 * factor, 2560 * factor)
    shapes = {"weight_ih": (384, 128), "weight_hh": (384, 128), "bias_ih": [384], "bias_hh": [384]}
    weights = [normal(*x, seed=i, scale=0.05) for i, x in enumerate(shapes.values(), 1)]
    names = [f"{name}_l0" for name in shapes]

    def ours(x, *others):
        params = js.GRUParams.from_torch(dict(zip(names, others[:-1], strict=True)))
        return js.gru(params, js.Ragged(x, others[-1]))[1].values

    def peer(torch, offsets):
        lengths, rnn = [n for n in _lengths(offsets) if n], torch.nn.utils.rnn
        slots = torch.arange(sum(lengths), device=offsets.device)
        order = rnn.pack_sequence(slots.split(lengths), enforce_sorted=False)
        layer, back = torch.nn.GRU(128, 128, device=offsets.device), order.data.argsort()

        def run(x, *weights):
            packed = rnn.PackedSequence(x[order.data], order.batch_sizes)
            params = dict(zip(names, weights, strict=True))
            return torch.func.functional_call(layer, params, (packed,))[0].data[back]

        return run

    return Case(ours, [values(offsets, 2560 * factor, 128), *weights], [offsets], (peer,), True)


CASES = {
    "attention, sentences": functools.partial(attention, 128, 3584, 12, 32, False),
    "attention, causal documents": functools.partial(attention, 4, 4096, 8, 64, True),
    "attention, decoding": functools.partial(attention, 8, 4096, 4, 128, False, decoding=True),
    "matmul": matmul,
    "sum": functools.partial(pooling, js.sum),
    "max": functools.partial(pooling, js.max),
    "embedding_bag": embedding_bag,
    "softmax": functools.partial(on_scalars, lambda r: js.softmax(r).values, (torch_softmax,)),
    "cumsum": functools.partial(on_scalars, lambda r: js.cumsum(r).values, ()),
    "sort": functools.partial(on_scalars, lambda r: js.sort(r).values, (torch_sort,)),
    "top_k, ragged": functools.partial(on_scalars, lambda r: js.top_k(r, 10).values.values, ()),
    "top_k, dense": top_k,
    "gru": gru,
    "knn": knn,
}
