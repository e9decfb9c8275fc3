"""Reading one field of a stream of examples, and holding it to one dtype and shape."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxseq._core import checks, dtypes
from jaxseq._core.ragged import nest
from jaxseq._data import host, lists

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
        try:
            return np.array(
                value if type(value) in _PLAIN else np.asarray(checks.from_tensor(value))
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
        if type(value) is self.scalar and -(2**31) <= value < 2**31:
            return value
        array = self.to_array(value, index)
        if self.dtype is None or array.dtype != self.dtype or array.shape != self.row:
            self.settle(array, array.shape, index)
        if type(value) in (int, float, bool):
            self.scalar = type(value)
        return array

    def narrow(
        self, joined: np.ndarray, parts: Sequence[Any], indices: Sequence[int], size: int
    ) -> np.ndarray:
        """Pads the joined parts, from the examples `indices`, to `size` rows of a JAX dtype."""
        dtype = dtypes.canonical(self.dtype)
        try:
            return host.padded(checks.cast_exactly(joined, dtype, f"Field {self.name!r}"), size)
        except ValueError:
            for part, index in zip(parts, indices, strict=True):  # To name the example.
                checks.cast_exactly(np.asarray(part), dtype, self.label(index))
            raise

    def pack(self, items: Sequence[Any], indices: Sequence[int], batch: int) -> Any:
        stacked = np.array(items, self.dtype).reshape(len(items), *self.row)
        return self.narrow(stacked, items, indices, batch)


class RaggedField(Field):
    """A field with one sequence in each example."""

    def __init__(self, name: Any, capacities: tuple[int, ...]) -> None:
        super().__init__(name)
        self.capacities = capacities
        self.guess = np.dtype(np.float32)

    def read(self, value: Any, index: int, sizes: list[int]) -> Any:
        if (
            type(value) is np.ndarray
            and value.dtype is self.dtype
            and value.ndim == 1
            and not self.row
        ):
            sizes.append(len(value))  # The commonest case, at half the cost.
            return value.copy()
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

    def join(self, parts: Sequence[np.ndarray], indices: Sequence[int], size: int) -> np.ndarray:
        joined = np.concatenate([np.zeros((0, *self.row), self.dtype), *filter(len, parts)])
        return self.narrow(joined, parts, indices, size)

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
