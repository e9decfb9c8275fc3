"""Random batches against the references, random chains of ops against lists, and algebraic laws.

Seeded and quick by default. For a long unseeded round: pytest tests/contracts/test_properties.py
--hypothesis-profile=long.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxseq as js
from tests.records import SMALL
from tests.records.helpers import T
from tests.support import assert_close, assert_rows, lists, normal, offsets_of, rows

pytestmark = pytest.mark.usefixtures("unoptimized")


@st.composite
def batches(draw, longest=40, dtypes=("float32",), special=False):
    """Shapes come from a short list, as each one costs a compilation."""
    count, capacity, row = draw(st.sampled_from([(5, 131, ()), (9, 20, (2,))]))
    lengths = draw(st.lists(st.integers(0, longest), min_size=count, max_size=count))
    dtype, rng = draw(st.sampled_from(dtypes)), np.random.default_rng(draw(st.integers(0, 2**32)))
    offsets = np.minimum(offsets_of(lengths), capacity)
    values = (
        rng.integers(-3, 4, (capacity, *row))
        if dtype == "int32"
        else rng.integers(-5, 6, (capacity, *row)) / 4
    )
    if dtype != "int32":
        values[offsets[-1] :] = np.nan
        for x in draw(
            st.lists(
                st.sampled_from([np.nan, -np.nan, np.inf, -np.inf, -0.0]), max_size=4 * special
            )
        ):
            values.flat[rng.integers(values.size)] = x
    return js.Ragged(values.astype(dtype), offsets)


@pytest.mark.parametrize("op", [op for op in SMALL if not op.slow], ids=repr)
def test_random_batches_match_the_reference(op):
    fn, exact = jax.jit(op), op.record.exact

    @given(batches(T if op.padded else 40, ("float32", "int32") if exact else ("float32",), exact))
    def check(r):
        with np.errstate(all="ignore"):
            assert_rows(fn(r), op.expected(r), 3e-5)

    check()


def squeeze(r):
    """Back to a capacity of 64, so that all steps share their compiled code."""
    return js.take(r, np.arange(len(r)), capacity=64)


STEPS = {
    "reverse": (js.reverse, lambda seqs: [s[::-1] for s in seqs]),
    "sort": (js.sort, lambda seqs: [sorted(s) for s in seqs]),
    "cumsum": (
        lambda r: js.cumsum(r) % 11,
        lambda seqs: [[sum(s[: i + 1]) % 11 for i in range(len(s))] for s in seqs],
    ),
    "filter": (
        lambda r: js.filter(r, r % 3 != 0),
        lambda seqs: [[x for x in s if x % 3] for s in seqs],
    ),
    "slice": (lambda r: js.slice(r, 1, length=9, clip=True), lambda seqs: [s[1:10] for s in seqs]),
    "top_k": (
        lambda r: squeeze(js.top_k(r, 5).values),
        lambda seqs: [sorted(s)[::-1][:5] for s in seqs],
    ),
    "take": (
        lambda r: js.take(r, [3, 0, 0, 2], capacity=64),
        lambda seqs: [seqs[i] for i in (3, 0, 0, 2)],
    ),
    "join": (
        lambda r: squeeze(js.slice(js.concatenate([r, r + 1], axis=1), 0, length=16, clip=True)),
        lambda seqs: [(s + [x + 1 for x in s])[:16] for s in seqs],
    ),
    "centre": (
        lambda r: js.broadcast(js.max(r), r) - r,
        lambda seqs: [[max(s) - x for x in s] for s in seqs],
    ),
}


@given(
    st.lists(st.lists(st.integers(0, 20), max_size=16), min_size=4, max_size=4),
    st.lists(st.sampled_from(list(STEPS)), max_size=8),
)
def test_random_chains_match_python_lists(seqs, names):
    r = js.from_list(seqs, capacity=64, dtype=np.int32)
    for name in names:
        r, seqs = STEPS[name][0](r), STEPS[name][1](seqs)
        assert lists(r) == seqs


@given(batches(special=True))
def test_round_trips(r):
    assert_rows(js.reverse(js.reverse(r)), rows(r), 0)
    assert_rows(js.from_padded(js.to_padded(r, 40, fill=np.nan), r.lengths), rows(r), 0)
    assert_rows(js.take_along(r, js.argsort(r)), rows(js.sort(r)), 0)


@given(batches())
def test_sum_is_the_transpose_of_broadcast(r):
    x = normal(len(r), *r.values.shape[1:])
    spread_out = js.broadcast(x, r).values
    assert_close(np.vdot(js.sum(r), x), np.vdot(np.nan_to_num(r.values), spread_out), 1e-4)
    assert_close(
        jax.linear_transpose(lambda v: js.sum(r.with_values(v)), r.values)(jnp.asarray(x))[0],
        spread_out,
        0,
    )


@given(st.lists(st.integers(-3, 9), min_size=6, max_size=6), st.sampled_from([(0, 1), (1, 2)]))
def test_gather_is_the_transpose_of_spread(index, layout):
    x, options = normal(7, 8), dict(zip(["axis", "run"], layout, strict=True))
    gathered = js.gather(x, index, fill=0, **options)
    y = normal(*gathered.shape, seed=1)
    assert_close(
        np.vdot(gathered, y),
        np.vdot(x, js.spread(0 * x, y, index, mode="add", drop=True, **options)),
        1e-4,
    )
