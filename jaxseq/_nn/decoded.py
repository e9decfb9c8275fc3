"""What the ops for alignment and decoding share: their result, and their scores for each class."""

from typing import Any, NamedTuple

import jax
from jax import Array

from jaxseq._base import checks
from jaxseq._core import unpacking
from jaxseq._core.ragged import Ragged


class Decoded(NamedTuple):
    """The result of `ctc_align`, `ctc_decode` and `viterbi`.

    Example:
        >>> labels, scores = js.viterbi(js.from_list([[[0.0, 2.0]]]), jnp.zeros((2, 2)))
        >>> labels.tolist(), scores.tolist()
        ([[1]], [2.0])
    """

    labels: Ragged
    """int32 classes."""
    scores: Array
    """`[B]`. They carry gradient."""


jax.export.register_namedtuple_serialization(Decoded, serialized_name="jaxseq.Decoded")


def unpack_scores(r: Any, name: str, op: str) -> tuple[Array, Array]:
    values, offsets = unpacking.unpack_flat(r, name, op)
    checks.check_real(values.dtype, name)
    if values.ndim != 2 or not values.shape[1]:
        raise ValueError(f"{name} must be [N, V], with a score for each class; got {values.shape}.")
    return values, offsets


def as_blank(blank: Any, classes: int) -> int:
    number = checks.as_int(blank, "blank")
    if not 0 <= number < classes:
        raise ValueError(
            f"blank is {number}, but logits has {classes} classes. The last is {classes - 1}."
        )
    return number
