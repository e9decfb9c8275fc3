"""Strided copies, windows, spread and gather against NumPy loops."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxseq as js
from tests.support import assert_close, normal

pytestmark = pytest.mark.usefixtures("unoptimized", "platform")

BOXES = [
    ((), ()), ((4,), (3,)), ((4,), (-2,)), ((2, 3), (7, 2)), ((2, 3), (1, 5)), ((3, 2), (0, 1)),
    ((2, 1, 3), (-9, 99, 2)), ((2, 2, 2), (4, -12, 1)), ((2, 0), (5, 1)),
    ((3, 2), (6, 1)), ((2, 2), (-6, 2)), ((1,) * 7 + (2, 2), (1,) * 7 + (5, 1)),
]  # fmt: skip
OVERLAPPING = [((3, 3), (1, 1)), ((2, 4), (3, -2))]


def places(shape, strides, offset):
    return [offset + int(np.dot(index, strides)) for index in np.ndindex(*shape)]


@pytest.mark.parametrize(("shape", "strides"), BOXES + OVERLAPPING)
def test_strided_reads_and_writes(shape, strides):
    x, block = normal(5, 6), normal(*shape, seed=1)
    dense = tuple(int(np.prod(shape[i + 1 :])) for i in range(len(shape)))

    def both(x, block, offset):
        copied = js.strided_copy(
            x, block, shape, dst_strides=strides, src_strides=dense, dst_offset=offset
        )
        return js.as_strided(x, shape, strides, offset=offset), copied

    traced = jax.jit(both)
    grad = jax.jit(jax.grad(lambda block, offset: both(x, block, offset)[1].sum()))
    for offset in [*range(-24, 48, 3), 13, -(2**31), 2**31 - 1]:
        where, written, winners = places(shape, strides, offset), x.flatten(), {}
        for i, place in enumerate(where):
            if 0 <= place < x.size:
                written[place], winners[place] = block.flat[i], i
        read = np.reshape([x.flat[p] if 0 <= p < x.size else np.nan for p in where], shape)
        inside = all(0 <= place < x.size for place in where)
        for got in [traced(x, block, offset)] + ([both(x, block, offset)] if inside else []):
            assert_close(got[0], read, 0)
            assert_close(got[1], written.reshape(x.shape), 0)
        assert_close(
            grad(block, offset).ravel(), np.isin(range(block.size), list(winners.values())), 0
        )


@pytest.mark.parametrize(("shape", "strides"), [box for box in BOXES if 0 not in box[0]])
def test_boxes_compile_to_slices(shape, strides):
    def copy(x, a, b):
        return js.strided_copy(
            x, x, shape, dst_strides=strides, src_strides=strides, dst_offset=a, src_offset=b
        )

    text = jax.jit(copy).lower(normal(5, 6), 0, 0).as_text()
    assert "dynamic_update_slice" in text
    assert "gather" not in text
    assert "scatter" not in text


@pytest.mark.parametrize("shape", [(2, 3), (4, 5), (6, 2), (0, 2)])
def test_windows_are_cut_and_never_shifted(shape):
    x, block = normal(4, 5), normal(*shape, seed=1)

    def both(start):
        return js.crop(x, start, shape, fill=-1), js.paste(x, block, start, drop=True)

    traced = jax.jit(both)
    for start in itertools.product([-(2**31), -7, -2, -1, 0, 1, 3, 4, 2**31 - 1], repeat=2):
        cropped, pasted = np.full(shape, -1.0), x.copy()
        for i, j in np.ndindex(*shape):
            if 0 <= start[0] + i < 4 and 0 <= start[1] + j < 5:
                cropped[i, j], pasted[start[0] + i, start[1] + j] = (
                    x[start[0] + i, start[1] + j],
                    block[i, j],
                )
        for got in (both(start), traced(start)):
            assert_close(got[0], cropped, 0)
            assert_close(got[1], pasted, 0)


@pytest.mark.parametrize("size", [7, 90])
@pytest.mark.parametrize("mode", ["set", "add", "max", "min"])
@pytest.mark.parametrize(
    ("axis", "run", "dtype"), [(0, 1, "float32"), (1, 2, "int32"), (-1, 3, "float32")]
)
def test_spread_and_gather(axis, run, dtype, mode, size):
    dst = np.moveaxis(normal(size, 2, 3) * 9, 0, axis).astype(dtype)
    src = np.moveaxis(normal(6, 2, 3, seed=1) * 9, 0, axis).astype(dtype)
    to, source = np.array([[3, 0], [3, -1], [size - 1, 4]]), np.array([[0, 3], [1, 2], [2, 0]])
    combine = {"set": lambda a, b: b, "add": np.add, "max": np.maximum, "min": np.minimum}[mode]
    expected, runs = np.moveaxis(dst, axis, 0).copy(), []
    for i, c in itertools.product(range(to.size), range(run)):
        runs.append(np.take(src, source.flat[i] + c, axis))
        if 0 <= to.flat[i] + c < size:
            expected[to.flat[i] + c] = combine(expected[to.flat[i] + c], runs[-1])
    expected, options, at = np.moveaxis(expected, 0, axis), {"axis": axis, "run": run}, axis % 3
    gathered = js.gather(src, source, **options)
    assert_close(
        gathered, np.stack(runs, at).reshape(*src.shape[:at], 3, 2 * run, *src.shape[at + 1 :]), 0
    )
    assert_close(js.spread(dst, src, to, source, mode=mode, drop=True, **options), expected)
    assert_close(jax.jit(lambda i: js.spread(dst, gathered, i, mode=mode, **options))(to), expected)


def test_spread_max_splits_the_gradient_among_ties():
    def spread(dst, src):
        return js.spread(dst, src, [0, 0, 1, 1, 5], mode="max", drop=True).sum()

    grads = jax.grad(spread, (0, 1))(jnp.array([3.0, 0, 1]), jnp.array([3.0, 3, 2, 1, 1]))
    assert_close(grads[0], [1 / 3, 0, 1])
    assert_close(grads[1], [1 / 3, 1 / 3, 1, 0, 0])


def test_spread_adds_bools_as_or():
    assert js.spread(np.zeros(3, bool), [True, True, False], [0, 0, 1], mode="add").tolist() == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: js.gather(x, [2, 0, 2], axis=1, run=2),
        lambda x: js.spread(x, x * x, [1, 0, 1], mode="min"),
        lambda x: js.as_strided(x, (3, 3), (2, 1)),
        lambda x: js.paste(x, js.crop(x, (-1, 1), (2, 2), fill=0), (2, 0), drop=True),
        lambda x: js.top_k(x, 2).values,
    ],
)
def test_check_grads(fn):
    with jax.enable_x64(True):
        check_grads(
            jax.jit(lambda x: jnp.sin(fn(x))),
            (np.float64(normal(3, 4)),),
            order=2,
            modes=["fwd", "rev"],
        )


@pytest.mark.parametrize("count", [3, 300])
def test_writes_can_be_transposed_directly(count):
    index, cotangent = np.arange(count) % 2, normal(40, 8)
    zeros, src = np.zeros((40, 8), np.float32), normal(count, 8)

    def pull(fn):
        return jax.linear_transpose(fn, src)(jnp.asarray(cotangent))[0]

    assert_close(pull(lambda x: js.spread(zeros, x, index, mode="add")), cotangent[index], 0)
    assert_close(
        pull(lambda x: js.spread(zeros, x, index))[-3:], cotangent[index[-3:]] * [[0], [1], [1]], 0
    )
