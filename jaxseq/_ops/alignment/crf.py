"""A linear-chain conditional random field: its likelihood, and Viterbi decoding.

With emissions e and transitions A, tags y score Σ_t e_t(y_t) + A(y_t, y_{t+1}). The log-partition
function log Z, a logsumexp over all y, comes from the forward-backward algorithm:

    log_alpha_t(j) = e_t(j) + logsumexp_i (log_alpha_{t-1}(i) + A(i, j))
    log_beta_t(i) = logsumexp_j (A(i, j) + e_{t+1}(j) + log_beta_{t+1}(j))
    d log Z / d e_t(i) = softmax_i (log_alpha_t + log_beta_t)
    d log Z / d A(i, j) = Σ_t exp(log_alpha_t(i) + A(i, j) + e_{t+1}(j) + log_beta_{t+1}(j)) / Z.

Every step subtracts its maximum, and those add up to log Z.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import checks, coerce, dtypes
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import in_range, iota, pad_rows, select_row, take_rows, where_rows
from jaxseq._base.tracing.transforms import custom_jvp, with_auto_sharding
from jaxseq._core import levels as level_checks
from jaxseq._core import unpacking
from jaxseq._core.concrete import host_lengths, host_values
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, repack
from jaxseq._core.results import Decoded
from jaxseq._core.roles import PerSequence, PerSlot, Shared
from jaxseq._kernels.alignment import log_space
from jaxseq._kernels.alignment.transitions import expectation
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.recurrence.cells import scan_values
from jaxseq._kernels.scatter import small_tables
from jaxseq._kernels.segment.segment_reduce import count, segment_sum
from jaxseq._ops.alignment.arguments import unpack_scores


class _Weights(NamedTuple):
    transitions: Array
    start: Array | None
    end: Array | None


def _result_dtype(x: Array, weights: _Weights) -> np.dtype:
    return dtypes.promote_to_float(x, *jax.tree.leaves(weights))


def _potentials(x: Array, offsets: Array, weights: _Weights) -> tuple[Array, Array, Array]:
    """Widened emissions with `start` and `end`, transitions, and which slots have a next."""
    dtype = dtypes.accumulator(_result_dtype(x, weights))
    emissions = log_space.clamp(log_space.masked_scores(x, offsets).astype(dtype))
    # From the ids, since `offset_math.start_flags` would scatter once more for each end.
    ids = offset_math.segment_ids(offsets, len(x))
    is_first, is_last = ids != pad_rows(ids, 1, -1, -1), ids != pad_rows(ids, -1, 1, -1)
    for scores, slots in [(weights.start, is_first), (weights.end, is_last)]:
        if scores is not None:
            emissions += where_rows(slots, log_space.clamp(scores.astype(dtype))[None])
    has_next = offset_math.in_use(offsets, len(x)) & ~is_last
    return log_space.clamp(emissions), log_space.clamp(weights.transitions.astype(dtype)), has_next


def _path_scores(emissions: Array, transitions: Array, has_next: Array, tags: Array) -> Array:
    """`[N]`: each slot's emission, plus its transition to the next."""
    pair = jnp.where(has_next, tags * len(transitions) + jnp.roll(tags, -1), -1)
    return jax.vmap(select_row)(emissions, tags) + small_tables.gather(transitions.ravel(), pair)


def _messages(emissions: Array, transitions: Array, offsets: Array, reverse: bool) -> Array:
    """`[N, V]`: log_alpha without the slot's own emission, or in reverse log_beta."""

    def step(message: Array, emission: Array) -> tuple[Array, Array]:
        states = log_space.subtract_max(message + emission)[0]
        scores = states[:, None] + (transitions.T if reverse else transitions)
        return log_space.logsumexp(scores, 0), message

    init = jnp.zeros((len(offsets) - 1, len(transitions)), emissions.dtype)
    messages: Array = scan_values(step, init, emissions, offsets, reverse)[1]
    return messages


def _forward(
    emissions: Array, transitions: Array, has_next: Array, offsets: Array
) -> tuple[Array, Array]:
    """log Z, and log_alpha."""
    log_alpha = _messages(emissions, transitions, offsets, False) + emissions
    maxima = log_space.subtract_max(log_alpha)[1]
    terms = jnp.where(has_next, maxima, log_space.logsumexp(log_alpha))
    return segment_sum(terms, offsets), log_alpha


@custom_jvp
def _log_partition(emissions: Array, transitions: Array, has_next: Array, offsets: Array) -> Array:
    return _forward(emissions, transitions, has_next, offsets)[0]


def _log_partition_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    emissions, transitions, has_next, offsets = primals
    result, log_alpha = _forward(*primals)
    log_beta = _messages(emissions, transitions, offsets, True)
    # Scaled so that the pairwise marginals of each slot and its next sum to 1.
    left = log_alpha - log_space.logsumexp(log_alpha + log_beta)[:, None]
    right = jnp.roll(log_space.subtract_max(log_beta + emissions)[0], -1, 0)
    left, right = (where_rows(has_next, x, log_space.LOG_ZERO) for x in (left, right))
    unary = (log_space.softmax(log_alpha + log_beta) * tangents[0]).sum(1)
    pairwise = expectation(left, transitions, right, tangents[1])
    return result, segment_sum(unary + pairwise, offsets)


_log_partition.defjvp(_log_partition_jvp)


@op
@with_auto_sharding
def _log_likelihood(r: Ragged, labels: Ragged, weights: Shared[_Weights]) -> PerSequence[Array]:
    x, offsets, ids, tag_offsets = r.values, r.offsets, labels.values, labels.offsets
    emissions, transitions, has_next = _potentials(x, offsets, weights)
    classes = len(transitions)
    shifts = offset_math.expand(tag_offsets[:-1] - offsets[:-1], offsets, len(x))
    tags = take_rows(ids, iota(len(x)) + shifts)
    gold = _path_scores(emissions, transitions, has_next, jnp.clip(tags, 0, classes - 1))
    is_forbidden = log_space.is_zero(gold)
    faults = jnp.stack([~in_range(tags, classes), is_forbidden])  # One reduction counts both.
    is_valid, is_allowed = jax.vmap(count, (0, None))(faults, offsets) == 0
    is_valid &= offset_math.lengths(offsets) == offset_math.lengths(tag_offsets)
    # Subtracting the gold score slot by slot leaves small numbers, whose sum does not cancel.
    emissions -= where_rows(~is_forbidden, gold)[:, None]
    result = log_space.clip_to_zero(0 - _log_partition(emissions, transitions, has_next, offsets))
    result = where_rows(is_valid, where_rows(is_allowed, result, -np.inf), np.nan)
    return result.astype(_result_dtype(x, weights))


def _as_weights(classes: int, transitions: Any, start: Any, end: Any) -> _Weights:
    def checked(x: Any, name: str, *shape: int) -> Array:
        array = coerce.as_array(x, name)
        checks.check_real(array.dtype, name)
        if array.shape != shape:
            raise ValueError(
                f"{name} must have shape {shape} for {classes} tags, got {array.shape}."
            )
        return array

    return _Weights(
        checked(transitions, "transitions", classes, classes),
        None if start is None else checked(start, "start", classes),
        None if end is None else checked(end, "end", classes),
    )


def crf_log_likelihood(
    emissions: Ragged,
    tags: Ragged,
    transitions: Values,
    *,
    start: Values | None = None,
    end: Values | None = None,
) -> Array:
    """The log-probability of each sequence's tags under a linear-chain CRF.

    A score of -inf forbids a tag or a transition. Tags that use one get -inf, with zero gradient.

    Args:
        emissions: `[N, V]` scores.
        tags: Integers in `[0, V)` with the same lengths. Traced bad ones give NaN.
        transitions: `[V, V]`, where `[i, j]` scores tag i followed by j.
        start: `[V]` scores for the first tag.
        end: `[V]` scores for the last.

    Returns:
        `[B]`; 0 for an empty sequence.

    Example:
        >>> emissions, tags = js.from_lengths(jnp.zeros((2, 2)), [2]), js.from_list([[0, 0]])
        >>> never_back = jnp.array([[0, 0], [-jnp.inf, 0]])
        >>> print(f"{jnp.exp(js.crf_log_likelihood(emissions, tags, never_back))[0]:.3f}")
        0.333
    """
    values, offsets = unpack_scores(emissions, "emissions", "crf_log_likelihood")
    given, tag_offsets = unpacking.unpack_flat(tags, "tags", "crf_log_likelihood")
    ids, classes = unpacking.as_index_values(given, [tag_offsets], "tags", ndim=1), values.shape[1]
    level_checks.paired([offsets], [tag_offsets], "emissions", "tags")
    lengths, tag_lengths = host_lengths([offsets]), host_lengths([tag_offsets])
    if lengths is not None and tag_lengths is not None and (lengths != tag_lengths).any():
        at = int((lengths != tag_lengths).argmax())
        raise ValueError(
            f"Sequence {at} has {lengths[at]} emissions but {tag_lengths[at]} tags. "
            "Give each slot one."
        )
    if (host := host_values(ids, [tag_offsets])) is not None:
        checks.check_range(host, classes, "tags", f"emissions has {classes} tags.")
    weights = _as_weights(classes, transitions, start, end)
    return _log_likelihood(emissions, repack(ids, [tag_offsets]), weights)


def _best_tags(emissions: Array, transitions: Array, offsets: Array) -> Array:
    """The Viterbi algorithm. The backtrace recomputes each argmax from the saved scores."""

    def forward(message: Array, emission: Array) -> tuple[Array, Array]:
        scores = log_space.subtract_max(message + emission)[0]
        return (scores[:, None] + transitions).max(0), scores

    def backtrace(next_tag: Array, scores: Array) -> tuple[Array, Array]:
        tag = lax.argmax(scores + select_row(transitions_into, next_tag), 0, np.int32)
        return tag, tag

    batch, classes = len(offsets) - 1, len(transitions)
    transitions_into = pad_rows(transitions.T, after=1)  # The last row stands for the end.
    first, end = jnp.zeros((batch, classes), emissions.dtype), jnp.full(batch, classes, np.int32)
    _, scores = scan_values(forward, first, emissions, offsets)
    tags: Array = scan_values(backtrace, end, scores, offsets, reverse=True)[1]
    return tags


@op
@with_auto_sharding
def _viterbi(r: Ragged, weights: Shared[_Weights]) -> tuple[PerSlot[Array], PerSequence[Array]]:
    x, offsets = r.values, r.offsets
    emissions, transitions, has_next = _potentials(x, offsets, weights)
    tags = _best_tags(*lax.stop_gradient((emissions, transitions)), offsets)
    # The best path may avoid a NaN or +inf, which must still reach the score.
    all_scores = lax.stop_gradient(emissions.sum(1) + where_rows(has_next, transitions.sum()))
    terms = _path_scores(emissions, transitions, has_next, tags)
    terms += where_rows(~jnp.isfinite(all_scores), all_scores)
    return tags, log_space.to_inf(segment_sum(terms, offsets)).astype(_result_dtype(x, weights))


def viterbi(
    emissions: Ragged,
    transitions: Values,
    *,
    start: Values | None = None,
    end: Values | None = None,
) -> Decoded:
    """The best tags under a linear-chain CRF. Arguments as for `crf_log_likelihood`.

    Returns:
        Tags with the offsets of `emissions`, and their `[B]` scores, which are not normalized: 0
        for an empty sequence, and -inf if every path is forbidden.

    Example:
        >>> emissions = js.from_list([[[0.0, 1.0], [3.0, 0.0]]])
        >>> js.viterbi(emissions, jnp.array([[0, 0], [-jnp.inf, 0]])).labels
        Ragged([[0, 0]], dtype=int32, capacity=2)
    """
    classes = unpack_scores(emissions, "emissions", "viterbi")[0].shape[1]
    return Decoded(*_viterbi(emissions, _as_weights(classes, transitions, start, end)))
