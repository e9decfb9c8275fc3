"""Convolutions, beside a dense one over as many slots, which lets sequences run into each other."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

import jaxseq as js
from benchmarks.baselines import dense_conv
from benchmarks.measure import compiled
from benchmarks.samples import make_lengths, normal
from benchmarks.workload import Case, Data, tensor, workload

FRONT_END = [(10, 1, 5), *[(3, 512, 2)] * 4, *[(2, 512, 2)] * 2]  # Taps, inputs and stride.
HOP = 320  # The product of those strides.


def kernel(taps, inputs, outputs):
    return jnp.asarray(normal(taps, inputs, outputs) / (taps * inputs) ** 0.5)


def beside_dense(args, ours, theirs, shared, flops):
    """Only some rows agree: `shared` lists them in our result and in theirs."""
    plain = theirs, *args
    peers = {"dense lax conv": compiled(*plain)[0]}
    return Case(args, ours, None, peers, flops=flops, shared_rows=shared, plain_programs=[plain])


@workload("conv1d, wav2vec2's front end on 8 clips of 3 s", shapes=["log-normal"])
def front_end(shape):
    hops = make_lengths(shape, 8, 8 * 150, sigma=0.5)
    r = js.from_lengths(normal(hops.sum() * HOP, 1), hops * HOP)
    kernels = [kernel(taps, inputs, 512) for taps, inputs, _ in FRONT_END]

    def ours(r, kernels):
        for weights, (*_, stride) in zip(kernels, FRONT_END, strict=True):
            r = js.conv1d(r, weights, stride=stride, padding="valid").map(jax.nn.gelu)
        return r.values

    def theirs(r, kernels):
        x = r.values
        for weights, (*_, stride) in zip(kernels, FRONT_END, strict=True):
            x = jax.nn.gelu(dense_conv(x, weights, stride))
        return x

    inside = np.delete(np.arange(hops.sum()), hops.cumsum() - 1)  # A clip loses its last frame.
    frames = r.capacity / np.cumprod([stride for *_, stride in FRONT_END])
    flops = 2 * frames @ [weights.size for weights in kernels]
    return beside_dense((r, kernels), ours, theirs, (np.arange(len(inside)), inside), flops)


def one_layer(shape, size, taps, padding, gradient, stride=1, dilation=1):
    """`size` is the sequences, their mean length and a row. The dense batch has equal lengths."""
    data, axes = Data(shape, *size, sigma=0.5), len(taps)
    weights = kernel(np.prod(taps), size[-1], size[-1]).reshape(*taps, size[-1], size[-1])

    def ours(x, weights, r):
        convolve = js.conv1d if axes == 1 else js.conv2d
        options = {"stride": stride, "dilation": dilation, "padding": padding}
        return convolve(r.with_values(x), weights, **options).values

    def theirs(x, weights, r):
        layout = ("NWC", "WIO", "NWC") if axes == 1 else ("NHWC", "HWIO", "NHWC")
        options = [stride] * axes, [(padding, padding)] * axes, None, [dilation] * axes, layout
        y = lax.conv_general_dilated(x.reshape(size), weights, *options)
        return y.reshape(-1, *y.shape[2:])

    def job(fn):
        return jax.grad(lambda *args: jnp.square(fn(*args)).sum(), (0, 1)) if gradient else fn

    first = slice(min(data.lengths[0], size[1]) // 3)
    flops = 2 * data.values.size * weights[..., 0, :].size / stride**axes * (1 + 2 * gradient)
    args = data.r.values, weights, data.r
    return beside_dense(args, job(ours), job(theirs), (first, first), flops)


for name, musts, *case, options in [
    ("conv1d{}, K=7 dilation 3", (1.2, 1.2), (8, 4000, 64), (7,), 9, {"dilation": 3}),
    ("conv1d{}, K=3 on sentences", (1.25, 1.25), (256, 30, 128), (3,), 1, {}),
    ("conv1d{}, K=3 stride 2", (1.25, 1.25), (8, 1600, 256), (3,), 0, {"stride": 2}),
    ("conv2d{}, 3x3 stride 2", (1.6, 1.3), (6, 200, 39, 32), (3, 3), 0, {"stride": 2}),
]:
    count, mean, *row = case[0]
    options |= dict(zip(["size", "taps", "padding"], case, strict=True))
    for gradient, must in enumerate(musts):
        title = f"{name.format(' gradient' * gradient)} {[count * mean, *row]}"
        workload(title, must=must, shapes=["log-normal"], gradient=gradient, **options)(one_layer)


@workload("conv_transpose1d, K=16 stride 8 [3200, 256] to 128", must=0.8, shapes=["log-normal"])
def transposed(shape, stride=8, padding=4):
    data, weights = Data(shape, 8, 400, 256, sigma=0.5), kernel(16, 256, 128)
    pieces = [tensor(x.T.copy()) for x in data.pieces()]
    t_weights = tensor(weights).permute(1, 2, 0).contiguous()

    def each_sequence():
        convolve = torch.nn.functional.conv_transpose1d
        return torch.cat([convolve(x, t_weights, None, stride, padding) for x in pieces], 1).T

    return Case(
        (data.r, weights),
        lambda r, weights: js.conv_transpose1d(r, weights, stride=stride, padding=padding).values,
        None,
        {"torch, each sequence": each_sequence},
        flops=2 * data.r.capacity * weights.size,
    )


@workload("conv1d, depthwise K=31 [8192, 256]", shapes=["log-normal"])
def depthwise(shape):
    r = js.from_lengths(normal(8192, 256), make_lengths(shape, 32, 8192))
    (inside,) = np.nonzero(
        np.minimum(r.positions, js.reverse(r.with_values(r.positions)).values) > 14
    )
    return beside_dense(
        (r, kernel(31, 1, 256)),
        lambda r, weights: js.conv1d(r, weights, padding="same", groups=256).values,
        lambda r, weights: dense_conv(r.values, weights, padding="SAME", groups=256),
        (inside, inside),
        2 * 31 * r.values.size,
    )
