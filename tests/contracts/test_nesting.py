"""Batches of two and three levels."""

import jax
import numpy as np
import pytest

import jaxseq as js
from tests.records import SMALL
from tests.support import assert_close, gradient, lists, random_batch, rows, tail_of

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
    overrun = js.Ragged.unchecked(r.values.values.values[:9], r.levels[-1])
    assert not js.is_valid(
        fn(js.Ragged.unchecked(js.Ragged.unchecked(overrun, r.levels[1]), r.offsets))
    )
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
