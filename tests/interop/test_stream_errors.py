"""After any error a stream never ends as if it were done, and its state loses nothing."""

import itertools
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxseq as js
from tests.interop.test_resuming import contents

ROWS = [{"index": i, "x": [i] * (1 + i * i % 7 % 4)} for i in range(40)]
SIZES = {"capacity": {"x": 6}, "num_sequences": 3}
MODES = [SIZES, SIZES | {"open_batches": 3}, SIZES | {"open_batches": 2, "num_shards": 2}]
every_mode = pytest.mark.parametrize("sizes", MODES, ids=["plain", "open", "sharded"])


def as_tables(rows):
    return [pa.Table.from_pylist(rows[i : i + 2]) for i in range(0, len(rows), 2)]


every_kind = pytest.mark.parametrize("kind", [list, as_tables])


class Restorable:
    """It raises `error` once, when `method` is called at the item `at` or later."""

    def __init__(self, items, method=None, at=0, error=OSError):
        self.items, self.method, self.at, self.error = items, method, at, error
        self.index = self.reads = 0

    def fail(self, method):
        if method == self.method and self.index >= self.at:
            self.method = None
            raise self.error

    def __iter__(self):
        self.fail("iter")
        return self

    def __next__(self):
        if self.index == len(self.items):
            raise StopIteration
        self.index, self.reads = self.index + 1, self.reads + 1
        self.fail("next")
        return self.items[self.index - 1]

    def get_state(self):
        self.fail("get_state")
        return self.index

    def set_state(self, state):
        self.index = state
        self.fail("set_state")


def until_error(stream, error):
    """The batches before it. Checks that the stream then keeps its state, and keeps raising."""
    got, state = [], stream.get_state()
    with pytest.raises(error):
        for batch in stream:
            got.append(batch)
            state = stream.get_state()
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"stopped at an error: {error.__name__}.*set_state"):
            list(stream)
        assert stream.get_state() == state
    return got


@every_mode
@every_kind
@pytest.mark.parametrize("at", [1, 10, 20])
@pytest.mark.parametrize(
    ("method", "error"), [("next", OSError), ("next", KeyboardInterrupt), ("get_state", OSError)]
)
def test_set_state_recovers_from_an_error_of_the_source(method, error, at, kind, sizes):
    stream = js.batches(Restorable(kind(ROWS), method, at, error), **sizes)
    got = until_error(stream, error)
    stream.set_state(stream.get_state())
    assert contents([*got, *stream]) == contents(js.batches(ROWS, **sizes))


@every_mode
@every_kind
@pytest.mark.parametrize("at", [1, 15])
def test_a_generator_that_died_needs_a_new_one(at, kind, sizes):
    def generate(count):
        yield from kind(ROWS)[:count]
        if count:
            raise OSError

    stream = js.batches(dead := generate(at), **sizes)
    got, state = until_error(stream, OSError), stream.get_state()
    for again in (stream, js.batches(dead, **sizes)):
        with pytest.raises(ValueError, match=r"new iterator|nothing has read from"):
            again.set_state(state)
            next(again)
    stream = js.batches(generate(None), **sizes)
    stream.set_state(state)
    assert contents([*got, *stream]) == contents(js.batches(ROWS, **sizes))


@every_mode
@every_kind
@pytest.mark.parametrize("bad", [[0] * 7, [1, None], [2**40], [[1]]], ids=str)
def test_a_stream_goes_on_once_a_bad_example_is_mended(bad, kind, sizes):
    source = kind([*ROWS[:30], *[{"index": i, "x": bad} for i in (30, 31)], *ROWS[32:]])
    stream = js.batches(source, **sizes)
    got = until_error(stream, ValueError)
    source[:] = kind(ROWS)
    stream.set_state(stream.get_state())
    seen = np.concatenate([data["index"][mask] for data, mask in [*got, *stream]])
    assert sorted(seen) == list(range(40))


def test_a_damaged_file(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), path := tmp_path / "x", row_group_size=20)
    data, start = path.read_bytes(), pq.read_metadata(path).row_group(1).column(0).data_page_offset
    damaged = pq.ParquetFile(pa.BufferReader(data[:start] + b"\xff" * 9 + data[start + 9 :]))
    stream, resumed = (js.batches(file, **SIZES) for file in (damaged, pq.ParquetFile(path)))
    got = until_error(stream, OSError)
    resumed.set_state(stream.get_state())
    assert contents([*got, *resumed]) == contents(js.batches(ROWS, **SIZES))


def test_a_state_outlives_the_buffers_of_the_source():
    def refill(buffer):
        for step in range(4):
            buffer[:] = 10 * step + np.arange(10)
            yield pa.table({"y": buffer})
        buffer[:] = -1
        raise OSError

    stream = js.batches(refill(np.zeros(10, np.int32)), capacity={}, num_sequences=3)
    assert len(until_error(stream, OSError)) == 13


def test_a_set_state_that_fails_stops_the_stream():
    stream = js.batches(Restorable(ROWS, "set_state"), **SIZES)
    start, first = stream.get_state(), next(stream)
    with pytest.raises(OSError):
        stream.set_state(start)
    with pytest.raises(RuntimeError, match="set_state failed"):
        next(stream)
    stream.set_state(stream.get_state())
    assert contents([first, *stream]) == contents(js.batches(ROWS, **SIZES))


def leak(example):
    if example["index"] == 10:
        raise StopIteration
    return example


@pytest.mark.parametrize(
    "source",
    [
        lambda: Restorable(ROWS, "iter", error=StopIteration),
        lambda: Restorable(ROWS, "get_state", error=StopIteration),
        lambda: Restorable(ROWS, "get_state", 10, StopIteration),
        lambda: map(leak, ROWS),
        lambda: filter(leak, ROWS),
    ],
)
def test_a_stray_stop_iteration_is_no_end(source):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(js.batches(source(), **SIZES))


def read_with_interrupt(stream, got, should_interrupt):
    """Asks `should_interrupt` before each line of the batcher."""
    folder = str(Path(js.__file__).parent / "_data")

    def trace(frame, event, _):
        if event == "line" and should_interrupt((frame.f_code, frame.f_lineno, len(got))):
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(folder) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        for batch in stream:
            got.append(batch)
    finally:
        sys.settrace(before)


@pytest.mark.parametrize(
    ("items", "sizes"),
    [(ROWS[:20], MODES[2]), (pa.Table.from_pylist(ROWS[:16]).to_batches(8), SIZES)],
    ids=["rows", "tables"],
)
def test_an_interrupt_at_any_line(items, sizes):
    places = {}
    stream = js.batches(Restorable(items), **sizes)
    states = [stream.get_state(), *(stream.get_state() for _ in stream)]
    expected = []
    read_with_interrupt(js.batches(Restorable(items), **sizes), expected, places.setdefault)
    last = {place[:2]: place for place in places}.values()
    first = [x for x in places if not x[2] and x[0].co_filename.endswith("stream.py")]
    assert len(last) > 200
    for place in [*first, *last]:
        stream, got = js.batches(Restorable(items), **sizes), []
        with pytest.raises(KeyboardInterrupt):
            read_with_interrupt(stream, got, place.__eq__)
        assert stream.get_state() == states[len(got)]
        try:
            got += itertools.islice(stream, 1)
        except RuntimeError:
            stream.set_state(stream.get_state())
        assert contents([*got, *stream]) == contents(expected)
