"""The named tuples that ops return."""

from typing import Generic, NamedTuple

import jax
from jax import Array

from jaxseq._core.ragged import Ragged, V


class TopK(NamedTuple, Generic[V]):
    """The result of `top_k` and `knn`: two arrays, or two `Ragged` batches with equal offsets.

    Attributes:
        values: The chosen elements, best first.
        indices: Their int32 indices along the axis, or positions in their sequence.

    Example:
        >>> values, indices = js.top_k(jnp.array([5, 9, 7]), 1)
        >>> print(values, indices)
        [9] [1]
    """

    values: V
    indices: V


class Decoded(NamedTuple):
    """The result of `ctc_align`, `ctc_decode` and `viterbi`.

    Attributes:
        labels: A `Ragged` of int32 classes.
        scores: `[B]`. They are differentiable.

    Example:
        >>> labels, scores = js.viterbi(js.from_list([[[0.0, 2.0]]]), jnp.zeros((2, 2)))
        >>> labels.tolist(), scores.tolist()
        ([[1]], [2.0])
    """

    labels: Ragged
    scores: Array


jax.export.register_namedtuple_serialization(TopK, serialized_name="jaxseq.TopK")
jax.export.register_namedtuple_serialization(Decoded, serialized_name="jaxseq.Decoded")
