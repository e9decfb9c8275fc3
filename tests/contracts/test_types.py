"""What a type checker knows about the results of ops."""

import inspect
import re
import typing
from pathlib import Path

import mypy.api

import jaxseq as js

ROOT = Path(js.__file__).parent

USAGE = """
from typing import assert_type
import jax
import numpy as np
from jax import Array
import jaxseq as js
from jaxseq import Ragged, TopK

def step(carry: Array, x: Array) -> tuple[Array, Array]:
    return carry + x, carry

def use(r: Ragged, deep: Ragged[Ragged], x: Array, gru: js.GRUParams, lstm: js.LSTMParams) -> None:
    assert_type(js.softmax(r), Ragged[Array])
    assert_type(js.softmax(deep), Ragged[Ragged[Array]])
    assert_type(js.sum(r), Array)
    assert_type(js.sum(deep), Ragged[Array])
    assert_type(js.max(js.mean(deep)), Array)
    assert_type(js.embedding_bag(x, r), Array)
    assert_type(js.argmax(r), Array)
    assert_type(r.values, Array)
    assert_type(deep.values, Ragged[Array])
    assert_type(deep.flat_values, Array)
    assert_type(2 * r + r, Ragged[Array])
    assert_type(r > 0, Ragged[Array])
    assert_type(r.map(jax.numpy.tanh), Ragged[Array])
    assert_type(js.map(jax.numpy.hypot, r, r), Ragged[Array])
    assert_type(r[1:], Ragged[Array])
    assert_type(r[:, 1:], Ragged[Array])
    assert_type(r[r > 0], Ragged[Array])
    assert_type(r[:, 0], Array)
    assert_type(js.where(r > 0, r, 0), Ragged[Array])
    assert_type(js.flatten(js.split(r, r > 0)), Ragged[Array])
    assert_type(js.unique(r, return_counts=True), tuple[Ragged[Array], Ragged[Array]])
    assert_type(js.median(r), Array)
    assert_type(js.ctc_decode(r).labels, Ragged[Array])
    assert_type(js.gather(x, r), Ragged[Array])
    assert_type(js.take_along(r, js.argmax(r)), Array)
    assert_type(js.filter({"x": r}, r > 0), dict[str, Ragged[Array]])
    assert_type(js.group_by(x, x, 2), Ragged[Array])
    assert_type(js.from_list([[1]]), Ragged[Array])
    assert_type(js.from_list([[[1]]], levels=2), Ragged[Ragged[Array]])
    assert_type(js.from_lengths(np.ones(3), [3]), Ragged[Array])
    assert_type(js.from_lengths(r, [3]), Ragged[Ragged[Array]])
    assert_type(Ragged(x, [0, 3]), Ragged[Array])
    assert_type(js.top_k(r, 2), TopK[Ragged[Array]])
    assert_type(js.top_k(x, 2).indices, Array)
    assert_type(js.attention(r, r, r, return_residual=True), tuple[Ragged[Array], Ragged[Array]])
    assert_type(js.attention(r, r, r, score_mod=lambda s, h, i, j: s + i), Ragged[Array])
    assert_type(js.knn(r, r, 2).indices, Ragged[Array])
    assert_type(js.gram(js.matmul(r, x)), Array)
    assert_type(js.kth_value(r, 2), Array)
    assert_type(js.concatenate([r, r], axis=0), Ragged[Array])
    assert_type(js.associative_scan(jax.numpy.add, r), Ragged[Array])
    assert_type(js.gru(gru, r), tuple[Array, Ragged[Array]])
    assert_type(js.lstm(lstm, x), tuple[tuple[Array, Array], Array])
    assert_type(js.rnn([gru], r)[1], Ragged[Array])
    assert_type(js.scan(step, x, r), tuple[Array, Ragged[Array]])
    js.sum(x)  # type: ignore[call-overload]
"""


def test_mypy_knows_the_results(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT.parent)
    (tmp_path / "usage.py").write_text(USAGE)
    report, _, status = mypy.api.run([str(tmp_path / "usage.py")])
    assert status == 0, report


def test_no_public_function_returns_a_bare_any():
    functions = [fn for fn in map(vars(js).get, js.__all__) if inspect.isfunction(fn)]
    signatures = [
        form for fn in functions for form in typing.get_overloads(inspect.unwrap(fn)) or [fn]
    ]
    vague = {fn.__name__ for fn in signatures if fn.__annotations__["return"] in ("Any", "PyTree")}
    of_pytrees = (
        "map group_by split flatten first last to_padded from_padded from_mask from_lengths"
    )
    assert vague == set(of_pytrees.split())  # Their last overloads give pytrees of any structure.


def test_help_shows_short_signatures():
    members = [x for name in js.__all__ for x in vars(getattr(js, name)).values()]
    for fn in filter(inspect.isfunction, [*map(vars(js).get, js.__all__), *members]):
        for parameter in inspect.signature(inspect.unwrap(fn)).parameters.values():
            assert len(str(parameter)) < 100, fn


def test_every_ignore_has_a_reason():
    lines = [line for path in ROOT.rglob("*.py") for line in path.read_text().splitlines()]
    assert [line for line in lines if re.search(r"type: ignore(?!\[.*\] +# \S)", line)] == []
