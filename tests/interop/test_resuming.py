"""First-fit packing, and streams that stop after any batch and resume."""

import itertools
import json
import pickle

import grain
import jax
import numpy as np
import orbax.checkpoint as ocp
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxseq as js
from jaxseq._data import tables
from tests.interop.test_batches import EXAMPLES, SIZES
from tests.interop.test_tables import SOURCES, TABLE


def contents(batches):
    return [[(x.dtype, x.shape, x.tobytes()) for x in jax.tree.leaves(b)] for b in batches]


def indices(batches):
    """For each batch and shard, its examples."""
    return [
        [x[real].tolist() for x, real in zip(*np.atleast_2d(data["index"], mask), strict=True)]
        for data, mask in batches
    ]


def first_fit(sizes, limits, shards, max_open):
    done, pending = [], []
    for index, need in enumerate(np.c_[np.ones(len(sizes)), sizes]):
        fits = [batch for batch in pending if (batch[1] + need <= limits).all(1).any()]
        if not fits:
            if len(pending) == max_open:
                done.append(pending.pop(0))
            pending.append(([[] for _ in range(shards)], np.zeros((shards, len(limits)))))
        members, used = (fits or pending[-1:])[0]
        shard = np.where((used + need <= limits).all(1), used.sum(1), np.inf).argmin()
        used[shard] += need
        members[shard].append(index)
    return [members for members, _ in done + pending]


def rows_of(sizes):
    return [{"index": i, "a": [i] * a, "b": [[i, -i]] * b} for i, (a, b) in enumerate(sizes)]


@pytest.mark.parametrize(("shards", "max_open"), [(1, 2), (1, 8), (3, 3)])
@pytest.mark.parametrize(
    "limits", [(3000, 9000, 900), (900, 700, 900), (150, 9000, 900), (900, 9000, 40), (9, 60, 9)]
)
def test_an_example_goes_to_the_oldest_batch_with_space(limits, shards, max_open):
    rng, count = np.random.default_rng(max_open), 4000
    sizes = np.c_[rng.lognormal(1.5, 1, count).clip(0, 60), rng.poisson(0.3, count)].astype(int)
    rows, expected = rows_of(sizes.tolist()), first_fit(sizes, limits, shards, max_open)
    options = {"capacity": {"a": limits[1], "b": limits[2]}, "num_sequences": limits[0]}
    options |= {"num_shards": shards, "open_batches": max_open}
    from_rows = list(js.batches(rows, **options))
    assert indices(from_rows) == expected
    chunks = pa.Table.from_pylist(rows).to_batches(1700)
    assert contents(js.batches(chunks, **options)) == contents(from_rows)


def test_eight_open_batches_fill_long_documents():
    lengths = np.random.default_rng(0).lognormal(np.log(560) - 0.32, 0.8, 4000).clip(1, 2048)
    rows = [{"ids": np.zeros(int(n), np.int8)} for n in lengths]

    def fill(n):
        stream = js.batches(rows, capacity={"ids": 2048}, num_sequences=32, open_batches=n)
        return np.mean([batch.data["ids"].offsets[-1] for batch in stream]) / 2048

    assert fill(1) < 0.82
    assert fill(8) >= 0.97


def assert_resumes(make_source, step=1, **options):
    """From every `step`-th batch, and again from the first batch after that."""
    stream = js.batches(make_source(), **options)
    states, expected = [stream.get_state()], []
    for batch in stream:
        states.append(stream.get_state())
        expected += contents([batch])
    assert stream.get_state() == states[-1]

    def resumed(state):
        stream = js.batches(make_source(), **options)
        stream.set_state(json.loads(json.dumps(state)))
        return stream

    for done in sorted({*range(0, len(states), step), len(expected)}):
        stream = resumed(resumed(states[done]).get_state())
        got, again = list(itertools.islice(stream, 1)), stream.get_state()
        assert contents([*got, *stream]) == expected[done:]
        assert contents(resumed(again)) == expected[done + 1 :]
    return states


@given(
    st.lists(st.tuples(st.integers(0, 6), st.integers(0, 2)), max_size=25),
    st.integers(1, 5),
    st.sampled_from([None, 1, 2]),
    st.integers(1, 4),
    st.sampled_from([None, 1, 4, 30]),
)
def test_stopping_after_any_batch_changes_nothing(sizes, count, shards, max_open, chunk):
    rows = rows_of([*sizes, (1, 1)])
    source = pa.Table.from_pylist(rows).to_batches(chunk) if chunk else rows
    options = {"capacity": {"a": 7, "b": 3}, "num_sequences": count}
    assert_resumes(lambda: iter(source), **options, num_shards=shards, open_batches=max_open)


@pytest.mark.parametrize("source", SOURCES)
def test_every_kind_of_table_resumes(source, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_ROWS", 16)
    assert_resumes(lambda: SOURCES[source](tmp_path), 9, **SIZES, open_batches=3)


def pipeline(seen=None):
    def read(example):
        seen is None or seen.append(example["index"])
        return example

    data = grain.MapDataset.source(EXAMPLES).shuffle(seed=1).repeat(2).map(read)
    return data.filter(lambda x: x["index"] % 7).to_iter_dataset(grain.ReadOptions(0, 0))


class Odd(grain.transforms.Filter):
    def filter(self, example):
        return example["index"] % 2


def loader():
    """Its state is bytes."""
    source = grain.sources.RangeDataSource(0, len(EXAMPLES), 1)
    sampler = grain.samplers.IndexSampler(len(source), shuffle=True, num_epochs=1, seed=0)

    class Read(grain.transforms.Map):
        def map(self, index):
            return EXAMPLES[index]

    return grain.DataLoader(data_source=source, sampler=sampler, operations=[Read(), Odd()])


GRAIN = {
    "dataset": pipeline,
    "iterator": lambda: iter(pipeline()),
    "window shuffle": lambda: grain.experimental.WindowShuffleIterDataset(
        pipeline(), window_size=9, seed=0
    ),
    "loader": loader,
    "tables": lambda: grain.MapDataset.range(0, 60, 11).map(lambda i: TABLE[i : i + 11]),
}


@pytest.mark.parametrize(("shards", "max_open"), [(None, 1), (2, 3)])
@pytest.mark.parametrize("source", GRAIN)
def test_a_grain_pipeline_that_shuffles_and_filters(source, shards, max_open):
    states = assert_resumes(GRAIN[source], 4, **SIZES, num_shards=shards, open_batches=max_open)
    assert states[-1]["source"]["position"] > 0
    assert max(len(json.dumps(state)) for state in states) < 2000


def test_a_source_with_a_state_is_not_read_again_from_its_start():
    stream, seen = js.batches(pipeline(), **SIZES), []
    assert len(list(itertools.islice(stream, 25))) == 25
    resumed = js.batches(pipeline(seen), **SIZES)
    resumed.set_state(stream.get_state())
    assert contents([next(resumed)]) == contents([next(stream)])
    assert len(seen) < 15


def test_an_iterator_that_does_not_implement_its_state_is_counted():
    class Unsaved(itertools.chain):
        def get_state(self):
            raise NotImplementedError

        set_state = get_state

    assert_resumes(lambda: Unsaved(EXAMPLES), 9, **SIZES)


def state_after(count, source=EXAMPLES, **options):
    stream = js.batches(source, **(SIZES | options))
    assert len(list(itertools.islice(stream, count))) == count
    return stream.get_state()


@pytest.mark.parametrize("kind", [list, pa.Table.from_pylist, pd.DataFrame, "parquet"])
def test_the_rows_that_are_skipped_are_not_converted(kind, tmp_path):
    rows = [{**EXAMPLES[0], "ids": [None]}, *EXAMPLES[1:]]
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / "x", row_group_size=7)
    stream = js.batches(
        pq.ParquetFile(tmp_path / "x") if kind == "parquet" else kind(rows), **SIZES
    )
    stream.set_state(state_after(3))
    assert contents(stream) == contents(js.batches(EXAMPLES, **SIZES))[3:]


@pytest.mark.parametrize("later", [[1], []])
def test_the_types_of_earlier_batches_are_kept(later):
    rows = [{"x": np.float16([0.5]), "y": 0.5}] + [{"x": np.int8(later), "y": 1}] * 3
    assert_resumes(lambda: rows, capacity={"x": 2}, num_sequences=1)


def test_a_stream_goes_back_if_its_source_can():
    for source in (EXAMPLES, TABLE, iter(pipeline())):
        stream = js.batches(source, **SIZES)
        state, first = stream.get_state(), contents(stream)
        stream.set_state(state)
        assert contents(stream) == first
    stream = js.batches(iter(EXAMPLES), **SIZES)
    next(stream)
    with pytest.raises(ValueError, match="an iterator that cannot go back"):
        stream.set_state(state_after(2))


def test_the_open_batches_come_before_an_example_that_is_too_large():
    rows = [{"index": i, "x": [0] * n} for i, n in enumerate([3, 3, 1, 5])]
    for source in (rows, pa.Table.from_pylist(rows)):
        stream = js.batches(source, capacity={"x": 4}, num_sequences=4, open_batches=4)
        assert indices([next(stream), next(stream)]) == [[[0, 2]], [[1]]]
        with pytest.raises(ValueError, match="example 3 needs 5 slots"):
            next(stream)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda _: state_after(1, num_sequences=6), ValueError, "num_sequences=6, .*=5"),
        (lambda _: state_after(1, num_shards=1), ValueError, "num_shards=1, .*=None"),
        (lambda _: state_after(1, open_batches=2), ValueError, "open_batches=2, .*=1"),
        (lambda _: state_after(1, capacity={"ids": 17, "frames": 8}), ValueError, "capacity="),
        (lambda _: state_after(30, EXAMPLES * 2), ValueError, "ends after 60 examples"),
        (lambda _: state_after(1, TABLE.drop(["point"])), ValueError, "with the fields"),
        (lambda x: {**x, "position": x["position"] + 1}, ValueError, "damaged"),
        (lambda x: {**x, "skip": {1}}, ValueError, "damaged"),
        (lambda x: {k: x[k] for k in x if k != "fields"}, ValueError, "damaged"),
        (lambda _: {"next_index": 3}, ValueError, "not from the get_state"),
        (lambda x: {**x, "version": 99}, ValueError, "version 99.*Upgrade"),
        (lambda x: json.dumps(x).encode()[:-1], ValueError, "damaged"),
        (json.dumps, TypeError, "json.loads"),
    ],
)
@pytest.mark.parametrize("source", [EXAMPLES, TABLE], ids=["rows", "table"])
def test_a_wrong_state_is_refused(source, change, error, message):
    stream, state = js.batches(source, **SIZES), change(state_after(3))
    with pytest.raises(error, match=message):
        stream.set_state(state)
        next(stream)


def test_orbax_stores_a_state(tmp_path):
    state = state_after(3, pipeline(), open_batches=3)
    with ocp.Checkpointer(ocp.JsonCheckpointHandler()) as checkpointer:
        checkpointer.save(tmp_path / "x", args=ocp.args.JsonSave(state))
        assert checkpointer.restore(tmp_path / "x") == state


@pytest.mark.parametrize("source", [pipeline, loader, lambda: EXAMPLES, lambda: TABLE])
def test_grain_checkpoints_a_stream(source, tmp_path):
    stream, resumed = (js.batches(source(), **SIZES, open_batches=2) for _ in range(2))
    list(itertools.islice(stream, 3))
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(0, args=ocp.args.Composite(data=grain.checkpoint.CheckpointSave(stream)))
        expected = contents(stream)  # Reading on must not change what is being saved.
        manager.wait_until_finished()
        restore = grain.checkpoint.CheckpointRestore(resumed)
        manager.restore(0, args=ocp.args.Composite(data=restore))
    assert expected
    assert contents(resumed) == expected


def test_a_state_acts_as_a_plain_dict():
    state = state_after(3)
    plain = json.loads(json.dumps(state))
    assert state == plain
    assert jax.tree.leaves_with_path(state) == jax.tree.leaves_with_path(plain)
    assert b"jaxseq" not in pickle.dumps(state)
    assert pickle.loads(pickle.dumps(state)) == plain
