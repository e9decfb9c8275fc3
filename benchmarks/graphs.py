"""Message passing on a batch of graphs, beside `segment_sum` with indices over the whole batch."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxseq as js
from benchmarks.measure import compiled
from benchmarks.samples import make_lengths, normal
from benchmarks.workload import Case, workload


@workload(
    "GIN step, 3 layers, 256 graphs of mean 30, D=64", must=1.0, shapes=["log-normal"], layers=3
)
@workload("message passing, 256 graphs of mean 30, D=64", must=1.0, shapes=["log-normal"], layers=0)
def message_passing(shape, layers, graphs=256, mean=30, degree=4, size=64):
    lengths = make_lengths(shape, graphs, graphs * mean, sigma=0.5)
    nodes = js.from_lengths(normal(graphs * mean, size), lengths)
    owners = np.arange(graphs).repeat(degree * lengths)
    ends = np.random.default_rng(0).integers(0, lengths[owners], (2, len(owners)))
    edges = js.from_lengths(ends.T, degree * lengths)
    numbered = jnp.asarray(ends + np.asarray(nodes.offsets)[owners])
    weights = jnp.asarray(normal(layers, size, size) / size)

    def ours(x, nodes, edges):
        nodes, (senders, receivers) = nodes.with_values(x), map(edges.with_values, edges.values.T)
        return js.spread(nodes * 0, js.gather(nodes, senders), receivers, mode="add").values

    def obvious(x, nodes, numbered):
        return jax.ops.segment_sum(x[numbered[0]], numbered[1], len(x))

    def job(aggregate):
        def loss(weights, nodes, edges):
            x = nodes.values
            for w in weights:
                x = jax.nn.relu((x + aggregate(x, nodes, edges)) @ w)
            return jnp.square(x).mean()

        return (
            jax.grad(loss)
            if layers
            else lambda _, nodes, edges: aggregate(nodes.values, nodes, edges)
        )

    plain = job(obvious), weights, nodes, numbered
    peers = {"segment_sum": compiled(*plain)[0]}
    return Case((weights, nodes, edges), job(ours), None, peers, plain_programs=[plain])
