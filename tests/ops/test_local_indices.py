"""`gather`, `spread` and `take_along` with indices that count within each sequence."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq as js
from tests.support import assert_close, assert_rows, lists, normal, random_batch, rows

NODES = js.from_list([[10.0, 11.0], [], [12.0, 13.0, 14.0]], capacity=7)
OUTSIDE = js.from_list([[2, 0], [0], [-1, 2]])


def test_a_layer_and_its_gradient_equal_segment_sum():
    nodes, rng = random_batch([4, 0, 1, 7], (3,), tail=0), np.random.default_rng(0)
    counts = [300, 0, 2, 9]
    owners = np.arange(4).repeat(counts)
    local = rng.integers(0, np.asarray(nodes.lengths)[owners], (2, len(owners)))
    senders, receivers = (
        js.from_lengths(np.pad(x, (0, 5), constant_values=99), counts) for x in local
    )
    numbered = local + np.asarray(nodes.offsets)[owners]

    def ours(x):
        r = nodes.with_values(x)
        return js.spread(r * 0, js.gather(r, senders), receivers, mode="add").values

    def plain(x):
        return jax.ops.segment_sum(x[numbered[0]], numbered[1], len(x))

    assert_close(ours(nodes.values), plain(nodes.values), 1e-4)
    grads = [jax.grad(lambda x, f=f: jnp.sin(f(x) / 99).sum())(nodes.values) for f in (ours, plain)]
    assert_close(*grads)


def test_the_neighbors_from_knn_are_whole_rows():
    points = random_batch([5, 2, 0], (3,))
    indices = js.knn(points, points, 3).indices
    expected = [
        np.where((i >= 0)[..., None], s[i], 0)
        for s, i in zip(rows(points), rows(indices), strict=True)
    ]
    assert_rows(js.gather(points, indices, fill=0), expected)


def test_spread_is_the_transpose_of_gather_for_several_indices_in_a_slot():
    index = js.from_list([[[0, 1], [1, 1]], [], [[2, 0]]])
    cotangent = normal(3, 2)
    vjp = jax.vjp(lambda x: js.gather(NODES.with_values(x), index).values, NODES.values)[1]
    got = js.spread(NODES * 0, index.with_values(cotangent), index, mode="add")
    assert_close(got.values, vjp(cotangent)[0])


@pytest.mark.parametrize("read", [js.gather, js.take_along])
def test_a_read_never_leaves_its_sequence(read):
    with pytest.raises(IndexError, match=r"holds 2.*Sequence 0 has 2 elements.*fill="):
        read(NODES, OUTSIDE)
    assert lists(read(NODES, OUTSIDE, fill=-1)) == [[-1, 10], [-1], [-1, 14]]
    assert_close(jax.jit(read)(NODES, OUTSIDE).values, [np.nan, 10, np.nan, np.nan, 14])


def test_fill_for_one_position_in_each_sequence():
    assert js.take_along(NODES, js.argmax(NODES), fill=-1).tolist() == [11, -1, 14]
    assert js.take_along(NODES, [2, 0, 2], fill=-1).tolist() == [-1, -1, 14]


def test_a_write_never_leaves_its_sequence():
    ones = OUTSIDE.with_values(np.ones(5, np.float32))
    with pytest.raises(IndexError, match=r"dst_index holds 2.*drop=True"):
        js.spread(NODES, ones, OUTSIDE)
    for run in (js.spread, jax.jit(js.spread, static_argnames="drop")):
        assert_rows(run(NODES, ones, OUTSIDE, drop=True), [[1, 11], [], [12, 13, 1]])


@pytest.mark.parametrize("mode", ["set", "add", "max"])
@pytest.mark.parametrize("wrong", [-1, 3])
def test_a_traced_write_out_of_range_makes_the_batch_invalid(wrong, mode):
    index = js.from_list([[[0, 1]], [], [[2, 0], [1, wrong]]], capacity=5)
    result = jax.jit(lambda i: js.spread(NODES, 99.0 + i * 0, i, mode=mode))(index)
    assert not js.is_valid(result)
    assert (result.values[:2] >= 99).all()
    assert np.isnan(result.values[2:]).all()


def test_graphs_without_edges():
    none = js.from_list([[], [], []])
    assert lists(js.gather(NODES, none)) == [[], [], []]
    assert js.allclose(js.spread(NODES, none, none, mode="max"), NODES)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: js.gather(NODES, [0, 1]), "needs a Ragged index"),
        (lambda: js.gather(NODES, OUTSIDE, run=2), "takes no run"),
        (lambda: js.gather(NODES, OUTSIDE[:2]), "a sequence for each one"),
        (lambda: js.spread(NODES, np.ones(5), OUTSIDE), "three arrays or three batches"),
        (lambda: js.spread(NODES, NODES, OUTSIDE), "equal offsets"),
        (lambda: js.spread(NODES, OUTSIDE, OUTSIDE), "astype"),
        (lambda: js.spread(NODES[..., None], OUTSIDE * 1.0, OUTSIDE), "a row of dst"),
        (lambda: js.spread(NODES, OUTSIDE * 1.0, OUTSIDE, [0]), "takes no src_index"),
        (lambda: js.take_along(NODES, OUTSIDE[..., None]), "use gather"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
