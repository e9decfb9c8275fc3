"""Every NumPy function that takes a `Ragged` gives NumPy's result, or an error that says why.

The calls are drawn at random over dtypes, bounds and keywords. The sequences have equal lengths, so
the reference is the same call on a dense array.
"""

import inspect
import traceback
import warnings
import zlib

import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq as js
from jaxseq import _numpy

pytestmark = pytest.mark.usefixtures("unoptimized")

SHAPE = 2, 3, 2
DTYPES = ["bool", "uint8", "int8", "int16", "int32", "uint32", "float16", "float32"]
EDGES = [-(2**31), -32769, -32768, -129, -128, 127, 128, 255, 256, 32768, 2**31 - 1, 2**31, 2**40]
UFUNCS = [
    x
    for name, x in vars(np).items()
    if isinstance(x, np.ufunc) and name == x.__name__ and not x.signature and hasattr(jnp, name)
]
UFUNCS.remove(np.spacing)  # Its result is a property of the dtype, and NumPy's may be wider.
FUNCTIONS = [*_numpy._FUNCTIONS, *_numpy._BUILT_IN]


class Batch(np.ndarray):
    """Marks an argument that is a `Ragged` in our call."""


class Draws:
    def __init__(self, name):
        self.rng = np.random.default_rng(zlib.crc32(name.encode()))

    def one_of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def array(self, shape):
        dtype = np.dtype(self.one_of(*DTYPES))
        if dtype.kind == "f":
            pool = [0, -1, 0.5, 2.5, -3.25, 100, *self.one_of([], [np.nan, np.inf, -np.inf])]
        elif dtype.kind == "b":
            pool = [0, 1]
        else:
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            pool = [0, 1, 2, 7, 100, max(low, -5), *self.one_of([], [low, high])]
        return self.rng.choice(pool, shape).astype(dtype)

    def batch(self):
        return self.array(SHAPE).view(Batch)

    def scalar(self):
        return self.one_of(0, 1, 3, -2, True, 0.5, -7.5, self.one_of(*EDGES), self.array(())[()])

    def operand(self):
        return self.one_of(self.scalar(), self.scalar(), self.array((2,)), self.batch())

    def argument(self, name):
        choices = {
            "axis": [None, 1, 1, 2, -1, -2, 0, (0, 1), (0, 1, 2), 3],
            "dtype": [None, None, "float32", "uint8"],
            "out": [None, None, np.zeros(SHAPE)],
            "keepdims": [False, True],
            "where": [True, True, False, np.array([True, False])],
            "initial": [0, 5],
            "mean": [np.zeros(1)],
            "decimals": [0, 1, 2, -1],
            "copy": [True, True, False],
            "order": ["C", "K", "F"],
            "subok": [True, False],
            "shape": [None, None, (2,)],
            "device": [None],
            **{x: [0, 1] for x in ("ddof", "correction")},
            **{x: [self.scalar()] for x in ("nan", "posinf", "neginf")},
            **{x: [None, self.operand(), self.operand()] for x in ("a_min", "a_max", "min", "max")},
            "fill_value": [self.scalar(), self.array((2,))],
        }
        return self.one_of(*choices[name])

    def call(self, fn):
        if isinstance(fn, np.ufunc):
            args = [self.batch(), *(self.operand() for _ in range(fn.nin - 1))]
            option = self.one_of(*[None] * 9, "where", "dtype")
            return args[:: self.one_of(1, -1)], {option: self.argument(option)} if option else {}
        if fn is np.where:
            return [self.batch(), self.operand(), self.operand()], {}
        if fn is np.concatenate:
            names = self.one_of([], ["axis"], ["axis"], ["axis", "dtype"], ["out"])
            return [[self.batch(), self.batch()]], {x: self.argument(x) for x in names}
        first, *others = inspect.signature(fn).parameters.values()
        given = {first.name: self.batch()}
        for x in (x for x in others if x.kind is not x.VAR_KEYWORD):
            is_usual = x.default is x.empty or x.name in ("axis", "a_min", "a_max", "decimals")
            if self.rng.random() < (0.9 if is_usual else 0.15):
                given[x.name] = self.argument(x.name)
        args = []
        for x in [first, *others][: self.rng.integers(4)]:  # The rest go by keyword.
            if x.name not in given or x.kind is x.KEYWORD_ONLY:
                break
            args.append(given.pop(x.name))
        return args, given


def converted(x, convert):
    if isinstance(x, dict):
        return {name: converted(y, convert) for name, y in x.items()}
    if isinstance(x, list):
        return [converted(y, convert) for y in x]
    return convert(np.array(x)) if isinstance(x, Batch) else x


def as_ragged(x):
    tail = np.ones((2, *x.shape[2:]), x.dtype)
    return js.from_lengths(np.concatenate([*x, tail]), [x.shape[1]] * len(x))


def assert_as_numpy(got, expected, inputs):
    if isinstance(expected, tuple) and isinstance(expected[0], np.ndarray):
        return [assert_as_numpy(*pair, inputs) for pair in zip(got, expected, strict=True)]
    got = np.array(js.to_list(got) if isinstance(got, js.Ragged) else got)
    expected = np.asarray(expected)
    assert got.shape == expected.shape
    if expected.dtype.kind in "biu":
        assert got.tolist() == expected.tolist()
        return None
    # Each side may be the narrower, and overflows or rounds as its dtype does.
    narrow = min(got.dtype, expected.dtype, key=lambda x: (x.kind != "f", x.itemsize))
    assert narrow.itemsize >= min(expected.itemsize, 4) or "float16" in inputs
    tolerance = 2e-2 if narrow.itemsize == 2 else 1e-4
    np.testing.assert_allclose(got.astype(narrow), expected.astype(narrow), tolerance, tolerance)
    return None


def is_clear(error):
    """jaxseq raised it, with a sentence or more. JAX's own names the function and the dtype."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    is_ours = "jaxseq" in frame.filename and frame.line.startswith("raise")
    return is_ours or any(words in str(error) for words in ("dtype", "integer", "boolean"))


@pytest.mark.parametrize("fn", FUNCTIONS + UFUNCS, ids=lambda fn: fn.__name__)
def test_the_outcome_is_numpys_result_or_a_clear_error(fn):
    draws, agreed = Draws(fn.__name__), 0
    for _ in range({1: 8, 2: 24}.get(getattr(fn, "nin", None), 32)):
        call = draws.call(fn)
        with warnings.catch_warnings(action="ignore"):
            try:
                expected = fn(*converted(call[0], np.array), **converted(call[1], np.array))
            except (TypeError, ValueError, OverflowError):
                continue
            try:
                got = fn(*converted(call[0], as_ragged), **converted(call[1], as_ragged))
            except (TypeError, ValueError) as error:
                assert is_clear(error), call
                continue
            if fn is np.shape:
                got = (got[0], SHAPE[1], *got[2:])
            try:
                assert_as_numpy(got, expected, repr(call))
            except AssertionError as error:
                raise AssertionError(f"np.{fn.__name__} of {call}: {error}") from None
        agreed += 1
    assert agreed >= 2
