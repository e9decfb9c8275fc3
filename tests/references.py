"""Ordering, recurrences, attention and nearest neighbors in plain NumPy."""

import jax.numpy as jnp
import numpy as np

import jaxseq as js


def order(x, descending=False):
    """NumPy's stable argsort along axis 0, where NaN is highest; ties keep their order."""
    x = x.astype(np.float32) if x.dtype == jnp.bfloat16 else x
    if not descending:
        return np.argsort(x, axis=0, kind="stable")
    return (len(x) - 1 - np.argsort(x[::-1], axis=0, kind="stable"))[::-1]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def reference_step(params, state, x):
    """One GRU or LSTM step in float64 NumPy. A state is `(h, c)`; a GRU ignores `c`."""
    (h, c), size = state, params.hidden_size
    W, U = np.float64(params.input_kernel), np.float64(params.recurrent_kernel)
    b, d = (
        np.zeros(W.shape[1]) if a is None else np.float64(a)
        for a in (params.input_bias, params.recurrent_bias)
    )
    if isinstance(params, js.LSTMParams):
        i, f, g, o = np.split(x @ W + b + h @ U + d, 4, -1)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        return sigmoid(o) * np.tanh(c), c
    (xz, xr, xn), (hz, hr, hn) = np.split(x @ W + b, 3, -1), np.split(h @ U + d, 3, -1)
    z, r = sigmoid(xz + hz), sigmoid(xr + hr)
    reset = r * hn if params.reset_after else (r * h) @ U[:, 2 * size :] + d[2 * size :]
    return (1 - z) * np.tanh(xn + reset) + z * h, c


def reference_layer(params, seq, reverse=False, h=None, c=None):
    """The final `h`, and `h` after each element."""
    zeros = np.zeros(params.hidden_size)
    state = tuple(zeros if part is None else part for part in (h, c))
    outputs = np.zeros((len(seq), params.hidden_size))
    for t in reversed(range(len(seq))) if reverse else range(len(seq)):
        state = reference_step(params, state, seq[t])
        outputs[t] = state[0]
    return state[0], outputs


def reference_attention(q, k, v, causal=False, window=(None, None), scale=None, score_mod=None):
    """One sequence's attention in float64, a query and a head at a time."""
    q, k, v = (np.asarray(x, np.float64) for x in (q, k, v))
    out, places = np.zeros((*q.shape[:2], v.shape[2])), np.arange(len(k))
    left, right = (np.inf if side is None else side for side in window)
    for i, head in np.ndindex(q.shape[:2]):
        own, group = i + len(k) - len(q), head // (q.shape[1] // k.shape[1])
        j = places[(places >= own - left) & (places <= own + (0 if causal else right))]
        scores = k[j, group] @ q[i, head] * (q.shape[2] ** -0.5 if scale is None else scale)
        scores = np.asarray(score_mod(scores, head, own, j)) if score_mod else scores
        if (scores != -np.inf).any():
            weights = np.exp(scores - scores.max())
            out[i, head] = weights @ v[j, group] / weights.sum()
    return out


def reference_knn(q, points, k, metric="euclidean", exclude_self=False):
    """One sequence's values and indices, in float64."""
    dot, points = metric == "dot", np.asarray(points, np.float64)
    values, indices = np.full((len(q), k), -np.inf if dot else np.inf), np.full((len(q), k), -1)
    for i, query in enumerate(np.asarray(q, np.float64)):
        merits = (points * query if dot else (points - query) ** 2).sum(1)
        best = [j for j in order(merits, dot) if not (exclude_self and j == i)][:k]
        values[i, : len(best)], indices[i, : len(best)] = merits[best], best
    return values, indices


def reference_linear_attention(q, k, v, log_decay=None, beta=None, state=None, scale=None):
    """One sequence's final state and outputs in float64, a step at a time."""
    q, k = (np.float64(x).repeat(v.shape[1] // x.shape[1], 1) for x in (q, k))
    v, out = np.float64(v), np.zeros(v.shape)
    state = np.zeros((*k.shape[1:], v.shape[2])) if state is None else np.float64(state)
    for t in range(len(v)):
        if log_decay is not None:
            state = np.exp(np.float64(log_decay[t]))[:, None, None] * state
        written = v[t]
        if beta is not None:
            written = np.float64(beta[t])[:, None] * (v[t] - np.einsum("hd,hde->he", k[t], state))
        state = state + k[t][:, :, None] * written[:, None]
        out[t] = np.einsum("hd,hde->he", q[t], state)
    return state, out * (q.shape[2] ** -0.5 if scale is None else scale)
