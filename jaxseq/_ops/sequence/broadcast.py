"""From one row for each sequence to one for each slot."""

from __future__ import annotations

from typing import Any

from jax import Array

from jaxseq._base import coerce
from jaxseq._base.coerce import Values
from jaxseq._core import unpacking
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged, V, offsets_only, unpack
from jaxseq._core.roles import (
    PerSequence,
    PerSlot,
)
from jaxseq._kernels.segment import segment_reduce


@op(cost=1, moves=True)
def _broadcast(like: Ragged, x: PerSequence[Array]) -> PerSlot[Array]:
    return segment_reduce.broadcast(x, like.offsets, like.capacity)


def broadcast(x: Values | Ragged[Any], like: Ragged[V]) -> Ragged[V]:
    """Copies row `i` of `x` to every slot of sequence `i`: the transpose of `sum`.

    Args:
        x: `[B, ...]`. For nested `like`, a row for each innermost sequence, as `sum` returns.
        like: The batch whose offsets and capacity the result takes.

    Example:
        >>> r = js.from_list([[1.0, 3.0], [5.0]])
        >>> r - js.broadcast(js.mean(r), r)
        Ragged([[-1., 1.], [0.]], dtype=float32, capacity=3)
    """
    values, own_levels = unpack(like, "like")
    x, levels = unpacking.one_per_sequence(x, own_levels, "x")
    source, batch = coerce.as_array(x, "x"), len(levels[-1]) - 1
    if source.shape[:1] != (batch,):
        raise ValueError(
            f"x must have one row for each of the {batch} sequences, got shape {source.shape}."
        )
    return _broadcast(offsets_only(levels, len(values)), source)
