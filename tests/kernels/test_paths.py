"""Both sides of every size threshold in each platform's kernels, against NumPy."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxseq as js
from jaxseq._base.tracing.platform import force
from jaxseq._kernels import native
from jaxseq._kernels.scatter import small_tables
from tests.references import order
from tests.support import (
    assert_close,
    assert_rows,
    assert_trees_close,
    gradient,
    normal,
    offsets_of,
    on_every_platform,
    random_batch,
    rows,
    stack,
    total,
)

pytestmark = pytest.mark.usefixtures("unoptimized", "platform")

SPECIAL = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]


def skewed(count, total, seed=0):
    rng = np.random.default_rng(seed)
    weights = rng.lognormal(0, 2, count)
    return rng.multinomial(total, weights / weights.sum())


def awkward_values(shape, dtype, seed=0):
    """Many ties, the extremes of the dtype, and every special float."""
    rng = np.random.default_rng(seed)
    if jnp.issubdtype(dtype, jnp.floating):
        x, rare = np.round(rng.normal(0, 30, shape)), SPECIAL
    elif dtype == "bool":
        return rng.random(shape) < 0.02
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        x, rare = high - rng.integers(0, 99, shape, dtype), [low, low + 1, 0, high]
    x = x.astype(dtype)
    return np.where(rng.random(shape) < 0.02, rng.choice(np.array(rare, dtype), shape), x)


@pytest.fixture(params=["loops", "tiles"])
def reductions(request, platform, monkeypatch):
    """The newest jax leaves a CPU's tiles only large inputs, unless it is told otherwise."""
    if request.param == "tiles":
        if platform != "cpu":
            pytest.skip("An accelerator has only tiles.")
        monkeypatch.setattr(native, "suits", lambda *_: False)
        jax.clear_caches()
        request.addfinalizer(jax.clear_caches)


@pytest.mark.usefixtures("reductions")
@pytest.mark.parametrize("row", [(), (7,), (8,), (2, 20)], ids=str)
@pytest.mark.parametrize(
    ("count", "total"), [(9, 100), (300, 200), (90, 500), (70, 1100), (50, 2500), (3, 300_000)]
)
def test_tiles_of_every_width(count, total, row):
    r = random_batch(skewed(count, total), row)
    r = r.with_values(np.abs(r.values))
    sums, peaks, places = jax.jit(lambda r: (js.sum(r), js.max(r), js.argmin(r)))(r)
    seqs = [s if len(s) else np.zeros((1, *row)) for s in rows(r)]
    assert_rows(sums, [s.sum(0, np.float64) for s in seqs], 3e-6)
    assert_rows(peaks, [s.max(0) for s in seqs], 0)
    assert_rows(
        places, [s.argmin(0) - (n == 0) for s, n in zip(seqs, np.diff(r.offsets), strict=True)]
    )


@pytest.mark.parametrize("row", [(1,), (3,), (16,), (48,), (49,), (3, 40)], ids=str)
@pytest.mark.parametrize("tail", [0, 5])
def test_loops_over_rows_of_every_width(row, tail):
    """Lengths on both sides of a step and of a chunk. With no tail the last step moves back."""
    lengths = [0, 1, 2, 3, 11, 12, 63, 64, 65, 0, 0, 127, 128, 129, 704, 705, 2049, 1]
    r = random_batch(lengths, row, sum(lengths) + tail)
    run = jax.jit(lambda r: (js.mean(r), js.min(r), js.argmax(r), js.var(r)))
    means, lows, places, variances = run(r)
    seqs = [np.float64(s) if len(s) else np.zeros((1, *row)) for s in rows(r)]
    assert_rows(means, [s.mean(0) for s in seqs], 1e-6)
    assert_rows(lows, [s.min(0) for s in seqs], 0)
    assert_rows(places, [s.argmax(0) - (n == 0) for s, n in zip(seqs, lengths, strict=True)])
    assert_rows(variances, [s.var(0) for s in seqs], 3e-6)


@pytest.mark.parametrize("row", [(3,), (50,)], ids=str)
@pytest.mark.parametrize("factor", [None, 1], ids=["stored", "computed"])
def test_a_long_sum_of_rows_does_not_drift(row, factor):
    r = js.from_lengths(np.full((400_003, *row), 0.1, np.float32), [3, 400_000])
    sums = jax.jit(lambda r: js.sum(r if factor is None else r * factor))(r)
    expected = np.multiply.outer([3, 400_000], np.full(row, np.float32(0.1), np.float64))
    np.testing.assert_allclose(sums, expected, rtol=1e-5)


@pytest.mark.parametrize("width", [48, 49])
def test_the_gradient_of_a_bag_drops_padding_and_does_not_drift(width):
    ids = np.where(np.arange(40_000) % 4, 3, np.arange(40_000) % 7)
    bags, table = js.from_lengths(ids, [39_000, 990]), np.zeros((7, width), np.float32)
    grad = jax.grad(lambda table: 0.1 * js.embedding_bag(table, bags, padding_idx=0).sum())(table)
    counts = np.bincount(ids[:39_990]) * (np.arange(7) > 0)
    np.testing.assert_allclose(grad, np.outer(counts, np.full(width, 0.1)), rtol=1e-5)


@pytest.mark.parametrize("total", [1, 128, 129, 575, 576, 4096, 4097, 2**14, 2**14 + 1, 2**21 + 33])
@on_every_platform
def test_ids_and_scans_at_every_depth(total):
    r = js.from_lengths(np.abs(normal(total)), np.insert(skewed(7, total), [0, 3], 0))
    way = -1 if total % 2 else 1

    def run(r):
        sums = js.cumsum(r, reverse=way < 0), js.associative_scan(jnp.add, r, reverse=way < 0)
        return r.segment_ids, r.positions, sums

    ids, positions, sums = jax.jit(run)(r)
    assert_close(ids, np.arange(9).repeat(np.diff(r.offsets)))
    assert_close(positions, np.arange(total) - np.asarray(r.offsets)[ids])
    for got in sums:
        assert_rows(got, [s[::way].cumsum(0, np.float64)[::way] for s in rows(r)])


@pytest.mark.parametrize("value", [0.1, 1 / 3, 1.9999])
def test_a_scan_in_the_widest_blocks_does_not_drift(value):
    r = js.from_lengths(np.full(128**3, value, np.float32), [128**3])
    expected = np.arange(1, 128**3 + 1) * np.float64(np.float32(value))
    np.testing.assert_allclose(js.associative_scan(jnp.add, r).values, expected, rtol=1e-5)


@pytest.mark.parametrize("count", [16, 17, 4097])
def test_offsets_from_traced_lengths(count):
    lengths = skewed(count, 50)
    r = jax.jit(js.from_lengths)(np.zeros(50), lengths)
    assert_close(r.offsets, offsets_of(lengths))


@pytest.mark.parametrize(
    ("count", "capacity", "dtype"),
    [
        *((*size, "float32") for size in [(3, 128), (3, 129), (9, 143), (9, 144)]),
        *((count, 2**18 + 99, "float32") for count in (2**14 - 1, 2**14)),
        *((6, 5001, dtype) for dtype in ["float32", "bfloat16", "float64", "int8", "uint64"]),
    ],
)
@on_every_platform
def test_reductions_of_scalars(count, capacity, dtype):
    """With a tail and without, where the last window has to step back."""
    x = awkward_values(capacity, jnp.dtype(dtype))
    run = jax.jit(lambda r: (js.sum(r), js.max(r), js.argmin(r), js.all(r)))
    for seed, values in enumerate([x, x[::-1], np.resize(x[np.isfinite(x)], capacity)]):
        with jax.enable_x64(dtype.endswith("64")):
            r = js.from_lengths(values, skewed(count, capacity - 7 * (seed == 1), seed))
            sums, peaks, places, truths = run(r)
        seqs = [s.astype(np.float64) if s.dtype.kind not in "iu" else s for s in rows(r)]
        with np.errstate(invalid="ignore"):
            assert_rows(sums, [s.sum() for s in seqs], 2**-8 if dtype == "bfloat16" else 1e-6)
        assert_rows(peaks, [s.max() if len(s) else 0 for s in seqs], 0)
        assert_rows(places, [s.argmin() if len(s) else -1 for s in seqs])
        assert_rows(truths, [s.all() for s in seqs])


@pytest.mark.parametrize("offsets", [[0, 90, 500, 500], [0, 150, 20, 200], [5, -9, 2**31 - 1, 3]])
@on_every_platform
def test_loops_end_on_invalid_offsets(offsets):
    run = jax.jit(lambda r: (js.sum(r), js.softmax(r), js.cumsum(r), js.top_k(r, 2).values))
    sums, *batches = run(js.Ragged.unchecked(np.ones(200, np.float32), np.int32(offsets)))
    assert_close(sums, [90 if offsets[1] == 90 else np.nan, np.nan, np.nan])
    assert not any(map(js.is_valid, batches))


@pytest.mark.parametrize("row", [(), (2,)], ids=str)
def test_variance_of_neighboring_floats(row):
    """Their mean falls between two float32 numbers."""
    x = np.float32(2**24 + 2 * (normal(300, *row) > 0.5))
    r = js.from_lengths(x, [3, 200, 97])
    assert_rows(js.var(r), [np.float64(s).var(0) for s in rows(r)])
    assert np.isposinf(js.var(r.with_values(normal(300, *row) * 1e30))).all()


@pytest.mark.parametrize("width", [47, 48, 64, 65])
def test_gathered_rows_keep_their_bits(width):
    x, index = awkward_values((9, width), jnp.dtype("float32")), np.array([8, -1, 0, 9, 0])

    def run(x, fill):
        return js.gather(x, index, fill=fill)

    for fill in np.float32([-0.0, 1.5, np.nan]):
        expected = np.where((index % 10 < 9)[:, None], x[index % 9], fill)
        assert np.asarray(jax.jit(run)(x, fill)).tobytes() == expected.tobytes()
    grads = jax.jit(jax.grad(lambda *args: run(*args).sum(), (0, 1)))(x, 0.0)
    assert_trees_close(grads, (np.bincount([8, 0, 0])[:, None] * np.ones(width), 2 * width))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("row", [(), (8,)], ids=str)
@pytest.mark.parametrize("count", [100, 5000])
@on_every_platform
def test_a_few_rows_of_a_large_table(count, row, dtype):
    rng = np.random.default_rng(0)
    index = np.where(np.arange(count) % 2, 3, rng.zipf(1.3, count) % 100_002 - 1)
    table, src = np.ones((100_000, *row), dtype), (1 + rng.random((count, *row))).astype(dtype)

    @jax.jit
    def run(table, src):
        written = [js.spread(table, src, index, mode=m, drop=True) for m in ("add", "max", "set")]
        return written, jax.vjp(lambda x: js.gather(x, index, fill=0), table)[1](src)

    sums, peaks, last = np.ones((3, 100_002, *row))
    np.add.at(sums, index, np.float64(src))
    np.maximum.at(peaks, index, np.float64(src))
    last[index] = src
    expected = [x[:100_000] for x in (sums, peaks, last, sums - 1)]
    assert_trees_close(run(table, src), expected, 2e-6 if dtype == "float32" else 2**-8)


@pytest.mark.parametrize("value", [0.1, 1.9999])
@on_every_platform
def test_one_hot_row_or_sequence_does_not_drift(value):
    size = 2**20 + 2**12 - 1
    x, at = np.full(size, value, np.float32), np.zeros(size, np.int32)
    sums = js.sum(js.from_lengths(x, [size])), js.spread(np.zeros(1), x, at, mode="add")
    np.testing.assert_allclose(np.ravel(sums), size * np.float64(x[0]), rtol=1e-5)


@pytest.mark.parametrize("count", [1, 16, 17, 256, 257, 5000])
@on_every_platform
def test_ids_of_any_number_of_sequences(count):
    lengths = skewed(count, 3000)
    ids = jax.jit(lambda r: r.segment_ids)(js.from_lengths(np.zeros(3005), lengths))
    assert_close(ids, np.arange(count + 1).repeat([*lengths, 5]))


def test_broadcast_keeps_every_bit():
    x, r = (
        awkward_values(300, jnp.dtype("float32")),
        js.from_lengths(np.zeros(900), skewed(300, 900)),
    )
    assert np.asarray(jax.jit(js.broadcast)(x, r).values).tobytes() == x.repeat(r.lengths).tobytes()


def test_the_gradient_of_a_long_product():
    r = random_batch([300, 0, 17, 1, 40])
    r = r.with_values((1 + r.values / 50).at[310].set(0))
    others = [[np.delete(np.float64(s), i).prod() for i in range(len(s))] for s in rows(r)]
    assert_rows(r.with_values(gradient(js.prod, r)), others)


@pytest.mark.parametrize("taps", [8, 9, 20])
def test_convolution_with_many_taps(taps):
    r, kernel = random_batch([30, 0, 4, 11], (2,)), normal(taps, 2, 3)

    def looped(x, kernel):
        seqs = jnp.split(x, np.asarray(r.offsets)[1:])[:-1]
        wide = [jnp.pad(s, [(taps // 2, taps), (0, 0)]) for s in seqs]
        parts = [
            sum(w[j : j + len(s)] @ kernel[j] for j in range(taps))
            for s, w in zip(seqs, wide, strict=True)
        ]
        return jnp.sin(jnp.concatenate(parts)).sum()

    def ours(x, kernel):
        return jnp.sin(js.conv1d(r.with_values(x), kernel).values).sum()

    got, expected = (
        jax.jit(jax.value_and_grad(f, (0, 1)))(r.values, kernel) for f in (ours, looped)
    )
    assert_trees_close(got, expected, 1e-4)


@pytest.mark.parametrize("row", [(), (7,), (8,), (512,)], ids=str)
@pytest.mark.parametrize("count", [128, 129, 20_000])
def test_scatter_add_with_hot_and_cold_rows(count, row):
    rng = np.random.default_rng(0)
    index = np.where(np.arange(count) % 2, 3, rng.zipf(1.3, count) % 52 - 1)
    src, expected = np.abs(normal(count, *row)) + 9, np.zeros((52, *row))
    np.add.at(expected, index, src)
    assert_close(
        js.spread(np.zeros((50, *row)), src, index, mode="add", drop=True), expected[:50], 2e-6
    )


DTYPES = [
    "float32",
    "float16",
    "bfloat16",
    "float64",
    "int8",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "bool",
]
SIZES = [
    (6, 3), (7, 3), (32, 3), (33, 3), (1301, 5), (159, 5), (160, 5), (1279, 5), (40, 10), (40, 40),
    (4095, 128), (4096, 127), (4100, 128),
]  # fmt: skip


@pytest.mark.parametrize(
    ("size", "k", "dtype"),
    [(*size, d) for size in SIZES for d in ("float32", "int32")]
    + [(*size, d) for size in SIZES[:5:2] for d in DTYPES[1:]],
)
def test_dense_top_k(size, k, dtype):
    x = awkward_values((size, 3), jnp.dtype(dtype))
    with jax.enable_x64(dtype.endswith("64")):
        results = jax.jit(lambda x: [js.top_k(x, k, axis=0, largest=way) for way in (False, True)])(
            x
        )
    for largest, (values, indices) in enumerate(results):
        expected = order(x, largest)[:k]
        assert_close(indices, expected)
        assert np.asarray(values).tobytes() == np.take_along_axis(x, expected, 0).tobytes()


@pytest.mark.parametrize("dtype", ["float32", "int32", "float64"])
def test_a_large_k_on_data_that_leaves_few_survivors_or_many(dtype):
    size, k = 9001, 130
    places, noise = np.arange(size), np.random.default_rng(0).permutation(size)
    lowest = -np.inf if dtype != "int32" else -(2**31)
    kinds = {
        "distinct": noise,
        "best in the odd end": places,
        "ties": noise % 7,
        "mostly masked": np.where(noise < 50, noise, lowest),
        "repeats as the columns do": places % (2 * k) * size + noise,
    }
    run = jax.jit(lambda x: js.top_k(x, k).indices)
    for kind, row in kinds.items():
        x = np.stack([noise[::-1], row]).astype(dtype)
        with jax.enable_x64(dtype == "float64"):
            np.testing.assert_array_equal(run(x), order(x.T, True)[:k].T, kind)


@pytest.mark.parametrize(
    ("k", "row", "dtype"),
    [
        *((k, (), "float32") for k in (1, 32, 33, 101, 2000)),
        *((k, (2,), dtype) for k in (3, 70) for dtype in ("int32", "bfloat16", "uint64")),
        (150, (2,), "int32"),
    ],
)
@on_every_platform
def test_ragged_top_k(k, row, dtype):
    x = awkward_values((4103, *row), jnp.dtype(dtype))
    with jax.enable_x64(dtype.endswith("64")):
        r, largest = js.Ragged(x, offsets_of([0, 3784, 32, 33, 1, 0, 150, 30, 70, 0])), k % 2 == 1
        (values, indices), kth = jax.jit(
            lambda r: (js.top_k(r, k, largest=largest), js.kth_value(r, k, largest=largest))
        )(r)
    expected = [order(s, largest)[:k] for s in rows(r)]
    chosen = [np.take_along_axis(s, i, 0) for s, i in zip(rows(r), expected, strict=True)]
    assert indices.capacity == min(4103, 10 * k)
    assert_rows(indices, expected)
    assert_rows(values, chosen, 0)
    assert_rows(kth, [s[-1] if len(s) else np.zeros(row) for s in chosen], 0)


@pytest.mark.parametrize("dtype", ["float32", "int32", "float64"])
@pytest.mark.parametrize(
    ("lengths", "row"),
    [([5, 0, 3], (2,)), (skewed(30, 5000), ()), ([3] * 700, ()), ([1, 70_000], ())],
    ids=range(4),
)
@on_every_platform
def test_ragged_sort(lengths, row, dtype):
    with jax.enable_x64(dtype.endswith("64")):
        r = js.from_lengths(awkward_values((sum(lengths) + 3, *row), jnp.dtype(dtype)), lengths)
        up, down = jax.jit(lambda r: (js.sort(r), js.argsort(r, descending=True)))(r)
    assert_rows(up, [np.sort(s, 0) for s in rows(r)], 0)
    assert_rows(down, [order(s, True) for s in rows(r)])


@pytest.mark.parametrize("reach", [2**13, 2**13 + 1])
def test_sorting_by_rows_with_a_sequence_that_just_fits_or_not(reach):
    """The first row of 2**16 overlaps the second by 2**13. The tail crosses two more."""
    lengths = [*skewed(300, 2**16 - 9), 9 + reach, 0, *[1] * 9, *[250] * 300]
    sort = jax.jit(lambda r: (js.sort(r), js.argsort(r, descending=True)))
    for capacity in (sum(lengths), 2**18 + 5):
        r = js.from_lengths(awkward_values((capacity, 2), jnp.dtype("int32")), lengths)
        up, down = sort(r)
        assert_rows(up, [np.sort(s, 0) for s in rows(r)], 0)
        assert_rows(down, [order(s, True) for s in rows(r)])


def hot_gather(r):
    return js.gather(r.values, r.positions % 300)


LARGE_OPS = {
    "softmax": js.softmax,
    "max": js.max,
    "var": js.var,
    "associative_scan": lambda r: js.associative_scan(jnp.maximum, r),
    "cumsum": js.cumsum,
    "sort": js.sort,
    "top_k by tournament": lambda r: js.top_k(r, 5).values,
    "top_k by radix select": lambda r: js.top_k(r, 70).values,
    "dense top_k": lambda r: js.top_k(js.reverse(r).values, 130).values,
    "hot scalars": hot_gather,
    "hot rows": lambda r: hot_gather(js.windows(r, 8)),
    "bag": lambda r: js.embedding_bag(r.values.reshape(-1, 8), r.with_values(r.positions % 300)),
}


@pytest.mark.parametrize("name", LARGE_OPS)
def test_paths_for_large_inputs_keep_the_rules(name):
    """The rule tests use small batches. Here: shard_map, vmap, grad, strict flags and export."""
    batches = [random_batch(skewed(50, 130_000, seed), (), 140_000, 1, seed) for seed in (0, 1)]

    def run(r):
        return jax.value_and_grad(lambda v: total(LARGE_OPS[name](r.with_values(v)) ** 2))(r.values)

    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    sharded = jax.jit(jax.shard_map(jax.vmap(run), mesh=mesh, in_specs=P("d"), out_specs=P("d")))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        got = sharded(stack(batches))
        with jax.enable_x64(True):
            single = jax.jit(run)
            assert_trees_close(got, stack(list(map(single, batches))), 1e-4)
        for target in ("cuda", "tpu"):
            with force(None):
                text = jax.export.export(single, platforms=[target])(batches[0]).mlir_module()
            assert not re.search(r"tensor<\d{3,}x[if]64>", text)  # The 64-bit tricks are for CPU.


@pytest.mark.parametrize("size", [1, 2**13, 2**31 - 2])
def test_unique_ids_of_any_range(size, count=2**13):
    ids = np.random.default_rng(0).integers(0, size, count // 2 + 1).repeat(2)[:count][::-1]
    rows, local = js.unique_ids(js.from_list([ids[:-9]], capacity=count), size)
    distinct, places = np.unique(ids[:-9], return_inverse=True)
    assert_close(rows, np.pad(distinct, (0, len(rows) - len(distinct)), constant_values=size))
    assert_close(local[0], places)


@pytest.mark.parametrize("size", [1024, 1025])
def test_small_tables(size):
    table, index = normal(size), np.array([5, -1, size - 1, 5, size, 0], np.int32)
    table[[1, 2]] = np.nan, np.inf  # Never read.
    inside = (index >= 0) & (index < size)
    reads = np.bincount(index[inside], minlength=size)

    found, pull = jax.vjp(lambda x: small_tables.gather(x, index), table)
    np.testing.assert_array_equal(found, np.where(inside, table[index % size], 0))
    np.testing.assert_array_equal(pull(jnp.ones_like(found))[0], reads)
    np.testing.assert_array_equal(small_tables.take(table, index[inside]), table[index[inside]])
    np.testing.assert_array_equal(small_tables.index_mask(index, size=size), reads > 0)
