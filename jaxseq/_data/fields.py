"""Reading one field of a stream of examples, and holding it to one dtype and shape."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxseq._core import checks, dtypes
from jaxseq._core.ragged import nest
from jaxseq._data import host, lists


class Field:
    """A field with one array of a fixed shape in each example."""

    capacities: tuple[int, ...] = ()

    def __init__(self, name: Any) -> None:
        self.name = name
        self.dtype: np.dtype | None = None
        self.row: tuple[int, ...] = ()

    def label(self, index: int) -> str:
        return f"Field {self.name!r} of example {index}"

    def to_array(self, value: Any, index: int) -> np.ndarray:
        """Always a copy, as the source may reuse its buffers."""
        if isinstance(value, np.ndarray):
            return value.copy()
        try:
            return np.array(
                value if isinstance(value, list | int | float) else checks.from_tensor(value)
            )
        except ValueError as error:
            raise ValueError(
                f"{self.label(index)} has elements of different shapes. For nested data give it "
                "one capacity for each level."
            ) from error

    def settle(self, array: np.ndarray, row: tuple[int, ...], index: int) -> None:
        """Learns the dtype and shape from the first value, and refuses any later change."""
        if not dtypes.is_numeric(array.dtype):
            raise TypeError(
                f"{self.label(index)} must hold booleans or numbers, got dtype {array.dtype}. "
                "Encode it as numbers or leave it out."
            )
        if self.dtype is None:
            self.dtype, self.row = array.dtype, row
        elif row != self.row:
            raise ValueError(
                f"{self.label(index)} has {'trailing ' if self.capacities else ''}shape {row}, but "
                f"earlier ones had {self.row}. Only the length of a field in capacity may vary."
            )
        else:
            raise ValueError(
                f"{self.label(index)} has dtype {array.dtype}, but earlier ones had {self.dtype}. "
                "Cast the field to one dtype."
            )

    def read(self, value: Any, index: int, sizes: list[int]) -> Any:
        """Checks a value, and appends to `sizes` the slots that it takes of each capacity."""
        array = self.to_array(value, index)
        if self.dtype is None or array.dtype != self.dtype or array.shape != self.row:
            self.settle(array, array.shape, index)
        return array

    def join(self, parts: Sequence[np.ndarray], indices: Sequence[int], size: int) -> np.ndarray:
        """Joins the parts, from the examples `indices`, into `size` rows of a JAX dtype."""
        dtype = dtypes.canonical(self.dtype)
        joined = np.concatenate(
            [np.zeros((0, *self.row), self.dtype), *(p for p in parts if len(p))]
        )
        try:
            return host.padded(checks.cast_exactly(joined, dtype, f"Field {self.name!r}"), size)
        except ValueError:
            for part, index in zip(parts, indices, strict=True):  # To name the example.
                checks.cast_exactly(part, dtype, self.label(index))
            raise

    def pack(self, items: Sequence[Any], indices: Sequence[int], batch: int) -> Any:
        return self.join([item[None] for item in items], indices, batch)


class RaggedField(Field):
    """A field with one sequence in each example."""

    def __init__(self, name: Any, capacities: tuple[int, ...]) -> None:
        super().__init__(name)
        self.capacities = capacities
        self.guess = np.dtype(np.float32)

    def read(self, value: Any, index: int, sizes: list[int]) -> Any:
        array = self.to_array(value, index)
        shape = array.shape
        if self.dtype is None or array.dtype != self.dtype or shape[1:] != self.row or not shape:
            if not shape:
                raise ValueError(
                    f"{self.label(index)} has a capacity, so it must be a sequence; got {value!r}."
                )
            if shape != (0,):
                self.settle(array, shape[1:], index)
            elif isinstance(value, np.ndarray) and dtypes.is_numeric(array.dtype):
                self.guess = array.dtype
        sizes.append(shape[0])
        return array

    def pack(self, items: Sequence[Any], indices: Sequence[int], batch: int) -> Any:
        return self.cut(
            self.join(items, indices, self.capacities[-1]), [list(map(len, items))], batch
        )

    def cut(self, values: np.ndarray, lengths: Sequence[Sequence[int]], batch: int) -> Any:
        counts = zip(lengths, (batch, *self.capacities), strict=False)
        return nest(values, [host.offsets_of(*count).astype(np.int32) for count in counts])  # type: ignore[misc]


class NestedField(RaggedField):
    """A field with sequences of sequences in each example."""

    def read(self, value: Any, index: int, sizes: list[int]) -> Any:
        items, lengths = lists.flatten_outer([value], len(self.capacities), self.label(index))
        lengths.append([])
        arrays = [RaggedField.read(self, item, index, lengths[-1]) for item in items]
        sizes.extend(map(sum, lengths))
        return arrays, lengths

    def pack(self, items: Sequence[Any], indices: Sequence[int], batch: int) -> Any:
        parts = [array for arrays, _ in items for array in arrays]
        owners = [index for (arrays, _), index in zip(items, indices, strict=True) for _ in arrays]
        levels = range(len(self.capacities))
        lengths = [[n for _, theirs in items for n in theirs[level]] for level in levels]
        return self.cut(self.join(parts, owners, self.capacities[-1]), lengths, batch)
