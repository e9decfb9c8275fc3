"""`r[...]`, against Python's own lists."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxseq as js
from tests.support import assert_close, gradient, lists, normal, ragged, tail_of

pytestmark = pytest.mark.usefixtures("unoptimized")

SEQS = [[1, -2, 3, 4], [], [5], [-6, 7]]
DOCUMENTS = [[[1, 2], [], [3]], [[4, 5, 6], [7]]]
R, DEEP = js.from_list(SEQS, capacity=9), js.from_list(DOCUMENTS, levels=2, capacity=(7, 9))

numbers = st.lists(st.integers(-9, 9), max_size=6)
bounds = st.none() | st.integers(-7, 7) | st.sampled_from([-(2**70), 2**31 - 1, 2**70])
slices = st.builds(slice, bounds, bounds, bounds.filter(lambda step: step != 0))
entries = slices | st.integers(-3, 2)


def by_python(items, index):
    if not index:
        return items
    if isinstance(index[0], int):
        return by_python(items[index[0]], index[1:])
    return [by_python(item, index[1:]) for item in items[index[0]]]


def assert_as_python(r, items, index):
    try:
        expected = by_python(items, index)
    except IndexError:
        with pytest.raises(IndexError, match="out of range"):
            r[index]
        return
    got = r[index]
    assert got.tolist() == expected
    assert not isinstance(got, js.Ragged) or js.is_valid(got)


@settings(max_examples=80)
@given(st.lists(numbers, min_size=4, max_size=4), entries)
def test_each_sequence_is_indexed_as_a_list(seqs, entry):
    assert_as_python(js.from_list(seqs, capacity=26, dtype=int), seqs, (slice(None), entry))


@settings(max_examples=60)
@given(
    st.lists(st.lists(numbers, max_size=3), min_size=3, max_size=3),
    st.tuples(st.just(slice(None)) | entries, entries, entries),
    st.integers(1, 3),
)
def test_nested_batches_are_indexed_as_nested_lists(documents, index, count):
    r = js.from_list(documents, levels=2, capacity=(10, 56), dtype=int)
    assert_as_python(r, documents, index[:count])


@pytest.mark.parametrize("entry", [slice(1, None), slice(None, -1), slice(None, None, -2)], ids=str)
def test_a_slice_is_traceable_and_has_a_zero_tail(entry, platform):
    got = jax.jit(lambda r: r[:, entry])(ragged(SEQS, [np.nan] * 2))
    assert lists(got) == [seq[entry] for seq in SEQS]
    assert (got.capacity, tail_of(got).any()) == (9, False)


def test_differences_of_neighbors():
    assert lists(jax.jit(lambda r: r[:, 1:] - r[:, :-1])(R)) == [np.diff(x).tolist() for x in SEQS]


def test_a_traced_missing_item_reads_out_of_range():
    second = jax.jit(lambda r: r[:, 1])
    assert_close(second(ragged(SEQS)), [-2, np.nan, np.nan, 7])
    assert second(R).tolist() == [-2, -(2**31), -(2**31), 7]
    assert gradient(lambda r: r[:, -2], ragged(SEQS)).tolist() == [0, 0, 1, 0, 0, 1, 0]
    assert js.is_valid(second(DEEP))
    assert not js.is_valid(jax.jit(lambda r: r[:, 2])(DEEP))
    assert jax.jit(lambda r, i: r[:, i])(R[[0, 3]], -1).tolist() == [4, 7]


def test_masks():
    assert lists(R[R > 0]) == lists(jax.jit(lambda r: r[r > 0])(R)) == [[1, 3, 4], [], [5], [7]]
    for mask in (R.lengths > 1, np.array([1, 0, 0, 1], bool), [True, False, False, True]):
        assert lists(R[mask]) == [SEQS[0], SEQS[3]]
    assert lists(DEEP[DEEP % 2 == 0]) == [[[2], [], []], [[4, 6], []]]
    assert lists(jax.jit(lambda r: r[js.sum(r) > 3])(DEEP)) == [[], [[4, 5, 6], [7]]]


@pytest.mark.parametrize("kind", [list, np.array, jnp.array, np.uint8])
def test_an_integer_array_takes_sequences(kind):
    assert lists(R[kind([3, 0, 3])]) == [SEQS[3], SEQS[0], SEQS[3]]
    assert R[kind([3, 0]), -1].tolist() == [7, 4]
    assert lists(R[kind([])]) == []


def test_taken_sequences_carry_gradient():
    r = ragged(SEQS)
    grad = jax.grad(lambda v: r.with_values(v)[[3, 2, 3]].values.sum())(r.values)
    assert grad.tolist() == [0, 0, 0, 0, 1, 2, 2]


@pytest.mark.parametrize(
    "index",
    [(..., 0), (..., None), (slice(None), slice(1, None), -1, slice(None, None, -1)), (2, ..., 1)],
    ids=str,
)
def test_trailing_axes_are_indexed_as_in_numpy(index):
    x = normal(3, 4, 2, 3)
    got = js.from_list(x, capacity=14)[index]
    assert got.tolist() == x[index].tolist()


def test_shape_and_tolist():
    assert (R.shape, DEEP.shape, R[..., None].shape) == ((4, None), (2, None, None), (4, None, 1))
    assert (R.tolist(), DEEP.tolist()) == (SEQS, DOCUMENTS)
    assert type(R.astype(jnp.bfloat16).tolist()[0][0]) is float


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: R[:, 0], IndexError, "0 elements in sequence 1"),
        (lambda: R[0, 4], IndexError, "4 elements"),
        (lambda: R[..., None][..., 1], IndexError, "1 features"),
        (lambda: R[:, :, 0], IndexError, "Too many indices"),
        (lambda: R[[-1]], IndexError, "do not wrap"),
        (lambda: R[R.values > 0], IndexError, "each of the 4 sequences"),
        (lambda: R[:, ::0], ValueError, "must not be zero"),
        (lambda: R[:, 0.5:], TypeError, "must be an int"),
        (lambda: R[:, [0, 1]], TypeError, "take_along"),
        (lambda: R[R * 0.5], TypeError, "bool"),
        (lambda: R[None], TypeError, "indexed by an int"),
        (lambda: R[True], TypeError, "indexed by an int"),
        (lambda: jax.jit(lambda n: R[:, n:])(1), TypeError, "must be static"),
        (lambda: jax.jit(lambda i: R[i])(jnp.array([0])), TypeError, "take with capacity="),
        (lambda: jax.jit(js.Ragged.tolist)(R), TypeError, "tolist runs on the host"),
        (lambda: js.take(R, R.lengths > 0), TypeError, r"r\[mask\]"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
