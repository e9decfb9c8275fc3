"""Top-k and sorting."""

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxseq as js
from benchmarks.baselines import obvious_padded, obvious_sort
from benchmarks.samples import normal
from benchmarks.workload import DEVICE, Case, Data, listed, tensor, workload


def dense_top_k(kind, dtype):
    fn, (rows, size) = listed(f"top_k, {kind}")
    k = fn.keywords["k"]
    if dtype == "int32":
        x = np.random.default_rng(1).integers(-(2**31), 2**31, (rows, size), np.int32)
    else:
        x = normal(rows, size).astype(dtype)
    t = tensor(x)

    def in_numpy():
        chosen = np.take_along_axis(x, np.argpartition(x, size - k, axis=1)[:, size - k :], 1)
        return np.take_along_axis(chosen, np.argsort(chosen, axis=1)[:, ::-1], 1)

    def obvious(x):
        """On a CPU only float32 has a fast top-k, but it cannot hold every int32."""
        values, indices = jax.lax.top_k(x.astype(jnp.float32) if dtype == "float16" else x, k)
        return values.astype(dtype), indices

    peers = {"torch.topk": lambda: torch.topk(t, k).values, "np.argpartition": in_numpy}
    return Case((jnp.asarray(x),), fn, obvious, peers, x.nbytes, tolerance=0)


for name, kind, must in [
    ("top-50 [64, 50k]", "dense", 1.0),
    ("top-3 [70000, 5]", "short rows", 0.6),
    ("top-1024 [32, 128k]", "large k", 1.0),
]:
    for dtype in ["float32", "float16", "int32"]:
        workload(f"{name} {dtype}", must=must, shapes=None, kind=kind, dtype=dtype)(dense_top_k)


@workload("ragged top-10, 1M scalars", must=0.5)
def ragged_top_k(shape):
    fn, size = listed("top_k, ragged")
    data, k = Data(shape, *size), fn.keywords["k"]

    def ours(r):
        values, indices = fn(r)
        return js.to_padded(values, k, fill=-np.inf), indices

    def obvious(r):
        if data.paddable:
            return jax.lax.top_k(obvious_padded(r, data.longest, -np.inf)[0], k)
        return obvious_padded(r.with_values(obvious_sort(r, -1)), k, -np.inf)[0]

    def in_torch():
        padded = torch.full((size[0], data.longest), -np.inf, device=DEVICE)
        ids = data.t_ids()
        padded[ids, torch.arange(len(ids), device=DEVICE) - data.t_offsets[ids]] = data.t_values
        return torch.topk(padded, k).values

    def in_numpy():
        result = np.full((size[0], k), -np.inf, np.float32)
        for row, x in zip(result, data.pieces(), strict=True):
            chosen = x[x.argpartition(-k)[-k:]] if len(x) > k else x
            row[: len(chosen)] = chosen[chosen.argsort()[::-1]]
        return result

    peers = {"np.argpartition loop": in_numpy} | (
        {"torch pad + topk": in_torch} if data.paddable else {}
    )
    return Case((data.r,), ours, obvious, peers, data.values.nbytes, tolerance=0)


@workload("sort, 1M scalars", must=1.5)
def sort(shape):
    fn, size = listed("sort")
    data = Data(shape, *size)

    def in_torch():
        values, order = data.t_values.sort()
        return values[data.t_ids()[order].sort(stable=True).indices]

    peers = {
        "np.sort loop": lambda: np.concatenate(list(map(np.sort, data.pieces()))),
        "torch two sorts": in_torch,
    }
    ours = lambda r: fn(r).values  # noqa: E731
    return Case((data.r,), ours, obvious_sort, peers, 2 * data.values.nbytes, tolerance=0)
