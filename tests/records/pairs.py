"""Attend and multiply."""

import jax.numpy as jnp
import numpy as np

import jaxseq as js
from tests.records.helpers import FLAT, RECURRENT, T, features, matrix
from tests.records.record import WIDTH, Large, Record, Small, per_sequence, per_slot, weight
from tests.records.shapes import args_of, half
from tests.references import reference_attention, reference_knn, reference_linear_attention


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


def attended_through_pages(r, k, v):
    """Each sequence's keys go to its own pages of 2, in reverse order, and are read from there."""
    width = T // 2
    first = np.arange(1, len(r) + 1, dtype=np.int32) * width - 1
    paging = {"page_table": first[:, None] - np.arange(width, dtype=np.int32)[None]}
    pools = [jnp.zeros((len(r) * width, 2, *x.shape[2:]), x.dtype) for x in (k, v)]
    pools = js.update_slice(pools, [k, v], 0, **paging)
    q = r.with_values(heads(r.values))
    return js.attention(q, *pools, causal=True, key_lengths=r.lengths, **paging)


def gated(r, q, k, beta, state):
    """Each feature is a value of the one head. The outputs also show the final state."""
    v = r.with_values(matrix(r.values)[:, None])
    state, out = js.linear_attention(q, k, v, log_decay=-beta * beta, beta=beta, state=state)
    return out + js.broadcast(state[:, :, 0].astype(out.dtype), out)


def reference_gated(s, q, k, beta, state):
    state, out = reference_linear_attention(q, k, matrix(s)[:, None], -beta * beta, beta, state)
    return out + state[:, 0]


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
        Small(
            attended_through_pages,
            lambda s, k, v: reference_attention(heads(s), k, v, causal=True),
            label="pages",
            takes={"k": per_slot(1, 1), "v": per_slot(1, 1)},
            padded=True,
            **RECURRENT,
        ),
        Large(
            js.attention, *half(args_of("attention, sentences")), label="sentences bf16", pairs=True
        ),
        large={"pairs": True},
        atomics="gradient",
    ),
    Record(
        "linear_attention",
        Small(
            gated,
            reference_gated,
            takes={
                "q": per_slot(1, 2),
                "k": per_slot(1, 2),
                "beta": per_slot(1),
                "state": per_sequence(1, 2, WIDTH),
            },
            **RECURRENT,
        ),
        large={"counted": True},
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
