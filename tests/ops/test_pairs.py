"""`knn`, `matmul` and `gram` against float64 loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq as js
from tests.references import reference_knn
from tests.support import assert_rows, assert_trees_close, normal, random_batch, rows

QUERIES, POINTS = [3, 140, 0, 2, 33, 70], [2, 140, 5, 0, 1100, 64]


def check_knn(q, points, k, tolerance=1e-5, **options):
    values, indices = js.knn(q, points, k, **options)
    with np.errstate(all="ignore"):
        pairs = zip(rows(q), rows(points), strict=True)
        wanted = [reference_knn(*pair, k, **options) for pair in pairs]
    assert_rows(indices, [places for _, places in wanted])
    for got, (merits, _) in zip(rows(values), wanted, strict=True):
        near_zero = tolerance if options.get("metric") == "dot" else 0
        np.testing.assert_allclose(np.float64(got), merits, rtol=tolerance, atol=near_zero)


def grid(lengths, size, seed):
    """Small integers, so that most points have duplicates and most distances tie."""
    r = random_batch(lengths, (size,), seed=seed)
    return r.with_values(np.round(r.values / (1 + size // 8)))


@pytest.mark.parametrize("size", [3, 20])
@pytest.mark.parametrize(
    "options", [{}, {"metric": "dot", "exclude_self": True}, {"exclude_self": True}], ids=str
)
def test_knn_with_and_without_ties(size, options, platform):
    q, points = random_batch(QUERIES, (size,)), random_batch(POINTS, (size,), seed=1)
    check_knn(q, points, 5, **options)
    check_knn(grid(QUERIES, size, 0), grid(POINTS, size, 0), 5, 0, **options)


@pytest.mark.parametrize("size", [3, 20])
def test_knn_far_from_the_origin_and_between_distant_clusters(size, platform):
    q, points = random_batch(QUERIES, (size,)), random_batch(POINTS, (size,), seed=1)
    check_knn(q + 1e4, points + 1e4, 5)
    check_knn(*(r.with_values(r.values + 1e4 * (r.positions[:, None] % 3)) for r in (q, points)), 5)


@pytest.mark.parametrize("spread", [30, 3000])
def test_knn_within_clusters_is_exact(spread):
    """The wider spread takes several rounds of candidates."""
    r = random_batch([400, 90], (40,))
    r = r.with_values(r.values + spread * normal(3, 40, seed=1)[np.arange(r.capacity) % 3])
    check_knn(r, r, 7, 1e-6)


@pytest.mark.parametrize("size", [2, 20])
@pytest.mark.parametrize("metric", ["euclidean", "dot"])
def test_knn_orders_inf_and_nan_before_missing_points(metric, size):
    points = np.ones((7, size), np.float32)
    points[:, 0] = [np.nan, np.inf, 2, -np.inf, -0.0, 0, np.nan]
    check_knn(js.from_list([points[[0, 2, 5]]]), js.from_list([points]), 9, metric=metric)


def test_knn_among_the_queries_finds_each_itself_unless_excluded():
    r = js.from_list([normal(3, 20)[[0, 1, 0, 2]]])
    check_knn(r, r, 2)
    assert js.knn(r, r, 1).indices.values.ravel().tolist() == [0, 1, 0, 3]
    assert js.knn(r, r, 1, exclude_self=True).indices.values[::2].ravel().tolist() == [2, 0]


@pytest.mark.parametrize("k", [0, 2])
def test_knn_without_points_or_neighbors(k):
    check_knn(random_batch([2, 1], (3,)), random_batch([0, 0], (3,), 0), k)


def test_knn_in_half_precision_ranks_before_it_rounds():
    r = random_batch([60, 9], (20,))
    half = r.with_values(r.values.astype(jnp.bfloat16))
    check_knn(half, half, 4, 2**-8)


@pytest.mark.parametrize(
    ("metric", "size", "k"), [("euclidean", 3, 4), ("dot", 3, 4), ("euclidean", 12, 10)]
)
def test_the_gradient_of_knn(metric, size, k):
    q, points = random_batch([3, 2, 20], (size,)), random_batch([2, 0, 30], (size,), seed=1)
    cotangent = normal(28, k, seed=2)

    def values(a, b):
        return js.knn(q.with_values(a), points.with_values(b), k, metric=metric).values.values

    grads = jax.jit(lambda *x: jax.vjp(values, *x)[1](cotangent))(q.values, points.values)
    wanted = np.zeros((28, size)), np.zeros((35, size))
    for i, (a, b) in enumerate(zip(rows(q), rows(points), strict=True)):
        for (row, column), j in np.ndenumerate(reference_knn(a, b, k, metric)[1]):
            if j >= 0:
                weight, gap = cotangent[q.offsets[i] + row, column], 2 * (a[row] - b[j])
                wanted[0][q.offsets[i] + row] += weight * (b[j] if metric == "dot" else gap)
                wanted[1][points.offsets[i] + j] += weight * (a[row] if metric == "dot" else -gap)
    assert_trees_close(grads, wanted)


@pytest.mark.parametrize(
    "lengths", [[1, 0, 63, 64, 65, 127, 129, 256, 257, 511, 513, 1100], [2] * 300]
)
def test_products_and_their_gradients(lengths, platform):
    x, y = random_batch(lengths, (5,)), random_batch(lengths, (3,), seed=1)
    w = normal(len(lengths), 5, 3, seed=2)

    @jax.jit
    def run(a, b, w):
        product, pull = jax.vjp(lambda a, w: js.matmul(x.with_values(a), w).values, a, w)
        outer, pull_outer = jax.vjp(lambda a, b: js.gram(x.with_values(a), y.with_values(b)), a, b)
        return (product, pull_outer(w)[1]), (pull(b)[0], pull_outer(w)[0]), (outer, pull(b)[1])

    forward, backward, outer = run(x.values, y.values, w)
    seqs = list(zip(map(np.float64, rows(x)), rows(y), np.float64(w), strict=True))
    for i in range(2):
        assert_rows(x.with_values(forward[i]), [a @ m for a, _, m in seqs])
        assert_rows(x.with_values(backward[i]), [b @ m.T for _, b, m in seqs])
        assert_rows(outer[i], [a.T @ b for a, b, _ in seqs], 3e-5)


@pytest.mark.parametrize("lengths", [[200], [0, 9], [300, 0, 100]])
@pytest.mark.parametrize("features", [511, 512])
def test_gram_of_wide_rows_in_one_tile_or_more(lengths, features):
    r = random_batch(lengths, (features,))
    assert_rows(js.gram(r), [x.T @ x for x in map(np.float64, rows(r))], 1e-4)


@pytest.mark.parametrize(
    ("left", "right"),
    [("bool", "bool"), ("int8", "int8"), ("int32", "bfloat16"), ("complex64", "float32")],
)
def test_products_have_the_dtypes_and_values_of_jnp(left, right):
    x = (np.arange(600).reshape(300, 2) % 7 * (1 + 1j if left == "complex64" else 1)).astype(left)
    w = np.float32([[[1, 0, 30], [0, 0, 2]]]).astype(right)
    r = js.from_list([x])
    for got, wanted in [
        (js.matmul(r, w).values, jnp.matmul(x, w[0])),
        (js.gram(r)[0], jnp.matmul(x.T, x)),
    ]:
        assert got.dtype == wanted.dtype
        np.testing.assert_array_equal(got, wanted)
