"""Ops that only move data."""

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxseq as js
from benchmarks.baselines import obvious_ids, obvious_padded
from benchmarks.samples import normal
from benchmarks.workload import DEVICE, SHAPES, Case, Data, listed, tensor, workload


@workload("reverse [262k, 16]")
def reverse(shape):
    fn, size = listed("reverse")
    data = Data(shape, *size)
    mirror = data.offsets[:-1] + data.offsets[1:] - 1
    t_mirror, total = tensor(mirror), len(data.values)

    def obvious(r):
        return r.values[
            (r.offsets[:-1] + r.offsets[1:] - 1)[obvious_ids(r)] - jnp.arange(r.capacity)
        ]

    def in_torch():
        return data.t_values.index_select(
            0, t_mirror[data.t_ids()] - torch.arange(total, device=DEVICE)
        )

    peers = {
        "torch index_select": in_torch,
        "np.take": lambda: data.values.take(mirror.repeat(data.lengths) - np.arange(total), 0),
    }
    ours = lambda r: fn(r).values  # noqa: E731
    return Case((data.r,), ours, obvious, peers, 2 * data.values.nbytes, tolerance=0)


@workload("to_padded [65k, 16], read once", shapes=SHAPES[:1], read=True)
@workload("to_padded [65k, 16], fill -1", shapes=SHAPES[:1], fill=-1.0)
@workload("to_padded [65k, 16]", shapes=SHAPES[:2])
def to_padded(shape, fill=0.0, read=False):
    """NumPy's zeros cost nothing until they are touched, which the other two cases do."""
    data = Data(shape, 1024, 64, 16)
    nested = torch.nested.nested_tensor_from_jagged(data.t_values, data.t_offsets)
    size = (1024, data.longest, 16)
    total = jax.jit(jnp.sum)  # A program of its own, so that the padded array is really stored.

    def in_numpy():
        padded = np.full(size, fill, np.float32) if fill else np.zeros(size, np.float32)
        padded[np.arange(data.longest) < data.lengths[:, None]] = data.values
        return padded

    def ours(r):
        return js.to_padded(r, data.longest, fill=fill)

    def obvious(r):
        return obvious_padded(r, data.longest, fill)[0]

    peers = {
        "torch to_padded_tensor": lambda: nested.to_padded_tensor(fill, size),
        "np mask": in_numpy,
    }
    moved = data.values.nbytes + 4 * int(np.prod(size)) * (1 + read)
    if not read:
        return Case((data.r,), ours, obvious, peers, moved, tolerance=0)
    peers = {name: lambda pad=pad: pad().sum()[None] for name, pad in peers.items()}
    whole, theirs = (lambda f=f: total(f(data.r))[None] for f in map(jax.jit, (ours, obvious)))
    return Case((data.r,), ours, obvious, peers, moved, whole=whole, whole_obvious=theirs)


@workload("gather 100k rows of [100k, 64]", shapes=None)
def gather():
    x, index = normal(100_000, 64), np.random.default_rng(2).integers(0, 100_000, 100_000)
    t, t_index = tensor(x), tensor(index)
    peers = {
        "torch index_select": lambda: t.index_select(0, t_index),
        "np.take": lambda: x.take(index, 0),
    }
    args = jnp.asarray(x), jnp.asarray(index)
    return Case(args, js.gather, lambda x, index: x[index], peers, 2 * x.nbytes, tolerance=0)


@workload("spread add, 1M scalars into 100k", shapes=None, mode="add", count=2**20, row=())
@workload("spread add, 50k rows into [100k, 64]", shapes=None, mode="add")
@workload("spread set, 50k rows into [100k, 64]", shapes=None, mode="set")
def spread(mode, count=50_000, row=(64,)):
    dst, src = normal(100_000, *row), normal(count, *row, seed=2)
    # The baselines promise nothing about colliding writes, so "set" gets none.
    index = np.random.default_rng(3).choice(len(dst), count, replace=mode == "add")
    t_dst, t_src, t_index = tensor(dst), tensor(src), tensor(index)
    method = "index_add" if mode == "add" else "index_copy"
    return Case(
        tuple(map(jnp.asarray, (dst, src, index))),
        lambda dst, src, index: js.spread(dst, src, index, mode=mode),
        lambda dst, src, index: getattr(dst.at[index], mode)(src),
        {f"torch {method}": lambda: getattr(t_dst, method)(0, t_index, t_src)},
        bytes=2 * dst.nbytes + src.nbytes,
    )


@workload("strided_copy [1024, 1024] in [2048, 2048]", must=1.0, shapes=None)
def strided_copy():
    dst, src, shape, strides = (
        normal(2048, 2048),
        normal(2048, 2048, seed=2),
        (1024, 1024),
        (2048, 1),
    )
    to, start = 100 * 2048 + 7, 300 * 2048 + 500
    t_dst, t_src = tensor(dst), tensor(src)

    def ours(dst, src, to, start):
        options = {"dst_strides": strides, "src_strides": strides}
        return js.strided_copy(dst, src, shape, dst_offset=to, src_offset=start, **options)

    def obvious(dst, src, to, start):
        places = jnp.arange(1024)[:, None] * 2048 + jnp.arange(1024)
        return dst.ravel().at[to + places].set(src.ravel()[start + places]).reshape(dst.shape)

    def in_torch():
        result = t_dst.clone()
        result.as_strided(shape, strides, to).copy_(t_src.as_strided(shape, strides, start))
        return result

    args = tuple(map(jnp.asarray, (dst, src, to, start)))
    return Case(args, ours, obvious, {"torch as_strided": in_torch}, 2 * dst.nbytes, tolerance=0)
