"""The same sequences in buffers of other sizes."""

import itertools

import jax.numpy as jnp
from jax import Array

from jaxseq._base.indexing import pad_rows
from jaxseq._kernels import offsets as offset_math
from jaxseq._kernels import validity
from jaxseq._kernels.offsets import Levels


def _fitted(x: Array, size: int) -> Array:
    """Cut to `size`, or with its last entry repeated."""
    return jnp.concatenate([x[:size], jnp.broadcast_to(x[-1], max(size - len(x), 0))])


def resized(x: Array, levels: Levels, sizes: tuple[int, ...]) -> tuple[Array, Levels]:
    """`sizes` is B and then each level's capacity. The result is invalid if anything is lost."""
    result, capacities = [], offset_math.capacities(levels, len(x))
    for at, (batch, size) in enumerate(itertools.pairwise(sizes)):
        offsets = offset_math.innermost(levels[: at + 1])
        cuts = _fitted(offsets, batch + 1)
        bad = ~validity.is_valid(levels[at], capacities[at]) | (cuts[-1] != offsets[-1])
        unreadable = ~validity.is_readable(levels[at], capacities[at])
        wrong = pad_rows(unreadable, after=batch - len(unreadable))
        result.append(validity.invalidate(cuts, size, wrong, bad=bad))
    x = offset_math.without_tail(x, offsets)
    return validity.mark_slots(pad_rows(x, after=sizes[-1] - len(x)), result), tuple(result)
