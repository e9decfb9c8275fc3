"""`Ragged`: construction, members, operators, indexing and display."""

import operator
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxseq as js
from tests.support import (
    assert_close,
    assert_rows,
    count_compilations,
    lists,
    normal,
    ragged,
    random_batch,
    rows,
    stack,
)


def test_members():
    r = js.Ragged(np.arange(6.0), np.uint8([0, 0, 2, 2, 5, 5]))
    assert (len(r), r.capacity, r.dtype, r.offsets.dtype) == (5, 6, np.float32, np.int32)
    members = lambda r: [r.lengths, r.segment_ids, r.positions, r.mask]  # noqa: E731
    for got in (members(r), jax.jit(members)(r)):
        assert [x.tolist() for x in got] == [
            [0, 2, 0, 3, 0],
            [1, 1, 3, 3, 3, 5],
            [0, 1, 0, 1, 2, 0],
            [True] * 5 + [False],
        ]


def test_is_an_immutable_pytree_of_two_fields():
    r = ragged([[1, 2], [3]])
    assert [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(r)] == [
        ".values",
        ".offsets",
    ]
    assert jax.tree.structure(r) == jax.tree.structure(js.Ragged.unchecked(0, 0))
    assert jax.eval_shape(lambda r: r, r).values.shape == (3,)
    assert lists(pickle.loads(pickle.dumps(r))) == [[1, 2], [3]]
    with pytest.raises(AttributeError, match="immutable"):
        r.values = r.values
    for convert in (bool, hash, np.asarray):
        with pytest.raises(TypeError):
            convert(r)


def test_constructors_keep_the_tail():
    values = np.float32([1, 2, 9])
    r = js.Ragged(values, [0, 2])
    for built in (
        r,
        r.with_values(values),
        js.from_lengths(values, [2]),
        js.from_segment_ids(values, [0, 0, 1], 1, drop=True),
    ):
        assert built.values.tolist() == [1, 2, 9]


def test_from_list():
    r = js.from_list(iter([[], np.float16([[1, 2]]), []]), capacity=3, num_sequences=4)
    assert (r.dtype, r.values.tolist(), r.offsets.tolist()) == (
        np.float16,
        [[1, 2], [0, 0], [0, 0]],
        [0, 0, 1, 1, 1],
    )
    assert js.from_list([[1], [], [2.5]]).values.tolist() == [1, 2.5]
    assert js.from_list([[], [True]]).dtype == bool
    assert js.from_list([np.zeros((0, 3), np.int8)]).values.shape == (0, 3)
    assert js.from_list([[1, 2]], dtype=jnp.bfloat16).dtype == jnp.bfloat16
    assert len(js.from_list([])) == 0


def test_indexing_and_iteration_compile_nothing():
    seqs = [[1, 2], [], [3], [4, 5, 6]]
    r = ragged(seqs, tail=[9])
    with count_compilations() as seen:
        assert [seq.tolist() for seq in r] == [r[i].tolist() for i in range(-4, 0)] == seqs
        for part in (np.s_[1:3], np.s_[::-2], np.s_[3:1], np.s_[-9:9]):
            assert lists(r[part]) == seqs[part]
    assert not seen
    assert jax.grad(lambda v: r.with_values(v)[3].sum())(r.values).tolist() == [0, 0, 0, 1, 1, 1, 0]


ARITHMETIC = "add sub mul truediv floordiv mod pow lt le eq ne gt ge"


@pytest.mark.parametrize("name", [*ARITHMETIC.split(), "and_", "or_", "xor", "lshift", "rshift"])
def test_binary_operators(name, unoptimized):
    op, values = getattr(operator, name), np.arange(1, 9, dtype=np.int32).reshape(4, 2)
    r, row = js.Ragged(values, [0, 0, 2, 3]), np.int32([2, 3])
    column = r.with_values(values[::-1, 0] // 2 + 1)
    for other, plain in [
        (3, 3),
        (row, row),
        (jnp.asarray(row), row),
        (column, np.asarray(column.values)[:, None]),
    ]:
        assert_rows(op(r, other), np.split(op(values, plain), [0, 2, 3])[:3])
        assert_rows(op(other, r), np.split(op(plain, values), [0, 2, 3])[:3])


def test_unary_operators_and_matmul():
    r = random_batch([2, 0, 1], (3,))
    w, seqs = normal(3, 3), rows(r)
    for op in (operator.neg, operator.pos, abs):
        assert_rows(op(r), map(op, seqs))
    assert_rows(~(r > 0), [s <= 0 for s in seqs])
    assert_rows(r @ w, [s @ w for s in seqs])
    assert_rows(w @ r, [s @ w.T for s in seqs])
    assert_rows(r @ r, [(s * s).sum(1) for s in seqs])


def test_python_scalars_keep_the_dtype():
    r = ragged([[1, -2]], dtype=jnp.bfloat16)
    for result in (r * 2.5, 1 - r, r**2, jax.jit(lambda r, s: r * s)(r, 2.5)):
        assert result.dtype == jnp.bfloat16


@pytest.mark.parametrize("seqs", [[[1.5, 4], [2]], [[], []]], ids=["used", "all empty"])
@pytest.mark.parametrize(
    "fn",
    [
        lambda r, w: r * w,
        lambda r, w: w / r,
        lambda r, w: r**w,
        lambda r, w: r.map(lambda v: w * jnp.log(v - 1)),
        lambda r, w: r.map(lambda v: jnp.sqrt(w * (v - 1))),
    ],
)
def test_the_tail_never_reaches_a_weight(fn, seqs):
    def weight_gradient(tail):
        return jax.grad(lambda w: js.sum(fn(ragged(seqs, tail), w)).sum())(2.0)

    plain = sum(jax.grad(lambda w, s=s: fn(ragged([s]), w).values.sum())(2.0) for s in seqs if s)
    for tail in ([np.nan], [0], [np.inf]):
        assert_close(weight_gradient(tail), plain)


def test_map_sees_new_weights_and_reuses_compiled_code():
    class Scale:
        def __call__(self, v):
            return jax.nn.relu(v * self.weight + self.shift)

    r, layer = ragged([[1, 2]]), Scale()
    layer.weight, layer.shift = jnp.float32(2), 0.0
    assert lists(r.map(layer)) == [[2, 4]]
    layer.weight = jnp.float32(3)
    with count_compilations() as seen:
        assert lists(r.map(layer)) == lists(r.map(lambda v: layer(v))) == [[3, 6]]
    assert not seen
    layer.shift = 1.0
    assert lists(r.map(layer)) == [[4, 7]]


def test_map_keeps_apart_functions_that_differ_only_in_their_derivative():
    r = ragged([[1, 2]])
    for slope in (2.0, 3.0):
        fn = jax.custom_jvp(lambda v: v)
        fn.defjvps(lambda dot, *_, slope=slope: slope * dot)
        assert (
            jax.grad(lambda v, fn=fn: r.with_values(v).map(fn).values.sum())(r.values).tolist()
            == [slope] * 2
        )


class TestCheck(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_is_valid(self):
        for offsets, valid in [
            ([0, 1, 3], True),
            ([0, 1, 4], False),
            ([1, 2, 3], False),
            ([0, 2, 1], False),
        ]:
            assert (
                self.variant(js.is_valid)(js.Ragged.unchecked(jnp.ones(3), jnp.array(offsets)))
                == valid
            )

    def test_check_is_inert_unless_checkified(self):
        bad = js.Ragged.unchecked(jnp.ones(3), jnp.array([0, 4]))
        assert jax.jit(js.check)(bad) is None
        assert "Invalid Ragged" in checkify.checkify(jax.jit(js.check))(bad)[0].get()
        assert checkify.checkify(jax.jit(js.check))(ragged([[1]]))[0].get() is None


def test_repr_survives_anything():
    r, shown = ragged([[1.5], []], tail=[np.nan]), []
    assert repr(r) == "Ragged([[1.5], []], dtype=float32, capacity=2)"
    jax.jit(lambda r: shown.append(r._repr_html_() + repr(r)))(r)
    odd = [
        stack([r, r]),
        js.Ragged.unchecked(0, None),
        jax.eval_shape(lambda: r),
        js.Ragged.unchecked(r.values, jnp.array([0, 9])),
    ]
    for text in shown + [repr(x) for x in odd]:
        assert "Ragged(values=" in text


def test_views_are_bounded_and_escaped():
    lengths = np.r_[10**6, np.ones(10**6 - 1, int)]
    huge = js.from_lengths(np.zeros((2 * 10**6, 2), np.int8), lengths)
    assert len(repr(huge)) < 500
    assert len(huge._repr_html_()) < 20_000
    assert "1,000,000 sequences" in huge._repr_html_()
    assert "3 of 4 slots (75%)" in ragged([[1], [2, 3]], tail=[0])._repr_html_()
    assert "<script>" not in js.Ragged.unchecked("<script>", None)._repr_html_()


def aligned(values):
    """A copy at the kind of address that JAX shares instead of copying."""
    room = np.zeros(values.nbytes + 64, np.uint8)
    start = -room.ctypes.data % 64
    copy = room[start : start + values.nbytes].view(values.dtype)
    copy[:] = values
    return copy


@pytest.mark.parametrize(
    "build",
    [
        js.Ragged,
        lambda v, o: js.from_lengths(v, o[1:]),
        lambda v, o: js.from_segment_ids(v, np.zeros(len(v), np.int32), 1),
        lambda v, o: js.group_by(v, np.zeros(len(v), np.int32), 1),
        lambda v, o: js.from_padded(v[None], o[1:]),
        lambda v, o: js.from_list([v]),
        lambda v, o: js.Ragged(0 * v, o).with_values(v),
        lambda v, o: js.Ragged(0 * v, o).with_flat_values(v),
        lambda v, o: js.Ragged(0 * v, o).map(lambda x: x + v),
        lambda v, o: js.reverse(js.Ragged.unchecked(v, o)),
        lambda v, o: next(js.batches([{"x": v}], capacity={"x": len(v)}, num_sequences=1)).data[
            "x"
        ],
    ],
)
def test_a_batch_never_changes_with_the_arrays_it_was_made_from(build):
    for _ in range(5):
        values, offsets = aligned(np.ones(100_000, np.float32)), aligned(np.int32([0, 100_000]))
        r = build(values, offsets)
        values[:], offsets[1] = 2, 7
        assert np.asarray(r.offsets).tolist() == [0, 100_000]
        assert (np.asarray(r.values) == 1).all()
