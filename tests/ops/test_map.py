"""`map` refuses a function that mixes slots, and never one that does not."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxseq as js
from tests.support import assert_close, count_compilations, normal

N, KEY = 6, jax.random.key(0)
W, TABLE = normal(N, N, seed=1), normal(N, seed=2)
R = js.from_lengths(normal(N, N), [2, 3])  # A feature axis of size N must not pass for the slots.
GRU = js.GRUParams(normal(1, 6), normal(2, 6))


def layer(module, **options):
    def run(v):
        variables = module.init(KEY, np.ones(v.shape, v.dtype))
        return module.apply(variables, v, mutable=True, **options)[0]

    return run


def ids(v):
    return jnp.argmax(v, 1)


MIXING = {
    "mean": (lambda v: v - v.mean(), "js.mean"),
    "mean of axis 0": (lambda v: v / v.std(0, keepdims=True), "js.broadcast"),
    "softmax": (lambda v: jax.nn.softmax(v, axis=0), "js.softmax"),
    "softmax of scalars": (lambda v: jax.nn.softmax(v[:, 0]), "js.softmax"),
    "norm": (lambda v: v / jnp.linalg.norm(v), "js.sum"),
    "argmax": (lambda v: v * v.argmax(0), "js.max"),
    "any": (lambda v: jnp.where((v > 0).any(), v, 0), "reduction"),
    "transposed": (lambda v: (v.T - v.T.max(1, keepdims=True)).T, "js.max"),
    "after a lookup": (lambda v: jnp.asarray(W)[ids(v)] - js.gather(W, ids(v)).mean(0), "js.mean"),
    "in jit": (jax.jit(jax.checkpoint(lambda v: jax.nn.relu(v - v.min()))), "js.max"),
    "in cond": (lambda v: lax.cond(True, lambda: v, lambda: v + v.sum(0)), "js.sum"),
    "in a loop": (lambda v: lax.fori_loop(0, jnp.int32(2), lambda _, v: v / v.sum(), v), "js.sum"),
    "one of two results": (lambda v: (v, v - v.mean()), "js.mean"),
    "BatchNorm": (layer(nn.BatchNorm(False)), "BatchNorm"),
    "sort": (lambda v: jnp.sort(v, axis=0), "js.sort"),
    "sorted among constants": (lambda v: jnp.sort(jnp.append(v[:, 0], TABLE))[:N], "js.sort"),
    "ranks": (lambda v: jnp.searchsorted(jnp.sort(v[:, 0]), v, method="sort"), "js.sort"),
    "median": (lambda v: v - jnp.median(v), "js.quantile"),
    "top_k": (lambda v: v > lax.top_k(v[:, 0], 2)[0][1], "js.top_k"),
    "cumsum": (lambda v: v.cumsum(0), "js.cumsum"),
    "flat cumsum": (lambda v: v.cumsum().reshape(v.shape), "js.cumsum"),
    "cummax": (lax.cummax, "js.associative_scan"),
    "scan": (lambda v: lax.scan(lambda c, x: (c + x, c), jnp.zeros(N), v)[1], "js.scan"),
    "associative_scan": (lambda v: lax.associative_scan(jnp.add, v), "js.associative_scan"),
    "reversal": (lambda v: v[::-1], "js.reverse"),
    "roll": (lambda v: jnp.roll(v, 1, 0), "js.shift"),
    "diff": (lambda v: jnp.diff(v, axis=0, prepend=0), "js.shift"),
    "first": (lambda v: v - v[0], "js.first"),
    "last": (lambda v: v - v[-1:], "js.broadcast"),
    "transpose": (jnp.transpose, "slot axis"),
    "product": (lambda v: W @ v, "js.matmul"),
    "pairs": (lambda v: v @ v.T, "slot axis"),
    "attention": (layer(nn.MultiHeadAttention(2)), "js.attention"),
    "convolution": (layer(nn.Conv(2, 3)), "js.conv1d"),
    "pooling": (lambda v: nn.max_pool(v, (3,), padding="SAME"), "js.windows"),
    "fft": (lambda v: jnp.fft.fft(v, axis=0).real, "js.windows"),
    "pre-emphasis": (lambda v: v.at[1:].add(-0.97 * v[:-1]), "js.shift"),
    "written one row on": (lambda v: v.at[jnp.arange(1, N)].set(v[:-1]), "js.shift"),
    "one row copied": (lambda v: v.at[0].set(v[1]), "js.first"),
    "rows swapped": (lambda v: jnp.stack([v[1], v[0], *v[2:]]), "js.shift"),
    "the first as features": (lambda v: jnp.hstack([v, jnp.tile(v[0], (N, 1))]), "js.first"),
    "a permutation": (lambda v: v[np.array([0, 2, 1, 3, 4, 5])], "js.gather"),
    "a reversed index": (lambda v: v[np.arange(N)[::-1]], "js.reverse"),
    "the next row": (lambda v: v[jnp.minimum(jnp.arange(N) + 1, N - 1)], "js.gather"),
    "an index from the data": (lambda v: jnp.take(v, ids(v), axis=0), "js.gather"),
    "the labels as rows": (lambda v: v[ids(v), jnp.arange(N)], "js.gather"),
    "along the slots": (lambda v: jnp.take_along_axis(v, jnp.argsort(v), 0), "js.gather"),
    "shuffled": (lambda v: jax.random.permutation(KEY, v), "js.gather"),
    "segment_sum": (lambda v: jax.ops.segment_sum(v, np.arange(N) // 2, N), "js.spread"),
    "counts": (lambda v: jnp.bincount(ids(v), length=9)[ids(v)], "js.spread"),
    "a traced roll": (lambda v: jnp.roll(v, jnp.sign(TABLE[0]).astype(int), 0), "js.gather"),
    "a block written": (lambda v: lax.dynamic_update_slice(v, v[:2], (3, 0)), "js.shift"),
    "a filter in a loop": (
        lambda v: lax.fori_loop(1, N, lambda i, v: v.at[i].add(v[i - 1]), v),
        "js.gather",
    ),
    "a branch": (lambda v: lax.cond(v.max() > 1, lambda: v / 255, lambda: v), "js.max"),
    "whitening": (lambda v: jnp.linalg.svd(v[:, :2], False)[0], "js.gram"),
    **{
        f"js.{name}": (lambda v, op=op: op(R.with_values(v)).values, "js.")
        for name, op in {
            "cumsum": js.cumsum,
            "softmax": js.softmax,
            "sort": js.sort,
            "reverse": js.reverse,
            "shift": js.shift,
            "mean": lambda r: js.broadcast(js.mean(r), r),
            "conv1d": lambda r: js.conv1d(r, np.ones((2, N, 1), np.float32)),
            "attention": lambda r: js.attention(r, r, r),
            "gru": lambda r: js.gru(GRU, r[..., :1])[1],
        }.items()
    },
    "js.gather": (lambda v: js.gather(v, ids(v)), "js.gather"),
    "js.spread": (lambda v: js.spread(v, v, ids(v), mode="add"), "js.spread"),
}

SLOTWISE = {
    "dense": lambda v: v @ W + TABLE,
    "dense from the left": lambda v: (W @ v.T).T,
    "einsum": lambda v: jnp.einsum("ij,nj,nk->nik", W, v, v).sum(1),
    "LayerNorm": layer(nn.LayerNorm()),
    "BatchNorm in evaluation": layer(nn.BatchNorm(True)),
    "one tap": layer(nn.Conv(2, 1)),
    "convolution of each slot": lambda v: layer(nn.Conv(2, 3))(v[..., None]),
    "a kernel for each slot": jax.vmap(lambda x: jnp.convolve(x, x)),
    "attention within each slot": lambda v: layer(nn.MultiHeadAttention(1))(v[..., None]),
    "Equinox": lambda v: jax.vmap(eqx.nn.MLP(N, N, N, 1, key=KEY))(v),
    "along the features": lambda v: jax.nn.softmax(jnp.sort(v).cumsum(1)[:, ::-1]),
    "transposed": lambda v: jnp.sort(v.T - v.T.mean(0), 0).T,
    "mapped over columns": lambda v: jax.vmap(jnp.cumsum, 1, 0)(v.T),
    "heads": lambda v: jax.nn.softmax(v.reshape(-1, 2)).reshape(N, 3, 2).sum(1),
    "flat": lambda v: (v.ravel()[::2] * v.ravel()[1::2]).reshape(N, 3).cumsum(1),
    "heads first": lambda v: v.reshape(N, 2, 3).swapaxes(0, 1).reshape(-1, 3).sum(1)[:N],
    "stacked": lambda v: jnp.stack([v, 2 * v] * 3).mean(0),
    "unstacked": lambda v: sum(jnp.unstack(v, axis=1)),
    "rolled features": lambda v: jnp.roll(v, 1, 1) + jnp.diff(v, prepend=0) + v[:, :1],
    "labels": lambda v: v[jnp.arange(N), ids(v)] + jnp.take_along_axis(v, ids(v)[:, None], 1)[:, 0],
    "labels by NumPy's rows": lambda v: v[np.arange(N), ids(v)],
    "several labels": lambda v: v[jnp.arange(N)[:, None], jnp.argsort(v)[:, :2]],
    "labels in the flat array": lambda v: v.ravel()[jnp.arange(N) * N + ids(v)],
    "a label of each": lambda v: jax.vmap(lambda x, i: x.at[i].set(x[i - 1]))(v, ids(v)),
    "some rows in place": lambda v: v.at[2:].multiply(v[2:]).at[0].set(-v[0]).at[::2].add(v[::2]),
    "interpolated": lambda v: jnp.interp(v, np.sort(TABLE), TABLE) + jnp.partition(v, 2),
    "a matrix for each slot": lambda v: jnp.linalg.svd(v.reshape(N, 2, 3), compute_uv=False),
    "a sequence in each slot": lambda v: js.sum(js.from_padded(v, [2] * N)),
    "operators": lambda v: (R.with_values(v) * 2).values,
    "diagonal": lambda v: jnp.diag(v @ v.T),
    "written": lambda v: v.at[:, 0].set(v[:, 1]).at[jnp.arange(N), ids(v)].add(1).cumsum(1),
    "looked up": lambda v: js.gather(W, ids(v)).sum(1) + jnp.asarray(W)[:, ids(v)].sum(0),
    "searched": lambda v: jnp.searchsorted(np.sort(TABLE), v, method="sort") + jnp.isin(v, W),
    "top_k": lambda v: js.top_k(v, 2).values + lax.top_k(v, 2)[0],
    "a GRU for each slot": lambda v: js.gru(GRU, v[..., None])[0],
    "in chunks": lambda v: jnp.concatenate([x.cumsum(1) for x in jnp.split(v, [1, 4])]),
    "padded": lambda v: jnp.pad(v, [(2, 1), (0, 0)])[2:-1],
    "two views": lambda v: jnp.add(*jnp.split(jnp.concatenate([v, -v]) @ W, 2)),
    "reversed twice": lambda v: jnp.sin(v[::-1])[::-1],
    "lax.map": lambda v: lax.map(jnp.cumsum, v) + lax.map(jnp.sort, v, batch_size=5),
    "a Python loop": lambda v: jnp.stack([x.cumsum() for x in v]),
    "a scan of features": lambda v: lax.scan(lambda c, x: (c + x, c), v[:, 0], v.T)[1].T,
    "until all are done": lambda v: lax.while_loop(
        lambda x: (x < 3).any(), lambda x: jnp.where(x < 3, x + 1, x), v
    ),
    "solved": lambda v: jnp.linalg.solve(W, v.T).T,
    "a statistic that is not used": lambda v: [v.mean(), v][1] + jnp.zeros_like(v.sum(0)),
}


@pytest.mark.parametrize("name", MIXING)
def test_a_function_that_mixes_slots_is_refused_with_the_op_to_use(name):
    fn, hint = MIXING[name]
    with pytest.raises(ValueError, match=f"treat slots independently.*{hint}"):
        jax.eval_shape(lambda r: r.map(fn), R)


@pytest.fixture(params=["jax_remat3", "jax_scan3", "jax_custom_jvp3", "jax_custom_vjp3"])
def upgrade_flag(request):
    """These show what JAX's next release will trace."""
    if request.param not in jax.config.values:
        pytest.skip(f"This jax has no {request.param}.")
    before = jax.config.values[request.param]
    jax.config.update(request.param, True)
    yield
    jax.config.update(request.param, before)


@pytest.mark.usefixtures("upgrade_flag")
def test_the_verdicts_hold_under_the_upgrade_flags():
    centered = jax.custom_vjp(lambda v: v - v.mean())
    centered.defvjp(lambda v: (centered(v), None), lambda _, g: (g - g.mean(),))
    remat = jax.checkpoint(lambda v: v.cumsum(0))
    for fn in [centered, remat, *(MIXING[x][0] for x in ("in jit", "scan", "a filter in a loop"))]:
        with pytest.raises(ValueError, match="treat slots independently"):
            R.map(fn)
    for fn in [jax.checkpoint(jax.nn.relu), SLOTWISE["lax.map"], SLOTWISE["a scan of features"]]:
        assert_close(R.map(fn).values[:5], fn(R.values)[:5])


@pytest.mark.usefixtures("upgrade_flag")
def test_a_function_compiles_once_under_the_upgrade_flags():
    def loss(w):
        return R.map(lambda v: jax.checkpoint(jax.nn.relu)(v * w)).sum()

    for fn in (loss, jax.grad(loss)):
        fn(1.0)
        with count_compilations() as seen:
            result = fn(1.0)
        assert not seen
        assert_close(result, np.maximum(R.values[:5], 0).sum())


def test_an_index_that_fn_closes_over_is_judged_on_every_call():
    def pick(rows):
        return R.map(lambda v: v[rows, ids(v)])

    assert_close(pick(jnp.arange(N)).values[:5], R.values[:5].max(1))
    for call in (pick, jax.jit(pick)):
        with pytest.raises(ValueError, match="treat slots independently"):
            call(jnp.array([1, 0, 2, 3, 4, 5]))


def test_it_is_refused_on_every_eager_call_and_for_each_batch():
    for _ in range(2):
        with pytest.raises(ValueError, match="reduction"):
            js.from_list([[1.0, 3.0]], capacity=8).map(lambda v: v - v.mean())
    with pytest.raises(ValueError, match="reduction"):
        jax.grad(lambda w: js.map(lambda a, b: w * a / b.max(), R, R).values.sum())(1.0)


@pytest.mark.parametrize("name", SLOTWISE)
def test_a_function_of_single_slots_is_accepted(name):
    assert len(jax.eval_shape(lambda r: r.map(SLOTWISE[name]), R).values) == N


@pytest.mark.usefixtures("unoptimized")
@pytest.mark.parametrize("name", SLOTWISE)
def test_those_functions_do_keep_slots_apart(name):
    fn = jax.jit(SLOTWISE[name])
    assert_close(fn(R.values.at[3].add(5))[:3], fn(R.values)[:3])


def test_a_batch_of_one_slot_has_nothing_to_mix():
    assert js.from_list([[3.0]]).map(lambda v: v - v.mean()).tolist() == [[0]]


@pytest.mark.usefixtures("unoptimized")
@pytest.mark.parametrize(
    "lookup",
    [
        lambda w, ids: ids.map(lambda i: w[i]),
        lambda w, ids: ids.map(lambda i: jnp.take(2 * w, i) / 2),
        lambda w, ids: js.scan(lambda c, i: (c, w[i]), (), ids)[1],
    ],
    ids=["map", "jitted lookup", "scan"],
)
def test_the_gradient_of_a_half_precision_table_sums_in_float32(lookup):
    ids = js.from_lengths(np.arange(2048) % 2, [2048])
    grad = jax.jit(jax.grad(lambda w: lookup(w, ids).values.sum()))(jnp.ones(2, jnp.bfloat16))
    assert (grad.dtype, grad.tolist()) == (jnp.bfloat16, [1024, 1024])


@pytest.mark.parametrize(
    "add",
    [
        lambda b, r: r.map(lambda v: v + b),
        lambda b, r: js.scan(lambda c, x: (c, x + b), (), r)[1],
    ],
    ids=["map", "scan"],
)
def test_the_gradient_of_a_half_precision_bias_sums_in_float32(add):
    r = js.from_lengths(jnp.ones((2**15, 2), jnp.bfloat16), np.ones(2**15, int))
    scales = np.full((2**15, 2), 1.1).astype(jnp.bfloat16)
    grad = jax.jit(jax.grad(lambda b: (add(b, r).values * scales).sum()))(r.values[0])
    assert grad.tolist() == [2**15 * float(scales[0, 0])] * 2
