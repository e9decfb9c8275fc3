"""Attention, nearest neighbours and per-sequence products, beside torch on each sequence."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

import jaxseq as js
from benchmarks.workload import (
    SHAPES,
    Case,
    Data,
    normal,
    obvious_ids,
    obvious_padded,
    tensor,
    workload,
)

SIGMA = 0.8
MAX_SCORES = 6e8  # A padded batch with more does not fit in memory with its gradient.


@dataclasses.dataclass
class Untimed:
    """A result that is put together only when it is checked."""

    assemble: Callable

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.assemble(), dtype)


def unpadded(x, r):
    ids = obvious_ids(r)
    return x[ids, jnp.arange(r.capacity) - r.offsets[ids]]


def padded_attention(q, k, v, real, causal):
    return jax.nn.dot_product_attention(q, k, v, mask=real[:, None, None], is_causal=causal)


def with_gradient(fn):
    """Makes `fn(qkv, *rest)` take a cotangent after `qkv`, and return the gradients."""
    return lambda qkv, cotangent, *rest: jax.vjp(lambda x: fn(x, *rest), qkv)[1](cotangent)[0]


def without_gradient(fn):
    return lambda qkv, _, *rest: [fn(qkv, *rest)]


def bucketed(data, arrays, run):
    """Pads to the next power of two and runs each bucket alone. The padding is not timed."""
    buckets = []
    for group, width in data.buckets():
        taken = [js.take(data.r.with_values(x), group) for x in arrays]
        (*qkv, cotangent), (real, *_) = zip(*(obvious_padded(r, width) for r in taken), strict=True)
        buckets.append((qkv, cotangent, real))
    order = np.concatenate([group for group, _ in data.buckets()]).argsort()

    def assemble(results):
        rows = [row for result in results for row in np.asarray(result[0])]
        return np.concatenate([rows[i][:n] for i, n in zip(order, data.lengths, strict=True)])

    def call():
        results = jax.block_until_ready([run(*bucket) for bucket in buckets])
        return Untimed(lambda: assemble(results))

    return call


def attention(shape, batch, mean, heads, size, causal, gradient):
    data = Data(shape, batch, batch * mean, heads, size, sigma=SIGMA)
    *qkv, cotangent = arrays = [jnp.asarray(normal(*data.values.shape, seed=i)) for i in range(4)]
    t_qkv, t_cotangent = [tensor(x, gradient) for x in qkv], tensor(cotangent)
    lengths, wrap = data.lengths.tolist(), with_gradient if gradient else without_gradient

    def in_torch():
        pieces = zip(*(x.transpose(0, 1)[None].split(lengths, 2) for x in t_qkv), strict=True)
        outs = [scaled_dot_product_attention(*piece, is_causal=causal) for piece in pieces]
        out = torch.cat([x[0].transpose(0, 1) for x in outs])
        return torch.autograd.grad(out, t_qkv, t_cotangent) if gradient else out

    def ours(qkv, r):
        return js.attention(*map(r.with_values, qkv), causal=causal).values

    def obvious(qkv, r):
        if shape == "equal":
            dense = (x.reshape(batch, mean, heads, size) for x in qkv)
            return jax.nn.dot_product_attention(*dense, is_causal=causal).reshape(r.values.shape)
        padded = [obvious_padded(r.with_values(x), data.longest) for x in qkv]
        return unpadded(padded_attention(*(x for x, _ in padded), padded[0][1], causal), r)

    def one_bucket(qkv, real):
        return padded_attention(*qkv, real, causal)

    pairs = (data.lengths**2).sum() / (2 if causal else 1)
    return Case(
        (qkv, cotangent, data.r),
        wrap(ours),
        wrap(obvious) if batch * heads * data.longest**2 <= MAX_SCORES else None,
        {"torch, each sequence": in_torch},
        flops=pairs * heads * size * (14 if gradient else 4),
        bucketed=bucketed(data, arrays, jax.jit(wrap(one_bucket))),
    )


for kind, batch, mean, heads, size, musts in [
    ("sentences", 256, 28, 12, 32, (1.0, 1.2)),
    ("passages", 64, 128, 12, 64, (2.0, 2.5)),
    ("causal", 16, 512, 8, 64, (1.8, 2.5)),
]:
    for gradient, must in zip([False, True], musts, strict=True):
        name = f"attention{' gradient' * gradient}, {kind} B={batch} mean {mean} {heads}x{size}"
        sizes = {"batch": batch, "mean": mean, "heads": heads, "size": size}
        options = {"causal": kind == "causal", "gradient": gradient, **sizes}
        workload(name, must=must, shapes=(*SHAPES, "equal"), **options)(attention)


@workload("knn k=16 B=32 mean 1000 D=3", size=3)
@workload("knn k=16 B=32 mean 1000 D=64", size=64, shapes=SHAPES[:1])
def knn(shape, size, k=16):
    data = Data(shape, 32, 32_000, size, sigma=SIGMA)
    lengths = data.lengths.tolist()

    def in_torch():
        found = [
            torch.cdist(x, x).topk(min(k, len(x)), largest=False)
            for x in data.t_values.split(lengths)
        ]
        return torch.cat([values[:, -1] for values, _ in found]) ** 2

    def ours(r):
        values, indices = js.knn(r, r, k)
        last = jnp.where(indices.values >= 0, values.values, 0).max(1)
        return last, values, indices

    pairs = (data.lengths**2).sum()
    return Case((data.r,), ours, None, {"torch, each sequence": in_torch}, flops=2 * pairs * size)


@workload("gram B=64 mean 256 D=F=256", outer=True)
@workload("matmul B=64 mean 256 D=F=256", outer=False)
def products(shape, outer, batch=64, mean=256, size=256):
    data = Data(shape, batch, batch * mean, size, sigma=SIGMA)
    other = normal(batch * mean, size, seed=2) if outer else normal(batch, size, size, seed=2)
    t_other, lengths = tensor(other), data.lengths.tolist()

    def in_torch():
        pieces = data.t_values.split(lengths)
        if outer:
            pairs = zip(pieces, t_other.split(lengths), strict=True)
            return torch.stack([a.T @ b for a, b in pairs])
        return torch.cat([x @ w for x, w in zip(pieces, t_other, strict=True)])

    def ours(r, other):
        return js.gram(r, r.with_values(other)) if outer else js.matmul(r, other).values

    def obvious(r, other):
        x, _ = obvious_padded(r, data.longest)
        if outer:
            return x.swapaxes(1, 2) @ obvious_padded(r.with_values(other), data.longest)[0]
        return unpadded(x @ other, r)

    return Case(
        (data.r, jnp.asarray(other)),
        ours,
        obvious,
        {"torch, each sequence": in_torch},
        flops=2 * batch * mean * size**2,
    )
