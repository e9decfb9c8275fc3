"""One field of a stream of examples, held to one dtype and shape."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import numpy as np

from jaxseq._base import dtypes, narrowing
from jaxseq._data import host

_Levels = Sequence[np.ndarray]
Flat = tuple[Sequence[np.ndarray], _Levels]
"""A field of some examples: flat values, in parts of any dtypes, and each level's offsets."""
_MAX_BYTES = 2**36  # Of one field in one batch.


class Field:
    """A field with one capacity for each of its ragged levels, and so with none if it is plain."""

    def __init__(self, name: Any, capacities: tuple[int, ...] = ()) -> None:
        self.name, self.capacities = name, capacities
        self.dtype: np.dtype | None = None  # Unknown while there have only been empty lists.
        self.row: tuple[int, ...] = ()
        self.guess = np.dtype(np.float32), self.row  # What those suggest.
        self.awaits_shape = False  # A column's type has trailing axes, but not their sizes.
        self.is_final = False  # Once a batch has gone out.

    def label(self, index: int) -> str:
        return f"Field {self.name!r} of example {index}"

    def check_type(self, values: np.ndarray, index: int) -> None:
        """Records the type of the `[M, ...]` values of example `index`, and refuses a change."""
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

    def check_bytes(self, batch: int, shards: int) -> None:
        shape = (shards * (batch, *self.capacities)[-1], *self.row)
        if (size := math.prod(shape) * np.dtype(self.dtype).itemsize) > _MAX_BYTES:
            raise ValueError(
                f"Field {self.name!r} would take {size >> 30} GiB in each batch, as {shape[0]} "
                f"elements of shape {self.row}, but may take at most {_MAX_BYTES >> 30} GiB. "
                f"Lower {'its capacity' if self.capacities else 'num_sequences'}."
            )

    def finalize(self) -> None:
        if self.dtype is None:
            self.dtype, self.row = dtypes.canonical(self.guess[0]), self.guess[1]
        self.is_final = True

    def size(self, batch: int) -> int:
        """Roughly how many numbers it takes in a batch."""
        return batch + sum(self.capacities or [batch]) * math.prod(self.row)

    def narrowed(
        self, parts: Sequence[np.ndarray], levels: _Levels, index_of: Callable[[int], int]
    ) -> np.ndarray:
        """Joins flat values of any dtypes in the field's. `index_of` gives a row's example."""
        done = [np.zeros((0, *self.row), self.dtype)]
        for part in filter(len, parts):
            try:
                done.append(narrowing.cast_exactly(part, self.dtype, ""))
            except ValueError:
                for slot, row in enumerate(part, sum(map(len, done))):  # To name the example.
                    name = self.label(index_of(_outermost(slot, levels)))
                    narrowing.cast_exactly(np.asarray(row), self.dtype, name)
                raise
        self.check_rounding(parts, done[0].dtype)
        return done[1] if len(done) == 2 else np.concatenate(done)

    def pack(
        self, values: np.ndarray, levels: _Levels, bounds: np.ndarray, batch: int
    ) -> list[Any]:
        """Pads the rows between each two `bounds`. Returns stacks of offsets, then of values."""
        stacks, sizes = [], (batch, *self.capacities)
        for offsets, size in zip(levels, sizes, strict=False):
            rows = offsets[np.minimum(bounds[:-1, None] + np.arange(size + 1), bounds[1:, None])]
            stacks.append((rows - rows[:, :1]).astype(np.int32))
            bounds = offsets[bounds]
        padded = np.zeros((len(bounds) - 1, sizes[-1], *self.row), self.dtype)
        for i, (start, end) in enumerate(itertools.pairwise(bounds.tolist())):
            padded[i, : end - start] = values[start:end]
        return [*stacks, padded]

    def check_rounding(self, parts: Sequence[np.ndarray], dtype: np.dtype) -> None:
        narrowing.check_rounding(parts, dtype, f"Field {self.name!r}")


class Schema:
    """All fields of a stream: those with a capacity, and then the others of the first example."""

    def __init__(self, ragged: list[Field], stored_types: dict[str, Any]) -> None:
        self.fields, self.stored_types, self.is_complete = ragged, stored_types, False

    def match(self, names: Collection[Any], index: int) -> None:
        """Holds the `names` of the example `index` to those of the first."""
        known = [field.name for field in self.fields]
        for name in (name for name in known if name not in names):
            raise ValueError(
                f"Example {index} is missing the field {name!r}; it has {list(names)}."
            )
        for name in (name for name in names if name not in known):
            if self.is_complete:
                raise ValueError(f"Example {index} has the field {name!r}, unlike earlier ones.")
            self.fields.append(Field(name))
        if self.stored_types and not self.is_complete:
            self.restore_types()
        self.is_complete = True

    def types(self) -> dict[str, Any]:
        return {str(x.name): {"dtype": str(x.dtype), "shape": x.row} for x in self.fields}

    def restore_types(self) -> None:
        if self.stored_types.keys() != self.types().keys():
            raise ValueError(
                f"state is from examples with the fields {list(self.stored_types)}, but these "
                f"have {list(self.types())}. Resume on the same source."
            )
        for field in self.fields:
            stored = self.stored_types[str(field.name)]
            field.dtype, field.row = np.dtype(stored["dtype"]), tuple(stored["shape"])
            field.finalize()

    def refuse_oversized(self, index: int, sizes: Sequence[int]) -> NoReturn:
        """For the example `index`, which needs `sizes` slots of all the capacities."""
        limits = [(field, capacity) for field in self.fields for capacity in field.capacities]
        pairs = zip(sizes, limits, strict=True)
        size, (field, capacity) = next((size, x) for size, x in pairs if size > x[1])
        raise ValueError(
            f"{field.label(index)} needs {size} slots, but its capacity is {capacity}. "
            "Raise the capacity, or shorten or filter out the example."
        ) from None


def _outermost(slot: int, levels: _Levels) -> int:
    for offsets in reversed(levels):
        slot = int(offsets.searchsorted(slot, "right")) - 1
    return slot
