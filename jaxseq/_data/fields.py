"""Reading one field of a stream of examples, and holding it to one dtype and shape."""

from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxseq._base import coerce, dtypes
from jaxseq._core.ragged import nest
from jaxseq._data import host, lists

_INT64 = np.dtype(np.int64)
_PLAIN = frozenset([np.ndarray, list, int, float])


class Field:
    """A field with one array of a fixed shape in each example."""

    capacities: tuple[int, ...] = ()

    def __init__(self, name: Any) -> None:
        self.name = name
        self.dtype: np.dtype | None = None
        self.row: tuple[int, ...] = ()
        self.scalar: Any = None  # A Python type that is known to fit.

    def label(self, index: int) -> str:
        return f"Field {self.name!r} of example {index}"

    def to_array(self, value: Any, index: int) -> np.ndarray:
        """Always a copy, as the source may reuse its buffers."""
        if isinstance(value, list | tuple):
            coerce.leaf_types(value, self.label(index))
        try:
            return np.array(
                value if type(value) in _PLAIN else np.asarray(coerce.from_tensor(value))
            )
        except ValueError as error:
            raise ValueError(
                f"{self.label(index)} has elements of different shapes. For nested data give it "
                "one capacity for each level."
            ) from error

    def settle(self, found: np.ndarray, row: tuple[int, ...], index: int) -> None:
        """Learns the dtype and shape from the first value, and refuses any later change."""
        if not dtypes.is_numeric(found.dtype):
            raise TypeError(
                f"{self.label(index)} must hold booleans or numbers, got dtype {found.dtype}. "
                "Encode it as numbers or leave it out."
            )
        if self.dtype is None:
            self.dtype, self.row = found.dtype, row
        elif row != self.row:
            raise ValueError(
                f"{self.label(index)} has {'trailing ' if self.capacities else ''}shape {row}, but "
                f"earlier ones had {self.row}. Only the length of a field in capacity may vary."
            )
        else:
            raise ValueError(
                f"{self.label(index)} has dtype {found.dtype}, but earlier ones had {self.dtype}. "
                "Cast the field to one dtype."
            )

    def read(self, value: Any, index: int, sizes: list[int]) -> Any:
        """Checks a value, and appends to `sizes` the slots that it takes of each capacity."""
        if type(value) is self.scalar and -(2**31) <= value < 2**31:
            return value
        found = self.to_array(value, index)
        if self.dtype is None or found.dtype != self.dtype or found.shape != self.row:
            self.settle(found, found.shape, index)
        if type(value) in (int, float, bool):
            self.scalar = type(value)
        return found

    def narrow(
        self, joined: np.ndarray, parts: Iterable[Any], indices: Sequence[int], size: int
    ) -> np.ndarray:
        """Pads the joined parts, from the examples `indices`, to `size` rows of a JAX dtype."""
        dtype = dtypes.canonical(self.dtype)
        try:
            return host.padded(coerce.cast_exactly(joined, dtype, f"Field {self.name!r}"), size)
        except ValueError:
            for part, index in zip(parts, indices, strict=True):  # To name the example.
                coerce.cast_exactly(np.asarray(part), dtype, self.label(index))
            raise

    def pack(self, items: Sequence[Any], indices: Sequence[int], batch: int) -> Any:
        stacked = np.array(items, self.dtype).reshape(len(items), *self.row)
        return self.narrow(stacked, items, indices, batch)


Part = tuple[int, bytes]
"""A sequence's length and data. Bytes copy and join several times as fast as small arrays."""


class RaggedField(Field):
    """A field with one sequence in each example."""

    def __init__(self, name: Any, capacities: tuple[int, ...]) -> None:
        super().__init__(name)
        self.capacities = capacities
        self.guess = np.dtype(np.float32)
        self.flat: np.dtype | None = None  # The dtype, once elements are known to be scalars.

    def read(self, value: Any, index: int, sizes: list[int]) -> Any:
        if type(value) is np.ndarray and value.dtype is self.flat and value.ndim == 1:
            data = value.tobytes()
        elif type(value) is list and self.flat is _INT64 and value and type(value[0]) is int:
            try:
                data = array("q", value).tobytes()
            except (TypeError, OverflowError):
                data = self.check(value, index)
        else:
            data = self.check(value, index)
        sizes.append(length := len(value))
        return length, data

    def check(self, value: Any, index: int) -> bytes:
        seq = self.to_array(value, index)
        if not seq.ndim:
            raise ValueError(
                f"{self.label(index)} has a capacity, so it must be a sequence; got {value!r}."
            )
        if seq.shape == (0,):
            if isinstance(value, np.ndarray) and dtypes.is_numeric(seq.dtype):
                self.guess = seq.dtype
        elif self.dtype is None or seq.dtype != self.dtype or seq.shape[1:] != self.row:
            self.settle(seq, seq.shape[1:], index)
            self.flat = None if self.row else self.dtype
        return seq.tobytes()

    def pack(self, items: Sequence[Any], indices: Sequence[int], batch: int) -> Any:
        return self.join(items, indices, [], batch)

    def join(
        self, parts: Sequence[Part], indices: Sequence[int], outer: list[list[int]], batch: int
    ) -> Any:
        lengths, data = zip(*parts, strict=True) if parts else ((), ())
        joined = np.frombuffer(b"".join(data), self.dtype).reshape(sum(lengths), *self.row)
        each = (np.frombuffer(part, self.dtype) for part in data)
        values = self.narrow(joined, each, indices, self.capacities[-1])
        counts = zip([*outer, lengths], (batch, *self.capacities), strict=False)
        levels: list[Any] = [host.offsets_of(*count).astype(np.int32) for count in counts]
        return nest(values, levels)


class NestedField(RaggedField):
    """A field with sequences of sequences in each example."""

    def read(self, value: Any, index: int, sizes: list[int]) -> Any:
        items, outer = lists.flatten_outer([value], len(self.capacities), self.label(index))
        inner: list[int] = []
        parts = [RaggedField.read(self, item, index, inner) for item in items]
        sizes.extend(map(sum, [*outer, inner]))
        return parts, outer

    def pack(self, items: Sequence[Any], indices: Sequence[int], batch: int) -> Any:
        parts = [part for theirs, _ in items for part in theirs]
        owners = [index for (theirs, _), index in zip(items, indices, strict=True) for _ in theirs]
        levels = range(len(self.capacities) - 1)
        outer = [[n for _, theirs in items for n in theirs[level]] for level in levels]
        return self.join(parts, owners, outer, batch)
