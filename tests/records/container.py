"""Hold a batch."""

from functools import partial

import jax.numpy as jnp
import numpy as np

import jaxseq as js
from tests.records.helpers import FLAT, features, matrix, pooled
from tests.records.record import ROW, WIDTH, Large, Record, Small, weight
from tests.records.shapes import IDS, NARROW, WIDE, B, N

RECORDS = [
    Record(
        "Ragged",
        Small(lambda r: r[:, -2::-2], lambda s: s[-2::-2], label="slice", **FLAT),
        Small(
            lambda r: js.concatenate([js.from_lengths(js.first(r), [1] * len(r)), r], axis=1)[
                :, -1
            ],
            pooled(lambda s, axis: s[-1], 0),
            label="item",
            **FLAT,
        ),
        Small(
            lambda r, gain: r.map(lambda v: jnp.log(1 + v * v) * gain),
            lambda s, gain: np.log(1 + s * s) * gain,
            label="map",
            takes={"gain": weight()},
            floats=True,
        ),
        Small(
            lambda r, top: top / (r * r + 1),
            lambda s, top: top / (s * s + 1),
            label="divide",
            takes={"top": weight(ROW)},
            floats=True,
        ),
        Small(
            lambda r, w: features(r) @ w,
            lambda s, w: matrix(s) @ w,
            label="matmul",
            takes={"w": weight(WIDTH, 2)},
            floats=True,
        ),
        Small(
            lambda r, b: np.arctanh(np.tanh(r) / 2) + np.maximum(r, b),
            lambda s, b: np.arctanh(np.tanh(s) / 2) + np.maximum(s, b),
            label="ufuncs",
            takes={"b": weight(ROW)},
            floats=True,
        ),
        Small(lambda r: features(r).mean(-1), lambda s: matrix(s).mean(-1), jnp.mean, label="mean"),
        Large(lambda r: r.mean(), WIDE, label="mean", atomics=True),
        Large(lambda r: r * r + 1, WIDE, label="operators"),
        Large(lambda r: r[:, 1:], NARROW, label="slice"),
        Large(lambda r: r[:, 2], NARROW, label="item"),
    ),
    Record(
        "is_valid", Large(js.is_valid, IDS, smooth=False), tested_by="the rule on invalid input"
    ),
    Record("check", tested_by="test_container"),
    Record("allclose", Large(js.allclose, NARROW, NARROW, smooth=False), tested_by="test_everyday"),
    Record(
        "resize",
        Small(lambda r: js.resize(r, capacity=r.capacity + 5), lambda s: s, **FLAT),
        Large(partial(js.resize, capacity=2 * N, num_sequences=2 * B), NARROW),
    ),
]
