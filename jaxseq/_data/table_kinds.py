"""The tables of other libraries, and how each is read as chunks of Arrow columns."""

import sys
from collections.abc import Iterator
from typing import Any

from jaxseq._data import arrow, host

Chunk = dict[Any, Any]
"""Arrow arrays of one length, by name."""
_READERS = "iter_batches", "to_batches", "collect_batches"  # Methods of files and queries.


def _is_stream(x: Any) -> bool:
    """A Series is none: one that holds examples is read row by row."""
    return hasattr(type(x), "__arrow_c_stream__") and type(x).__name__ != "Series"


def _reader_of(x: Any) -> Any:
    if not type(x).__module__.startswith(("pyarrow.", "polars.")):
        return None
    return next((getattr(x, name) for name in _READERS if hasattr(x, name)), None)


def is_plain_dataset(x: Any) -> bool:
    """Whether `x` is a Hugging Face dataset whose rows are no more than its Arrow columns."""
    datasets = sys.modules.get("datasets")  # Whoever has one has imported it.
    if datasets is None or not isinstance(x, datasets.Dataset):
        return False
    pa = host.require("pyarrow", "arrow")
    as_stored = x.format["type"] in (None, "arrow") and x.format["columns"] == x.column_names
    return as_stored and all(arrow.holds_numbers(pa, kind) for kind in x.data.schema.types)


def is_table(x: Any) -> bool:
    return _is_stream(x) or is_plain_dataset(x) or _reader_of(x) is not None


def _streams_of(table: Any, size: int) -> Iterator[Any]:
    if is_plain_dataset(table):
        yield from table.with_format("arrow").iter(size)
    else:
        yield from [table] if _is_stream(table) else _reader_of(table)()


def _refuse_twins(names: list[Any]) -> None:
    if len(set(names)) < len(names):
        raise ValueError(f"The table's columns must have distinct names, got {names}.")


def _parts_of(stream: Any) -> Iterator[Chunk]:
    pa = host.require("pyarrow", "arrow")
    if arrow.is_pandas(stream, "DataFrame"):  # Its own export adds the index, and loses NaN.
        _refuse_twins(list(stream))
        yield {name: arrow.from_series(x, f"Field {name!r}") for name, x in stream.items()}
        return
    whole = isinstance(stream, pa.Table | pa.RecordBatch | pa.RecordBatchReader)
    reader = stream if whole else pa.RecordBatchReader.from_stream(stream)
    for part in [reader] if hasattr(reader, "columns") else reader:
        _refuse_twins(part.schema.names)
        yield dict(zip(part.schema.names, part.columns, strict=True))


def chunks_of(table: Any, size: int) -> Iterator[Chunk]:
    """Reads lazily. Each chunk has from 1 to `size` rows."""
    for stream in _streams_of(table, size):
        for part in _parts_of(stream):
            for start in range(0, max(map(len, part.values()), default=0), size):
                yield {name: x.slice(start, size) for name, x in part.items()}
