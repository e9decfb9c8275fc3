"""The functions in docs/recipes.md, against other libraries and plain loops on random data."""

import doctest
import types
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.special
from transformers import audio_utils

import jaxseq as js
from tests.support import (
    assert_close,
    assert_rows,
    assert_trees_close,
    lists,
    normal,
    random_batch,
    rows,
)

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
        return jnp.stack(totals)

    assert_close(jax.jit(ours)(head), plain(head))
    assert_close(jax.jit(jax.jacrev(ours))(head), jax.jacrev(plain)(head))
    margins = np.subtract(*np.split(np.asarray(plain(head)), 2))
    assert_close(recipes.dpo_loss(ours(head), 0), np.log1p(np.exp(-0.1 * margins)).mean())


def test_log_mel_equals_that_of_transformers(recipes):
    clips = random_batch([1000, 0, 150, 640, 799])
    filters = audio_utils.mel_filter_bank(201, 20, 0, 8000, 16_000)
    options = {"power": 2, "mel_filters": filters, "mel_floor": 0}

    def alone(clip):
        mels = audio_utils.spectrogram(clip, audio_utils.window_function(400), 400, 160, **options)
        return np.log(mels.T + 1e-6)

    expected = [alone(clip) if len(clip) else np.zeros((0, 20)) for clip in rows(clips)]
    assert_rows(jax.jit(recipes.log_mel)(clips, filters), expected, 1e-4)


def test_batch_norm_and_its_gradient_equal_those_of_flax_without_the_tail(recipes):
    r, layer = random_batch([5, 0, 9], (3,)), nn.BatchNorm(False, momentum=0.9)
    variables = layer.init(jax.random.key(0), r.values[:14])

    def ours(x):
        y, running = recipes.batch_norm(r.with_values(x), (jnp.zeros(3), jnp.ones(3)))
        return jnp.sin(y.values).sum(), running

    def theirs(x):
        y, new = layer.apply(variables, x[:14], mutable="batch_stats")
        return jnp.sin(y).sum(), new

    got, expected = (jax.jit(jax.value_and_grad(f, has_aux=True))(r.values) for f in (ours, theirs))
    assert_trees_close(got, expected)


def sinusoids(positions, size):
    angles = positions[..., None] / 10_000 ** (2 * np.arange(size // 2) / size)
    return np.concatenate([np.sin(angles), np.cos(angles)], -1)


def test_relative_attention_has_the_scores_of_transformer_xl(recipes):
    batches = [random_batch([40, 0, 1, 7], (2, 5), seed=seed) for seed in range(3)]
    (u, v), w = normal(2, 2, 5), normal(6, 2, 5, seed=1)

    def alone(q, k, values):
        distances = np.subtract.outer(*[np.arange(len(q))] * 2)
        scores = np.einsum("ihd,jhd->hij", q + u, k)
        scores = scores + np.einsum("ihd,ijr,rhd->hij", q + v, sinusoids(distances, 6), w)
        weights = scipy.special.softmax(scores / 5**0.5, -1) if len(q) else scores
        return np.einsum("hij,jhd->ihd", weights, values)

    expected = list(map(alone, *map(rows, batches)))
    assert_rows(jax.jit(recipes.relative_attention)(*batches, u, v, w), expected, 1e-4)
    encodings = [sinusoids(np.arange(len(x)), 6) for x in expected]
    assert_rows(+recipes.sinusoids(batches[0], 6), encodings)


def test_streams_in_chunks_equal_the_whole(recipes):
    sizes, kernel, left = np.array([[1, 4, 0], [0, 2, 0], [6, 1, 3], [2, 0, 1]]), normal(4, 2, 3), 3
    whole = random_batch(sizes.sum(0), (2,))

    @jax.jit
    def step(past, chunk):
        frames, y = recipes.stream_conv(past[0], chunk, kernel)
        keys, mixed = recipes.stream_attention(past[1], y, y, 2 * y, left)
        return (frames, keys), mixed

    past = (
        js.from_lengths(np.zeros((9, 2)), [3] * 3),
        (js.from_lengths(np.ones((9, 3)), [0] * 3),) * 2,
    )
    parts = []
    for starts, lengths in zip(sizes.cumsum(0) - sizes, sizes, strict=True):
        past, mixed = step(past, js.resize(js.slice(whole, starts, length=lengths), capacity=10))
        parts.append(mixed)
    y = js.conv1d(whole, kernel, padding="causal")
    assert_rows(js.concatenate(parts, axis=1), rows(js.attention(y, y, 2 * y, window=(left, 0))))


def test_the_rnnt_loss_and_its_gradient_equal_those_of_the_lattice(recipes):
    frames, labels = (
        random_batch([4, 1, 3], (5,)),
        js.from_list([[1, 4, 4], [2, 3], []], capacity=7),
    )
    inputs = js.pad(labels, (1, 0))

    def joint(frame, state):
        return 3 * jnp.tanh(frame + state)

    def ours(x, table):
        states = js.gather(table, inputs)
        return recipes.rnnt_loss(joint, frames.with_values(x), states, labels, 4, capacity=30)

    def alone(x, table, ids):
        log_probs = jax.nn.log_softmax(joint(x[:, None], table[np.array([0, *ids])][None]))
        alpha = {(0, 0): 0.0}
        for t, u in list(np.ndindex(len(x), len(ids) + 1))[1:]:
            waits = alpha[t - 1, u] + log_probs[t - 1, u, 0] if t else -np.inf
            emits = alpha[t, u - 1] + log_probs[t, u - 1, ids[u - 1]] if u else -np.inf
            alpha[t, u] = jnp.logaddexp(waits, emits)
        return -alpha[len(x) - 1, len(ids)] - log_probs[-1, -1, 0]

    def plain(x, table):
        clips = zip(jnp.split(x, np.asarray(frames.offsets)[1:])[:-1], lists(labels), strict=True)
        return jnp.stack([alone(clip, table, ids) for clip, ids in clips])

    def run(fn):
        return jax.jit(lambda *args: (fn(*args), jax.jacrev(fn, (0, 1))(*args)))

    args = frames.values, normal(5, 5, seed=1)
    assert_trees_close(run(ours)(*args), run(plain)(*args), 1e-4)


def test_each_sequence_ends_in_its_own_value(recipes):
    values, ends = random_batch([4, 0, 1, 7]), normal(4, seed=1)
    expected = [np.append(s, end)[1:] for s, end in zip(rows(values), ends, strict=True)]
    assert_rows(jax.jit(recipes.next_values)(values, ends), expected)


def test_a_replay_ring_keeps_the_latest_steps(recipes):
    ring, count, expected, append = jnp.zeros((7, 2)), 0, np.zeros((7, 2)), jax.jit(recipes.append)
    for seed, lengths in enumerate([[2, 1], [0, 0], [5, 0], [4, 6]]):
        steps = random_batch(lengths, (2,), capacity=11, seed=seed)
        for i, row in enumerate(np.concatenate(rows(steps))):
            expected[(int(count) + i) % 7] = row
        ring, count = append(ring, count, steps)
        assert_close(ring, expected)
    assert count == 18
