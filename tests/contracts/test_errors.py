"""Rule 7: bad input raises with its cause and fix or, when traced, gives a visibly bad result."""

import re
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq as js
from tests.records import SMALL
from tests.support import assert_close, lists, missing, ragged, stack

pytestmark = pytest.mark.usefixtures("unoptimized")

X, GRID = np.arange(5, dtype=np.float32), np.ones((3, 4), np.float32)
R, OTHER = ragged([[1, 2], [3]], [0]), ragged([[1], [2, 3]], [0])
IDS, WIDE = ragged([[0, 1], [2]], [99], np.int32), js.Ragged(np.ones((4, 3)), [0, 2, 3])
NESTED, COMPLEX = js.Ragged(WIDE, [0, 2]), ragged([[1j]], dtype=np.complex64)
GRU, LSTM = (
    js.GRUParams(np.ones((3, 6)), np.ones((2, 6))),
    js.LSTMParams(np.ones((3, 8)), np.ones((2, 8))),
)
TORCH = {"weight_ih_l0": np.ones((6, 3)), "weight_hh_l0": np.ones((6, 2))}
STRIDES = {"dst_strides": [1], "src_strides": [1]}


def huge(*shape):
    return np.broadcast_to(np.int8(0), shape)


def in_jit(fn, *args):
    return lambda: jax.jit(fn)(*args)


def attend(q=(4, 3), k=(2, 3), v=(2, 3), **options):
    return lambda: js.attention(
        *(R.with_values(np.ones((4, *row))) for row in (q, k, v)), **options
    )


VALUE_ERRORS = [
    (attend(k=(3, 3), v=(3, 3)), "The 3 heads of k and v must divide the 4 heads of q"),
    (attend(v=(1, 3)), "k and v must have the same number of heads"),
    (attend(k=(2, 5)), "q and k must have the same number of features"),
    (attend(v=()), "v must be [N, heads, features] or [N, features]"),
    (attend(window=(2, -1)), "window must not be negative, got (2, -1)"),
    (attend(dropout=0.1), "dropout=0.1 needs a random key"),
    (attend(dropout=10), "dropout must be a probability"),
    (attend(key_lengths=9), "key_lengths is 9 for sequence 0, but k has only"),
    (attend(key_lengths=-1), "key_lengths must"),
    (
        attend(key_lengths=np.ones(9, int)),
        "key_lengths must be a scalar or have one entry for each",
    ),
    (attend(q_data=R), "Give both q_data and k_data"),
    (attend(q_data=R, k_data=R), "only read by score_mod"),
    (attend(q_data=R, k_data={"t": R[:, 1:]}, score_mod=max), "k and k_data['t'] must have equal"),
    (lambda: js.update_slice(R, R, 1), "The update of sequence 0 ends at position"),
    (lambda: js.update_slice(R, R[:1], 0), "update must have a sequence for each one of r"),
    (lambda: js.update_slice(R, R[..., None], 0), "update must have elements of shape ()"),
    (attend(scale=[1, 2]), "scale must be a scalar"),
    (lambda: js.attention(WIDE, WIDE[:1], WIDE[:1]), "same number of sequences, got 2 and 1"),
    (
        lambda: js.attention(WIDE, WIDE, js.Ragged(WIDE.values, [0, 1, 3])),
        "k and v must have equal",
    ),
    (lambda: js.attention(WIDE, NESTED, WIDE), "attention does not take nested batches, but k"),
    (lambda: js.knn(WIDE, WIDE[:1], 1), "same number of sequences, got 2 and 1"),
    (lambda: js.knn(WIDE, R, 1), "both have values [N, D], with the same D"),
    (lambda: js.knn(WIDE, WIDE, -1), "k must be at least 0"),
    (lambda: js.knn(WIDE, WIDE, 1, metric="cosine"), "metric must be one of 'euclidean', 'dot'"),
    (lambda: js.knn(NESTED, WIDE, 1), "knn does not take nested batches"),
    (lambda: js.matmul(WIDE, GRID), "For one shared matrix use r @ w"),
    (lambda: js.matmul(WIDE, np.ones((3, 3, 1))), "a matrix for each of the 2 sequences"),
    (lambda: js.gram(WIDE, R), "b must have values [N, features]"),
    (lambda: js.gram(WIDE, js.Ragged(WIDE.values, [0, 1, 3])), "a and b must have equal offsets"),
    (lambda: js.Ragged(X, [1, 3]), "offsets must start at 0, got 1"),
    (lambda: js.Ragged(X, [0, 3, 2, 4]), "never decrease, but go from 3 to 2"),
    (lambda: js.Ragged(X, [0, 6]), "end at 6, past the capacity of 5"),
    (lambda: js.Ragged(X, []), "offsets must have shape [B + 1]"),
    (lambda: js.Ragged(X, [[0, 1]]), "jax.vmap"),
    (lambda: js.Ragged(1.0, [0]), "values must have shape [N, ...]"),
    (lambda: js.Ragged(X, np.array([0, 2**32 + 3])), "4294967299, which does not fit in int32"),
    (lambda: js.Ragged(np.array([1700000000000]), [0, 1]), "values holds 1700000000000"),
    (lambda: js.check(js.Ragged.unchecked(X, np.array([0, 9]))), "past the capacity"),
    (lambda: len(stack([R, R])), "jax.vmap"),
    (lambda: js.sum(stack([R, R])), "transport only"),
    (lambda: R.with_values(X), "5 slots, but the capacity is 4"),
    (lambda: R.map(jnp.sum), "a row for each of the 4 slots"),
    (lambda: R + OTHER, "offset 1 is 2 in one and 1 in the other"),
    (lambda: R + ragged([[1, 2], [3]]), "equal offsets and capacity"),
    (lambda: R - js.mean(R), "use broadcast"),
    (lambda: WIDE * X, "trailing shapes (3,) and (5,)"),
    (lambda: WIDE @ X, "cannot multiply (3,) by (5,)"),
    (lambda: IDS.astype(np.uint8) + 300, "300, which uint8 cannot hold"),
    (lambda: js.from_list([[1, 2]], capacity=1), "capacity is 1, but 2 slots"),
    (lambda: js.from_list([[1], [2]], num_sequences=1), "num_sequences is 1, but 2"),
    (lambda: js.from_list([[[1]]], levels=2, capacity=4), "each of the 2 levels"),
    (lambda: js.from_list([[[1], [2, 3]]]), "pass levels="),
    (lambda: js.from_list([[1], [[2, 3]]]), "Sequence 1 of seqs has trailing shape (2,)"),
    (lambda: js.from_list([1, 2]), "item 0 is the scalar 1"),
    (lambda: js.from_list([[1.5]], dtype=int), "1.5, which int32 cannot hold"),
    (lambda: js.from_list([[2**40]]), "jax_enable_x64"),
    (lambda: js.from_lengths(X, [2, -1, 2]), "lengths must not be negative, got -1"),
    (lambda: js.from_lengths(X, [3, 3]), "lengths add up to 6"),
    (lambda: js.from_lengths(X, [[1]]), "lengths must be 1-D"),
    (lambda: js.from_padded(GRID, [1, 5, 1]), "lengths holds 5, but x has only 4"),
    (lambda: js.from_padded(GRID, [1, 1]), "each of the 2 lengths"),
    (lambda: js.from_padded(GRID, [2, 2, 2], capacity=5), "capacity is 5, but 6"),
    (lambda: js.from_segment_ids(X, [0, 1, 0, 1, 1], 2), "Use group_by"),
    (lambda: js.from_segment_ids(X, [-1, 0, 0, 1, 1], 2, drop=True), "from -1 to 0"),
    (lambda: js.windows(R, 3, start=0, padding="causal"), "Give start or padding, not both"),
    (lambda: R + ragged([[1, 2], [3]], [0, 0]), "with resize"),
    (lambda: js.group_by(X, [0], 2), "keys has 1 entries, but values has 5"),
    (lambda: js.to_padded(R, 1), "truncate=True"),
    (lambda: js.to_padded(WIDE, fill=X), "a row of shape (3,)"),
    (lambda: js.to_padded(IDS, fill=np.nan), "fill holds nan, which int32 cannot hold"),
    (lambda: js.to_padded(NESTED), "to_padded does not take nested"),
    (lambda: js.sequence_mask([-1]), "must not be negative"),
    (lambda: js.pool(R, "median"), "mode must be one of 'sum'"),
    (lambda: js.max(IDS.astype(np.uint8), empty=-1), "empty holds -1, which uint8 cannot hold"),
    (lambda: js.max(IDS, empty=-np.inf), "empty holds -inf"),
    (lambda: js.sum(IDS, empty=0.5), "empty holds 0.5"),
    (lambda: js.mean(R.astype(np.float16), empty=1e6), "float16 cannot hold"),
    (lambda: js.first(R > 0, empty=2), "bool cannot hold"),
    (lambda: js.var(R, ddof=-1), "ddof must be at least 0"),
    (lambda: js.broadcast(X, R), "each of the 2 sequences, got shape (5,)"),
    (lambda: js.associative_scan(jnp.add, (R, OTHER)), "elems[0] and elems[1] must have equal"),
    (lambda: js.embedding_bag(GRID, IDS, mode="mean", weights=R), "mode='sum' only"),
    (lambda: js.embedding_bag(GRID, IDS, weights=OTHER), "ids and weights must have equal"),
    (lambda: js.embedding_bag(GRID, IDS, weights=WIDE), "one number per id"),
    (lambda: js.embedding_bag(GRID, WIDE.astype(int)), "ids must be 1-D"),
    (lambda: js.slice(R, 1, length=1), "sequence 1, past its length of 1. Pass clip=True"),
    (lambda: js.slice(R, -1, length=1, clip=True), "start must not be negative"),
    (lambda: js.slice(R, 0, length=[1]), "length must be a scalar or have one entry"),
    (lambda: js.concatenate([], axis=0), "at least one"),
    (lambda: js.concatenate([R, R], axis=2), "axis 2 is out of range"),
    (lambda: js.concatenate([R, WIDE], axis=0), "rs[1] has 1 levels and trailing shape (3,)"),
    (lambda: js.concatenate([R, R[:1]], axis=1), "rs[1] has 1. To append"),
    (lambda: js.take(R, [0, 0], capacity=3), "capacity is 3, but 4"),
    (lambda: js.take(R, 0), "index must be 1-D"),
    (lambda: js.repeat(R, [2, -1]), "counts must not be negative"),
    (lambda: js.repeat(R, 2, num_sequences=3), "num_sequences is 3, but 4"),
    (lambda: js.repeat(NESTED, 2), "repeat does not take nested"),
    (lambda: js.take_along(R, IDS[:1]), "a sequence for each one of r"),
    (lambda: js.filter(R, [True]), "each of the 4 slots"),
    (lambda: js.filter(R, OTHER > 0), "r and keep must have equal"),
    (lambda: js.reshape(WIDE, 2), "does not divide the 3 numbers of sequence 1"),
    (lambda: js.windows(R, 0), "size must be at least 1"),
    (lambda: js.conv1d(WIDE, np.ones((2, 4, 1))), "kernel [K, D, F], got (4, 3) and (2, 4, 1)"),
    (lambda: js.scatter_add(GRID, IDS, R), "each of the 2 sequences"),
    (lambda: js.scatter_add(GRID, NESTED, NESTED), "scatter_add does not take nested"),
    (lambda: js.as_strided(X, [2, 2], [1]), "strides must have one entry for each axis"),
    (lambda: js.as_strided(X, [-1], [1]), "shape must be at least 0"),
    (lambda: js.crop(GRID, [0], [1, 1]), "each of the 2 axes"),
    (lambda: js.gather(X, [0], axis=1), "axis 1 is out of range"),
    (lambda: js.gather(X, [0], run=0), "run must be at least 1"),
    (lambda: js.gather(X, np.array([2**32 + 1]), fill=0), "does not fit in int32"),
    (lambda: js.spread(X, X, [0, 1]), "src must have shape (2,)"),
    (lambda: js.spread(X, X, [0, 1], [0]), "src_index must have the shape (2,)"),
    (lambda: js.spread(X, X[:1], [0], mode="mul"), "mode must be one of 'set'"),
    (lambda: js.top_k(X, -1), "largest=False"),
    (lambda: js.top_k(R, 1, axis=0), "takes no axis"),
    (lambda: js.top_k(1.0, 1), "x has 0 axes"),
    (lambda: js.kth_value(X, 0), "k must be at least 1"),
    (
        lambda: js.scan(lambda c, x: (c, x), X, R),
        "init must have a leading axis with a row for each of the 2",
    ),
    (lambda: js.scan(lambda c, x: (c, x), X[:1], NESTED), "scan does not take nested"),
    (lambda: js.gru(GRU, R), "values [N, I] or a dense [B, T, I]"),
    (lambda: js.gru(GRU, np.ones((1, 2, 4))), "x must have 3 features"),
    (lambda: js.gru(GRU, WIDE, state=GRID), "[B, H], here (2, 2)"),
    (lambda: js.gru(js.GRUParams(GRID, GRID), WIDE), "params.input_kernel must have shape (3, 9)"),
    (lambda: js.gru_cell(GRU, X, X[:3]), "The state must have shape (2,)"),
    (lambda: js.lstm(LSTM, NESTED), "lstm does not take nested"),
    (lambda: js.rnn([GRU, GRU], WIDE), "layers[1] must have input size 2"),
    (lambda: js.rnn([GRU], WIDE, state=np.ones((2, 2))), "[layers * directions, B, H]"),
    (lambda: js.rnn([], WIDE), "at least one layer"),
    (lambda: js.GRUParams.from_torch(TORCH, layer=1), "no key 'weight_hh_l1'"),
    (lambda: js.GRUParams.from_torch({**TORCH, "bias_ih_l0": np.ones(6)}), "no key 'bias_hh_l0'"),
    (lambda: js.LSTMParams.from_torch(TORCH), "weight_hh_l0 must have shape [8, 2], got [6, 2]"),
    (lambda: js.rnn_from_torch({**TORCH, "weight_hr_l0": GRID}), "proj_size"),
    (lambda: js.rnn_from_torch({**TORCH, "head.weight": GRID}), "'head.weight'"),
    (lambda: js.GRUParams.from_gates([GRID] * 2, [GRID] * 3), "input_kernels must be three"),
    (
        lambda: js.GRUParams.from_gates([GRID] * 3, [GRID] * 3),
        "recurrent_kernels[0] must have shape [3, 3]",
    ),
    (
        lambda: js.GRUParams.from_keras(np.ones((3, 6)), np.ones((2, 6)), np.ones(6)),
        "reset_after=True, must have shape [2, 6]",
    ),
    (
        lambda: js.GRUParams.from_onnx(np.ones((1, 6, 3)), np.ones((1, 6, 2)), direction_index=1),
        "R has 1 directions",
    ),
    (lambda: js.GRUParams.from_flax({"params": {}}), "no key 'iz'"),
]

TYPE_ERRORS = [
    (attend(window=4), "window must be a pair (left, right)"),
    (attend(dropout=0.1, key=0), "needs a random key, got key=0"),
    (attend(score_mod=lambda s, h, i, j: i >= j), "must return a score, got a boolean"),
    (attend(score_mod=lambda s, h, i, j: s * jnp.ones(2)), "score_mod must return one score"),
    (attend(score_mod=lambda s, *_: jax.debug.print("{}", s) or s), "score_mod must be pure"),
    (in_jit(lambda p: attend(dropout=p)(), 0.1), "dropout must be static"),
    (lambda: js.attention(GRID, WIDE, WIDE), "q must be a Ragged"),
    (lambda: js.knn(COMPLEX, COMPLEX, 1), "q must be real"),
    (lambda: js.Ragged(X, [0.0, 2.0]), "offsets must hold integers"),
    (lambda: js.Ragged(["a"], [0, 1]), "values must hold booleans or numbers"),
    (in_jit(lambda r: r[np.array([0])], R), "Use take"),
    (lambda: np.asarray(R), "without the tail, use r.ravel()"),
    (lambda: R + "a", "unsupported operand"),
    (in_jit(lambda r: r[0], R), "Indexing needs concrete offsets"),
    (in_jit(js.to_list, R), "to_list runs on the host"),
    (in_jit(js.to_padded, R), "length= is required"),
    (in_jit(js.sequence_mask, np.int32([1])), "length= is required"),
    (in_jit(lambda r: js.take(r, [0]), R), "capacity= is required"),
    (in_jit(lambda n: js.repeat(R, n, capacity=9), 2), "num_sequences= is required"),
    (in_jit(lambda k: js.top_k(X, k), 1), "k must be a static Python int"),
    (in_jit(lambda fill: js.to_padded(IDS, fill=fill), 0.5), "int32 cannot hold"),
    (lambda: js.top_k(X, 1.0), "k must be an int"),
    *(
        (lambda op=op: op(COMPLEX), "r must be real")
        for op in (js.max, js.sort, js.argmax, js.softmax)
    ),
    (lambda: js.concatenate(R, axis=0), "rs must be a list"),
    (lambda: js.broadcast(R, R), "one level less deep"),
    (lambda: js.embedding_bag(GRID, R), "ids must hold integers"),
    (lambda: js.take_along(R, R), "positions must hold integers"),
    (lambda: js.filter(R, R), "keep must be bool"),
    (lambda: js.scatter_add(GRID[:2], IDS, IDS), "updates has dtype int32 but x has dtype float32"),
    (lambda: js.gather(X, [True]), "index must hold integers"),
    (lambda: js.spread(np.zeros(2, int), [1.7], [0]), "Nothing is cast silently"),
    (lambda: js.paste(X, [1], [0]), "block has dtype int32"),
    (lambda: js.strided_copy(X, [1], [1], **STRIDES), "src has dtype int32"),
    (lambda: js.associative_scan(lambda a, b: (a, b), R), "fn must return what it gets"),
    (lambda: js.scan(lambda c, x: c, X[:2], R), "must return a pair"),
    (lambda: js.scan(lambda c, x: (x, x), np.int32([0, 0]), R), "expected int32[], got float32[]"),
    (lambda: js.gru(LSTM, WIDE), "params must be a GRUParams"),
    (lambda: js.lstm_cell(LSTM, X[:2], X[:3]), "a pair (h, c)"),
    (lambda: js.rnn([(GRU, LSTM)], WIDE), "layers[0] must be a GRUParams"),
    (lambda: js.rnn(GRU, WIDE), "layers must be a list"),
]

INDEX_ERRORS = [
    (lambda: js.from_segment_ids(X, [1, 1, 1, 2, 2], 2), "ids holds 2, out of the range [0, 2)"),
    (lambda: js.group_by(X, [1, 2, 3, 3, 1], 3), "keys holds 3, out of the range [0, 3)"),
    (lambda: js.group_by(X, [0, -1, 0, 0, 0], 2), "pass drop=True"),
    (lambda: R[2], "Index 2 is out of range for 2"),
    (lambda: js.take(R, [-1]), "Negative indices do not wrap"),
    (lambda: js.take_along(R, IDS), "positions holds 2, out of the range [0, 1)"),
    (lambda: js.embedding_bag(GRID[:2], IDS), "ids holds 2"),
    (lambda: js.scatter_add(GRID[:2, :2], IDS, R), "x has 2 columns"),
    (lambda: js.gather(X, [4], run=2), "each run takes 2. Pass fill="),
    (lambda: js.spread(X, X[:1], [5]), "drop=True"),
    (lambda: js.spread(X, X, [0], [5], drop=True), "src_index holds 5"),
    (lambda: js.crop(X, [3], [3]), "Pass fill="),
    (lambda: js.paste(X, X[:2], [-1]), "Pass drop=True"),
    (lambda: js.as_strided(X, [4], [-1], offset=1), "from element -2 to 1"),
    (lambda: js.as_strided(X, [70000], [40000]), "Strides count elements"),
    (lambda: js.strided_copy(X, X, [2], dst_offset=4, **STRIDES), "dst_offset 4"),
]


@pytest.mark.parametrize(
    ("error", "call", "message"),
    [
        pytest.param(error, call, message, id=message)
        for error, cases in [
            (ValueError, VALUE_ERRORS),
            (TypeError, TYPE_ERRORS),
            (IndexError, INDEX_ERRORS),
        ]
        for call, message in cases
    ],
)
def test_the_error_names_its_cause(error, call, message):
    with pytest.raises(error, match=re.escape(message)):
        call()


@pytest.mark.parametrize("op", [op for op in SMALL if op.fn in vars(js).values()], ids=repr)
def test_an_array_is_not_a_batch(op):
    with pytest.raises(TypeError, match=r"r must be a Ragged, got an array of shape \(5,\)"):
        op.fn(X, **op.arguments(R))


@pytest.mark.parametrize(
    "call",
    [
        lambda: js.Ragged(huge(2**31), [0]),
        lambda: js.from_list([[1]], capacity=2**31),
        lambda: js.from_list([huge(2**30)] * 2),
        lambda: js.from_padded(huge(2**16, 2**16), np.zeros(2**16, np.int8)),
        lambda: js.from_segment_ids(X, [0] * 5, 2**31),
        lambda: js.to_padded(R, 2**30),
        lambda: js.repeat(R, [2**30, 0]),
        lambda: js.take(R, [0], capacity=2**31),
        lambda: js.windows(R, 2**30),
        lambda: js.gather(X, [0, 0], run=2**30, fill=0),
        lambda: js.as_strided(X, [2**16, 2**16], [0, 0]),
        lambda: js.as_strided(huge(2**16, 2**16), [1], [1]),
        lambda: js.top_k(huge(2**31), 1),
        lambda: js.batches([], capacity={"x": 2**31}, num_sequences=1),
        lambda: jax.eval_shape(
            lambda x: js.concatenate([js.Ragged(x, [0])] * 2, axis=0), huge(2**30)
        ),
        lambda: jax.eval_shape(lambda x: js.reshape(js.Ragged(x, [0]), 1), huge(2**30, 4)),
    ],
)
def test_sizes_past_int32_are_refused_before_allocating(call):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="allows at most 2147483646"):
            call()
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("fn", "good", "bad"),
    [
        (lambda o: js.Ragged(X, o), [0, 2, 4], [[0, 3, 2], [1, 2, 3], [0, 2, 6]]),
        (
            lambda n: js.from_lengths(X, n),
            [2, 0, 3],
            [[2, -1, 2], [3, 3, 0], [2**31 - 1, 2**31 - 1, 3]],
        ),
        (
            lambda n: js.from_padded(GRID, n, capacity=6),
            [4, 0, 2],
            [[5, 0, 0], [3, 3, 1], [-1, 0, 0]],
        ),
        (lambda i: js.from_segment_ids(X[:3], i, 2), [0, 1, 1], [[1, 0, 1], [0, 1, 2], [-1, 0, 0]]),
        (lambda i: js.from_segment_ids(X[:3], i, 2, drop=True), [1, 7, -1], [[2, 0, 1]]),
        (lambda i: js.group_by(X[:3], i, 2), [1, 1, 0], [[0, 2, 1], [-1, 0, 0]]),
        (lambda x: js.searchsorted(js.from_lengths(x, [3, 1]), IDS), [1, 1, 2, 0], [[3, 1, 2, 0]]),
        (lambda i: js.take(R, i, capacity=3), [1, 0], [[0, 0], [2, 1], [-1, 1]]),
        (lambda n: js.repeat(R, n, capacity=4, num_sequences=3), [1, 2], [[0, 4], [2, 1], [-1, 1]]),
        (lambda n: js.slice(R, n, length=1), [1, 0], [[2, 0], [-1, 0], [2**31 - 1, 0]]),
        (lambda o: js.reshape(js.Ragged(X, o), 2), [0, 2, 4], [[0, 1, 4], [0, 2, 5]]),
        (lambda o: R + js.Ragged(R.values, o), [0, 2, 3], [[0, 1, 3]]),
    ],
)
def test_traced_mistakes_give_an_invalid_batch_that_stays_invalid(fn, good, bad):
    @jax.jit
    def run(x):
        r = fn(x)
        return r, js.is_valid(js.take(js.slice(r, 0, length=0), [0], capacity=99))

    result, still_valid = run(np.int32(good))
    assert js.is_valid(result) & still_valid
    assert lists(result) == lists(fn(good))
    for x in bad:
        result, still_valid = run(np.int32(x))
        assert result.offsets[-1] > result.capacity
        assert not still_valid


def test_traced_reads_and_writes_out_of_range_are_nan():
    @jax.jit
    def run(r, ids):
        return (
            js.to_padded(r, 1),
            js.take_along(r, ids).values,
            js.embedding_bag(X[:2], ids),
            js.embedding_bag(X[:2], ids, mode="max"),
            js.scatter_add(np.zeros((2, 2)), ids, r),
        )

    expected = [
        [[np.nan], [3]],
        [1, 2, np.nan, 0],
        [1, np.nan],
        [1, np.nan],
        [[1, 2], [np.nan, np.nan]],
    ]
    for got, wanted in zip(run(R, IDS), expected, strict=True):
        assert_close(got, wanted)


def test_keys_out_of_range_are_dropped_on_request():
    for run in (js.group_by, jax.jit(js.group_by, static_argnums=2, static_argnames="drop")):
        r = run(X, np.array([1, -1, 2, 0, 7]), 2, drop=True)
        assert (lists(r), r.values.tolist()) == ([[3], [0]], [3, 0, 0, 0, 0])


@pytest.mark.parametrize("dtype", ["int32", "int8", "uint8", "bool"])
def test_a_bad_integer_read_gives_what_jnp_fills_in(dtype):
    @jax.jit
    def run(r, index):
        x, overrun = r.values, js.resize(r, capacity=1)
        return (
            r[:, -1][1],
            js.gather(x, index),
            js.to_padded(r, 1)[0, 0],
            js.take_along(r, jnp.stack([index, index]))[0],
            js.crop(x, [index], [1])[0],
            js.as_strided(x, [], [], offset=index),
            js.max(overrun)[0],
            overrun.values[0],
        )

    for got in run(ragged([[0, 0], []], dtype=dtype), 9):
        assert got == missing(dtype)


def test_a_lookup_by_a_bad_read_is_nan():
    last_token = jax.jit(lambda ids: js.gather(X, ids[:, -1]))
    assert_close(last_token(ragged([[1, 2], []], dtype=np.int32)), [2, np.nan])


@pytest.mark.parametrize(
    "read",
    [
        lambda q, cache: js.attention(q, cache, cache),
        lambda q, cache: js.knn(q, cache, 1).values,
        lambda q, cache: js.knn(q, cache, 1).indices,
        lambda q, cache: js.take_along(cache, q.with_values(np.zeros(3, int))),
        lambda q, cache: js.searchsorted(cache, q),
        lambda q, cache: js.ctc_align(q * np.ones(3), cache[..., 0].astype(int), max_labels=3)[0],
    ],
    ids=["attention", "knn", "knn indices", "take_along", "searchsorted", "ctc_align"],
)
def test_an_overflow_of_the_second_batch_shows_in_the_values(read):
    @jax.jit
    def run(q, cache):
        return read(q, js.concatenate([cache, cache], axis=1, capacity=3)).values

    q = js.from_lengths(np.ones((3, 1), np.float32), [1, 1, 1])
    first, *rest = np.ravel(run(q, q))
    assert first in (0, 1)
    assert_close(rest, [missing(first.dtype)] * 2)


THREE = js.Ragged(np.arange(1, 9, dtype=np.float32)[:, None], [0, 2, 5, 7])
LATER_OPS = [
    jax.jit(lambda r, then=then: js.mean(then(r)))  # Batches of one shape share these programs.
    for then in [
        lambda r: r,
        lambda r: js.reverse(r * 1),
        lambda r: js.top_k(r, 9).values,
        lambda r: js.filter(r, np.ones(r.capacity, bool)),
        lambda r: js.concatenate([r, r], axis=1),
        lambda r: js.take(r, [0, 1, 2], capacity=99),
        lambda r: js.slice(r, 0, length=9, clip=True),
    ]
]


@pytest.mark.parametrize(
    ("fn", "first"),
    [
        (lambda o: js.reshape(js.Ragged(THREE.values, o), 2), 1.5),
        (lambda o: js.reshape(js.Ragged(THREE.values, o + np.int32([0, 0, 0, 1])), 2), 1.5),
        (lambda o: js.slice(THREE, o[:3] % 5 * 2, length=1), 1),
        (lambda o: js.slice(THREE, 0, length=o[:3] % 5 * 2 + 1), 1),
        (lambda o: js.take(THREE, o[:3] % 5 * 2, capacity=20), 1.5),
        (lambda o: js.take(THREE, -(o[:3] % 5), capacity=20), 1.5),
        (lambda o: js.from_lengths(THREE.values, 1 - o[:3] % 5), 1),
        (lambda o: js.from_padded(GRID[..., None], 3 + o[:3] % 5), 1),
        (lambda o: js.repeat(THREE, 1 - o[:3] % 5, capacity=20, num_sequences=3), 1.5),
    ],
)
def test_the_sequence_that_went_wrong_is_nan_after_any_op(fn, first):
    """In each case it is the middle one, and the one before it is still right."""
    bad = jax.jit(fn)(THREE.offsets)
    for then in LATER_OPS:
        means = then(bad)
        assert means[0].mean() == first
        assert np.isnan(means[1]).all()
