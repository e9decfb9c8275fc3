"""One field of a stream of examples, held to one dtype and shape."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from jaxseq._base import dtypes, narrowing
from jaxseq._core.ragged import nest
from jaxseq._data import host


class Field:
    """A field with one capacity for each of its ragged levels, and so with none if it is plain."""

    def __init__(self, name: Any, capacities: tuple[int, ...] = ()) -> None:
        self.name, self.capacities = name, capacities
        self.dtype: np.dtype | None = None  # Unknown while there have only been empty lists.
        self.row: tuple[int, ...] = ()
        self.guess = np.dtype(np.float32), self.row  # What those suggest.
        self.is_final = False  # Once a batch has gone out.
        self.has_warned = False

    def label(self, index: int) -> str:
        return f"Field {self.name!r} of example {index}"

    def settle(self, values: np.ndarray, index: int) -> None:
        """Takes note of the `[M, ...]` values of the example `index`, and refuses a change."""
        dtype, row = dtypes.canonical(values.dtype), values.shape[1:]
        if self.dtype is None:
            self.dtype, self.row = dtype, row
        if row != self.row:
            raise ValueError(
                f"{self.label(index)} has {'trailing ' if self.capacities else ''}shape {row}, but "
                f"earlier ones had {self.row}. Only the length of a field in capacity may vary."
            )
        common = host.common_dtype([self.dtype, dtype]) if dtype != self.dtype else dtype
        if self.is_final and common != self.dtype:
            raise ValueError(
                f"{self.label(index)} has dtype {values.dtype}, but earlier batches had "
                f"{self.dtype}. Cast the field in every example, as in np.asarray(x, np.{common})."
            )
        self.dtype = common

    def finalise(self) -> None:
        if self.dtype is None:
            self.dtype, self.row = dtypes.canonical(self.guess[0]), self.guess[1]
        self.is_final = True

    def pack(
        self,
        parts: Sequence[np.ndarray],
        levels: Sequence[np.ndarray],
        batch: int,
        example_at: Callable[[int], int],
    ) -> Any:
        """Pads flat values, given in parts of any dtype, and their offsets to the fixed sizes."""
        sizes, end = (batch, *self.capacities), 0
        values = np.zeros((sizes[-1], *self.row), self.dtype)
        for part in filter(len, parts):
            try:
                values[end : end + len(part)] = narrowing.cast_exactly(part, self.dtype, "")
            except ValueError:
                for slot in range(len(part)):  # To name the example.
                    name = self.label(example_at(_outermost(end + slot, levels)))
                    narrowing.cast_exactly(part[slot : slot + 1], self.dtype, name)
            end += len(part)
        self.warn_if_blurred(parts, values.dtype)
        return nest(values, [_extended(*level) for level in zip(levels, sizes, strict=False)])

    def warn_if_blurred(self, parts: Sequence[np.ndarray], dtype: np.dtype) -> None:
        if not self.has_warned:
            self.has_warned = narrowing.warn_if_blurred(parts, dtype, f"Field {self.name!r}")


def refuse_oversized(fields: Sequence[Field], index: int, sizes: Sequence[int]) -> NoReturn:
    """For the example `index`, which needs `sizes` slots of all the capacities."""
    limits = [(field, capacity) for field in fields for capacity in field.capacities]
    size, (field, capacity) = next(x for x in zip(sizes, limits, strict=True) if x[0] > x[1][1])
    raise ValueError(
        f"{field.label(index)} needs {size} slots, but its capacity is {capacity}. "
        "Raise the capacity, or shorten or filter out the example."
    ) from None


def _outermost(slot: int, levels: Sequence[np.ndarray]) -> int:
    for offsets in reversed(levels):
        slot = int(offsets.searchsorted(slot, "right")) - 1
    return slot


def _extended(offsets: np.ndarray, batch: int) -> Any:
    result = np.full(batch + 1, offsets[-1], np.int32)
    result[: len(offsets)] = offsets
    return result
