"""An eager op always runs a function as it is now, and never compiles the same program twice."""

import functools
import sys
import types

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq as js
from tests.support import assert_close, count_compilations, lists, ragged

R = ragged([[1, 2]])
FACTOR = 2.0


def times_global(v):
    return v * FACTOR


def with_import(v):
    from tests.ops.test_callables import FACTOR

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


def test_a_changed_random_seed_offset_is_seen():
    def noisy(v):
        return v + jax.random.uniform(jax.random.key(0))

    for offset in (1, 0):
        jax.config.update("jax_random_seed_offset", offset)
        assert_close(R.map(noisy).values, noisy(R.values))


def clipped_gradient(limit):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -limit, limit),))
    return identity


def through_map(act, w):
    return js.sum(R.map(lambda v: act(v * w))).sum()


def through_scan(act, w):
    return js.scan(lambda c, x: (act(c + x * w), None), jnp.zeros(1), R)[0].sum()


def through_associative_scan(act, w):
    return js.last(js.associative_scan(lambda a, b: act(a + b), R * w)).sum()


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["value", "grad"])
@pytest.mark.parametrize("act", [jnp.tanh, jax.nn.relu, jax.nn.softplus], ids=lambda f: f.__name__)
@pytest.mark.parametrize("loss", [through_map, through_scan, through_associative_scan])
def test_the_same_program_compiles_once(loss, act, transform):
    def run(w):
        return transform(functools.partial(loss, act))(w)

    first, second = jnp.float32(0.5), jnp.float32(0.25)
    run(first)
    with count_compilations() as seen:
        result = run(second)
    assert not seen
    assert_close(result, jax.jit(run)(second))


def test_a_backward_rule_compiles_once_and_is_never_stale():
    def slope(limit):
        return jax.grad(functools.partial(through_map, clipped_gradient(limit)))(1.0)

    assert (slope(0.5), slope(0.25)) == (1.5, 0.75)
    with count_compilations() as seen:
        assert slope(0.5) == 1.5
    assert not seen


def test_rules_that_differ_only_in_their_second_derivative():
    def curvature(bend):
        slope = jax.custom_jvp(jnp.ones_like)
        slope.defjvp(lambda x, dot: (slope(*x), bend * dot[0]))
        act = jax.custom_jvp(lambda x: x)
        act.defjvp(lambda x, dot: (act(*x), slope(*x) * dot[0]))
        return jax.grad(jax.grad(functools.partial(through_map, act)))(1.0)

    assert [curvature(bend) for bend in (1.0, 2.0, 1.0)] == [5, 10, 5]


def test_map_of_several_batches_makes_every_tail_inert():
    a, b = ragged([[1, 2], [3]], [np.nan]), ragged([[2, 4], [3]], [0])

    def loss(w, top, bottom):
        pair = a.with_values(top), b.with_values(bottom)
        return js.sum(js.map(lambda x, y: w * x / y, *pair)).sum()

    slope, of_top, of_bottom = jax.grad(loss, (0, 1, 2))(2.0, a.values, b.values)
    assert slope == 2
    assert_close(of_top, [1, 0.5, 2 / 3, 0])
    assert_close(of_bottom, [-0.5, -0.25, -2 / 3, 0])
    assert "map(fn, a, b)" in js.Ragged.map.__doc__


def test_map_refuses_batches_that_do_not_line_up():
    with pytest.raises(ValueError, match="equal offsets"):
        js.map(jnp.add, R, ragged([[1], [2]]))
    with pytest.raises(TypeError, match="at least one Ragged"):
        js.map(jnp.add)


def test_host_offsets_are_checked_on_every_call():
    offsets = np.int32([0, 2])
    r = js.Ragged.unchecked(R.values, offsets)
    assert js.sum(r).tolist() == [3]
    offsets[1] = 5
    with pytest.raises(ValueError, match="past the capacity"):
        js.sum(r)


KEY, ONES = jax.random.key(0), js.from_lengths(np.ones((14, 32), np.float32), [5, 0, 7])


def drop(key, x):
    return nn.Dropout(0.5, deterministic=False).apply({}, x, rngs={"dropout": key})


@pytest.mark.parametrize(
    ("call", "fix"),
    [
        (lambda key: js.scan(lambda c, x: (c, drop(key, x)), (), ONES), "among xs"),
        (lambda _: js.scan(lambda c, x: (c, drop(jax.random.PRNGKey(1), x)), (), ONES), "among xs"),
        (
            lambda key: js.scan(lambda c, x: (c + jax.random.gamma(key, 2), x), np.ones(3), ONES),
            "among xs",
        ),
        (lambda key: js.associative_scan(lambda a, b: a + drop(key, b), ONES), "in elems"),
        (
            lambda key: js.attention(ONES, ONES, ONES, score_mod=lambda s, *_: drop(key, s)),
            "dropout= and key=",
        ),
    ],
)
def test_one_draw_for_every_step_is_refused(call, fix):
    for run in (call, jax.jit(call)):
        with pytest.raises(ValueError, match=f"key that it closes over.*{fix}"):
            run(KEY)


def test_keys_move_as_their_data_does():
    keys = ONES.with_values(jax.random.split(KEY, ONES.capacity))
    data = keys.map(jax.random.key_data)
    for move in (
        lambda r: js.concatenate([r, js.reverse(r)], axis=1),
        lambda r: js.resize(r, capacity=20),
    ):
        assert js.allclose(move(keys).map(jax.random.key_data), move(data))
    with pytest.raises(TypeError, match="key_data"):
        js.shift(keys)


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_a_batch_of_keys_gives_each_step_its_own_mask(make_key):
    keys = ONES.with_values(jax.random.split(make_key(0), ONES.capacity))
    expected = jax.vmap(drop)(keys.values, ONES.values)[:12]
    assert len(np.unique(expected, axis=0)) == 12

    def total(values):
        xs = keys, ONES.with_values(values)
        dropped, used = js.scan(lambda c, x: (c, (drop(*x), x[0])), (), xs)[1]
        return dropped.sum(), (dropped, used)

    for run in (jax.grad(total, has_aux=True), jax.jit(jax.grad(total, has_aux=True))):
        grad, (dropped, used) = run(ONES.values)
        assert_close(dropped.values[:12], expected)
        assert_close(grad[:12], expected)
        assert used.dtype == keys.dtype
        assert (used[2] == keys.values[5:12]).all()


def test_a_draw_that_follows_the_carry_or_the_element_is_accepted():
    def from_carry(key, x):
        key, own = jax.random.split(key)
        return key, drop(own, x)

    def from_element(carry, x):
        return carry, drop(jax.random.fold_in(KEY, x[0]), x[1])

    for _, dropped in [
        js.scan(from_carry, jax.random.split(KEY, 3), ONES),
        js.scan(from_element, (), (ONES.with_values(np.arange(14)), ONES)),
    ]:
        assert len(np.unique(dropped.values[:12], axis=0)) == 12
