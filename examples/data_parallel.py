"""Data-parallel training: every device gets a whole `Ragged`, balanced by element count.

The task is to tell whether token 1 or token 2 comes last in a random sequence.

    JAX_NUM_CPU_DEVICES=4 python examples/data_parallel.py

On several hosts, start it on each. Slurm, Open MPI and Cloud TPU need only `--distributed`;
elsewhere add `--coordinator HOST:PORT --processes N --process-id I`.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxseq as js

VOCABULARY, HIDDEN = 8, 16


def examples(count):
    """The same stream on every host."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        tokens = rng.integers(0, VOCABULARY, min(int(rng.lognormal(2.5, 0.8)) + 1, 100))
        marks = tokens[(tokens == 1) | (tokens == 2)]
        yield {"tokens": tokens, "label": int(len(marks) > 0 and marks[-1] == 2)}


def init_params():
    table, gru = jax.random.split(jax.random.key(0))
    return {
        "table": jax.random.normal(table, (VOCABULARY, HIDDEN)),
        "gru": js.GRUParams.init(gru, HIDDEN, HIDDEN),
        "head": jnp.linspace(-1, 1, HIDDEN),
    }


def summed_loss(params, batch):
    """Of one shard. It is a sum, as shards hold different numbers of examples, maybe none."""
    embedded = batch.data["tokens"].map(lambda ids: js.gather(params["table"], ids))
    state, _ = js.gru(params["gru"], embedded)
    losses = optax.sigmoid_binary_cross_entropy(state @ params["head"], batch.data["label"])
    return jnp.sum(losses, where=batch.mask)


def loss_and_gradients(mesh):
    @jax.shard_map(mesh=mesh, in_specs=(P(), P("d")), out_specs=P())
    def mean_loss(params, shards):
        losses = jax.vmap(summed_loss, (None, 0))(params, shards)
        return jax.lax.psum(losses.sum(), "d") / jax.lax.psum(shards.mask.sum(), "d")

    return jax.value_and_grad(mean_loss)


def distribute(batch, mesh):
    """Each host uploads only the shards of its own devices."""
    sharding = NamedSharding(mesh, P("d"))
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), batch
    )


def train(count):
    mesh = jax.make_mesh((jax.device_count(),), ("d",))
    optimizer, params = optax.adam(0.02), init_params()
    params, state = jax.device_put((params, optimizer.init(params)), NamedSharding(mesh, P()))

    @jax.jit
    def step(params, state, batch):
        loss, grads = loss_and_gradients(mesh)(params, batch)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state, loss

    sizes = {"capacity": {"tokens": 256}, "num_sequences": 24, "num_shards": mesh.size}
    for i, batch in enumerate(js.batches(examples(count), **sizes)):
        params, state, loss = step(params, state, distribute(batch, mesh))
        loss = float(loss)  # Waiting keeps the hosts in step.
        if i % 10 == 0 and jax.process_index() == 0:
            print(f"step {i:3} on {mesh.size} devices: loss {loss:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--examples", type=int, default=4000)
    parser.add_argument("--distributed", action="store_true")
    parser.add_argument("--coordinator")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process-id", type=int)
    options = parser.parse_args()
    if options.distributed or options.coordinator:
        jax.distributed.initialize(options.coordinator, options.processes, options.process_id)
    train(options.examples)
