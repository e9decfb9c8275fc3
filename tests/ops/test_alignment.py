"""CTC, the CRF and the edit distance."""

import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxseq as js
from jaxseq._base.tracing import loops
from jaxseq._base.tracing.platform import force
from jaxseq._kernels.alignment import edit_distance
from tests import alignment
from tests.support import assert_close, gradient, kernels_of, lists, normal, random_batch, rows

pytestmark = pytest.mark.usefixtures("unoptimized")

FRAMES = [5, 0, 1, 2, 3, 0, 4, 1, 5]
LABELS = [[1, 2, 1], [], [2], [1, 1], [1, 1], [2], [], [1, 2], [2, 2, 2]]
POSSIBLE = np.array([1, 1, 1, 0, 1, 0, 1, 0, 1], bool)
LOGITS = random_batch(FRAMES, (3,))


@pytest.mark.parametrize("blank", [0, 2])
def test_ctc_against_all_paths(blank, platform):
    labels = [[(x + blank) % 3 for x in seq] for seq in LABELS]
    paths = [alignment.ctc_paths(seq, blank) for seq in rows(LOGITS)]
    own = [
        found.get(tuple(seq), {(blank,) * n: -np.inf})
        for found, seq, n in zip(paths, labels, FRAMES, strict=True)
    ]
    losses = [-np.logaddexp.reduce(list(scores.values())) for scores in own]
    assert_close(js.ctc_loss(LOGITS, js.from_list(labels), blank=blank), losses)
    aligned = js.ctc_align(LOGITS, js.from_list(labels), blank=blank)
    assert lists(aligned.labels) == [list(max(scores, key=scores.get)) for scores in own]
    assert_close(aligned.scores, [max(scores.values()) for scores in own])

    totals = [
        {k: np.logaddexp.reduce(list(x.values())) for k, x in found.items()} for found in paths
    ]
    decoded = js.ctc_decode(LOGITS, blank=blank, beam=64)
    assert lists(decoded.labels) == [list(max(scores, key=scores.get)) for scores in totals]
    assert_close(decoded.scores, [max(scores.values()) for scores in totals])
    greedy, logs = js.ctc_decode(LOGITS, blank=blank), map(alignment.log_softmax, rows(LOGITS))
    assert lists(greedy.labels) == [
        list(alignment.collapsed(x.argmax(1), blank)) for x in rows(LOGITS)
    ]
    assert_close(greedy.scores, [x.max(1).sum() for x in logs])


def test_two_equally_likely_classes():
    logits = js.from_lengths(np.zeros((7, 2)), [2, 3, 2, 0])
    loss = js.ctc_loss(logits, js.from_list([[1, 1], [1, 1], [], []]))
    assert_close(loss, [np.inf, np.log(8), np.log(4), 0])
    assert_close(js.ctc_loss(logits, js.from_list([[]] * 4)), np.log([4, 8, 4, 1]))


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_an_impossible_sequence_has_no_gradient_and_spoils_no_other(zero_infinity):
    def loss(logits, labels):
        return js.ctc_loss(logits, labels, zero_infinity=zero_infinity)

    labels = js.from_list(LABELS)
    assert loss(LOGITS, labels)[~POSSIBLE].tolist() == [0 if zero_infinity else np.inf] * 3
    grads = LOGITS.with_values(gradient(lambda r: loss(r, labels), LOGITS))
    alone = gradient(lambda r: loss(r, labels[POSSIBLE]), LOGITS[POSSIBLE])
    assert_close(grads[POSSIBLE].values, alone)
    assert not grads[~POSSIBLE].values.any()


def test_masked_classes_and_confident_alignments():
    path = np.tile([1, 1, 0, 2], 50)
    logits = js.from_list([np.eye(3)[path] * scale for scale in (14, 17, 30, 1e9)])
    labels = js.from_list([[1, 2] * 50] * 4)
    loss = js.ctc_loss(logits, labels)
    assert (loss >= 0).all()
    assert_close(loss, [-alignment.ctc_score(x, [1, 2] * 50) for x in rows(logits)], 3e-5)
    masked = js.from_list([[[0, 0, -np.inf], [-np.inf, 0, -np.inf]]] * 2)
    labels = js.from_list([[1], [2]])
    assert_close(js.ctc_loss(masked, labels), [0, np.inf])
    assert_close(gradient(lambda r: js.ctc_loss(r, labels), masked), np.zeros((4, 3)))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("bfloat16", 2**-8)])
@pytest.mark.needs("torch")
def test_thousands_of_frames_against_torch_in_float64(dtype, tolerance):
    import torch

    rng, lengths, counts = np.random.default_rng(0), [4000, 700], [300, 290]
    logits = js.from_lengths(normal(4700, 8), lengths).astype(dtype)
    labels = js.from_lengths(rng.integers(1, 8, 590), counts)
    x = torch.tensor(np.float64(logits.values), requires_grad=True)
    padded = torch.nn.utils.rnn.pad_sequence(x.log_softmax(1).split(lengths))
    targets = torch.tensor(labels.values.tolist())
    expected = torch.nn.functional.ctc_loss(padded, targets, lengths, counts, reduction="none")
    assert_close(js.ctc_loss(logits, labels), expected.detach(), tolerance)
    grad = gradient(lambda r: js.ctc_loss(r, labels), logits)
    assert_close(grad, torch.autograd.grad(expected.sum(), x)[0], max(tolerance, 5e-4))


@pytest.mark.parametrize(
    ("form", "width", "classes"), [(None, 2, 4), (None, 5, 4), ("tpu", 5, 4), ("tpu", 5, 205)]
)
def test_a_pruned_beam_equals_a_search_over_whole_prefixes(form, width, classes):
    logits = random_batch([40, 0, 1, 150], (classes,))
    with force(form):
        labels, scores = js.ctc_decode(logits, blank=1, beam=width)
    expected = [alignment.prefix_search(seq, width, 1) for seq in rows(logits)]
    assert lists(labels) == [prefix for prefix, _ in expected]
    assert_close(scores, [score for _, score in expected])


@pytest.mark.parametrize("op", [js.ctc_loss, js.ctc_align])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([0], "which is the blank"),
        ([3], "holds 3"),
        ([-1], "holds -1"),
        ([1, 2, 1], "max_labels is 2"),
    ],
)
def test_bad_labels_raise_or_score_nan(op, bad, message):
    logits, labels = random_batch([4, 4], (3,)), js.from_list([bad, [1]], capacity=4)
    with pytest.raises(IndexError if "holds" in message else ValueError, match=message):
        op(logits, labels, max_labels=2)
    scores = jax.tree.leaves(
        jax.jit(op, static_argnames="max_labels")(logits, labels, max_labels=2)
    )
    assert np.isnan(scores[-1]).tolist() == [True, False]


@pytest.mark.parametrize(("frame", "score"), [([-np.inf] * 3, -np.inf), ([0, 0, np.nan], np.nan)])
def test_a_frame_with_no_possible_class_or_a_nan_reaches_every_score(frame, score):
    @jax.jit
    def scores(logits, labels):
        decoded = [js.ctc_decode(logits, beam=beam).scores for beam in (1, 2)]
        aligned = js.ctc_align(logits, labels, max_labels=1).scores
        return [-js.ctc_loss(logits, labels, max_labels=1), aligned, *decoded]

    seqs = [[[0, 1, 0]] * at + [frame] + [[1, 0, 0]] * (2 - at) for at in range(3)]
    for got in scores(js.from_list([*seqs, [[0, 9, 0]]]), js.from_list([[1]] * 4)):
        assert_close(got, [score, score, score, 0], 1e-3)


def test_nan_in_any_weight_of_the_crf_reaches_the_sequences_that_could_use_it():
    emissions, tags = (
        js.from_lengths(np.eye(3)[[0, 0, 0]], [2, 1, 0]),
        js.from_list([[0, 0], [0], []]),
    )

    @jax.jit
    def scores(transitions, **edges):
        best = js.viterbi(emissions, transitions, **edges).scores
        return jnp.stack([best, js.crf_log_likelihood(emissions, tags, transitions, **edges)])

    for name, expected in [("transitions", [1, 0, 0]), ("start", [1, 1, 0]), ("end", [1, 1, 0])]:
        weights = {"transitions": np.zeros((3, 3)), "start": np.zeros(3), "end": np.zeros(3)}
        weights[name].flat[-1] = np.nan
        assert np.isnan(scores(**weights)).tolist() == [expected] * 2


MOVES, START, END = normal(3, 3, seed=1), normal(3, seed=2), normal(3, seed=3)
MOVES[0, 1] = MOVES[2, 2] = START[1] = END[0] = -np.inf
TAGS = [[0, 2, 1, 0, 2], [], [2], [0, 1], [2, 1, 1], [], [1, 1, 1, 1], [0], [2, 0, 0, 2, 1]]


def all_tags(emissions, *weights):
    paths = itertools.product(range(3), repeat=len(emissions))
    return {tags: alignment.path_score(emissions, tags, *weights) for tags in paths}


def reference_likelihoods(values, *weights):
    scores = [all_tags(seq, *weights) for seq in np.split(values, LOGITS.offsets[1:])[:-1]]
    pairs = zip(scores, TAGS, strict=True)
    return np.array([x[tuple(tags)] - np.logaddexp.reduce(list(x.values())) for x, tags in pairs])


def test_the_crf_with_forbidden_moves_against_all_paths(platform):
    def likelihoods(values, moves, start, end):
        tags = js.from_list(TAGS)
        return js.crf_log_likelihood(LOGITS.with_values(values), tags, moves, start=start, end=end)

    args = [np.asarray(LOGITS.values), MOVES, START, END]
    expected = reference_likelihoods(*args)
    assert np.isinf(expected).sum() == 3
    assert_close(likelihoods(*args), expected)
    grads = jax.jit(jax.grad(lambda args: likelihoods(*args).sum()))(args)
    for i, grad in enumerate(grads):
        direction = np.float64(normal(*grad.shape, seed=9))
        at = [
            reference_likelihoods(*args[:i], args[i] + h * direction, *args[i + 1 :])
            for h in (-1e-5, 1e-5)
        ]
        slope = np.subtract(*(x[np.isfinite(expected)].sum() for x in at[::-1])) / 2e-5
        assert_close(np.vdot(grad, direction), slope)

    tags, scores = js.viterbi(LOGITS, MOVES, start=START, end=END)
    paths = [all_tags(seq, MOVES, START, END) for seq in rows(LOGITS)]
    assert lists(tags) == [list(max(x, key=x.get)) for x in paths]
    assert_close(scores, [max(x.values()) for x in paths])


def test_second_derivatives_of_the_crf_in_its_transitions():
    def loss(moves):
        return js.crf_log_likelihood(LOGITS, js.from_list(TAGS), moves, start=START, end=END).sum()

    direction, finite = (
        normal(3, 3, seed=9),
        np.isfinite(reference_likelihoods(LOGITS.values, MOVES, START, END)),
    )
    at = [
        reference_likelihoods(LOGITS.values, MOVES + h * np.float64(direction), START, END)[
            finite
        ].sum()
        for h in (-1e-4, 0, 1e-4)
    ]
    curve = jax.jit(jax.grad(lambda x: jnp.vdot(jax.grad(loss)(x), direction)))(MOVES)
    assert_close(np.vdot(curve, direction), (at[0] - 2 * at[1] + at[2]) / 1e-8, 1e-4)


def test_a_crf_with_no_path_or_a_single_unlikely_one():
    emissions, tags = js.from_list([[[0, -500], [-500, 0]]]), js.from_list([[1, 1]])
    only = np.array([[-np.inf, -np.inf], [-np.inf, 0]])
    for moves, expected in [(only, 0), (np.full((2, 2), -np.inf), -np.inf)]:
        value, grad = jax.value_and_grad(lambda x: js.crf_log_likelihood(emissions, tags, x)[0])(
            moves
        )
        assert (value, js.viterbi(emissions, moves).scores[0]) == (expected, expected - 500)
        assert_close(grad, np.zeros((2, 2)))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("bfloat16", 2**-8)])
def test_a_confident_crf_on_thousands_of_slots(dtype, tolerance):
    tags = np.random.default_rng(0).integers(0, 5, 5000)
    x, moves = (np.eye(5)[tags] * 9 + normal(5000, 5)).astype(dtype), normal(5, 5).astype(dtype)
    got = js.crf_log_likelihood(js.from_list([x]), js.from_list([tags]), moves)
    x, moves = np.float64(x), np.float64(moves)
    assert_close(
        got, [alignment.path_score(x, tags, moves) - alignment.crf_total(x, moves)], tolerance
    )
    assert_close(
        js.viterbi(js.from_list([x]), moves).scores, [alignment.crf_total(x, moves, np.maximum)]
    )


@pytest.mark.parametrize(
    ("bad", "message"),
    [([0, 3], "holds 3"), ([-1, 0], "holds -1"), ([0], "2 emissions but 1 tags")],
)
def test_bad_tags_raise_or_give_nan_for_their_sequence(bad, message):
    emissions, moves = random_batch([2, 3], (3,)), normal(3, 3)
    tags = js.from_list([bad, [2, 0, 1]], capacity=9)
    with pytest.raises(IndexError if "holds" in message else ValueError, match=message):
        js.crf_log_likelihood(emissions, tags, moves)
    got = jax.jit(js.crf_log_likelihood)(emissions, tags, moves)
    assert_close(got, [np.nan, js.crf_log_likelihood(emissions[1:], tags[1:], moves)[0]])


def test_no_gradient_stores_every_pair_of_tags_for_every_slot():
    def loss(values, moves):
        r = js.from_lengths(values, [50] * 200)
        return js.crf_log_likelihood(r, r.with_values(np.zeros(10_000, int)), moves).sum()

    args = jnp.zeros((10_000, 64)), jnp.zeros((64, 64))
    memory = jax.jit(jax.grad(loss, (0, 1))).lower(*args).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 16 * args[0].nbytes


symbols = st.sampled_from([0, 1, 31, 32, 33, 64, 70]).flatmap(
    lambda n: st.lists(st.integers(0, 2), min_size=n, max_size=n)
)


@given(st.lists(st.tuples(symbols, symbols), min_size=4, max_size=4))
def test_edit_distance(pairs):
    a, b = (js.from_list(seqs, capacity=283, dtype=int) for seqs in zip(*pairs, strict=True))
    assert js.edit_distance(a, b).tolist() == [alignment.levenshtein(*pair) for pair in pairs]


def test_edit_distance_of_long_sequences_and_other_dtypes():
    a = np.random.default_rng(0).integers(0, 200, 5000)
    b = np.insert(np.delete(a, [5, 2000]), 4000, 255)
    got = js.edit_distance(
        js.from_list([a, [1]], dtype="int16"), js.from_list([b, []], dtype="uint8")
    )
    assert got.tolist() == [3, 1]
    assert js.edit_distance(js.from_list([[]]), js.from_list([[1, 2]])).tolist() == [2]


def test_edit_distance_takes_a_step_for_each_element_of_a_alone(monkeypatch):
    """Otherwise a long `b` would cost its square. Its carry here runs through all of it."""
    trips, repeat = [], loops.fori_loop
    monkeypatch.setattr(
        loops, "fori_loop", lambda n, *rest: trips.append(int(n)) or repeat(n, *rest)
    )
    a, b = np.array([1, 2, 3]), np.array([1] + [0] * 40_000 + [3])
    left, right = ((jnp.array([0]), jnp.array([len(x)])) for x in (a, b))
    with kernels_of("tpu"), jax.disable_jit():
        assert edit_distance.rolled(jnp.array(a), left, jnp.array(b), right).tolist() == [40_000]
    assert trips == [1]


def test_decoded_can_be_stored():
    decoded = js.ctc_decode(LOGITS)
    exported = jax.export.export(jax.jit(js.ctc_decode))(LOGITS).serialize()
    for got in (pickle.loads(pickle.dumps(decoded)), jax.export.deserialize(exported).call(LOGITS)):
        assert (type(got), lists(got.labels)) == (js.Decoded, lists(decoded.labels))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jax.jit(js.ctc_loss)(LOGITS, js.from_list(LABELS)), TypeError, "max_labels= is"),
        (lambda: js.ctc_loss(LOGITS, js.from_list([[1]])), ValueError, "same number of sequences"),
        (lambda: js.ctc_decode(LOGITS, blank=-1), ValueError, "The last is 2"),
        (lambda: js.ctc_decode(LOGITS, beam=0), ValueError, "at least 1"),
        (lambda: js.ctc_decode(LOGITS, beam=10**6), ValueError, "at most 4096"),
        (lambda: js.ctc_decode(LOGITS[..., 0]), ValueError, r"must be \[N, V\]"),
        (lambda: js.viterbi(js.Ragged(LOGITS, [0, 1]), MOVES), ValueError, "nested"),
        (lambda: js.viterbi(LOGITS, MOVES[:2]), ValueError, "transitions must have shape"),
        (lambda: js.viterbi(LOGITS, MOVES, end=MOVES), ValueError, "end must have shape"),
        (lambda: js.edit_distance(LOGITS, LOGITS), TypeError, "must hold integers"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
