"""Attend and multiply."""

import jax.numpy as jnp
import numpy as np

import jaxseq as js
from tests.records.helpers import FLAT, features, matrix
from tests.records.record import WIDTH, Large, Record, Small, per_sequence, per_slot, weight
from tests.records.shapes import args_of, half
from tests.references import reference_attention, reference_knn


def heads(x):
    return matrix(x)[:, :, None]


def attended(r, k, v, scale, slopes):
    """Each feature is a head, and all share one key head."""

    def score_mod(score, head, i, j):
        return score - (i - j).astype(score.dtype) * jnp.asarray(slopes, score.dtype)[head]

    q = r.with_values(heads(r.values))
    return js.attention(q, k, v, causal=True, scale=scale, score_mod=score_mod)


def reference_attended(s, k, v, scale, slopes):
    options = {"scale": scale, "score_mod": lambda s, head, i, j: s - (i - j) * slopes[head]}
    return reference_attention(heads(s), k, v, causal=True, **options)


def attended_by_time(r, k, q_time, k_time):
    """Half of the keys count, and the logsumexp is added to the result."""
    out, logsumexp = js.attention(
        r.with_values(heads(r.values)),
        k,
        k,
        score_mod=lambda s, h, i, j, tq, tk: s + jnp.sin(tq - 2 * tk),
        key_lengths=(k.lengths + 1) // 2,
        q_data=q_time,
        k_data=k_time,
        return_residual=True,
    )
    return out.with_values(out.values[..., 0] + logsumexp.values.astype(out.dtype))


def reference_attended_by_time(s, k, q_time, k_time):
    half = (len(k) + 1) // 2
    scores = heads(s) * k[:half, 0, 0] + np.sin(q_time[:, None, None] - 2 * k_time[:half])
    total = np.exp(scores).sum(2)
    return np.exp(scores) @ k[:half, 0, 0] / total + np.log(total)


RECORDS = [
    Record(
        "attention",
        Small(
            attended,
            reference_attended,
            takes={
                "k": per_slot(1, 1),
                "v": per_slot(1, 2),
                "scale": weight(fraction=True),
                "slopes": weight(WIDTH, fraction=True),
            },
            floats=True,
            **FLAT,
        ),
        Small(
            attended_by_time,
            reference_attended_by_time,
            label="by time",
            takes={"k": per_slot(1, 1), "q_time": per_slot(), "k_time": per_slot()},
            floats=True,
            **FLAT,
        ),
        Large(
            js.attention, *half(args_of("attention, sentences")), label="sentences bf16", pairs=True
        ),
        large={"pairs": True},
        atomics="gradient",
    ),
    Record(
        "knn",
        Small(
            lambda r, points: js.knn(features(r), points, 1, metric="dot").values,
            lambda s, points: reference_knn(matrix(s), points, 1, metric="dot")[0],
            jnp.mean,
            {"points": per_slot(WIDTH)},
            **FLAT,
        ),
        large={"pairs": True},
        atomics="gradient",
    ),
    Record(
        "matmul",
        Small(
            lambda r, w: js.matmul(features(r), w),
            lambda s, w: matrix(s) @ w,
            takes={"w": per_sequence(WIDTH, 2)},
            floats=True,
            **FLAT,
        ),
        large={"pairs": True},
    ),
    Record(
        "gram",
        Small(
            lambda r, b: js.gram(features(r), b),
            lambda s, b: matrix(s).T @ b,
            takes={"b": per_slot(3)},
            **FLAT,
        ),
        large={"pairs": True},
    ),
]
