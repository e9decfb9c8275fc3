"""Ops between other ops, with the compiler settings that users have.

XLA may compute an op's input anew for each of its readers, and round it differently each time.
A test's dtypes share a program but no argument: XLA fuses each as if it were alone, and generates
code only once for what they have in common.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq as js
from tests.records import SMALL
from tests.records.helpers import T
from tests.support import (
    assert_close,
    cheap_options,
    kernels_of,
    normal,
    offsets_of,
    random_batch,
    rows,
    total,
    values_of,
)

DTYPES = ["float32", "bfloat16", "float16"]
CHEAP = {**cheap_options(), "xla_backend_optimization_level": 0}
SCALE, SHIFT = 0.7, 0.3  # Neither is exact in any dtype.


def spaced(lengths, row, dtype):
    """Within a sequence no two values are close, so no rounding changes their order."""
    rng = np.random.default_rng(0)
    grid = np.linspace(-1.2, 0.9, max(lengths))
    seqs = [
        rng.permuted(np.broadcast_to(grid, (*row, len(grid))), axis=-1).T[:n] + rng.random() / 50
        for n in lengths
    ]
    return js.from_lengths(np.concatenate([*seqs, np.ones((5, *row))]).astype(dtype), lengths)


def weighted_sum(result):
    out = values_of(result).astype(jnp.float32)
    return (out * (1 + np.random.default_rng(1).random(out.shape, np.float32))).sum()


def each(fn, arguments, **options):
    """`fn` of each tuple of `arguments`, in one program."""
    return jax.jit(lambda tuples: [fn(*args) for args in tuples], **options)(arguments)


@pytest.mark.parametrize("op", SMALL, ids=repr)
def test_fused_equals_unfused(op):
    lengths = [T, 0, 3, 1] * 30 if op.padded else [20, 0, 18, 1, 20, 19, 20, 20] * 2
    batches = [spaced(lengths, (2,) if dtype == "float16" else (), dtype) for dtype in DTYPES]

    def before(x):
        return x * SCALE + SHIFT

    def loss(y, r):
        result = op(r.with_values(y))
        return weighted_sum(result), result

    fused = each(
        jax.value_and_grad(lambda x, r: loss(before(x), r)[0]), [(r.values, r) for r in batches]
    )
    unfused = each(
        jax.grad(loss, has_aux=True),
        [(before(r.values), r) for r in batches],
        compiler_options=CHEAP,
    )

    # The two inputs differ by a rounding, and so may each element of the result.
    # A recurrence also rounds its float32 state in every step, which adds up as a random walk.
    walk = max(lengths) ** 0.5 * float(jnp.finfo("float32").eps) if op.slow else 0
    for dtype, (value, grad), (their_grad, result) in zip(DTYPES, fused, unfused, strict=True):
        step = 4 * float(jnp.finfo(dtype).eps) + walk
        out = np.float32(values_of(result))
        gap = abs(np.float32(value) - weighted_sum(out))
        assert gap <= step * (np.abs(out).sum() + np.sqrt(out.size)), dtype
        expected = np.float32(their_grad) * SCALE
        assert expected.any() == op.smooth, dtype
        size = np.abs(expected).max() or 1
        np.testing.assert_allclose(
            np.float32(grad) / size, expected / size, rtol=step, atol=step, err_msg=dtype
        )


@pytest.fixture
def platform(request):
    """Unlike the shared fixture, this compiles every platform's kernels as users do."""
    with kernels_of(request.param):
        yield


# How XLA fuses for another platform's kernels says little about that platform, so they get one.
SHAPES = [
    ((16, 20), (), "cpu"),
    ((3, 2), (), "cpu"),
    ((40, 500), (8,), "cpu"),
    ((9, 7), (3,), "tpu"),
]
each_shape = pytest.mark.parametrize(
    ("sizes", "row", "platform"), SHAPES, ids=str, indirect=["platform"]
)


def even(sizes, row, dtype):
    count, length = sizes
    return normal(count * length, *row).astype(dtype), offsets_of([length] * count)


def spread_max(r):
    lowest = jnp.full((len(r), *r.values.shape[1:]), -9, r.dtype)
    return js.spread(lowest, r.values, r.segment_ids, mode="max")


EXTREMES = {
    "max": js.max,
    "min": js.min,
    "bag": lambda r: js.embedding_bag(r.values, r.with_values(jnp.arange(r.capacity)), mode="max"),
    "spread": spread_max,
    "running max": lambda r: js.last(js.associative_scan(jnp.maximum, r)),
    "top_k": lambda r: js.top_k(r, 1).values,
}


@each_shape
@pytest.mark.parametrize("name", EXTREMES)
def test_an_extreme_keeps_its_whole_gradient(name, sizes, row, platform):
    def gradients(xs, offsets):
        def loss(x):
            return total(EXTREMES[name](js.Ragged(x * 0.75 + SHIFT, offsets)))

        return [jax.grad(loss)(x) for x in xs]

    x, offsets = even(sizes, row, "float32")
    for grad in jax.jit(gradients)([x, x.astype("bfloat16")], offsets):
        per_sequence = np.float32(grad).reshape(*sizes, *row).sum(1)
        assert_close(per_sequence, np.full((sizes[0], *row), 0.75), 2**-7)  # Ties may share it.


@each_shape
def test_argmax_finds_the_maximum(sizes, row, platform):
    batches = [even(sizes, row, dtype) for dtype in DTYPES]
    results = each(lambda x, offsets: js.argmax(js.Ragged(x * SCALE + SHIFT, offsets)), batches)
    for (x, _), places in zip(batches, results, strict=True):
        seqs = np.float32(x).reshape(*sizes, *row)
        found = np.take_along_axis(seqs, np.asarray(places)[:, None], 1)[:, 0]
        assert_close(found, seqs.max(1), 4 * float(jnp.finfo(x.dtype).eps))


@each_shape
def test_equal_values_stay_equal(sizes, row, platform):
    """Large ones, so that one rounding between two readings would overflow an exponential."""
    count, length = sizes

    def constant(dtype):
        x = normal(count, *row) * (1e3 if dtype == "float16" else 1e9)
        return x.repeat(length, 0).astype(dtype), offsets_of([length] * count)

    def run(x, offsets):
        hot, scaled = js.Ragged(x, offsets) / 0.07, js.Ragged(x * 1.7 + SHIFT, offsets)
        return js.softmax(hot).values, js.log_softmax(hot).values, js.std(scaled), js.var(scaled)

    results = each(run, list(map(constant, DTYPES)))
    for dtype, (weights, logs, *spreads) in zip(DTYPES, results, strict=True):
        step, shape = float(jnp.finfo(dtype).eps), (count * length, *row)
        assert_close(np.float32(weights) * length, np.ones(shape), step)
        assert_close(logs, np.full(shape, -np.log(length)), step)
        assert not np.any(spreads)


@pytest.mark.parametrize("platform", ["cpu", "tpu"], indirect=True)
@pytest.mark.parametrize("row", [(), (3,)], ids=str)
def test_the_gradient_of_logsumexp_sums_to_one(row, platform):
    r = random_batch([20, 1, 200], row)
    grad = jax.jit(jax.grad(lambda x: js.logsumexp(r.with_values(x * 1e9 / 0.07)).sum()))(r.values)
    sums = [s.sum(0) for s in rows(r.with_values(grad * 0.07 / 1e9))]
    assert_close(sums, np.ones((3, *row)))
