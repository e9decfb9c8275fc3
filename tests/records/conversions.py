"""Get data in and out."""

from functools import partial

import jax.numpy as jnp
import numpy as np

import jaxseq as js
from tests.records.helpers import DENSE, FILL, FLAT, T, pad, pooled
from tests.records.record import Large, Record, Small
from tests.records.shapes import NARROW, ROWS, B, N, array, ints


def regrouped(r):
    flip = np.arange(r.capacity)[::-1]
    return js.group_by(r.values[flip], r.segment_ids[flip], len(r), drop=True)


def masked(r):
    mask = js.sequence_mask(r.lengths, T)[:, ::-1] & (np.arange(T) != T - 2)[None]
    return js.from_mask(js.to_padded(r, T, side="left"), mask)


RECORDS = [
    Record("from_list", host=True),
    Record("to_list", host=True),
    Record(
        "from_lengths",
        Small(
            lambda r: js.last(js.from_lengths(r.values, r.lengths)),
            pooled(lambda s, axis: s[-1], 0),
            **FLAT,
        ),
        Large(js.from_lengths, ROWS, ints(B), smooth=False),
    ),
    Record(
        "from_padded",
        Small(lambda r: js.from_padded(js.to_padded(r, T), r.lengths), lambda s: s, **DENSE),
        Large(js.from_padded, array(B, 64, 16), ints(B)),
        exact=True,
    ),
    Record(
        "from_mask",
        Small(masked, lambda s: s[np.arange(len(s)) != len(s) - 2], **DENSE),
        Large(js.from_mask, array(B, 64, 16), array(B, 64, dtype="bool")),
    ),
    Record(
        "to_padded",
        Small(lambda r, fill: js.to_padded(r, T, fill=fill), pad, takes=FILL, **DENSE),
        Large(partial(js.to_padded, length=256), NARROW),
        exact=True,
    ),
    Record(
        "sequence_mask",
        Small(
            lambda r: js.sequence_mask(r.lengths, T),
            lambda s: np.arange(T) < len(s),
            jnp.any,
            smooth=False,
            **FLAT,
        ),
        Large(partial(js.sequence_mask, length=256), ints(B), smooth=False),
    ),
    Record(
        "from_segment_ids",
        Small(
            lambda r: js.reverse(js.from_segment_ids(r.values, r.segment_ids, len(r), drop=True)),
            lambda s: s[::-1],
            **FLAT,
        ),
        Large(partial(js.from_segment_ids, num_sequences=B), ROWS, ints(N), smooth=False),
    ),
    Record(
        "group_by",
        Small(regrouped, lambda s: s[::-1], **FLAT),
        Large(partial(js.group_by, num_sequences=B), ROWS, ints(N)),
        exact=True,
    ),
    Record("batches", host=True),
    Record("Batch", tested_by="the ops that take or return it"),
    Record("from_arrow", host=True),
    Record("to_arrow", host=True),
    Record("from_awkward", host=True),
    Record("to_awkward", host=True),
    Record("from_torch", host=True),
    Record("to_torch", host=True),
]
