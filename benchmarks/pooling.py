"""Reductions, softmax and the embedding bag, with their gradients."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.baselines import obvious_ids, obvious_pool
from benchmarks.samples import normal
from benchmarks.workload import DEVICE, Case, Data, listed, tensor, workload

HEADLINE = ["log-normal"]


def torch_pools(data, mode):
    rows = torch.arange(len(data.values), device=DEVICE)
    return {
        "torch embedding_bag": lambda x: F.embedding_bag(rows, x, data.t_offsets[:-1], mode=mode),
        "torch segment_reduce": lambda x: torch.segment_reduce(x, mode, offsets=data.t_offsets),
    }


def with_gradient(fn):
    """The gradient of `fn(r)` for a cotangent, in the values of `r`."""
    return lambda r, g: jax.vjp(lambda v: fn(r.with_values(v)), r.values)[1](g)[0]


def torch_gradients(fns, x, cotangent):
    x, g = tensor(x, grad=True), tensor(cotangent)
    return {name: lambda fn=fn: torch.autograd.grad(fn(x), x, g)[0] for name, fn in fns.items()}


@workload("mean of 128 sentences [5120, 768]", listing="mean, a model's size", shapes=HEADLINE)
@workload("sum of narrow rows [1M, 8]", listing="sum, narrow rows", must=1.8, shapes=HEADLINE)
@workload("sum bf16 [262k, 128]", listing="sum", dtype=jnp.bfloat16, must=2.9, shapes=HEADLINE)
@workload("max [262k, 128]", listing="max", must=0.25)
@workload("sum [262k, 128]", listing="sum", must=1.4)
def pool(shape, listing, dtype=np.float32):
    (fn, size), mode = listed(listing), listing.partition(",")[0]
    data = Data(shape, *size, dtype=dtype)
    return Case(
        (data.r,),
        fn,
        lambda r: obvious_pool(r, mode),
        {name: lambda f=f: f(data.t_values) for name, f in torch_pools(data, mode).items()},
        bytes=data.values.nbytes,
        tolerance=2e-3 if dtype == np.float32 else 0.3,  # A peer sums in bfloat16.
    )


@workload("sum of short sequences, mean 6 [240k, 64]", must=1.0, shapes=HEADLINE)
def sum_short(shape):
    """`segment_sum` gets its ids for free."""
    fn, size = listed("sum, short sequences")
    data = Data(shape, *size)
    by_ids = jax.jit(partial(jax.ops.segment_sum, num_segments=size[0], indices_are_sorted=True))
    peers = {"segment_sum": partial(by_ids, data.r.values, obvious_ids(data.r))}
    peers |= {name: partial(f, data.t_values) for name, f in torch_pools(data, "sum").items()}
    return Case((data.r,), fn, lambda r: obvious_pool(r, "sum"), peers, data.values.nbytes)


@workload("sum of squares [262k, 128]", shapes=HEADLINE)
def sum_of_squares(shape):
    """The product must fuse with the sum."""
    fn, size = listed("sum")
    data = Data(shape, *size)
    x, pools = data.t_values, torch_pools(data, "sum")
    peers = {name: lambda f=f: f(x * x) for name, f in pools.items()}
    ours, obvious = lambda r: fn(r * r), lambda r: obvious_pool(r.with_values(r.values**2), "sum")
    return Case((data.r,), ours, obvious, peers, data.values.nbytes)


@workload("sum 4.2M scalars", must=1.2)
def sum_scalars(shape):
    fn, size = listed("sum, scalars")
    data = Data(shape, *size)
    peers = {
        "np.add.reduceat": lambda: np.add.reduceat(data.values, data.offsets[:-1]),
        "torch segment_reduce": lambda: torch.segment_reduce(
            data.t_values, "sum", offsets=data.t_offsets
        ),
    }
    return Case((data.r,), fn, lambda r: obvious_pool(r, "sum"), peers, data.values.nbytes)


@workload("max gradient [262k, 128]", mode="max", shapes=HEADLINE)
@workload("sum gradient [262k, 128]", mode="sum", shapes=HEADLINE)
def pool_gradient(shape, mode):
    fn, (batch, mean, width) = listed(mode)
    data, cotangent = Data(shape, batch, mean, width), np.abs(normal(batch, width))
    peers = torch_gradients(torch_pools(data, mode), data.values, cotangent)
    if mode == "sum":  # All that the backward pass has to do.
        g = tensor(cotangent)
        peers["torch index_select"] = lambda: g.index_select(0, data.t_ids())
    return Case(
        (data.r, jnp.asarray(cotangent)),
        with_gradient(fn),
        with_gradient(lambda r: obvious_pool(r, mode)),
        peers,
        bytes=data.values.nbytes * (1 if mode == "sum" else 2),
    )


@workload("embedding bag gradient", gradient=True, shapes=HEADLINE)
@workload("embedding bag, table [100k, 64]", must=3.0)
def embedding_bag(shape, gradient=False):
    ours, (batch, mean, rows, width) = listed("embedding_bag")
    data, table = Data(shape, batch, mean), normal(rows, width)
    ids = np.random.default_rng(2).integers(0, rows, batch * mean)
    t_ids, t_table, cotangent = tensor(ids), tensor(table), normal(batch, width)
    args, read = (jnp.asarray(table), data.r.with_values(ids)), len(ids) * table[0].nbytes

    def obvious(table, ids):
        return obvious_pool(ids.with_values(table[ids.values]), "sum")

    def bag(table):
        return F.embedding_bag(t_ids, table, data.t_offsets[:-1], mode="sum")

    def backward(fn):
        return lambda table, ids, g: jax.vjp(lambda t: fn(t, ids), table)[1](g)[0]

    if not gradient:
        peers = {"torch embedding_bag": lambda: bag(t_table)}
        return Case(args, ours, obvious, peers, read)
    peers = torch_gradients({"torch embedding_bag": bag}, table, cotangent)
    args = *args, jnp.asarray(cotangent)
    return Case(args, backward(ours), backward(obvious), peers, read + table.nbytes)


@workload("softmax gradient, 1M scalars", gradient=True, shapes=HEADLINE)
@workload("softmax, 1M scalars", must=1.0)
def softmax(shape, gradient=False):
    fn, size = listed("softmax")
    data = Data(shape, *size)

    def obvious(r):
        ids = obvious_ids(r)
        weights = jnp.exp(r.values - jax.lax.stop_gradient(obvious_pool(r, "max"))[ids])
        return weights / obvious_pool(r.with_values(weights), "sum")[ids]

    def in_torch(x):
        ids, offsets = data.t_ids(), data.t_offsets
        weights = torch.exp(x - torch.segment_reduce(x.detach(), "max", offsets=offsets)[ids])
        return weights / torch.segment_reduce(weights, "sum", offsets=offsets)[ids]

    def in_numpy():
        starts, x = data.offsets[:-1], data.values
        weights = np.exp(x - np.maximum.reduceat(x, starts).repeat(data.lengths))
        return weights / np.add.reduceat(weights, starts).repeat(data.lengths)

    def ours(r):
        return fn(r).values

    if not gradient:
        peers = {"torch segment_reduce": lambda: in_torch(data.t_values), "np reduceat": in_numpy}
        return Case((data.r,), ours, obvious, peers, 2 * data.values.nbytes)
    cotangent = normal(len(data.values), seed=3)
    peers = torch_gradients({"torch segment_reduce": in_torch}, data.values, cotangent)
    args = data.r, jnp.asarray(cotangent)
    return Case(args, with_gradient(ours), with_gradient(obvious), peers, 3 * data.values.nbytes)


@workload("cumsum, 1M scalars")
def cumsum(shape):
    fn, size = listed("cumsum")
    data = Data(shape, *size)

    # The baselines subtract from one global sum: fast, but one sequence leaks into the next.
    def obvious(r):
        total = jnp.cumsum(r.values)
        return total - jnp.pad(total, (1, 0))[r.offsets[:-1]][obvious_ids(r)]

    def in_torch():
        total = data.t_values.cumsum(0)
        return total - F.pad(total, (1, 0))[data.t_offsets[:-1]][data.t_ids()]

    def in_numpy():
        total, starts = data.values.cumsum(), data.offsets[:-1]
        return total - (total[starts] - data.values[starts]).repeat(data.lengths)

    peers = {"torch cumsum": in_torch, "np.cumsum": in_numpy}
    return Case((data.r,), lambda r: fn(r).values, obvious, peers, 2 * data.values.nbytes)
