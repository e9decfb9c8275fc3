"""What was written against a release, or stored with it, keeps working.

Each folder in `released/` was written by `released/write.py` with the version that names it.
"""

import itertools
import json
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest

import jaxseq as js
from jaxseq._data import resuming
from tests.interop.released import stream, write
from tests.support import assert_trees_close, normal

RELEASES = sorted(Path(write.__file__).parent.glob("*/interface.json"))
# A default may change only where leaving the argument out still does what it did.
NEW_DEFAULTS = {
    ("top_k", "axis"): "None",
    ("kth_value", "axis"): "None",
    ("windows", "start"): "None",
}


@pytest.fixture(params=RELEASES, ids=lambda path: path.parent.name)
def release(request):
    return request.param.parent


@pytest.fixture
def state(release):
    return write.state(json.loads((release / "interface.json").read_text()))


def assert_same(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    assert [x.dtype for x in jax.tree.leaves(got)] == [x.dtype for x in jax.tree.leaves(expected)]
    assert_trees_close(got, expected, 1e-6)


def test_every_release_is_here():
    assert [path.parent.name for path in RELEASES] == ["0.3.0", "0.4.0", "cf57caf", "f7b436a"]


def test_every_call_that_was_legal_still_is(release):
    current = write.interface()
    for name, then in json.loads((release / "interface.json").read_text()).items():
        assert name in current
        if then is None:
            continue
        now = {parameter[0]: parameter for parameter in current[name]}
        for place, (parameter, kind, default) in enumerate(then):
            _, new_kind, new_default = now.pop(parameter)
            assert new_kind == kind, (name, parameter)
            assert kind == "KEYWORD_ONLY" or current[name][place][0] == parameter, name
            assert default is None or new_default == NEW_DEFAULTS.get((name, parameter), default)
        assert all(default is not None for *_, default in now.values()), name


def test_top_k_of_an_array_still_defaults_to_its_last_axis():
    x = normal(3, 4)
    assert_same(js.top_k(x, 2), js.top_k(x, 2, axis=-1))
    assert_same(js.kth_value(x, 2), js.kth_value(x, 2, axis=-1))


def test_a_pickle_opens(release, state):
    assert_same(pickle.loads((release / "state.pickle").read_bytes()), state)


@pytest.mark.parametrize(
    ("module", "name"),
    [("_sequence.top_k", "TopK"), ("_nn.decoded", "Decoded"), ("_recurrent.params", "GRUParams")],
)
def test_a_moved_class_unpickles_before_jaxseq_is_imported(module, name):
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer))"
    stored = f"cjaxseq.{module}\n{name}\n.".encode()
    output = subprocess.check_output([sys.executable, "-c", code], input=stored)
    assert output.decode().strip() == f"<class 'jaxseq.{name}'>"


def test_a_checkpoint_opens(release, state):
    blank = jax.tree.map(jnp.zeros_like, state)
    with ocp.StandardCheckpointer() as checkpointer:
        assert_same(checkpointer.restore(release / "checkpoint", blank), state)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="It was exported for a CPU.")
def test_an_export_runs(release, state):
    exported = jax.export.deserialize(bytearray((release / "model.export").read_bytes()))
    assert_same(exported.call(state), write.model(state))


def stored_streams(version):
    return json.loads(Path(stream.__file__).with_name(f"stream-{version}.json").read_bytes())


@pytest.mark.parametrize("version", range(1, resuming.VERSION + 1))
def test_a_stored_stream_resumes(version):
    assert {"list", "dict", "bytes"} <= stored_streams(version).keys()
    for source, stored in stored_streams(version).items():
        state = stored["state"]
        assert state["version"] == version
        for done in range(len(stored["rest"]) + 1):  # And from each state that follows it.
            first, second = stream.stream(source), stream.stream(source)
            first.set_state(state)
            second.set_state(first.get_state())
            assert stream.describe(second) == stored["rest"][done:]
            assert stream.describe(itertools.islice(first, 1)) == stored["rest"][done : done + 1]
            state = first.get_state()


@pytest.mark.parametrize("source", stream.SOURCES)
def test_a_change_to_the_state_of_a_stream_needs_a_new_version(source):
    batches = stream.stream(source)
    list(itertools.islice(batches, 5))
    assert batches.get_state() == stored_streams(resuming.VERSION)[source]["state"]
