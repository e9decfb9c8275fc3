"""What the obvious JAX gets wrong, each with the right value. The rules' tests cover the rest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq as js
from tests.references import reference_layer
from tests.support import assert_close, gradient, lists, normal, ragged, random_batch, rows

pytestmark = pytest.mark.usefixtures("unoptimized", "platform")

bf16, nan, inf = jnp.bfloat16, np.nan, np.inf
X = np.arange(10.0, 15.0, dtype=np.float32)


def same(value, count, dtype=np.float32):
    return js.Ragged(np.full(count, value, dtype), [0, count])


def ints(seqs, dtype=np.int32):
    return ragged(seqs, dtype=dtype)


def traced(fn, *args):
    return jax.jit(fn)(*map(np.asarray, args))


def gather_gradient(count, cotangent, dtype, row=()):
    pull = jax.vjp(lambda x: js.gather(x, np.zeros(count, int)), jnp.ones((2, *row), dtype))[1]
    return pull(np.full((count, *row), cotangent, dtype))[0][0]


def weight_gradient(fn):
    return jax.grad(lambda w: fn(w).sum())(1.0)


def indices(x, k, dtype=np.float32, **options):
    """Of the dense top-k, checked against the ragged one."""
    dense = js.top_k(np.asarray(x, dtype), k, **options).indices
    assert (
        js.top_k(ragged([x], dtype=dtype), k, **options).indices.values.tolist() == dense.tolist()
    )
    return dense


def unit_gru():
    return js.GRUParams(
        *(np.full(shape, x, np.float32) for shape, x in [((1, 3), 0.5)] * 2 + [(3, 0.1)] * 2)
    )


def unit_state(seq, tail=(), params=None, **options):
    r = ragged([seq], tail)
    return js.gru(params or unit_gru(), r.with_values(r.values[:, None]), **options)[0][0, 0]


TRAPS = {
    # Accumulation.
    "bf16 sum": (lambda: js.sum(same(1, 1000, bf16)), [1000]),
    "f16 sum": (lambda: js.sum(same(1, 5000, np.float16)), [5000]),
    "bf16 cumsum": (lambda: js.cumsum(same(1, 1000, bf16)).values[-1], 1000),
    "bf16 spread": (
        lambda: js.spread(np.zeros(1, bf16), np.ones(1000, bf16), [0] * 1000, mode="add"),
        [1000],
    ),
    "bf16 gather gradient": (lambda: gather_gradient(1000, 1, bf16), 1000),
    "bf16 broadcast gradient": (
        lambda: jax.grad(lambda x: js.broadcast(x, same(0, 1000)).values.sum())(jnp.ones(1, bf16)),
        [1000],
    ),
    "bf16 bag gradient": (
        lambda: jax.grad(lambda t: js.embedding_bag(t, same(0, 1000, int)).sum())(
            jnp.ones(1, bf16)
        ),
        [1000],
    ),
    "bf16 operand gradient": (
        lambda: jax.grad(lambda w: (same(1, 1000, bf16) * w).values.sum())(jnp.ones((), bf16)),
        1000,
    ),
    "bf16 repeat gradient": (
        lambda: gradient(lambda r: js.repeat(r, 1000, capacity=1000), same(1, 1, bf16)),
        [1000],
    ),
    "bf16 zero stride gradient": (
        lambda: jax.grad(lambda x: js.as_strided(x, [1000], [0]).sum())(jnp.ones(1, bf16)),
        [1000],
    ),
    "bf16 softmax": (lambda: js.softmax(same(0, 1000, bf16)).values, np.full(1000, 1e-3, bf16)),
    "bf16 max ties": (lambda: gradient(js.max, same(1, 1000, bf16)), np.eye(1000)[0]),
    "f16 mean overflow": (lambda: js.mean(same(40000, 2, np.float16)), [40000]),
    "f16 length": (lambda: js.mean(same(0.1, 70000, np.float16)), [np.float16(0.1)]),
    "bf16 length": (
        lambda: js.mean(ragged([[0] * 256 + [256]], dtype=bf16)),
        [np.asarray(256 / 257, bf16)],
    ),
    "f32 stalls": (lambda: js.sum(same(1, 20_000_000)), [2e7]),
    "f32 drifts": (lambda: js.sum(same(0.1, 20_000_000)), [2e6]),
    "drift starts early": (
        lambda: js.sum(js.from_lengths(np.full(1_011_000, 0.1), [1000, 10**4, 10**6])),
        [100, 1e3, 1e5],
    ),
    "cumsum drift": (lambda: js.cumsum(same(0.1, 10**6)).values[-1], 1e5),
    "gather gradient drift": (lambda: gather_gradient(10**6, 0.1, np.float32), 1e5),
    "gather gradient drift, rows": (
        lambda: gather_gradient(10**6, 0.1, np.float32, (8,)),
        [1e5] * 8,
    ),
    "int8 sum": (lambda: js.sum(ints([[100, 100]], np.int8)), [200]),
    "bool sum": (lambda: js.sum(ints([[1, 1]], bool)), [2]),
    "integers stay integers": (lambda: js.sum(ints([[16777217]])), [16777217]),
    "variance cancels": (lambda: js.var(ragged([[10000, 10001, 10002]])), [2 / 3]),
    # One sequence leaking into another.
    "cumsum after 1e8": (lambda: js.cumsum(ragged([[1e8], [1, 2]])).values, [1e8, 1, 3]),
    "cumsum after inf": (lambda: js.cumsum(ragged([[inf], [1, 2]])).values, [inf, 1, 3]),
    "sum backward": (
        lambda: gradient(lambda r: js.sum(r) * np.float32([1, 1e8]), ragged([[1], [1, 2]])),
        [1, 1e8, 1e8],
    ),
    "scan after inf": (
        lambda: js.associative_scan(jnp.add, ragged([[inf], [1, 2]])).values,
        [inf, 1, 3],
    ),
    "product scan backward": (
        lambda: gradient(
            lambda r: js.associative_scan(jnp.multiply, r).values[2], ragged([[nan], [2, 3]])
        ),
        [0, 3, 2],
    ),
    "sum beside inf": (lambda: js.sum(ragged([[inf], [1, 2]])), [inf, 3]),
    "softmax shift": (lambda: js.softmax(ragged([[200], [0, 0]])).values, [1, 0.5, 0.5]),
    "tail joins the next batch": (
        lambda: jax.vmap(lambda ids: js.sum(js.from_segment_ids(np.ones(3), ids, 2, drop=True)))(
            np.array([[0, 2, 2], [0, 0, 1]])
        ),
        [[1, 0], [2, 1]],
    ),
    # The tail.
    "NaN tail": (lambda: js.sum(ragged([[1, 2]], [nan])), [3]),
    "masking after exp": (
        lambda: gradient(lambda r: r.map(jnp.exp), ragged([[0, 0]], [100, nan])),
        [1, 1, 0, 0],
    ),
    "sqrt of a zero tail": (
        lambda: gradient(lambda r: js.sum(r.map(jnp.sqrt)), ragged([[1, 4]], [0])),
        [0.5, 0.25, 0],
    ),
    "tail reaches a weight": (
        lambda: weight_gradient(lambda w: js.sum(w * ragged([[1, 2]], [nan]))),
        3,
    ),
    "softmax tail": (lambda: js.softmax(ragged([[1, 2], []], [0])).values, [0.268941, 0.731059, 0]),
    "softmax tail gradient": (
        lambda: gradient(lambda r: js.softmax(r).values[0], ragged([[1, 2], []], [100])),
        [0.196612, -0.196612, 0],
    ),
    "empty last sequence": (lambda: js.sum(ragged([[1, 2], [3], []], [99, 99])), [3, 3, 0]),
    # Empty sequences, infinities and ties.
    "mean of nothing": (lambda: js.mean(ragged([[1, 2], []])), [1.5, 0]),
    "mean of nothing, gradient": (
        lambda: weight_gradient(lambda w: w * js.mean(ragged([[1, 2], []]))),
        1.5,
    ),
    "max of nothing": (lambda: js.max(ints([[1, 2], []])), [2, 0]),
    "max of nothing, gradient": (
        lambda: weight_gradient(lambda w: (w * js.max(ragged([[1, 2], []])))[0]),
        2,
    ),
    "max of negatives": (lambda: js.max(ragged([[-1, -2]])), [-1]),
    "first of nothing": (
        lambda: js.first(ragged([[], [10, 20], [], [30]]), empty=7),
        [7, 10, 7, 30],
    ),
    "last of nothing": (lambda: js.last(ragged([[], [10, 20], [], [30]]), empty=7), [7, 20, 7, 30]),
    "logsumexp tangent": (
        lambda: jax.jvp(lambda v: js.logsumexp(js.Ragged(v, [0, 2, 2])), [X[:2] - 9], [X[:2] - 9])[
            1
        ],
        [1.731059, 0],
    ),
    "logsumexp of infinities": (
        lambda: js.logsumexp(ragged([[-inf, -inf], [inf, 0], [], [nan, inf]])),
        [-inf, inf, -inf, nan],
    ),
    "softmax of all -inf": (lambda: js.softmax(ragged([[-inf, -inf]])).values, [0, 0]),
    "softmax of all -inf, gradient": (lambda: gradient(js.softmax, ragged([[-inf, -inf]])), [0, 0]),
    "log_softmax": (lambda: js.log_softmax(ragged([[0, -200], [-inf]])).values, [0, -200, -inf]),
    "max ties": (lambda: gradient(js.max, ragged([[3, 3, 1]])), [1, 0, 0]),
    "max of all -inf": (lambda: gradient(js.max, ragged([[-inf, -inf]])), [1, 0]),
    "NaN max": (lambda: js.max(ragged([[nan, 1], [1, nan]])), [nan, nan]),
    "NaN max, gradient": (lambda: gradient(js.max, ragged([[1, nan, nan]])), [0, 1, 0]),
    "NaN argmax": (lambda: js.argmax(ragged([[1, nan, nan]])), [1]),
    "NaN argmin": (lambda: js.argmin(ragged([[1, -nan, 0]])), [1]),
    "prod": (lambda: js.prod(ragged([[-2, 3]])), [-6]),
    "prod gradient": (
        lambda: gradient(js.prod, ragged([[2, 3], [0, 3], [0, 0]])),
        [3, 2, 3, 0, 0, 0],
    ),
    "std at zero variance": (lambda: gradient(js.std, ragged([[0, 0], [0.1] * 7])), [0] * 9),
    "var with ddof": (lambda: js.var(ragged([[1], [1, 3]]), ddof=1, empty=-1), [-1, 2]),
    "bag max skips padding": (
        lambda: jax.grad(
            lambda t: js.embedding_bag(t, ints([[0, 1]]), mode="max", padding_idx=0).sum()
        )(np.float32([5, -inf])),
        [0, 1],
    ),
    "bag with a tail": (
        lambda: js.embedding_bag(np.arange(10.0), ragged([[1, 5]], [99], int), mode="mean"),
        [3],
    ),
    # Top-k.
    "lowest int32": (lambda: indices([0, -(2**31), 5], 1, np.int32, largest=False), [1]),
    "lowest int8": (lambda: indices([0, -128, 5], 1, np.int8, largest=False), [1]),
    "unsigned": (lambda: indices([1, 0, 5], 1, np.uint8, largest=False), [1]),
    "large unsigned": (lambda: indices([1, 2**32 - 1, 2**31], 2, np.uint32), [1, 2]),
    "bool": (lambda: indices([True, False], 1, bool, largest=False), [1]),
    "partition": (lambda: js.kth_value(np.int32([5, -(2**31), 1]), 1, largest=False), -(2**31)),
    "integers as f32": (lambda: indices([16777216, 16777217], 1, np.int32), [1]),
    **{
        f"NaN {np.dtype(dtype)} {sign} {largest}": (
            lambda d=dtype, s=sign, big=largest: indices(
                [1, np.copysign(nan, s), 3, -inf], 2, d, largest=big
            ),
            [1, 2] if largest else [3, 0],
        )
        for dtype in (np.float32, bf16, np.float16)
        for sign in (1, -1)
        for largest in (True, False)
    },
    "zeros tie": (lambda: indices([-0.0, 0.0], 2), [0, 1]),
    "zeros tie, smallest": (lambda: indices([0.0, -0.0], 2, largest=False), [0, 1]),
    "the input's own bits": (
        lambda: np.signbit(js.top_k(np.float32([-0.0, -1]), 1).values),
        [True],
    ),
    "subnormals": (lambda: indices([0, 1e-40], 1), [1]),
    "short row": (lambda: js.top_k(ragged([[5]], [-inf, -inf]), 2).indices.lengths, [1]),
    "stable descending": (lambda: indices([1, 1, 1], 2), [0, 1]),
    "k clamps": (lambda: indices([1, 2], 3), [1, 0]),
    "k is 0": (lambda: indices([1, 2], 0), []),
    # Slices, gather and scatter.
    "window overruns": (lambda: traced(lambda at: js.crop(X, [at], [3]), 3), [13, 14, nan]),
    "negative start": (lambda: js.crop(X, [-1], [3], fill=0), [0, 10, 11]),
    "update overruns": (
        lambda: traced(lambda at: js.paste(0 * X, X[:3] - 9, [at]), 3),
        [0, 0, 0, 1, 2],
    ),
    "padded window": (
        lambda: js.scatter_add(X[None], ragged([[0]], [1, 2], int), ragged([[1]], [5, 5]))[0],
        [11, 11, 12, 13, 14],
    ),
    "nested windows": (
        lambda: traced(lambda a, b: js.crop(js.crop(np.arange(10.0), [a], [4]), [b], [2]), 9, 0),
        [9, nan],
    ),
    "negative stride": (
        lambda: traced(lambda at: js.as_strided(X, [4], [-1], offset=at), 1),
        [11, 10, nan, nan],
    ),
    "read out of range": (lambda: traced(lambda i: js.gather(X, i), [7, -1]), [nan, nan]),
    "read out of range, gradient": (
        lambda: jax.grad(lambda x: js.gather(x, [7, -1], fill=0).sum())(X),
        [0] * 5,
    ),
    "integer default fill": (lambda: traced(lambda i: js.gather(np.uint8([1]), i), [7]), [255]),
    "-1 does not wrap": (lambda: js.spread(0 * X, X[:1], [-1], mode="add", drop=True), [0] * 5),
    "traced fill": (lambda: traced(lambda fill: js.gather(X, [7], fill=fill), 3.0), [3]),
    "duplicates": (lambda: js.spread(np.zeros(2), [1.0, 2, 3], [0, 0, 1]), [2, 3]),
    "duplicates, gradient": (
        lambda: jax.grad(lambda x: js.spread(np.zeros(2), x, [0, 0, 1]).sum())(X[:3]),
        [0, 1, 1],
    ),
    "duplicates, transposed": (
        lambda: jax.linear_transpose(lambda x: js.spread(np.zeros(2), x, [0, 0, 1]), X[:3])(X[:2])[
            0
        ],
        [0, 10, 11],
    ),
    # Offsets, lengths and zero sizes.
    "int8 lengths": (
        lambda: traced(lambda n: js.from_lengths(np.zeros(200), n).offsets, np.int8([100, 100])),
        [0, 100, 200],
    ),
    "uint8 lengths": (
        lambda: js.from_lengths(np.zeros(300), np.uint8([200, 100])).offsets,
        [0, 200, 300],
    ),
    "uint8 counts": (
        lambda: np.bincount(js.repeat(ints([[0], [1], [2]]), np.uint8([200, 100, 100])).values),
        [200, 100, 100],
    ),
    "uint32 index": (
        lambda: traced(lambda i: js.gather(X, i, run=2), np.uint32([2**32 - 1])),
        [nan, nan],
    ),
    "int wraps to uint8": (lambda: (ints([[200]], np.uint8) < 300).values, [True]),
    "ceiling through float": (
        lambda: js.reshape(same(0, 16777217, np.int8), 1).offsets,
        [0, 16777217],
    ),
    "ids past an empty sequence": (lambda: js.Ragged(X[:3], [0, 2, 2, 3]).segment_ids, [0, 0, 2]),
    "trailing empty sequence": (
        lambda: js.sum(js.from_segment_ids(X[:3], [0, 0, 1], 3)),
        [21, 12, 0],
    ),
    "gather from nothing": (lambda: js.gather(np.zeros(0), [0], fill=7), [7]),
    "no sequences, backward": (lambda: gradient(js.max, ragged([], [1, 2, 3])), [0, 0, 0]),
    "no lengths": (lambda: js.to_padded(ragged([])), np.zeros((0, 0))),
    "reshape of nothing": (
        lambda: js.reshape(js.Ragged(np.zeros((0, 3)), [0]), 3).values,
        np.zeros((0, 3)),
    ),
    "empty index list": (lambda: js.gather(X, []), []),
    # The GRU.
    "sigmoid at -100": (
        lambda: np.isfinite(
            jax.grad(lambda x: js.gru_cell(unit_gru(), X[:1], x).sum())(np.float32([-200]))
        ),
        [True],
    ),
}


@pytest.mark.parametrize("name", TRAPS)
def test_trap(name):
    compute, expected = TRAPS[name]
    assert_close(compute(), expected)


def test_gru_ignores_padding():
    assert_close([unit_state([1], [0]), unit_state([1], [0], reverse=True)], [0.1934] * 2, 1e-4)
    assert_close([unit_state([1, 1]), unit_state([], [0, 0])], [0.3280, 0], 1e-4)
    for tail in (nan, inf):
        grad = jax.grad(lambda params, tail=tail: unit_state([1], [tail], params))(unit_gru())
        assert_close(grad.input_kernel, [[-0.129, 0.0049, 0.219]], 5e-4)


def test_gru_is_within_1e_5_of_float64():
    params, r = js.GRUParams.init(jax.random.key(0), 64, 64), random_batch([50] * 4, (64,))
    assert_close(js.gru(params, r)[0], [reference_layer(params, seq)[0] for seq in rows(r)], 1e-6)


def test_a_scalar_never_changes_the_dtype():
    assert js.max(ragged([[]], [1], bf16), empty=np.float32(0)).dtype == bf16
    assert js.first(ragged([[]], [1], bool), empty=0).dtype == bool
    assert js.pool(ragged([[1]], dtype=bf16), "sqrt").dtype == bf16
    with jax.enable_x64(True):
        assert js.crop(X[None], (0, jnp.int32(1)), (1, 2), fill=0.0).dtype == np.float32


def test_debug_infs():
    with jax.debug_infs(True):
        assert js.max(ragged([[1, 2, 3], []])).tolist() == [3, 0]


def test_jitted_calls_transfer_nothing():
    r, fn = ragged([[1, 2], []]), jax.jit(lambda r: js.mean(js.softmax(r) * 2))
    with jax.transfer_guard("disallow"):
        result = fn(r)
    assert_close(result, [1, 0])


def test_offsets_take_no_gradient():
    r = js.from_lengths(normal(3), [2, 1])
    grad = jax.grad(lambda r: js.sum(r).sum(), allow_int=True)(r)
    assert (grad.values.tolist(), grad.offsets.dtype) == ([1, 1, 1], jax.dtypes.float0)
    assert lists(r * 0) == [[0, 0], [0]]
