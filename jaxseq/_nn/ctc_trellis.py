"""The states that CTC's paths go through.

A sequence with S labels has S + 1 blanks around them. A row of states holds all blanks, and then
all labels. In each frame a path stays, moves on, or skips the blank between two distinct labels.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import checks
from jaxseq._base.indexing import iota, pad_rows, take_rows, where_rows, within
from jaxseq._core import pairing, unpacking
from jaxseq._core.concrete import host_lengths, host_values
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels import validity
from jaxseq._kernels.log_space import ZERO
from jaxseq._nn.decoded import as_blank, unpack_scores

_ROUND_TO = 16  # The default `max_labels`, so that eager calls share their compiled code.


class Frames(NamedTuple):
    """What a path meets in each frame."""

    blank: Array
    """`[N]` log-probabilities."""
    labels: Array
    """`[N, S]`: those of the sequence's labels."""
    repeats: Array
    """`[N, S + 1]`: which blanks lie between equal labels, and so cannot be skipped."""

    def scores(self) -> Array:
        """Of every state, for one frame or for all."""
        blanks = jnp.broadcast_to(self.blank[..., None], self.repeats.shape)
        return jnp.concatenate([blanks, self.labels], -1)


class Trellis(NamedTuple):
    frames: Frames
    counts: Array
    sound: Array
    """`[B]`: whether the labels are valid."""


def build(logs: Array, offsets: Array, ids: Array, cuts: Array, blank: int, most: int) -> Trellis:
    counts, classes = offset_math.lengths(cuts), logs.shape[1]
    real = iota(most)[None] < counts[:, None]
    labels = jnp.where(real, take_rows(ids, cuts[:-1, None] + iota(most)[None]), -1)
    strays = (real & ~(within(labels, classes) & (labels != blank))).astype(np.float32).sum(1)
    sound = (strays == 0) & (counts <= most) & validity.is_readable(cuts, len(ids))
    own = take_rows(labels, offset_math.segment_ids(offsets, len(logs)))
    found = jnp.take_along_axis(
        logs,
        jnp.clip(own, 0, classes - 1),
        1,
        mode="promise_in_bounds",
        wrap_negative_indices=False,
    )
    repeats = jnp.pad(own[:, 1:] == own[:, :-1], [(0, 0), (1, 1)])
    frames = Frames(logs[:, blank], jnp.where(own >= 0, found, ZERO), repeats)
    return Trellis(frames, jnp.clip(counts, 0, most), sound)


def starting_at(blanks: Array, frames: Frames) -> Array:
    """`[B, 2S + 1]` states, with all paths in the given blanks."""
    states = iota(2 * frames.labels.shape[1] + 1)[None]
    return where_rows(states != blanks[:, None], jnp.full(states.shape, ZERO, frames.blank.dtype))


def advance(
    states: Array, repeats: Array, add: Callable[[Array, Array], Array], reverse: bool = False
) -> Array:
    """Combines, for each state, those from which a path can come to it."""
    blanks, labels = jnp.split(states, [len(repeats)])
    to_blanks = add(blanks, pad_rows(labels, int(not reverse), int(reverse), ZERO))
    through = jnp.where(repeats, blanks, to_blanks)
    return jnp.concatenate([to_blanks, add(labels, through[1:] if reverse else through[:-1])])


def endings(states: Array, counts: Array) -> tuple[Array, Array]:
    """The scores of the last blank and of the last label."""
    is_end = iota(states.shape[1])[None] - counts[:, None]
    is_label = (is_end == states.shape[1] // 2) & (counts > 0)[:, None]
    blank, label = (jnp.where(flags, states, 0).sum(1) for flags in (is_end == 0, is_label))
    return blank, where_rows(counts > 0, label, ZERO)


def unpack_arguments(
    logits: Any, labels: Any, blank: Any, max_labels: Any, op: str
) -> tuple[tuple[Array, Array, Array, Array], dict[str, Any]]:
    """Returns the arguments of `build`, with the logits in place of their logarithms."""
    values, offsets = unpack_scores(logits, "logits", op)
    given, cuts = unpacking.unpack_flat(labels, "labels", op)
    ids, classes = unpacking.as_places(given, [cuts], "labels", ndim=1), values.shape[1]
    pairing.check_same_batch(offsets, cuts, "logits and labels")
    blank = as_blank(blank, classes)
    if (host := host_values(ids, [cuts])) is not None:
        checks.check_range(host, classes, "labels", f"logits has {classes} classes.")
        if (host == blank).any():
            raise ValueError(
                f"labels holds {blank}, which is the blank. Leave blanks and padding out of the "
                "labels, or name another class as blank=."
            )
    lengths = host_lengths([cuts])
    longest = None if lengths is None else int(lengths.max(initial=0))
    most = checks.fit(longest, max_labels, "max_labels", "labels")
    most = max(min(most + -most % _ROUND_TO if max_labels is None else most, len(ids)), 1)
    checks.check_size(len(values) * (2 * most + 1), "capacity * (2 * max_labels + 1)")
    return (values, offsets, ids, cuts), {"blank": blank, "most": most}
