"""`pad`, and `repeat` within sequences, beside NumPy on each sequence."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq as js
from tests.support import assert_close, assert_rows, gradient, lists, random_batch, rows

pytestmark = pytest.mark.usefixtures("unoptimized")

R = random_batch([3, 0, 1, 2, 7], (2,))
COUNTS = R.with_values(np.int32([2, 0, 1, 3, 0, 0, 1, 1, 0, 4, 1, 2, 1, -5, 99, -1]))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect"])
@pytest.mark.parametrize("width", [0, 2, (1, 0), (9, 14)], ids=str)
def test_pad_and_its_gradient(mode, width):
    def padded(x):
        return np.pad(x, width, mode) if len(x) or mode == "constant" else x

    def fn(r):
        return js.pad(r, width, mode=mode)

    sources = [padded(np.arange(len(x)) + 1) for x in rows(R)]  # 0 stands for the fill.
    expected = [np.vstack([[0, 0], x])[i] for x, i in zip(rows(R), sources, strict=True)]
    for result in (fn(R), jax.jit(fn)(R)):
        assert_rows(result, expected)
        assert result.capacity == R.capacity + len(R) * np.broadcast_to(width, 2).sum()
    reads = [np.bincount(i, minlength=1)[1:, None].repeat(2, 1) for i in sources]
    assert_rows(R.with_values(gradient(fn, R)), reads)


def test_each_field_of_a_dict_has_its_own_fill():
    data = {"ids": js.from_list([[5, 6], []]), "weights": js.from_list([[0.5], [2.0]])}
    padded = js.pad(data, (1, 0), fill={"ids": 1})
    assert lists(padded["ids"]) == [[1, 5, 6], [1]]
    assert lists(padded["weights"]) == [[0, 0.5], [0, 2]]


def test_the_sequences_in_an_outer_tail_are_not_padded():
    nested = js.Ragged(js.from_list([[1], [], [2, 3]]), [0, 2])
    for result in (js.pad(nested, 1, fill=9), jax.jit(lambda r: js.pad(r, 1, fill=9))(nested)):
        assert result.values.tolist() == [[9, 1, 9], [9, 9], []]
        assert not result.flat_values[5:].any()


def test_repeat_by_counts_and_its_gradient():
    expected = [x.repeat(n, 0) for x, n in zip(rows(R), rows(COUNTS), strict=True)]
    eager = js.repeat(R, COUNTS, axis=1)
    assert eager.capacity == 16
    traced = jax.jit(lambda r, counts: js.repeat(r, counts, axis=-2, capacity=20))(R, COUNTS)
    for result in (eager, traced):
        assert_rows(result, expected)
    grad = gradient(lambda r: js.repeat(r, r.with_values(COUNTS.values), axis=1, capacity=16), R)
    assert_rows(R.with_values(grad), [n[:, None].repeat(2, 1) for n in rows(COUNTS)])


@pytest.mark.parametrize("times", [0, 1, 3])
def test_an_int_needs_no_capacity_under_jit(times):
    copies, longer, wider = jax.jit(lambda r: [js.repeat(r, times, axis=a) for a in range(3)])(R)
    assert_rows(copies, [x for x in rows(R) for _ in range(times)])
    assert_rows(longer, [x.repeat(times, 0) for x in rows(R)])
    assert_rows(wider, [x.repeat(times, 1) for x in rows(R)])
    assert copies.capacity == longer.capacity == times * R.capacity
    assert js.repeat(R, times, axis=1).capacity == longer.capacity


def test_one_count_with_a_capacity_may_be_traced():
    expected = [x.repeat(2, 0) for x in rows(R)]
    assert_rows(js.repeat(R, 2, axis=1, capacity=27), expected)
    assert_rows(jax.jit(lambda n: js.repeat(R, n, axis=1, capacity=27))(2), expected)


@pytest.mark.parametrize("counts", [[1, 1, -1, 1], [1, 1, 9, 1], [1, 1, 2**31 - 1, 2**31 - 1]])
def test_a_traced_count_that_is_negative_or_too_large_spoils_its_sequence(counts):
    r = js.from_list([[1.0, 2.0], [3.0, 4.0]])
    result = jax.jit(lambda n: js.repeat(r, r.with_values(n), axis=1, capacity=8))(np.int32(counts))
    assert not js.is_valid(result)
    assert_close(jax.jit(js.sum)(result), [3, np.nan])


@pytest.mark.parametrize("capacity", [None, 3001])
def test_the_gradient_of_half_precision_is_summed_in_float32(capacity):
    r = js.from_list([[1.0]]).astype(jnp.bfloat16)
    assert gradient(lambda r: js.repeat(r, 2048, axis=1, capacity=capacity), r).tolist() == [2048]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: js.pad(R, -1), "width must be at least 0"),
        (lambda: js.pad(R, (1, 2, 3)), r"\(left, right\)"),
        (lambda: js.pad(R, 2**29), "capacity with the padding"),
        (lambda: js.pad(R, 1, mode="wrap"), "'constant', 'edge', 'reflect'"),
        (lambda: js.pad(R, 1, mode="edge", fill=2), "fill is for"),
        (lambda: js.pad(COUNTS, 1, fill=0.5), "cannot hold"),
        (lambda: js.repeat(R, -1, axis=1), "must not be negative"),
        (lambda: js.repeat(R, COUNTS - 1, axis=1), "must not be negative"),
        (lambda: js.repeat(R, COUNTS, axis=1, capacity=15), "16 slots are needed"),
        (lambda: js.repeat(R, COUNTS * 1.5, axis=1), "integers"),
        (lambda: js.repeat(R, COUNTS[..., None], axis=1), "one number in each slot"),
        (lambda: js.repeat(R, COUNTS[:, 1:], axis=1), "equal offsets"),
        (lambda: js.repeat(R, R.lengths, axis=1), "js.broadcast"),
        (lambda: js.repeat(R, COUNTS), "pass axis=1"),
        (lambda: js.repeat(R, 2**30, axis=1), "at most"),
        (lambda: js.repeat(R, 2, axis=1, num_sequences=9), "takes no num_sequences"),
        (lambda: js.repeat(R, 2, axis=2, capacity=99), "keeps the capacity"),
        (lambda: js.repeat(js.Ragged(R, [0, 5]), 2, axis=1), "pass axis=2"),
        (lambda: jax.jit(lambda n: js.repeat(R, n, axis=1))(COUNTS), "capacity= is required"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
