"""Convolutions, beside a dense one over as many slots, which lets sequences run into each other."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxseq as js
from benchmarks.baselines import dense_conv
from benchmarks.measure import compiled
from benchmarks.workload import Case, make_lengths, normal, workload

FRONT_END = [(10, 1, 5), *[(3, 512, 2)] * 4, *[(2, 512, 2)] * 2]  # Taps, inputs and stride.
HOP = 320  # The product of those strides.


def kernel(taps, inputs, outputs):
    return jnp.asarray(normal(taps, inputs, outputs) / (taps * inputs) ** 0.5)


def beside_dense(args, ours, theirs, shared, flops):
    """Only some rows agree: `shared` lists them in our result and in theirs."""
    plain = theirs, *args
    peers = {"dense lax conv": compiled(*plain)[0]}
    return Case(args, ours, None, peers, flops=flops, shared_rows=shared, plain_program=plain)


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
