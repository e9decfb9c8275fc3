"""One of two processes that `test_sharding` starts. Saves what it computed with the other."""

import sys

import jax
import numpy as np

import jaxseq as js
from examples import data_parallel
from tests.contracts import sharded_table

COUNTS = (13, 3)


def results(mesh):
    run, params = jax.jit(data_parallel.loss_and_gradients(mesh)), data_parallel.init_params()
    sizes = {"capacity": {"tokens": 256}, "num_sequences": 8, "num_shards": mesh.size}
    batches = (next(js.batches(data_parallel.examples(count), **sizes)) for count in COUNTS)
    return [run(params, data_parallel.distribute(batch, mesh)) for batch in batches]


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = sys.argv[1]
    jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address)
    mesh = jax.make_mesh((4,), ("d",))
    leaves = [x.addressable_data(0) for x in jax.tree.leaves(results(mesh))]
    shards = sharded_table.sharded(mesh)[0][0].addressable_shards
    np.savez(sys.argv[3], *leaves, np.concatenate([shard.data for shard in shards]))
