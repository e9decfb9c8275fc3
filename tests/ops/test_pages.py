"""A paged cache against dense float64, with NaN in every unused page and row."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq as js
from tests.references import reference_attention
from tests.support import assert_close, assert_rows, assert_trees_close, normal, random_batch, rows

JUNK = [-1, 2**31 - 1, 0, -(2**31)]
KEYS = np.int32([5, 150, 2, 0, 71, 16, 300])
PROMPTS, ONE_EACH = [3, 1, 0, 2, 70, 5, 1], [1, 1, 1, 1, 0, 1, 1]


def table_for(lengths, page_size):
    """Shuffled pages, of which three are left over. The entries beyond a length are junk."""
    counts = -(-lengths // page_size)
    pages = np.random.default_rng(0).permutation(counts.sum() + 3)
    table = np.resize(np.int32(JUNK), (len(lengths), counts.max() + 1))
    table[np.arange(table.shape[1]) < counts[:, None]] = pages[3:]
    return table, len(pages)


def places(row, length, page_size):
    return row[np.arange(length) // page_size], np.arange(length) % page_size


def paged(seqs, table, pages, page_size):
    pool = np.full((pages, page_size, *seqs[0].shape[1:]), np.nan, seqs[0].dtype)
    for row, seq in zip(table, seqs, strict=True):
        pool[places(row, len(seq), page_size)] = seq
    return pool


def read(pool, table, lengths):
    pool = np.float64(pool)
    return [pool[places(row, n, pool.shape[1])] for row, n in zip(table, lengths, strict=True)]


def cache(page_size, dtype="float32"):
    table, pages = table_for(KEYS, page_size)
    seqs = (rows(random_batch(KEYS, (2, size), seed=size)) for size in (3, 2))
    return table, *(paged(x, table, pages, page_size).astype(dtype) for x in seqs)


def dense(q, k, v, table, lengths, **options):
    operands = map(np.float64, rows(q)), read(k, table, lengths), read(v, table, lengths)
    return [reference_attention(*x, **options) for x in zip(*operands, strict=True)]


def check(q, k, v, table, lengths, tolerance=1e-5, **options):
    """The result, and the slope along one direction in each of q, k and v."""
    cotangent = normal(q.capacity, 4, 2, seed=4)

    def loss(qkv, table, lengths):
        queries, paging = q.with_values(qkv[0]), {"key_lengths": lengths, "page_table": table}
        out = js.attention(queries, *qkv[1:], **paging, **options)
        return (out.values * cotangent).sum(), out

    def reference(values, k, v):
        with jax.enable_x64(True):
            outs = dense(q.with_values(values), k, v, table, lengths, **options)
        return np.vdot(np.concatenate(outs), cotangent[: q.offsets[-1]])

    grads, out = jax.jit(jax.grad(loss, has_aux=True))([q.values, k, v], table, lengths)
    assert_rows(out, dense(q, k, v, table, lengths, **options), tolerance)
    qkv = [np.float64(x) for x in (q.values, k, v)]
    for i, grad in enumerate(map(np.float64, grads)):
        assert not grad[np.isnan(qkv[i])].any()
        step = np.float64(normal(*grad.shape, seed=5))
        low, high = (reference(*qkv[:i], qkv[i] + h * step, *qkv[i + 1 :]) for h in (-1e-6, 1e-6))
        assert abs(np.vdot(grad, step) - (high - low) / 2e-6) <= tolerance * np.linalg.norm(grad)


@pytest.mark.parametrize(
    ("queries", "page_size", "options"),
    [
        (PROMPTS, 16, {"causal": True}),
        (PROMPTS, 1, {"window": (20, 3)}),
        (ONE_EACH, 7, {"score_mod": lambda s, h, i, j: s - (i - j) / 99}),
        (ONE_EACH, 512, {"window": (140, 0), "scale": 0.3}),
    ],
    ids=["causal", "window", "decoding", "one page"],
)
def test_attention_through_pages(queries, page_size, options, platform):
    table, k, v = cache(page_size)
    check(random_batch(queries, (4, 3), sum(queries) + 1), k, v, table, KEYS, **options)


def test_half_precision():
    table, k, v = cache(16, jnp.bfloat16)
    q = random_batch(ONE_EACH, (4, 3), 7).astype(jnp.bfloat16)
    check(q, k, v, table, KEYS, 2**-6)


@pytest.mark.parametrize("queries", [[1, 1, 1], [9, 2, 5]], ids=str)
def test_the_gradients_of_shared_pages_add(queries, platform):
    """The last sequence has more keys than the pool has rows."""
    table, lengths = np.int32([[1, 0, 9, 9], [1, 2, 9, 9], [1, 1, 0, 1]]), np.int32([8, 5, 16])
    k, v = normal(3, 4, 2, 3, seed=1), normal(3, 4, 2, 2, seed=2)
    check(random_batch(queries, (4, 3), sum(queries)), k, v, table, lengths, window=(13, 0))


def test_the_other_options_give_what_they_give_on_a_contiguous_cache():
    table, pages = table_for(KEYS, 8)
    q, k, times = random_batch(PROMPTS, (3,)), random_batch(KEYS, (3,)), random_batch(KEYS, seed=1)
    pool, time_pool = (paged(rows(r), table, pages, 8) for r in (k, times))

    def attend(k, times, **paging):
        options = {"q_data": q[..., 0], "k_data": {"t": times}, "return_residual": True}
        score_mod = lambda s, h, i, j, query, key: s + query * key["t"]  # noqa: E731
        return js.attention(q, k, k, score_mod=score_mod, max_length=300, **options, **paging)

    assert_trees_close(
        attend(pool, time_pool, page_table=table, key_lengths=KEYS), attend(k, times)
    )


def test_dropout_drops_the_same_pairs_going_back():
    table, k, v = cache(16)
    options = {"key_lengths": KEYS, "page_table": table, "dropout": 0.5, "key": jax.random.key(0)}
    q = random_batch(PROMPTS, (4, 3))
    total, grad = jax.value_and_grad(lambda v: js.attention(q, k, v, **options).values.sum())(v)
    assert_close(np.nansum(grad * v), total, 1e-4)  # It is linear in v.
    assert abs(total - np.concatenate(dense(q, k, v, table, KEYS)).sum()) > 0.1


def test_update_slice_writes_only_its_own_rows():
    table, k, _ = cache(16)
    new = random_batch([5, 100, 0, 0, 1, 16, 17], (2, 3), seed=7)
    start = np.int32([0, 50, 99, 0, 70, 0, 15])
    seqs = list(map(np.float32, read(k, table, KEYS)))
    for seq, at, update in zip(seqs, start, rows(new), strict=True):
        seq[at : at + len(update)] = update
    pools, updates = {"k": k, "v": -k}, {"k": new, "v": -new}
    expected = paged(seqs, table, len(k), 16)
    for write in (js.update_slice, jax.jit(js.update_slice)):
        got = write(pools, updates, start, page_table=table)
        assert_trees_close(got, {"k": expected, "v": -expected}, 0)


@pytest.mark.parametrize("pages", [2, 1000])
def test_of_two_writes_to_a_shared_page_the_last_wins(pages):
    def write(pool, values):
        new = js.from_lengths(values, [2, 1])
        return js.update_slice(pool, new, 0, page_table=[[1], [1]])[:2]

    out, pull = jax.vjp(write, np.zeros((pages, 2), np.float32), np.float32([5, 6, 7]))
    assert_close(out, [[0, 0], [7, 6]])
    of_pool, of_values = pull(np.float32([[1, 2], [3, 4]]))
    assert_trees_close((of_pool[:2], of_values), (np.array([[1, 2], [0, 0]]), np.array([0, 4, 3])))


@pytest.mark.parametrize(
    ("row", "start"),
    [([1, 2], 3), ([1, 2], -1), ([1, 2], 2**31 - 1), ([1, 4], 1), ([-1, 2], 1), ([1, 2**30], 1)],
    ids=str,
)
def test_a_bad_request_writes_nothing_and_spoils_only_itself(row, start):
    @jax.jit
    def step(pool, table, filled):
        new = js.from_list([[[1.0]], [[2.0], [2.0]], [[3.0]]], capacity=5)
        pool = js.update_slice(pool, new, filled, page_table=table)
        return pool, js.attention(
            new, pool, pool, key_lengths=filled + new.lengths, page_table=table
        )

    pool, out = step(
        jnp.zeros((4, 2, 1)), np.int32([[0, -1], row, [3, 9]]), np.int32([0, start, 0])
    )
    assert_close(pool[..., 0], [[1, 0], [0, 0], [0, 0], [3, 0]])
    assert_rows(out, [[[1]], [[0 if start == -1 else np.nan]] * 2, [[3]]])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"key_lengths": None}, TypeError, "needs key_lengths"),
        ({"key_lengths": [1, 5]}, ValueError, "sequence 1 ends at position 5.*2 pages of 2"),
        ({"key_lengths": [3, 1]}, IndexError, "page_table holds -1"),
        ({"page_table": [[0, 1]]}, ValueError, "a row for each of the 2 sequences"),
        ({"page_table": [0, 1]}, ValueError, "page_table must be 2-D"),
        ({"k": js.from_list([[[1.0]], [[1.0]]])}, TypeError, "k must be a plain array"),
        ({"k": np.zeros((3, 0, 1))}, ValueError, "page_size of at least 1"),
        ({"v": np.zeros((3, 4, 1))}, ValueError, "same pages and page_size"),
        ({"implementation": "cudnn", "max_length": 4}, ValueError, "takes no page_table"),
    ],
    ids=str,
)
def test_attention_names_what_is_wrong(change, error, message):
    given = {"k": np.zeros((3, 2, 1)), "v": np.zeros((3, 2, 1)), "key_lengths": [2, 4]}
    given |= {"page_table": [[0, -1], [1, 2]]}
    with pytest.raises(error, match=message):
        js.attention(js.from_list([[[1.0]], [[1.0]]]), **given | change)


@pytest.mark.parametrize(
    ("start", "error", "message"),
    [(4, ValueError, "ends at position 5"), (2, IndexError, "holds 3"), (-1, ValueError, "start")],
)
def test_update_slice_names_what_is_wrong(start, error, message):
    with pytest.raises(error, match=message):
        js.update_slice(np.zeros((3, 2)), js.from_list([[1.0]]), start, page_table=[[0, 3]])


@pytest.mark.parametrize(
    ("lengths", "pages", "width"), [([], 2, 1), ([1, 0], 0, 2), ([1, 0], 2, 0)]
)
def test_nothing_to_read_or_write(lengths, pages, width):
    q, pool = (
        js.from_lengths(np.ones((2, 3)), np.int32(lengths)),
        np.ones((pages, 4, 3), np.float32),
    )
    paging = {"page_table": np.zeros((len(lengths), width), np.int32)}
    out, pull = jax.vjp(lambda x: js.attention(q, x, x, key_lengths=0, **paging).values, pool)
    assert not out.any()
    assert not pull(np.ones_like(out))[0].any()
    nothing = js.from_lengths(q.values, np.zeros(len(lengths), np.int32))
    assert_close(js.update_slice(pool, nothing, 0, **paging), pool)


def test_decoding_on_pages_equals_causal_attention():
    """Two layers in one pool. One compiled step takes prompts, single tokens and nothing."""
    x, table = random_batch([6, 4], (2, 3)), np.int32([[3, 0, 4], [1, 2, -1]])

    @functools.partial(jax.jit, donate_argnums=0)
    def step(pool, filled, new):
        def layer(carry, first_page):
            pool, x = carry
            paging = {"page_table": table + first_page}
            pool = js.update_slice(pool, x, filled, **paging)
            lengths = filled + new.lengths
            return (
                pool,
                js.attention(x, pool, pool, causal=True, key_lengths=lengths, **paging),
            ), 0

        return jax.lax.scan(layer, (pool, new), np.int32([0, 5]))[0]

    whole, pool = rows(x), jnp.full((10, 2, 2, 3), np.nan)
    for _ in range(2):
        whole = [reference_attention(s, s, s, causal=True) for s in whole]
    for start, count in np.int32([([0, 0], [3, 1]), ([3, 1], [1, 1]), ([4, 2], [2, 0])]):
        pool, out = step(pool, start, js.resize(js.slice(x, start, length=count), capacity=4))
        assert_rows(out, [y[a : a + n] for y, a, n in zip(whole, start, count, strict=True)])
