"""Examples that come many at a time, as the columns of Arrow tables."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxseq._base import checks
from jaxseq._data import arrow, host, packing, table_readers
from jaxseq._data.fields import Field, Flat, match_fields, refuse_oversized
from jaxseq._data.host import Column

_ROWS = 2**14  # Converted at a time, at most.
_GROUP_ELEMENTS = 2**18  # In the batches that are padded together, and so share their memory.


def as_source(examples: Any, ragged: list[Field]) -> "Tables | Iterable[Any]":
    """The tables in `examples`, or else its rows."""
    if table_readers.is_table(examples):
        return Tables([examples], ragged)
    rest = iter(examples)
    first = list(itertools.islice(rest, 1))
    stream = itertools.chain(first, rest)
    return Tables(stream, ragged) if first and table_readers.is_table(first[0]) else stream


def _as_python(values: np.ndarray) -> np.ndarray:
    """In the dtype that Python's numbers have."""
    return values.astype({"b": bool, "f": float}.get(values.dtype.kind, int), copy=False)


class Tables:
    """A source of examples for `batches`, with the methods of `Rows`."""

    def __init__(self, tables: Iterable[Any], ragged: list[Field]) -> None:
        self.tables, self.fields = tables, list(ragged)
        self.pending: list[list[Column]] = []  # For each chunk that is not used up, all fields.
        self.used = 0  # Rows of the first of them.
        self.count = 0  # How many examples have been read.
        self.bytes_read = 0

    def chunks(self) -> Iterator[tuple[table_readers.Chunk, bool]]:
        """Each one, and whether its rows would hold Python's numbers."""
        for index, table in enumerate(self.tables):
            if not table_readers.is_table(table):
                raise TypeError(
                    f"Item {index} of examples is {checks.describe(table)}, which cannot be read "
                    "as a table, as item 0 was. Give only tables, or only dicts."
                )
            as_python = table_readers.is_plain_dataset(table)
            for chunk in table_readers.chunks_of(table, _ROWS):
                yield chunk, as_python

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

    def sizes(self) -> Iterator[np.ndarray]:
        """Reads a chunk at a time: the slots `[capacities, rows]` that its examples need."""
        for chunk, as_python in self.chunks():
            match_fields(self.fields, chunk, self.count)
            self.pending.append([self.convert(chunk, field, as_python) for field in self.fields])
            count, ends = self.pending[-1][0].rows, list[np.ndarray]()
            for column in self.pending[-1]:
                ends += itertools.accumulate(column.levels, lambda at, level: level[at])
            self.count += count
            yield np.diff(np.reshape(ends, (-1, count + 1)).astype(np.int64))
            self.copy_rest()

    def copy_rest(self) -> None:
        """Copies the unused rows of the last chunk, as its source may now refill its buffers."""
        if len(self.pending) == 1:
            self.pending, self.used = [[x.take(slice(self.used, None)) for x in self.pending[0]]], 0
        if self.pending:
            self.pending[-1] = [Column(x.values.copy(), x.levels) for x in self.pending[-1]]

    def in_groups(self, batches: list[Any], batch: int, shards: int) -> Iterator[list[Any]]:
        """Groups the batches that are padded together."""
        limit = (
            _GROUP_ELEMENTS // (shards * sum((field.size(batch) for field in self.fields), 1)) + 1
        )
        return (batches[i : i + limit] for i in range(0, len(batches), limit))

    def plans(self, batch: int, shards: int) -> Iterator[np.ndarray]:
        capacities = np.array([size for field in self.fields for size in field.capacities], int)
        oversized: list[Any] = []

        def fitting() -> Iterator[np.ndarray]:
            for sizes in self.sizes():
                (over,) = np.nonzero((sizes > capacities[:, None]).any(0))
                yield sizes[:, : over[0]] if len(over) else sizes
                if len(over):
                    oversized.extend([self.count - sizes.shape[1] + over[0], sizes[:, over[0]]])
                    return

        limits = batch, capacities.tolist()
        if shards == 1:
            for counts in packing.pack_one_shard(fitting(), *limits):
                for some in self.in_groups(counts, batch, 1):
                    yield np.repeat(np.arange(len(some)), some)
        else:
            for shard_ids in packing.pack_chunks(fitting(), *limits, shards):
                for some in self.in_groups(shard_ids, batch, shards):
                    yield np.concatenate([x + i * shards for i, x in enumerate(some)])
        if oversized:
            refuse_oversized(self.fields, *oversized)

    def next_rows(self, count: int) -> list[list[Column]]:
        """Removes `count` examples from those that are pending."""
        taken = []
        while count:
            rows = slice(self.used, min(self.used + count, self.pending[0][0].rows))
            taken.append([x.take(rows) for x in self.pending[0]])
            count, self.used = count - (rows.stop - rows.start), rows.stop
            if self.used == self.pending[0][0].rows:
                self.pending, self.used = self.pending[1:], 0
        return taken

    def take(self, count: int, order: np.ndarray | None) -> list[Flat]:
        return [_flat(parts, order) for parts in zip(*self.next_rows(count), strict=True)]


def _flat(parts: Sequence[Column], order: np.ndarray | None) -> Flat:
    values, levels = [part.values for part in parts], parts[0].levels
    if len(parts) > 1:
        each = zip(*(part.levels for part in parts), strict=True)
        levels = [host.offsets_of(np.concatenate(list(map(np.diff, xs)))) for xs in each]
    if order is None:
        return values, levels
    values = list(filter(len, values)) or values[:1]
    whole = np.concatenate(values) if len(values) > 1 else values[0]
    if not levels:
        return [whole[order]], []
    offsets, lengths = levels[0], [np.diff(levels[0])[order]]
    for level in levels[1:]:
        lengths.append(_reordered(np.diff(level), offsets, order))
        offsets = level[offsets]
    return [_reordered(whole, offsets, order)], list(map(host.offsets_of, lengths))


def _reordered(x: np.ndarray, offsets: np.ndarray, order: np.ndarray) -> np.ndarray:
    """The sequences of `x` in another order. As binary strings, Arrow copies each whole."""
    if not x.size:
        return x
    pa = host.require("pyarrow", "arrow")
    starts = offsets.astype(np.int64) * (x.nbytes // len(x))
    buffers = [None, pa.py_buffer(starts), pa.py_buffer(np.ascontiguousarray(x))]
    pieces = pa.Array.from_buffers(pa.large_binary(), len(order), buffers).take(order)
    return np.frombuffer(pieces.buffers()[2], x.dtype, x.size).reshape(x.shape)
