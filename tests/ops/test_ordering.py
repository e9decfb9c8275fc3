"""Top-k along an explicit axis, and the one order that all ops agree on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq as js
from tests.references import order
from tests.support import assert_close, assert_rows, gradient, kernels_of, lists, random_batch, rows

PAIRS = js.from_list([[[1.0, 9.0], [5.0, 2.0], [7.0, 3.0]]])


def test_no_axis_means_within_each_sequence():
    assert lists(js.top_k(PAIRS, 1).values) == lists(js.top_k(PAIRS, 1, axis=1).values)
    assert lists(js.top_k(PAIRS, 1).values) == [[[7, 9]]]
    assert lists(js.top_k(PAIRS, 1, axis=-1).values) == [[[9], [5], [7]]]
    assert lists(js.kth_value(PAIRS, 1, axis=-1)) == [[9, 5, 7]]


@pytest.mark.parametrize("axis", [1, 2, 3, -1, -2, -3])
def test_an_axis_counts_on_the_shape(axis):
    r = random_batch([3, 0, 4], (3, 5))
    assert r.shape == (3, None, 3, 5)
    inner = axis % 4 - 1

    def best(s):
        return np.moveaxis(order(np.moveaxis(s, inner, 0), True)[:2], 0, inner)

    values, indices = jax.jit(lambda r: js.top_k(r, 2, axis=axis))(r)
    chosen = [np.take_along_axis(s, best(s), inner) for s in rows(r)]
    assert_rows(indices, map(best, rows(r)))
    assert_rows(values, chosen, 0)
    second = [s.take(1, inner) if s.shape[inner] else np.zeros((3, 5)) for s in chosen]
    assert_rows(js.kth_value(r, 2, axis=axis), second, 0)
    grad = gradient(lambda r: js.top_k(r, 2, axis=axis).values, r)
    assert_close(grad, np.isin(r.values, np.concatenate(chosen, None)))


def test_an_axis_of_a_nested_batch():
    r = js.Ragged(PAIRS, [0, 0, 1])
    assert lists(js.top_k(r, 1, axis=2).values) == [[], [[[7, 9]]]]
    assert lists(js.top_k(r, 1, axis=3).values) == [[], [[[9], [5], [7]]]]
    for axis in (0, 1):
        with pytest.raises(ValueError, match="runs across sequences"):
            js.top_k(r, 1, axis=axis)


@pytest.mark.parametrize("length", [5, 300])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
def test_all_ops_agree_on_subnormal_numbers(dtype, length, platform):
    steps = np.random.default_rng(0).integers(-100, 100, (4, length))
    x = (steps * float(jnp.finfo(dtype).smallest_subnormal)).astype(dtype)

    @jax.jit
    def run(r):
        places = js.argmax(r), js.argmin(r), js.top_k(r, 1).indices.values
        return js.max(r), js.min(r), places, gradient(js.max, r)

    with jax.enable_x64(dtype == "float64"):
        highest, lowest, places, grad = run(js.from_lengths(x.ravel(), [length] * 4))
    for got, expected in zip(places, [steps.argmax, steps.argmin, steps.argmax], strict=True):
        assert_close(got, expected(1))
    assert_close(np.asarray(grad).reshape(x.shape).argmax(1), steps.argmax(1))
    assert np.asarray(highest).tobytes() == x[range(4), steps.argmax(1)].tobytes()
    assert np.asarray(lowest).tobytes() == x[range(4), steps.argmin(1)].tobytes()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_no_nan_reaches_the_top_k_of_a_gpu_with_its_sign_set(dtype, monkeypatch):
    """XLA's kernel for a small k misorders those."""
    seen, top_k = [], jax.lax.top_k

    def recorded(keys, k):
        jax.debug.callback(seen.append, keys)
        return top_k(keys, k)

    monkeypatch.setattr(jax.lax, "top_k", recorded)
    x = np.array([np.nan, 1, -np.nan, np.inf, -np.inf, 0, -0.0], dtype)
    with kernels_of("gpu"):
        for largest in (False, True):
            assert_close(js.top_k(x, 7, largest=largest).indices, order(x, largest))
    jax.effects_barrier()
    keys = np.float32(seen)
    assert len(keys) == 2
    assert not np.signbit(keys[np.isnan(keys)]).any()
