"""The trellis of CTC: the states that an alignment goes through, and their transitions.

A sequence with S labels has S + 1 blanks around them. A row of states holds all blanks, and then
all labels, which keeps each half contiguous. With ⊕ for logaddexp or max, a frame does

    blank'[k] = blank[k] ⊕ label[k - 1]
    label'[k] = label[k] ⊕ blank[k] ⊕ label[k - 1],   the last only if labels k - 1 and k differ.

So blank k is state k, and comes before label k, which is state S + 1 + k.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base.indexing import in_range, iota, pad_rows, take_rows, where_rows
from jaxseq._kernels.alignment.log_space import LOG_ZERO
from jaxseq._kernels.offsets import offset_math, validity


class Emissions(NamedTuple):
    """The log-probability that each state emits each frame."""

    blank: Array
    """`[N]`."""
    labels: Array
    """`[N, S]`."""
    is_repeat: Array
    """`[N, S + 1]`: which blanks lie between equal labels, and so cannot be skipped."""

    def scores(self) -> Array:
        """Of every state, for one frame or for all."""
        blanks = jnp.broadcast_to(self.blank[..., None], self.is_repeat.shape)
        return jnp.concatenate([blanks, self.labels], -1)


class Trellis(NamedTuple):
    emissions: Emissions
    label_lengths: Array
    is_valid: Array
    """`[B]`: whether the labels are valid."""


def _pad_labels(
    ids: Array, offsets: Array, lengths: Array, classes: int, blank: int, max_labels: int
) -> tuple[Array, Array]:
    """The `[B, S]` labels, padded with -1, and whether each sequence's are valid."""
    positions = iota(max_labels)[None]
    is_label = positions < lengths[:, None]
    labels = jnp.where(is_label, take_rows(ids, offsets[:-1, None] + positions), -1)
    is_bad = is_label & ~(in_range(labels, classes) & (labels != blank))
    # A float sum, as in `any_true`: on CPU a reduction of booleans is slow to compile.
    is_valid = (is_bad.astype(np.float32).sum(1) == 0) & (lengths <= max_labels)
    return labels, is_valid & validity.is_readable(offsets, len(ids))


def build(
    log_probs: Array, offsets: Array, ids: Array, label_offsets: Array, blank: int, max_labels: int
) -> Trellis:
    """Every sequence gets S = `max_labels`. No path goes through a label that is padding."""
    label_lengths, classes = offset_math.lengths(label_offsets), log_probs.shape[1]
    labels, is_valid = _pad_labels(ids, label_offsets, label_lengths, classes, blank, max_labels)
    frame_labels = take_rows(labels, offset_math.segment_ids(offsets, len(log_probs)))  # [N, S]
    options: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    scores = jnp.take_along_axis(log_probs, jnp.clip(frame_labels, 0, classes - 1), 1, **options)
    scores = jnp.where(frame_labels >= 0, scores, LOG_ZERO)
    is_repeat = jnp.pad(frame_labels[:, 1:] == frame_labels[:, :-1], [(0, 0), (1, 1)])
    emissions = Emissions(log_probs[:, blank], scores, is_repeat)
    return Trellis(emissions, jnp.clip(label_lengths, 0, max_labels), is_valid)


def initial_states(blanks: Array, emissions: Emissions) -> Array:
    """`[B, 2S + 1]` states, with all paths in the given blanks."""
    states = iota(2 * emissions.labels.shape[1] + 1)[None]
    impossible = jnp.full(states.shape, LOG_ZERO, emissions.blank.dtype)
    return where_rows(states != blanks[:, None], impossible)


def transition(
    states: Array, is_repeat: Array, combine: Callable[[Array, Array], Array], reverse: bool = False
) -> Array:
    """Combines each state's predecessors, or in reverse its successors.

    `blank'[k]` is the last two terms of `label'[k]`, which so takes one ⊕ and not two. In reverse
    a blank pairs with the label after it, and label k with blank k + 1.
    """
    blanks, labels = jnp.split(states, [len(is_repeat)])
    neighbors = pad_rows(labels, before=int(not reverse), after=int(reverse), value=LOG_ZERO)
    new_blanks = combine(blanks, neighbors)
    to_labels = jnp.where(is_repeat, blanks, new_blanks)
    new_labels = combine(labels, to_labels[1:] if reverse else to_labels[:-1])
    return jnp.concatenate([new_blanks, new_labels])


def final_states(states: Array, label_lengths: Array) -> tuple[Array, Array]:
    """The scores of the last blank and of the last label, by one-hot sums.

    With n labels those are state n, and state S + n.
    """
    max_labels = states.shape[1] // 2
    past_last_blank = iota(states.shape[1])[None] - label_lengths[:, None]
    is_label = (past_last_blank == max_labels) & (label_lengths > 0)[:, None]
    blank = jnp.where(past_last_blank == 0, states, 0).sum(1)
    label = jnp.where(is_label, states, 0).sum(1)
    return blank, where_rows(label_lengths > 0, label, LOG_ZERO)
