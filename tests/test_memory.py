"""Scratch memory, as XLA plans it. Offsets are data, so this holds however skewed they are."""

import jax
import numpy as np
import pytest

import jaxseq as js
from tests.support import optimized, total


def shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def batch(count, capacity, *row, dtype="float32"):
    return js.Ragged.unchecked(
        shaped(capacity, *row, dtype=dtype), shaped(count + 1, dtype="int32")
    )


def scratch(fn, *args):
    return optimized(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes


def size(tree):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def with_gradient(fn):
    return lambda r: jax.grad(lambda v: total(fn(r.with_values(v))) ** 2)(r.values)


WIDE, SCALARS = (4096, 2**18, 128), (4096, 2**20)
CASES = {
    "sum": (js.sum, WIDE),
    "sum of scalars": (js.sum, (65536, 2**22)),
    "max gradient": (with_gradient(js.max), WIDE),
    "var": (js.var, WIDE),
    "softmax gradient": (with_gradient(js.softmax), SCALARS),
    "cumsum": (js.cumsum, SCALARS),
    "sort": (js.sort, SCALARS),
    "top_k": (lambda r: js.top_k(r, 10), SCALARS),
    "top_k, large k": (lambda r: js.top_k(r, 100), SCALARS),
    "filter": (lambda r: js.filter(r, r > 0), SCALARS),
    "reverse": (js.reverse, WIDE),
    "conv1d gradient": (with_gradient(lambda r: js.conv1d(r, np.ones((15, 128, 128)))), WIDE),
}


@pytest.mark.parametrize("scale", [1, 10])
@pytest.mark.parametrize("name", CASES)
def test_scratch_is_under_8_times_the_input(name, scale):
    fn, (count, capacity, *row) = CASES[name]
    r = batch(count * scale, capacity * scale, *row)
    assert scratch(fn, r) <= 8 * size(r)


@pytest.mark.parametrize("mode", ["sum", "max", "weighted"])
def test_embedding_bag_does_not_store_its_rows(mode):
    ids, weights = batch(4096, 2**18, dtype="int32"), batch(4096, 2**18)

    def bag(table, ids, weights):
        return js.embedding_bag(
            table, ids, **({"weights": weights} if mode == "weighted" else {"mode": mode})
        )

    assert scratch(bag, shaped(100_000, 64), ids, weights) <= 2**18 * 64 * 4 / 4


@pytest.mark.parametrize("differentiate", [False, True])
@pytest.mark.parametrize(
    ("layer", "cls", "scale"),
    [(js.gru, js.GRUParams, 1), (js.gru, js.GRUParams, 10), (js.lstm, js.LSTMParams, 1)],
)
def test_recurrent_scratch_is_under_32_times_the_input(layer, cls, scale, differentiate):
    """The size of one sequence of 10,000 and 1,000 of length 5."""
    params, r = cls.init(jax.random.key(0), 32, 32), batch(1001 * scale, 15_000 * scale, 32)

    def loss(params, values, r):
        return (layer(params, r.with_values(values))[1].values ** 2).sum()

    assert scratch(
        jax.grad(loss, (0, 1)) if differentiate else loss, params, r.values, r
    ) <= 32 * size(r.values)


def test_scan_does_not_store_carries_going_forward():
    def run(init, r):
        return js.scan(lambda c, x: (c * x, c.sum()), init, r)

    assert scratch(run, shaped(8, 1000), batch(8, 15_000)) <= 15_000 * 1000 * 4 / 20
