"""Every public op as a function of one batch, beside a NumPy reference for one sequence.

Each of its other float arguments is declared, so that the tests trace, shard and differentiate it.
Integer arguments are derived from the batch, and dense ops work on its padded form. The rule tests,
the nesting tests and the random tests all run over this.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxseq as js
from tests import alignment
from tests.op import ROW, WIDTH, Op, per_sequence, per_slot, weight
from tests.support import (
    order,
    reference_attention,
    reference_knn,
    reference_layer,
    reference_step,
)

T = 6  # The padded length, and so the longest sequence that the `padded` ops take.


def pooled(fn, default=None):
    return lambda s, empty=default: fn(s, axis=0) if len(s) else np.full(s.shape[1:], empty)


def as_int32(x):
    return x.astype(jnp.int32)


def log_softmax(s):
    return s - np.logaddexp.reduce(s, axis=0, initial=-np.inf)


def sort(s, descending=False):
    return np.take_along_axis(s, order(s, descending), 0)


def pad(s, before=0, after=None, fill=0):
    after = T - len(s) if after is None else after
    return np.concatenate(
        [np.full((before, *s.shape[1:]), fill), s, np.full((after, *s.shape[1:]), fill)]
    )


def windows(s, size, start, fill=0):
    wide = pad(s, -start, size, fill)
    return np.stack([wide[j : j + len(s)] for j in range(size)], 1)


def innermost(r):
    return innermost(r.values) if isinstance(r.values, js.Ragged) else r


def positions(r):
    return r.with_flat_values(innermost(r).positions)


def width(x):
    return int(np.prod(x.shape[1:]))


def matrix(x):
    return x.reshape(len(x), width(x))


def features(r):
    return r.with_flat_values(matrix(r.flat_values))


def cell_weights(cls, prefix=""):
    size = 2 * cls.gates
    shapes = {"w": (WIDTH, size), "u": (2, size), "b": (size,), "d": (size,)}
    return {prefix + name: weight(*shape) for name, shape in shapes.items()}


def cell_params(cls, weights, prefix="", **options):
    return cls(*(weights[prefix + name] for name in "wubd"), **options)


gru_params = functools.partial(cell_params, js.GRUParams)
lstm_params = functools.partial(cell_params, js.LSTMParams)
GRU = {"h": per_sequence(2), **cell_weights(js.GRUParams)}
LSTM = {"h": per_sequence(2), "c": per_sequence(2), **cell_weights(js.LSTMParams)}


def stacked(weights):
    """The directions differ in where they reset, and share their weights."""
    return [(gru_params(weights), gru_params(weights, reset_after=False))]


def last_row(s):
    return matrix(s)[-1] if len(s) else np.zeros(width(s))


def bag(mode):
    """Each slot looks itself up, so the table is the values, and the tail is never read."""

    def run(r):
        ids = r.with_flat_values(np.arange(len(r.flat_values)))
        return js.embedding_bag(r.flat_values, ids, mode=mode)

    return run


def regrouped(r):
    flip = np.arange(r.capacity)[::-1]
    return js.group_by(r.values[flip], r.segment_ids[flip], len(r), drop=True)


def on_padded(fn):
    """Maps a dense op over the padded rows and their lengths. All share the other arguments."""

    def run(r, **weights):
        return jax.vmap(functools.partial(fn, **weights))(js.to_padded(r, T), r.lengths)

    return run


def spread(mode):
    def reference(s, dst):
        out, combine = dst.copy(), {"set": lambda a, b: b, "add": np.add, "max": np.maximum}[mode]
        for to, source in zip([len(s) // 2, 0, 0], pad(s)[:3], strict=True):
            out[to] = combine(out[to], source)
        return out

    run = on_padded(lambda x, n, dst: js.spread(dst, x[:3], jnp.stack([n // 2, 0, 0]), mode=mode))
    return Op(f"spread {mode}", run, reference, takes={"dst": weight(4, ROW)}, **DENSE)


def written(s, at, block):
    out = pad(s, after=2 * T)
    out[at] = block
    return out[:T]


def strided_copy(x, n, block):
    size = width(x)
    options = {"dst_strides": (2 * size, 1), "src_strides": (size, 1), "dst_offset": n // 2 * size}
    return js.strided_copy(x, block, (2, size), **options)


def decayed(s, init, rate):
    out = np.zeros_like(s)
    for t in range(len(s)):
        out[t] = np.tanh(s[t] + (out[t - 1] if t else init) * rate)
    return out


def run_decay(r, init, rate):
    return js.scan(lambda carry, x: (jnp.tanh(x + carry * rate),) * 2, init, r)[1]


def compounded(r, rate):
    """Associative, as `1 + rate * result` is the product of all `1 + rate * x`."""
    return js.associative_scan(lambda a, b: a + b + rate.astype(a.dtype) * a * b, r)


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


def column(r):
    return features(r)[..., 0]


def strided_conv(r, kernel):
    options = {"stride": 2, "dilation": 2, "padding": (2, 1), "groups": width(r.flat_values)}
    return js.conv1d(features(r), kernel, **options)


def reference_strided_conv(s, kernel):
    wide = pad(matrix(s), 2, 1)
    return (wide[:-2] * kernel[0] + wide[2:] * kernel[1])[::2][: 9 * len(s)]


def running_halves(r):
    """Splits each sequence after two slots, scans the pieces, and joins them again."""
    return js.flatten(js.cumsum(js.split(r, r.positions == 2)))


def ranks(r):
    return js.searchsorted(js.sort(column(r)), column(r), side="right")


def masked(r):
    mask = js.sequence_mask(r.lengths, T)[:, ::-1] & (np.arange(T) != T - 2)[None]
    return js.from_mask(js.to_padded(r, T, side="left"), mask)


def paired(r, b):
    heads = js.slice(b, 0, length=2, clip=True)
    first, second = js.cartesian(r, heads, capacity=2 * len(r.flat_values))
    return first * second


def looked_up(r):
    """Slot t of each sequence reads its slot t // 2, through the distinct rows."""
    flat = r.flat_values
    ids = r.with_flat_values(np.arange(len(flat), dtype=np.int32)) - (positions(r) + 1) // 2
    rows, local = js.unique_ids(ids, len(flat))
    return js.gather(js.gather(flat, rows, fill=0), local)


class Squaring:
    """An optimizer with a state for each row, and a count."""

    def __init__(self, rate):
        self.rate = rate

    def update(self, grads, state, params):
        total = state[0] + grads * grads
        return params * total * self.rate, (total, state[1] + 1)


def stepped(x, n, state, grads, rate):
    """The padded sequence is a table, of which one row gets two gradients."""
    rows = jnp.stack([n // 2, T + 0 * n, n // 2])
    return js.update_rows(Squaring(rate), x, (state, 0), rows, grads)[0]


def reference_stepped(s, state, grads, rate):
    out = pad(s)
    out[len(s) // 2] *= 1 + (state[len(s) // 2] + (grads[0] + grads[2]) ** 2) * rate
    return out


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


DENSE = {"nests": False, "padded": True}
FLAT = {"nests": False}
RECURRENT = {"floats": True, "slow": True, **FLAT}
EMPTY, FILL = {"empty": weight(ROW)}, {"fill": weight(ROW)}
CRF = {"transitions": weight(3, 3), "start": weight(3), "end": weight(3)}

OPS = [
    Op("sum", js.sum, pooled(np.sum), jnp.sum, EMPTY),
    Op("mean", js.mean, pooled(np.mean), jnp.mean, EMPTY),
    Op(
        "pool",
        lambda r, empty: js.pool(r, "sqrt", empty=empty),
        pooled(lambda s, axis: s.sum(0) / len(s) ** 0.5),
        jnp.mean,
        EMPTY,
    ),
    Op("max", js.max, pooled(np.max), takes=EMPTY),
    Op("min", js.min, pooled(np.min), takes=EMPTY),
    Op("first", js.first, pooled(lambda s, axis: s[0]), takes=EMPTY),
    Op("last", js.last, pooled(lambda s, axis: s[-1]), takes=EMPTY),
    Op("prod", js.prod, pooled(np.prod), jnp.prod, EMPTY),
    Op("logsumexp", js.logsumexp, pooled(np.logaddexp.reduce), jnp.mean, EMPTY),
    Op("var", js.var, pooled(np.var), jnp.var, EMPTY),
    Op("std", js.std, pooled(np.std), jnp.std, EMPTY),
    Op("any", js.any, lambda s: s.any(0), jnp.any, smooth=False),
    Op("all", js.all, lambda s: s.all(0), jnp.all, smooth=False),
    Op("argmax", js.argmax, pooled(np.argmax, -1), as_int32, smooth=False),
    Op("argmin", js.argmin, pooled(np.argmin, -1), as_int32, smooth=False),
    Op("broadcast", lambda r: js.broadcast(js.last(r), r), lambda s: s[-1:].repeat(len(s), 0)),
    Op("softmax", js.softmax, lambda s: np.exp(log_softmax(s)), jnp.mean),
    Op("log_softmax", js.log_softmax, log_softmax, jnp.mean),
    Op("cumsum", js.cumsum, lambda s: s.cumsum(0), jnp.cumsum),
    Op(
        "cumsum back",
        lambda r: js.cumsum(r, reverse=True, exclusive=True),
        lambda s: pad(s[:0:-1].cumsum(0), 1, 0)[: len(s)][::-1],
        jnp.cumsum,
    ),
    Op("associative_scan", lambda r: js.associative_scan(jnp.multiply, r), lambda s: s.cumprod(0)),
    Op(
        "associative_scan weighted",
        compounded,
        lambda s, rate: ((1 + rate * s).cumprod(0) - 1) / rate,
        takes={"rate": weight(fraction=True)},
        floats=True,
    ),
    Op("sort", js.sort, sort),
    Op(
        "argsort",
        lambda r: js.argsort(r, descending=True),
        lambda s: order(s, True),
        as_int32,
        smooth=False,
    ),
    Op("top_k", lambda r: js.top_k(r, 2).values, lambda s: sort(s, True)[:2]),
    Op(
        "top_k of slots",
        lambda r: js.top_k(features(r), 1, axis=-1).values,
        lambda s: np.sort(matrix(s))[:, -1:],
    ),
    Op(
        "kth_value",
        lambda r, empty: js.kth_value(r, 2, largest=False, empty=empty),
        pooled(lambda s, axis: sort(s)[:2][-1]),
        takes=EMPTY,
    ),
    Op("embedding_bag mean", bag("mean"), pooled(np.mean, 0), jnp.mean),
    Op("embedding_bag max", bag("max"), pooled(np.max, 0)),
    Op(
        "embedding_bag weighted",
        lambda r, table: js.embedding_bag(table, positions(r) % 3, weights=column(r)),
        lambda s, table: matrix(s)[:, 0] @ table[np.arange(len(s)) % 3],
        takes={"table": weight(4, 2)},
        floats=True,
    ),
    Op("reverse", js.reverse, lambda s: s[::-1]),
    Op("slice", lambda r: js.slice(r, 1, length=2, clip=True), lambda s: s[1:3]),
    Op(
        "update_slice",  # It keeps the tail as it is, which `reverse` then clears.
        lambda r, new: js.reverse(js.update_slice(r, js.slice(new, 1, clip=True), 0)),
        lambda s, new: np.concatenate([new[1:], s[-1:]])[::-1],
        takes={"new": per_slot(ROW)},
    ),
    Op(
        "concatenate 1",
        lambda r, other: js.concatenate([other, r], axis=1),
        lambda s, other: np.concatenate([other, s]),
        takes={"other": per_slot(ROW)},
    ),
    Op(
        "concatenate 0",
        lambda r: js.take(
            js.concatenate([r, r], axis=0), len(r) + np.arange(len(r)), capacity=r.capacity
        ),
        lambda s: s,
        **FLAT,
    ),
    Op("take", lambda r: js.take(r, np.arange(len(r)), capacity=r.capacity), lambda s: s, **FLAT),
    Op("repeat", lambda r: js.repeat(r, 1, capacity=r.capacity), lambda s: s, **FLAT),
    Op(
        "take_along",
        lambda r: js.take_along(r, positions(r) // 2),
        lambda s: s[np.arange(len(s)) // 2],
    ),
    Op("filter", lambda r: js.filter(r, positions(r) != 1), lambda s: s[np.arange(len(s)) != 1]),
    Op("reshape", lambda r: js.reshape(r, 1), lambda s: s.reshape(-1, 1)),
    Op(
        "windows",
        lambda r, fill: js.windows(r, 3, start=-1, fill=fill),
        lambda s, fill: windows(s, 3, -1, fill),
        takes=FILL,
    ),
    Op(
        "conv1d",
        lambda r, kernel: js.conv1d(features(r), kernel),
        lambda s, kernel: np.einsum("tkd,kdf->tf", windows(matrix(s), 3, -1), kernel),
        takes={"kernel": weight(3, WIDTH, 2)},
        floats=True,
    ),
    Op(
        "scatter_add",
        lambda r, x: js.scatter_add(x, positions(r) % 2, r),
        lambda s, x: x + np.stack([s[::2].sum(0), s[1::2].sum(0)]),
        takes={"x": per_sequence(2, ROW)},
        floats=True,
        **FLAT,
    ),
    Op(
        "conv1d strided",
        strided_conv,
        reference_strided_conv,
        takes={"kernel": weight(2, 1, WIDTH)},
        floats=True,
    ),
    Op(
        "windows strided",
        lambda r: js.windows(r, 2, stride=2, padding="valid"),
        lambda s: s[: len(s) // 2 * 2].reshape(len(s) // 2, 2, *s.shape[1:]),
    ),
    Op(
        "where",
        lambda r, a: js.where(positions(r) == 1, a, r),
        lambda s, a: np.concatenate([s[:1], np.broadcast_to(a, s[1:2].shape), s[2:]]),
        takes={"a": weight(ROW)},
    ),
    Op(
        "shift",
        lambda r, fill: js.shift(r, -2, fill=fill),
        lambda s, fill: pad(s, 0, 2, fill)[2:],
        takes=FILL,
    ),
    Op("Ragged slice", lambda r: r[:, -2::-2], lambda s: s[-2::-2], **FLAT),
    Op(
        "Ragged item",
        lambda r: js.concatenate([js.from_lengths(js.first(r), [1] * len(r)), r], axis=1)[:, -1],
        pooled(lambda s, axis: s[-1], 0),
        **FLAT,
    ),
    Op("resize", lambda r: js.resize(r, capacity=r.capacity + 5), lambda s: s, **FLAT),
    Op(
        "split flatten",
        running_halves,
        lambda s: np.concatenate([s[:2].cumsum(0), s[2:].cumsum(0)]),
        jnp.cumsum,
        **FLAT,
    ),
    Op("unique", lambda r: js.unique(column(r)), lambda s: np.unique(matrix(s)[:, 0])),
    Op(
        "quantile",
        js.quantile,
        lambda s, q, empty: np.quantile(s, q, 0) if len(s) else empty,
        jnp.mean,
        {"q": weight(fraction=True), **EMPTY},
    ),
    Op(
        "searchsorted",
        ranks,
        lambda s: np.searchsorted(np.sort(matrix(s)[:, 0]), matrix(s)[:, 0], "right"),
        as_int32,
        smooth=False,
    ),
    Op(
        "cartesian",
        paired,
        lambda s, b: (s[:, None] * b[None, :2]).reshape(len(s) * len(s[:2]), *s.shape[1:]),
        takes={"b": per_slot(ROW)},
    ),
    Op("from_mask", masked, lambda s: s[np.arange(len(s)) != len(s) - 2], **DENSE),
    Op("take_along argmax", lambda r: js.take_along(r, js.argmax(r)), pooled(np.max, 0)),
    Op(
        "gather ragged",
        lambda r: js.gather(r.flat_values, r.with_flat_values(np.arange(len(r.flat_values)))),
        lambda s: s,
    ),
    Op("unique_ids", looked_up, lambda s: s[np.arange(len(s)) // 2]),
    Op(
        "update_rows",
        on_padded(stepped),
        reference_stepped,
        takes={"state": weight(T, ROW), "grads": weight(3, ROW), "rate": weight()},
        floats=True,
        **DENSE,
    ),
    Op("ctc_loss", on_ctc(js.ctc_loss), lambda s: -reference_ctc(s), **RECURRENT),
    Op(
        "ctc_align",
        lambda r: on_ctc(js.ctc_align)(r).scores,
        lambda s: reference_ctc(s, np.maximum),
        **RECURRENT,
    ),
    Op(
        "ctc_decode",
        lambda r: js.ctc_decode(classes(r), beam=2).scores,
        lambda s: alignment.prefix_search(reference_classes(s), 2)[1],
        **RECURRENT,
    ),
    Op(
        "crf_log_likelihood",
        lambda r, **weights: js.crf_log_likelihood(classes(r), alternating(r), **weights),
        reference_crf,
        takes=CRF,
        **RECURRENT,
    ),
    Op(
        "viterbi",
        lambda r, **weights: js.viterbi(classes(r), **weights).scores,
        lambda s, transitions, **edges: alignment.crf_total(
            with_edges(s, **edges), transitions, np.maximum
        ),
        takes=CRF,
        **RECURRENT,
    ),
    Op(
        "edit_distance",
        lambda r: js.edit_distance(signs(r), js.reverse(signs(r))),
        lambda s: alignment.levenshtein(matrix(s)[:, 0] > 0, matrix(s)[::-1, 0] > 0),
        as_int32,
        smooth=False,
        **RECURRENT,
    ),
    Op(
        "attention",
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
    Op(
        "attention by time",
        attended_by_time,
        reference_attended_by_time,
        takes={"k": per_slot(1, 1), "q_time": per_slot(), "k_time": per_slot()},
        floats=True,
        **FLAT,
    ),
    Op(
        "knn",
        lambda r, points: js.knn(features(r), points, 1, metric="dot").values,
        lambda s, points: reference_knn(matrix(s), points, 1, metric="dot")[0],
        jnp.mean,
        {"points": per_slot(WIDTH)},
        **FLAT,
    ),
    Op(
        "matmul",
        lambda r, w: js.matmul(features(r), w),
        lambda s, w: matrix(s) @ w,
        takes={"w": per_sequence(WIDTH, 2)},
        floats=True,
        **FLAT,
    ),
    Op(
        "gram",
        lambda r, b: js.gram(features(r), b),
        lambda s, b: matrix(s).T @ b,
        takes={"b": per_slot(3)},
        **FLAT,
    ),
    Op(
        "Ragged map",
        lambda r, gain: r.map(lambda v: jnp.log(1 + v * v) * gain),
        lambda s, gain: np.log(1 + s * s) * gain,
        takes={"gain": weight()},
        floats=True,
    ),
    Op(
        "map",
        lambda r, other: js.map(lambda a, b: {"y": a / (2 + jnp.cos(b))}, r, other)["y"],
        lambda s, other: s / (2 + np.cos(other)),
        takes={"other": per_slot(ROW)},
        floats=True,
    ),
    Op(
        "Ragged divide",
        lambda r, top: top / (r * r + 1),
        lambda s, top: top / (s * s + 1),
        takes={"top": weight(ROW)},
        floats=True,
    ),
    Op(
        "Ragged matmul",
        lambda r, w: features(r) @ w,
        lambda s, w: matrix(s) @ w,
        takes={"w": weight(WIDTH, 2)},
        floats=True,
    ),
    Op(
        "from_lengths",
        lambda r: js.last(js.from_lengths(r.values, r.lengths)),
        pooled(lambda s, axis: s[-1], 0),
        **FLAT,
    ),
    Op(
        "from_segment_ids",
        lambda r: js.reverse(js.from_segment_ids(r.values, r.segment_ids, len(r), drop=True)),
        lambda s: s[::-1],
        **FLAT,
    ),
    Op("group_by", regrouped, lambda s: s[::-1], **FLAT),
    Op("to_padded", lambda r, fill: js.to_padded(r, T, fill=fill), pad, takes=FILL, **DENSE),
    Op(
        "from_padded", lambda r: js.from_padded(js.to_padded(r, T), r.lengths), lambda s: s, **DENSE
    ),
    Op(
        "sequence_mask",
        lambda r: js.sequence_mask(r.lengths, T),
        lambda s: np.arange(T) < len(s),
        jnp.any,
        smooth=False,
        **FLAT,
    ),
    Op(
        "gather",
        on_padded(lambda x, n, fill: js.gather(x, jnp.stack([n - 1, 0]), run=2, fill=fill)),
        lambda s, fill: pad(pad(s), 1, 1, fill)[[len(s), len(s) + 1, 1, 2]],
        takes={"fill": weight()},
        **DENSE,
    ),
    *map(spread, ["set", "add", "max"]),
    Op(
        "crop",
        on_padded(
            lambda x, n, fill: js.crop(
                x, jnp.stack([n - 2, 0][: x.ndim]), (3, *x.shape[1:]), fill=fill
            )
        ),
        lambda s, fill: pad(pad(s), 2, 1, fill)[len(s) : len(s) + 3],
        takes={"fill": weight()},
        **DENSE,
    ),
    Op(
        "paste",
        on_padded(lambda x, n, block: js.paste(x, block, jnp.stack([n, 0][: x.ndim]))),
        lambda s, block: written(s, slice(len(s), len(s) + 2), block),
        takes={"block": weight(2, ROW)},
        **DENSE,
    ),
    Op(
        "as_strided",
        on_padded(lambda x, n: js.as_strided(x, (2, 2), (2, 1), offset=n // 3)),
        lambda s: pad(s).ravel()[len(s) // 3 :][:4].reshape(2, 2),
        **DENSE,
    ),
    Op(
        "strided_copy",
        on_padded(strided_copy),
        lambda s, block: written(s, [len(s) // 2, len(s) // 2 + 2], block),
        takes={"block": weight(2, ROW)},
        **DENSE,
    ),
    Op(
        "top_k dense",
        lambda r: js.top_k(js.to_padded(r, T), 2, axis=1).values,
        lambda s: sort(pad(s), True)[:2],
        **DENSE,
    ),
    Op(
        "gru_cell",
        lambda r, h, **w: js.gru_cell(gru_params(w), h, matrix(js.last(r))),
        lambda s, h, **w: reference_step(gru_params(w), (h, None), last_row(s))[0],
        takes=GRU,
        floats=True,
        **FLAT,
    ),
    Op(
        "lstm_cell",
        lambda r, h, c, **w: js.lstm_cell(lstm_params(w), (h, c), matrix(js.last(r)))[0],
        lambda s, h, c, **w: reference_step(lstm_params(w), (h, c), last_row(s))[0],
        takes=LSTM,
        floats=True,
        **FLAT,
    ),
    Op(
        "scan",
        run_decay,
        decayed,
        takes={"init": per_sequence(ROW), "rate": weight(fraction=True)},
        floats=True,
        **FLAT,
    ),
    Op(
        "gru",
        lambda r, h, **w: js.gru(gru_params(w), features(r), state=h, reverse=True)[1],
        lambda s, h, **w: reference_layer(gru_params(w), matrix(s), True, h)[1],
        takes=GRU,
        **RECURRENT,
    ),
    Op(
        "lstm",
        lambda r, h, c, **w: js.lstm(lstm_params(w), features(r), state=(h, c))[0][0],
        lambda s, h, c, **w: reference_layer(lstm_params(w), matrix(s), h=h, c=c)[0],
        takes=LSTM,
        **RECURRENT,
    ),
    Op(
        "rnn",
        lambda r, h, **w: js.rnn(stacked(w), features(r), state=h.swapaxes(0, 1))[1],
        lambda s, h, **w: np.hstack(
            [reference_layer(p, matrix(s), i, h[i])[1] for i, p in enumerate(stacked(w)[0])]
        ),
        takes=GRU | {"h": per_sequence(2, 2)},
        **RECURRENT,
    ),
]

# They cover a GPU's own kernels, for segment ids and for sorting, and the portable forms that a TPU
# replaces. So these go through every rule on the kernels of every platform.
BASIC = ["sum", "softmax", "cumsum", "slice", "top_k", "embedding_bag mean", "scan"]

HOST = "runs on the host, outside the rules on tracing; see test_batches and test_converters"
EXEMPT = {
    **dict.fromkeys(["from_list", "to_list", "batches"], HOST),
    **dict.fromkeys(
        [f"{way}_{x}" for way in ("from", "to") for x in ("arrow", "awkward", "torch")], HOST
    ),
    **dict.fromkeys(
        ["TopK", "Batch", "Decoded", "GRUParams", "LSTMParams"], "holds data for ops in the table"
    ),
    "rnn_from_torch": "takes weights, not a batch; traced and differentiated in test_golden",
    "is_valid": "reads only offsets; run on every op's output by the rule on invalid input",
    "flatten": "in the table with split",
    "median": "quantile at 0.5; see test_everyday",
    "allclose": "gives one bool for two batches; see test_everyday",
    "check": "returns nothing; see test_container",
}
