"""`attention(implementation="cudnn")`, with JAX's own implementation in cuDNN's place."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq as js
from tests.references import reference_attention
from tests.support import assert_rows, random_batch, rows, stack, tail_of, two_devices

QUERIES, KEYS = [3, 0, 6, 1, 4, 2], [3, 2, 2, 7, 0, 2]
cudnn = functools.partial(js.attention, implementation="cudnn", max_length=7)


@pytest.fixture
def stand_in(monkeypatch):
    """Leaves NaN wherever cuDNN's result or gradient is undefined."""
    real = jax.nn.dot_product_attention

    def spoilt(x, lengths):
        defined = (jnp.arange(x.shape[1]) < lengths[:, None]) & (lengths[:, None] > 0)
        return jnp.where(defined[..., None, None], x, jnp.nan)

    spoil_gradient = jax.custom_vjp(lambda x, lengths: x)
    spoil_gradient.defvjp(lambda *args: args, lambda lengths, g: (spoilt(g, lengths), None))

    def attend(q, k, v, *, implementation, **options):
        assert implementation == "cudnn"
        assert isinstance(options["scale"], float)
        assert options["local_window_size"] is None or options["is_causal"]
        queries, keys = options["query_seq_lengths"], options["key_value_seq_lengths"]
        qkv = map(spoil_gradient, (q, k, v), (queries, keys, keys))
        out = real(*(x.astype("float32") for x in qkv), **options).astype(q.dtype)
        return spoilt(out, jnp.where(keys > 0, queries, 0))

    monkeypatch.setattr(jax.nn, "dot_product_attention", attend)


def operands(dtype="bfloat16", heads=((4, 8), (2, 8), (2, 8))):
    batches = [
        random_batch(lengths, row, seed=seed)
        for seed, (lengths, row) in enumerate(zip((QUERIES, KEYS, KEYS), heads, strict=True))
    ]
    return [r.with_values(r.values.astype(dtype)) for r in batches]


def sequences(r):
    return [np.float64(x) for x in rows(r)]


MASKS = [{}, {"causal": True}, {"window": (1, 0), "scale": 0.5}, {"window": (2, 5), "causal": True}]


@pytest.mark.parametrize("options", MASKS, ids=str)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_values(stand_in, dtype, options):
    qkv = operands(dtype)
    expected = [reference_attention(*x, **options) for x in zip(*map(sequences, qkv), strict=True)]
    out = jax.jit(functools.partial(cudnn, **options))(*qkv)
    assert out.dtype == dtype
    assert_rows(out, expected, float(jnp.finfo(dtype).eps))
    assert not tail_of(out).any()


@pytest.mark.parametrize("options", [*MASKS, {"key_lengths": [1, 0, 2, 5, 0, 0]}], ids=str)
def test_gradients(stand_in, options):
    def gradients(fn, qkv):
        weights = random_batch(QUERIES, (4, 8), seed=5, tail=1).values
        return jax.jit(
            jax.grad(lambda x: (fn(*x, **options).values * weights).sum(), allow_int=True)
        )(qkv)

    qkv = operands("float16")
    wide = [r.with_values(r.values.astype("float32")) for r in qkv]
    for got, expected in zip(gradients(cudnn, qkv), gradients(js.attention, wide), strict=True):
        np.testing.assert_allclose(np.float32(got.values), expected.values, atol=1e-2)


def test_gradients_under_vmap_and_shard_map(stand_in):
    def loss(x, r):
        r = r.with_values(x)
        return cudnn(r, r, r, causal=True).values.astype("float32").sum()

    batches = [random_batch(n, (2, 8), capacity=12) for n in ([3, 0, 7], [1, 5, 2])]
    both, gradient = stack(batches), jax.grad(loss)
    mapped = jax.shard_map(
        jax.vmap(gradient), mesh=two_devices(), in_specs=jax.P("d"), out_specs=jax.P("d")
    )
    got = jax.jit(mapped)(both.values.astype("bfloat16"), both)
    expected = [jax.jit(gradient)(r.values.astype("bfloat16"), r) for r in batches]
    np.testing.assert_allclose(np.float32(got), np.float32(expected), atol=2e-2, equal_nan=False)


def test_one_head_and_a_cache_with_more_room_than_max_length(stand_in):
    q = js.from_list([[[0.0] * 8]], dtype="bfloat16")
    v = js.from_list([[[3.0] * 8, [9.0] * 8] + [[np.nan] * 8] * 9], dtype="bfloat16")
    assert_rows(cudnn(q, v, v, causal=True, key_lengths=[2]), [[[6] * 8]])


def test_nan_stays_in_its_sequence(stand_in):
    q, k, v = operands()
    out = cudnn(q, k, v.with_values(v.values.at[0].set(np.nan)))
    assert [bool(np.isnan(x).any()) for x in sequences(out)] == [True] + [False] * 5


@pytest.mark.parametrize(("lengths", "capacity"), [([], 0), ([], 3), ([0, 0], 0)])
def test_nothing_to_attend_to(stand_in, lengths, capacity):
    r = js.from_lengths(jnp.ones((capacity, 2, 8), "bfloat16"), np.int32(lengths))
    assert cudnn(r, r, r).values.tolist() == np.zeros((capacity, 2, 8)).tolist()


@pytest.mark.parametrize("implementation", [None, "xla", "cudnn"])
def test_a_longer_sequence_is_bad_input(stand_in, implementation):
    attend = functools.partial(js.attention, implementation=implementation, max_length=6)
    with pytest.raises(ValueError, match="max_length is 6, but sequence 3 of k has 7"):
        attend(*operands())
    out = jax.jit(attend)(*operands())
    assert not js.is_valid(out)
    assert np.isnan(np.float32(out.values[:10])).any((1, 2)).tolist() == [False] * 9 + [True]


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"max_length": None}, "needs max_length"),
        ({"implementation": "flash"}, "implementation must be"),
        ({"score_mod": lambda s, h, i, j: s}, "score_mod"),
        ({"dropout": 0.1, "key": jax.random.PRNGKey(0)}, "dropout"),
        ({"return_residual": True}, "return_residual"),
        ({"window": (1, 1)}, "window"),
        ({"window": (1, None)}, "window"),
        ({"precision": "highest"}, "precision"),
        ({"scale": -1.0}, "scale"),
        ({"dtype": "float32"}, "bfloat16 or float16, got float32"),
        ({"heads": [(1, 12)] * 3}, "multiple of 8"),
        ({"heads": [(1, 264)] * 3}, "up to 256"),
        ({"heads": [(1, 8), (1, 8), (1, 16)]}, "one head size"),
    ],
)
def test_what_cudnn_lacks_is_refused_by_name(options, name):
    shape = {key: x for key, x in options.items() if key in ("dtype", "heads")}
    with pytest.raises(ValueError, match=name):
        cudnn(*operands(**shape), **{key: options[key] for key in options.keys() - shape})


def test_a_traced_scale_is_refused():
    with pytest.raises(ValueError, match="scale that is one static"):
        jax.jit(lambda scale: cudnn(*operands(), scale=scale))(0.5)


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="It may have cuDNN.")
def test_without_cudnn_the_error_says_so():
    with pytest.raises(ValueError, match="needs cuDNN and an NVIDIA GPU"):
        cudnn(*operands())
