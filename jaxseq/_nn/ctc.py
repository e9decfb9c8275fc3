"""The sum over CTC's alignments of given labels, and the best of them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import pad_rows, select_row, take_rows, where_rows
from jaxseq._base.transforms import custom_jvp, jit, on_any_mesh
from jaxseq._core import pairing
from jaxseq._core.ragged import Ragged
from jaxseq._kernels import log_space, validity
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels.gather_scatter import gather_along
from jaxseq._kernels.log_space import ZERO
from jaxseq._kernels.segment_reduce import segment_sum
from jaxseq._nn import ctc_trellis
from jaxseq._nn.ctc_trellis import Frames
from jaxseq._nn.decoded import Decoded
from jaxseq._recurrent.scan import sweep


def _kahan_add(total: Array, excess: Array, term: Array) -> tuple[Array, Array]:
    """A running sum that does not drift. `excess` is what rounding has added to `total`."""
    term = term - excess
    new = total + term
    return new, jnp.where(jnp.isfinite(new), (new - total) - term, 0)


def _sums(frames: Frames, first: Array, offsets: Array, reverse: bool) -> Any:
    """The last states with the sum taken off them, and what comes into each frame's states."""

    def step(carry: Any, frame: Frames) -> Any:
        incoming = ctc_trellis.advance(carry[0], frame.repeats, log_space.add, reverse)
        states, peak = log_space.centred(incoming + frame.scores())
        return (states, None if reverse else _kahan_add(carry[1][0], carry[1][1], peak)), incoming

    zeros = None if reverse else (jnp.zeros_like(first, frames.blank.dtype),) * 2
    return sweep(step, (ctc_trellis.starting_at(first, frames), zeros), frames, offsets, reverse)


def _forward(frames: Frames, counts: Array, offsets: Array) -> tuple[Array, Array]:
    (states, (peaks, _)), incoming = _sums(frames, jnp.zeros_like(counts), offsets, False)
    total = peaks + log_space.add(*ctc_trellis.endings(states, counts))
    return log_space.at_most_zero(total), incoming


@custom_jvp
def _log_likelihood(frames: Frames, counts: Array, offsets: Array) -> Array:
    return _forward(frames, counts, offsets)[0]


def _log_likelihood_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The derivative in a state's score is the share of the paths that go through it."""
    (frames, counts, offsets), dots = primals, tangents[0]
    result, before = _forward(*primals)
    after = _sums(frames, counts, offsets, True)[1]
    shares = log_space.shares(before + frames.scores() + after)
    blanks, labels = jnp.split(shares, [frames.repeats.shape[1]], 1)
    return result, segment_sum(blanks.sum(1) * dots.blank + (labels * dots.labels).sum(1), offsets)


_log_likelihood.defjvp(_log_likelihood_jvp)


@jit("blank", "most", "zero")
@on_any_mesh
def _ctc_loss(
    logits: Array, offsets: Array, ids: Array, cuts: Array, *, blank: int, most: int, zero: bool
) -> Array:
    logs = log_space.log_probabilities(logits, offsets)
    frames, counts, sound = ctc_trellis.build(logs, offsets, ids, cuts, blank, most)
    result = _log_likelihood(frames, counts, offsets)
    loss = jnp.where(log_space.is_zero(result), 0 if zero else np.inf, 0 - result)
    return where_rows(sound, loss, np.nan).astype(dtypes.of_mean(logits.dtype))


def ctc_loss(
    logits: Ragged,
    labels: Ragged,
    *,
    blank: int = 0,
    max_labels: int | None = None,
    zero_infinity: bool = False,
) -> Array:
    """Minus the log-probability of each sequence's labels, summed over their CTC alignments.

    Args:
        logits: `[N, V]`. They go through `log_softmax` over V here.
        labels: B sequences of classes other than `blank`. A traced bad one makes its loss NaN.
        blank: The class that emits nothing.
        max_labels: The most labels in one sequence, as memory is O(N * max_labels). Required when
            traced, where a longer sequence scores NaN.
        zero_infinity: Give 0 instead of inf where no alignment exists. The gradient is zero there
            either way.

    Returns:
        `[B]`, never negative.

    Example:
        >>> logits = js.from_lengths(jnp.zeros((5, 2)), [2, 3])
        >>> losses = js.ctc_loss(logits, js.from_list([[1, 1], [1, 1]]))
        >>> [f"{loss:.3f}" for loss in losses]
        ['inf', '2.079']
    """
    arrays, sizes = ctc_trellis.unpack_arguments(logits, labels, blank, max_labels, "ctc_loss")
    return _ctc_loss(*arrays, **sizes, zero=bool(zero_infinity))


def _best_states(frames: Frames, counts: Array, offsets: Array) -> tuple[Array, Array]:
    """Whether each sequence has a path, and its states: blank k as 2k, and label k as 2k + 1."""

    def forward(states: Array, frame: Frames) -> Any:
        blanks, labels = jnp.split(states, [len(frame.repeats)])
        incoming = ctc_trellis.advance(states, frame.repeats, jnp.maximum)
        enters = pad_rows(labels, 1, 0, ZERO) > blanks
        skips = (enters & ~frame.repeats).astype(np.int8)
        moves = where_rows(pad_rows(incoming[len(blanks) :] > labels, after=1), 1 + skips)
        states, peak = log_space.centred(incoming + frame.scores())
        states = jnp.where(log_space.is_zero(peak), ZERO, states)  # No path has come this far.
        return states, jnp.stack([enters.astype(np.int8), moves], 1).ravel()

    def backward(state: Array, moves: Array) -> tuple[Array, Array]:
        return state - select_row(moves, state).astype(np.int32), state

    first = ctc_trellis.starting_at(jnp.zeros_like(counts), frames)
    states, moves = sweep(forward, first, frames, offsets)
    blank, label = ctc_trellis.endings(states, counts)
    possible = ~log_space.is_zero(jnp.maximum(blank, label))
    last = 2 * counts - (label > blank).astype(np.int32)
    return possible, sweep(backward, last, moves, offsets, reverse=True)[1]


@jit("blank", "most")
@on_any_mesh
def _ctc_align(
    logits: Array, offsets: Array, ids: Array, cuts: Array, *, blank: int, most: int
) -> tuple[Array, Array]:
    logs = log_space.log_probabilities(logits, offsets)
    frames, counts, sound = ctc_trellis.build(logs, offsets, ids, cuts, blank, most)
    possible, states = _best_states(lax.stop_gradient(frames), counts, offsets)
    starts = offset_math.expand(where_rows(possible & sound, cuts[:-1], -1), offsets, len(logs))
    path = jnp.where((states % 2 == 1) & (starts >= 0), take_rows(ids, starts + states // 2), blank)
    scores = segment_sum(gather_along(logs, path[:, None], 1)[:, 0], offsets)
    scores = where_rows(sound, where_rows(possible, scores, -np.inf), np.nan)
    scores = validity.mark_unreadable(scores, offsets, len(logs))
    result_offsets = validity.inherit(offsets, len(logs), cuts, len(ids))
    path = validity.mark_slots(offset_math.without_tail(path, offsets), [result_offsets])
    return path, scores.astype(dtypes.of_mean(logits.dtype))


def ctc_align(
    logits: Ragged, labels: Ragged, *, blank: int = 0, max_labels: int | None = None
) -> Decoded:
    """The likeliest CTC alignment of given labels: forced alignment. Arguments as for `ctc_loss`.

    Returns:
        A label or `blank` for each frame, with the offsets of `logits`, and the `[B]`
        log-probabilities of those paths. Where no alignment exists, all blanks and -inf.

    Example:
        >>> logits = js.from_list([[[0, 9, 0], [9, 0, 1], [9, 0, 0]]])
        >>> js.ctc_align(logits, js.from_list([[1, 2]])).labels
        Ragged([[1, 2, 0]], dtype=int32, capacity=3)
    """
    arrays, sizes = ctc_trellis.unpack_arguments(logits, labels, blank, max_labels, "ctc_align")
    (values, offsets, ids, cuts), (path, scores) = arrays, _ctc_align(*arrays, **sizes)
    offsets = pairing.result_offsets(offsets, len(values), cuts, len(ids), "logits and labels")
    return Decoded(Ragged.unchecked(path, offsets), scores)
