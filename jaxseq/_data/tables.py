"""Examples that come many at a time, as the columns of Arrow tables."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from jaxseq._base import checks
from jaxseq._data import arrow, host, table_readers
from jaxseq._data.fields import Field, Flat, Schema
from jaxseq._data.host import Column
from jaxseq._data.packing import Packer
from jaxseq._data.resuming import Checkpoints

_ROWS = 2**14  # Converted at a time, at most.
_Part = tuple[int, list[Column]]
"""The index of its first example, and all fields."""


def _as_python(values: np.ndarray) -> np.ndarray:
    """In the dtype that Python's numbers have."""
    return values.astype({"b": bool, "f": float}.get(values.dtype.kind, int), copy=False)


class Tables:
    """A source of examples for `batches`, with the methods of `Rows`."""

    def __init__(self, tables: Iterator[Any], schema: Schema, checkpoints: Checkpoints) -> None:
        self.tables, self.schema, self.checkpoints = tables, schema, checkpoints
        self.count = checkpoints.start  # How many examples have been read.
        self.kept: list[_Part] = []  # Of the chunks that are not used up.
        self.bytes_read = 0

    def chunks(self, first: int) -> Iterator[tuple[table_readers.Chunk, bool]]:
        """Each from the example `first` on, and whether its rows would hold Python's numbers."""
        skip, self.count = table_readers.Skip(first - self.count), first
        for index, table in enumerate(self.tables):
            if not table_readers.is_table(table):
                raise TypeError(
                    f"Item {index} of examples is {checks.describe(table)}, which cannot be read "
                    "as a table, as item 0 was. Give only tables, or only dicts."
                )
            as_python = table_readers.is_plain_dataset(table)
            for chunk in table_readers.chunks_of(table, _ROWS, skip):
                yield chunk, as_python
            self.checkpoints.save(self.count - skip.left)
        self.count -= skip.left

    def convert(self, chunk: table_readers.Chunk, field: Field, as_python: bool) -> Column:
        name, depth = f"Field {field.name!r}", len(field.capacities)
        values, levels = arrow.as_column(chunk[field.name], name, depth, self.count)
        if as_python and values.dtype != np.uint64:
            values = _as_python(values)
        if len(values):
            field.check_type(values, self.count)
        elif 0 not in values.shape[1:]:
            field.guess = values.dtype, values.shape[1:]
        else:
            field.awaits_shape = True
        self.bytes_read += sum(x.nbytes for x in (values, *levels))
        return Column(values, levels)

    def read_into(self, packer: Packer) -> Iterator[None]:
        """Adds the examples from `packer.count` on, and pauses after each chunk."""
        for chunk, as_python in self.chunks(packer.count):
            self.schema.match(chunk, self.count)
            columns = [self.convert(chunk, field, as_python) for field in self.schema.fields]
            count, ends = columns[0].rows, list[np.ndarray]()
            for column in columns:
                ends += itertools.accumulate(column.levels, lambda at, level: level[at])
            self.kept.append((self.count, columns))
            self.count += count
            packer.add_all(np.diff(np.reshape(ends, (-1, count + 1)).astype(np.int64)))
            yield
            at, columns = self.kept[-1]  # The source may now refill its buffers.
            self.kept[-1] = at, [Column(x.values.copy(), x.levels) for x in columns]

    def between(self, start: int, stop: int) -> list[_Part]:
        first = bisect.bisect(self.kept, start, key=itemgetter(0)) - 1
        last = bisect.bisect_left(self.kept, stop, key=itemgetter(0))
        return [
            (max(start, at), [x.take(slice(max(start - at, 0), stop - at)) for x in columns])
            for at, columns in self.kept[first:last]
        ]

    def take(self, order: range | np.ndarray) -> list[Flat]:
        if isinstance(order, range):
            parts, within = self.between(order.start, order.stop), None
        else:
            parts, within = self.between(order.min(), order.max() + 1), order - order.min()
        fields = zip(self.schema.fields, *(columns for _, columns in parts), strict=True)
        return [_flat(field, columns, within) for field, *columns in fields]

    def forget_before(self, index: int) -> None:
        self.kept = self.between(index, self.count)


def _flat(field: Field, parts: Sequence[Column], order: np.ndarray | None) -> Flat:
    values, levels = [part.values for part in parts], parts[0].levels
    if len(parts) > 1:
        each = zip(*(part.levels for part in parts), strict=True)
        levels = [host.offsets_of(np.concatenate(list(map(np.diff, xs)))) for xs in each]
    if order is None:
        return values, levels
    values = list(filter(len, values)) or values[:1]
    if len({x.dtype for x in values}) > 1:  # Joining hides which were integers.
        field.check_rounding([x for x in values if x.dtype.kind in "iu"], np.dtype(field.dtype))
    whole = np.concatenate(values) if len(values) > 1 else values[0]
    if not levels:
        return [whole[order]], []
    offsets, lengths = levels[0], [np.diff(levels[0])[order]]
    for level in levels[1:]:
        lengths.append(_reordered(np.diff(level), offsets, order))
        offsets = level[offsets]
    return [_reordered(whole, offsets, order)], list(map(host.offsets_of, lengths))


def _reordered(x: np.ndarray, offsets: np.ndarray, order: np.ndarray) -> np.ndarray:
    """The sequences `order` of `x`. As binary strings, Arrow copies each whole."""
    rows = int((offsets[order + 1] - offsets[order]).sum())
    if not x.size or not rows:
        return np.zeros((rows, *x.shape[1:]), x.dtype)
    pa = host.require("pyarrow", "arrow")
    starts = offsets.astype(np.int64) * (x.nbytes // len(x))
    buffers = [None, pa.py_buffer(starts), pa.py_buffer(np.ascontiguousarray(x))]
    pieces = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers).take(order)
    return np.frombuffer(pieces.buffers()[2], x.dtype, rows * x[0].size).reshape(rows, *x.shape[1:])
