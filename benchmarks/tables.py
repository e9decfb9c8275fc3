"""A whole training step on a large table, beside torch's sparse gradients and dense optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

import jaxseq as js
from benchmarks.samples import make_lengths, normal
from benchmarks.workload import Case, tensor, workload

ROWS, WIDTH, BAGS, MEAN = 2_000_000, 32, 1024, 20
OPTIMIZERS = {
    "Adagrad": (optax.adagrad(0.1), lambda x: torch.optim.Adagrad(x, 0.1, 0, 0, 0.1)),
    "Adam": (optax.adam(0.01), lambda x: torch.optim.SparseAdam(x, 0.01)),
}


def skewed_ids(shape, rows):
    """Zipf's law, with the popular ids scattered over the table as a hash leaves them."""
    ranks = np.random.default_rng(0).zipf(1.1, BAGS * MEAN) % rows
    return js.from_lengths(ranks * 2654435761 % rows, make_lengths(shape, BAGS, BAGS * MEAN))


def initial_table(rows):
    return np.tile(normal(1000, WIDTH) / 10, (rows // 1000, 1))


def loss(table, ids, targets):
    return ((js.embedding_bag(table, ids) - targets) ** 2).sum()


def sparse_step(optimizer):
    def step(table, state, ids, targets):
        rows, local = js.unique_ids(ids, len(table))
        value, grads = jax.value_and_grad(loss)(js.gather(table, rows, fill=0), local, targets)
        return value, *js.update_rows(optimizer, table, state, rows, grads)

    return step


def dense_step(optimizer):
    def step(table, state, ids, targets):
        value, grads = jax.value_and_grad(loss)(table, ids, targets)
        updates, state = optimizer.update(grads, state, table)
        return value, optax.apply_updates(table, updates), state

    return step


def training(step, optimizer, rows, ids):
    """A call that takes one more step and returns its loss."""
    table, run = jnp.asarray(initial_table(rows)), jax.jit(step, donate_argnums=(0, 1))
    carry, targets = [table, optimizer.init(table)], jnp.asarray(normal(BAGS, WIDTH))

    def call():
        value, *carry[:] = jax.block_until_ready(run(*carry, ids, targets))
        return value[None]

    return call


def in_torch(make_optimizer, ids):
    torch.sparse.check_sparse_tensor_invariants.disable()
    weights = tensor(initial_table(ROWS))
    bag = torch.nn.EmbeddingBag.from_pretrained(weights, False, mode="sum", sparse=True)
    optimizer, targets = make_optimizer(bag.parameters()), tensor(normal(BAGS, WIDTH))
    values, starts = tensor(ids.values).long(), tensor(ids.offsets[:-1]).long()

    def call():
        optimizer.zero_grad()
        value = ((bag(values, starts) - targets) ** 2).sum()
        value.backward()
        optimizer.step()
        return value[None]

    return call


def as_case(optimizer, rows, ids, peers, **others):
    table = jax.ShapeDtypeStruct((rows, WIDTH), "float32")
    args = table, jax.eval_shape(optimizer.init, table), ids, normal(BAGS, WIDTH)
    ours = training(sparse_step(optimizer), optimizer, rows, ids)
    for call in (ours, *peers.values(), *others.values()):
        call()  # So that the losses which are compared come after a step.
    plain = [(dense_step(optimizer), *args)] if "whole_obvious" in others else []
    options = {"whole": ours, "donated": (0, 1), "plain_programs": plain, **others}
    return Case(args, sparse_step(optimizer), None, peers, **options)


def beside_torch(shape, kind):
    (optimizer, theirs), ids = OPTIMIZERS[kind], skewed_ids(shape, ROWS)
    dense = training(dense_step(optimizer), optimizer, ROWS, ids)
    return as_case(
        optimizer, ROWS, ids, {"torch sparse": in_torch(theirs, ids)}, whole_obvious=dense
    )


def beside_itself(shape):
    optimizer, ids = OPTIMIZERS["Adagrad"][0], skewed_ids(shape, ROWS)
    small = training(sparse_step(optimizer), optimizer, ROWS, ids)
    # The same rows of the tiled table, spread over all of it.
    spread = ids.with_values(ids.values + ids.values % 10 * ROWS)
    return as_case(optimizer, 10 * ROWS, spread, {"itself on 2M rows": small})


for name in OPTIMIZERS:
    title = f"table step, {name}, [2M, 32]"
    workload(title, must=0.6, shapes=["log-normal"], kind=name)(beside_torch)
workload("table step, Adagrad, [20M, 32]", shapes=["log-normal"])(beside_itself)
