"""A linear-chain conditional random field."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import checks, coerce, dtypes
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import iota, pad_rows, select_row, take_rows, where_rows, within
from jaxseq._base.transforms import custom_jvp, jit, on_any_mesh
from jaxseq._core import pairing, unpacking
from jaxseq._core.concrete import host_lengths, host_values
from jaxseq._core.ragged import Ragged
from jaxseq._kernels import log_space, small_tables, validity
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels.segment_reduce import count, segment_sum
from jaxseq._kernels.transitions import expected
from jaxseq._nn.decoded import Decoded, unpack_scores
from jaxseq._recurrent.scan import sweep


class _Weights(NamedTuple):
    moves: Array
    start: Array | None
    end: Array | None


def _joined(
    x: Array, offsets: Array, owners: Array, weights: _Weights
) -> tuple[Array, Array, Array]:
    """Widened emissions that include `start` and `end`, the moves, and which slots have a next."""
    dtype = dtypes.accumulator(_result_dtype(x, weights))
    scores = log_space.floor(log_space.scores_in_use(x, offsets).astype(dtype))
    # Read off `owners`, since `offset_math.entries` would scatter once more for each end.
    firsts, lasts = (owners != pad_rows(owners, shift, -shift, -1) for shift in (1, -1))
    for edge, slots in [(weights.start, firsts), (weights.end, lasts)]:
        if edge is not None:
            scores += where_rows(slots, log_space.floor(edge.astype(dtype))[None])
    goes_on = offset_math.used(offsets, len(x)) & ~lasts
    return log_space.floor(scores), log_space.floor(weights.moves.astype(dtype)), goes_on


def _result_dtype(x: Array, weights: _Weights) -> np.dtype:
    return dtypes.of_mean(dtypes.promote(x, *jax.tree.leaves(weights)))


def _along(scores: Array, moves: Array, goes_on: Array, tags: Array) -> Array:
    """Each slot's part of the score of a path: its emission, and the move to the next."""
    move = jnp.where(goes_on, tags * len(moves) + jnp.roll(tags, -1), -1)
    return jax.vmap(select_row)(scores, tags) + small_tables.gather(moves.ravel(), move)


def _sums(scores: Array, moves: Array, offsets: Array, reverse: bool) -> Array:
    """For each slot, the paths that come into each tag. Each step takes its peak off all."""

    def step(incoming: Array, emitted: Array) -> tuple[Array, Array]:
        states = log_space.centred(incoming + emitted)[0]
        steps = states[:, None] + (moves.T if reverse else moves)
        return log_space.total(steps, 0), incoming

    first = jnp.zeros((len(offsets) - 1, len(moves)), scores.dtype)
    sums: Array = sweep(step, first, scores, offsets, reverse)[1]
    return sums


def _forward(scores: Array, moves: Array, goes_on: Array, offsets: Array) -> tuple[Array, Array]:
    states = _sums(scores, moves, offsets, False) + scores
    peaks = log_space.centred(states)[1]
    return segment_sum(jnp.where(goes_on, peaks, log_space.total(states)), offsets), states


@custom_jvp
def _log_partition(scores: Array, moves: Array, goes_on: Array, offsets: Array) -> Array:
    return _forward(scores, moves, goes_on, offsets)[0]


def _log_partition_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The derivative in a score is the share of the paths that use it."""
    scores, moves, goes_on, offsets = primals
    result, before = _forward(*primals)
    after = _sums(scores, moves, offsets, True)
    logs = before - log_space.total(before + after)[:, None]
    following = jnp.roll(log_space.centred(after + scores)[0], -1, 0)
    own, following = (where_rows(goes_on, x, log_space.ZERO) for x in (logs, following))
    emitted = (log_space.shares(before + after) * tangents[0]).sum(1)
    moved = expected(own, moves, following, tangents[1])
    return result, segment_sum(emitted + moved, offsets)


_log_partition.defjvp(_log_partition_jvp)


@jit()
@on_any_mesh
def _log_likelihood(x: Array, offsets: Array, ids: Array, cuts: Array, weights: _Weights) -> Array:
    owners, shifts = offset_math.ids_and_values(cuts[:-1] - offsets[:-1], offsets, capacity=len(x))
    scores, moves, goes_on = _joined(x, offsets, owners, weights)
    tags = take_rows(ids, iota(len(x)) + shifts)
    gold = _along(scores, moves, goes_on, jnp.clip(tags, 0, len(moves) - 1))
    forbidden = log_space.is_zero(gold)
    faults = jnp.stack([~within(tags, len(moves)), forbidden])  # One gather counts both.
    in_range, allowed = jax.vmap(count, (0, None))(faults, offsets) == 0
    sound = offset_math.lengths(offsets) == offset_math.lengths(cuts)
    sound &= in_range & validity.is_readable(cuts, len(ids))
    # Taking the path's score off slot by slot leaves small numbers, whose sum does not cancel.
    scores -= where_rows(~forbidden, gold)[:, None]
    result = log_space.at_most_zero(0 - _log_partition(scores, moves, goes_on, offsets))
    result = where_rows(sound, where_rows(allowed, result, -np.inf), np.nan)
    return validity.mark_unreadable(result, offsets, len(x)).astype(_result_dtype(x, weights))


def _as_weights(classes: int, moves: Any, start: Any, end: Any) -> _Weights:
    def checked(x: Any, name: str, *shape: int) -> Array:
        array = coerce.as_array(x, name)
        checks.check_real(array.dtype, name)
        if array.shape != shape:
            raise ValueError(
                f"{name} must have shape {shape} for {classes} tags, got {array.shape}."
            )
        return array

    edges = {"start": start, "end": end}.items()
    given = (None if x is None else checked(x, name, classes) for name, x in edges)
    return _Weights(checked(moves, "transitions", classes, classes), *given)


def crf_log_likelihood(
    emissions: Ragged,
    tags: Ragged,
    transitions: Values,
    *,
    start: Values | None = None,
    end: Values | None = None,
) -> Array:
    """The log-probability of each sequence's tags under a linear-chain CRF.

    A score of -inf forbids a tag or a move. Tags that use one get -inf, with zero gradient.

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
    given, cuts = unpacking.unpack_flat(tags, "tags", "crf_log_likelihood")
    ids, classes = unpacking.as_places(given, [cuts], "tags", ndim=1), values.shape[1]
    pairing.check_same_batch(offsets, cuts, "emissions and tags")
    lengths, theirs = host_lengths([offsets]), host_lengths([cuts])
    if lengths is not None and theirs is not None and (lengths != theirs).any():
        at = int((lengths != theirs).argmax())
        raise ValueError(
            f"Sequence {at} has {lengths[at]} emissions but {theirs[at]} tags. Give each slot one."
        )
    if (host := host_values(ids, [cuts])) is not None:
        checks.check_range(host, classes, "tags", f"emissions has {classes} tags.")
    weights = _as_weights(classes, transitions, start, end)
    return _log_likelihood(values, offsets, ids, cuts, weights)


def _best_tags(scores: Array, moves: Array, offsets: Array) -> Array:
    def forward(incoming: Array, emitted: Array) -> tuple[Array, Array]:
        states = log_space.centred(incoming + emitted)[0]
        return (states[:, None] + moves).max(0), states

    def backward(following: Array, states: Array) -> tuple[Array, Array]:
        tag = lax.argmax(states + select_row(into, following), 0, np.int32)
        return tag, tag

    batch, classes = len(offsets) - 1, len(moves)
    into = pad_rows(moves.T, after=1)  # The last row stands for the end, which any tag may reach.
    states = sweep(forward, jnp.zeros((batch, classes), scores.dtype), scores, offsets)[1]
    tags: Array = sweep(backward, jnp.full(batch, classes, np.int32), states, offsets, True)[1]
    return tags


@jit()
@on_any_mesh
def _viterbi(x: Array, offsets: Array, weights: _Weights) -> tuple[Array, Array]:
    scores, moves, goes_on = _joined(x, offsets, offset_math.segment_ids(offsets, len(x)), weights)
    tags = _best_tags(*lax.stop_gradient((scores, moves)), offsets)
    # The search may go round a NaN or +inf, which has to reach the score all the same.
    offered = lax.stop_gradient(scores.sum(1) + where_rows(goes_on, moves.sum()))
    terms = _along(scores, moves, goes_on, tags) + where_rows(~jnp.isfinite(offered), offered)
    best = validity.mark_unreadable(segment_sum(terms, offsets), offsets, len(x))
    best = log_space.with_infinity(best).astype(_result_dtype(x, weights))
    return validity.mark_slots(tags, [offsets]), best


def viterbi(
    emissions: Ragged,
    transitions: Values,
    *,
    start: Values | None = None,
    end: Values | None = None,
) -> Decoded:
    """The best tags under a linear-chain CRF. Arguments as for `crf_log_likelihood`.

    Returns:
        Tags with the offsets of `emissions`, and their `[B]` scores, which are not normalised: 0
        for an empty sequence, and -inf if every path is forbidden.

    Example:
        >>> emissions = js.from_list([[[0.0, 1.0], [3.0, 0.0]]])
        >>> js.viterbi(emissions, jnp.array([[0, 0], [-jnp.inf, 0]])).labels
        Ragged([[0, 0]], dtype=int32, capacity=2)
    """
    values, offsets = unpack_scores(emissions, "emissions", "viterbi")
    tags, scores = _viterbi(values, offsets, _as_weights(values.shape[1], transitions, start, end))
    return Decoded(Ragged.unchecked(tags, offsets), scores)
