"""Small real jobs, written with the public API alone and checked against dense or looped ones."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.test_util import check_grads

import jaxseq as js
from tests.support import assert_close, assert_rows, assert_trees_close, normal, random_batch, rows


def test_graph_attention_over_unsorted_destinations():
    nodes = 6  # Node 5 has no incoming edge.
    source, target = np.divmod(np.random.default_rng(0).permutation(nodes * 5)[:17], 5)

    def sparse(x, w):
        senders = js.group_by(js.gather(x, source), target, nodes)
        scores = (senders @ w) @ js.broadcast(x, senders)
        return js.sum(js.softmax(scores) * senders)

    def dense(x, w):
        edges = jnp.zeros((nodes, nodes), bool).at[target, source].set(True)
        return jax.nn.softmax(x @ (x @ w).T, where=edges) @ x

    def with_gradients(layer):
        def run(x, w):
            out, pull = jax.vjp(layer, x, w)
            return out, pull(normal(nodes, 3, seed=2))

        return jax.jit(run)(normal(nodes, 3), normal(3, 3, seed=1))

    assert_trees_close(with_gradients(sparse), with_gradients(dense))


def test_recommender_picks_the_top_5_of_each_users_own_candidates():
    rng, table = np.random.default_rng(0), normal(50, 4)
    histories = [rng.choice(50, n) for n in (3, 1, 7, 2)]
    candidates = [rng.choice(50, n, replace=False) for n in (9, 2, 0, 5)]

    @jax.jit
    def recommend(history, items):
        taste = js.embedding_bag(table, history, mode="mean")
        scores = items.map(lambda ids: js.gather(table, ids)) @ js.broadcast(taste, items)
        return js.take_along(items, js.top_k(scores, 5).indices)

    pairs = zip(histories, candidates, strict=True)
    expected = [items[np.argsort(-table[items] @ table[seen].mean(0))[:5]] for seen, items in pairs]
    assert_rows(
        recommend(js.from_list(histories, capacity=16), js.from_list(candidates, capacity=20)),
        expected,
    )


def test_words_to_sentences_to_documents():
    documents, table = [[[1, 2, 3], [4]], [], [[5, 1], [0, 0, 2], [3]]], normal(6, 4)

    def pooled(table):
        words = js.from_list(documents, levels=2, capacity=(8, 16))
        return js.max(js.embedding_bag(table, words, mode="mean").map(jnp.tanh))

    def looped(table):
        sentences = [[jnp.tanh(table[np.array(s)].mean(0)) for s in doc] for doc in documents]
        return jnp.stack([jnp.stack(doc).max(0) if doc else jnp.zeros(4) for doc in sentences])

    assert_close(jax.jit(pooled)(table), jax.jit(looped)(table))
    assert_close(
        *(jax.jit(jax.grad(lambda t, f=f: (f(t) ** 2).sum()))(table) for f in (pooled, looped))
    )


def test_paddle_top_k_average_pooling():
    def top_k_average(r, ks):
        return jnp.stack([js.sum(js.top_k(r, k).values) / k for k in ks], axis=-1)

    r = random_batch([5, 0, 2], (2,))
    expected = [np.stack([np.sort(s, 0)[::-1][:k].sum(0) / k for k in (1, 3)], -1) for s in rows(r)]
    assert_rows(top_k_average(r, (1, 3)), expected)


def test_discounted_returns():
    def chain(a, b):
        return a[0] * b[0], b[0] * a[1] + b[1]

    rewards = random_batch([70, 0, 1, 33])

    @jax.jit
    def returns(values, discount):
        r = rewards.with_values(values)
        return js.associative_scan(chain, (r * 0 + discount, r), reverse=True)[1]

    expected = [
        [s[t:] @ 0.9 ** np.arange(len(s) - t) for t in range(len(s))] for s in rows(rewards)
    ]
    assert_rows(returns(rewards.values, 0.9), expected)
    with jax.enable_x64(True):
        check_grads(lambda *x: returns(*x).values, (np.float64(normal(107)), 0.9), order=1)


def test_pooling_to_second_order():
    r = random_batch([3, 0, 4], (2,))
    modes = ["sum", "Average", "sqrt", "MAX", "min", "first", "last"]
    with jax.enable_x64(True):
        pools = jax.jit(lambda v: jnp.sin(jnp.stack([js.pool(r.with_values(v), m) for m in modes])))
        check_grads(pools, (np.float64(normal(10, 2)),), order=2, modes=["fwd", "rev"])
