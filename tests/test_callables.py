"""An eager op reuses the trace of a function only while nothing that it reads has changed."""

import functools
import sys
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq as js
from jaxseq._core import program
from tests.support import lists, ragged

R = ragged([[1, 2]])
FACTOR = 2.0


def times_global(v):
    return v * FACTOR


def with_import(v):
    from tests.test_callables import FACTOR

    return v * FACTOR


@pytest.mark.parametrize(
    "fn",
    [
        times_global,
        with_import,
        jax.vmap(times_global),
        functools.partial(lambda f, v: f(v), times_global),
        eqx.nn.Lambda(times_global),
        lambda v: (lambda: v * FACTOR)(),
        lambda v: v * globals()["FACTOR"],
        lambda v: v * sys.modules[__name__].FACTOR,
    ],
)
def test_a_changed_global_is_seen(fn, monkeypatch):
    assert lists(R.map(fn)) == lists(R.map(fn)) == [[2, 4]]
    monkeypatch.setattr(sys.modules[__name__], "FACTOR", 3.0)
    assert lists(R.map(fn)) == [[3, 6]]


@pytest.mark.parametrize(
    "box", [[2.0], {0: 2.0}, np.float32([2]), np.full(10**5, 2, np.float32)], ids=range(4)
)
def test_a_change_in_place_is_seen(box):
    def fn(v):
        return v * box[0]

    assert lists(R.map(fn)) == [[2, 4]]
    box[0] = 3.0
    assert lists(R.map(fn)) == [[3, 6]]


def test_a_changed_variable_default_or_attribute_is_seen():
    weight, options = jnp.float32(1), types.SimpleNamespace(shift=0.0)

    def fn(carry, x, shift=0.0):
        return (carry + x * float(weight) + shift + fn_holder.shift,) * 2

    def fn_holder():
        pass

    def final(fn):
        return js.scan(fn, jnp.zeros(1), R)[0].item()

    fn_holder.shift = 0.0
    assert final(fn) == 3
    weight = jnp.float32(2)
    assert final(fn) == 6
    fn.__defaults__ = (1.0,)
    assert final(fn) == 8
    fn_holder.shift = 1.0
    assert final(fn) == 10
    for options.shift in (1.0, 2.0):
        assert final(lambda c, x: (c + options.shift,) * 2) == 2 * options.shift


def test_a_changed_setting_is_seen():
    def fn(v):
        return v + jnp.ones(1, int)

    assert lists(R.map(fn)) == [[2, 3]]
    with jax.numpy_dtype_promotion("strict"), pytest.raises(ValueError, match="promotion"):
        R.map(fn)


def test_a_function_that_calls_itself():
    def power(v, n=3):
        return v * power(v, n - 1) if n > 1 else v

    assert lists(R.map(power)) == [[1, 8]]


def test_an_unchanged_function_is_traced_once(monkeypatch):
    weight, cell = jnp.ones(()), eqx.nn.Linear("scalar", "scalar", key=jax.random.key(0))

    def run():
        R.map(jax.nn.relu).map(lambda v: jnp.tanh(v * weight))
        js.scan(lambda c, x: (cell(c + x), c), jnp.zeros(1), R)
        js.associative_scan(jnp.add, R)

    run()
    monkeypatch.setattr(program, "_trace", lambda *args, **kwargs: pytest.fail("Traced again."))
    run()


def test_host_offsets_are_checked_on_every_call():
    offsets = np.int32([0, 2])
    r = js.Ragged.unchecked(R.values, offsets)
    assert js.sum(r).tolist() == [3]
    offsets[1] = 5
    with pytest.raises(ValueError, match="past the capacity"):
        js.sum(r)
