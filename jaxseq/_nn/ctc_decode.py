"""Reading labels off CTC's logits."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import checks, dtypes
from jaxseq._base.indexing import iota, select_row, where_rows
from jaxseq._base.transforms import jit, on_any_mesh
from jaxseq._core.ragged import Ragged, nest
from jaxseq._kernels import log_space, selection, validity
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels.barrier import pinned
from jaxseq._kernels.gather_scatter import gather_along
from jaxseq._kernels.log_space import ZERO
from jaxseq._kernels.segment_reduce import segment_sum
from jaxseq._kernels.small_tables import marks, take
from jaxseq._kernels.top_k import as_ranked
from jaxseq._nn.decoded import Decoded, as_blank, unpack_scores
from jaxseq._recurrent.scan import sweep

MAX_BEAM = 4096  # Each frame compares every prefix with every other.


class _Beam(NamedTuple):
    """W prefixes, best first. They have any length, so a hash of 64 bits stands for each."""

    scores: Array
    """`[2, W]`: of the paths that end in a blank, and of those that end in the last label."""
    last: Array
    """`[W]` labels; the blank for the empty prefix."""
    hashes: Array
    """`[W, 4]` uint32: that of the prefix, and that of the prefix without its last label."""


def _extended(hashes: Array, labels: Array) -> Array:
    """A Feistel network, so that no two hashes meet by taking the same label."""
    left, right = hashes[:, 0], hashes[:, 1] + labels.astype(np.uint32) + np.uint32(1)
    for factor in (0x85EBCA6B, 0xC2B2AE35, 0x9E3779B1, 0x27D4EB2F):
        mixed = (right ^ (right >> 15)) * np.uint32(factor)
        left, right = right, left ^ mixed ^ (mixed >> 13)
    return jnp.concatenate([jnp.stack([left, right], 1), hashes[:, :2]], 1)


def _search(beam: _Beam, logs: Array, blank: int) -> tuple[_Beam, Any]:
    """One frame. Also gives each new prefix's place in the old beam, and the label that it took."""
    (after_blank, after_label), last, hashes = beam
    width, classes, either = len(last), len(logs), log_space.add(after_blank, after_label)
    is_last = iota(classes)[None] == last[:, None]
    longer = jnp.where(is_last, after_blank[:, None], either[:, None]) + logs[None]
    # A longer prefix may be in the beam already. Its paths then go to that one.
    alive = ~log_space.is_zero(either)
    is_parent = (hashes[:, 2, None] == hashes[None, :, 0]) & (
        hashes[:, 3, None] == hashes[None, :, 1]
    )
    parent = jnp.where(is_parent & alive[None], iota(width)[None], -1).max(1)
    twin = jnp.where(alive & (parent >= 0) & (last != blank), parent * classes + last, -1)
    joined = jnp.where(twin >= 0, take(longer.ravel(), twin), ZERO)
    stays = either + logs[blank], log_space.add(after_label + take(logs, last), joined)
    longer = jnp.where(iota(classes)[None] == blank, ZERO, longer).ravel()
    longer = jnp.where(marks(twin, size=len(longer)), ZERO, longer)

    candidates = jnp.concatenate([log_space.add(*stays), longer])
    best = lax.top_k(as_ranked(candidates, largest=True), width)[1]
    grows, (source, label) = best >= width, jnp.divmod(best - width, classes)
    source, label = jnp.where(grows, source, best), jnp.where(grows, label, blank)
    kept = take(_Beam(jnp.stack(stays, 1), last, hashes), source)
    new = jnp.stack([jnp.full(width, ZERO, logs.dtype), take(longer, best - width)])
    scores, peak = log_space.centred(jnp.where(grows[None], new, kept.scores.T).ravel())
    hashes = where_rows(grows, _extended(kept.hashes, label), kept.hashes)
    beam = _Beam(scores.reshape(2, width), jnp.where(grows, label, kept.last), hashes)
    return beam, (jnp.stack([source, label], 1), peak)


def _best_prefix(logs: Array, offsets: Array, blank: int, width: int) -> tuple[Array, Array]:
    """The label that the winner took in each frame, or the blank, and its score."""

    def backward(place: Array, choices: Array) -> tuple[Array, Array]:
        source, label = select_row(choices, place)
        return source, label

    scores = jnp.full((2, width), ZERO, logs.dtype).at[0, 0].set(0)
    empty = _Beam(scores, jnp.full(width, blank, np.int32), jnp.zeros((width, 4), np.uint32))
    batch = len(offsets) - 1
    first = jax.tree.map(lambda x: jnp.broadcast_to(x, (batch, *x.shape)), empty)
    beam, (choices, peaks) = sweep(functools.partial(_search, blank=blank), first, logs, offsets)
    labels = sweep(backward, jnp.zeros(batch, np.int32), choices, offsets, reverse=True)[1]
    total = segment_sum(peaks, offsets) + log_space.add(*beam.scores[:, :, 0].T)
    return labels, log_space.at_most_zero(total)


def _best_path(logs: Array, offsets: Array, blank: int) -> tuple[Array, Array]:
    path = lax.argmax(logs, 1, np.int32)
    is_new = (path != jnp.roll(path, 1)) | (offset_math.entries(offsets, len(path), False) > 0)
    scores = segment_sum(gather_along(logs, path[:, None], 1)[:, 0], offsets)
    return jnp.where(is_new, path, blank), scores


@jit("blank", "width")
@on_any_mesh
def _ctc_decode(logits: Array, offsets: Array, *, blank: int, width: int) -> Decoded:
    logs = pinned(log_space.log_probabilities(logits, offsets))
    if width == 1:
        labels, scores = _best_path(logs, offsets, blank)
    else:
        labels, scores = _best_prefix(logs, offsets, blank, width)
    scores = validity.mark_unreadable(log_space.with_infinity(scores), offsets, len(logs))
    kept = nest(*selection.where_set(labels, [offsets], labels != blank, 0))
    return Decoded(kept, scores.astype(dtypes.of_mean(logits.dtype)))


def ctc_decode(logits: Ragged, *, blank: int = 0, beam: int = 1) -> Decoded:
    """The likeliest labels of each sequence, with repeats merged and blanks dropped.

    Args:
        logits: `[N, V]`. They go through `log_softmax` over V here.
        blank: The class that emits nothing.
        beam: 1 takes each frame's best class, and scores that one path. More, up to 4096, searches
            among so many prefixes and sums the paths of each, which is exact if none is pruned.

    Returns:
        The labels, with a capacity of N, and their `[B]` log-probabilities.

    Example:
        >>> logits = js.from_list([jax.nn.one_hot(jnp.array([1, 1, 0, 1]), 2) * 9])
        >>> js.ctc_decode(logits).labels
        Ragged([[1, 1]], dtype=int32, capacity=4)
    """
    values, offsets = unpack_scores(logits, "logits", "ctc_decode")
    width = checks.as_size(beam, "beam", minimum=1)
    if width > MAX_BEAM:
        raise ValueError(f"beam is {width}, but at most {MAX_BEAM} is allowed.")
    checks.check_size(width * (values.shape[1] + 1), "beam * (V + 1)")
    return _ctc_decode(values, offsets, blank=as_blank(blank, values.shape[1]), width=width)
