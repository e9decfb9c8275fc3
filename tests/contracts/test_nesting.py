"""Batches of two and three levels."""

import jax
import numpy as np
import pytest

import jaxseq as js
from tests.records import SMALL
from tests.support import assert_close, gradient, lists, missing, random_batch, rows, tail_of

pytestmark = pytest.mark.usefixtures("unoptimized")

DOCUMENTS = [[[1, 2], [], [3]], [], [[4, 5, 6]]]
LIBRARY = [[[[1], [2, 3]], []], [], [[[4]], [[], [5]]]]


def deep_batch(levels):
    """The last two of the innermost sequences hold NaN, and lie in the tail of an outer level."""
    inner = random_batch([2, 0, 4, 1, 3, 2], (2,), 14)
    inner = inner.with_values(inner.values.at[7:].set(np.nan))
    if levels == 2:
        return js.Ragged(inner, [0, 0, 3, 4])
    return js.Ragged(js.Ragged(inner, [0, 1, 1, 4, 5]), [0, 2, 2, 3])


def with_overrun(r, level):
    """The last sequence of that level runs past its capacity."""
    if level:
        return js.Ragged.unchecked(with_overrun(r.values, level - 1), r.offsets)
    return js.Ragged.unchecked(r.values, r.offsets.at[-1].set(r.capacity + 1))


def assert_bad_at_every_level(result):
    """Whichever part of it a user goes on with."""
    while isinstance(result, js.Ragged):
        assert not js.is_valid(result)
        result = result.values
    result = np.asarray(result)
    assert (np.isnan(result) | (result == missing(result.dtype))).any()


def leaves(nested, depth):
    return nested if depth == 0 else leaves([item for group in nested for item in group], depth - 1)


@pytest.mark.parametrize("op", [op for op in SMALL if op.nests], ids=repr)
def test_ops_act_on_the_innermost_level(op):
    for levels, fn in [(2, op), (3, jax.jit(op))]:
        r = deep_batch(levels)
        result = fn(r)
        assert js.is_valid(result)
        assert [x.tolist() for x in result.levels[: levels - 1]] == [
            x.tolist() for x in r.levels[:-1]
        ]
        got = leaves(rows(result), levels - 1)
        with np.errstate(all="ignore"):  # The reference reads the outer tail too.
            expected = op.expected(r)[:4]
        for mine, theirs in zip(got, expected, strict=True):
            assert_close(mine, theirs)
        assert not tail_of(result).any()
    for level in range(3):
        assert_bad_at_every_level(fn(with_overrun(r, level)))
    if op.smooth:
        grad = gradient(op, r)
        assert np.isfinite(grad).all()
        assert not grad[7:].any()


@pytest.mark.parametrize(
    ("data", "levels", "room"), [(DOCUMENTS, 2, (20, 30)), (LIBRARY, 3, (20, 30, 40))]
)
def test_outermost_ops(data, levels, room):
    r = js.from_list(data, levels=levels, capacity=room, num_sequences=3)
    assert lists(r) == [lists(x) for x in r] == data
    assert jax.tree.map(np.ndarray.tolist, js.to_list(r)) == data
    assert (len(r), r.capacity, r.lengths.tolist()) == (3, 20, list(map(len, data)))
    assert lists(r[::-1]) == data[::-1]
    picked = [data[2], data[0], data[2]]
    assert lists(js.take(r, [2, 0, 2])) == picked
    assert (
        lists(jax.jit(lambda r, i: js.take(r, i, capacity=room))(r, np.array([2, 0, 2]))) == picked
    )
    assert lists(jax.jit(lambda r: js.concatenate([r, r * 1], axis=0))(r)) == data + data
    assert lists(js.group_by(r, [1, 2, 1], 2, drop=True)) == [[], [data[0], data[2]]]
    assert lists(js.from_lengths(r, [1, 2])) == [data[:1], data[1:]]


def test_arguments_with_one_value_for_each_inner_sequence():
    r = js.from_list(DOCUMENTS, levels=2, capacity=(6, 8))
    half = js.sum(r > 0) // 2
    assert lists(js.slice(r, half, length=half)) == [[[2], [], []], [], [[5]]]
    full = js.from_list([[[1, 2]], [[3]]], levels=2, capacity=(4, 8))
    for run in (lambda fn: fn, jax.jit):  # The spare sequences are too short, but not in use.
        result = run(lambda r: js.slice(r, 0, length=1))(full)
        assert js.is_valid(result)
        assert lists(result) == [[[1]], [[3]]]


R = js.from_list([[1.0, 2.0, 3.0], [4.0, 5.0]])
DEEP = js.from_list([[[1.0, 2.0], [3.0]], [[4.0], [5.0]]], levels=2)
EVERY_LEVEL = {
    "take": lambda r: js.take(r, [1, 0], capacity=(9, 9, 9)[: len(r.levels)]),
    "concatenate": lambda r: js.concatenate([r, r], axis=0),
    "resize": lambda r: js.resize(r, num_sequences=5),
    "group_by": lambda r: js.group_by(r, np.zeros(len(r), int), 1),
    "split": lambda r: js.split(r, r > 2),
    "split of sequences": lambda r: js.split(r, js.sum(r) > 2),
    "flatten": js.flatten,
    "filter of sequences": lambda r: r[js.sum(r) > 0],
    "a slice of sequences": lambda r: r[:, :2],
    "an item of each": lambda r: r[:, -1],
    "the innermost item": lambda r: r[:, :, 0],
    "unique_ids": lambda r: js.unique_ids(r.astype(int), 9)[1],
    "everything": lambda r: r.sum(),
    "update_slice": lambda r: js.update_slice(r, r, 0),
    "the second operand": lambda r: js.cartesian(DEEP, r, capacity=40)[0],
    "other offsets": lambda r: DEEP + r,
}


@pytest.mark.parametrize("name", EVERY_LEVEL)
def test_an_op_that_handles_every_level_hides_no_bad_one(name):
    fn = jax.jit(EVERY_LEVEL[name])
    for level in range(2):
        assert_bad_at_every_level(fn(with_overrun(DEEP, level)))


@pytest.mark.parametrize(
    "overflow",
    [
        lambda r, _: js.split(r, r > 2, capacity=2),
        lambda r, _: js.split(r, r > 2, capacity=0),
        lambda r, _: js.split(r, r > 4, capacity=2),
        lambda _, deep: js.split(deep, js.sum(deep) > 0, capacity=3),
        lambda _, deep: js.take(deep, [0, 1], capacity=(2, 9)),
        lambda _, deep: js.take(deep, [0, 1], capacity=(9, 3)),
        lambda _, deep: js.take(deep, (deep.lengths > 0) * 2, capacity=(9, 9)),
        lambda _, deep: js.concatenate([deep, deep], axis=0, capacity=(4, 99)),
        lambda _, deep: js.resize(deep, capacity=(2, None)),
        lambda _, deep: js.resize(deep, num_sequences=1),
        lambda r, _: js.group_by(r, r.lengths - 2, 1),
        lambda r, _: js.from_lengths(r, r.lengths) * 1,
        # The sequences that fit fill the buffer exactly.
        lambda r, _: js.take(r, [0, 1], capacity=3),
        lambda r, _: js.repeat(r, 2, capacity=6, num_sequences=4),
        lambda r, _: js.from_padded(js.to_padded(r, 3), r.lengths, capacity=3),
    ],
)
def test_an_overflow_shows_at_every_level(overflow):
    assert_bad_at_every_level(jax.jit(overflow)(R, DEEP))


def test_the_sequences_before_an_overflow_keep_their_subsequences():
    result = jax.jit(lambda r: js.sum(js.split(r, r > 2, capacity=3).values))(R)
    assert_close(result, [3, 3, np.nan])
