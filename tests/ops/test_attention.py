"""Attention against a float64 loop. For torch's results, see `reference`."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxseq as js
from jaxseq._kernels.blockwise import cpu, schedule
from jaxseq._kernels.blockwise.attention import _Flash
from jaxseq._kernels.blockwise.tiles import SequencePairs, Sides, Tiling
from jaxseq._kernels.rearrange.ranges import Ranges
from tests.references import reference_attention
from tests.support import (
    assert_close,
    assert_rows,
    assert_trees_close,
    count_compilations,
    normal,
    offsets_of,
    random_batch,
    rows,
)

# More keys than queries, fewer, none of either, and several tiles of both.
QUERIES, KEYS = [3, 9, 0, 4, 1, 150, 40], [8, 2, 5, 0, 1, 70, 170]


def operands(queries=QUERIES, keys=KEYS, heads=4, groups=2, size=3, dtype=np.float32):
    q = random_batch(queries, (heads, size), seed=1)
    k, v = (random_batch(keys, (groups, n), seed=i) for i, n in [(2, size), (3, 2)])
    return [r.with_values(np.asarray(r.values).astype(dtype)) for r in (q, k, v)]


def expected(qkv, **options):
    return [reference_attention(*seqs, **options) for seqs in zip(*map(rows, qkv), strict=True)]


def with_gradients(qkv, cotangent, attend=js.attention, **options):
    def run(values, qkv):
        out = attend(*map(js.Ragged.with_values, qkv, values), **options)
        return (out.values * cotangent).sum(), out

    return jax.grad(run, has_aux=True)([r.values for r in qkv], qkv)


def check(qkv, tolerance=1e-5, **options):
    """The result, and the slope along one direction in each of q, k and v."""
    cotangent = normal(*qkv[0].values.shape[:2], 2, seed=4)
    grads, out = jax.jit(functools.partial(with_gradients, **options))(qkv, cotangent)
    assert_rows(out, expected(qkv, **options), tolerance)

    def loss(i, step):
        seqs = [[np.float64(seq) for seq in rows(r)] for r in qkv]
        seqs[i] = [x + step * d for x, d in zip(seqs[i], rows(direction), strict=True)]
        outs = [reference_attention(*three, **options) for three in zip(*seqs, strict=True)]
        return np.vdot(np.concatenate(outs), cotangent[: qkv[0].offsets[-1]])

    for i, (r, grad) in enumerate(zip(qkv, grads, strict=True)):
        direction = r.with_values(normal(*grad.shape, seed=5))
        assert grad.dtype == r.dtype
        assert not grad[r.offsets[-1] :].any()
        terms = np.float64(grad) * np.float64(direction.values)
        slope = (loss(i, 1e-5) - loss(i, -1e-5)) / 2e-5
        assert abs(terms.sum() - slope) <= tolerance * np.linalg.norm(terms)


def column(*seqs):
    return js.from_list([np.float32(seq)[:, None] for seq in seqs])


def test_the_ends_line_up():
    out = js.attention(column([1]), column([0, 0, 0]), column([3, 6, 9]), causal=True)
    assert_rows(out, [[[6]]])
    out = js.attention(column([1, 1, 1]), column([0, 0]), column([3, 6]), causal=True)
    assert_rows(out, [[[0], [3], [4.5]]])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "scale": 1.7},
        {"window": (20, 3)},
        {"window": (0, None)},
        {"window": (70, 5), "causal": True},
    ],
    ids=str,
)
def test_masks(options, platform):
    check(operands(), **options)


@pytest.mark.parametrize("window", [(0, 0), (None, 2), (2**40, 2**31), (5, 6), (6, 7)], ids=str)
def test_both_ends_of_a_window(window):
    """With 7 queries and 6 keys, (6, 7) is the first window that is the same as none."""
    q, k, v = (r[:1] for r in operands([7], [6]))
    assert_rows(js.attention(q, k, v, window=window), expected([q, k, v], window=window))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("count", [3, 16])
def test_lengths_around_every_tile_edge(count, causal, platform):
    """The tiles follow from the mean length, and so from the number of sequences."""
    run, q = jax.jit(functools.partial(js.attention, causal=causal)), normal(420, 4, 2)
    for edge, step in itertools.product([8, 16, 24, 32, 48, 64, 96, 128, 192], [-1, 0, 1]):
        for lengths in ([edge + step, 1, edge], [419 - edge - step, 1, edge + step]):
            r = js.from_lengths(q, lengths + [0] * (count - 3))
            got = rows(run(r, r, r))
            for mine, seq in list(zip(got, rows(r), strict=True))[lengths[0] > 200 :]:
                assert_close(mine, dense(seq, causal))


def dense(x, causal):
    """Self-attention for many lengths, for which the loop would be too slow."""
    x = np.float64(x).swapaxes(0, 1)
    weights = np.exp(x @ x.swapaxes(1, 2) / 2**0.5)
    weights = np.tril(weights) if causal else weights
    return (weights @ x / weights.sum(2, keepdims=True)).swapaxes(0, 1)


def test_one_query_for_each_cache(platform):
    check(operands([1] * 5, [300, 1, 0, 33, 64], groups=1), causal=True)


@pytest.mark.parametrize(
    "options",
    [{"window": (130, 0)}, {"score_mod": lambda s, h, i, j: s - (i - j) / 99}],
    ids=["window", "bias"],
)
@pytest.mark.parametrize("size", [3, 48])
def test_decoding_in_place_beside_a_request_of_several_queries(size, options):
    q, k, v = operands(
        [1, 0, 1, 3, 1, 0, 0, 1, 0, 0], [300, 9, 0, 129, 128, 0, 0, 1, 0, 7], size=size
    )
    check([q, k, v], **options)


def test_decoding_in_place_drops_the_pairs_that_its_gradient_drops():
    q, k, v = operands([1, 1, 0, 0, 0], [200, 50, 0, 0, 0])
    (_, _, grad), out = with_gradients([q, k, v], 1.0, dropout=0.5, key=jax.random.key(0))
    assert_close(np.vdot(grad[:250], v.values[:250]), out.values.sum())  # It is linear in v.


# With these, the mean length is under 8, and there are three size classes.
MIXED = [2] * 150 + [10, 11, 0, 33, 255, 256, 770] + [0] * 300


@pytest.mark.parametrize("options", [{}, {"causal": True, "window": (40, 0)}], ids=str)
def test_long_sequences_among_tiny_ones(options, platform):
    r = random_batch(MIXED, (2, 2))

    def in_parts(q, k, v, **options):
        """Each of these batches has a single class."""
        parts = [slice(150), slice(150, 154), slice(154, 157)]
        outs = [js.attention(q[part], k[part], v[part], **options).values for part in parts]
        return q.with_values(jnp.concatenate([*outs, jnp.zeros((3, 2, 2))]))

    cotangent = normal(r.capacity, 2, 2, seed=1)
    got = with_gradients([r] * 3, cotangent, **options)
    assert_trees_close(got, with_gradients([r] * 3, cotangent, in_parts, **options), 2e-5)
    if not options:
        assert_rows(got[1], [dense(seq, False) if len(seq) else seq for seq in rows(r)])


@pytest.mark.parametrize("step_shape", [cpu.step_shape, schedule.step_shape], ids=["cpu", "gpu"])
@pytest.mark.parametrize("others", [[2] * 4000, [0] * 2000, [12] * 1000, [0] * 200], ids=len)
def test_a_long_sequence_gets_large_tiles_however_many_others_there_are(others, step_shape):
    offsets, tiling = offsets_of([8000, *others]), Tiling(512, 128, min_edge=32, depth=4)
    ranges = Ranges(offsets[:-1], np.diff(offsets))
    pairs, x = SequencePairs(ranges, ranges), np.empty((offsets[-1], 4, 32))
    sizes = schedule.Sizes.of(pairs, tiling, Sides(x, (x, x)), Sides(x))
    classes = schedule.size_classes(
        pairs, tiling, sizes, functools.partial(step_shape, tiling, sizes)
    )
    (first, short), *_, (last, long) = classes
    assert long.rows.lengths[0] == 8000
    assert min(last.height, last.width) >= 64
    assert short.rows.lengths.sum() == sum(others)
    assert first.height <= 64


def test_a_few_queries_against_a_long_cache_stay_in_low_tiles():
    """As in speculative decoding."""
    rows, columns = (Ranges(np.arange(64) * n, np.full(64, n)) for n in (4, 2000))
    pairs, tiling = SequencePairs(rows, columns), Tiling(512, 128, min_edge=32)
    sizes = schedule.Sizes.of(pairs, tiling, Sides(np.empty(256), np.empty(128_000)), Sides())
    step_shape = functools.partial(cpu.step_shape, tiling, sizes)
    (first, own), _ = schedule.size_classes(pairs, tiling, sizes, step_shape)
    assert (first.height, own.rows.lengths.sum()) == (4, 256)


# An accelerator splits these keys over lanes, and the longest sequence over several trips.
FEW, MANY = [1, 0, 2, 1, 19, 1, 3], [70_000, 300, 256, 0, 700, 1, 513]


@pytest.mark.parametrize(
    "options",
    [{}, {"window": (600, 0)}, {"causal": True, "score_mod": lambda s, h, i, j: s - (i - j) / 99}],
    ids=["all", "window", "bias"],
)
def test_few_queries_against_many_keys(options, platform):
    keys = [1500, *MANY[1:]] if "score_mod" in options else MANY
    check(operands(FEW, keys), 3e-5, **options)


def test_nan_stays_in_its_sequence_when_keys_are_split(platform):
    q, k, v = operands(FEW, MANY)
    spoilt = v.with_values(v.values.at[69_999].set(np.nan))
    clean, dirty = (rows(js.attention(q, k, x)) for x in (v, spoilt))
    assert np.isnan(dirty[0]).all()
    assert_trees_close(dirty[1:], clean[1:], 0)


@pytest.mark.parametrize("size", [1, 1e6])
def test_the_backward_pass_may_round_scores_otherwise(size, monkeypatch):
    """Autotuning may give it another kernel. At 1e12, a last bit would overflow the exponential."""
    backward, x = _Flash.backward, js.from_list([[[size], [size / 2]]])

    def nudged(self, tile, blocks, *others):
        scale, *shared = blocks.shared
        return backward(self, tile, blocks._replace(shared=(scale * 1.0000003, *shared)), *others)

    wanted = with_gradients([x, x, x / size], 1.0)[0][2]
    monkeypatch.setattr(_Flash, "backward", nudged)
    jax.clear_caches()
    grads, _ = with_gradients([x, x, x / size], 1.0)
    jax.clear_caches()
    assert np.isfinite(grads).all()
    assert_close(grads[2], wanted, 1e-5 if size == 1 else 2e-3)


def test_keys_without_any_capacity(platform):
    q, k, v = operands([2, 1], [0, 0])
    grads, out = with_gradients([q, k[:], v[:]], 1.0)
    assert_rows(out, [np.zeros((2, 4, 2)), np.zeros((1, 4, 2))])
    assert [(len(grad), grad.any()) for grad in grads] == [(6, False), (0, False), (0, False)]


def test_nan_stays_in_its_sequence(platform):
    qkv, cotangent = operands(), normal(sum(QUERIES) + 3, 4, 2)
    run = jax.jit(with_gradients)

    def sequences(qkv, cotangent):
        grads, out = run(qkv, cotangent)
        return [rows(r) for r in (out, *map(js.Ragged.with_values, qkv, grads))]

    clean = sequences(qkv, cotangent)
    for victim, poison in itertools.product([1, 4, 5], [np.nan, np.inf]):
        dirty = [r.with_values(r.values.at[r.segment_ids == victim].set(poison)) for r in qkv]
        spoilt = np.where((qkv[0].segment_ids == victim)[:, None, None], poison, cotangent)
        for got, wanted in zip(sequences(dirty, spoilt), clean, strict=True):
            assert np.isnan(got.pop(victim)).all()
            assert_trees_close(got, wanted[:victim] + wanted[victim + 1 :], 0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_is_within_its_rounding(dtype, platform):
    check(operands(dtype=dtype), 2 * float(jnp.finfo(dtype).eps), causal=True)


def test_scores_may_be_past_the_range_of_float16_and_of_exp():
    x = js.from_list([np.float16([[300, 0], [299, 0], [-300, 1]])])
    grads, out = with_gradients([x, x, x], np.float16(1))
    assert_rows(out, [[[300, 0], [300, 0], [-300, 1]]])
    assert np.isfinite(grads).all()


@pytest.mark.parametrize(("length", "tolerance"), [(2**14, 1e-5), (2**20, 2e-4)])
def test_the_error_of_long_sums_is_that_of_rule_6(length, tolerance, platform):
    """Equal terms all round the same way, which is the worst case."""
    k = js.from_lengths(np.zeros((length, 1), np.float32), [length])
    assert_rows(js.attention(column([1]), k, k + 1.1), [[[1.1]]], tolerance)
    assert_close(js.gram(k + 1.1) / length, [[[1.21]]], tolerance)


def test_heads_are_optional_and_integers_are_taken_as_floats():
    q, k = js.from_list([[[1, 2], [0, 1]]]), js.from_list([[[1, 0], [2, 1], [0, 0]]])
    (wanted,) = expected([r.with_values(r.values[:, None]) for r in (q, k, k)])
    assert_rows(js.attention(q, k, k), [wanted[:, 0]])
    assert_rows(js.attention(q.with_values(q.values[:, None]), k, k), [wanted])


def test_traced_keys_that_are_invalid_make_the_result_invalid():
    q, k = column([1], [2], [3]), column([1], [2], [3])

    @jax.jit
    def run(offsets):
        keys = js.Ragged(k.values, offsets)
        return js.sum(js.attention(q, keys, keys)), js.is_valid(js.attention(q, k, keys))

    assert_trees_close(run(k.offsets), ([[1], [2], [3]] * np.ones(1), True))
    assert_trees_close(run(np.int32([0, 1, 4, 4])), (np.array([[1], [np.nan], [np.nan]]), False))


def modified(weights, lib=jnp):
    """T5's relative bias, ALiBi, a soft cap, a mask, and a term that is NaN after the diagonal."""

    def score_mod(score, head, i, j):
        score = weights["cap"] * lib.tanh(score / weights["cap"])
        score += weights["bias"][head, lib.minimum(i - j, 4)] - weights["slope"][head] * (i - j)
        score += lib.sqrt(weights["cap"] * (i - j + 0.5))
        return lib.where((j % 3 == 1) | (i == 7), -np.inf, score)

    return score_mod


WEIGHTS = {"cap": np.float32(2), "bias": normal(4, 5), "slope": np.float32([0, 0.1, 0.2, 0.3])}


def test_score_mod_and_its_weights(platform):
    qkv, cotangent = operands(), normal(sum(QUERIES) + 3, 4, 2)

    def loss(weights):
        out = js.attention(*qkv, causal=True, scale=weights["scale"], score_mod=modified(weights))
        return (out.values * cotangent).sum(), out

    def reference(weights):
        return expected(qkv, causal=True, scale=weights["scale"], score_mod=modified(weights, np))

    weights = {**WEIGHTS, "scale": np.float32(0.8)}
    grads, out = jax.jit(jax.grad(loss, has_aux=True))(weights)
    assert_rows(out, reference(weights))
    for name, x in weights.items():
        direction = np.float64(normal(*x.shape, seed=6))
        at = [reference({**weights, name: x + step * direction}) for step in (-1e-6, 1e-6)]
        slope = np.vdot(np.concatenate(at[1]) - np.concatenate(at[0]), cotangent[:-3]) / 2e-6
        assert_close(np.vdot(grads[name], direction), slope, 1e-4)


@pytest.mark.parametrize(
    "bias",
    [
        lambda w, head, distance: w[head, jnp.clip(distance, 0, 2)],
        lambda w, head, distance: w[head, 0] * (distance > 2),
    ],
    ids=["table", "factor"],
)
def test_the_gradient_of_a_half_precision_weight_sums_in_float32(bias, unoptimized):
    q, k, v = operands([200], [200], heads=2)
    v = v.with_values(np.ones_like(v.values) * np.arange(203)[:, None, None])

    @jax.jit
    @jax.grad
    def gradient(w):
        out = js.attention(q, k, v, score_mod=lambda s, h, i, j: s + bias(w, h, i - j))
        return out.values.sum()

    w = normal(2, 3).astype(jnp.bfloat16)
    np.testing.assert_allclose(np.float32(gradient(w)), gradient(np.float32(w)), rtol=2**-6)


@pytest.mark.usefixtures("unoptimized")
class TestSmall:
    qkv = operands([3, 5], [4, 5])

    def loss(self, weights, qkv=qkv):
        def score_mod(score, head, i, j):
            bias = jax.lax.cond(i > j, lambda: weights[0] * score, lambda: jax.nn.relu(weights[1]))
            return score * jax.nn.softplus(weights[head]) + bias

        return jnp.sin(js.attention(*qkv, score_mod=score_mod).values).sum()

    def test_second_order_and_vmap_in_the_weights(self):
        weights, direction = normal(4), normal(4, seed=1)
        grads = jax.jit(jax.vmap(jax.grad(self.loss)))(weights + np.outer([-0.01, 0.01], direction))
        curve = jax.jit(jax.grad(lambda w: jnp.vdot(jax.grad(self.loss)(w), direction)))(weights)
        assert_close(curve, (grads[1] - grads[0]) / 0.02, 1e-3)

    @pytest.mark.parametrize("spec", [P(), P("d")], ids=["replicated", "sharded"])
    def test_weights_under_shard_map(self, spec):
        mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
        weights, (q, k, v) = normal(8 if spec else 4), self.qkv
        offsets = np.stack([offsets_of([3, 5]), offsets_of([0, 0])])[:: 1 if spec else -1]

        def local(weights, offsets):
            return self.loss(weights, [js.Ragged(q.values, offsets[0]), k, v])[None]

        sharded = jax.shard_map(local, mesh=mesh, in_specs=(spec, P("d")), out_specs=P("d"))
        got = jax.jit(jax.grad(lambda w: sharded(w, offsets).sum()))(weights)
        assert_close(got, jax.grad(lambda w: self.loss(w[:4]))(weights))

    def test_an_eager_call_sees_new_weights_without_compiling(self):
        def run(slope):
            return js.attention(*self.qkv, score_mod=lambda s, h, i, j: s + slope * j)

        run(jnp.asarray(1.0))
        slope = jnp.asarray(2.0)
        with count_compilations() as seen:
            out = run(slope)
        assert not seen
        assert_rows(out, expected(self.qkv, score_mod=lambda s, h, i, j: s + 2 * j))


def test_dropout(platform):
    """With one-hot values the result is the weights themselves, and so is v's gradient."""
    q, k, _ = operands([150, 50], [150, 50], heads=2, groups=2)
    v = k.with_values(np.eye(203, dtype=np.float32)[:, None].repeat(2, 1))
    cotangent = normal(203, 2, 203)

    @functools.partial(jax.jit, static_argnums=1)
    def run(key, dropout):
        return with_gradients([q, k, v], cotangent, dropout=dropout, key=key)

    whole = np.concatenate(expected([q, k, v]))
    (grad_q, _, grad_v), out = run(jax.random.key(0), 0.25)
    weights, kept = np.asarray(out.values)[:200], np.asarray(out.values)[:200] > 0
    assert_close(weights, whole * kept / 0.75)
    assert_close(grad_v, np.einsum("qhk,qhe->khe", out.values, cotangent))
    slopes = whole * (
        (kept * cotangent[:200] / 0.75) - (weights * cotangent[:200]).sum(2)[..., None]
    )
    assert_close(
        grad_q[:200], np.einsum("qhk,khd->qhd", slopes[..., :200], k.values[:200]) / 3**0.5
    )

    block = kept[:150, :, :150]
    other = np.asarray(run(jax.random.key(1), 0.25)[1].values)[:150, :, :150] > 0
    assert abs(block.mean() - 0.75) < 0.01
    for shifted in (other, *(np.roll(block, 1, axis) for axis in range(3))):
        assert abs((block & shifted).mean() - 0.75**2) < 0.015


def test_dropping_nothing_or_everything():
    x, key = column([1, 2, 3]), jax.random.PRNGKey(0)
    assert_rows(js.attention(x, x, x, dropout=0, key=key), rows(js.attention(x, x, x)), 0)
    assert_rows(js.attention(x, x, x, dropout=1, key=key), [np.zeros((3, 1))], 0)


def test_a_stack_of_layers_holds_the_kernel_once():
    def loops(layers):
        def stack(r):
            for _ in range(layers):
                r = js.attention(r, r, r)
            return r

        return (
            jax.jit(stack).lower(random_batch([9, 30], (2, 4))).as_text().count("stablehlo.while")
        )

    assert loops(4) == loops(1) > 0
