"""Sort and select."""

from functools import partial

import numpy as np

import jaxseq as js
from tests.records.helpers import DENSE, EMPTY, T, as_int32, column, features, matrix, pad, pooled
from tests.records.record import Large, Record, Small
from tests.records.shapes import LOGITS, ROWS, SCALARS, B, N, batch, half, ints
from tests.references import order


def sort(s, descending=False):
    return np.take_along_axis(s, order(s, descending), 0)


def ranks(r):
    return js.searchsorted(js.sort(column(r)), column(r), side="right")


RECORDS = [
    Record("sort", Small(js.sort, sort), exact=True),
    Record(
        "argsort",
        Small(
            lambda r: js.argsort(r, descending=True),
            lambda s: order(s, True),
            as_int32,
            smooth=False,
        ),
        Large(js.argsort, SCALARS, smooth=False),
        exact=True,
    ),
    Record(
        "top_k",
        Small(lambda r: js.top_k(r, 2).values, lambda s: sort(s, True)[:2], basic=True),
        Small(
            lambda r: js.top_k(features(r), 1, axis=-1).values,
            lambda s: np.sort(matrix(s))[:, -1:],
            label="of slots",
        ),
        Small(
            lambda r: js.top_k(js.to_padded(r, T), 2, axis=1).values,
            lambda s: sort(pad(s), True)[:2],
            label="dense",
            **DENSE,
        ),
        Large(partial(js.top_k, k=8), LOGITS, label="f32 k=8"),
        Large(partial(js.top_k, k=8), half(LOGITS), label="bf16 k=8"),
        Large(partial(js.top_k, k=8), ints(64, 50_000), label="int32 k=8", smooth=False),
        Large(partial(js.top_k, k=2), ROWS, label="k=2 of 64"),
        Large(partial(js.top_k, k=8, largest=False), LOGITS, label="smallest"),
        exact=True,
    ),
    Record("TopK", tested_by="the ops that take or return it"),
    Record(
        "kth_value",
        Small(
            lambda r, empty: js.kth_value(r, 2, largest=False, empty=empty),
            pooled(lambda s, axis: sort(s)[:2][-1]),
            takes=EMPTY,
        ),
        Large(partial(js.kth_value, k=8), LOGITS),
        Large(partial(js.kth_value, k=10), SCALARS, label="ragged"),
        exact=True,
    ),
    Record(
        "unique",
        Small(lambda r: js.unique(column(r)), lambda s: np.unique(matrix(s)[:, 0])),
        Large(js.unique, SCALARS),
    ),
    Record(
        "searchsorted",
        Small(
            ranks,
            lambda s: np.searchsorted(np.sort(matrix(s)[:, 0]), matrix(s)[:, 0], "right"),
            as_int32,
            smooth=False,
        ),
        Large(js.searchsorted, SCALARS, batch(B, N), smooth=False),
    ),
]
