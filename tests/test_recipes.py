"""The functions in docs/recipes.md, against pandas and plain loops on random data."""

import doctest
import types
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import jaxseq as js
from tests.support import assert_close, assert_rows, lists, normal, random_batch, rows

pytestmark = pytest.mark.usefixtures("unoptimized")


@pytest.fixture(scope="module")
def recipes():
    page = (Path(__file__).parents[1] / "docs/recipes.md").read_text(encoding="utf-8")
    names = {}
    for example in doctest.DocTestParser().get_examples(page):
        if example.source.startswith(("import ", "def ")):
            exec(example.source, names)
    return types.SimpleNamespace(**names)


@pytest.fixture(scope="module")
def frame():
    """Unsorted, with repeated times and amounts."""
    rng = np.random.default_rng(0)
    times = pd.Timestamp("2026-03-01") + pd.to_timedelta(rng.integers(0, 900, 300), "s")
    users = rng.choice(["ann", "bo", "Ünal", "", "d e"], 300, p=[0.6, 0.2, 0.1, 0.09, 0.01])
    return pd.DataFrame({"user": users, "time": times, "amount": rng.integers(-9, 9, 300) / 4})


def in_order(frame):
    return frame.sort_values(["user", "time"], kind="stable", ignore_index=True)


def test_a_frame_comes_back(recipes, frame):
    back = recipes.to_frame(*recipes.to_sequences(frame))
    pd.testing.assert_frame_equal(back, in_order(frame), check_dtype=False)


def test_moving_means_and_ranks_equal_those_of_pandas(recipes, frame):
    columns = recipes.to_sequences(frame)[0]
    r, groups = columns["amount"], in_order(frame).set_index("time").groupby("user")["amount"]
    assert_close(recipes.rolling_mean(r, 5).ravel(), groups.rolling(5, min_periods=1).mean())
    by_time = jax.jit(recipes.time_window_mean)(r, columns["seconds"], 60)
    assert_close(by_time.ravel(), groups.rolling("60s").mean())
    assert_close(
        recipes.exponential_mean(r, 0.3).ravel(), groups.ewm(alpha=0.3, adjust=False).mean()
    )
    assert_close(recipes.rank(r).ravel(), groups.rank())


def test_a_mean_over_time_keeps_its_digits_far_from_zero(recipes):
    prices = np.float32(20_000 + normal(5000))
    r, times = js.from_list([prices]), js.from_list([np.arange(5000)])
    expected = pd.Series(np.float64(prices)).rolling(3, min_periods=1).mean()
    np.testing.assert_allclose(recipes.time_window_mean(r, times, 3).ravel(), expected, atol=0.01)


def test_a_batch_of_graphs_equals_each_graph_alone(recipes):
    nodes, rng = random_batch([5, 1, 0, 8], (3,)), np.random.default_rng(0)
    edges = [rng.integers(0, max(n, 1), (2 * n, 2)) for n in nodes.lengths.tolist()]
    batch = js.from_list(edges, capacity=40)
    expected = [
        jax.ops.segment_sum(x[e[:, 0]], e[:, 1], len(x))
        for x, e in zip(rows(nodes), edges, strict=True)
    ]
    assert_rows(jax.jit(recipes.sum_of_neighbors)(nodes, batch[..., 0], batch[..., 1]), expected)


def test_a_radius_graph_has_every_neighbor_or_reports_overflow(recipes):
    points = js.from_lengths(normal(40, 2), [25, 1, 14])
    neighbors, overflow = recipes.radius_graph(points, 0.7, 3)
    assert overflow.any() and not overflow.all()
    for x, found, flags in zip(rows(points), rows(neighbors), rows(overflow), strict=True):
        is_near = (np.linalg.norm(x[:, None] - x, axis=2) <= 0.7) & ~np.eye(len(x), dtype=bool)
        assert_close(flags, is_near.sum(1) > 3)
        for own, near in zip(found, is_near, strict=True):
            assert near[own[own >= 0]].all()
            assert len(set(own) - {-1}) == min(near.sum(), 3)


def test_shuffles_samples_and_crops_are_uniform(recipes):
    r = js.from_list([[0, 1, 2], [], [3], [4, 5, 6, 7]], capacity=10)
    keys = jax.random.split(jax.random.key(0), 1200)

    def frequencies(fn, sequence):
        padded = jax.jit(jax.vmap(lambda key: js.to_padded(fn(key), 4, fill=-1)))(keys)
        assert (np.asarray(padded)[:, 1:3] == [[-1] * 4, [3, -1, -1, -1]]).all()
        return np.unique(padded[:, sequence], axis=0, return_counts=True)

    for fn, sequence, outcomes in [
        (lambda key: recipes.shuffle(key, r), 0, 6),
        (lambda key: recipes.sample(key, r, 2), 3, 12),
        (lambda key: recipes.random_crop(key, r, 2), 3, 3),
    ]:
        drawn, counts = frequencies(fn, sequence)
        assert set(drawn.ravel()) - {-1} == set(lists(r)[sequence])
        assert len(counts) == outcomes
        assert abs(counts - 1200 / outcomes).max() < 4 * (1200 / outcomes) ** 0.5


def test_the_chunked_loss_and_each_answers_log_probability(recipes):
    hidden, prompts = random_batch([5, 0, 9, 3], (4,), 20), np.array([2, 0, 9, 1])
    head = normal(4, 7)
    targets = hidden.with_values(np.arange(20) % 7)

    def ours(head):
        log_probs = recipes.token_log_probs(hidden, head, targets, chunk=8)
        return recipes.answer_log_probs(log_probs, prompts)

    def plain(head):
        totals = []
        for x, y, n in zip(hidden, targets, prompts, strict=True):
            totals.append(jax.nn.log_softmax(x @ head)[np.arange(len(y)), y][max(n - 1, 0) :].sum())
        return jax.numpy.stack(totals)

    assert_close(jax.jit(ours)(head), plain(head))
    assert_close(jax.jit(jax.jacrev(ours))(head), jax.jacrev(plain)(head))
    margins = np.subtract(*np.split(np.asarray(plain(head)), 2))
    assert_close(recipes.dpo_loss(ours(head), 0), np.log1p(np.exp(-0.1 * margins)).mean())
