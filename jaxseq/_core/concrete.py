"""Reading a batch on the host, where it is concrete, to check it."""

import numpy as np
from jax import Array

from jaxseq._base import checks
from jaxseq._kernels.offsets.offset_math import Levels


def host_lengths(levels: Levels) -> np.ndarray | None:
    """The lengths of the innermost sequences in use as a NumPy array, or None while traced."""
    count, lengths = len(levels[0]) - 1, None
    for level in levels:
        host = checks.concrete(level)
        if host is None:
            return None
        lengths, count = host[1 : count + 1] - host[:count], int(host[count])
    return lengths


def host_values(values: Array, levels: Levels) -> np.ndarray | None:
    """The values in use as a NumPy array, or None while they or the offsets are traced."""
    host, lengths = checks.concrete(values), host_lengths(levels)
    return None if host is None or lengths is None else host[: lengths.sum()]


def slots_in_use(levels: Levels) -> list[int | None]:
    """How many slots of each level are in use; None where that is traced."""
    counts: list[int | None] = [len(levels[0]) - 1]
    for host in map(checks.concrete, levels):
        counts.append(None if host is None or counts[-1] is None else int(host[counts[-1]]))
    return counts[1:]


def is_empty(values: Array, levels: Levels) -> bool:
    """Whether a batch is known to hold nothing. Empty lists have no dtype, so any will do."""
    return not values.size or slots_in_use(levels)[-1] == 0
