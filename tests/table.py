"""Every public op as a function of one batch, beside a NumPy reference for one sequence.

Other arguments are derived from the batch, so that they are traced whenever it is. Dense ops
work on its padded form. The rule tests, the nesting tests and the random tests all run over this.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxseq as js
from tests import alignment
from tests.support import (
    normal,
    order,
    reference_attention,
    reference_knn,
    reference_layer,
    reference_step,
)

T = 6  # The padded length, and so the longest sequence that the `padded` ops take.


@dataclasses.dataclass(frozen=True)
class Op:
    name: str  # A name in `__all__`, and after a space the variant.
    fn: Callable
    reference: Callable
    dtype: Callable = lambda x: x  # The `jnp` function whose result dtype it has.
    floats: bool = False  # Makes sense for floats only.
    smooth: bool = True
    nests: bool = True
    padded: bool = False
    single: bool = True  # One call, and so one compilation when eager.
    slow: bool = False

    def __repr__(self):
        return self.name


def pooled(fn, empty=0):
    return lambda s: fn(s, axis=0) if len(s) else np.full(s.shape[1:], empty)


def as_int32(x):
    return x.astype(jnp.int32)


def log_softmax(s):
    return s - np.logaddexp.reduce(s, axis=0, initial=-np.inf)


def sort(s, descending=False):
    return np.take_along_axis(s, order(s, descending), 0)


def pad(s, before=0, after=None):
    return np.pad(s, [(before, T - len(s) if after is None else after)] + [(0, 0)] * (s.ndim - 1))


def windows(s, size, start):
    wide = pad(s, -start, size)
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


def weights(*shape, like=None):
    x = normal(*shape, seed=5) / 2
    return x if like is None else x.astype(like.dtype)


def cell_params(cls, x, inputs=None, **options):
    size, dtype = 2 * cls.gates, x.dtype if isinstance(x, jax.Array) else np.float32
    shapes = [(inputs or width(x), size), (2, size), (size,), (size,)]
    return cls(
        *((normal(*shape, seed=i) / 2).astype(dtype) for i, shape in enumerate(shapes)), **options
    )


def gru_params(x, **options):
    return cell_params(js.GRUParams, x, **options)


def lstm_params(x):
    return cell_params(js.LSTMParams, x)


def stacked(x):
    return [(gru_params(x), gru_params(x, reset_after=False))]


def one_step(cell, params):
    def run(r):
        x = matrix(js.last(r))
        h = jnp.full((len(r), 2), 0.5, r.dtype)
        return cell(params(r.values), h, x)

    def reference(s):
        x = matrix(s)[-1] if len(s) else np.zeros(width(s))
        return reference_step(params(s), (np.full(2, 0.5), np.full(2, 0.5)), x)[0]

    return run, reference


def bag(mode, weighted=False):
    """Each slot looks itself up, so the table is the values, and the tail is never read."""

    def run(r):
        ids = r.with_flat_values(np.arange(len(r.flat_values)))
        factors = (
            ids.with_flat_values(np.full(len(r.flat_values), 2, r.dtype)) if weighted else None
        )
        return js.embedding_bag(r.flat_values, ids, mode=mode, weights=factors)

    return run


def regrouped(r):
    flip = np.arange(r.capacity)[::-1]
    return js.group_by(r.values[flip], r.segment_ids[flip], len(r))


def scattered(r):
    zeros = jnp.zeros((len(r), 2, *r.values.shape[1:]), r.dtype)
    return js.scatter_add(zeros, positions(r) % 2, r)


def on_padded(fn):
    """Maps a dense op over the padded rows and their lengths."""
    return lambda r: jax.vmap(fn)(js.to_padded(r, T), r.lengths)


def spread(mode):
    def reference(s):
        out, combine = pad(s), {"set": lambda a, b: b, "add": np.add, "max": np.maximum}[mode]
        for to, source in zip([len(s) // 2, 0, 0], pad(s)[:3], strict=True):
            out[to] = combine(out[to], source)
        return out

    run = on_padded(lambda x, n: js.spread(x, x[:3], [n // 2, 0, 0], mode=mode))
    return Op(f"spread {mode}", run, reference, **DENSE)


def written(s, at, block):
    out = pad(s, after=2 * T)
    out[at] = block
    return out[:T]


def strided_copy(x, n):
    size = width(x)
    options = {"dst_strides": (2 * size, 1), "src_strides": (size, 1), "dst_offset": n // 2 * size}
    return js.strided_copy(x, x, (2, size), **options)


def decayed(s):
    out = np.zeros_like(s)
    for t in range(len(s)):
        out[t] = np.tanh(s[t] + (out[t - 1] if t else 0) / 2)
    return out


def run_decay(r):
    init = jnp.zeros((len(r), *r.values.shape[1:]), r.dtype)
    return js.scan(decay, init, r)[1]


def decay(carry, x):
    return (jnp.tanh(x + carry / 2),) * 2


def squash(v):
    return jnp.log(1 + v * v)


def heads(x):
    return matrix(x)[:, :, None]


def attended(r):
    """Each feature is a head, and all share one key head."""
    q = r.with_values(heads(r.values))
    k = q.with_values(q.values[:, :1])
    return js.attention(q, k, k, causal=True, score_mod=lambda s, h, i, j: biased(s, i - j))


def biased(score, distance):
    return score - distance.astype(score.dtype) / 4


def reference_attended(s):
    q = heads(s)
    options = {"causal": True, "score_mod": lambda s, h, i, j: biased(s, i - j)}
    return reference_attention(q, q[:, :1], q[:, :1], **options)


def nearest(r):
    """Against the same points in reverse, so that both operands get a gradient."""
    return js.knn(features(r), js.reverse(features(r)), 1, metric="dot").values


def own_matrices(r):
    last = matrix(js.last(r))
    return js.matmul(features(r), last[:, :, None] * weights(1, 1, 2, like=r))


def column(r):
    return features(r)[..., 0]


def strided_conv(r):
    size = width(r.flat_values)
    options = {"stride": 2, "dilation": 2, "padding": (2, 1), "groups": size}
    return js.conv1d(features(r), weights(2, 1, size, like=r), **options)


def reference_strided_conv(s):
    wide, kernel = pad(matrix(s), 2, 1), weights(2, 1, width(s))
    return (wide[:-2] * kernel[0] + wide[2:] * kernel[1])[::2][: 9 * len(s)]


def running_halves(r):
    """Splits each sequence after two slots, scans the pieces, and joins them again."""
    return js.flatten(js.cumsum(js.split(r, r.positions == 2)))


def ranks(r):
    return js.searchsorted(js.sort(column(r)), column(r), side="right")


def masked(r):
    mask = js.sequence_mask(r.lengths, T)[:, ::-1] & (np.arange(T) != T - 2)[None]
    return js.from_mask(js.to_padded(r, T, side="left"), mask)


def paired(r):
    heads = js.slice(r, 0, length=2, clip=True)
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

    def update(self, grads, state, params):
        total = state[0] + grads * grads
        return params * total / 4, (total, state[1] + 1)


def stepped(r):
    """The padded sequence is a table, of which one row gets two gradients."""

    def step(x, n):
        rows = jnp.stack([n // 2, T + 0 * n, n // 2])
        return js.update_rows(Squaring(), x, (jnp.ones_like(x), 0), rows, x[:3])[0]

    return on_padded(step)(r)


def reference_stepped(s):
    out = pad(s)
    out[len(s) // 2] *= 1 + (1 + (out[0] + out[2]) ** 2) / 4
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


def reference_crf(s):
    scores, moves = reference_classes(s), weights(3, 3)
    gold = alignment.path_score(scores, np.arange(len(s)) % 2 + 1, moves)
    return gold - alignment.crf_total(scores, moves)


def signs(r):
    return column(r) > 0


DENSE = {"nests": False, "padded": True, "single": False}
FLAT = {"nests": False, "single": False}
RECURRENT = {"floats": True, "slow": True, **FLAT}

OPS = [
    Op("sum", js.sum, pooled(np.sum), jnp.sum),
    Op("mean", js.mean, pooled(np.mean), jnp.mean),
    Op("pool", lambda r: js.pool(r, "sqrt"), lambda s: s.sum(0) / max(len(s), 1) ** 0.5, jnp.mean),
    Op("max", js.max, pooled(np.max)),
    Op("min", js.min, pooled(np.min)),
    Op("first", js.first, pooled(lambda s, axis: s[0])),
    Op("last", js.last, pooled(lambda s, axis: s[-1])),
    Op("prod", js.prod, pooled(np.prod, 1), jnp.prod),
    Op("logsumexp", lambda r: js.logsumexp(r, empty=0), pooled(np.logaddexp.reduce), jnp.mean),
    Op("var", js.var, pooled(np.var), jnp.var),
    Op("std", js.std, pooled(np.std), jnp.std),
    Op("any", js.any, lambda s: s.any(0), jnp.any, smooth=False),
    Op("all", js.all, lambda s: s.all(0), jnp.all, smooth=False),
    Op("argmax", js.argmax, pooled(np.argmax, -1), as_int32, smooth=False),
    Op("argmin", js.argmin, pooled(np.argmin, -1), as_int32, smooth=False),
    Op(
        "broadcast",
        lambda r: js.broadcast(js.last(r), r),
        lambda s: s[-1:].repeat(len(s), 0),
        single=False,
    ),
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
        lambda r: js.kth_value(r, 2, largest=False),
        pooled(lambda s, axis: sort(s)[:2][-1]),
    ),
    Op("embedding_bag mean", bag("mean"), pooled(np.mean), jnp.mean),
    Op("embedding_bag max", bag("max"), pooled(np.max)),
    Op("embedding_bag weighted", bag("sum", True), lambda s: 2 * s.sum(0), floats=True),
    Op("reverse", js.reverse, lambda s: s[::-1]),
    Op("slice", lambda r: js.slice(r, 1, length=2, clip=True), lambda s: s[1:3]),
    Op("concatenate 1", lambda r: js.concatenate([r, r], axis=1), lambda s: np.concatenate([s, s])),
    Op(
        "concatenate 0",
        lambda r: js.take(
            js.concatenate([r, r], axis=0), len(r) + np.arange(len(r)), capacity=r.capacity
        ),
        lambda s: s,
        **FLAT,
    ),
    Op(
        "take",
        lambda r: js.take(r, np.arange(len(r)), capacity=r.capacity),
        lambda s: s,
        nests=False,
    ),
    Op("repeat", lambda r: js.repeat(r, 1, capacity=r.capacity), lambda s: s, nests=False),
    Op(
        "take_along",
        lambda r: js.take_along(r, positions(r) // 2),
        lambda s: s[np.arange(len(s)) // 2],
        single=False,
    ),
    Op(
        "filter",
        lambda r: js.filter(r, positions(r) != 1),
        lambda s: s[np.arange(len(s)) != 1],
        single=False,
    ),
    Op("reshape", lambda r: js.reshape(r, 1), lambda s: s.reshape(-1, 1)),
    Op("windows", lambda r: js.windows(r, 3, start=-1), lambda s: windows(s, 3, -1)),
    Op(
        "conv1d",
        lambda r: js.conv1d(features(r), weights(3, width(r.flat_values), 2, like=r)),
        lambda s: np.einsum("tkd,kdf->tf", windows(matrix(s), 3, -1), weights(3, width(s), 2)),
        floats=True,
    ),
    Op(
        "scatter_add",
        scattered,
        lambda s: np.stack([s[::2].sum(0), s[1::2].sum(0)]),
        floats=True,
        **FLAT,
    ),
    Op("conv1d strided", strided_conv, reference_strided_conv, floats=True, single=False),
    Op(
        "windows strided",
        lambda r: js.windows(r, 2, stride=2, padding="valid"),
        lambda s: s[: len(s) // 2 * 2].reshape(len(s) // 2, 2, *s.shape[1:]),
    ),
    Op(
        "where",
        lambda r: js.where(positions(r) == 1, np.ones((), r.dtype), r),
        lambda s: np.concatenate([s[:1], np.ones_like(s[1:2]), s[2:]]),
        single=False,
    ),
    Op("shift", lambda r: js.shift(r, -2), lambda s: pad(s, 0, 2)[2:]),
    Op("Ragged slice", lambda r: r[:, -2::-2], lambda s: s[-2::-2], nests=False),
    Op(
        "Ragged item",
        lambda r: js.concatenate([js.from_lengths(js.first(r), [1] * len(r)), r], axis=1)[:, -1],
        pooled(lambda s, axis: s[-1]),
        **FLAT,
    ),
    Op("resize", lambda r: js.resize(r, capacity=r.capacity + 5), lambda s: s, nests=False),
    Op(
        "split flatten",
        running_halves,
        lambda s: np.concatenate([s[:2].cumsum(0), s[2:].cumsum(0)]),
        jnp.cumsum,
        **FLAT,
    ),
    Op(
        "unique", lambda r: js.unique(column(r)), lambda s: np.unique(matrix(s)[:, 0]), single=False
    ),
    Op(
        "quantile",
        lambda r: js.quantile(r, 0.3),
        pooled(lambda s, axis: np.quantile(s, 0.3, axis)),
        jnp.mean,
    ),
    Op(
        "searchsorted",
        ranks,
        lambda s: np.searchsorted(np.sort(matrix(s)[:, 0]), matrix(s)[:, 0], "right"),
        as_int32,
        smooth=False,
        single=False,
    ),
    Op(
        "cartesian",
        paired,
        lambda s: (s[:, None] * s[None, :2]).reshape(len(s) * len(s[:2]), *s.shape[1:]),
        single=False,
    ),
    Op("from_mask", masked, lambda s: s[np.arange(len(s)) != len(s) - 2], **DENSE),
    Op(
        "take_along argmax",
        lambda r: js.take_along(r, js.argmax(r)),
        pooled(np.max),
        single=False,
    ),
    Op(
        "gather ragged",
        lambda r: js.gather(r.flat_values, r.with_flat_values(np.arange(len(r.flat_values)))),
        lambda s: s,
    ),
    Op("unique_ids", looked_up, lambda s: s[np.arange(len(s)) // 2], single=False),
    Op("update_rows", stepped, reference_stepped, floats=True, **DENSE),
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
        lambda r: js.crf_log_likelihood(classes(r), alternating(r), weights(3, 3, like=r)),
        reference_crf,
        **RECURRENT,
    ),
    Op(
        "viterbi",
        lambda r: js.viterbi(classes(r), weights(3, 3, like=r)).scores,
        lambda s: alignment.crf_total(reference_classes(s), weights(3, 3), np.maximum),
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
    Op("attention", attended, reference_attended, floats=True, **FLAT),
    Op(
        "knn",
        nearest,
        lambda s: reference_knn(matrix(s), matrix(s)[::-1], 1, metric="dot")[0],
        jnp.mean,
        **FLAT,
    ),
    Op(
        "matmul",
        own_matrices,
        lambda s: matrix(s) @ (matrix(s)[-1:].sum(0)[:, None] * weights(1, 2)),
        floats=True,
        **FLAT,
    ),
    Op("gram", lambda r: js.gram(features(r)), lambda s: matrix(s).T @ matrix(s), **FLAT),
    Op("Ragged map", lambda r: r.map(squash), lambda s: np.log(1 + s * s), floats=True),
    Op(
        "map",
        lambda r: js.map(lambda a, b: {"y": a / (2 + jnp.cos(b))}, r, r)["y"],
        lambda s: s / (2 + np.cos(s)),
        floats=True,
    ),
    Op(
        "Ragged divide",
        lambda r: 1 / (r * r + 1),
        lambda s: 1 / (s * s + 1),
        floats=True,
        single=False,
    ),
    Op(
        "Ragged matmul",
        lambda r: features(r) @ weights(width(r.flat_values), 2, like=r),
        lambda s: matrix(s) @ weights(width(s), 2),
        floats=True,
    ),
    Op(
        "from_lengths",
        lambda r: js.last(js.from_lengths(r.values, r.lengths)),
        pooled(lambda s, axis: s[-1]),
        **FLAT,
    ),
    Op(
        "from_segment_ids",
        lambda r: js.reverse(js.from_segment_ids(r.values, r.segment_ids, len(r))),
        lambda s: s[::-1],
        **FLAT,
    ),
    Op("group_by", regrouped, lambda s: s[::-1], **FLAT),
    Op("to_padded", lambda r: js.to_padded(r, T), pad, nests=False, padded=True),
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
        on_padded(lambda x, n: js.gather(x, [n - 1, 0], run=2, fill=0)),
        lambda s: pad(s, 1, T)[[len(s), len(s) + 1, 1, 2]],
        **DENSE,
    ),
    *map(spread, ["set", "add", "max"]),
    Op(
        "crop",
        on_padded(lambda x, n: js.crop(x, [n - 2, 0][: x.ndim], (3, *x.shape[1:]), fill=0)),
        lambda s: pad(s, 2, T)[len(s) : len(s) + 3],
        **DENSE,
    ),
    Op(
        "paste",
        on_padded(lambda x, n: js.paste(x, x[:2], [n, 0][: x.ndim])),
        lambda s: written(s, slice(len(s), len(s) + 2), pad(s)[:2]),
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
        lambda s: written(s, [len(s) // 2, len(s) // 2 + 2], pad(s)[:2]),
        **DENSE,
    ),
    Op(
        "top_k dense",
        lambda r: js.top_k(js.to_padded(r, T), 2, axis=1).values,
        lambda s: sort(pad(s), True)[:2],
        **DENSE,
    ),
    Op("gru_cell", *one_step(js.gru_cell, gru_params), floats=True, **FLAT),
    Op(
        "lstm_cell",
        *one_step(lambda p, h, x: js.lstm_cell(p, (h, h), x)[0], lstm_params),
        floats=True,
        **FLAT,
    ),
    Op("scan", run_decay, decayed, floats=True, **FLAT),
    Op(
        "gru",
        lambda r: js.gru(gru_params(r.values), features(r), reverse=True)[1],
        lambda s: reference_layer(gru_params(s), matrix(s), True)[1],
        **RECURRENT,
    ),
    Op(
        "lstm",
        lambda r: js.lstm(lstm_params(r.values), features(r))[0][0],
        lambda s: reference_layer(lstm_params(s), matrix(s))[0],
        **RECURRENT,
    ),
    Op(
        "rnn",
        lambda r: js.rnn(stacked(r.values), features(r))[1],
        lambda s: np.hstack(
            [reference_layer(p, matrix(s), i)[1] for i, p in enumerate(stacked(s)[0])]
        ),
        **RECURRENT,
    ),
]

# They cover a GPU's own kernels, for segment ids and for sorting, and the portable forms that a TPU
# replaces. `make test` leaves none of their rules to `make test-exhaustive`.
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
