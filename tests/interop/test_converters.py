"""Arrow and Awkward, against the real libraries."""

import sys

import awkward as ak
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxseq as js
from tests.support import lists

SEQS = [[1], [2, 3], [], [4, 5, 6]]
NESTED = [[[1], []], [], [[2, 3], [4]]]
PAIRS = [[[1, 2]], [], [[3, 4], [5, 6]]]


@pytest.mark.parametrize(
    ("array", "expected", "levels"),
    [
        *(
            (pa.array(SEQS, kind(pa.int64()))[1:], SEQS[1:], 1)
            for kind in (pa.list_, pa.large_list, pa.list_view)
        ),
        (pa.array(NESTED)[1:], NESTED[1:], 2),
        (pa.array(PAIRS, pa.list_(pa.list_(pa.int8(), 2)))[1:], PAIRS[1:], 1),
        (pa.array([[0, 0], [1, 2], None], pa.list_(pa.int8(), 2))[1:], [[1, 2], []], 1),
        (
            pa.ListArray.from_arrays(
                [0, 1, 3, 4], [1, None, 9, 2], mask=pa.array([False, True, False])
            ),
            [[1], [], [2]],
            1,
        ),
        (pa.ListViewArray.from_arrays([2, 0], [1, 3], [1, 2, 3]), [[3], [1, 2, 3]], 1),
        (pa.array([[None, [True]], None]), [[[], [True]], []], 2),
        (pa.array([[], []]), [[], []], 1),
        (pa.chunked_array([], pa.list_(pa.int8())), [], 1),
        (pa.chunked_array([pa.array(SEQS)[2:], pa.array(SEQS)[:1]]), SEQS[2:] + SEQS[:1], 1),
    ],
)
def test_from_arrow(array, expected, levels):
    r = js.from_arrow(array)
    assert (lists(r), len(r.levels)) == (expected, levels)


def test_from_a_chunked_parquet_column(tmp_path):
    pq.write_table(pa.table({"x": SEQS}), tmp_path / "x.parquet", row_group_size=3)
    column = pq.read_table(tmp_path / "x.parquet")["x"]
    assert column.num_chunks == 2
    assert lists(js.from_arrow(column)) == SEQS


@pytest.mark.parametrize(
    ("array", "expected", "levels"),
    [
        (ak.Array(SEQS)[[3, 0, 3]], [SEQS[3], SEQS[0], SEQS[3]], 1),
        (ak.Array(SEQS)[1:, 1:], [[3], [], [5, 6]], 1),
        (ak.mask(ak.Array(SEQS), [True, False, True, False]), [[1], [], [], []], 1),
        (ak.Array(NESTED)[::-1], NESTED[::-1], 2),
        (ak.Array([[None, [1]], None]), [[[], [1]], []], 2),
        (ak.to_regular(ak.Array(PAIRS), axis=2), PAIRS, 1),
        (ak.Array(np.arange(4).reshape(2, 2)), [[0, 1], [2, 3]], 1),
        (ak.Array([[1], [None]])[:1], [[1]], 1),
        (ak.Array([[], []]), [[], []], 1),
        (ak.Array(SEQS)[:0], [], 1),
    ],
    ids=range(10),
)
def test_from_awkward(array, expected, levels):
    r = js.from_awkward(array)
    assert (lists(r), len(r.levels)) == (expected, levels)


@pytest.mark.parametrize("dtype", [np.int8, np.float16, jnp.bfloat16])
@pytest.mark.parametrize(
    ("data", "capacity"), [(SEQS, [9]), (NESTED, [6, 9]), (PAIRS, [5]), ([], [2])]
)
def test_round_trips_leave_the_tail_behind(data, capacity, dtype):
    r = js.from_list(data, capacity=capacity, levels=len(capacity), dtype=dtype)
    js.to_arrow(r).validate(full=True)
    assert js.to_arrow(r).to_pylist() == js.to_awkward(r).tolist() == data
    for back in (js.from_arrow(js.to_arrow(r)), js.from_awkward(js.to_awkward(r))):
        assert (lists(back), len(back.levels)) == (data, len(capacity))
        assert back.dtype == (np.float32 if dtype == jnp.bfloat16 else dtype)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: js.from_arrow(pa.array([[16777217, None]])), ValueError, "1 null elements"),
        (
            lambda: js.from_arrow(pa.array([[None]], pa.list_(pa.list_(pa.int8(), 2)))),
            ValueError,
            "null elements",
        ),
        (lambda: js.from_arrow(pa.array([[2**40]])), ValueError, "int32 cannot hold"),
        (lambda: js.from_arrow(pa.array([["a"]])), TypeError, "lists of booleans or numbers"),
        (lambda: js.from_arrow(pa.table({"x": SEQS})), TypeError, "one column"),
        (lambda: js.from_awkward(ak.Array([[1, None]])), ValueError, "null elements"),
        (lambda: js.from_awkward(ak.Array(["ab"])), TypeError, "lists of booleans or numbers"),
        (lambda: js.from_awkward(ak.Array([[{"x": 1}]])), TypeError, "one field at a time"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("module", "extra"), [("pyarrow", "arrow"), ("awkward", "awkward"), ("torch", "torch")]
)
def test_a_missing_library_names_its_extra(module, extra, monkeypatch):
    r = js.from_list(SEQS)
    monkeypatch.setitem(sys.modules, module, None)
    for way in ("from", "to"):
        with pytest.raises(ImportError, match=rf"jaxseq\[{extra}\]"):
            getattr(js, f"{way}_{extra}")(r)
