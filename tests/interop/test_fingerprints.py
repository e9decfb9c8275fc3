"""A stream resumes on the examples that it was saved on, and refuses any others."""

import hashlib
import itertools
import json
import random
import struct

import jax
import numpy as np
import pyarrow as pa
import pytest

import jaxseq as js
from tests.interop.test_resuming import assert_resumes, contents
from tests.interop.test_stream_errors import MODES, ROWS, SIZES, Restorable, as_tables

EVEN = [{"x": [i / 2, 0.0]} for i in range(40)]


def states_of(source, sizes=SIZES):
    """The first, and the one after each batch, as they come back from JSON."""
    stream = js.batches(source, **sizes)
    return json.loads(json.dumps([stream.get_state(), *(stream.get_state() for _ in stream)]))


def assert_refused(source, state, sizes=SIZES):
    stream = js.batches(source, **sizes)
    with pytest.raises(ValueError, match=r"nothing has read from|new iterator"):
        stream.set_state(state)
        stream.set_state(stream.get_state())  # Saving again must not lose the fingerprint.
        next(stream)


@pytest.mark.parametrize("sizes", [*MODES, SIZES | {"num_sequences": 1}], ids=str)
@pytest.mark.parametrize("rows", [ROWS, EVEN], ids=["uneven", "even"])
@pytest.mark.parametrize("kind", [list, pa.Table.from_pylist, as_tables, Restorable])
def test_a_reshuffled_source_is_refused(kind, rows, sizes):
    for state in states_of(kind(rows), sizes)[1:]:
        assert_refused(kind(random.Random(0).sample(rows, 40)), state, sizes)


@pytest.mark.parametrize("read", [1, 12, 40])
def test_a_generator_that_has_been_read_from_is_refused(read):
    for state in states_of(ROWS):
        rest = (row for row in ROWS)
        list(itertools.islice(rest, read))
        assert_refused(rest, state)


@pytest.mark.parametrize(
    "other",
    [
        [{"x": [[1, 2], [3]], "y": 0}, {"x": [[4]], "y": 1}],
        [{"x": [[1], [2, 3]], "y": 0}, {"x": [[4]], "y": 0}],
        [{"x": [[1, 2]], "y": 0}, {"x": [[3], [4]], "y": 0}],
        [{"x": [[1] * 9], "y": 0}] * 2,
    ],
    ids=["label", "inner lengths", "outer lengths", "too large"],
)
def test_every_field_and_level_counts(other):
    sizes = {"capacity": {"x": (4, 4)}, "num_sequences": 2}
    state = states_of([{"x": [[1, 2], [3]], "y": 0}, {"x": [[4]], "y": 0}], sizes)[1]
    assert_refused(other, state, sizes)


@pytest.mark.parametrize("sizes", MODES, ids=str)
def test_rows_and_tables_have_the_same_states(sizes):
    rows = [{**row, "y": [0.1 * i, 1] if i % 3 < 2 else [1, 2]} for i, row in enumerate(ROWS)]
    table = pa.Table.from_pylist(rows).select(["y", "x", "index"])
    types = [("y", pa.list_(pa.float32(), 2)), ("x", pa.list_(pa.int32())), ("index", pa.int64())]
    for source in (table, table.cast(pa.schema(types)), as_tables(rows)):
        assert states_of(source, sizes) == states_of(rows, sizes)


@pytest.mark.parametrize("x64", [False, True])
def test_the_fingerprint_is_the_same_everywhere(x64):
    rows = [{"x": [0.1, -0.0], "a": True}, {"x": np.float16([-np.nan]), "a": -2}]
    with jax.enable_x64(x64):
        state = states_of(rows)[1]
    data = struct.pack("<4q2fI", 1, -2, 2, 1, 0.1, 0, 0x7FC00000)
    assert state["fingerprint"] == {
        "start": 0,
        "stop": 2,
        "sha256": hashlib.sha256(data).hexdigest(),
    }


@pytest.mark.parametrize("sizes", [*MODES, SIZES | {"num_sequences": 1}], ids=str)
@pytest.mark.parametrize("kind", [list, as_tables])
def test_a_source_with_a_state_resumes_after_any_batch(kind, sizes):
    assert_resumes(lambda: Restorable(kind(ROWS)), **sizes)


def test_a_restart_after_every_batch_stays_cheap():
    rows, state, got = ROWS * 5, None, []
    for _ in js.batches(rows, **SIZES):
        stream = js.batches(source := Restorable(rows), **SIZES)
        stream.set_state(state or stream.get_state())
        got.append(next(stream))
        state = stream.get_state()
        assert source.reads < 20
    assert contents(got) == contents(js.batches(rows, **SIZES))


class Carrying(Restorable):
    def __init__(self, extra):
        super().__init__(ROWS)
        self.extra = extra

    def get_state(self):
        return [self.index, self.extra]

    def set_state(self, state):
        self.index, self.extra = state


@pytest.mark.parametrize(
    "extra",
    [
        {1: 2, "1": 3, (4, 5): None, None: True, 0.5: b"\x00"},
        {"b": (), "a": [(1, [2])], "tuple": {"dict": "bytes"}},
        [float("nan"), -float("inf"), -0.0, 2**100, "\ud800"],
        [np.int8(1), np.float64(0.1), np.bool_(True), np.array(3), np.zeros((0, 2), np.uint16)],
        np.arange(6, dtype=">i2").reshape(2, 3).T.copy(order="F"),
        np.array(["a.txt", "bc.txt"]),
        random.Random(0).getstate(),
        np.random.RandomState(0).get_state(),
        np.random.default_rng(0).bit_generator.state,
    ],
    ids=lambda x: type(x).__name__,
)
def test_a_source_gets_its_state_back_as_it_gave_it(extra):
    stream, resumed = js.batches(Carrying(extra), **SIZES), js.batches(new := Carrying(0), **SIZES)
    list(itertools.islice(stream, 9))
    resumed.set_state(json.loads(json.dumps(stream.get_state(), sort_keys=True, allow_nan=False)))
    assert repr(new.extra) == repr(extra)
    assert contents(resumed) == contents(stream)


@pytest.mark.parametrize("extra", [{1}, np.array([None]), np.zeros(1, jax.numpy.bfloat16)], ids=str)
def test_a_state_that_would_not_come_back_is_refused(extra):
    with pytest.raises(TypeError, match="JSON cannot store"):
        js.batches(Carrying(extra), **SIZES).get_state()
