"""What a competent user would write without jaxseq. It keeps none of the rules.

A batch is only a pair of arrays here. Half precision is left to accumulate as it will.
"""

import jax
import jax.numpy as jnp
from jax import lax

import jaxseq as js

LONGEST = 256  # What a padded scan is padded to.


def lengths(r):
    return jnp.diff(r.offsets)


def offsets_of(counts):
    return jnp.pad(jnp.cumsum(counts), (1, 0))


def owners(r):
    return jnp.repeat(jnp.arange(len(r)), lengths(r), total_repeat_length=r.capacity)


def column(x, like):
    return x.reshape(-1, *[1] * (like.ndim - 1))


def update_slice(r, update, start):
    slots = (r.offsets[:-1] + start - update.offsets[:-1])[owners(update)]
    return r.values.at[slots + jnp.arange(update.capacity)].set(update.values)


def pooled(how, r, values=None):
    segment = getattr(jax.ops, f"segment_{how}")
    return segment(r.values if values is None else values, owners(r), len(r), True)


def mean(r, values=None):
    total = pooled("sum", r, values)
    return total / column(jnp.maximum(lengths(r), 1), total).astype(total.dtype)


def variance(r):
    return mean(r, (r.values - mean(r)[owners(r)]) ** 2)


def product(r):
    """JAX cannot differentiate `segment_prod`."""
    return running(jnp.multiply, r)[r.offsets[1:] - 1]


def argmax(r, how="max"):
    slots = column(jnp.arange(r.capacity), r.values)
    hits = jnp.where(r.values == pooled(how, r)[owners(r)], slots, r.capacity)
    return pooled("min", r, hits) - column(r.offsets[:-1], hits)


def _exponentials(r):
    ids = owners(r)
    peak = pooled("max", r, lax.stop_gradient(r.values))
    shifted = r.values - peak[ids]
    return ids, peak, shifted, pooled("sum", r, jnp.exp(shifted))


def logsumexp(r):
    _, peak, _, total = _exponentials(r)
    return peak + jnp.log(total)


def softmax(r):
    ids, _, shifted, total = _exponentials(r)
    return jnp.exp(shifted) / total[ids]


def log_softmax(r):
    ids, _, shifted, total = _exponentials(r)
    return shifted - jnp.log(total)[ids]


def cumsum(r):
    running = jnp.cumsum(r.values, 0)
    return running - (running - r.values)[r.offsets[owners(r)]]


def running(combine, r):
    def join(a, b):
        return a[0] | b[0], jnp.where(column(b[0], b[1]), b[1], combine(a[1], b[1]))

    starts = jnp.zeros(r.capacity, bool).at[r.offsets].set(True)
    return lax.associative_scan(join, (starts, r.values))[1]


def sort(r):
    return lax.sort((owners(r), r.values), num_keys=2)[1]


def argsort(r):
    ids = owners(r)
    return lax.sort((ids, r.values, jnp.arange(r.capacity) - r.offsets[ids]), num_keys=2)[2]


def top_k(r, k):
    return sort(r)[r.offsets[1:, None] - jnp.arange(1, k + 1)]


def bag(how, table, ids, weights=None):
    rows = table[ids.values]
    return pooled(how, ids, rows if weights is None else rows * weights.values[:, None])


def padded_mean_bag(table, ids):
    real = ids.values != 0
    total = pooled("sum", ids, table[ids.values] * real[:, None])
    return total / jnp.maximum(pooled("sum", ids, real.astype(table.dtype)), 1)[:, None]


def update_rows(optimizer, table, state, rows, grads):
    rows, places = jnp.unique(rows, size=len(rows), fill_value=len(table), return_inverse=True)
    params, given = jax.tree.map(lambda x: x[rows] if x.ndim else x, (table, state))
    updates, after = optimizer.update(jnp.zeros_like(grads).at[places].add(grads), given, params)
    new = params + updates, after
    return jax.tree.map(lambda x, y: x.at[rows].set(y) if x.ndim else y, (table, state), new)


def reverse(r):
    ids = owners(r)
    return r.values[r.offsets[ids] + r.offsets[ids + 1] - 1 - jnp.arange(r.capacity)]


def pack(x, starts, counts, capacity):
    offsets = offsets_of(counts)
    shift = jnp.repeat(starts - offsets[:-1], counts, total_repeat_length=capacity)
    return js.Ragged.unchecked(x[jnp.arange(capacity) + shift], offsets)


def take(r, index):
    return pack(r.values, r.offsets[index], lengths(r)[index], r.capacity)


def concatenate(a, b, axis):
    starts = jnp.stack([a.offsets[:-1], b.offsets[:-1] + a.capacity], axis).ravel()
    counts = jnp.stack([lengths(a), lengths(b)], axis).ravel()
    joined = pack(jnp.concatenate([a.values, b.values]), starts, counts, a.capacity + b.capacity)
    return js.Ragged.unchecked(joined.values, joined.offsets[:: 1 + axis])


def keep_only(r, keep):
    return r.values[jnp.nonzero(keep, size=r.capacity)], offsets_of(keep)[r.offsets]


def windows(r, size):
    ids, slots = owners(r)[:, None], jnp.arange(r.capacity)[:, None] + jnp.arange(size) - size // 2
    inside = (slots >= r.offsets[ids]) & (slots < r.offsets[ids + 1])
    return jnp.where(inside[..., None], r.values[slots], 0)


def strided_windows(r, size, stride):
    counts = jnp.maximum(lengths(r) - size + stride, 0) // stride
    cuts, capacity = offsets_of(counts), r.capacity // stride
    bases = jnp.repeat(r.offsets[:-1] - cuts[:-1] * stride, counts, total_repeat_length=capacity)
    return r.values[(bases + jnp.arange(capacity) * stride)[:, None] + jnp.arange(size)], cuts


def shift(r):
    is_first = jnp.arange(r.capacity) == r.offsets[owners(r)]
    return jnp.where(is_first[:, None], 0, jnp.roll(r.values, 1, 0))


def split(r, starts):
    begins = starts.at[r.offsets[:-1]].set(True)
    inner = jnp.nonzero(begins, size=r.capacity + 1, fill_value=r.offsets[-1])
    return r.values, inner, offsets_of(begins)[r.offsets]


def unique(r):
    values = sort(r)
    is_new = (values != jnp.roll(values, 1)).at[r.offsets[:-1]].set(True)
    return keep_only(r.with_values(values), is_new)


def quantile(r, q):
    values, place = sort(r), q * (lengths(r) - 1)
    below = r.offsets[:-1] + place.astype(int)
    return values[below] + (values[below + 1] - values[below]) * (place % 1)


def searchsorted(r, x):
    ids = owners(x)
    low, high = r.offsets[ids], r.offsets[ids + 1]
    for _ in range(r.capacity.bit_length()):
        middle = (low + high) // 2
        right = (r.values[middle] < x.values) & (low < high)
        low, high = jnp.where(right, middle + 1, low), jnp.where(right, high, middle)
    return low - r.offsets[ids]


def cartesian(a, b, capacity):
    cuts = offsets_of(lengths(a) * lengths(b))
    ids = jnp.repeat(jnp.arange(len(a)), jnp.diff(cuts), total_repeat_length=capacity)
    i, j = jnp.divmod(jnp.arange(capacity) - cuts[ids], lengths(b)[ids])
    return a.values[a.offsets[ids] + i], b.values[b.offsets[ids] + j], cuts


def to_padded(r, length):
    inside = jnp.arange(length) < lengths(r)[:, None]
    return jnp.where(inside[..., None], r.values[r.offsets[:-1, None] + jnp.arange(length)], 0)


def unpadded(x, r):
    return x[owners(r), jnp.arange(r.capacity) - r.offsets[owners(r)]]


def attention(q, k, v, length, **options):
    padded = (q.values[q.offsets[:-1, None] + jnp.arange(length)] for q in (q, k, v))
    out = jax.nn.dot_product_attention(*padded, key_value_seq_lengths=lengths(k), **options)
    return unpadded(out, q)


def knn(r, k, length):
    x = to_padded(r, length)
    norms = jnp.where(jnp.arange(length) < lengths(r)[:, None], (x * x).sum(2), jnp.inf)
    merits = 2 * x @ x.mT - norms[:, None] - (x * x).sum(2, keepdims=True)
    return [unpadded(found, r) for found in lax.top_k(merits, k)]


def group_by(values, keys, count):
    return values[jnp.argsort(keys)], offsets_of(jnp.bincount(keys, length=count))


def places(shape, strides, offset):
    return offset + sum(i * s for i, s in zip(jnp.indices(shape), strides, strict=True))


def cell(params, state, projected):
    recurrent = state[0] @ params.recurrent_kernel + params.recurrent_bias
    if isinstance(params, js.LSTMParams):
        i, f, g, o = jnp.split(projected + recurrent, 4, -1)
        c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        return jax.nn.sigmoid(o) * jnp.tanh(c), c
    (xz, xr, xn), (hz, hr, hn) = jnp.split(projected, 3, -1), jnp.split(recurrent, 3, -1)
    z = jax.nn.sigmoid(xz + hz)
    return ((1 - z) * jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn) + z * state[0],)


def project(params, x):
    return x @ params.input_kernel + params.input_bias


def padded_scan(step, init, r, before=lambda x: x):
    """`step(state, x) -> state`, where a state is a tuple whose first part is the output."""
    times = jnp.arange(LONGEST)[:, None]

    def masked(state, inputs):
        new = step(state, inputs[0])
        return jax.tree.map(lambda a, b: jnp.where(inputs[1][:, None], a, b), new, state), new[0]

    inputs, ids = before(r.values[r.offsets[:-1] + times]), owners(r)
    state, outputs = lax.scan(masked, init, (inputs, times < lengths(r)))
    return state, outputs[jnp.arange(r.capacity) - r.offsets[ids], ids]


def layer(params, r):
    parts = 2 if isinstance(params, js.LSTMParams) else 1
    init = (jnp.zeros((len(r), params.hidden_size), r.dtype),) * parts
    return padded_scan(lambda s, x: cell(params, s, x), init, r, lambda x: project(params, x))


def bidirectional(pair, r):
    return layer(pair[0], r), layer(pair[1], js.Ragged.unchecked(reverse(r), r.offsets))
