"""Training steps in which plain JAX has no padding, so that jaxseq has nothing to save."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxseq as js
from benchmarks.baselines import gru_step
from benchmarks.samples import normal
from benchmarks.step_models import Step, blocks, encoder_loss, transformer, weights
from benchmarks.steps import beside_its_peer
from benchmarks.workload import workload


def equal_lengths(count, length, size):
    x = jnp.asarray(normal(count, length, size))
    params = weights({"blocks": blocks(2, size), "head": (size, 8)})

    def theirs(params, x):
        x = transformer(params["blocks"], x, jax.nn.dot_product_attention)
        return jnp.square(x.mean(1) @ params["head"]).sum()

    return Step("a dense batch", params, encoder_loss, [js.from_list(x)], theirs, [[x]])


def rollouts(count, length, inputs, hidden, episode=32):
    """Recurrent PPO: the state restarts with each episode."""
    x = jnp.asarray(normal(count, length, inputs))
    starts = jnp.asarray(np.random.default_rng(0).random((count, length)) < 1 / episode)
    params = js.GRUParams.init(jax.random.key(0), inputs, hidden), weights((hidden, 8))

    def ours(params, r, starts):
        episodes = js.split(r, starts, capacity=2 * count * length // episode).values
        return jnp.square(js.gru(params[0], episodes)[1].values @ params[1]).sum()

    def step(gru, h, inputs):
        projected, starts = inputs
        h = jnp.where(starts[:, None], 0, h)
        h = gru_step(h, projected, h @ gru.recurrent_kernel + gru.recurrent_bias)
        return h, h

    def theirs(params, x, starts):
        gru, head = params
        xs = x @ gru.input_kernel + gru.input_bias, starts
        _, states = jax.lax.scan(functools.partial(step, gru), jnp.zeros((count, hidden)), xs)
        return jnp.square(states @ head).sum()

    batch, time_major = [js.from_list(x), starts.ravel()], [x.swapaxes(0, 1), starts.T]
    return Step("a scan that resets", params, ours, batch, theirs, [time_major])


@workload(
    "rollouts of a GRU, 64 of 128 steps, episodes of mean 32, I=64 H=128",
    shapes=["equal"],
    build=rollouts,
    size={"count": 64, "length": 128, "inputs": 64, "hidden": 128},
)
@workload(
    "equal lengths in a transformer encoder, 128 sentences of 40, 2 layers, D=128",
    shapes=["equal"],
    build=equal_lengths,
    size={"count": 128, "length": 40, "size": 128},
)
def without_padding(shape, build, size):
    return beside_its_peer(shape, build, size)
