"""The same data gives the same batch from every library, or else an error that names the cause."""

import io
import pickle
import warnings

import awkward as ak
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxseq as js
from tests.support import assert_close, lists

TIMES = [1790000001.0, 1790000002.0]


def arrow(seqs, dtype, kind=pa.list_):
    return pa.array(seqs, kind(pa.from_numpy_dtype(dtype)))


def through_parquet(array):
    file = io.BytesIO()
    pq.write_table(pa.table({"x": array}), file, row_group_size=2)
    return pq.read_table(file)["x"]


def arrays(seqs, dtype):
    return [None if seq is None else np.array(seq, dtype) for seq in seqs]


def tensors(seqs, dtype):
    import torch

    return [torch.from_numpy(np.array(seq or [], dtype)) for seq in seqs]


def nested(parts, layout):
    import torch

    with warnings.catch_warnings(action="ignore"):  # torch calls its default layout a prototype.
        return torch.nested.nested_tensor(parts, layout=getattr(torch, layout))


def batched(examples):
    (batch,) = js.batches(examples, capacity={"x": 40}, num_sequences=8)
    return batch.data["x"][batch.mask]


def arrow_backed(array):
    return pd.Series(pd.arrays.ArrowExtensionArray(array))


def rows_of(items):
    return batched({"x": item} for item in items)


NULLABLE = {
    "lists": lambda s, t: js.from_list(s),
    "rows of lists": lambda s, t: rows_of(s),
    "arrow": lambda s, t: js.from_arrow(arrow(s, t)),
    "arrow sliced": lambda s, t: js.from_arrow(arrow([[None], *s], t, pa.large_list)[1:]),
    "arrow scalars": lambda s, t: js.from_list(arrow(s, t)),
    "parquet": lambda s, t: js.from_arrow(through_parquet(arrow(s, t))),
    "table": lambda s, t: batched(pa.table({"x": arrow(s, t, pa.list_view)})),
    "polars": lambda s, t: js.from_arrow(pl.from_arrow(arrow(s, t))),
    "polars listed": lambda s, t: js.from_list(pl.from_arrow(arrow(s, t))),
    "polars rows": lambda s, t: rows_of(pl.from_arrow(arrow(s, t))),
    "polars frame": lambda s, t: batched(pl.DataFrame({"x": arrow(s, t)})),
    "pandas": lambda s, t: js.from_arrow(pd.Series(s, dtype=object)),
    "pandas on arrow": lambda s, t: js.from_arrow(arrow_backed(arrow(s, t))),
    "pandas listed": lambda s, t: js.from_list(arrow_backed(arrow(s, t))),
    "pandas frame": lambda s, t: batched(pd.DataFrame({"x": pd.Series(s, dtype=object)})),
    "awkward": lambda s, t: js.from_awkward(ak.from_arrow(arrow(s, t))),
    "awkward listed": lambda s, t: js.from_list(ak.from_arrow(arrow(s, t))),
}
SOURCES = {
    **NULLABLE,
    "numpy": lambda s, t: js.from_list(arrays(s, t)),
    "big-endian": lambda s, t: js.from_list(arrays(s, np.dtype(t).newbyteorder(">"))),
    "big-endian rows": lambda s, t: rows_of(arrays(s, np.dtype(t).newbyteorder(">"))),
    "unmasked": lambda s, t: js.from_list([np.ma.array(x or [], t) for x in s]),
    "pandas of arrays": lambda s, t: js.from_list(through_parquet(arrow(s, t)).to_pandas()),
}
TENSORS = {
    "tensors": lambda s, t: js.from_list(tensors(s, t)),
    "rows of tensors": lambda s, t: rows_of(tensors(s, t)),
    "strided": lambda s, t: js.from_torch(nested(tensors(s, t), "strided")),
    "jagged": lambda s, t: js.from_torch(nested(tensors(s, t), "jagged")),
}
SOURCES |= TENSORS
every_source = pytest.mark.parametrize(
    "source",
    [pytest.param(x, marks=[pytest.mark.needs("torch")] * (x in TENSORS)) for x in SOURCES],
)
ELEMENTS = {
    np.int64: st.integers(-(2**31), 2**31 - 1),
    np.float64: st.floats(-1e6, 1e6) | st.sampled_from([np.nan, np.inf]),
    np.bool_: st.booleans(),
}


@st.composite
def data(draw):
    dtype = draw(st.sampled_from(list(ELEMENTS)))
    seqs = draw(st.lists(st.none() | st.lists(ELEMENTS[dtype], max_size=4), max_size=6))
    seqs.insert(
        draw(st.integers(0, len(seqs))), draw(st.lists(ELEMENTS[dtype], min_size=1, max_size=4))
    )
    return seqs, dtype


@every_source
@given(data())
def test_every_source_gives_the_same_batch(source, data):
    seqs, dtype = data
    r, narrow = SOURCES[source](seqs, dtype), jax.dtypes.canonicalize_dtype(dtype)
    assert (r.dtype, r.lengths.tolist()) == (narrow, [len(seq or []) for seq in seqs])
    assert_close(r.values, np.array([x for seq in seqs for x in seq or []], narrow), 0)


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
@pytest.mark.parametrize("source", NULLABLE)
def test_every_source_refuses_a_null_element(source, dtype):
    place = "(element 1 of sequence 2|of example 2 has .* element 1) is None"
    with pytest.raises(ValueError, match=place) as caught:
        SOURCES[source]([[1], None, [3, None]], dtype)
    assert "1 null elements" in str(caught.value)


@every_source
def test_every_source_refuses_to_ruin_times_or_to_overflow(source):
    for times in ([TIMES[:1], [0.5], TIMES], [[1.7e9 + 70, 1.7e9 + 1900]]):
        with pytest.raises(ValueError, match=r"Subtract an origin.*jax_enable_x64.*dtype="):
            SOURCES[source](times, np.float64)
    with pytest.raises(ValueError, match="1099511627776, which int32 cannot hold"):
        SOURCES[source]([[2**40]], np.int64)
    with jax.enable_x64(True):
        assert lists(SOURCES[source]([TIMES], np.float64)) == [TIMES]


@pytest.mark.parametrize(
    "values",
    [
        np.random.default_rng(0).normal(size=100_000) * 1e9,
        np.random.default_rng(0).random(100_000),
        [6.02e23, 1e15, -1e30, np.inf, np.nan, 1e15],
        [TIMES[0]] * 3,
        1.7e9 + 86_400.0 * np.arange(1000),
    ],
    ids=["large", "small", "constants", "one time", "days"],
)
def test_ordinary_floats_are_silent(values):
    assert_close(js.from_list([values]).values, np.float32(values), 0)


@pytest.mark.parametrize(
    ("call", "value"),
    [
        (lambda: js.from_list([[16777217], [0.5], [16777219]]), 16777217),
        (lambda: js.from_list([[0.5, 16777217]]), 16777217),
        (lambda: js.from_list([np.float16([0.5]), [2049]]), 2049),
        (lambda: js.from_arrow(pd.Series([[0.5], [16777217]])), 16777217),
        (lambda: js.from_lengths([16777217, 0.5], [2]), 16777217),
        (lambda: rows_of([[0.5], [16777217], [16777219]]), 16777217),
        (lambda: rows_of([[0.5, 16777217]]), 16777217),
        (lambda: batched([{"x": [], "y": 16777217}, {"x": [], "y": 0.5}]), 16777217),
        (lambda: js.concatenate([js.from_list([[x]]) for x in (16777217, 0.5)], axis=0), 16777217),
    ],
)
def test_a_rounded_integer_is_refused(call, value):
    with pytest.raises(ValueError, match=f"integer {value}"):
        call()


@pytest.mark.parametrize(
    "values",
    [
        np.c_[1.7e9 + 1830 * np.arange(9), 5e12 * np.arange(9)],
        np.c_[1.7e9 + 86_400 * np.arange(9), 1.7e9 + 86_400 * np.arange(9) + 1830],
        np.random.default_rng(0).permutation([2.0**24 + 1, 2.0**24, *2.0 ** np.arange(25, 50)]),
    ],
    ids=["a column of times", "starts and ends", "shuffled ids"],
)
def test_ruined_gaps_are_found_in_any_layout(values):
    with pytest.raises(ValueError, match="Subtract an origin"):
        js.from_lengths(values, [9])


def test_a_dtype_that_is_given_may_round():
    assert lists(js.from_list([TIMES, [16777217]], dtype=np.float32)) == [[1790000000] * 2, [2**24]]
    assert lists(js.from_list([np.array([257])], dtype=jnp.bfloat16)) == [[256]]
    with pytest.raises(ValueError, match="Subtract an origin"):
        js.from_list([TIMES], dtype=float)  # That asks for more than float32 keeps.


@pytest.mark.parametrize(
    "cells",
    [
        [np.float16([0.75, 1.5]), [0]],
        [[np.float16(0.75)], None, [], [0]],
        [np.int8([1]), np.array([]), np.uint8([200])],
        [[1, 2], np.float32([0.5])],
    ],
    ids=str,
)
def test_pandas_cells_of_mixed_dtypes_give_what_their_rows_do(cells):
    expected, series = rows_of(cells), pd.Series(cells, dtype=object)
    for r in (js.from_arrow(series), batched(series.to_frame("x"))):
        assert (r.dtype, lists(r)) == (expected.dtype, lists(expected))
    deep = js.from_arrow(pd.Series([cells, None, cells[:1]]))
    assert lists(deep) == [lists(expected), [], lists(expected)[:1]]


def test_pandas_scalars_of_mixed_dtypes_are_not_truncated():
    frame = pd.DataFrame({"y": pd.Series([np.float16(0.75), 2], dtype=object)})
    assert next(js.batches(frame, capacity={}, num_sequences=2)).data["y"].tolist() == [0.75, 2]


@pytest.mark.parametrize("offsets", [[0, 2, 5], [0, 3, 2]], ids=["past the end", "falling"])
def test_a_malformed_arrow_array_is_refused(offsets):
    """Some versions of pyarrow read JSON that starts `[null, 10]` as the first."""
    buffer = np.int32([0, 2, 4])
    table = pa.table({"x": pa.ListArray.from_arrays(buffer, [10, 1, 2, 3])})
    buffer[:] = offsets
    for read, source in [(js.from_arrow, table["x"]), (batched, table)]:
        with pytest.raises(ValueError, match="malformed Arrow array"):
            read(source)


@pytest.mark.parametrize(
    "call",
    [
        lambda dtype: js.from_list([[1]], dtype=dtype),
        lambda dtype: js.from_list([[1]]).astype(dtype),
        lambda dtype: js.GRUParams.init(jax.random.key(0), 1, 1, dtype=dtype).input_kernel,
    ],
)
def test_an_explicit_64_bit_dtype_warns(call):
    with pytest.warns(UserWarning, match="float64 needs jax_enable_x64") as caught:
        assert call(np.float64).dtype == np.float32
    assert len(caught) == 1
    assert call(float).dtype == np.float32


MASKED = np.ma.array([1.0, -999.0, 3.0], mask=[0, 1, 0])


@pytest.mark.parametrize(
    "call",
    [
        lambda: js.Ragged(MASKED, [0, 3]),
        lambda: js.from_list([MASKED]),
        lambda: js.from_list([list(MASKED)]),
        lambda: js.from_list([[MASKED]]),
        lambda: js.from_list(MASKED[None]),
        lambda: js.from_lengths(MASKED, [3]),
        lambda: js.from_lengths(np.ones(3), np.ma.array([1, 2], mask=[0, 1])),
        lambda: js.from_padded([MASKED], [3]),
        lambda: js.from_mask(MASKED[None], [[1, 1, 1]]),
        lambda: js.from_segment_ids(MASKED, [0, 0, 0], 1),
        lambda: js.group_by(MASKED, [0, 0, 0], 1),
        lambda: js.from_list([[1, 2, 3]]).with_values(MASKED),
        lambda: rows_of([np.ones(1), MASKED]),
        lambda: batched([{"x": [], "y": 1.0}, {"x": [], "y": MASKED[1]}]),
        lambda: js.from_arrow(pd.Series([MASKED])),
    ],
)
def test_a_mask_is_never_dropped(call):
    with pytest.raises(ValueError, match=r"compressed\(\).*filled\(\)"):
        call()


@pytest.mark.parametrize(
    "values",
    [
        pl.Series([1, None]),
        pl.Series([[1.0], [None]], dtype=pl.Array(pl.Float64, 1)),
        pl.DataFrame({"a": [1, None]}),
        pd.Series([1, None], dtype="Int64"),
        pd.array([1.5, None], dtype="Float64"),
        pa.array([1, None]),
        pa.chunked_array([[1.0], [None]]),
    ],
    ids=lambda x: type(x).__name__,
)
def test_flat_values_with_nulls_are_refused(values):
    with pytest.raises(ValueError, match="element 1 is None"):
        js.from_lengths(values, [2])


def test_a_null_is_named_by_its_place():
    with pytest.raises(ValueError, match="element 0 of sequence 0 is None"):
        js.from_list([[None, 0, 1]])
    assert lists(js.from_list([None, [None, [1]]], levels=2)) == [[], [[], [1]]]


def test_a_pandas_cell_may_be_an_object_array_of_rows():
    frames = [[[1.0, 2.0], [3.0, 4.0]], [], None, [[5.0, 6.0]]]
    cells = through_parquet(pa.array(frames)).to_pandas()
    assert cells[0].dtype == object
    for r in (js.from_list(cells), rows_of(cells), batched(cells.to_frame("x"))):
        assert (lists(r), r.values.shape[1:]) == ([x or [] for x in frames], (2,))


@pytest.mark.parametrize("permutation", [None, [1, 0, 2], [2, 0, 1]], ids=str)
def test_arrow_tensors_are_what_pyarrow_makes_of_them(permutation):
    kind = pa.fixed_shape_tensor(pa.float32(), [2, 3, 4], permutation=permutation)
    storage = pa.FixedSizeListArray.from_arrays(np.arange(96, dtype=np.float32), 24)
    items = pa.ExtensionArray.from_storage(kind, storage)
    expected, array = items.to_numpy_ndarray(), pa.ListArray.from_arrays([0, 1, 1, 4], items)
    assert_close(js.from_arrow(array[1:]).values, expected[1:], 0)
    assert_close(batched(pa.table({"x": array})).values, expected, 0)
    assert js.from_arrow(array[1:2]).values.shape == (0, *expected.shape[1:])
    assert lists(js.from_arrow(items[1:])) == expected[1:].tolist()


def test_arrow_encodings():
    flags = pa.ExtensionArray.from_storage(pa.bool8(), pa.array([0, 2, -1], pa.int8()))
    r = js.from_arrow(pa.ListArray.from_arrays([0, 3], flags))
    assert (r.dtype, lists(r)) == (bool, [[False, True, True]])
    for encode in (pa.compute.dictionary_encode, pa.compute.run_end_encode):
        array = pa.ListArray.from_arrays([0, 1, 3], encode(pa.array([7, 7, 9])))
        assert lists(js.from_arrow(array[1:])) == [[7, 9]]


@pytest.mark.parametrize("dtype", ["int32", "uint8", "bool", "float16"])
def test_an_unpickled_batch_keeps_its_dtype_on_the_way_out(dtype):
    r = js.from_list([np.array([16777217 if dtype == "int32" else 1]).astype(dtype)])
    r = pickle.loads(pickle.dumps(r))
    for back in (js.from_arrow(js.to_arrow(r)), js.from_awkward(js.to_awkward(r))):
        assert (back.dtype, lists(back)) == (dtype, lists(r))
