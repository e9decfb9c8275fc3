"""Examples that come one by one, as dicts."""

import itertools
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxseq._base import checks, host_arrays
from jaxseq._data import host, lists
from jaxseq._data.fields import Field, Flat, Schema
from jaxseq._data.packing import Packer
from jaxseq._data.resuming import Checkpoints

_INT64 = np.dtype(np.int64)
_NOT_EXAMPLES = (  # Iterating over any of these gives strings.
    " For a dict of columns pass pyarrow.table(columns), for a path an open reader such as "
    "pyarrow.parquet.ParquetFile(path), and for a DatasetDict one of its splits."
)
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
        self.field.check_type(rows, index)
        self.known = None if self.field.row else rows.dtype
        if type(value) is list and rows.dtype == np.float64 and self.field.dtype is not None:
            with np.errstate(over="ignore"):
                kept = rows.astype(self.field.dtype)
            self.field.check_rounding(host_arrays.integers_among([value], kept), kept.dtype)
        return len(rows), rows.tobytes(), rows.dtype

    def plain(self, value: Any, index: int, sizes: list[int]) -> Any:
        if type(value) is self.scalar and -(2**31) <= value < 2**31:
            return value
        part = self.accept(self.convert(value, index)[None], value, index)
        self.scalar = type(value) if type(value) in (int, float, bool) else None
        return value if self.scalar and -(2**31) <= value < 2**31 else part

    def sequence(self, value: Any, index: int, sizes: list[int]) -> Any:
        """Appends to `sizes` the slots that it takes."""
        if type(value) is np.ndarray and value.dtype is self.known and value.ndim == 1:
            sizes.append(length := len(value))
            return length, value.tobytes(), self.known
        part = None
        if type(value) is list and self.known is _INT64 and value and type(value[0]) is int:
            try:
                part = len(value), array("q", value).tobytes(), _INT64
            except (TypeError, OverflowError):
                part = None
        part = part or self.any_sequence(value, index)
        sizes.append(part[0])
        return part

    def any_sequence(self, value: Any, index: int) -> _Part:
        if host_arrays.is_null_list(value) or (type(value) is list and not value):
            return 0, b"", _INT64
        rows = self.convert(value, index)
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

    def joined(self, parts: Sequence[_Part]) -> tuple[list[np.ndarray], Sequence[int]]:
        """Their rows in as few arrays as can be, and their lengths."""
        lengths, data, kinds = zip(*parts, strict=True) if parts else ((), (), ())
        filled = set(itertools.compress(kinds, lengths))
        if len(filled) == 1:
            parts = [(sum(lengths), b"".join(data), filled.pop())]
        row = self.field.row
        return [np.frombuffer(x, dtype).reshape(n, *row) for n, x, dtype in parts if n], lengths

    def flat(self, items: Sequence[Any]) -> Flat:
        """Joins what `read` returned."""
        depth, outer = len(self.field.capacities), []
        if depth > 1:
            outer = [
                [n for _, lengths_above in items for n in lengths_above[i]]
                for i in range(depth - 1)
            ]
            items = [part for parts, _ in items for part in parts]
        if depth:
            values, lengths = self.joined(items)
            return values, list(map(host.offsets_of, [*outer, lengths]))
        values = []
        for same in (list(group) for _, group in itertools.groupby(items, type)):
            values += self.joined(same)[0] if type(same[0]) is tuple else [np.array(same)]
        return values, []


class Rows:
    """A source of examples for `batches`. It reads no further than the one that closes a batch."""

    def __init__(self, examples: Iterator[Any], schema: Schema, checkpoints: Checkpoints) -> None:
        self.examples, self.schema, self.checkpoints = examples, schema, checkpoints
        self.count = checkpoints.start  # How many examples have been read.
        self.readers: list[_Reader] = []
        # The index of the first example that is kept, and the fields of all in one flat list: a
        # list for each would keep the collector busy. One attribute, so no interrupt parts them.
        self.kept: tuple[int, list[Any]] = 0, []

    def check_fields(self, example: Any, index: int) -> None:
        if not isinstance(example, Mapping):
            raise TypeError(
                f"Example {index} must be a dict of fields, got {checks.describe(example)}."
                + (_NOT_EXAMPLES if isinstance(example, str) else "")
            )
        self.schema.match(example, index)
        self.readers = self.readers or list(map(_Reader, self.schema.fields))

    def read_into(self, packer: Packer) -> Iterator[None]:
        """Adds the examples from `packer.count` on, and pauses whenever a batch has closed."""
        self.count += sum(1 for _ in itertools.islice(self.examples, packer.count - self.count))
        if self.count > self.checkpoints.start:  # Or frequent restarts would keep an old one.
            self.checkpoints.save(self.count)
        self.kept = self.count, []
        keep, names, closed = self.kept[1].append, None, 0
        for index, example in enumerate(self.examples, self.count):
            if type(example) is not dict or example.keys() != names:
                self.check_fields(example, index)
                reads = [(reader.field.name, reader.read) for reader in self.readers]
                names = set(example)
            sizes: list[int] = []
            for name, read in reads:
                keep(read(example[name], index, sizes))
            packer.add(sizes)
            self.count = index + 1
            if packer.closed > closed:
                closed = packer.closed
                self.checkpoints.save(self.count)
                yield
                keep = self.kept[1].append

    def take(self, order: range | np.ndarray) -> list[Flat]:
        """Every field of the examples with these indices."""
        (first, items), step = self.kept, len(self.readers)
        if isinstance(order, range):
            start, stop = (order.start - first) * step, (order.stop - first) * step
            columns = [items[start + i : stop : step] for i in range(step)]
        else:
            starts = (order - first) * step
            columns = [[items[j] for j in (starts + i).tolist()] for i in range(step)]
        return list(map(_Reader.flat, self.readers, columns))

    def forget_before(self, index: int) -> None:
        first, items = self.kept
        self.kept = index, items[(index - first) * len(self.readers) :]
