"""Nearest neighbors and per-sequence products, beside torch on each sequence."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxseq as js
from benchmarks.attention import SIGMA
from benchmarks.baselines import obvious_padded, unpadded
from benchmarks.samples import normal
from benchmarks.workload import SHAPES, Case, Data, listed, tensor, workload


@workload("knn k=16 B=32 mean 1000 D=3", must=1.2, key="knn")
@workload("knn k=16 B=32 mean 1000 D=64", must=1.2, key="knn, wide", shapes=SHAPES[:1])
def knn(shape, key):
    fn, (batch, mean, size) = listed(key)
    data = Data(shape, batch, mean, size, sigma=SIGMA)
    k, lengths = fn.keywords["k"], data.lengths.tolist()

    def in_torch():
        found = [
            torch.cdist(x, x).topk(min(k, len(x)), largest=False)
            for x in data.t_values.split(lengths)
        ]
        return torch.cat([values[:, -1] for values, _ in found]) ** 2

    def ours(r):
        values, indices = fn(r)
        last = jnp.where(indices.values >= 0, values.values, 0).max(1)
        return last, values, indices

    pairs = (data.lengths**2).sum()
    return Case((data.r,), ours, None, {"torch, each sequence": in_torch}, flops=2 * pairs * size)


@workload("knn k=16 B=8 mean 1000 D=256, ten clusters", must=2, shapes=SHAPES[:1])
def knn_in_clusters(shape, size=256):
    r = Data(shape, 8, 1000, size, sigma=SIGMA).r
    clustered = r.with_values(r.values + 30 * normal(10, size, seed=2)[np.arange(8000) % 10])

    def search(r):
        values, indices = js.knn(r, r, 16)
        return indices.values[:, 0], values, indices  # Each point is its own nearest.

    return Case(
        (clustered,), search, None, {"itself on one cluster": functools.partial(jax.jit(search), r)}
    )


@workload("gram B=64 mean 256 D=F=256", must=1.2, outer=True)
@workload("matmul B=64 mean 256 D=F=256", must=1.2, outer=False)
def products(shape, outer):
    fn, (batch, mean, size, *outputs) = listed("gram" if outer else "matmul")
    data = Data(shape, batch, mean, size, sigma=SIGMA)
    other = normal(batch * mean, size, seed=2) if outer else normal(batch, size, *outputs, seed=2)
    t_other, lengths = tensor(other), data.lengths.tolist()

    def in_torch():
        pieces = data.t_values.split(lengths)
        if outer:
            pairs = zip(pieces, t_other.split(lengths), strict=True)
            return torch.stack([a.T @ b for a, b in pairs])
        return torch.cat([x @ w for x, w in zip(pieces, t_other, strict=True)])

    def ours(r, other):
        return fn(r, r.with_values(other)) if outer else fn(r, other).values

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
        flops=2 * batch * mean * size * other.shape[-1],
    )
