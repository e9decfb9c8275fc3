"""`attention` by cuDNN and by splash, through JAX's real wrappers: see `tests/fused.py`."""

import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxseq as js
from jaxseq._kernels.blockwise.tiles import Window
from jaxseq._ops.attention import splash
from tests import fused
from tests.references import reference_attention
from tests.support import (
    assert_rows,
    assert_trees_close,
    normal,
    offsets_of,
    random_batch,
    rows,
    stack,
    two_devices,
)

pytestmark = pytest.mark.usefixtures("unoptimized")

# Those of the queries and of the keys. Splash's cross its blocks of 128, and end inside one.
LENGTHS = {
    "cudnn": ([3, 0, 6, 1, 4, 2], [3, 2, 2, 7, 0, 2]),
    "splash": ([3, 0, 140, 1, 112, 9],) * 2,
}
MAX_LENGTH = {"cudnn": 7, "splash": 140}
TOLERANCE = 2**-7  # Of float16 through cuDNN. Splash is also held to float32's.


@pytest.fixture(params=LENGTHS)
def name(request):
    with getattr(fused, request.param)():
        yield request.param


only_cudnn, only_splash = (pytest.mark.parametrize("name", [x], indirect=True) for x in LENGTHS)


def attention(name, **options):
    if name is None:
        return functools.partial(js.attention, **options)
    return functools.partial(
        js.attention, implementation=name, max_length=MAX_LENGTH[name], **options
    )


def operands(name, dtype="float16", heads=((4, 8), (2, 8), (2, 8)), lengths=None, tail=3):
    queries, keys = lengths or LENGTHS[name]
    return [
        random_batch(n, row, sum(n) + tail, seed=seed).astype(dtype)
        for seed, (n, row) in enumerate(zip((queries, keys, keys), heads, strict=True))
    ]


def with_gradients(attend, qkv, weights=None):
    def loss(values):
        out = attend(*map(js.Ragged.with_values, qkv, values)).values
        return (jnp.sin(out.astype("float32")) * (1 if weights is None else weights)).sum(), out

    return jax.grad(loss, has_aux=True)([r.values for r in qkv])


def check(name, qkv, tolerance=TOLERANCE, **options):
    """Values against float64, and gradients against those of jaxseq's own kernel."""
    seqs = zip(*map(rows, qkv), strict=True)
    if "key_lengths" not in options:
        out = jax.jit(attention(name, **options))(*qkv)
        assert out.dtype == qkv[0].dtype
        assert_rows(out, [reference_attention(*x, **options) for x in seqs], tolerance)
    got = jax.jit(functools.partial(with_gradients, attention(name, **options)))(qkv)
    wide = [r.with_values(r.values.astype("float32")) for r in qkv]
    assert_trees_close(got, with_gradients(attention(None, **options), wide), 2 * tolerance)


@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window": (2, 5), "causal": True, "scale": 0.5}], ids=str
)
def test_values_and_gradients(name, options):
    """cuDNN's `max_length` is odd."""
    check(name, operands(name), **options)


def test_bfloat16_and_a_single_head_of_keys(name):
    check(name, operands(name, "bfloat16", [(2, 8), (1, 8), (1, 8)]), 2**-5, causal=True)


@only_splash
@pytest.mark.parametrize("window", [None, (130, 3), (None, 0)], ids=str)
def test_splash_in_float32_with_any_sizes(name, window):
    qkv = operands(name, "float32", [(2, 5), (2, 5), (2, 130)], tail=300)
    check(name, qkv, 1e-5, **({"window": window} if window else {}))


@only_cudnn
def test_a_cache_that_is_partly_filled(name):
    check(name, operands(name), causal=True, key_lengths=[1, 0, 2, 5, 0, 0])


@only_cudnn
@pytest.mark.parametrize("queries", [[1] * 6, [0, 3, 0, 1, 1, 0]], ids=str)
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (2, 0)}], ids=str)
def test_decoding_takes_one_row_for_each_query(name, queries, options):
    q, k, v = operands(name, lengths=(queries, LENGTHS[name][1]), tail=6 - sum(queries))
    check(name, [q, k, v], **options)
    assert "f16[6,1,4,8] = dot_product_attention" in str(
        jax.make_jaxpr(attention(name, **options))(q, k, v)
    )


def test_one_head_and_an_eager_call(name):
    x = js.from_list([[[0.0] * 8, [0.0] * 8], [[1.0] * 8]], dtype="bfloat16")
    v = js.from_list([[[3.0] * 8, [9.0] * 8], [[2.0] * 8]], dtype="bfloat16")
    assert_rows(attention(name, causal=True)(x, x, v), [[[3] * 8, [6] * 8], [[2] * 8]])
    grads, _ = with_gradients(attention(name), [x, x, 0 * v])
    assert np.float32(grads[2]).tolist() == [[1] * 8] * 3


@pytest.mark.parametrize("poison", [np.nan, np.inf, 3e38])
def test_nan_stays_in_its_sequence(name, poison):
    """In each operand and in the cotangent. The tail is NaN throughout."""
    qkv, run = (
        operands(name, "bfloat16"),
        jax.jit(functools.partial(with_gradients, attention(name))),
    )
    weights = np.ones((qkv[0].capacity, 1, 1), np.float32)

    def sequences(qkv, weights):
        grads, out = run(qkv, weights)
        return [rows(r.with_values(x)) for r, x in zip([*qkv, qkv[0]], [*grads, out], strict=True)]

    clean = sequences(qkv, weights)
    for i in range(4):
        dirty, spoilt = list(qkv), weights.copy()
        if i < 3:
            dirty[i] = qkv[i].with_values(qkv[i].values.at[1].set(poison))
        else:
            spoilt[1] = poison
        got = sequences(dirty, spoilt)
        assert not np.isnan(poison) or np.isnan(np.float32(got[0][0])).any()
        assert_trees_close([x[1:] for x in got], [x[1:] for x in clean], 0)


def loss_of(attend):
    return lambda q, k, v: jnp.sin(attend(q, k, v).values.astype("float32")).sum()


def assert_like_ours(name, transform):
    """`transform` turns a function that attends into a result."""
    got, expected = (transform(attention(x, causal=True)) for x in (name, None))
    assert_trees_close(got, expected, 2 * TOLERANCE)
    return got


@pytest.mark.parametrize("mapped", ["q", "k", "qkv"])
def test_vmap_with_shared_offsets(name, mapped):
    qkv = operands(name)
    axes = tuple(0 if x in mapped else None for x in "qkv")
    values = [
        r.values if a is None else jnp.stack([r.values, -r.values])
        for r, a in zip(qkv, axes, strict=True)
    ]

    def transform(attend):
        def run(*values):
            return with_gradients(attend, list(map(js.Ragged.with_values, qkv, values)))

        return jax.jit(jax.vmap(run, axes))(*values)

    assert_like_ours(name, transform)


def test_jacrev_remat_and_scan(name):
    q, k, v = operands(name)

    def transform(attend):
        def layers(x):
            layer = jax.checkpoint(lambda r, _: (attend(r, k, v), None))
            return js.sum(jax.lax.scan(layer, q.with_values(x), length=2)[0])[:3, 0, 0]

        return jax.jit(jax.jacrev(layers))(q.values)

    assert_like_ours(name, transform)


def test_a_batch_on_each_device(name):
    n = MAX_LENGTH[name]
    both = stack([random_batch(x, (2, 8), n + 5).astype("float16") for x in ([3, 0, n], [1, 5, 2])])

    def transform(attend):
        run = jax.vmap(lambda r: with_gradients(attend, [r, r, r]))
        return jax.jit(jax.shard_map(run, mesh=two_devices(), in_specs=P("d"), out_specs=P("d")))(
            both
        )

    assert_like_ours(name, transform)


def test_replicated_queries_against_keys_that_differ_between_devices(name):
    q, k, v = operands(name, tail=0)

    def transform(attend):
        @jax.shard_map(mesh=two_devices(), in_specs=(P(), P("d")), out_specs=P())
        def loss(queries, keys):
            keys = k.with_values(keys[0])
            return jax.lax.psum(loss_of(attend)(q.with_values(queries), keys, keys), "d")

        return jax.jit(jax.grad(loss, (0, 1)))(q.values, jnp.stack([k.values, v.values]))

    assert_like_ours(name, transform)


@pytest.mark.parametrize("groups", [1, 2])
def test_heads_on_an_explicit_mesh_axis(name, groups):
    qkv = operands(name, heads=[(4, 8), (groups, 8), (groups, 8)])
    mesh = jax.make_mesh((2,), ("d",), (AxisType.Explicit,))

    def split(r):
        spec = P(None, "d" if r.shape[2] > 1 else None)
        return js.Ragged(jax.device_put(r.values, NamedSharding(mesh, spec)), np.asarray(r.offsets))

    with jax.set_mesh(mesh):
        got = jax.jit(functools.partial(with_gradients, attention(name)))(list(map(split, qkv)))
    assert got[1].sharding.spec[1] == "d"
    assert_trees_close(jax.device_get(got), with_gradients(js.attention, qkv), 2 * TOLERANCE)


def test_strict_settings(name):
    qkv = operands(name)
    expected = with_gradients(js.attention, qkv)
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.enable_x64(True),
    ):
        got = jax.jit(functools.partial(with_gradients, attention(name)))(qkv)
    assert_trees_close(got, expected, 2 * TOLERANCE)


@pytest.mark.parametrize(("lengths", "capacity"), [([], 0), ([], 3), ([0, 0], 0), ([0, 0], 3)])
def test_nothing_to_attend_to(name, lengths, capacity):
    r = js.from_lengths(jnp.full((capacity, 2, 8), np.nan, "bfloat16"), np.int32(lengths))
    assert not np.any(jax.tree.leaves(with_gradients(attention(name), [r, r, r])))


def test_a_longer_sequence_is_bad_input(name):
    for implementation in (None, name):
        attend = functools.partial(js.attention, implementation=implementation, max_length=6)
        qkv = operands(name, lengths=([3, 6, 7, 1],) * 2)
        with pytest.raises(ValueError, match="max_length is 6, but sequence 2 of q has 7"):
            attend(*qkv)
        out = jax.jit(attend)(*qkv)
        assert not js.is_valid(out)
        assert np.isnan(np.float32(out.values[:10])).any((1, 2)).tolist() == [False] * 9 + [True]


@only_splash
def test_splash_needs_equal_offsets(name):
    qkv = operands(name, lengths=([3, 4], [4, 3]))
    with pytest.raises(ValueError, match='"splash", q and k must have equal offsets'):
        attention(name)(*qkv)
    assert not js.is_valid(jax.jit(attention(name))(*qkv))


@only_splash
def test_splash_trains_its_scale(name):
    qkv = operands(name, "float32")
    got, expected = (
        jax.grad(lambda s, x=x: loss_of(attention(x, scale=s))(*qkv))(0.3) for x in (name, None)
    )
    np.testing.assert_allclose(got, expected, rtol=1e-4)


def tables(lengths, slots, max_length):
    """For each of splash's three kernels, the pairs of blocks that it computes, and its steps."""
    band = Window(max_length - 1, max_length - 1)
    kernel = splash.make_kernel(jnp.asarray(offsets_of(lengths)), slots, 1, 128, band).func
    for info in (kernel.fwd_mask_info, kernel.dq_mask_info, kernel.dkv_mask_info):
        mask, other = (np.asarray(x[0]) for x in (info.block_mask, info.data_next))
        mask, other = (mask.T, other.T) if info is kernel.dkv_mask_info else (mask, other)
        yield {(int(i), int(other[i, j])) for i, j in np.argwhere(mask)}, mask.size


@pytest.mark.parametrize(
    "lengths", [[100] * 40, [1000, 0, 3, 256, 700, 128, 1], [4096], [0]], ids=len
)
def test_splash_visits_just_the_blocks_that_share_a_sequence(lengths):
    """So their number follows the sum of the squared lengths, and not the capacity squared."""
    expected, offsets = {(i, i) for i in range(32)}, offsets_of(lengths)
    for start, length in zip(offsets, lengths, strict=False):
        blocks = range(start // 128, (start + length - 1) // 128 + 1) if length else []
        expected |= {(i, j) for i in blocks for j in blocks}
    assert [visited for visited, _ in tables(lengths, 4096, 4096)] == [expected] * 3
    assert len(expected) <= 32 + sum((n / 128 + 2) ** 2 for n in lengths)


def test_splash_never_steps_further_than_max_length():
    assert [steps for _, steps in tables([100] * 40, 4096, 100)] == [32 * 3] * 3


@only_splash
def test_splash_is_right_without_the_tables_that_are_not_public(name, monkeypatch):
    monkeypatch.setattr(splash, "_prune", lambda info, *_: info)
    check(name, operands(name, "float32", tail=300), 1e-5)


def lowered(name, platform, dtype, shard=lambda run: run, transport=lambda x: x):
    run = shard(functools.partial(with_gradients, attention(name, causal=True)))
    qkv = transport(operands(name, dtype))
    return jax.jit(run).trace(qkv).lower(lowering_platforms=(platform,)).as_text()


def test_cudnn_lowers_for_cuda():
    with fused.cudnn():
        text = lowered("cudnn", "cuda", "bfloat16")
    assert re.findall(r"__cudnn\$(\w+)", text) == ["fmhaSoftmax", "fmhaSoftmaxBackward"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_splash_lowers_for_a_tpu(dtype):
    tpu = jax.sharding.AbstractDevice(device_kind="TPU v5 lite", num_cores=1, platform="tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=tpu)):
        assert lowered("splash", "tpu", dtype).count("@tpu_custom_call") == 3
    mesh = jax.sharding.AbstractMesh((2,), ("d",), (AxisType.Auto,), abstract_device=tpu)

    def shard(run):
        return jax.shard_map(jax.vmap(run), mesh=mesh, in_specs=P("d"), out_specs=P("d"))

    with jax.sharding.use_abstract_mesh(mesh):
        text = lowered("splash", "tpu", dtype, shard, lambda qkv: stack([qkv, qkv]))
    assert text.count("@tpu_custom_call") == 3


COMMON_LIMITS = [
    ({"max_length": None}, "needs max_length"),
    ({"implementation": "flash"}, "implementation must be"),
    ({"score_mod": lambda s, h, i, j: s}, "score_mod"),
    ({"dropout": 0.1, "key": jax.random.PRNGKey(0)}, "dropout"),
    ({"return_residual": True}, "return_residual"),
    ({"precision": "highest"}, "precision"),
]
CUDNN_LIMITS = [
    ({"window": (1, 1)}, "window"),
    ({"window": (1, None)}, "window"),
    ({"scale": -1.0}, "scale"),
    ({"dtype": "float32"}, "bfloat16 or float16, got float32"),
    ({"heads": [(1, 12)] * 3}, "multiple of 8"),
    ({"heads": [(1, 264)] * 3}, "up to 256"),
    ({"heads": [(1, 8), (1, 8), (1, 16)]}, "one head size"),
]


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [("cudnn", *limit) for limit in COMMON_LIMITS + CUDNN_LIMITS]
    + [("splash", *limit) for limit in [*COMMON_LIMITS, ({"key_lengths": 0}, "key_lengths")]],
)
def test_what_a_kernel_lacks_is_refused_by_name(kernel, options, message):
    shape = {key: x for key, x in options.items() if key in ("dtype", "heads")}
    others = {key: options[key] for key in options.keys() - shape}
    with pytest.raises(ValueError, match=message):
        attention(kernel)(*operands(kernel, **shape), **others)


def test_a_second_derivative_is_refused_by_name(name):
    q, k, v = operands(name)
    gradient = jax.grad(lambda x: loss_of(attention(name))(q.with_values(x), k, v))
    with pytest.raises(TypeError, match=f'"{name}" has first-order reverse gradients only'):
        jax.jit(jax.grad(lambda x: gradient(x).sum())).trace(q.values)


def test_a_traced_scale_is_refused_by_cudnn():
    with pytest.raises(ValueError, match="scale that is one static"):
        jax.jit(lambda scale: attention("cudnn", scale=scale)(*operands("cudnn")))(0.5)


def test_a_refusal_of_the_device_gives_its_own_cause(monkeypatch):
    qkv = operands("cudnn", heads=[(1, 256)] * 3)
    with fused.cudnn(capability=8.0), pytest.raises(ValueError, match="must be <= 128") as ampere:
        attention("cudnn")(*qkv)
    assert "Install" not in str(ampere.value)
    blackwell = types.SimpleNamespace(compute_capability="10.0")
    monkeypatch.setattr(jax, "local_devices", lambda: [blackwell])
    with fused.cudnn(capability=10.0):
        attention("cudnn")(*qkv)
        with pytest.raises(ValueError, match="Blackwell a gradient needs a head size up to 128"):
            with_gradients(attention("cudnn"), qkv)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="It may have the kernel.")
@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("kernel", "device"), [("cudnn", "cuDNN and an NVIDIA"), ("splash", "a TPU")]
)
def test_without_the_device_the_error_says_so(kernel, device, transform):
    with pytest.raises(ValueError, match=f'"{kernel}" needs {device}.*runs on cpu'):
        transform(attention(kernel))(*operands(kernel))


@pytest.mark.parametrize("op", [js.matmul, js.gram])
def test_a_tpu_keeps_the_algorithm_of_a_product(op):
    r = random_batch([3, 2], (4,))
    run = jax.jit(functools.partial(op, precision="BF16_BF16_F32_X6"))
    traced = run.trace(r, normal(2, 4, 4) if op is js.matmul else r)
    assert "num_primitive_operations = 6" in traced.lower(lowering_platforms=("tpu",)).as_text()
