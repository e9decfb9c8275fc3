"""`update_slice`, and attention's `key_lengths`, data and residual, against dense float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq as js
from tests.support import (
    assert_close,
    assert_rows,
    assert_trees_close,
    count_compilations,
    normal,
    ragged,
    random_batch,
    rows,
)

QUERIES, ROOM, FILLED = [3, 1, 0, 2, 70, 5], [9, 300, 4, 6, 90, 5], np.int32([5, 150, 2, 0, 71, 5])


def dense(q, k, v, bias=0.0, window=(np.inf, np.inf)):
    """One sequence's result and logsumexp. `bias` is `[Lq, H, Lk]`."""
    k, v = (np.float64(x).repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = np.einsum("qhd,khd->qhk", np.float64(q), k) / q.shape[2] ** 0.5 + bias
    gap = np.arange(len(k)) - np.arange(len(k) - len(q), len(k))[:, None, None]
    weights = np.where((gap >= -window[0]) & (gap <= window[1]), np.exp(scores), 0)
    total = weights.sum(2)
    with np.errstate(divide="ignore"):
        return np.einsum("qhk,khe->qhe", weights, v) / (total + 1e-300)[..., None], np.log(total)


def cache(row, seed, dtype="float32"):
    """NaN beyond every length."""
    r = random_batch(ROOM, row, seed=seed)
    counts = r.mask & (r.positions < FILLED[r.segment_ids.clip(0, 5)])
    counts = np.reshape(counts, (-1,) + (1,) * len(row))
    return r.with_values(np.where(counts, r.values, np.nan).astype(dtype))


def filled(r):
    return [np.float64(x[:n]) for x, n in zip(rows(r), FILLED, strict=True)]


def assert_slopes(loss, grads, operands, tolerance=1e-5):
    """`loss` takes each operand as a list of float64 sequences."""
    for i, grad in enumerate(grads):
        assert np.isfinite(np.float32(grad.values)).all()
        seqs = list(zip(operands[i], rows(grad), strict=True))
        assert not any(g[len(x) :].any() for x, g in seqs)
        steps = [np.float64(normal(*x.shape, seed=9)) for x, _ in seqs]
        terms = np.concatenate([(g[: len(d)] * d) for (_, g), d in zip(seqs, steps, strict=True)])
        at = [
            loss(
                *operands[:i],
                [x + h * d for (x, _), d in zip(seqs, steps, strict=True)],
                *operands[i + 1 :],
            )
            for h in (-1e-6, 1e-6)
        ]
        assert abs(terms.sum() - (at[1] - at[0]) / 2e-6) <= tolerance * np.linalg.norm(terms)


def test_keys_beyond_the_length_do_not_count():
    q, v = js.from_list([[[0.0]]]), js.from_list([[[3.0], [9.0], [np.nan]]])
    assert_rows(js.attention(q, v, v, key_lengths=[2]), [[[6]]])


@pytest.mark.parametrize(("dtype", "window"), [("float32", (40, 0)), ("bfloat16", (999, 999))])
def test_a_partly_filled_cache_and_its_residual(dtype, window, platform):
    q, k, v = random_batch(QUERIES, (4, 3)), cache((2, 3), 1, dtype), cache((2, 2), 2, dtype)
    q, step = q.with_values(q.values.astype(dtype)), max(float(jnp.finfo(dtype).eps), 1e-5)

    def loss(values, lengths):
        qkv = map(js.Ragged.with_values, (q, k, v), values)
        out, lse = js.attention(*qkv, window=window, key_lengths=lengths, return_residual=True)
        return out.values.astype("float32").sum() + jnp.exp(lse.values / 2).sum(), (out, lse)

    def reference(*qkv):
        results = [dense(*x, window=window) for x in zip(*qkv, strict=True)]
        return sum(out.sum() + np.exp(lse / 2).sum() for out, lse in results)

    grads, (out, lse) = jax.jit(jax.grad(loss, has_aux=True))(
        [q.values, k.values, v.values], FILLED
    )
    operands = [list(map(np.float64, rows(q))), filled(k), filled(v)]
    expected = [dense(*x, window=window) for x in zip(*operands, strict=True)]
    assert (out.dtype, lse.dtype) == (dtype, "float32")
    assert_rows(out, [x for x, _ in expected], step)
    assert_rows(lse, [x for _, x in expected])
    assert np.isneginf(lse[3]).all()
    assert not lse.values[sum(QUERIES) :].any()
    assert_slopes(reference, list(map(js.Ragged.with_values, (q, k, v), grads)), operands, 2 * step)


def test_results_over_parts_of_the_keys_merge():
    q, k = random_batch([4, 2, 3], (3,)), random_batch([9, 1, 5], (3,), seed=1)
    parts = [js.slice(k, 0, length=2, clip=True), js.slice(k, 2, clip=True)]
    (a, of_a), (b, of_b) = (js.attention(q, x, x, return_residual=True) for x in parts)
    assert of_a.values.shape == (q.capacity,)
    share = jax.nn.sigmoid(of_a.values - of_b.values)[:, None]
    merged = q.with_values(share * a.values + (1 - share) * b.values)
    assert_rows(merged, rows(js.attention(q, k, k)))


def test_data_for_each_token(platform):
    """The logarithm is NaN for keys after the query, and for padding that reads as zero."""
    q, k = random_batch(QUERIES, (2, 3)), cache((1, 3), 1)
    k_time = cache((), 2)
    k_time = k_time.with_values(k_time.values / 99 + k.positions + 9)
    shifts = (FILLED - np.int32(QUERIES))[q.segment_ids.clip(0, 5)]
    q_time = q.with_values(np.float32(q.positions + shifts + 9.5))
    q_place, k_place = random_batch(QUERIES, (2,), seed=3), cache((2,), 4)
    w = np.float32([0.5, -0.25])

    def loss(values, w):
        def score_mod(s, h, i, j, query, key):
            same = (query["kind"] == key["kind"]).astype(s.dtype)
            return s + w[h] * jnp.log(query["t"] - key["t"]) + query["x"] @ key["x"] + same

        tq, xq, tk, xk = map(js.Ragged.with_values, (q, q, k, k), values)
        data = {
            "q_data": {"t": tq, "x": xq, "kind": q.with_values(q.positions % 2)},
            "k_data": {"t": tk, "x": xk, "kind": k.with_values(k.positions % 3)},
        }
        out = js.attention(q, k, k, causal=True, key_lengths=FILLED, score_mod=score_mod, **data)
        return jnp.sin(out.values).sum(), out

    def results(*data, w=w):
        for queries, keys, tq, xq, tk, xk in zip(rows(q), filled(k), *data, strict=True):
            same = np.arange(len(tq))[:, None] % 2 == np.arange(len(tk)) % 3
            by_time = np.log(abs(tq[:, None, None] - tk)) * w[:, None]
            yield dense(queries, keys, keys, by_time + (xq @ xk.T + same)[:, None], (np.inf, 0))[0]

    def reference(*data, w=w):
        return sum(np.sin(out).sum() for out in results(*data, w=w))

    data = q_time, q_place, k_time, k_place
    (grads, of_w), out = jax.jit(jax.grad(loss, (0, 1), has_aux=True))([r.values for r in data], w)
    operands = [list(map(np.float64, rows(r))) for r in data[:2]] + list(map(filled, data[2:]))
    assert_rows(out, list(results(*operands)))
    assert_slopes(reference, list(map(js.Ragged.with_values, data, grads)), operands, 1e-4)
    at = [[reference(*operands, w=w + h * d) for d in np.eye(2)] for h in (-1e-6, 1e-6)]
    assert_close(of_w, np.diff(at, axis=0)[0] / 2e-6, 1e-4)


def test_integer_times_keep_every_bit():
    x, time = js.from_list([[[0.0], [1.0]]]), js.from_list([[1_700_000_000, 1_700_000_001]])

    def only_later(s, h, i, j, tq, tk):
        return jnp.where(tk > tq, s, -jnp.inf)

    out = js.attention(x, x, x, score_mod=only_later, q_data=time, k_data=time)
    assert_rows(out, [[[1], [0]]])


@pytest.mark.parametrize(("wrong", "max_length"), [(-1, None), (4, None), (3, 2)])
def test_a_traced_length_out_of_range_spoils_only_its_sequence(wrong, max_length):
    q, k = js.from_list([[[1.0]]] * 3, capacity=4), js.from_list([[[1.0]], [[2.0]] * 3, [[3.0]]])
    options = {"max_length": max_length, "return_residual": True}
    out, lse = jax.jit(lambda n: js.attention(q, k, k, key_lengths=n, **options))(
        np.int32([1, wrong, 1])
    )
    assert_rows(out, [[[1]], [[np.nan]], [[3]]])
    assert_rows(lse, [[1], [np.nan], [3]])


def test_a_request_that_outgrows_its_cache_spoils_no_other_and_recovers():
    @functools.partial(jax.jit, donate_argnums=0)
    def step(cache, filled, new):
        cache = js.update_slice(cache, new, filled)
        out = js.attention(new, cache, cache, causal=True, key_lengths=filled + new.lengths)
        return cache, js.last(out)[:, 0]

    cache = js.from_lengths(jnp.zeros((16, 1)), [4] * 4)
    new = js.from_list([[[1.0]], [[2.0]], [[3.0]], [[4.0]]])
    cache, out = step(cache, np.int32([0, 4, 0, 0]), new)
    assert_close(out, [1, np.nan, 3, 4])
    cache, out = step(cache, np.int32([1, 0, 1, 1]), new)
    assert_close(out, [1, 2, 3, 4])


def test_update_slice_keeps_offsets_and_tail():
    r = js.from_lengths(np.int32([1, 2, 3, 4, 5, 6, 7]), [3, 0, 2])
    out = js.update_slice(r, js.from_list([[8], [], [9, 0]], capacity=9), [2, 0, 0])
    assert out.values.tolist() == [1, 2, 8, 9, 0, 6, 7]
    assert out.offsets is r.offsets
    assert js.update_slice(r, js.from_list([[], [], []]), 0).values.tolist() == r.values.tolist()


@pytest.mark.parametrize("start", [[0, 1, 0], [0, -1, 0], [0, 2**31 - 1, 0]])
def test_a_traced_overrun_writes_into_no_other_sequence(start):
    r, update = ragged([[1, 2], [3, 4], [5]]), ragged([[7], [8, 9], [6]])
    out = jax.jit(js.update_slice)(r, update, np.int32(start))
    assert_rows(out, [[7, 2], [np.nan, 4] if start[1] < 0 else [3, np.nan], [6]])


def test_a_traced_write_into_an_empty_sequence_is_invalid():
    out = jax.jit(js.update_slice)(ragged([[1], [], [2]]), ragged([[7], [8], []]), 0)
    assert not js.is_valid(out)


def test_an_invalid_update_makes_the_result_invalid():
    r, update = js.from_list([[1.0, 2.0], [3.0, 4.0]]), js.from_list([[7.0], [8.0]])
    out = jax.jit(lambda x: js.update_slice(r, js.Ragged(update.values, x), 0))(np.int32([0, 1, 3]))
    assert_close(jax.jit(js.sum)(out), [9, np.nan])


def test_decoding_in_place_equals_causal_attention():
    """One compiled step takes prompts, single tokens and nothing, and rolls back."""
    x = random_batch([6, 4], (2, 3))
    whole = [dense(s, s, s, window=(np.inf, 0))[0] for s in rows(x)]

    @functools.partial(jax.jit, donate_argnums=0)
    def step(keys, filled, new):
        keys = js.update_slice(keys, new, filled)
        return keys, js.attention(new, keys, keys, causal=True, key_lengths=filled + new.lengths)

    keys = js.from_lengths(jnp.full((16, 2, 3), np.nan), [8, 8])
    plan = [([0, 0], [3, 1]), ([3, 1], [1, 1]), ([4, 2], [2, 0]), ([2, 2], [1, 2])]
    for i, (start, count) in enumerate(np.int32(plan)):
        new = js.resize(js.slice(x, start, length=count), capacity=4)
        with count_compilations() as seen:
            keys, out = step(keys, start, new)
        assert len(seen) == (i == 0)
        assert_trees_close(
            rows(out), [y[a : a + n] for y, a, n in zip(whole, start, count, strict=True)]
        )
