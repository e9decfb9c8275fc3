"""NumPy's habits, against NumPy. Each guess gives its number, or says what to write."""

import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq as js
from tests.support import assert_close, assert_rows, lists, normal, ragged, random_batch, rows

pytestmark = pytest.mark.usefixtures("unoptimized")

R = ragged([[1, 2], [], [6]], tail=[np.nan, 50])
X = random_batch([3, 1, 2], (2, 3))
NESTED = js.Ragged(random_batch([3, 1, 2, 2], (2,)), [0, 2, 3])
REDUCTIONS = ["sum", "prod", "mean", "var", "std", "max", "min", "any", "all"]
UFUNCS = {
    x.__name__: x
    for x in vars(np).values()
    if isinstance(x, np.ufunc) and not x.signature and hasattr(jnp, x.__name__)
}


@pytest.mark.parametrize("name", sorted(UFUNCS))
def test_every_ufunc(name):
    fn = UFUNCS[name]
    takes_floats = any(x.startswith("f") for x in fn.types) and name != "ldexp"
    r = (
        ragged([[0.25, 0.5], [], [3]], [np.nan])
        if takes_floats
        else ragged([[1, 2], [], [3]], [9], "int32")
    )
    r = r.astype("float32") if name == "ldexp" else r
    for others in [[]] if fn.nin == 1 else [[2]] + [[r]] * (name != "ldexp"):
        with warnings.catch_warnings(action="ignore"):
            expected = fn(r.ravel(), *(x.ravel() if x is r else x for x in others))
        got = fn(r, *others)
        for x, y in zip(*((z if fn.nout > 1 else [z]) for z in (got, expected)), strict=True):
            assert_rows(x, np.split(y, [2, 2]))


def test_the_tail_of_a_ufunc_puts_no_nan_into_a_gradient():
    r = ragged([[0.5], [0.25]], tail=[np.nan, 1, 0])

    def loss(x, w):
        return (np.log(r.with_values(x) * w) + np.arctanh(r.with_values(x) * w)).sum()

    grads = jax.jit(jax.grad(loss, (0, 1)))(r.values, 1.0)
    assert_close(grads[0], [2 + 4 / 3, 4 + 16 / 15, 0, 0, 0])
    assert_close(grads[1], 2 + 2 / 3 + 4 / 15)


def test_numpy_operands_on_the_left():
    times = js.from_list([[1_700_000_001, 1_700_000_002]])
    assert lists(np.float64(1_700_000_001.5) < times) == [[False, True]]
    assert_rows(np.arange(3.0) * X, [np.arange(3.0) * s for s in rows(X)])
    assert_rows(jnp.arange(3.0) * X, [np.arange(3.0) * s for s in rows(X)])
    assert_rows(np.ones((4, 2)) @ X, [np.ones((4, 2)) @ s for s in rows(X)])


@pytest.mark.parametrize("name", REDUCTIONS)
def test_every_reduction_on_every_kind_of_axis(name):
    fn, flat = getattr(np, name), np.concatenate(rows(X))

    @jax.jit
    def run(r):
        return [fn(r, axis=axis) for axis in (None, (0, 1), (1, 0, -1), 1, -1, (2, 3))]

    everything, slots, mixed, sequences, last, features = run(X)
    assert_close(everything, fn(flat))
    assert_close(slots, fn(flat, 0))
    assert_close(mixed, fn(flat, (0, 2)))
    assert_rows(sequences, [fn(s, 0) for s in rows(X)])
    assert_rows(last, [fn(s, -1) for s in rows(X)])
    assert_rows(features, [fn(s, (1, 2)) for s in rows(X)])
    assert_close(getattr(NESTED, name)(), fn(NESTED.flat_values[:6]))
    assert_close(getattr(NESTED, name)((0, 1, 2)), fn(np.asarray(NESTED.flat_values[:6]), 0))


@pytest.mark.parametrize(
    ("name", "axis"), list(itertools.product(["argmax", "argmin", "cumsum"], [1, 2]))
)
def test_along_one_axis(name, axis):
    fn = getattr(np, name)
    assert_rows(fn(X, axis), [fn(s, axis - 1) for s in rows(X)])


def test_options():
    assert_close(X.var(ddof=1), np.concatenate(rows(X)).var(ddof=1))
    assert_rows(X - X.mean(-1, keepdims=True), [s - s.mean(-1, keepdims=True) for s in rows(X)])
    assert_rows(X.std(-1, ddof=1), [s.std(-1, ddof=1) for s in rows(X)])
    assert (R.ndim, X.ndim, np.ndim(NESTED), np.shape(R)) == (2, 4, 4, (3, None))
    assert_close(X.ravel(), np.concatenate(rows(X)).ravel())


def test_a_reduction_of_everything_keeps_the_rules():
    assert_close(jax.grad(lambda x: R.with_values(x).mean())(R.values), [1 / 3] * 3 + [0, 0])
    overrun = js.Ragged.unchecked(np.ones((3, 2)), np.array([0, 2, 4]))
    assert np.isnan(jax.jit(lambda r: r.sum())(overrun))
    assert js.from_list([[], []]).sum() == js.from_list([]).mean() == 0


def test_softmax_over_features():
    r = js.from_list([[[0, np.log(3)], [-np.inf, -np.inf]], [[np.inf, 1], [1e4, 0]]], capacity=5)
    assert_rows(js.softmax(r, axis=-1)[:1], [[[0.25, 0.75], [0, 0]]])
    assert_rows(js.logsumexp(r, axis=2), [[np.log(4), -np.inf], [np.inf, 1e4]])
    assert_close(js.log_softmax(r, axis=2)[1][1], [0, -1e4])
    assert js.allclose(js.softmax(X, axis=1), js.softmax(X))
    grads = jax.grad(lambda x: js.logsumexp(r.with_values(x), axis=-1).values.clip(-9, 9).sum())(
        r.values
    )
    assert_close(grads, [[0.25, 0.75]] + [[0, 0]] * 4)


NAMES = {"np": np, "jnp": jnp, "js": js, "r": R, "x": X, "n": NESTED, "w": normal(3)}


@pytest.mark.parametrize(
    ("guess", "expected"),
    [
        ("r.mean()", 3),
        ("np.sum(r)", 9),
        ("np.amax(r)", 6),
        ("np.sum(a=r, where=True)", 9),
        ("np.clip(r, a_min=2, a_max=None).ravel()", [2, 2, 6]),
        ("np.clip(r, r * 0 + 2, 5).ravel()", [2, 2, 5]),
        ("np.clip(js.from_list([[100, -5]], dtype='int16'), -32768, 32768).ravel()", [100, -5]),
        ("np.clip(r.astype('uint8'), 0, 256).ravel()", [1, 2, 6]),
        ("np.cumsum(r.astype('uint8') + 200, axis=1).ravel()", [201, 403, 206]),
        ("np.concatenate([x, x], axis=-1).values.shape", [9, 2, 6]),
        ("r.mean(axis=1)", [1.5, 0, 6]),
        ("r.sum(-1)", [3, 0, 6]),
        ("(r > 1).mean()", 2 / 3),
        ("np.any(r > 7)", False),
        ("np.ravel(r)", [1, 2, 6]),
        ("np.clip(r, 2, 5).ravel()", [2, 2, 5]),
        ("np.round(r / 4, 1).ravel()", [0.2, 0.5, 1.5]),
        ("np.ones_like(r).sum()", 3),
        ("np.where(r > 1, r, -1).ravel()", [-1, 2, 6]),
        ("np.concatenate([r, r]).lengths", [2, 0, 1, 2, 0, 1]),
        ("np.concatenate([r, r], axis=1).ravel()", [1, 2, 1, 2, 6, 6]),
        ("r[js.argsort(-r)].ravel()", [2, 1, 6]),
        ("r[~np.isnan(r)].ravel()", [1, 2, 6]),
    ],
)
def test_a_guess_that_works(guess, expected):
    assert_close(eval(guess, NAMES), expected)


@pytest.mark.parametrize(
    ("guess", "advice"),
    [
        ("r.at[0]", "js.where"),
        ("r.T", "js.to_padded"),
        ("r.size", "r.lengths"),
        ("r.sort()", "js.sort"),
        ("r.abs()", "np.abs"),
        ("r.to_numpy()", "js.to_list"),
        ("r.__setitem__(0, 1)", "js.where"),
        ("1 in r", "any"),
        ("r.sum(axis=0)", "axis=1"),
        ("n.sum(axis=1)", "axis=2"),
        ("x.sum(axis=(1, 2))", "axis=1"),
        ("x.sum(axis=(2, 2))", "twice"),
        ("r.sum(axis=2)", "out of range"),
        ("r.mean(axis=1, keepdims=True)", "js.broadcast"),
        ("r.sum(dtype=float)", "astype"),
        ("np.sum(r, where=r > 0)", "js.where"),
        ("r.argmax()", "axis=1"),
        ("np.cumsum(r)", "axis=1"),
        ("np.array(r)", "r.ravel"),
        ("np.diff(r)", r"r\[:, 1:\]"),
        ("np.median(r)", "js.median"),
        ("np.linalg.norm(x, axis=-1)", "np.sqrt"),
        ("np.trace(r)", "r.map"),
        ("np.add.reduce(r)", "r.sum"),
        ("np.vecdot(x, w)", "r.map"),
        ("np.add(r, 1, out=np.ones(5))", "immutable"),
        ("np.clip(r, np.zeros(5), 9)", "broadcast"),
        ("np.full_like(r.astype('uint8'), 300)", "uint8 cannot hold"),
        ("np.sum(r, where=False)", "js.where"),
        ("np.nan_to_num(r, copy=False)", "immutable"),
        ("np.zeros_like(r, shape=5)", "js.from_lengths"),
        ("np.repeat(r, 2, axis=1)", "each element n times"),
        ("np.sum(r.astype('int32') + 2**30)", "does not fit in int32"),
        ("np.concatenate([n, n], axis=1)", "pass axis=2"),
        ("js.softmax(r, axis=0)", "across sequences"),
        ("r + r.lengths", "broadcast"),
    ],
)
def test_a_guess_that_says_what_to_write(guess, advice):
    with pytest.raises((AttributeError, TypeError, ValueError), match=advice):
        eval(guess, NAMES)


def test_another_librarys_array_gets_its_turn():
    class Other:
        def __array_function__(self, function, types, args, options):
            return "the other's"

    assert np.concatenate([R, Other()]) == np.clip(R, Other(), 1) == "the other's"


def test_an_error_inside_a_property_is_not_hidden():
    with pytest.raises(AttributeError, match="'NoneType' object has no attribute 'dtype'"):
        js.Ragged.unchecked(None, R.offsets).dtype  # noqa: B018
