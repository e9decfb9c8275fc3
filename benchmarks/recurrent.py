"""GRU and LSTM, forward and with the gradient of weights and inputs."""

import jax
import numpy as np
import torch
from torch.nn.utils.rnn import pack_sequence

import jaxseq as js
from benchmarks.baselines import obvious_padded, padded_scan
from benchmarks.workload import DEVICE, SHAPES, Case, Data, listed, workload


def training(run):
    """Also differentiates the sum of the final state, and puts a weight gradient first."""

    def gradient(params, x, *rest):
        def loss(params, values):
            return run(
                params, x.with_values(values) if isinstance(x, js.Ragged) else values, *rest
            )[0].sum()

        grads = jax.grad(loss, (0, 1))(params, x.values if isinstance(x, js.Ragged) else x)
        return grads[0].recurrent_bias.sum(), grads

    return gradient


def bucketed(data, params, gradient):
    """Pads to the next power of two and runs each bucket alone. The padding is not timed."""
    groups = [group for group, _ in data.buckets()]
    buckets = [obvious_padded(js.take(data.r, group), width) for group, width in data.buckets()]
    run, order = (
        jax.jit(training(padded_scan) if gradient else padded_scan),
        np.concatenate(groups).argsort(),
    )

    def call():
        results = jax.block_until_ready([run(params, *bucket) for bucket in buckets])
        firsts = [np.asarray(result[0]) for result in results]
        return sum(firsts) if gradient else np.concatenate(firsts)[order]

    return call


def layer(shape, key, kind, gradient):
    fn, (batch, mean, inputs, hidden) = listed(key)
    data = Data(shape, batch, mean, inputs)
    torch.manual_seed(0)
    module = getattr(torch.nn, kind)(inputs, hidden).to(DEVICE)
    (params,) = js.rnn_from_torch(module.state_dict())
    packed = pack_sequence(data.t_values.split(data.lengths.tolist()), enforce_sorted=False)
    packed.data.requires_grad_(gradient)

    def in_torch():
        with torch.set_grad_enabled(gradient):
            state = module(packed)[1]
            h = (state if kind == "GRU" else state[0])[0]
        if gradient:
            return torch.autograd.grad(h.sum(), [packed.data, *module.parameters()])[-1].sum()
        return h

    def ours(params, r):
        state, outputs = fn(params, r)
        return state if kind == "GRU" else state[0], outputs

    def obvious(params, r):
        return padded_scan(params, *obvious_padded(r, data.longest))

    wrap = training if gradient else lambda run: run
    return Case(
        (params, data.r),
        wrap(ours),
        wrap(obvious) if data.paddable else None,
        {"torch packed": in_torch},
        flops=2 * batch * mean * (inputs + hidden) * params.gates * hidden * (3 if gradient else 1),
        bucketed=bucketed(data, params, gradient),
    )


for key, kind, musts, shapes in [
    ("gru", "GRU", (1.2, 0.6), SHAPES),
    ("gru, wide", "GRU", (1.0, 0.3), SHAPES[:2]),
    ("gru, long", "GRU", (0.6, 0.3), SHAPES),
    ("lstm", "LSTM", (1.5, 1.5), SHAPES[:1]),
]:
    for gradient, must in zip([False, True], musts, strict=True):
        name = kind + " gradient" * gradient + " B={} mean {} I={} H={}".format(*listed(key)[1])
        workload(name, must=must, shapes=shapes, key=key, kind=kind, gradient=gradient)(layer)
