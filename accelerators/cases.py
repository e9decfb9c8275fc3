"""Every public op that computes, at a realistic size, with its obvious counterpart."""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jax import lax

import jaxseq as js
from accelerators import obvious, obvious_alignment
from accelerators.obvious import lengths, owners, pooled


@dataclasses.dataclass(frozen=True)
class Case:
    name: str  # A name in `__all__`, and after a space the variant.
    ours: Callable
    theirs: Callable
    args: tuple
    smooth: bool = True
    recurrent: bool = False
    products: bool = True  # Whether each step of a recurrence holds a matrix product.
    pairs: bool = False

    def __repr__(self):
        return self.name


def case(name, ours, theirs, *args, **traits):
    return Case(name, ours, theirs, args, **traits)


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
    yield case("sum wide", js.sum, partial(pooled, "sum"), WIDE)
    yield case("sum bf16", js.sum, partial(pooled, "sum"), half(WIDE))
    yield case("sum scalars", js.sum, partial(pooled, "sum"), SCALARS)
    yield case("mean", js.mean, obvious.mean, WIDE)
    yield case(
        "pool sqrt",
        lambda r: js.pool(r, "sqrt"),
        lambda r: pooled("sum", r) / jnp.sqrt(lengths(r))[:, None],
        WIDE,
    )
    yield case("max wide", js.max, partial(pooled, "max"), WIDE)
    yield case("max bf16", js.max, partial(pooled, "max"), half(WIDE))
    yield case("min scalars", js.min, partial(pooled, "min"), SCALARS)
    yield case("first", js.first, lambda r: r.values[r.offsets[:-1]], WIDE)
    yield case("last", js.last, lambda r: r.values[r.offsets[1:] - 1], WIDE)
    yield case("prod", js.prod, obvious.product, SCALARS)
    yield case("logsumexp", js.logsumexp, obvious.logsumexp, SCALARS)
    yield case("var", js.var, obvious.variance, WIDE)
    yield case("std", js.std, lambda r: jnp.sqrt(obvious.variance(r)), SCALARS)
    yield case("any", js.any, partial(pooled, "max"), FLAGS, smooth=False)
    yield case("all", js.all, partial(pooled, "min"), FLAGS, smooth=False)
    yield case("argmax", js.argmax, obvious.argmax, SCALARS, smooth=False)
    yield case("argmin", js.argmin, partial(obvious.argmax, how="min"), WIDE, smooth=False)
    yield case("broadcast", js.broadcast, lambda x, r: x[owners(r)], array(B, 128), IDS)


def bags():
    plain = partial(obvious.bag, "sum")
    yield case("embedding_bag", js.embedding_bag, plain, TABLE, IDS)
    yield case("embedding_bag bf16", js.embedding_bag, plain, half(TABLE), IDS)
    yield case("embedding_bag 10M rows", js.embedding_bag, plain, array(10**7, 64), IDS)
    yield case(
        "embedding_bag weighted",
        lambda table, ids, weights: js.embedding_bag(table, ids, weights=ids.with_values(weights)),
        lambda table, ids, weights: plain(table, ids, ids.with_values(weights)),
        *(TABLE, IDS, array(N)),
    )
    padded = partial(js.embedding_bag, mode="mean", padding_idx=0)
    yield case("embedding_bag padded", padded, obvious.padded_mean_bag, TABLE, IDS)
    largest = partial(js.embedding_bag, mode="max")
    yield case("embedding_bag max", largest, partial(obvious.bag, "max"), TABLE, IDS)


def large_tables():
    rows, optimizer, ids = 2_000_000, optax.adam(0.01), batch(1024, 20_480, dtype="int32")
    table = array(rows, 32)
    yield case(
        "unique_ids",
        partial(js.unique_ids, num_rows=rows),
        lambda r: jnp.unique(r.values, size=r.capacity, fill_value=rows, return_inverse=True),
        ids,
        smooth=False,
    )
    yield case(
        "update_rows",
        *(partial(fn, optimizer) for fn in (js.update_rows, obvious.update_rows)),
        *(
            table,
            jax.eval_shape(optimizer.init, table),
            ints(ids.capacity),
            array(ids.capacity, 32),
        ),
        smooth=False,
    )


def within_sequences():
    def dense(x, w):
        return jnp.tanh(x @ w)

    yield case(
        "map",
        lambda r, w: js.map(lambda x: dense(x, w), r),
        lambda r, w: dense(r.values, w),
        *(WIDE, array(128, 128)),
    )
    yield case("Ragged operators", lambda r: r * r + 1, lambda r: r.values * r.values + 1, WIDE)
    yield case("softmax", js.softmax, obvious.softmax, SCALARS)
    yield case("softmax bf16", js.softmax, obvious.softmax, half(NARROW))
    yield case("log_softmax", js.log_softmax, obvious.log_softmax, SCALARS)
    yield case("cumsum", js.cumsum, obvious.cumsum, SCALARS)
    yield case("cumsum wide", js.cumsum, obvious.cumsum, WIDE)
    yield case(
        "associative_scan",
        partial(js.associative_scan, jnp.maximum),
        partial(obvious.running, jnp.maximum),
        SCALARS,
    )
    yield case("sort", js.sort, obvious.sort, SCALARS)
    yield case("argsort", js.argsort, obvious.argsort, SCALARS, smooth=False)


def ranking():
    for name, x, k in [
        ("f32 k=50", LOGITS, 50),
        ("f32 k=8", LOGITS, 8),
        ("bf16 k=8", half(LOGITS), 8),
        ("int32 k=8", ints(64, 50_000), 8),
        ("k=2 of 64", array(N, 64), 2),
    ]:
        ours, theirs = partial(js.top_k, k=k), partial(lax.top_k, k=k)
        yield case(f"top_k {name}", ours, theirs, x, smooth=x.dtype != "int32")
    smallest = partial(js.top_k, k=8, largest=False)
    yield case("top_k smallest", smallest, lambda x: lax.top_k(-x, 8), LOGITS)
    yield case("top_k ragged", partial(js.top_k, k=10), partial(obvious.top_k, k=10), SCALARS)
    yield case("kth_value", partial(js.kth_value, k=8), lambda x: lax.top_k(x, 8)[0][:, 7], LOGITS)
    yield case(
        "kth_value ragged",
        partial(js.kth_value, k=10),
        lambda r: obvious.sort(r)[r.offsets[1:] - 10],
        SCALARS,
    )


def rearranging():
    yield case("reverse", js.reverse, obvious.reverse, NARROW)
    yield case(
        "slice",
        lambda r, start, n: js.slice(r, start, length=n),
        lambda r, start, n: obvious.pack(r.values, r.offsets[:-1] + start, n, N),
        *(NARROW, ints(B), ints(B)),
    )
    yield case(
        "update_slice",
        js.update_slice,
        obvious.update_slice,
        *(NARROW, batch(B, 2 * B, *NARROW.values.shape[1:]), ints(B)),
    )
    for axis in (0, 1):
        yield case(
            f"concatenate {axis}",
            lambda *rs, axis=axis: js.concatenate(rs, axis=axis),
            partial(obvious.concatenate, axis=axis),
            *(NARROW, NARROW),
        )
    yield case("take", partial(js.take, capacity=N), obvious.take, NARROW, ints(B))
    yield case(
        "repeat",
        partial(js.repeat, capacity=N, num_sequences=B),
        lambda r, n: obvious.take(r, jnp.repeat(jnp.arange(B), n, total_repeat_length=B)),
        *(NARROW, ints(B)),
    )
    yield case(
        "take_along",
        js.take_along,
        lambda r, places: r.values[r.offsets[owners(places)] + places.values],
        *(NARROW, IDS),
    )
    yield case("filter", js.filter, obvious.keep_only, NARROW, array(N, dtype="bool"))
    yield case(
        "reshape",
        partial(js.reshape, width=32),
        lambda r: (r.values.reshape(-1, 32), r.offsets // 2),
        NARROW,
    )
    centred = partial(js.windows, size=5, start=-2)
    yield case("windows", centred, partial(obvious.windows, size=5), NARROW)
    for taps in (3, 31):
        yield case(
            f"conv1d K={taps}",
            js.conv1d,
            lambda r, kernel: jnp.tensordot(obvious.windows(r, len(kernel)), kernel, 2),
            *(TEXT, array(taps, 128, 128)),
        )
    yield case(
        "conv1d stride 2",
        partial(js.conv1d, stride=2, padding="valid"),
        lambda r, kernel: jnp.tensordot(obvious.strided_windows(r, 3, 2)[0], kernel, 2),
        *(TEXT, array(3, 128, 128)),
    )
    yield case(
        "conv1d depthwise K=31",
        partial(js.conv1d, groups=128),
        lambda r, kernel: (obvious.windows(r, 31) * kernel[:, 0]).sum(1),
        *(TEXT, array(31, 1, 128)),
    )
    yield case(
        "scatter_add",
        lambda x, ids, terms: js.scatter_add(x, ids, ids.with_values(terms)),
        lambda x, ids, terms: x.at[owners(ids), ids.values].add(terms),
        *(array(B, 1000), IDS, array(N)),
    )


def everyday():
    flags = array(N, dtype="bool")
    yield case(
        "where",
        lambda r: js.where(r > 0, r, 0),
        lambda r: jnp.where(r.values > 0, r.values, 0),
        NARROW,
    )
    yield case("shift", js.shift, obvious.shift, NARROW)
    yield case(
        "Ragged [:, 1:]",
        lambda r: r[:, 1:],
        lambda r: obvious.pack(r.values, r.offsets[:-1] + 1, jnp.maximum(lengths(r) - 1, 0), N),
        NARROW,
    )
    yield case("Ragged [:, 2]", lambda r: r[:, 2], lambda r: r.values[r.offsets[:-1] + 2], NARROW)
    yield case(
        "resize",
        partial(js.resize, capacity=2 * N, num_sequences=2 * B),
        lambda r: (jnp.pad(r.values, [(0, N), (0, 0)]), jnp.pad(r.offsets, (0, B), "edge")),
        NARROW,
    )
    yield case("split", js.split, obvious.split, NARROW, flags)
    yield case(
        "flatten",
        js.flatten,
        lambda r: (r.flat_values, r.values.offsets[r.offsets]),
        js.Ragged.unchecked(NARROW, ints(257)),
    )
    yield case("unique", js.unique, obvious.unique, SCALARS)
    yield case("quantile", partial(js.quantile, q=0.9), partial(obvious.quantile, q=0.9), SCALARS)
    yield case("median", js.median, partial(obvious.quantile, q=0.5), SCALARS)
    yield case(
        "searchsorted", js.searchsorted, obvious.searchsorted, SCALARS, batch(B, N), smooth=False
    )
    pairs = (partial(fn, capacity=4 * N) for fn in (js.cartesian, obvious.cartesian))
    yield case("cartesian", *pairs, *[batch(B, N // 4, 16)] * 2)
    yield case(
        "from_mask",
        js.from_mask,
        lambda x, mask: (x[jnp.nonzero(mask, size=N)], obvious.offsets_of(mask.sum(1))),
        *(array(B, 64, 16), array(B, 64, dtype="bool")),
    )
    yield case(
        "allclose",
        js.allclose,
        lambda a, b: jnp.allclose(a.values, b.values) & (a.offsets == b.offsets).all(),
        *(NARROW, NARROW),
        smooth=False,
    )


def constructors():
    yield case(
        "from_lengths",
        js.from_lengths,
        lambda x, n: (x, obvious.offsets_of(n)),
        *(ROWS, ints(B)),
        smooth=False,
    )
    yield case(
        "from_padded",
        js.from_padded,
        lambda x, n: obvious.pack(x.reshape(N, 16), jnp.arange(B) * 64, n, N),
        *(array(B, 64, 16), ints(B)),
    )
    yield case(
        "from_segment_ids",
        partial(js.from_segment_ids, num_sequences=B),
        lambda x, ids: (x, obvious.offsets_of(jnp.bincount(ids, length=B))),
        *(ROWS, ints(N)),
        smooth=False,
    )
    grouped = partial(js.group_by, num_sequences=B)
    yield case("group_by", grouped, partial(obvious.group_by, count=B), ROWS, ints(N))
    padded = partial(js.to_padded, length=256)
    yield case("to_padded", padded, partial(obvious.to_padded, length=256), NARROW)
    yield case(
        "sequence_mask",
        partial(js.sequence_mask, length=256),
        lambda n: jnp.arange(256) < n[:, None],
        ints(B),
        smooth=False,
    )
    yield case(
        "is_valid",
        js.is_valid,
        lambda r: (r.offsets[0] == 0) & (lengths(r) >= 0).all() & (r.offsets[-1] <= N),
        IDS,
        smooth=False,
    )


def dense():
    shape, strides = (1024, 1024), (2048, 1)

    def view(x, offset):
        return x.ravel()[obvious.places(shape, strides, offset)]

    yield case(
        "as_strided",
        lambda x, at: js.as_strided(x, shape, strides, offset=at),
        view,
        SQUARE,
        ints(),
    )
    yield case(
        "strided_copy",
        lambda dst, src, at: js.strided_copy(
            dst, src, shape, dst_strides=strides, src_strides=strides, dst_offset=at, src_offset=at
        ),
        lambda dst, src, at: dst.ravel().at[obvious.places(shape, strides, at)].set(view(src, at)),
        *(SQUARE, SQUARE, ints()),
    )
    yield case(
        "crop",
        partial(js.crop, shape=shape),
        lambda x, start: lax.dynamic_slice(x, list(start), shape),
        *(SQUARE, ints(2)),
    )
    yield case(
        "paste",
        js.paste,
        lambda dst, block, start: lax.dynamic_update_slice(dst, block, list(start)),
        *(SQUARE, array(*shape), ints(2)),
    )
    yield case("gather", js.gather, lambda x, index: x[index], TABLE, ints(N))
    yield case("gather bf16", js.gather, lambda x, index: x[index], half(TABLE), ints(N))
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
        mode = name.split()[0]
        yield case(
            f"spread {name}",
            partial(js.spread, mode=mode),
            lambda dst, src, index, mode=mode: getattr(dst.at[index], mode)(src),
            *(*args, ints(len(args[1]))),
        )


def recurrent():
    def one_step(params, state, x):
        return obvious.cell(params, jax.tree.leaves(state), obvious.project(params, x))

    def elman(w, h, x):
        return jnp.tanh(h @ w + x)

    yield case("gru_cell", js.gru_cell, one_step, GRU, STATE, INPUT)
    yield case("lstm_cell", js.lstm_cell, one_step, LSTM, (STATE, STATE), INPUT)
    yield case("gru", js.gru, obvious.layer, GRU, TEXT, recurrent=True)
    yield case("gru bf16", js.gru, obvious.layer, *half((GRU, TEXT)), recurrent=True)
    yield case("lstm", js.lstm, obvious.layer, LSTM, TEXT, recurrent=True)
    yield case(
        "rnn",
        lambda pair, r: js.rnn([pair], r),
        obvious.bidirectional,
        *((GRU, GRU), TEXT),
        recurrent=True,
    )
    yield case(
        "scan",
        lambda w, h, r: js.scan(lambda h, x: (elman(w, h, x),) * 2, h, r),
        lambda w, h, r: obvious.padded_scan(lambda s, x: (elman(w, s[0], x),), (h,), r),
        *(array(128, 128), INPUT, TEXT),
        recurrent=True,
    )


def alignment():
    def scanned(name, *args, smooth=True, **options):
        ours, theirs = (getattr(module, name.split()[0]) for module in (js, obvious_alignment))
        both = partial(ours, **options), partial(theirs, **options)
        return case(name, *both, *args, smooth=smooth, recurrent=True, products=False)

    logits, labels = batch(32, 4096, 32), batch(32, 1024, dtype="int32")
    emissions, tags, moves = batch(256, 6400, 17), batch(256, 6400, dtype="int32"), array(17, 17)
    yield scanned("ctc_loss", logits, labels, max_labels=60)
    yield scanned("ctc_align", logits, labels, max_labels=60, smooth=False)
    yield case("ctc_decode greedy", js.ctc_decode, obvious_alignment.ctc_greedy, logits)
    yield scanned("ctc_decode beam", logits, beam=8, smooth=False)
    yield scanned("crf_log_likelihood", emissions, tags, moves)
    yield scanned("viterbi", emissions, moves, smooth=False)
    yield scanned("edit_distance", tags, tags, smooth=False)


def pairs():
    """The obvious programs are padded to about the longest of such log-normal lengths."""

    def attention(name, length, *qkv, theirs=None, **options):
        padded = partial(obvious.attention, length=length, **theirs or {})
        return case(f"attention {name}", partial(js.attention, **options), padded, *qkv, pairs=True)

    sentences, documents = batch(256, 7168, 12, 32), batch(16, 8192, 8, 64)
    yield attention("sentences", 256, *[sentences] * 3)
    yield attention("sentences bf16", 256, *[half(sentences)] * 3)
    yield attention("causal", 2048, *[documents] * 3, causal=True, theirs={"is_causal": True})
    clouds, groups = batch(32, 32_000, 3), batch(64, 16384, 256)
    yield case(
        "knn",
        lambda r: js.knn(r, r, 16),
        partial(obvious.knn, k=16, length=4096),
        clouds,
        pairs=True,
    )
    yield case(
        "matmul",
        js.matmul,
        lambda r, w: obvious.unpadded(obvious.to_padded(r, 2048) @ w, r),
        *(groups, array(64, 256, 256)),
        pairs=True,
    )
    yield case(
        "gram",
        js.gram,
        lambda a, b: obvious.to_padded(a, 2048).mT @ obvious.to_padded(b, 2048),
        *(groups, groups),
        pairs=True,
    )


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
