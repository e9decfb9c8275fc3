"""Eager calls on small batches, which run padded to a bucket: against `jit`, which does not."""

import copy
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq as js
from jaxseq._core import bucketing
from tests.records import SMALL
from tests.support import assert_rows, assert_trees_close, count_compilations, normal, random_batch

pytestmark = pytest.mark.usefixtures("unoptimized")


def sample(count, capacity, row=(), tail=2, seed=0):
    lengths = np.random.default_rng(seed).multinomial(capacity - tail, np.ones(count) / count)
    return random_batch(lengths, row, capacity, seed=seed)


def nested(r):
    return js.Ragged(r, [0, 0, len(r) // 2, len(r) - 1])


def ids(r):
    return r.with_flat_values(np.arange(len(r.flat_values)) % 3)


def nonempty(r):
    return js.concatenate([r, js.from_lengths(np.ones(len(r)), [1] * len(r))], axis=1)


def take(r):
    return js.take({"r": r, "x": r.lengths}, [1, 0, 1], capacity=2 * r.capacity)


TABLE, KERNEL = jnp.asarray(normal(3, 2)), jnp.asarray(normal(3, 1, 2))
EVERYDAY = {
    **{
        name: getattr(js, name)
        for name in [
            "sum",
            "mean",
            "prod",
            "max",
            "min",
            "argmax",
            "argmin",
            "first",
            "last",
            "var",
            "std",
            "median",
            "logsumexp",
            "any",
            "all",
            "softmax",
            "log_softmax",
            "cumsum",
            "sort",
            "argsort",
            "unique",
            "reverse",
            "shift",
            "is_valid",
        ]
    },
    "properties": lambda r: (r.lengths, r.segment_ids, r.positions, r.mask),
    "operators": lambda r: (2 * r - r, r**2, -r, r > 0, (r > 0) * 0.5, r[..., None] @ TABLE[:1]),
    "astype": lambda r: (r * 9).astype(jnp.int8),
    "ufuncs": lambda r: (np.exp(r), np.maximum(r, 0), np.modf(r), np.clip(r, 0, 1)),
    "methods": lambda r: (r.mean(), r.max(), r[..., None].std(-1), r[..., None].sum((0, 1))),
    "where": lambda r: js.where(r > 0, r, 7),
    "map": lambda r: r.map(
        lambda x: {"y": jnp.where(x > 0, jax.nn.relu(x[:, None] @ TABLE[:1])[:, 0], 1)}
    ),
    "subscripts": lambda r: (
        r[:, 1:],
        r[:, ::-2],
        r[r > 0],
        nonempty(r)[:, -1],
        r[..., None][..., 0],
    ),
    "broadcast": lambda r: js.broadcast(js.sum(r), r),
    "top_k": lambda r: (js.top_k(r, 2), js.kth_value(r, 2)),
    "slice": lambda r: js.slice(nonempty(r), 0, length=1),
    "take": take,
    "repeat": lambda r: js.repeat(r, 2, capacity=2 * r.capacity, num_sequences=2 * len(r) + 1),
    "concatenate": lambda r: [js.concatenate([r, ids(r), -r], axis=axis) for axis in (0, -1)],
    "split": lambda r: (js.split(r, r > 0), js.flatten(js.split(r, r > 0))),
    "windows": lambda r: (js.windows(r, 2), js.windows(r, 2, stride=2, padding=1)),
    "conv1d": lambda r: js.conv1d(r[..., None], KERNEL, stride=2, padding="causal"),
    "conv2d": lambda r: js.conv2d(r[..., None, None], KERNEL[:, None], stride=2),
    "conv_transpose1d": lambda r: js.conv_transpose1d(r[..., None], KERNEL, stride=2),
    "pad": lambda r: (js.pad(r, (1, 0), fill=3), js.pad(r, (0, 1), mode="edge")),
    "repeat within": lambda r: (
        js.repeat(r, 2, axis=-1),
        js.repeat(r, (r > 0) * 2, axis=-1, capacity=2 * len(r.flat_values)),
    ),
    "reshape": lambda r: js.reshape(js.windows(r, 2), 1),
    "resize": lambda r: js.resize(r, capacity=r.capacity + 1, num_sequences=len(r) + 1),
    "take_along": lambda r: (js.take_along(r, js.argsort(r)), js.take_along(r, js.argmax(r))),
    "gather": lambda r: (js.gather(TABLE, ids(r)), js.gather(r, ids(r), fill=5), r[js.argsort(r)]),
    "spread": lambda r: js.spread(r, r, ids(r), mode="add", drop=True),
    "embedding_bag": lambda r: js.embedding_bag(TABLE, ids(r), weights=r),
    "scatter_add": lambda r: js.scatter_add(np.ones((len(r), 3), np.float32), ids(r), r),
    "searchsorted": lambda r: js.searchsorted(js.sort(r), r),
    "cartesian": lambda r: js.cartesian(r, js.top_k(r, 2).values, capacity=2 * len(r.flat_values)),
    "allclose": lambda r: (js.allclose(r, r), js.allclose(r, r + 1)),
    "group_by": lambda r: js.group_by(
        {"r": r, "x": r.lengths}, np.arange(len(r)) % 5, 4, drop=True
    ),
    "padding": lambda r: [js.to_padded(r[:, :3], 3, side=side) for side in ("left", "right")],
    "from_padded": lambda r: js.from_padded(js.to_padded(r[:, :3], 3), r[:, :3].lengths),
    "from_mask": lambda r: js.from_mask(js.to_padded(r[:, :3], 3), js.sequence_mask(r.lengths, 3)),
    "scans": lambda r: (
        js.associative_scan(jnp.add, r),
        js.scan(lambda c, x: (c + x, c), np.ones(len(r), np.float32), r),
    ),
    "pairs": lambda r: (js.gram(r[..., None]), js.knn(r[..., None], r[..., None], 2).values),
}
NESTED = """sum softmax sort operators map broadcast top_k concatenate split windows take_along
gather spread searchsorted cartesian allclose is_valid pad"""


def types_of(tree):
    leaves, structure = jax.tree.flatten(tree)
    return [(x.shape, x.dtype, x.weak_type) for x in leaves], structure


def assert_as_jitted(fn, r):
    got, expected = fn(r), jax.jit(fn)(r)
    assert types_of(got) == types_of(expected)
    assert all(isinstance(x, jax.Array) for x in jax.tree.leaves(got))
    assert_trees_close(got, expected, 2e-5)


@pytest.mark.parametrize("name", EVERYDAY)
def test_a_new_size_compiles_nothing_and_gives_what_jit_does(name):
    fn = EVERYDAY[name]
    fn(sample(5, 12))
    with count_compilations() as seen:
        fn(sample(7, 14, seed=1))
    assert not seen
    assert_as_jitted(fn, sample(7, 14, seed=1))


@pytest.mark.parametrize("name", EVERYDAY)
def test_both_sides_of_the_first_boundary(name):
    assert_as_jitted(EVERYDAY[name], sample(64, 65, tail=0))
    assert_as_jitted(EVERYDAY[name], sample(65, 64, tail=0))


@pytest.mark.parametrize("size", [n + i for n in bucketing.BUCKETS[2:] for i in (0, 1)])
def test_both_sides_of_every_other_boundary(size):
    def several(r):
        return [EVERYDAY[name](r) for name in ("sum", "properties", "top_k", "take")]

    assert_as_jitted(several, sample(size, size + 1 - size % 2 * 2, tail=0))


@pytest.mark.parametrize("name", NESTED.split())
def test_nested_batches(name):
    assert_as_jitted(EVERYDAY[name], nested(sample(7, 30)))


def test_indexing_each_level_of_a_nested_batch():
    r = js.from_list([[[1, 2], [3]], [[4]], [[5], [6], [7, 8]]], levels=2, capacity=(7, 9))
    assert_as_jitted(
        lambda r: (r[:, 0], r[:, :, -1], r[:, 1:], js.take(r, [2, 2], capacity=(6, 9))), r
    )


@pytest.mark.parametrize("op", SMALL, ids=repr)
def test_every_op_is_right_on_both_sides_of_a_boundary(op):
    """One side pads only the tail, and the other only the sequences."""
    for count, capacity in [(64, 65), (65, 64)]:
        r = random_batch(np.resize([0, 3, 1, 0, 1, 0], count), (2,), capacity)
        got = op(r)
        assert_rows(got, op.expected(r))
        assert types_of(got) == types_of(jax.eval_shape(op, r))


@pytest.mark.parametrize("op", SMALL, ids=repr)
def test_every_op_works_in_the_debugging_modes(op):
    r = random_batch([0, 5, 0, 1, 4, 0], (2,), 13)
    arguments, expected = jax.device_put(op.arguments(r)), op.expected(r)
    for mode in (jax.checking_leaks, jax.disable_jit):
        with mode():
            assert_rows(op(r, arguments), expected)


@pytest.mark.parametrize("op", SMALL, ids=repr)
def test_every_op_works_under_a_transfer_guard(op, monkeypatch):
    """The guard is on within each public function, and off for the record's own arithmetic."""

    def guarded(fn):
        def call(*args, **options):
            with jax.transfer_guard("disallow"):
                return fn(*args, **options)

        return call

    for name in (name for name in js.__all__ if inspect.isfunction(getattr(js, name))):
        monkeypatch.setattr(js, name, guarded(getattr(js, name)))
    for name in ("map", "mean", "__getitem__", "__mul__", "__add__", "__array_ufunc__"):
        monkeypatch.setattr(js.Ragged, name, guarded(getattr(js.Ragged, name)))
    if op.fn.__module__.startswith("jaxseq"):
        op = copy.copy(op)
        op.fn = guarded(op.fn)
    r = random_batch([0, 5, 0, 1, 4, 0], (2,), 13)
    assert_rows(op(r), op.expected(r))


def test_a_gradient_works_in_the_debugging_modes():
    r = sample(3, 9, (2,))

    def loss(x):
        y = js.softmax(r.with_values(x)).map(jax.nn.relu)
        return js.scan(lambda c, x: (c * x + 1, c), js.mean(y), js.attention(y, y, y))[0].sum()

    for mode in (jax.checking_leaks, jax.disable_jit):
        with mode():
            got = jax.grad(loss)(r.values)
        assert_trees_close(got, jax.jit(jax.grad(loss))(r.values))


WEIGHTS = normal(8, 4096)


@pytest.mark.parametrize(
    ("fn", "row"),
    [
        (js.reverse, (2**13,)),
        (js.gram, (128,)),
        (lambda r: js.to_padded(r, 32_768), (4,)),
        (lambda r: r.map(lambda x: x @ WEIGHTS), (8,)),
        (lambda r: r.map(lambda x: jnp.tanh(x @ WEIGHTS) @ WEIGHTS.T), (8,)),
        (lambda r: js.gather(WEIGHTS, ids(r)), ()),
        (lambda r: js.embedding_bag(WEIGHTS, ids(r)), ()),
        (lambda r: js.windows(r, 4096), ()),
        (lambda r: js.scan(lambda c, x: (c, jnp.tanh(x @ WEIGHTS) @ WEIGHTS.T), (), r), (8,)),
    ],
)
def test_a_call_that_padding_would_make_costly_runs_at_its_own_size(fn, row):
    fn(sample(2, 9, row))
    with count_compilations() as seen:
        fn(sample(3, 10, row))
    assert len(seen) == 1


def test_too_large_a_result_raises():
    with pytest.raises(jax.errors.JaxRuntimeError, match="Out of memory"):
        js.to_padded(js.from_list([np.ones((1, 2**17), np.float32)]), 2**30)


def test_nothing_is_padded_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(bucketing._Padder, "rows", None)
    assert_as_jitted(lambda r: r + 1, sample(3, 9))


def test_sizes_that_follow_from_the_data_compile_nothing():
    def run(r):
        return js.to_padded(r, side="left"), js.take(r, [1, 1]), js.repeat(r, 2), r[0, :1], repr(r)

    run(sample(5, 12))
    r = js.from_list([[1.0, 2.0], [3.0], []])
    with count_compilations() as seen:
        padded, taken, repeated, item, _ = run(r)
    assert not seen
    assert padded.tolist() == [[1, 2], [0, 3], [0, 0]]
    assert (taken.capacity, repeated.capacity, len(repeated), item.tolist()) == (2, 6, 6, [1])


def test_thousands_of_sizes_keep_a_few_programs():
    with count_compilations() as seen:
        for n in range(1, 2001):
            r = js.from_lengths(np.ones(n, np.int16), [n // 2, n - n // 2])
            assert js.sum(r * 3).tolist() == [n // 2 * 3, (n - n // 2) * 3]
    assert len(seen) <= 2 * 4


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x / len(x),
        lambda x: x + jnp.ones(len(x)).sum(),
        lambda x: x * jnp.ones(len(x))[::-1].cumsum()[::-1, None],
        lambda x: x + jnp.arange(len(x))[::-1, None],
        lambda x: x * np.arange(6)[:, None],
        lambda x: x @ jnp.ones(6),
        lambda x: x + jnp.ones(6),
        lambda x: x + jnp.ones((6, 6)).sum(0),
        lambda x: x[np.arange(6), (x[:, 0] > 0) * 5],
        lambda x: x.at[-1].set(0),
        lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
        lambda x: jnp.arange(6.0),
        lambda x: jnp.full((6, 2), 3.0),
    ],
)
def test_a_function_in_map_sees_the_true_size_once(fn):
    calls, r = [], sample(3, 6, (6,), tail=0)
    got = r.map(lambda x: calls.append(x.shape) or fn(x))
    assert calls == [(6, 6)]
    assert_trees_close(got.values, fn(r.values))


@pytest.mark.parametrize(
    "then",
    [
        lambda r: r,
        lambda r: -r * 2 + 1,
        lambda r: np.maximum(np.exp(r), 1),
        lambda r: r.map(lambda x: x * np.ones((), jnp.bfloat16)),
        lambda r: r.map(jnp.tanh),
        lambda r: js.where(r > 0, 1.0, r),
        lambda r: r[r > 0][:, :2][..., None],
        js.reverse,
        js.shift,
        js.sort,
        js.last,
        lambda r: js.to_padded(r, 9),
        lambda r: js.concatenate([r, r], axis=0),
        lambda r: js.broadcast(js.first(r), r),
    ],
)
def test_a_weak_type_is_kept_as_in_jnp(then):
    def fn(r):
        return then((r > 0) * 0.5) * np.ones((), jnp.bfloat16)

    assert fn(sample(3, 9)).dtype == jnp.bfloat16
    assert_as_jitted(fn, sample(3, 9))


def test_jit_tells_a_weak_result_from_a_strong_array():
    scale = jax.jit(lambda x: x * np.ones((), jnp.bfloat16))
    weak, strong = ((sample(3, 9) > 0) * 0.5).values, jnp.ones(9)
    assert [scale(x).dtype for x in (weak, strong, weak)] == ["bfloat16", "float32", "bfloat16"]


def test_a_weak_type_goes_where_it_does_in_jnp():
    weak, half = (sample(3, 9) > 0) * 0.5, np.ones((), jnp.bfloat16)
    assert (js.sum(weak) * half).dtype == (jnp.sum(weak.values) * half).dtype == np.float32
    assert (weak[:1] * half).dtype == (weak[0] * half).dtype == jnp.bfloat16
    assert js.scan(lambda c, x: (c, x * half), (), weak)[1].dtype == jnp.bfloat16


@pytest.mark.parametrize(
    "fn",
    [
        js.sum,
        js.is_valid,
        list,
        lambda r: (r[0], r[:1], r[r.lengths > 1], r[[2, 0]], r[1, :1], r[:, 1:], r + 1),
        lambda r: (r.lengths, r.positions, r.mask, r.segment_ids),
        lambda r: js.from_lengths(r.values, r.lengths),
        lambda r: js.allclose(r, r[:1]),
    ],
)
def test_a_result_stays_on_the_device_of_its_batch(fn):
    device = jax.devices("cpu")[1]
    for x in jax.tree.leaves(fn(jax.device_put(sample(3, 9), device))):
        assert x.devices() == {device}


def test_a_concrete_batch_under_jit_is_not_padded():
    r = sample(3, 9)
    assert "[64" not in str(jax.make_jaxpr(lambda: js.softmax(r))())
