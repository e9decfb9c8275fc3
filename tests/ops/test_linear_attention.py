"""Linear attention against its recurrence in float64. For transformers' layers, see `reference`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq as js
from tests.references import reference_linear_attention
from tests.support import assert_close, assert_rows, assert_trees_close, normal, random_batch, rows

# On both sides of the edges of chunks, whose size is 32 on a CPU and 64 elsewhere.
LENGTHS = [31, 0, 32, 33, 1, 63, 64, 65, 128, 129, 1500]
with_and_without_delta = pytest.mark.parametrize("delta", [False, True], ids=["plain", "delta"])


def operands(lengths=LENGTHS, delta=True, groups=2):
    def draw(seed, *row):
        return random_batch(lengths, row, seed=seed)

    q, k, v = draw(0, groups, 5), draw(1, groups, 5), draw(2, 4, 3)
    k = k.with_values(k.values / np.linalg.norm(k.values, axis=2, keepdims=True))
    gate = q.with_values(np.abs(draw(3, 4).values))
    given = {"q": q, "k": k, "v": v, "log_decay": gate.with_values(-gate.values / 8 - 1e-3)}
    given |= {"beta": gate.with_values(1 / (1 + gate.values))} if delta else {}
    return given | {"state": normal(len(lengths), 4, 5, 3, seed=4)}


def in_float64(given):
    return {name: [np.float64(x) for x in rows(r)] for name, r in given.items()}


def expected(seqs, **options):
    each = (dict(zip(seqs, row, strict=True)) for row in zip(*seqs.values(), strict=True))
    return list(zip(*(reference_linear_attention(**x, **options) for x in each), strict=True))


def check(given, tolerance=1e-5, **options):
    """Both results, and the slope along one direction in each argument."""
    seqs = in_float64(given)
    states, outs = expected(seqs, **options)
    of_state, of_out = normal(*np.shape(states), seed=5), normal(*given["v"].values.shape, seed=6)

    def loss(given):
        state, out = js.linear_attention(**given, **options)
        return (state * of_state).sum() + (out.values * of_out).sum(), (state, out)

    def reference(name, steps, h):
        moved = [x + h * step for x, step in zip(seqs[name], steps, strict=True)]
        states, outs = expected(seqs | {name: moved}, **options)
        return np.vdot(states, of_state) + np.vdot(np.concatenate(outs), of_out[:-3])

    grads, (state, out) = jax.jit(jax.grad(loss, has_aux=True, allow_int=True))(given)
    assert (state.dtype, out.dtype) == (np.float32, given["v"].dtype)
    assert_rows(state, states, tolerance)
    assert_rows(out, outs, tolerance)
    for name, grad in grads.items():
        if name != "state":
            assert not grad.values[-3:].any()
            grad = given[name].with_values(grad.values)
        steps = [np.float64(normal(*x.shape, seed=7)) for x in seqs[name]]
        terms = np.concatenate([np.float64(g) * d for g, d in zip(rows(grad), steps, strict=True)])
        slope = (reference(name, steps, 1e-5) - reference(name, steps, -1e-5)) / 2e-5
        assert abs(terms.sum() - slope) <= tolerance * np.linalg.norm(terms), name


def test_the_smallest_example():
    x = js.from_list([[1.0, 2.0]])
    state, out = js.linear_attention(x, x, x, log_decay=0 * x + np.log(0.5), scale=1)
    assert_rows(out, [[1, 9]])
    assert_close(state, [[[[4.5]]]])


@with_and_without_delta
def test_across_the_edges_of_chunks(delta, platform):
    check(operands(delta=delta))


@pytest.mark.parametrize(
    "lengths", [[1, 0, 1, 1, 0, 0], [2, 3, 0, 7], [300] + [0, 2] * 40], ids=len
)
def test_short_sequences_and_a_long_one_among_them(lengths, platform):
    check(operands(lengths, groups=1), scale=0.7)


def test_with_no_decay_and_no_state():
    check({name: r for name, r in operands([40, 0, 9], groups=4).items() if name in "qkv"})


@with_and_without_delta
def test_strong_decays_lose_no_digits_of_the_weak_ones(delta, platform):
    given = operands([200, 150], delta)
    strong = np.random.default_rng(0).choice([-np.inf, -1e30, -3e4, -90, -20], (353, 4))
    decay = np.where(normal(353, 4, seed=9) > 1.2, strong, given["log_decay"].values)
    check(given | {"log_decay": given["q"].with_values(np.float32(decay))})


def test_the_delta_rule_on_one_repeated_key(platform):
    """Each write then replaces the last, where the powers of A grow past 1e17."""
    v = random_batch([500], (1, 3))
    key, ones = v.with_values(np.ones((503, 1, 4)) / 2), v.with_values(np.ones((503, 1)))
    assert_rows(js.linear_attention(key, key, v, beta=ones, scale=1)[1], rows(v))


@with_and_without_delta
def test_bfloat16_is_within_its_rounding(delta, platform):
    given = operands([70, 0, 300], delta)
    check(
        {name: x if name == "state" else x.astype("bfloat16") for name, x in given.items()}, 2**-7
    )


def test_float64():
    given = operands([70, 0, 300])
    states, outs = expected(in_float64(given))
    with jax.enable_x64(True):
        state, out = js.linear_attention(**{name: x.astype("float64") for name, x in given.items()})
    assert_rows(state, states, 1e-12)
    assert_rows(out, outs, 1e-12)


@with_and_without_delta
def test_in_pieces_with_a_carried_state(delta):
    """A prompt, nothing, and then a token at a time."""
    given = operands([45, 3, 20], delta)
    (states, outs), state = expected(in_float64(given)), given.pop("state")
    step, start = jax.jit(js.linear_attention), np.zeros(3, np.int32)
    for count in np.int32([[43, 0, 19], [0, 1, 0], [1, 1, 0], [1, 1, 1]]):
        piece = js.resize(js.slice(given, start, length=count), capacity=max(count.sum(), 3))
        state, out = step(**piece, state=state)
        assert_rows(out, [x[a : a + n] for x, a, n in zip(outs, start, count, strict=True)])
        start = start + count
    assert_rows(state, states)


def test_nan_stays_in_its_sequence(platform):
    @jax.jit
    def run(given):
        def loss(given):
            state, out = js.linear_attention(**given)
            return jnp.sin(state).sum() + jnp.sin(out.values).sum(), {"final": state, "out": out}

        grads, results = jax.grad(loss, has_aux=True, allow_int=True)(given)
        state = grads.pop("state")
        return (
            results
            | {"state": state}
            | {k: given[k].with_values(g.values) for k, g in grads.items()}
        )

    given = operands([70, 0, 40, 5])
    clean = run(given)
    for victim, name in [(0, "k"), (2, "beta"), (3, "log_decay")]:
        r = given[name]
        dirty = run(given | {name: r.with_values(r.values.at[r.offsets[victim]].set(np.nan))})
        assert np.isnan(dirty["final"][victim]).all()
        for key in clean:
            got, wanted = (rows(x[key]) for x in (dirty, clean))
            del got[victim], wanted[victim]
            assert_trees_close(got, wanted, 0)


def test_a_positive_log_decay_is_bad_input():
    x = js.from_list([[1.0], [1.0], [2.0]])
    attend = functools.partial(js.linear_attention, x, x, x)
    with pytest.raises(ValueError, match=r"log_decay must be at most 0, got 0\.5"):
        attend(log_decay=x.with_values([0, 0.5, -1]))
    assert_rows(jax.jit(attend)(log_decay=x.with_values([0, 0.5, -1]))[1], [[1], [np.nan], [8]])


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("k", (2, 4), "q and k must both be"),
        ("v", (3, 3), "2 heads of q and k must divide the 3 heads of v"),
        ("v", (4, 3, 1), r"must be \[N, heads, features\]"),
        ("beta", (2,), r"beta must be \[N, H\]"),
        ("log_decay", (4, 5), r"log_decay must be \[N, H\]"),
        ("state", (4, 3, 5), r"state must be \[B, H, D, E\], here \(2, 4, 5, 3\)"),
    ],
)
def test_a_wrong_shape_is_named(name, shape, message):
    wrong = np.zeros((2, *shape)) if name == "state" else 0 * random_batch([2, 1], shape)
    with pytest.raises(ValueError, match=message):
        js.linear_attention(**operands([2, 1]) | {name: wrong})
