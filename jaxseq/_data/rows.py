"""Examples that come one by one, as dicts."""

from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxseq._base import checks, host_arrays
from jaxseq._data import dealing, host, lists
from jaxseq._data.fields import Field, refuse_oversized

_INT64 = np.dtype(np.int64)
_Part = tuple[int, bytes, np.dtype]
"""Some rows: their number, data and dtype. Bytes copy and join far faster than small arrays."""


class _Reader:
    """Checks and copies one field's values, as the source may reuse its buffers."""

    def __init__(self, field: Field) -> None:
        self.field = field
        self.known: np.dtype | None = None  # A dtype whose scalars need no more checks.
        self.scalar: Any = None  # The same for a Python type.
        self.read = [self.plain, self.sequence, self.nested][min(len(field.capacities), 2)]

    def convert(self, value: Any, index: int) -> np.ndarray:
        try:
            return host_arrays.as_numpy(value, self.field.label(index))
        except host_arrays.UnevenError as error:
            raise ValueError(
                f"{self.field.label(index)} has elements of different shapes. For nested data give "
                "it one capacity for each level."
            ) from error

    def accept(self, rows: np.ndarray, value: Any, index: int) -> _Part:
        self.field.settle(rows, index)
        self.known = None if self.field.row else rows.dtype
        if type(value) is list and rows.dtype == np.float64 and self.field.dtype is not None:
            with np.errstate(over="ignore"):
                kept = rows.astype(self.field.dtype)
            self.field.warn_if_blurred(host_arrays.integers_among([value], kept), kept.dtype)
        return len(rows), rows.tobytes(), rows.dtype

    def plain(self, value: Any, index: int, sizes: list[int]) -> Any:
        if type(value) is self.scalar and -(2**31) <= value < 2**31:
            return value
        part = self.accept(self.convert(value, index)[None], value, index)
        self.scalar = type(value) if type(value) in (int, float, bool) else None
        return value if self.scalar and -(2**31) <= value < 2**31 else part

    def sequence(self, value: Any, index: int, sizes: list[int]) -> Any:
        """Appends to `sizes` the slots that it takes."""
        part = None
        if type(value) is np.ndarray and value.dtype is self.known and value.ndim == 1:
            part = len(value), value.tobytes(), value.dtype
        elif type(value) is list and self.known is _INT64 and value and type(value[0]) is int:
            try:
                part = len(value), array("q", value).tobytes(), _INT64
            except (TypeError, OverflowError):
                part = None
        part = part or self.any_sequence(value, index)
        sizes.append(part[0])
        return part

    def any_sequence(self, value: Any, index: int) -> _Part:
        rows = self.convert([] if host_arrays.is_null_list(value) else value, index)
        if not rows.ndim:
            raise ValueError(
                f"{self.field.label(index)} has a capacity, so it must be a sequence; "
                f"got {value!r}."
            )
        if rows.shape != (0,):
            return self.accept(rows, value, index)
        if host_arrays.has_dtype(value):
            self.field.guess = rows.dtype, ()
        return 0, b"", _INT64

    def nested(self, value: Any, index: int, sizes: list[int]) -> Any:
        depth, inner = len(self.field.capacities), list[int]()
        items, outer = lists.flatten_outer([value], depth, self.field.label(index))
        parts = [self.sequence(item, index, inner) for item in items]
        sizes.extend(map(sum, [*outer, inner]))
        return parts, outer

    def joined(self, parts: Sequence[_Part]) -> list[np.ndarray]:
        filled = [part for part in parts if part[0]]
        if filled and len({part[2] for part in filled}) == 1:
            lengths, data, kinds = zip(*filled, strict=True)
            filled = [(sum(lengths), b"".join(data), kinds[0])]
        return [np.frombuffer(x, dtype).reshape(n, *self.field.row) for n, x, dtype in filled]

    def pack(self, items: Sequence[Any], indices: Sequence[int], batch: int) -> Any:
        depth, kinds = len(self.field.capacities), set(map(type, items))
        lengths: list[Any] = []
        if depth > 1:
            lengths = [[n for _, outer in items for n in outer[i]] for i in range(depth - 1)]
            items = [part for parts, _ in items for part in parts]
        if depth:
            lengths.append([part[0] for part in items])
        if depth or kinds <= {tuple}:
            parts = self.joined(items)
        elif len(kinds) == 1:
            parts = [np.array(items)]
        else:
            parts = [self.joined([x])[0] if type(x) is tuple else np.array([x]) for x in items]
        levels = list(map(host.offsets_of, lengths))
        return self.field.pack(parts, levels, batch, indices.__getitem__)


class Rows:
    """A source of examples for `batches`. It reads no further than the one that closes a batch."""

    def __init__(self, examples: Iterable[Any], ragged: list[Field]) -> None:
        self.examples, self.fields = examples, list(ragged)
        self.readers: list[_Reader] = []
        self.names: set[Any] = set()
        self.items: list[Any] = []  # Flat: a list for each example would keep the collector busy.
        self.first = 0  # The number of the first example that is held.
        self.last: tuple[int, list[int]] = 0, []

    def check_fields(self, example: Any, index: int) -> None:
        """Learns the fields from the first example, and holds the others to them."""
        if not isinstance(example, Mapping):
            raise TypeError(
                f"Example {index} must be a dict of fields, got {checks.describe(example)}."
            )
        if index == 0:
            known = {field.name for field in self.fields}
            self.fields += [Field(name) for name in example if name not in known]
            self.readers = list(map(_Reader, self.fields))
            self.names = {field.name for field in self.fields}
        for name in self.names - example.keys():
            raise ValueError(
                f"Example {index} is missing the field {name!r}; it has {list(example)}."
            )
        for name in example.keys() - self.names:
            raise ValueError(f"Example {index} has the field {name!r}, which example 0 is missing.")

    def demands(self) -> Iterator[tuple[int, int]]:
        for index, example in enumerate(self.examples):
            if type(example) is not dict or example.keys() != self.names or not index:
                self.check_fields(example, index)
            sizes: list[int] = []
            for reader in self.readers:
                self.items.append(reader.read(example[reader.field.name], index, sizes))
            self.last = index, sizes
            yield dealing.as_demand(sizes), 1 + sum(sizes)

    def groups(self, batch: int, shards: int) -> Iterator[Sequence[int]]:
        """For each batch, the shard of each of its examples."""
        capacities = [size for field in self.fields for size in field.capacities]
        try:
            yield from dealing.deal(self.demands(), batch, capacities, shards)
        except dealing.DoesNotFit:
            refuse_oversized(self.fields, *self.last)

    def pack(self, owners: Sequence[int], batch: int, shards: int) -> Iterator[dict[Any, Any]]:
        """Hands out the next examples: the data of each shard."""
        step, first = len(self.readers), self.first
        items, self.first = self.items[: len(owners) * step], first + len(owners)
        del self.items[: len(items)]
        for shard in range(shards):
            rows = np.flatnonzero(np.equal(owners, shard)).tolist()
            indices = [first + row for row in rows]
            yield {
                reader.field.name: reader.pack([items[j * step + i] for j in rows], indices, batch)
                for i, reader in enumerate(self.readers)
            }
