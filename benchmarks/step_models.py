"""Whole training steps, beside the best practice in plain JAX: length buckets, or packed rows.

A step is the loss and its gradient, on the same examples and weights. jaxseq's batch is 97% full.
Each loss is a sum over the examples, so the buckets' results add up to jaxseq's. This file
needs only jax, as `make device-check` runs it too.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxseq as js
from benchmarks.baselines import padded_attention, padded_scan
from benchmarks.samples import make_lengths, normal

FULL, HEADS = 0.97, 4


class Step(NamedTuple):
    """The peer takes a step on each of `batches`, and compiles once for each of their shapes."""

    peer: str
    params: Any
    ours: Callable  # The loss, of `params` and then `batch`.
    batch: list
    theirs: Callable
    batches: list


class Model(NamedTuple):
    title: str  # The fields of a size fill it in.
    must: float
    sizes: tuple[dict, ...]  # The largest is last.
    build: Callable[..., Step]


MODELS = {}


def step(title, must, *sizes):
    def register(build):
        MODELS[build.__name__] = Model(title, must, sizes, build)
        return build

    return register


def weights(shapes):
    """An array for each shape in a pytree of lists and dicts, scaled by its fan-in."""
    rng = np.random.default_rng(0)

    def draw(shape):
        return jnp.float32(rng.standard_normal(shape) / np.prod(shape[:-1] or [100]) ** 0.5)

    return jax.tree.map(draw, shapes, is_leaf=lambda x: isinstance(x, tuple))


def examples(values, lengths):
    return np.split(values, lengths.cumsum()[:-1])


def log_normal_examples(count, mean, *row, sigma):
    lengths = make_lengths("log-normal", count, count * mean, sigma=sigma)
    return examples(normal(count * mean, *row), lengths)


def packed(sequences):
    return js.from_list(sequences, capacity=round(sum(map(len, sequences)) / FULL))


def buckets(sequences, count):
    """Sorted by length into buckets of about equally many elements, each padded to its longest."""
    sequences = sorted(sequences, key=len)
    lengths = np.array(list(map(len, sequences)))
    owners = ((lengths.cumsum() - lengths / 2) / lengths.sum() * count).astype(int)
    groups = (js.from_list(sequences[i] for i in np.flatnonzero(owners == k)) for k in set(owners))
    return [(js.to_padded(r), r.lengths) for r in groups]


def is_real(x, lengths):
    return jnp.arange(x.shape[1]) < lengths[:, None]


def blocks(count, size):
    shapes = {"qkv": (size, 3 * size), "out": (size, size)}
    return [shapes | {"up": (size, 4 * size), "down": (4 * size, size)}] * count


def transformer(layers, x, attend, each=lambda fn, *xs: fn(*xs)):
    """`each` applies a function of slots: `js.map` for a `Ragged`, or else a plain call."""

    def project(layer, x):
        qkv = jax.nn.standardize(x) @ layer["qkv"]
        return jnp.unstack(qkv.reshape(*x.shape[:-1], 3, HEADS, -1), axis=-3)

    def feed_forward(layer, x, mixed):
        x += mixed.reshape(x.shape) @ layer["out"]
        return x + jax.nn.gelu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"]

    for layer in layers:
        mixed = attend(*each(functools.partial(project, layer), x))
        x = each(functools.partial(feed_forward, layer), x, mixed)
    return x


def encoder_loss(params, r):
    x = transformer(params["blocks"], r, js.attention, js.map)
    return jnp.square(js.mean(x) @ params["head"]).sum()


def padded_encoder_loss(params, x, lengths):
    real = is_real(x, lengths)
    x = transformer(params["blocks"], x, lambda *qkv: padded_attention(*qkv, real, False))
    return jnp.square(x.mean(1, where=real[..., None]) @ params["head"]).sum()


@step(
    "a transformer encoder on {count} sentences of mean 40, 2 layers, D={size}",
    0.8,
    {"count": 128, "size": 128},
    {"count": 256, "size": 256},
)
def encoder(count, size, mean=40):
    data = log_normal_examples(count, mean, size, sigma=0.8)
    params = weights({"blocks": blocks(2, size), "head": (size, 8)})
    return Step(
        "8 buckets", params, encoder_loss, [packed(data)], padded_encoder_loss, buckets(data, 8)
    )


def packed_rows(documents, width):
    """First-fit decreasing. Gives the ids, and the document of each, with 0 for padding."""
    rows = []
    for ids in sorted(documents, key=len, reverse=True):
        fits = [row for row in rows if sum(map(len, row)) + len(ids) <= width]
        fits[0].append(ids) if fits else rows.append([ids])
    segments = [np.repeat(np.arange(len(row)) + 1, list(map(len, row))) for row in rows]
    return [js.to_padded(js.from_list(x), width) for x in (map(np.concatenate, rows), segments)]


@step("a causal transformer on 24 documents of mean 250, 2 layers, D=256", 0.8, {})
def language_model(count=24, mean=250, size=256, vocabulary=1024, width=1024):
    lengths = np.minimum(make_lengths("log-normal", count, count * mean, sigma=0.8), width)
    data = examples(np.random.default_rng(0).integers(0, vocabulary, lengths.sum()), lengths)
    params = weights({"blocks": blocks(2, size), "table": (vocabulary, size)})

    def token_losses(params, x, targets):
        logits = x @ params["table"].T
        chosen = jnp.take_along_axis(logits, targets[..., None], -1)[..., 0]
        return jax.nn.logsumexp(logits, -1) - chosen

    def ours(params, ids):
        attend = functools.partial(js.attention, causal=True)
        x = transformer(params["blocks"], js.gather(params["table"], js.shift(ids)), attend, js.map)
        return js.map(functools.partial(token_losses, params), x, ids).sum()

    def theirs(params, ids, segments):
        mask = (segments[:, :, None] == segments[:, None])[:, None]
        attend = functools.partial(jax.nn.dot_product_attention, mask=mask, is_causal=True)
        follows = jnp.diff(segments, prepend=0) == 0
        x = params["table"][jnp.where(follows, jnp.roll(ids, 1, 1), 0)]
        x = transformer(params["blocks"], x, attend)
        return token_losses(params, x, ids).sum(where=segments > 0)

    return Step("packed rows", params, ours, [packed(data)], theirs, [packed_rows(data, width)])


@step(
    "a GRU on {count} sequences of mean 50, I={inputs} H={hidden}",
    0.8,
    {"count": 128, "inputs": 64, "hidden": 128},
    {"count": 256, "inputs": 128, "hidden": 256},
)
def recurrent(count, inputs, hidden, mean=50):
    data = log_normal_examples(count, mean, inputs, sigma=0.8)
    params = js.GRUParams.init(jax.random.key(0), inputs, hidden), weights((hidden, 8))

    def ours(params, r):
        return jnp.square(js.gru(params[0], r)[0] @ params[1]).sum()

    def theirs(params, x, lengths):
        return jnp.square(padded_scan(params[0], x, is_real(x, lengths))[0] @ params[1]).sum()

    return Step("4 buckets", params, ours, [packed(data)], theirs, buckets(data, 4))


@step(
    "a vocoder on {count} clips of mean 2500, 6 dilated convolutions, C={size}",
    1.15,
    {"count": 16, "size": 32},
    {"count": 8, "size": 64},
    {"count": 32, "size": 64},
)
def vocoder(count, size, mean=2500, taps=7, dilations=(1, 3, 5)):
    """HiFi-GAN's residual blocks."""
    data = log_normal_examples(count, mean, size, sigma=0.5)
    params = weights([[{"kernel": (taps, size, size), "bias": (size,)}] * 2] * len(dilations))

    def run(params, x, convolve):
        for (first, second), dilation in zip(params, dilations, strict=True):
            x += convolve(second, convolve(first, x, dilation), 1)
        return abs(x).sum()

    def ours(params, r):
        def convolve(layer, r, dilation):
            y = js.conv1d(r.map(jax.nn.leaky_relu), layer["kernel"], dilation=dilation)
            return y + layer["bias"]

        return run(params, r, convolve)

    def theirs(params, x, lengths):
        def convolve(layer, x, dilation):
            options = [1], "SAME", None, [dilation], ("NWC", "WIO", "NWC")
            y = lax.conv_general_dilated(jax.nn.leaky_relu(x), layer["kernel"], *options)
            return jnp.where(is_real(x, lengths)[..., None], y + layer["bias"], 0)

        return run(params, x, convolve)

    return Step("4 buckets", params, ours, [packed(data)], theirs, buckets(data, 4))


@step(
    "2-D subsampling and a transformer on {count} clips of mean 400 frames, C={channels} D={size}",
    1.05,
    {"count": 16, "channels": 32, "size": 128},
    {"count": 32, "channels": 64, "size": 256},
)
def speech_encoder(count, channels, size, mean=400, mels=80):
    data = log_normal_examples(count, mean, mels, 1, sigma=0.5)
    params = weights(
        {
            "kernels": [(3, 3, 1, channels), (3, 3, channels, channels)],
            "biases": [(channels,)] * 2,
            "project": (((mels - 1) // 2 - 1) // 2 * channels, size),
            "blocks": blocks(2, size),
            "head": (size, 8),
        }
    )

    def project(params, x):
        return x.reshape(*x.shape[:-2], -1) @ params["project"]

    def ours(params, r):
        for kernel, bias in zip(params["kernels"], params["biases"], strict=True):
            r = (js.conv2d(r, kernel, stride=2, padding="valid") + bias).map(jax.nn.relu)
        return encoder_loss(params, r.map(functools.partial(project, params)))

    def theirs(params, x, lengths):
        for kernel, bias in zip(params["kernels"], params["biases"], strict=True):
            options = (2, 2), "VALID", None, None, ("NHWC", "HWIO", "NHWC")
            x = jax.nn.relu(lax.conv_general_dilated(x, kernel, *options) + bias)
            lengths = (lengths - 1) // 2
        return padded_encoder_loss(params, project(params, x), lengths)

    return Step("4 buckets", params, ours, [packed(data)], theirs, buckets(data, 4))


def padded_linear_attention(q, k, v, log_decay, size=64):
    """Mamba-2's chunked algorithm on `[B, T, H, ...]`. Padding comes last, and so needs no mask."""
    length = q.shape[1]

    def chunks(x):
        x = jnp.pad(x, [(0, 0), (0, -length % size)] + [(0, 0)] * (x.ndim - 2))
        return jnp.moveaxis(x.reshape(len(x), -1, size, *x.shape[2:]), (1, 2), (0, 3))

    def advance(state, chunk):
        q, k, v, g = chunk  # [B, H, size, ...]
        decay = jnp.exp(jnp.where(jnp.tri(size, dtype=bool), g - g.mT, -jnp.inf))
        out = (q @ k.mT * decay) @ v + jnp.exp(g) * (q @ state)
        return jnp.exp(g[..., -1:, :]) * state + k.mT @ (decay[..., -1, :, None] * v), out

    zeros = jnp.zeros((len(q), *k.shape[2:], v.shape[3]))
    xs = (
        chunks(q * q.shape[3] ** -0.5),
        chunks(k),
        chunks(v),
        chunks(log_decay).cumsum(3)[..., None],
    )
    out = jnp.moveaxis(lax.scan(advance, zeros, xs)[1], (0, 3), (1, 2))
    return out.reshape(len(v), -1, *v.shape[2:])[:, :length]


@step("a gated linear attention layer on 24 documents of mean 260, D=256", 0.7, {})
def linear_layer(count=24, mean=260, size=256):
    data = log_normal_examples(count, mean, size, sigma=0.8)
    params = weights({"qkv": (size, 3 * size), "gate": (size, HEADS), "out": (size, size)})

    def project(params, x):
        qkv = (x @ params["qkv"]).reshape(*x.shape[:-1], 3, HEADS, -1)
        return *jnp.unstack(qkv, axis=-3), jax.nn.log_sigmoid(x @ params["gate"]) / 16

    def losses(params, mixed):
        return jnp.square(mixed.reshape(*mixed.shape[:-2], -1) @ params["out"]).sum(-1)

    def ours(params, r):
        *qkv, log_decay = js.map(functools.partial(project, params), r)
        mixed = js.linear_attention(*qkv, log_decay=log_decay)[1]
        return mixed.map(functools.partial(losses, params)).sum()

    def theirs(params, x, lengths):
        mixed = padded_linear_attention(*project(params, x))
        return losses(params, mixed).sum(where=is_real(x, lengths))

    return Step("padded chunks", params, ours, [packed(data)], theirs, buckets(data, 1))


@step("a GIN on 256 graphs of mean 30, 3 layers, D={size}", 1.0, {"size": 64}, {"size": 128})
def graph_network(size, count=256, mean=30, degree=4):
    """Both sides need a static size, so both have the same unused nodes and edges."""
    graphs, rng = log_normal_examples(count, mean, size, sigma=0.5), np.random.default_rng(0)
    nodes = packed(graphs)
    edges = packed([rng.integers(0, n, (degree * n, 2)) for n in map(len, graphs)])
    params = weights({"layers": [[(size, size)] * 2] * 3, "head": (size, 8)})

    def mlp(layer, x):
        return jax.nn.relu(jax.nn.relu(x @ layer[0] / degree) @ layer[1])

    def ours(params, nodes, edges):
        for layer in params["layers"]:
            nodes = js.spread(nodes, js.gather(nodes, edges[..., 0]), edges[..., 1], mode="add")
            nodes = nodes.map(functools.partial(mlp, layer))
        return jnp.square(js.sum(nodes) @ params["head"]).sum()

    def theirs(params, x, senders, receivers, graphs):
        for layer in params["layers"]:
            x = mlp(layer, x + jax.ops.segment_sum(x[senders], receivers, len(x)))
        pooled = jax.ops.segment_sum(x, graphs, count, indices_are_sorted=True)
        return jnp.square(pooled @ params["head"]).sum()

    # Indices count over the whole batch, and an unused edge joins unused nodes.
    numbered = edges.values + nodes.offsets[edges.segment_ids, None]
    batch = nodes.values, *numbered.T, nodes.segment_ids
    return Step("segment_sum", params, ours, [nodes, edges], theirs, [batch])
