"""Connectionist temporal classification (Graves et al., 2006): its loss, and forced alignment.

The loss is the forward-backward algorithm over the states s of `ctc_trellis`. With e_t(s) the
log-probability that s emits frame t,

    log_alpha_t(s) = e_t(s) + logsumexp over the predecessors r of s of  log_alpha_{t-1}(r)
    log_beta_t(s) = logsumexp over the successors r of s of  log_beta_{t+1}(r) + e_{t+1}(r)
    d log p / d e_t(s) = posterior_t(s) = softmax over s of  log_alpha_t + log_beta_t.

Every step subtracts its maximum. Forced alignment is the Viterbi algorithm: the same forward pass
with max, and a backtrace.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import dtypes
from jaxseq._base.indexing import pad_rows, select_row, take_rows, where_rows
from jaxseq._base.tracing.transforms import custom_jvp, with_auto_sharding
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged
from jaxseq._core.results import Decoded
from jaxseq._core.roles import PerSequence, PerSlot
from jaxseq._kernels.alignment import log_space
from jaxseq._kernels.alignment.log_space import LOG_ZERO
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.recurrence.cells import scan_values
from jaxseq._kernels.scatter.gather_scatter import gather_along
from jaxseq._kernels.segment.segment_reduce import segment_sum
from jaxseq._ops.alignment import arguments, ctc_trellis
from jaxseq._ops.alignment.ctc_trellis import Emissions


def _kahan_add(total: Array, compensation: Array, term: Array) -> tuple[Array, Array]:
    """One step of Kahan summation."""
    term = term - compensation
    new = total + term
    return new, jnp.where(jnp.isfinite(new), (new - total) - term, 0)


def _recursion(emissions: Emissions, first_blank: Array, offsets: Array, reverse: bool) -> Any:
    """The last states with their log-scale, and `[N, 2S + 1]` log_alpha, or in reverse log_beta."""

    def step(carry: Any, emission: Emissions) -> Any:
        states, log_scale = carry
        incoming = ctc_trellis.transition(states, emission.is_repeat, log_space.logaddexp, reverse)
        states, maximum = log_space.subtract_max(incoming + emission.scores())
        log_scale = None if reverse else _kahan_add(log_scale[0], log_scale[1], maximum)
        return (states, log_scale), incoming if reverse else states

    zeros = jnp.zeros_like(first_blank, emissions.blank.dtype)
    init = ctc_trellis.initial_states(first_blank, emissions), None if reverse else (zeros, zeros)
    return scan_values(step, init, emissions, offsets, reverse)


def _forward(emissions: Emissions, label_lengths: Array, offsets: Array) -> tuple[Array, Array]:
    """The `[B]` log-likelihood, and log_alpha."""
    final, log_alpha = _recursion(emissions, jnp.zeros_like(label_lengths), offsets, False)
    states, (log_scale, _) = final
    total = log_scale + log_space.logaddexp(*ctc_trellis.final_states(states, label_lengths))
    return log_space.clip_to_zero(total), log_alpha


@custom_jvp
def _log_likelihood(emissions: Emissions, label_lengths: Array, offsets: Array) -> Array:
    return _forward(emissions, label_lengths, offsets)[0]


def _log_likelihood_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    emissions, label_lengths, offsets = primals
    result, log_alpha = _forward(*primals)
    log_beta = _recursion(emissions, label_lengths, offsets, True)[1]
    # The posterior is normalized after the sums, which saves `log_space.softmax`'s passes over it.
    scores = log_alpha + log_beta
    weights = jnp.exp(scores - lax.stop_gradient(scores.max(1, keepdims=True)))
    blanks, labels = jnp.split(weights, [emissions.is_repeat.shape[1]], 1)
    per_frame = blanks.sum(1) * tangents[0].blank + (labels * tangents[0].labels).sum(1)
    per_frame /= blanks.sum(1) + labels.sum(1)
    return result, segment_sum(per_frame, offsets)


_log_likelihood.defjvp(_log_likelihood_jvp)


@op
@with_auto_sharding
def _ctc_loss(
    logits: Ragged, labels: Ragged, *, blank: int, max_labels: int, zero_infinity: bool
) -> PerSequence[Array]:
    offsets, log_probs = logits.offsets, log_space.log_softmax(logits.values, logits.offsets)
    trellis = ctc_trellis.build(
        log_probs, offsets, labels.values, labels.offsets, blank, max_labels
    )
    result = _log_likelihood(trellis.emissions, trellis.label_lengths, offsets)
    loss = jnp.where(log_space.is_zero(result), 0 if zero_infinity else np.inf, 0 - result)
    return where_rows(trellis.is_valid, loss, np.nan).astype(dtypes.mean_dtype(logits.dtype))


def ctc_loss(
    logits: Ragged,
    labels: Ragged,
    *,
    blank: int = 0,
    max_labels: int | None = None,
    zero_infinity: bool = False,
) -> Array:
    """The negative log-probability of each sequence's labels, summed over their CTC alignments.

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
    labels, sizes = arguments.check_ctc(logits, labels, blank, max_labels, "ctc_loss")
    return _ctc_loss(logits, labels, **sizes, zero_infinity=bool(zero_infinity))


def _viterbi(emissions: Emissions, label_lengths: Array, offsets: Array) -> tuple[Array, Array]:
    """Whether each sequence has a path, and its states: blank k as 2k, and label k as 2k + 1."""

    def forward(states: Array, emission: Emissions) -> Any:
        blanks, labels = jnp.split(states, [len(emission.is_repeat)])
        incoming = ctc_trellis.transition(states, emission.is_repeat, jnp.maximum)
        from_label = pad_rows(labels, 1, 0, LOG_ZERO) > blanks
        # A backpointer is the number of states to go back: 0, 1, or 2 to skip a blank.
        skips = (from_label & ~emission.is_repeat).astype(np.int8)
        backpointers = where_rows(pad_rows(incoming[len(blanks) :] > labels, after=1), 1 + skips)
        states, maximum = log_space.subtract_max(incoming + emission.scores())
        states = jnp.where(
            log_space.is_zero(maximum), LOG_ZERO, states
        )  # No path has come this far.
        return states, jnp.stack([from_label.astype(np.int8), backpointers], 1).ravel()

    def backtrace(state: Array, backpointers: Array) -> tuple[Array, Array]:
        return state - select_row(backpointers, state).astype(np.int32), state

    first = ctc_trellis.initial_states(jnp.zeros_like(label_lengths), emissions)
    states, backpointers = scan_values(forward, first, emissions, offsets)
    blank, label = ctc_trellis.final_states(states, label_lengths)
    possible = ~log_space.is_zero(jnp.maximum(blank, label))
    last = 2 * label_lengths - (label > blank).astype(np.int32)
    return possible, scan_values(backtrace, last, backpointers, offsets, reverse=True)[1]


@op
@with_auto_sharding
def _ctc_align(
    logits: Ragged, labels: Ragged, *, blank: int, max_labels: int
) -> tuple[PerSlot[Array], PerSequence[Array]]:
    offsets, ids, label_offsets = logits.offsets, labels.values, labels.offsets
    log_probs = log_space.log_softmax(logits.values, offsets)
    emissions, label_lengths, is_valid = ctc_trellis.build(
        log_probs, offsets, ids, label_offsets, blank, max_labels
    )
    possible, states = _viterbi(lax.stop_gradient(emissions), label_lengths, offsets)
    starts = offset_math.expand(
        where_rows(possible & is_valid, label_offsets[:-1], -1), offsets, len(log_probs)
    )
    is_label = (states % 2 == 1) & (starts >= 0)
    path = jnp.where(is_label, take_rows(ids, starts + states // 2), blank)
    scores = segment_sum(gather_along(log_probs, path[:, None], 1)[:, 0], offsets)
    scores = where_rows(is_valid, where_rows(possible, scores, -np.inf), np.nan)
    path = where_rows(
        offset_math.expand(is_valid, offsets, len(path)), path, dtypes.missing(path.dtype)
    )
    return offset_math.mask_tail(path, offsets), scores.astype(dtypes.mean_dtype(logits.dtype))


def ctc_align(
    logits: Ragged, labels: Ragged, *, blank: int = 0, max_labels: int | None = None
) -> Decoded:
    """The most likely CTC alignment of given labels: forced alignment. Arguments as for `ctc_loss`.

    Returns:
        A label or `blank` for each frame, with the offsets of `logits`, and the `[B]`
        log-probabilities of those paths. Where no alignment exists, all blanks and -inf.

    Example:
        >>> logits = js.from_list([[[0, 9, 0], [9, 0, 1], [9, 0, 0]]])
        >>> js.ctc_align(logits, js.from_list([[1, 2]])).labels
        Ragged([[1, 2, 0]], dtype=int32, capacity=3)
    """
    labels, sizes = arguments.check_ctc(logits, labels, blank, max_labels, "ctc_align")
    return Decoded(*_ctc_align(logits, labels, **sizes))
