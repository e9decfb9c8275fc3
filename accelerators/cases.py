"""Every public op that computes, at a realistic size."""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import optax

import jaxseq as js


@dataclasses.dataclass(frozen=True)
class Case:
    name: str  # A name in `__all__`, and after a space the variant.
    fn: Callable
    args: tuple
    smooth: bool = True
    recurrent: bool = False
    products: bool = True  # Whether each step of a recurrence holds a matrix product.
    pairs: bool = False

    def __repr__(self):
        return self.name


def case(name, fn, *args, **traits):
    return Case(name, fn, args, **traits)


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def ints(*shape):
    return array(*shape, dtype="int32")


def batch(count, *shape, dtype="float32"):
    return js.Ragged.unchecked(array(*shape, dtype=dtype), ints(count + 1))


def half(tree):
    return jax.tree.map(lambda x: x.update(dtype="bfloat16") if x.dtype == "float32" else x, tree)


def params_of(cls):
    return jax.eval_shape(lambda: cls.init(jax.random.key(0), 128, 256))


B, N = 4096, 2**18
WIDE, NARROW, SCALARS = batch(B, N, 128), batch(B, N, 16), batch(B, 4 * N)
FLAGS, IDS = batch(B, 4 * N, dtype="bool"), batch(B, N, dtype="int32")
TABLE, ROWS, LOGITS, SQUARE = array(100_000, 64), array(N, 64), array(64, 50_000), array(2048, 2048)
TEXT, STATE, INPUT = batch(256, 16384, 128), array(256, 256), array(256, 128)
GRU, LSTM = params_of(js.GRUParams), params_of(js.LSTMParams)


def pooling():
    yield case("sum wide", js.sum, WIDE)
    yield case("sum bf16", js.sum, half(WIDE))
    yield case("sum scalars", js.sum, SCALARS)
    yield case("mean", js.mean, WIDE)
    yield case("pool sqrt", lambda r: js.pool(r, "sqrt"), WIDE)
    yield case("max wide", js.max, WIDE)
    yield case("max bf16", js.max, half(WIDE))
    yield case("min scalars", js.min, SCALARS)
    yield case("first", js.first, WIDE)
    yield case("last", js.last, WIDE)
    yield case("prod", js.prod, SCALARS)
    yield case("logsumexp", js.logsumexp, SCALARS)
    yield case("var", js.var, WIDE)
    yield case("std", js.std, SCALARS)
    yield case("any", js.any, FLAGS, smooth=False)
    yield case("all", js.all, FLAGS, smooth=False)
    yield case("argmax", js.argmax, SCALARS, smooth=False)
    yield case("argmin", js.argmin, WIDE, smooth=False)
    yield case("broadcast", js.broadcast, array(B, 128), IDS)


def bags():
    yield case("embedding_bag", js.embedding_bag, TABLE, IDS)
    yield case("embedding_bag bf16", js.embedding_bag, half(TABLE), IDS)
    yield case("embedding_bag 10M rows", js.embedding_bag, array(10**7, 64), IDS)
    yield case(
        "embedding_bag weighted",
        lambda table, ids, weights: js.embedding_bag(table, ids, weights=ids.with_values(weights)),
        TABLE,
        IDS,
        array(N),
    )
    padded = partial(js.embedding_bag, mode="mean", padding_idx=0)
    yield case("embedding_bag padded", padded, TABLE, IDS)
    largest = partial(js.embedding_bag, mode="max")
    yield case("embedding_bag max", largest, TABLE, IDS)


def large_tables():
    rows, optimizer, ids = 2_000_000, optax.adam(0.01), batch(1024, 20_480, dtype="int32")
    table = array(rows, 32)
    yield case("unique_ids", partial(js.unique_ids, num_rows=rows), ids, smooth=False)
    yield case(
        "update_rows",
        partial(js.update_rows, optimizer),
        table,
        jax.eval_shape(optimizer.init, table),
        ints(ids.capacity),
        array(ids.capacity, 32),
        smooth=False,
    )


def within_sequences():
    def dense(x, w):
        return jnp.tanh(x @ w)

    yield case("map", lambda r, w: js.map(lambda x: dense(x, w), r), WIDE, array(128, 128))
    yield case("Ragged operators", lambda r: r * r + 1, WIDE)
    yield case("softmax", js.softmax, SCALARS)
    yield case("softmax bf16", js.softmax, half(NARROW))
    yield case("log_softmax", js.log_softmax, SCALARS)
    yield case("cumsum", js.cumsum, SCALARS)
    yield case("cumsum wide", js.cumsum, WIDE)
    yield case("associative_scan", partial(js.associative_scan, jnp.maximum), SCALARS)
    yield case("sort", js.sort, SCALARS)
    yield case("argsort", js.argsort, SCALARS, smooth=False)


def ranking():
    for name, x, k in [
        ("f32 k=50", LOGITS, 50),
        ("f32 k=8", LOGITS, 8),
        ("bf16 k=8", half(LOGITS), 8),
        ("int32 k=8", ints(64, 50_000), 8),
        ("k=2 of 64", array(N, 64), 2),
    ]:
        yield case(f"top_k {name}", partial(js.top_k, k=k), x, smooth=x.dtype != "int32")
    smallest = partial(js.top_k, k=8, largest=False)
    yield case("top_k smallest", smallest, LOGITS)
    yield case("top_k ragged", partial(js.top_k, k=10), SCALARS)
    yield case("kth_value", partial(js.kth_value, k=8), LOGITS)
    yield case("kth_value ragged", partial(js.kth_value, k=10), SCALARS)


def rearranging():
    yield case("reverse", js.reverse, NARROW)
    yield case("slice", lambda r, start, n: js.slice(r, start, length=n), NARROW, ints(B), ints(B))
    yield case(
        "update_slice", js.update_slice, NARROW, batch(B, 2 * B, *NARROW.values.shape[1:]), ints(B)
    )
    for axis in (0, 1):
        yield case(
            f"concatenate {axis}",
            lambda *rs, axis=axis: js.concatenate(rs, axis=axis),
            NARROW,
            NARROW,
        )
    yield case("take", partial(js.take, capacity=N), NARROW, ints(B))
    yield case("repeat", partial(js.repeat, capacity=N, num_sequences=B), NARROW, ints(B))
    yield case("take_along", js.take_along, NARROW, IDS)
    yield case("filter", js.filter, NARROW, array(N, dtype="bool"))
    yield case("reshape", partial(js.reshape, width=32), NARROW)
    centred = partial(js.windows, size=5, start=-2)
    yield case("windows", centred, NARROW)
    for taps in (3, 31):
        yield case(f"conv1d K={taps}", js.conv1d, TEXT, array(taps, 128, 128))
    yield case(
        "conv1d stride 2", partial(js.conv1d, stride=2, padding="valid"), TEXT, array(3, 128, 128)
    )
    yield case("conv1d depthwise K=31", partial(js.conv1d, groups=128), TEXT, array(31, 1, 128))
    yield case(
        "scatter_add",
        lambda x, ids, terms: js.scatter_add(x, ids, ids.with_values(terms)),
        array(B, 1000),
        IDS,
        array(N),
    )


def everyday():
    flags = array(N, dtype="bool")
    yield case("where", lambda r: js.where(r > 0, r, 0), NARROW)
    yield case("shift", js.shift, NARROW)
    yield case("Ragged [:, 1:]", lambda r: r[:, 1:], NARROW)
    yield case("Ragged [:, 2]", lambda r: r[:, 2], NARROW)
    yield case("resize", partial(js.resize, capacity=2 * N, num_sequences=2 * B), NARROW)
    yield case("split", js.split, NARROW, flags)
    yield case("flatten", js.flatten, js.Ragged.unchecked(NARROW, ints(257)))
    yield case("unique", js.unique, SCALARS)
    yield case("quantile", partial(js.quantile, q=0.9), SCALARS)
    yield case("median", js.median, SCALARS)
    yield case("searchsorted", js.searchsorted, SCALARS, batch(B, N), smooth=False)
    yield case("cartesian", partial(js.cartesian, capacity=4 * N), *[batch(B, N // 4, 16)] * 2)
    yield case("from_mask", js.from_mask, array(B, 64, 16), array(B, 64, dtype="bool"))
    yield case("allclose", js.allclose, NARROW, NARROW, smooth=False)


def constructors():
    yield case("from_lengths", js.from_lengths, ROWS, ints(B), smooth=False)
    yield case("from_padded", js.from_padded, array(B, 64, 16), ints(B))
    yield case(
        "from_segment_ids",
        partial(js.from_segment_ids, num_sequences=B),
        ROWS,
        ints(N),
        smooth=False,
    )
    grouped = partial(js.group_by, num_sequences=B)
    yield case("group_by", grouped, ROWS, ints(N))
    padded = partial(js.to_padded, length=256)
    yield case("to_padded", padded, NARROW)
    yield case("sequence_mask", partial(js.sequence_mask, length=256), ints(B), smooth=False)
    yield case("is_valid", js.is_valid, IDS, smooth=False)


def dense():
    shape, strides = (1024, 1024), (2048, 1)

    yield case(
        "as_strided", lambda x, at: js.as_strided(x, shape, strides, offset=at), SQUARE, ints()
    )
    yield case(
        "strided_copy",
        lambda dst, src, at: js.strided_copy(
            dst, src, shape, dst_strides=strides, src_strides=strides, dst_offset=at, src_offset=at
        ),
        SQUARE,
        SQUARE,
        ints(),
    )
    yield case("crop", partial(js.crop, shape=shape), SQUARE, ints(2))
    yield case("paste", js.paste, SQUARE, array(*shape), ints(2))
    yield case("gather", js.gather, TABLE, ints(N))
    yield case("gather bf16", js.gather, half(TABLE), ints(N))
    few = array(10**7, 64), array(B, 64)
    for name, args in [
        ("add", (TABLE, ROWS)),
        ("add bf16", half((TABLE, ROWS))),
        ("add scalars", (array(100_000), array(4 * N))),
        ("add 10M rows", few),
        ("add 10M rows bf16", half(few)),
        ("set", (TABLE, ROWS)),
        ("set 10M rows", few),
        ("max", (TABLE, ROWS)),
        ("max bf16", half((TABLE, ROWS))),
        ("max 10M rows bf16", half(few)),
    ]:
        yield case(
            f"spread {name}", partial(js.spread, mode=name.split()[0]), *args, ints(len(args[1]))
        )


def recurrent():
    def elman(w, h, x):
        return jnp.tanh(h @ w + x)

    yield case("gru_cell", js.gru_cell, GRU, STATE, INPUT)
    yield case("lstm_cell", js.lstm_cell, LSTM, (STATE, STATE), INPUT)
    yield case("gru", js.gru, GRU, TEXT, recurrent=True)
    yield case("gru bf16", js.gru, *half((GRU, TEXT)), recurrent=True)
    yield case("lstm", js.lstm, LSTM, TEXT, recurrent=True)
    yield case("rnn", lambda pair, r: js.rnn([pair], r), (GRU, GRU), TEXT, recurrent=True)
    yield case(
        "scan",
        lambda w, h, r: js.scan(lambda h, x: (elman(w, h, x),) * 2, h, r),
        array(128, 128),
        INPUT,
        TEXT,
        recurrent=True,
    )


def alignment():
    def scanned(name, *args, smooth=True, **options):
        fn = partial(getattr(js, name.split()[0]), **options)
        return case(name, fn, *args, smooth=smooth, recurrent=True, products=False)

    logits, labels = batch(32, 4096, 32), batch(32, 1024, dtype="int32")
    emissions, tags, moves = batch(256, 6400, 17), batch(256, 6400, dtype="int32"), array(17, 17)
    yield scanned("ctc_loss", logits, labels, max_labels=60)
    yield scanned("ctc_align", logits, labels, max_labels=60, smooth=False)
    yield case("ctc_decode greedy", js.ctc_decode, logits)
    yield scanned("ctc_decode beam", logits, beam=8, smooth=False)
    yield scanned("crf_log_likelihood", emissions, tags, moves)
    yield scanned("viterbi", emissions, moves, smooth=False)
    yield scanned("edit_distance", tags, tags, smooth=False)


def pairs():
    def attention(name, *qkv, **options):
        return case(f"attention {name}", partial(js.attention, **options), *qkv, pairs=True)

    sentences, documents = batch(256, 7168, 12, 32), batch(16, 8192, 8, 64)
    yield attention("sentences", *[sentences] * 3)
    yield attention("sentences bf16", *[half(sentences)] * 3)
    yield attention("causal", *[documents] * 3, causal=True)
    clouds, groups = batch(32, 32_000, 3), batch(64, 16384, 256)
    yield case("knn", lambda r: js.knn(r, r, 16), clouds, pairs=True)
    yield case("matmul", js.matmul, groups, array(64, 256, 256), pairs=True)
    yield case("gram", js.gram, groups, groups, pairs=True)


def _floats(tree):
    return [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]


def with_gradient(fn, args):
    """`fn` with its pullback, and their arguments. Cotangents are given, so no loss is counted."""

    def both(args, cotangents):
        def of_floats(floats):
            given = dict(zip(map(id, _floats(args)), floats, strict=True))
            return _floats(fn(*jax.tree.map(lambda x: given.get(id(x), x), args)))

        results, pull = jax.vjp(of_floats, _floats(args))
        return results, pull(cotangents)

    return both, (args, _floats(jax.eval_shape(fn, *args)))


FAMILIES = (
    pooling,
    bags,
    large_tables,
    within_sequences,
    ranking,
    rearranging,
    everyday,
    constructors,
    dense,
    recurrent,
    alignment,
    pairs,
)
CASES = [case for family in FAMILIES for case in family()]
