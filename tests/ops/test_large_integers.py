"""Times and ids, which float32 would round, against Python's exact arithmetic."""

import bisect
import operator

import jax
import numpy as np
import pytest

import jaxseq as js
from tests.support import assert_close, lists, ragged

pytestmark = pytest.mark.usefixtures("unoptimized")

T = 1_700_000_000
VALUES = {
    "int32": [-(2**31), -T - 1, -1, 0, 3, T - 1, T, T + 1, T + 20, 2**31 - 1],
    "uint32": [0, 3, T, T + 1, 2**31, 2**32 - 1],
    "float32": [-np.inf, -(2**31), -T, -1.0000001, -0.5, 3, T, T + 128, 2**31, 2**32, np.inf],
    "bfloat16": [-1, 2.5, 2**31],
}
PAIRS = [("int32", "float32"), ("float32", "uint32"), ("uint32", "int32"), ("int32", "bfloat16")]
COMPARISONS = [operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt]


def batch(dtype):
    return ragged([VALUES[dtype]], dtype=dtype)


@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
def test_searchsorted(ours, theirs):
    r, x = batch(ours), batch(theirs)
    found = jax.jit(lambda *xs: [js.searchsorted(*xs, side=s) for s in ("left", "right")])(r, x)
    for got, search in zip(found, [bisect.bisect_left, bisect.bisect_right], strict=True):
        assert lists(got) == [[search(r.tolist()[0], y) for y in x.tolist()[0]]]
    assert lists(js.searchsorted(r, x)) == lists(found[0])


def test_nan_belongs_after_every_integer():
    assert lists(js.searchsorted(ragged([[1, 2]], dtype=int), ragged([[np.nan]]))) == [[2]]
    assert lists(js.searchsorted(ragged([[1, np.nan]]), ragged([[5]], dtype=int))) == [[1]]


@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
def test_comparisons_of_batches(ours, theirs):
    a, b = js.cartesian(batch(ours), batch(theirs))
    found = jax.jit(lambda a, b: [compare(a, b) for compare in COMPARISONS])(a, b)
    for got, compare in zip(found, COMPARISONS, strict=True):
        assert lists(got) == [list(map(compare, a.tolist()[0], b.tolist()[0]))]


@pytest.mark.parametrize("compare", COMPARISONS)
def test_comparisons_with_a_python_float(compare):
    r = batch("int32")
    for number in (T + 1.0, T + 0.5, np.float64(-T - 0.5), 2.9999999999, 1e300, np.inf, np.nan):
        assert lists(compare(r, number)) == [[compare(x, number) for x in VALUES["int32"]]]
        assert lists(compare(number, r)) == [[compare(number, x) for x in VALUES["int32"]]]


@pytest.mark.parametrize("features", [1, 9])
@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_knn(dtype, features):
    def points(values, dtype):
        return js.from_list([np.array(values, dtype)[:, None].repeat(features, 1)])

    query = T + 50 if dtype == "int32" else T + 128
    among = points([0, T + 70 - 70 * (dtype == "int32"), query - 1, -(2**31)], "int32")
    distances, indices = jax.jit(js.knn, static_argnums=2)(points([query], dtype), among, 2)
    assert lists(indices) == [[[2, 1]]]
    assert lists(distances) == [[[features, features * (query - int(among.values[1, 0])) ** 2]]]


def test_std_and_allclose():
    times = js.from_list([[T + 1, T + 21], [], [-(2**31), 2**31 - 1]])
    assert_close(js.std(times), [10, 0, 2**31])
    exact = jax.jit(lambda a, b: js.allclose(a, b, rtol=0, atol=0))
    assert exact(ragged([[T]], dtype=int), ragged([[T]]))
    assert not exact(ragged([[T + 1]], dtype=int), ragged([[T]]))
    assert not js.allclose(ragged([[T]], dtype=int), ragged([[np.inf]]))
