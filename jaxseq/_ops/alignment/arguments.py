"""The argument checks that the alignment ops share."""

from typing import Any

from jax import Array

from jaxseq._base import checks
from jaxseq._core import unpacking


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
