"""pickle, Orbax and jax.export."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxseq as js
from tests.support import assert_trees_close, random_batch


def softsign(x):
    return x / (1 + jnp.abs(x))


def state():
    key, r = jax.random.key(0), random_batch([2, 0, 1], (3,), tail=0)
    return {
        "batch": r,
        "nested": js.Ragged(r, [0, 1, 3]),
        "gru": js.GRUParams.init(
            key, 3, 2, reset_after=False, use_bias=False, activation=jax.nn.relu
        ),
        "lstm": js.LSTMParams.init(key, 3, 2, dtype=jnp.bfloat16, activation=softsign),
    }


def assert_same(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    assert_trees_close(got, expected, 0)


def test_pickle():
    assert_same(pickle.loads(pickle.dumps(state())), state())


def test_a_new_pickle_names_no_private_module():
    stored = pickle.dumps((state(), js.Batch({}, None), js.TopK(1, 2), js.Decoded(1, 2), js.sum))
    assert b"jaxseq" in stored
    assert b"jaxseq._" not in stored


def test_pickles_of_version_0_1_still_open():
    stored = (
        b"cjaxseq._recurrent.params\n_unpickle\n(cjaxseq._recurrent.params\nGRUParams\n"
        b"(Vinput_kernel\nI1\nVrecurrent_kernel\nI2\nVinput_bias\nNVrecurrent_bias\nN"
        b"Vactivation\nVjax.nn:relu\nVgate_activation\nVjax.nn:sigmoid\nVreset_after\nI00\ndtR."
    )
    assert pickle.loads(stored) == js.GRUParams(1, 2, activation=jax.nn.relu, reset_after=False)
    r = pickle.loads(
        b"cbuiltins\ngetattr\n(cjaxseq._core.ragged\nRagged\nVunchecked\ntR(I1\nI2\ntR."
    )
    assert (r.values, r.offsets) == (1, 2)


def test_orbax(tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", state())
        checkpointer.wait_until_finished()
        assert_same(
            checkpointer.restore(tmp_path / "step", jax.tree.map(jnp.zeros_like, state())), state()
        )
        by_name = checkpointer.restore(tmp_path / "step")
    assert set(by_name["batch"]) == {"values", "offsets"}
    assert set(by_name["lstm"]) == {
        "input_kernel",
        "recurrent_kernel",
        "input_bias",
        "recurrent_bias",
    }


def test_export():
    @jax.jit
    def fn(state, batch):
        return state, js.top_k(js.gru(state["gru"], batch.data["x"])[1], 1)

    args = state(), js.Batch({"x": state()["batch"]}, np.ones(3, bool))
    restored = jax.export.deserialize(jax.export.export(fn)(*args).serialize())
    assert_same(restored.call(*args), fn(*args))


def test_export_refuses_an_activation_without_a_name():
    params = js.GRUParams.init(jax.random.key(0), 1, 1, activation=lambda x: x)
    with pytest.raises(ValueError, match="top level of a module"):
        jax.export.export(jax.jit(lambda p: p))(params).serialize()
