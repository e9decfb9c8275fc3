"""A few training steps on a table that is sharded by rows, and the same on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxseq as js
from examples.data_parallel import distribute

ROWS, WIDTH = 4004, 3
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1))


def start():
    table = jnp.sin(jnp.arange(ROWS * WIDTH, dtype=float)).reshape(ROWS, WIDTH)
    return table, OPTIMIZER.init(table)


def examples(seed):
    """Ids at the edges of the shards, and so repeated within and between them."""
    rng, edges = np.random.default_rng(seed), [0, 1000, 1001, 2002, 3002, 4003, 7 * seed]
    return [{"ids": rng.choice(edges, rng.integers(1, 4))} for _ in range(3 + 2 * seed)]


def step(table, state, ids, axis_name=None):
    rows, local = js.unique_ids(ids, ROWS, axis_name=axis_name)
    part = js.gather(table, rows, fill=0, axis_name=axis_name)
    grads = jax.grad(lambda part: jnp.sin(js.embedding_bag(part, local)).sum())(part)
    return js.update_rows(OPTIMIZER, table, state, rows, grads, axis_name=axis_name)


def on_one_device():
    carry, run = start(), jax.jit(step)
    for seed in range(3):
        (batch,) = js.batches(examples(seed), capacity={"ids": 24}, num_sequences=8)
        carry = run(*carry, batch.data["ids"])
    return carry


def sharded(mesh):
    """Returns the last table and state, and the step's compiled program."""
    specs = jax.tree.map(lambda x: P("d") if x.ndim else P(), jax.eval_shape(start))
    carry = jax.jit(start, out_shardings=jax.tree.map(lambda x: NamedSharding(mesh, x), specs))()

    @functools.partial(jax.jit, donate_argnums=0)
    @jax.shard_map(mesh=mesh, in_specs=(specs, P("d")), out_specs=specs)
    def run(carry, shards):
        return step(*carry, jax.tree.map(lambda x: x[0], shards).data["ids"], "d")

    for seed in range(3):
        (batch,) = js.batches(examples(seed), capacity={"ids": 6}, num_sequences=2, num_shards=4)
        batch = distribute(batch, mesh)
        carry = run(carry, batch)
    return carry, run.lower(carry, batch).compile()
