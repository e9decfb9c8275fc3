"""An op that only moves rows takes a pytree, and `axis` counts in `r.shape` everywhere."""

import jax
import numpy as np
import pytest
import scipy.special

import jaxseq as js
from tests.support import assert_close, assert_rows, lists, normal, random_batch, rows

pytestmark = pytest.mark.usefixtures("unoptimized")

X = random_batch([3, 1, 2], (2, 3))
IDS = X.with_values(np.arange(9))
TREE = {"x": X, "more": (IDS, [IDS > 2])}
MOVES = {
    "split": lambda r: js.split(r, IDS % 2 == 0, capacity=7),
    "flatten": lambda r: js.flatten(js.split(r, IDS % 2 == 0)),
    "append": lambda r: js.concatenate([r, r], axis=0),
    "join": lambda r: js.concatenate([r, js.reverse(r)], axis=1, capacity=14),
    "repeat": lambda r: js.repeat(r, [2, 0, 1], capacity=9),
    "repeat within": lambda r: js.repeat(r, IDS % 3, axis=1, capacity=9),
    "pad": lambda r: js.pad(r, (1, 2), fill=1),
    "reverse": js.reverse,
    "shift": lambda r: js.shift(r, -1, fill=1),
    "resize": lambda r: js.resize(r, capacity=7, num_sequences=4),
    "first": js.first,
    "last": js.last,
    "cartesian": lambda r: js.cartesian(r, r, capacity=15)[1],
    "cartesian with one batch": lambda r: js.cartesian(r, IDS[:, 1:], capacity=15)[0],
    "update_slice": lambda r: js.update_slice(r, js.slice(r, 1), 0),
    "to_padded": lambda r: js.to_padded(r, 4, side="left"),
    "from_padded": lambda r: js.from_padded(js.to_padded(r, 3), [2, 0, 1]),
    "from_mask": lambda r: js.from_mask(js.to_padded(r, 3), np.eye(3)),
    "from_lengths": lambda r: js.from_lengths(js.last(r), [1, 2]),
}


def each(fn, tree):
    return jax.tree.map(fn, tree, is_leaf=lambda x: isinstance(x, js.Ragged))


@pytest.mark.parametrize("name", MOVES)
def test_a_pytree_gives_what_each_of_its_batches_does(name):
    expected = each(MOVES[name], TREE)
    for got in (MOVES[name](TREE), jax.jit(MOVES[name])(TREE)):
        assert jax.tree.structure(got) == jax.tree.structure(expected)
        assert each(lists, got) == each(lists, expected)


def test_the_options_of_a_dict_may_be_dicts():
    data = {"a": js.from_list([[1, 2], [3]]), "b": js.from_list([[], [0.5]])}
    padded = js.to_padded(data, fill={"a": -1})
    assert each(lists, padded) == {"a": [[1, 2], [3, -1]], "b": [[0], [0.5]]}
    assert each(lambda r: r.capacity, js.resize(data, capacity={"b": 7})) == {"a": 3, "b": 7}


def test_a_list_of_rows_is_one_array_and_a_tuple_a_pytree():
    x, y = normal(2, 3), normal(2, 3, seed=1)
    assert lists(js.from_padded([x, y], [1, 2])) == [x[:1].tolist(), y.tolist()]
    assert lists(js.from_lengths([x, y], [2])) == [[x.tolist(), y.tolist()]]
    assert lists(js.from_padded((x, y), [1, 2])[1]) == [y[0, :1].tolist(), y[1, :2].tolist()]
    assert len(js.from_padded([x, y, x], [1, 2])) == len(js.from_lengths([x, y, x[:, 0]], [2])) == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: js.reverse({"x": X, "y": X.lengths}), r"r\['y'\] must be a Ragged"),
        (lambda: js.shift({"x": X, "ids": IDS}, fill=0.5), "int32 cannot hold"),
        (lambda: js.concatenate([{"x": X}, {"y": X}], axis=0), "same structure"),
        (lambda: js.resize({"x": X}, capacity={"y": 9}), r"entry for r\['y'\]"),
        (lambda: js.from_padded({"x": np.ones((2, 1))}, [1, 2]), r"x\['x'\] has only 1 steps"),
        (lambda: js.concatenate([js.Ragged(X, [0, 3])] * 2, axis=1), "pass axis=2"),
    ],
)
def test_the_error_names_the_leaf(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


REDUCTIONS = {
    **{
        name: (getattr(js, name), getattr(np, name))
        for name in ["sum", "prod", "mean", "var", "std", "max", "min", "any", "all", "median"]
    },
    "pool": (lambda r, axis: js.pool(r, "max", axis=axis), np.max),
    "quantile": (
        lambda r, axis: js.quantile(r, 0.3, axis=axis),
        lambda x, a: np.quantile(x, 0.3, a),
    ),
    "logsumexp": (js.logsumexp, scipy.special.logsumexp),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_every_reduction_takes_an_axis_of_the_shape(name):
    (ours, theirs), flat, nested = REDUCTIONS[name], X.values[:6], js.Ragged(X, [0, 1, 3])

    @jax.jit
    def run(r, nested):
        results = [ours(r, axis=axis) for axis in (1, -1, (2, 3), (0, 1), (0, 1, 2, 3))]
        return *results, ours(nested, axis=2).values

    sequences, last, features, slots, everything, inner = run(X, nested)
    assert_rows(sequences, [theirs(s, 0) for s in rows(X)])
    assert_rows(last, [theirs(s, -1) for s in rows(X)])
    assert_rows(features, [theirs(s, (1, 2)) for s in rows(X)])
    assert_close(slots, theirs(np.asarray(flat), 0))
    assert_close(everything, theirs(np.asarray(flat), None))
    assert_close(inner, sequences)


def test_none_means_everything_and_the_methods_take_empty():
    r = js.from_list([[1.0, 2.0], []])
    assert js.sum(r, axis=None) == 3
    assert r.max(axis=1, empty=-1).tolist() == [2, -1]
    assert r.var(axis=1, ddof=2, empty=7).tolist() == [7, 7]
    assert r[:, :0].mean(empty=5) == 5


@pytest.mark.parametrize("reverse", [False, True])
def test_a_running_sum_of_features(reverse):
    step = -1 if reverse else 1
    expected = [s[:, ::step].cumsum(1)[:, ::step] - s for s in rows(X)]
    assert_rows(js.cumsum(X, axis=2, reverse=reverse, exclusive=True), expected)


def test_nested_batches_join_along_their_innermost_axis():
    r = js.from_list([[[1], []], [[2, 3]]], levels=2)
    for axis in (2, -1):
        assert lists(js.concatenate([r, r], axis=axis)) == [[[1, 1], []], [[2, 3, 2, 3]]]
