"""Run recurrences."""

from functools import partial

import jax.numpy as jnp
import numpy as np

import jaxseq as js
from tests.records.helpers import FLAT, RECURRENT, features, matrix, width
from tests.records.record import ROW, WIDTH, Large, Record, Small, per_sequence, weight
from tests.records.shapes import TEXT, args_of, array, half
from tests.references import reference_layer, reference_step


def cell_weights(cls, prefix=""):
    size = 2 * cls.gates
    shapes = {"w": (WIDTH, size), "u": (2, size), "b": (size,), "d": (size,)}
    return {prefix + name: weight(*shape) for name, shape in shapes.items()}


def cell_params(cls, weights, prefix="", **options):
    return cls(*(weights[prefix + name] for name in "wubd"), **options)


gru_params = partial(cell_params, js.GRUParams)
lstm_params = partial(cell_params, js.LSTMParams)
GRU = {"h": per_sequence(2), **cell_weights(js.GRUParams)}
LSTM = {"h": per_sequence(2), "c": per_sequence(2), **cell_weights(js.LSTMParams)}


def stacked(weights):
    """The directions differ in where they reset, and share their weights."""
    return [(gru_params(weights), gru_params(weights, reset_after=False))]


def last_row(s):
    return matrix(s)[-1] if len(s) else np.zeros(width(s))


def decayed(s, init, rate):
    out = np.zeros_like(s)
    for t in range(len(s)):
        out[t] = np.tanh(s[t] + (out[t - 1] if t else init) * rate)
    return out


def run_decay(r, init, rate):
    return js.scan(lambda carry, x: (jnp.tanh(x + carry * rate),) * 2, init, r)[1]


GRU_PARAMS, LSTM_PARAMS = args_of("gru, wide")[0], args_of("lstm")[0]
STATE, INPUT = array(256, 256), array(256, 128)


def elman(w, h, r):
    return js.scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, h, r)


RECORDS = [
    Record(
        "scan",
        Small(
            run_decay,
            decayed,
            basic=True,
            takes={"init": per_sequence(ROW), "rate": weight(fraction=True)},
            floats=True,
            **FLAT,
        ),
        Large(elman, array(128, 128), INPUT, TEXT, recurrent=True),
    ),
    Record(
        "gru",
        Small(
            lambda r, h, **w: js.gru(gru_params(w), features(r), state=h, reverse=True)[1],
            lambda s, h, **w: reference_layer(gru_params(w), matrix(s), True, h)[1],
            takes=GRU,
            **RECURRENT,
        ),
        Large(js.gru, *half((GRU_PARAMS, TEXT)), label="bf16", recurrent=True),
        large={"recurrent": True},
    ),
    Record(
        "lstm",
        Small(
            lambda r, h, c, **w: js.lstm(lstm_params(w), features(r), state=(h, c))[0][0],
            lambda s, h, c, **w: reference_layer(lstm_params(w), matrix(s), h=h, c=c)[0],
            takes=LSTM,
            **RECURRENT,
        ),
        large={"recurrent": True},
    ),
    Record(
        "rnn",
        Small(
            lambda r, h, **w: js.rnn(stacked(w), features(r), state=h.swapaxes(0, 1))[1],
            lambda s, h, **w: np.hstack(
                [reference_layer(p, matrix(s), i, h[i])[1] for i, p in enumerate(stacked(w)[0])]
            ),
            takes=GRU | {"h": per_sequence(2, 2)},
            **RECURRENT,
        ),
        Large(js.rnn, [[GRU_PARAMS] * 2], TEXT, recurrent=True),
    ),
    Record(
        "gru_cell",
        Small(
            lambda r, h, **w: js.gru_cell(gru_params(w), h, matrix(js.last(r))),
            lambda s, h, **w: reference_step(gru_params(w), (h, None), last_row(s))[0],
            takes=GRU,
            floats=True,
            **FLAT,
        ),
        Large(js.gru_cell, GRU_PARAMS, STATE, INPUT),
    ),
    Record(
        "lstm_cell",
        Small(
            lambda r, h, c, **w: js.lstm_cell(lstm_params(w), (h, c), matrix(js.last(r)))[0],
            lambda s, h, c, **w: reference_step(lstm_params(w), (h, c), last_row(s))[0],
            takes=LSTM,
            floats=True,
            **FLAT,
        ),
        Large(js.lstm_cell, LSTM_PARAMS, (STATE, STATE), INPUT),
    ),
    Record("GRUParams", tested_by="the ops that take or return it"),
    Record("LSTMParams", tested_by="the ops that take or return it"),
    Record("rnn_from_torch", tested_by="test_golden"),
]
