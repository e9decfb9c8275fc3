"""The argument checks that the alignment ops share."""

from typing import Any

from jax import Array

from jaxseq._base import checks
from jaxseq._core import levels as level_checks
from jaxseq._core import unpacking
from jaxseq._core.concrete import host_lengths, host_values
from jaxseq._core.ragged import Ragged, repack

_ROUND_TO = 16  # Of the default `max_labels`, so that eager calls share their compiled code.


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


def check_ctc(
    logits: Any, labels: Any, blank: Any, max_labels: Any, op: str
) -> tuple[Ragged, dict[str, int]]:
    """Returns the labels as int32, and the options of the trellis."""
    values, offsets = unpack_scores(logits, "logits", op)
    given, label_offsets = unpacking.unpack_flat(labels, "labels", op)
    ids = unpacking.as_index_values(given, [label_offsets], "labels", ndim=1)
    classes = values.shape[1]
    level_checks.paired([offsets], [label_offsets], "logits", "labels")
    blank = as_blank(blank, classes)
    if (host := host_values(ids, [label_offsets])) is not None:
        checks.check_range(host, classes, "labels", f"logits has {classes} classes.")
        if (host == blank).any():
            raise ValueError(
                f"labels holds {blank}, which is the blank. Leave blanks and padding out of the "
                "labels, or name another class as blank=."
            )
    lengths = host_lengths([label_offsets])
    longest = None if lengths is None else int(lengths.max(initial=0))
    size = checks.resolve_size(longest, max_labels, "max_labels", "labels")
    if max_labels is None:
        size += -size % _ROUND_TO
    max_labels = max(min(size, len(ids)), 1)
    checks.check_size(len(values) * (2 * max_labels + 1), "capacity * (2 * max_labels + 1)")
    return repack(ids, [label_offsets]), {"blank": blank, "max_labels": max_labels}
