"""Align and decode."""

from functools import partial

import jax.numpy as jnp
import numpy as np

import jaxseq as js
from tests import alignment
from tests.records.helpers import RECURRENT, as_int32, column, matrix, positions
from tests.records.record import Large, Record, Small, weight
from tests.records.shapes import args_of, batch


def classes(r):
    """Three scores in each slot, of which the first is zero."""
    x = matrix(r.values)
    return r.with_values(jnp.concatenate([jnp.zeros_like(x[:, :1]), x[:, :1], x[:, -1:] / 2], 1))


def reference_classes(s):
    return matrix(s)[:, [0, 0, -1]] * np.array([0, 1, 0.5])


def alternating(r):
    return positions(r) % 2 + 1


def on_ctc(op):
    """The labels are 1 and 2, or as many of those as there are slots."""
    return lambda r: op(classes(r), alternating(r)[:, :2], max_labels=2)


def reference_ctc(s, combine=np.logaddexp):
    return alignment.ctc_score(reference_classes(s), [1, 2][: len(s)], combine)


def with_edges(s, start, end):
    scores = reference_classes(s)
    scores[:1] += start
    scores[-1:] += end
    return scores


def reference_crf(s, transitions, start, end):
    scores = with_edges(s, start, end)
    gold = alignment.path_score(scores, np.arange(len(s)) % 2 + 1, transitions)
    return gold - alignment.crf_total(scores, transitions)


def signs(r):
    return column(r) > 0


CRF = {"transitions": weight(3, 3), "start": weight(3), "end": weight(3)}
FRAMES, LABELS = batch(32, 4096, 32), batch(32, 1024, dtype="int32")
EMISSIONS, TAGS, TRANSITIONS = args_of("crf_log_likelihood")
LOOP = {"recurrent": True, "products": False}


RECORDS = [
    Record(
        "ctc_loss",
        Small(on_ctc(js.ctc_loss), lambda s: -reference_ctc(s), **RECURRENT),
        Large(partial(js.ctc_loss, max_labels=60), FRAMES, LABELS, **LOOP),
        atomics="gradient",
    ),
    Record(
        "ctc_align",
        Small(
            lambda r: on_ctc(js.ctc_align)(r).scores,
            lambda s: reference_ctc(s, np.maximum),
            **RECURRENT,
        ),
        Large(partial(js.ctc_align, max_labels=60), FRAMES, LABELS, smooth=False, **LOOP),
        atomics="result",
    ),
    Record(
        "ctc_decode",
        Small(
            lambda r: js.ctc_decode(classes(r), beam=2).scores,
            lambda s: alignment.prefix_search(reference_classes(s), 2)[1],
            **RECURRENT,
        ),
        Large(js.ctc_decode, FRAMES, label="greedy"),
        Large(partial(js.ctc_decode, beam=8), FRAMES, label="beam", smooth=False, **LOOP),
        atomics="result",
    ),
    Record("Decoded", tested_by="the ops that take or return it"),
    Record(
        "crf_log_likelihood",
        Small(
            lambda r, **weights: js.crf_log_likelihood(classes(r), alternating(r), **weights),
            reference_crf,
            takes=CRF,
            **RECURRENT,
        ),
        large=LOOP,
        atomics="result",
    ),
    Record(
        "viterbi",
        Small(
            lambda r, **weights: js.viterbi(classes(r), **weights).scores,
            lambda s, transitions, **edges: alignment.crf_total(
                with_edges(s, **edges), transitions, np.maximum
            ),
            takes=CRF,
            **RECURRENT,
        ),
        Large(js.viterbi, EMISSIONS, TRANSITIONS, smooth=False, **LOOP),
        atomics="result",
    ),
    Record(
        "edit_distance",
        Small(
            lambda r: js.edit_distance(signs(r), js.reverse(signs(r))),
            lambda s: alignment.levenshtein(matrix(s)[:, 0] > 0, matrix(s)[::-1, 0] > 0),
            as_int32,
            smooth=False,
            **RECURRENT,
        ),
        Large(js.edit_distance, TAGS, TAGS, smooth=False, **LOOP),
    ),
]
