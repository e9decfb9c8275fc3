"""The small verbs, beyond what the table of ops covers."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq as js
from tests.support import assert_close, gradient, lists, ragged, random_batch, rows, tail_of

pytestmark = pytest.mark.usefixtures("unoptimized")

SEQS = [[3, 1, 3], [], [5, 4]]
DOCUMENTS = [[[1, 2], [], [3]], [], [[4, 5, 6]]]
R, DEEP = js.from_list(SEQS, capacity=7), js.from_list(DOCUMENTS, levels=2, capacity=(6, 8))
both_ways = pytest.mark.parametrize("run", [lambda fn: fn, jax.jit], ids=["eager", "jit"])


def test_where_takes_the_operands_of_arithmetic():
    assert lists(js.where(R > 2, 1, 0)) == [[1, 0, 1], [], [1, 1]]
    assert lists(js.where(R > 3, 0.5, R)) == [[3, 1, 3], [], [0.5, 0.5]]
    pairs = R[..., None] * np.array([1, 10])
    assert lists(js.where(R > 4, pairs, [0, -1]))[2] == [[5, 50], [0, -1]]
    assert lists(js.where([True, False], pairs, 0))[2] == [[5, 0], [4, 0]]
    for dtype in (jnp.int8, jnp.bfloat16):
        assert js.where(R > 2, R.astype(dtype), 7).dtype == dtype
    r = ragged([[1, -2]], [np.nan])
    assert jax.grad(lambda w: js.sum(js.where(r > 0, r, w)).sum())(2.0) == 1


@pytest.mark.parametrize("n", [0, 1, -1, 3, -3, 2**70])
def test_shift(n):
    expected = [[s[t - n] if 0 <= t - n < len(s) else -1 for t in range(len(s))] for s in SEQS]
    assert lists(js.shift(R, n, fill=-1)) == expected


@both_ways
def test_slice_runs_to_the_end(run):
    assert lists(run(lambda r: js.slice(r, [1, 0, 2]))(R)) == [[1, 3], [], []]
    assert lists(run(lambda r: js.slice(r, 1, clip=True))(R)) == [[1, 3], [], [4]]


@both_ways
def test_resize(run):
    for capacity, count in [(5, 3), (20, 6)]:
        got = run(lambda r, n=capacity, b=count: js.resize(r, capacity=n, num_sequences=b))(R)
        assert (lists(got), got.capacity) == (SEQS + [[]] * (count - 3), capacity)
    assert lists(run(lambda r: js.resize(r, num_sequences=1))(R[:2])) == SEQS[:1]
    spare = js.Ragged(DEEP.values, [0, 3])  # Its last sentence lies in the outer tail.
    got = run(lambda r: js.resize(r, capacity=(3, 3), num_sequences=2))(spare)
    assert (lists(got), bool(js.is_valid(got))) == ([DOCUMENTS[0], []], True)


def test_appending_can_be_a_carry():
    def append(cache, token):
        new = js.from_lengths(jnp.full(3, token), [1, 1, 1])
        return js.concatenate([cache, new], axis=1, capacity=cache.capacity), None

    start = js.resize(R, capacity=11)
    assert lists(jax.lax.scan(append, start, jnp.array([8, 9]))[0]) == [[*s, 8, 9] for s in SEQS]
    assert not js.is_valid(jax.lax.scan(append, start, jnp.arange(4))[0])
    assert lists(js.concatenate([DEEP, DEEP], axis=0, capacity=(8, 12))) == DOCUMENTS * 2
    assert js.concatenate([DEEP, DEEP], axis=2, capacity=(6, 12)).flat_values.shape == (12,)


@both_ways
def test_split_and_flatten(run):
    pieces = run(lambda r: js.split(r, r == 3, capacity=3))(R)
    assert lists(pieces) == [[[3, 1], [3]], [], [[5, 4]]]
    assert lists(run(js.flatten)(pieces)) == SEQS
    assert lists(run(js.flatten)(DEEP)) == [[1, 2, 3], [], [4, 5, 6]]
    words = run(lambda r: js.split(r, r % 2 == 0))(DEEP)
    assert lists(words) == [[[[1], [2]], [], [[3]]], [], [[[4, 5], [6]]]]
    paragraphs = run(lambda r: js.split(r, js.sum(r) == 0))(DEEP)
    assert lists(paragraphs) == [[[[1, 2]], [[], [3]]], [], [[[4, 5, 6]]]]
    assert lists(run(js.flatten)(paragraphs)) == DOCUMENTS


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "uint32", "bool"])
def test_unique_equals_numpy(dtype, platform):
    rng = np.random.default_rng(0)
    seqs = [rng.integers(0, 4, n).astype(dtype) for n in (9, 0, 1, 1, 30, 2)]
    values, counts = js.unique(js.from_list(seqs, capacity=50), return_counts=True)
    expected = [np.unique(np.float32(seq), return_counts=True) for seq in seqs]
    assert (lists(values), lists(counts)) == tuple(
        [x.tolist() for x in xs] for xs in zip(*expected, strict=True)
    )
    assert (values.dtype, counts.dtype, tail_of(counts).any()) == (dtype, np.int32, False)


def test_unique_merges_nans_and_zeros_and_credits_the_first():
    r = ragged([[np.nan, 0.0, -np.nan, -0.0, 2, 2]])
    values, counts = js.unique(r, return_counts=True)
    assert_close(rows(values)[0], [0, 2, np.nan])
    assert lists(counts) == [[2, 2, 2]]
    assert gradient(js.unique, r).tolist() == [1, 1, 0, 0, 1, 0]


@pytest.mark.parametrize("q", [0, 0.1, 0.3, 0.5, 0.999, 1])
def test_quantile_equals_numpy(q):
    r = random_batch([1, 2, 3, 0, 11, 200], (3,))
    expected = [np.quantile(np.float64(s), q, 0) if len(s) else [7] * 3 for s in rows(r)]
    assert_close(js.quantile(r, q, empty=7), expected, 1e-6)
    assert_close(jax.jit(lambda q: js.quantile(r, q, empty=7))(np.float32(q)), expected)


def test_quantile_finds_its_place_in_a_long_sequence():
    """There `q * (L - 1)` in float32 is off by 0.03."""
    length, q = 1_000_004, 0.7
    step = np.float32(np.arange(length) > q * (length - 1))
    assert_close(js.quantile(js.from_list([step]), q), [np.quantile(np.float64(step), q)], 1e-6)


def test_median_of_extreme_values():
    inf, big = np.inf, 3e38
    r = ragged(
        [[1, np.nan, 2], [1, 2, inf], [1, inf], [inf, inf], [-inf, 0, 0], [-big, big], [0.1] * 2]
    )
    assert_close(js.median(r), np.float32([np.nan, 2, inf, inf, 0, 0, 0.1]), 0)
    assert js.median(R).tolist() == [3, 0, 4.5]
    assert lists(js.median(DEEP)) == [[1.5, 0, 3], [], [5]]


def test_quantile_is_differentiable_in_q_and_nan_outside():
    r = ragged([[0, 10, 30]])
    assert_close(jax.grad(lambda q: js.quantile(r, q)[0])(0.75), 40)
    assert_close(jax.vmap(js.quantile, (None, 0))(r, jnp.array([0.25, 1.5])), [[5], [np.nan]])


@pytest.mark.parametrize("side", ["left", "RIGHT"])
@pytest.mark.parametrize(("row", "theirs"), [((), ()), ((), (2,)), ((2,), (2,))], ids=str)
def test_searchsorted_equals_numpy(side, row, theirs, platform):
    def coarse(lengths, row, seed):
        r = random_batch(lengths, row, seed=seed).map(jnp.round)
        return js.where(r == 2, np.nan, r)

    r, x = js.sort(coarse([0, 1, 64, 70, 3], row, 0)), coarse([2, 3, 9, 40, 0], theirs, 1)
    got = jax.jit(lambda r, x: js.searchsorted(r, x, side=side))(r, x)
    for found, seq, wanted in zip(rows(got), rows(r), rows(x), strict=True):
        for at in np.ndindex(row):
            column = (slice(None), *at)
            assert_close(found[column], np.searchsorted(seq[column], wanted[column], side.lower()))


def test_searchsorted_compares_integers_exactly_and_mixes_dtypes():
    times = js.from_list([[2**30, 2**30 + 1, 2**30 + 2]])
    assert lists(js.searchsorted(times, js.from_list([[2**30 + 1]]))) == [[1]]
    assert lists(js.searchsorted(js.from_list([[1, 2]]), js.from_list([[1.5]]))) == [[1]]


def test_cartesian():
    b = js.from_list([[[7, 0], [8, 0]], [[1, 1]], [[9, 9]]])
    first, second = js.cartesian(R, b)
    got = [list(zip(*pair, strict=True)) for pair in zip(lists(first), lists(second), strict=True)]
    assert got == [list(itertools.product(*pair)) for pair in zip(SEQS, lists(b), strict=True)]
    assert first.capacity == 8
    long = js.from_lengths(np.ones(2**16), [2**16])  # Its pairs would wrap round to none.
    assert not js.is_valid(jax.jit(lambda r: js.cartesian(r, r, capacity=4)[0])(long))


@both_ways
@pytest.mark.parametrize("dtype", [bool, np.int64, np.float32])
def test_from_mask_takes_padding_anywhere(run, dtype):
    mask = np.array([[0, 1, 1], [1, 0, 1], [0, 0, 0], [1, 0, 0]], dtype)
    x = np.where(mask, np.arange(12.0).reshape(4, 3), np.nan)
    got = run(lambda x, mask: js.from_mask(x, mask, capacity=6))(x, mask)
    assert (lists(got), tail_of(got).tolist()) == ([[1, 2], [3, 5], [], [9]], [0])


def test_left_padding():
    assert js.to_padded(R, 4, fill=-1, side="left").tolist()[1:] == [[-1] * 4, [-1, -1, 5, 4]]
    assert js.to_padded(R, 2, truncate=True, side="Left").tolist() == [[3, 1], [0, 0], [5, 4]]


@both_ways
def test_allclose(run, platform):
    close, r = run(js.allclose), ragged(SEQS, [np.nan])
    assert close(r, R)
    assert close(r, js.resize(r * (1 + 1e-6), capacity=30))
    assert close(DEEP, js.from_list(DOCUMENTS, levels=2))
    assert close(R[:0], r[:0])
    others = [r * 1.001, ragged([[3, 1], [3], [5, 4]]), R[:2], R[..., None], DEEP, R[:, :1]]
    assert [bool(close(r, other)) for other in others] == [False] * len(others)
    assert not close(DEEP, js.from_list([[[1], [2], [3]], [], [[4, 5, 6]]], levels=2))


def test_allclose_of_nans_large_integers_and_invalid_batches():
    r = ragged([[np.nan, np.inf]])
    assert js.allclose(r, r, equal_nan=True)
    assert not js.allclose(r, r)
    large = js.from_list([[2**30, -(2**31)]])
    assert js.allclose(large, large + 1, rtol=0, atol=1)
    assert not js.allclose(large, large + 1, rtol=0, atol=0)
    assert not js.allclose(large, ~large, rtol=0, atol=9)
    overrun = js.Ragged.unchecked(jnp.ones(2), jnp.array([0, 3]))
    assert not jax.jit(js.allclose)(overrun, overrun)


@both_ways
def test_pytrees_move_alike(run):
    def listed(tree):
        return jax.tree.map(lambda x: x.tolist(), tree, is_leaf=lambda x: isinstance(x, js.Ragged))

    pair = {"x": R, "y": R * 10}
    got = run(lambda pair: js.filter(pair, pair["x"] > 3))(pair)
    assert listed(got) == {"x": [[], [], [5, 4]], "y": [[], [], [50, 40]]}
    got = run(lambda pair: js.slice(pair, 2, clip=True))((R, R * 10))
    assert listed(got) == ([[3], [], []], [[30], [], []])
    data, sizes = {"x": R, "deep": DEEP, "label": np.arange(3)}, {"x": 4, "deep": (2, 6)}
    got = run(lambda data: js.take(data, [2, 1], capacity=sizes))(data)
    assert listed(got) == {"x": [[5, 4], []], "deep": [[[4, 5, 6]], []], "label": [2, 1]}
    ids, keys = np.array([7, 8, 9]), [1, 0, 1]
    for build in (tuple, list, lambda xs: dict(zip("ab", xs, strict=True))):
        got = run(lambda tree: js.group_by(tree, keys, 2))(build([ids, ids / 2]))
        assert listed(got) == build([[[8], [7, 9]], [[4], [3.5, 4.5]]])


def test_group_by_still_reads_a_list_of_rows_as_one_array():
    assert lists(js.group_by([7, 8, 9], [1, 0, 1], 2)) == [[8], [7, 9]]
    assert lists(js.group_by([[1, 1], [0, 0]], [1, 0], 2)) == [[[0, 0]], [[1, 1]]]
    # As many arrays as keys are a pytree like any other.
    assert list(map(lists, js.group_by([np.arange(2), np.ones(2)], [1, 0], 2))) == [
        [[1], [0]],
        [[1], [1]],
    ]
    with pytest.raises(ValueError, match=r"np.stack\(values\)"):
        js.group_by([np.ones(3), np.zeros(3)], [1, 0], 2)
    assert lists(js.group_by({"a": [7, 8]}, [1, 0], 2)["a"]) == [[8], [7]]


def test_gather_by_ragged_ids():
    table, ids = jnp.arange(6.0) * 10, js.Ragged([3, 1, 5, 99], [0, 2, 3])
    assert lists(js.gather(table, ids)) == [[30, 10], [50]]
    assert lists(js.gather(table, ids, run=2, fill=-1)) == [[[30, 40], [10, 20]], [[50, -1]]]
    assert jax.grad(lambda t: js.gather(t, ids).values.sum())(table).tolist() == [0, 1, 0, 1, 0, 1]
    assert_close(jax.jit(js.gather)(table[:5], ids).values, [30, 10, np.nan, 0])


def test_take_along_reads_what_argmax_found():
    r = random_batch([3, 0, 2], (2,))
    expected = [s[s[:, 0].argmax()] if len(s) else [0, 0] for s in rows(r)]
    assert_close(js.take_along(r, js.argmax(r[..., 0])), expected, 0)
    assert np.isnan(jax.jit(js.take_along)(r, np.array([3, 0, -1]))).all()


@pytest.mark.parametrize("capacity", [None, 4])
def test_empty_lists_may_stand_for_ids_and_masks(capacity):
    none, table = js.from_list([[], []], capacity=capacity), jnp.ones((3, 2))
    assert js.embedding_bag(table, none).tolist() == [[0, 0], [0, 0]]
    assert js.scatter_add(table[:2], none, none).tolist() == [[1, 1], [1, 1]]
    for result in (js.gather(table, none), js.take_along(R[:2], none), js.filter(none, none)):
        assert lists(result) == [[], []]


TOO_SMALL = {
    "capacity is 4, but 5 slots": lambda r: js.resize(r, capacity=4),
    "num_sequences is 2, but 3": lambda r: js.resize(r, num_sequences=2),
    "num_sequences is 0, but 3": lambda r: js.resize(r, num_sequences=0),
    "capacity is 9, but 10": lambda r: js.concatenate([r, r], axis=1, capacity=9),
    "capacity is 8, but 10": lambda r: js.concatenate([r, r], axis=0, capacity=8),
    "capacity is 2, but 3 subsequences": lambda r: js.split(r, r == 3, capacity=2),
    "capacity is 12, but 13": lambda r: js.cartesian(r, r, capacity=12)[1],
    "capacity is 1, but 5": lambda r: js.from_mask(*[js.to_padded(r, 3) > 0] * 2, capacity=1),
    "only 0 and 1, got 3": lambda r: js.from_mask(*[js.to_padded(r, 3)] * 2),
    "start is 1 for sequence 1": lambda r: js.slice(r, 1),
}


@pytest.mark.parametrize("message", TOO_SMALL)
def test_what_raises_eagerly_is_invalid_when_traced(message):
    with pytest.raises(ValueError, match=message):
        TOO_SMALL[message](R)
    bad = jax.jit(TOO_SMALL[message])(R)
    assert not js.is_valid(bad)
    later = js.flatten if len(bad.levels) > 1 else lambda r: js.resize(r, capacity=99)
    assert not js.is_valid(jax.jit(later)(bad))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: js.where(True, 1, 2), TypeError, "jnp.where"),
        (lambda: js.where(R > 0, R.astype("int8"), 300), ValueError, "b holds 300"),
        (lambda: js.where(R > 0, R, R.lengths), ValueError, "broadcast"),
        (lambda: js.shift(R, fill=0.5), ValueError, "fill holds 0.5"),
        (lambda: jax.jit(js.shift)(R, 1), TypeError, "n must be a static"),
        (lambda: js.split(R, R), TypeError, "starts must be bool"),
        (lambda: js.flatten(R), ValueError, "r has one"),
        (lambda: js.unique(R[..., None]), ValueError, "needs scalars"),
        (lambda: js.quantile(R, 95), ValueError, "percentile"),
        (lambda: js.quantile(R, [0.1, 0.9]), ValueError, "jax.vmap"),
        (lambda: js.searchsorted(R, R), ValueError, "sequence 0 is not"),
        (lambda: js.searchsorted(R, R[:2]), ValueError, "a sequence for each"),
        (lambda: js.searchsorted(js.sort(R), R, side="up"), ValueError, "side must be"),
        (lambda: jax.jit(js.cartesian)(R, R), TypeError, "capacity= is required"),
        (lambda: js.from_mask(np.ones((2, 3)), np.ones((3, 2))), ValueError, r"mask \[B, T\]"),
        (lambda: js.take({"x": R, "y": np.ones(2)}, [0]), ValueError, "must have 3 rows"),
        (lambda: js.take({"x": R}, [0], capacity={"z": 3}), ValueError, "an entry for"),
        (lambda: js.gather(np.ones(3), R), IndexError, "index holds 3"),
        (lambda: js.gather(np.ones((9, 9)), R, axis=1), ValueError, "reads axis 0"),
        (lambda: js.take_along(R, [0, 0, 0]), IndexError, "Sequence 1 has 0"),
        (lambda: js.take_along(R, [-1, -1, 0]), IndexError, "do not wrap"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
