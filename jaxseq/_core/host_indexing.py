"""`r[i]` and `r[a:b]`. Concrete batches are cut on the host, where new lengths compile nothing."""

import numpy as np
from jax import Array
from jax.core import Tracer

from jaxseq._base import checks, coerce
from jaxseq._kernels.offsets import Levels


def offsets_on_host(offsets: Array, action: str = "Indexing", fix: str = "") -> np.ndarray:
    """The offsets as a NumPy array, for an action that cannot be traced."""
    host = checks.concrete(offsets)
    if host is None:
        fix = fix or "Use take, which can be traced."
        raise TypeError(f"{action} needs concrete offsets, but these are traced. {fix}")
    return host


def select(values: Array, levels: Levels, index: slice | np.ndarray) -> tuple[Array, Levels]:
    """The sequences `index` of the outermost level, or without levels the rows `index`."""
    chosen = []
    for level in map(offsets_on_host, levels):
        starts, lengths = level[:-1][index], np.diff(level)[index]
        offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
        index = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)
        chosen.append(coerce.on_device(offsets))
    if isinstance(values, Tracer):
        return values[index], chosen
    return coerce.on_device(np.asarray(values)[index]), chosen
