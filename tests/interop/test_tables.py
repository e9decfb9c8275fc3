"""`batches` on tables gives what it gives on their rows."""

import itertools
import sys

import datasets
import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxseq as js
from jaxseq._data import table_readers, tables
from tests.interop.test_batches import EXAMPLES, SIZES
from tests.support import assert_trees_close, lists

TABLE = pa.Table.from_pylist(EXAMPLES)


def assert_same_batches(source, rows, **options):
    got, expected = list(js.batches(source, **options)), list(js.batches(rows, **options))
    kinds = ([(type(x), x.dtype) for x in jax.tree.leaves(tree)] for tree in (got, expected))
    assert next(kinds) == next(kinds)
    assert [list(batch.data) for batch in got] == [list(batch.data) for batch in expected]
    assert_trees_close(got, expected, 0)


def parquet(folder):
    """A new file each time, as a reader may still have the last one mapped."""
    path = folder / f"{len(list(folder.iterdir()))}.parquet"
    pq.write_table(TABLE, path, row_group_size=7)
    return path


def with_index(folder, index):
    """The file of a frame that has been filtered, or has an index of its own."""
    path = parquet(folder)
    pd.DataFrame(EXAMPLES, index=index).to_parquet(path)
    return path


def ipc_file(folder):
    with pa.ipc.new_file(path := parquet(folder), TABLE.schema) as writer:
        writer.write_table(TABLE, 7)
    return pa.ipc.open_file(path.read_bytes())


def filtered_dataset(folder):
    extra = pa.Table.from_pylist([{**EXAMPLES[0], "index": -1}], TABLE.schema)
    pq.write_table(pa.concat_tables([extra, TABLE]), path := parquet(folder))
    return pq.ParquetDataset(path, filters=[("index", ">=", 0)])


SQUARES, NAMES = np.arange(60) ** 2, pd.Index(map(str, range(60)), name="user")
SOURCES = {
    "ipc file": ipc_file,
    "ParquetDataset": filtered_dataset,
    "pandas index": lambda folder: pq.ParquetFile(with_index(folder, SQUARES)),
    "pandas index of text": lambda folder: pyarrow.dataset.dataset(with_index(folder, NAMES)),
    "pandas index in polars": lambda folder: pl.scan_parquet(with_index(folder, SQUARES)),
    "table": lambda _: TABLE,
    "record batch": lambda _: TABLE.to_batches()[0],
    "sliced chunks": lambda _: pa.concat_tables([TABLE[:0], TABLE[:13], TABLE[13:14], TABLE[14:]]),
    "reader": lambda _: TABLE.to_reader(3),
    "parquet file": lambda folder: pq.ParquetFile(parquet(folder)),
    "parquet batches": lambda folder: pq.ParquetFile(parquet(folder)).iter_batches(11),
    "dataset": lambda folder: pyarrow.dataset.dataset(parquet(folder)),
    "scanner": lambda folder: pyarrow.dataset.dataset(parquet(folder)).scanner(batch_size=5),
    "pandas": lambda _: pd.DataFrame(EXAMPLES, index=np.arange(60) ** 2),
    "pandas from parquet": lambda folder: pd.read_parquet(parquet(folder)),
    "pandas on arrow": lambda folder: pd.read_parquet(parquet(folder), dtype_backend="pyarrow"),
    "pandas chunks": lambda _: (pd.DataFrame(EXAMPLES[i : i + 20]) for i in (0, 20, 40)),
    "polars": lambda _: pl.DataFrame(EXAMPLES),
    "polars lazy": lambda folder: pl.scan_parquet(parquet(folder)),
    "datasets": lambda _: datasets.Dataset.from_list(EXAMPLES[::-1]).select(range(59, -1, -1)),
}


@pytest.mark.parametrize("shards", [None, 3])
@pytest.mark.parametrize("source", SOURCES)
def test_a_table_gives_the_batches_of_its_rows(source, shards, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_ROWS", 16)
    given = SOURCES[source](tmp_path)
    assert table_readers.is_table(given) or table_readers.is_table(next(given))
    assert_same_batches(SOURCES[source](tmp_path), EXAMPLES, **SIZES, num_shards=shards)


@pytest.mark.parametrize(
    "source", ["table", "parquet file", "dataset", "polars lazy", "datasets", "pandas index"]
)
def test_tables_of_any_kinds_may_follow_each_other(source, tmp_path):
    several = (SOURCES[name](tmp_path) for name in (source, "pandas", source))
    assert_same_batches(several, EXAMPLES * 3, **SIZES)


words = st.none() | st.lists(st.integers(0, 9), max_size=3)
examples = st.fixed_dictionaries(
    {"a": words, "deep": st.none() | st.lists(words, max_size=2), "y": st.floats(0, 1)}
)


@given(
    st.lists(examples, max_size=30),
    st.integers(1, 9),
    st.integers(1, 5),
    st.sampled_from([None, 1, 2, 4]),
    st.integers(0, 4),
)
def test_any_chunks_sizes_and_null_lists(rows, chunk, count, shards, slack):
    rows = [*rows, {"a": [1], "deep": [[2]], "y": 0.5}]
    capacity = {"a": 3 + slack, "deep": (2 + slack, 6)}
    source = pa.Table.from_pylist(rows).to_batches(chunk)
    assert_same_batches(source, rows, capacity=capacity, num_sequences=count, num_shards=shards)


def dealt_by_hand(sizes, limits, shards):
    """For each batch and shard, the numbers of its examples."""
    batches, used = [], np.full((shards, len(limits)), np.inf)
    for index, need in enumerate(np.c_[np.ones(len(sizes)), sizes]):
        if not (used + need <= limits).all(1).any():
            batches.append([[] for _ in range(shards)])
            used[:] = 0
        shard = np.where((used + need <= limits).all(1), used.sum(1), np.inf).argmin()
        used[shard] += need
        batches[-1][shard].append(index)
    return batches


@pytest.mark.parametrize("shards", [1, 2, 5, 300])
@pytest.mark.parametrize(
    "limits", [(900, 1500, 900), (150, 9000, 900), (900, 9000, 40), (9, 60, 9)], ids=str
)
def test_many_rows_are_dealt_to_the_least_loaded_shard_with_room(limits, shards):
    """Rows, either field or all of them run out first, and chunks end within a batch."""
    rng, count = np.random.default_rng(shards), 4000
    sizes = np.c_[rng.lognormal(1.5, 1, count).clip(0, 60), rng.poisson(0.3, count)].astype(int)
    rows = [
        {"index": i, "a": [i] * a, "b": [[i, -i]] * b} for i, (a, b) in enumerate(sizes.tolist())
    ]
    capacity = {"a": limits[1], "b": limits[2]}
    options = {"capacity": capacity, "num_sequences": limits[0], "num_shards": shards}
    chunks = pa.Table.from_pylist(rows).to_batches(1700)
    found = [
        [index[real].tolist() for index, real in zip(data["index"], mask, strict=True)]
        for data, mask in js.batches(chunks, **options)
    ]
    assert found == dealt_by_hand(sizes, limits, shards)
    assert_same_batches(chunks, rows, **options)


@pytest.mark.parametrize("open_batches", [1, 4])
def test_python_takes_no_step_for_each_row(open_batches):
    def lines_run(count):
        tokens = pa.ListArray.from_arrays(np.arange(10 * count + 1) * 5 // 2, np.ones(25 * count))
        options = {"capacity": {"x": count}, "num_sequences": count, "open_batches": open_batches}
        stream, lines = js.batches(pa.table({"x": tokens}), **options), itertools.count()

        def trace(*_):
            next(lines)
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            assert sum(batch.mask.sum() for batch in stream) == 10 * count
        finally:
            sys.settrace(before)
        return next(lines)

    lines_run(400)  # It imports modules.
    assert lines_run(1600) < 1.1 * lines_run(400)


def test_an_endless_stream_is_read_lazily():
    read = itertools.count()
    stream = (TABLE.to_batches()[0] for _ in read)
    batches = js.batches(pa.RecordBatchReader.from_batches(TABLE.schema, stream), **SIZES)
    assert next(read) == 0
    assert sum(batch.mask.sum() for batch in itertools.islice(batches, 30)) < 120
    assert next(read) == 3


@pytest.mark.parametrize("open_file", [pq.ParquetFile, pq.ParquetDataset, pyarrow.dataset.dataset])
def test_a_file_of_long_rows_is_not_read_whole(open_file, tmp_path):
    values = np.random.default_rng(0).random(400 * 50_000, np.float32)
    table = pa.table({"x": pa.ListArray.from_arrays(np.arange(401) * 50_000, values)})
    pq.write_table(table, tmp_path / "x", row_group_size=10, use_dictionary=False)
    before = pa.total_allocated_bytes()
    stream = js.batches(open_file(tmp_path / "x"), capacity={"x": 10**5}, num_sequences=2)
    assert next(stream).mask.all()
    assert pa.total_allocated_bytes() - before < values.nbytes / 3


def test_a_typed_column_waits_for_its_trailing_shape():
    table = pa.table({"x": [None] * 40_000 + [[[1.0, 2.0]]]})
    batches = list(js.batches(table, capacity={"x": 4}, num_sequences=1000))
    assert {batch.data["x"].values.shape for batch in batches} == {(4, 2)}
    assert lists(batches[-1].data["x"])[0] == [[1, 2]]


@pytest.mark.parametrize("shards", [None, 2])
@pytest.mark.parametrize("count", [2, 4, 7])
@pytest.mark.parametrize(
    "wrap",
    [pa.table, pa.record_batch, pl.DataFrame, lambda x: pa.table(x).to_pandas(split_blocks=True)],
    ids=["table", "record batch", "polars", "pandas"],
)
def test_a_stream_may_refill_its_buffers(wrap, count, shards):
    def stream():
        buffer = np.zeros(6, np.int32)
        for step in range(6):
            buffer[:] = 6 * step + np.arange(6)
            yield wrap({"x": pa.LargeListArray.from_arrays([0, 1, 1, 6], buffer), "y": buffer[:3]})

    rows = [row for table in stream() for row in pa.table(table).to_pylist()]
    assert_same_batches(stream(), rows, capacity={"x": 20}, num_sequences=count, num_shards=shards)


def test_a_table_with_no_ragged_field_or_no_rows():
    rows = [{"y": i} for i in range(5)]
    for shards in (None, 2):
        options = {"capacity": {}, "num_sequences": 2, "num_shards": shards}
        assert_same_batches(pa.Table.from_pylist(rows), rows, **options)
    assert list(js.batches(TABLE[:0], **SIZES)) == []


def test_a_column_keeps_its_dtype_even_if_its_lists_are_empty():
    table = pa.table({"x": pa.array([[], None], pa.list_(pa.int8())), "y": np.float16([1, 2])})
    (batch,) = js.batches(table, capacity={"x": 2}, num_sequences=2)
    assert (batch.data["x"].dtype, batch.data["y"].dtype) == (np.int8, np.float16)


def test_an_empty_array_in_pandas_leaves_integers_alone():
    frame = pd.DataFrame({"x": [np.array([]), np.array([2**30 + 1])]})
    assert_same_batches(frame, frame.to_dict("records"), capacity={"x": 4}, num_sequences=4)


def test_pandas_nan_is_a_number_or_a_missing_list():
    frame = pd.DataFrame({"x": [[1.0, np.nan], np.nan, None], "y": [np.nan, 1, 2]})
    assert_same_batches(frame, frame.to_dict("records"), capacity={"x": 4}, num_sequences=4)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda x: x,
        lambda x: x.with_format("numpy"),
        lambda x: x.with_format(None, columns=["x"]),
        lambda x: x.with_transform(lambda rows: {"x": [[7]] * len(rows["x"])}),
        lambda x: x.to_iterable_dataset(),
    ],
)
def test_a_dataset_gives_what_iterating_over_it_gives(prepare):
    features = datasets.Features(
        x=datasets.List(datasets.Value("int8")), y=datasets.Array2D((1, 2), "float32")
    )
    data = prepare(datasets.Dataset.from_list([{"x": [1, 2], "y": [[3, 4]]}] * 3, features))
    assert_same_batches(data, list(data), capacity={"x": 4}, num_sequences=4)


@pytest.mark.parametrize("seqs", [[[1, 2], [2.5]], [[2.5], [1, 2]]], ids=str)
def test_integers_and_floats_mix_as_in_json(seqs):
    rows = [{"x": seq, "y": seq[0]} for seq in seqs]
    for source in (rows, [pa.Table.from_pylist([row]) for row in rows]):
        (batch,) = js.batches(source, capacity={"x": 4}, num_sequences=2)
        assert (lists(batch.data["x"]), batch.data["y"].tolist()) == (seqs, [x[0] for x in seqs])
        assert batch.data["x"].dtype == batch.data["y"].dtype == np.float32


@pytest.mark.parametrize("options", [{}, {"open_batches": 2}, {"num_shards": 2}], ids=str)
def test_an_integer_that_a_later_table_would_round_is_refused(options):
    source = [pa.table({"x": [[2**24 + 1]]}), pa.table({"x": [[0.5]]})]
    with pytest.raises(ValueError, match="integer 16777217"):
        next(js.batches(source, capacity={"x": 4}, num_sequences=2, **options))


def test_a_float_after_an_integer_batch_says_how_to_fix_the_dtype():
    rows = [{"x": [1]}] * 3 + [{"x": [2.5]}]
    for source in (rows, [pa.Table.from_pylist([row]) for row in rows]):
        with pytest.raises(ValueError, match=r"example 3 .* np.asarray\(x, np.float32\)"):
            list(js.batches(source, capacity={"x": 4}, num_sequences=1))
    batches = js.batches(rows[::-1], capacity={"x": 4}, num_sequences=1)
    assert [batch.data["x"].dtype for batch in batches] == [np.float32] * 4


@pytest.mark.parametrize("shards", [None, 2])
@pytest.mark.parametrize(
    ("columns", "error", "message"),
    [
        ({"x": [[1], [1] * 5]}, ValueError, "Field 'x' of example 1 needs 5 slots"),
        ({"x": [[1], [2**40]]}, ValueError, "Field 'x' of example 1 holds 1099511627776"),
        ({"x": [[1], [2]], "title": ["a", "b"]}, TypeError, "Field 'title' must hold .* string"),
        ({"x": [[1], [2]], "y": [1, None]}, ValueError, "Field 'y' has 1 null .* row 1 is None"),
        ({"x": [[1], [2]], "y": [[1], []]}, ValueError, "Field 'y' has lists of both 0 and 1"),
        ({"x": [[[1]], [[2, 3]]]}, ValueError, "one capacity for each level"),
        ({"x": [1, 2]}, TypeError, "Field 'x' must hold lists"),
        ({"z": [[1], [2]]}, ValueError, "missing the field 'x'"),
    ],
)
def test_errors_name_the_column(columns, error, message, shards):
    with pytest.raises(error, match=message):
        list(js.batches(pa.table(columns), capacity={"x": 4}, num_sequences=2, num_shards=shards))


INT128 = pl.Series([1], dtype=pl.Int128)
PERIODS = pd.DataFrame({"x": [[1]], "month": pd.period_range("2020", periods=1, freq="M")})
# As pyarrow reads a file of periods while pandas has not registered their type.
MONTH = pa.field("month", pa.int64(), metadata={"ARROW:extension:name": "pandas.period"})
ORDINALS = pa.schema([("x", pa.list_(pa.int64())), MONTH])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: pd.DataFrame({"x": [np.ones((1, 2))]}), "cannot convert Field 'x'.*to_dict"),
        (lambda: pl.DataFrame({"x": [[1]], "title": ["a"]}), "Field 'title'"),
        (lambda: datasets.Dataset.from_dict({"x": [[1]], "title": ["a"]}), "Field 'title'.*text"),
        (lambda: [pa.table({"x": [[1]]}), {"x": [2]}], "Item 1 of examples is a dict.*only tables"),
        (lambda: pl.DataFrame({"x": [[1]], "y": INT128}).lazy(), "Field 'y' .*Int128.*Cast it"),
        (lambda: PERIODS, "Field 'month' .*period.*Encode it"),
        (lambda: pa.table(PERIODS), "Field 'month' .*period.*Encode it"),
        (lambda: pa.table({"x": [[1]], "month": [600]}, schema=ORDINALS), "Field 'month' .*period"),
        (lambda: pl.from_arrow(pa.table(PERIODS)), "Field 'month' .*period"),
        (lambda: TABLE["ids"], r"one column.*pyarrow.table"),
        (lambda: {"x": [[1], [2]]}, r"pyarrow.table\(columns\)"),
        (lambda: "train.parquet", r"ParquetFile\(path\)"),
        (lambda: datasets.DatasetDict(train=datasets.Dataset(TABLE)), "one of its splits"),
    ],
)
def test_errors_of_other_libraries(source, message):
    with pytest.raises(TypeError, match=message):
        list(js.batches(source(), capacity={"x": 4}, num_sequences=2))
