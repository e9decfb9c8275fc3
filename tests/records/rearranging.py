"""Rearrange."""

from functools import partial

import jax.numpy as jnp
import numpy as np

import jaxseq as js
from tests.records.helpers import FILL, FLAT, pad, pooled, positions
from tests.records.record import ROW, Large, Record, Small, per_slot
from tests.records.shapes import IDS, NARROW, B, N, array, batch, ints


def running_halves(r):
    """Splits each sequence after two slots, scans the pieces, and joins them again."""
    return js.flatten(js.cumsum(js.split(r, r.positions == 2)))


def paired(r, b):
    heads = js.slice(b, 0, length=2, clip=True)
    first, second = js.cartesian(r, heads, capacity=2 * len(r.flat_values))
    return first * second


RECORDS = [
    Record(
        "slice",
        Small(lambda r: js.slice(r, 1, length=2, clip=True), lambda s: s[1:3], basic=True),
        Large(lambda r, start, n: js.slice(r, start, length=n), NARROW, ints(B), ints(B)),
        exact=True,
    ),
    Record(
        "update_slice",
        Small(
            lambda r, new: js.reverse(js.update_slice(r, js.slice(new, 1, clip=True), 0)),
            lambda s, new: np.concatenate([new[1:], s[-1:]])[::-1],
            takes={"new": per_slot(ROW)},
        ),
        Large(js.update_slice, NARROW, batch(B, 2 * B, 16), ints(B)),
    ),
    Record(
        "filter",
        Small(lambda r: js.filter(r, positions(r) != 1), lambda s: s[np.arange(len(s)) != 1]),
        Large(js.filter, NARROW, array(N, dtype="bool")),
        exact=True,
    ),
    Record(
        "take_along",
        Small(lambda r: js.take_along(r, positions(r) // 2), lambda s: s[np.arange(len(s)) // 2]),
        Small(lambda r: js.take_along(r, js.argmax(r)), pooled(np.max, 0), label="argmax"),
        Large(js.take_along, NARROW, IDS),
        exact=True,
        atomics="gradient",
    ),
    Record("reverse", Small(js.reverse, lambda s: s[::-1]), exact=True),
    Record(
        "shift",
        Small(
            lambda r, fill: js.shift(r, -2, fill=fill),
            lambda s, fill: pad(s, 0, 2, fill)[2:],
            takes=FILL,
        ),
        Large(js.shift, NARROW),
    ),
    Record(
        "pad",
        Small(
            lambda r, fill: js.pad(r, (2, 1), fill=fill),
            lambda s, fill: pad(s, 2, 1, fill),
            takes=FILL,
        ),
        Small(
            lambda r: js.pad(r, (1, 3), mode="reflect"),
            lambda s: s[np.pad(np.arange(len(s)), (1, 3), "reflect")] if len(s) else s,
            label="reflect",
        ),
        Large(partial(js.pad, width=(1, 0)), NARROW),
        Large(partial(js.pad, width=3, mode="reflect"), NARROW, label="reflect"),
        exact=True,
        atomics="gradient",
    ),
    Record(
        "take",
        Small(lambda r: js.take(r, np.arange(len(r)), capacity=r.capacity), lambda s: s, **FLAT),
        Large(partial(js.take, capacity=N), NARROW, ints(B)),
        exact=True,
        atomics="gradient",
    ),
    Record(
        "repeat",
        Small(lambda r: js.repeat(r, 1, capacity=r.capacity), lambda s: s, **FLAT),
        Small(
            lambda r: js.repeat(r, 2, axis=len(r.levels)), lambda s: s.repeat(2, 0), label="evenly"
        ),
        Small(
            lambda r: js.repeat(
                r, (positions(r) + 1) % 3, axis=len(r.levels), capacity=2 * len(r.flat_values)
            ),
            lambda s: s.repeat((np.arange(len(s)) + 1) % 3, 0),
            label="by durations",
        ),
        Large(partial(js.repeat, capacity=N, num_sequences=B), NARROW, ints(B)),
        Large(partial(js.repeat, axis=1, capacity=4 * N), NARROW, IDS, label="by durations"),
        exact=True,
        atomics="gradient",
    ),
    Record(
        "concatenate",
        Small(
            lambda r, other: js.concatenate([other, r], axis=len(r.levels)),
            lambda s, other: np.concatenate([other, s]),
            label="1",
            takes={"other": per_slot(ROW)},
        ),
        Small(
            lambda r: js.take(
                js.concatenate([r, r], axis=0), len(r) + np.arange(len(r)), capacity=r.capacity
            ),
            lambda s: s,
            label="0",
            **FLAT,
        ),
        Large(lambda *rs: js.concatenate(rs, axis=0), NARROW, NARROW, label="0"),
        Large(lambda *rs: js.concatenate(rs, axis=1), NARROW, NARROW, label="1"),
        exact=True,
    ),
    Record(
        "split",
        Small(
            running_halves,
            lambda s: np.concatenate([s[:2].cumsum(0), s[2:].cumsum(0)]),
            jnp.sum,
            label="flatten",
            **FLAT,
        ),
        Large(js.split, NARROW, array(N, dtype="bool")),
    ),
    Record(
        "flatten",
        Large(js.flatten, js.Ragged.unchecked(NARROW, ints(257))),
        tested_by="the record of split",
    ),
    Record(
        "cartesian",
        Small(
            paired,
            lambda s, b: (s[:, None] * b[None, :2]).reshape(len(s) * len(s[:2]), *s.shape[1:]),
            takes={"b": per_slot(ROW)},
        ),
        Large(partial(js.cartesian, capacity=4 * N), *[batch(B, N // 4, 16)] * 2),
        atomics="gradient",
    ),
    Record(
        "reshape",
        Small(lambda r: js.reshape(r, 1), lambda s: s.reshape(-1, 1)),
        Large(partial(js.reshape, width=32), NARROW),
        exact=True,
    ),
]
