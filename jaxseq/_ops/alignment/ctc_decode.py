"""Decoding CTC's logits: greedily, or by prefix beam search.

Each prefix y has the probabilities p_blank and p_label of its alignments that end in a blank, and
in its last label. A frame with class probabilities P does

    p_blank'(y) = (p_blank(y) + p_label(y)) P[blank]
    p_label'(y) = p_label(y) P[last(y)]
    p_label'(y + c) += (p_blank(y) + (0 if c = last(y) else p_label(y))) P[c],

and keeps the W most likely prefixes.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import checks, dtypes
from jaxseq._base.indexing import iota, select_row, where_rows
from jaxseq._base.tracing.transforms import with_auto_sharding
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, nest
from jaxseq._core.results import Decoded
from jaxseq._core.roles import PerSequence, Resized
from jaxseq._kernels.alignment import log_space
from jaxseq._kernels.alignment.log_space import LOG_ZERO
from jaxseq._kernels.barrier import materialize
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.rearrange import selection
from jaxseq._kernels.recurrence.cells import scan_values
from jaxseq._kernels.scatter.gather_scatter import gather_along
from jaxseq._kernels.scatter.small_tables import index_mask, take
from jaxseq._kernels.segment.segment_reduce import segment_sum
from jaxseq._kernels.top_k.top_k import top_k_keys
from jaxseq._ops.alignment.arguments import as_blank, unpack_scores

MAX_BEAM = 4096  # Each frame compares every prefix with every other.


class _Beam(NamedTuple):
    """W prefixes, best first. They have any length, so a hash of 64 bits stands for each."""

    scores: Array
    """`[2, W]`: log p_blank and log p_label."""
    last: Array
    """`[W]` labels; the blank for the empty prefix."""
    hashes: Array
    """`[W, 4]` uint32: that of the prefix, and that of the prefix without its last label."""


def _extend_hashes(hashes: Array, labels: Array) -> Array:
    """A Feistel network, so that appending one label to distinct hashes keeps them distinct."""
    left, right = hashes[:, 0], hashes[:, 1] + labels.astype(np.uint32) + np.uint32(1)
    for factor in (0x85EBCA6B, 0xC2B2AE35, 0x9E3779B1, 0x27D4EB2F):
        mixed = (right ^ (right >> 15)) * np.uint32(factor)
        left, right = right, left ^ mixed ^ (mixed >> 13)
    return jnp.concatenate([jnp.stack([left, right], 1), hashes[:, :2]], 1)


def _beam_step(beam: _Beam, log_probs: Array, blank: int) -> tuple[_Beam, Any]:
    """One frame. Also gives each new prefix's backpointer, and the label that it appended."""
    (p_blank, p_label), last, hashes = beam
    width, classes = len(last), len(log_probs)
    p_total = log_space.logaddexp(p_blank, p_label)
    is_last = iota(classes)[None] == last[:, None]
    extended = jnp.where(is_last, p_blank[:, None], p_total[:, None]) + log_probs[None]  # [W, V]

    # An extended prefix may be in the beam already. Its probability then merges into that one.
    is_alive = ~log_space.is_zero(p_total)
    is_parent = hashes[:, 2, None] == hashes[None, :, 0]
    is_parent &= hashes[:, 3, None] == hashes[None, :, 1]
    parent = jnp.where(is_parent & is_alive[None], iota(width)[None], -1).max(1)
    duplicate = jnp.where(is_alive & (parent >= 0) & (last != blank), parent * classes + last, -1)
    merged = jnp.where(duplicate >= 0, take(extended.ravel(), duplicate), LOG_ZERO)
    p_blank = p_total + log_probs[blank]
    p_label = log_space.logaddexp(p_label + take(log_probs, last), merged)
    extended = jnp.where(iota(classes)[None] == blank, LOG_ZERO, extended).ravel()
    extended = jnp.where(index_mask(duplicate, size=len(extended)), LOG_ZERO, extended)

    candidates = jnp.concatenate([log_space.logaddexp(p_blank, p_label), extended])
    best = lax.top_k(top_k_keys(candidates, largest=True), width)[1]
    is_extended = best >= width
    source, label = jnp.divmod(best - width, classes)
    source, label = jnp.where(is_extended, source, best), jnp.where(is_extended, label, blank)
    old = take(_Beam(jnp.stack([p_blank, p_label], 1), last, hashes), source)
    new_scores = jnp.stack(
        [jnp.full(width, LOG_ZERO, log_probs.dtype), take(extended, best - width)]
    )
    scores = jnp.where(is_extended[None], new_scores, old.scores.T)
    scores, maximum = log_space.subtract_max(scores.ravel())
    hashes = where_rows(is_extended, _extend_hashes(old.hashes, label), old.hashes)
    beam = _Beam(scores.reshape(2, width), jnp.where(is_extended, label, old.last), hashes)
    return beam, (jnp.stack([source, label], 1), maximum)


def _beam_search(log_probs: Array, offsets: Array, blank: int, width: int) -> tuple[Array, Array]:
    """The label that the best prefix appended in each frame, or the blank, and its score."""

    def backtrace(index: Array, backpointers: Array) -> tuple[Array, Array]:
        source, label = select_row(backpointers, index)
        return source, label

    scores = jnp.full((2, width), LOG_ZERO, log_probs.dtype).at[0, 0].set(0)
    empty = _Beam(scores, jnp.full(width, blank, np.int32), jnp.zeros((width, 4), np.uint32))
    batch = len(offsets) - 1
    init = jax.tree.map(lambda x: jnp.broadcast_to(x, (batch, *x.shape)), empty)
    step = functools.partial(_beam_step, blank=blank)
    beam, (backpointers, maxima) = scan_values(step, init, log_probs, offsets)
    labels = scan_values(backtrace, jnp.zeros(batch, np.int32), backpointers, offsets, True)[1]
    total = segment_sum(maxima, offsets) + log_space.logaddexp(*beam.scores[:, :, 0].T)
    return labels, log_space.clip_to_zero(total)


def _greedy(log_probs: Array, offsets: Array, blank: int) -> tuple[Array, Array]:
    path = lax.argmax(log_probs, 1, np.int32)
    is_new = (path != jnp.roll(path, 1)) | (offset_math.start_flags(offsets, len(path), False) > 0)
    scores = segment_sum(gather_along(log_probs, path[:, None], 1)[:, 0], offsets)
    return jnp.where(is_new, path, blank), scores


@op
@with_auto_sharding
def _ctc_decode(
    logits: Ragged, *, blank: int, width: int
) -> tuple[Resized[Ragged], PerSequence[Array]]:
    offsets = logits.offsets
    log_probs = materialize(log_space.log_softmax(logits.values, offsets))
    if width == 1:
        labels, scores = _greedy(log_probs, offsets, blank)
    else:
        labels, scores = _beam_search(log_probs, offsets, blank, width)
    kept = nest(*selection.by_mask(labels, [offsets], labels != blank, 0))
    return kept, log_space.to_inf(scores).astype(dtypes.mean_dtype(logits.dtype))


def ctc_decode(logits: Ragged, *, blank: int = 0, beam: int = 1) -> Decoded:
    """The most likely labels of each sequence, with repeats merged and blanks dropped.

    Args:
        logits: `[N, V]`. They go through `log_softmax` over V here.
        blank: The class that emits nothing.
        beam: 1 decodes greedily, and scores that one path. More, up to 4096, is the width of a
            prefix beam search, which sums the paths of each prefix, and is exact if none is pruned.

    Returns:
        The labels, with a capacity of N, and their `[B]` log-probabilities.

    Example:
        >>> logits = js.from_list([jax.nn.one_hot(jnp.array([1, 1, 0, 1]), 2) * 9])
        >>> js.ctc_decode(logits).labels
        Ragged([[1, 1]], dtype=int32, capacity=4)
    """
    values, _ = unpack_scores(logits, "logits", "ctc_decode")
    width = checks.as_size(beam, "beam", minimum=1)
    if width > MAX_BEAM:
        raise ValueError(f"beam is {width}, but at most {MAX_BEAM} is allowed.")
    checks.check_size(width * (values.shape[1] + 1), "beam * (V + 1)")
    return Decoded(*_ctc_decode(logits, blank=as_blank(blank, values.shape[1]), width=width))
