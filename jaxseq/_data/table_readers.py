"""The tables of other libraries, and how each is read as chunks of Arrow columns."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jaxseq._data import arrow, host, series
from jaxseq._data.series import is_instance

Chunk = dict[Any, Any]
"""Arrow arrays of one length, by name."""
_BYTES = 2**23  # Read and converted at a time, roughly, however long the rows are.


@dataclasses.dataclass
class Skip:
    """The rows that are still to be passed over, before any is converted."""

    left: int

    def __call__(self, rows: int) -> int:
        """How many of the next `rows`."""
        count = min(self.left, rows)
        self.left -= count
        return count


def _rows_at_once(max_rows: int, rows: int, nbytes: int) -> int:
    """How many rows to take, given that `rows` of them have `nbytes`."""
    return max(min(max_rows, _BYTES * rows // max(nbytes, 1)), 1)


def _parquet_file(file: Any, max_rows: int, skip: Skip) -> Iterator[Any]:
    """One row group at a time, as pyarrow buffers all that it is asked for."""
    for i in range(file.num_row_groups):
        group = file.metadata.row_group(i)
        if skip.left >= group.num_rows:
            skip(group.num_rows)
            continue
        values = sum(group.column(j).num_values for j in range(group.num_columns))
        yield from file.iter_batches(_rows_at_once(max_rows, group.num_rows, 4 * values), [i])


def _arrow_dataset(dataset: Any, *_: Any, **options: Any) -> Iterable[Any]:
    """With any readahead, pyarrow reads on to the end while nobody takes the batches."""
    parquet = host.require("pyarrow.dataset", "arrow").ParquetFragmentScanOptions
    given = getattr(getattr(dataset, "format", None), "default_fragment_scan_options", None)
    if isinstance(given, parquet) and given.pre_buffer:  # That holds a whole file.
        options["fragment_scan_options"] = parquet(
            pre_buffer=False,
            decryption_config=given.parquet_decryption_config,
            decryption_properties=given.decryption_properties,
            page_checksum_verification=given.page_checksum_verification,
        )
    batches: Iterable[Any] = dataset.to_batches(batch_readahead=0, fragment_readahead=0, **options)
    return batches


def _parquet_dataset(dataset: Any, *_: Any) -> Iterable[Any]:
    """Only `read`, which takes all at once, applies its filters through the public API."""
    return _arrow_dataset(dataset._dataset, filter=dataset._filter_expression)


def _hugging_face(dataset: Any, max_rows: int, skip: Skip) -> Iterable[Any]:
    size = _rows_at_once(max_rows, dataset.data.num_rows, dataset.data.nbytes)
    as_arrow = dataset.with_format("arrow")
    return (as_arrow[i : i + size] for i in range(skip(len(dataset)), len(dataset), size))


_READERS: dict[tuple[str, str], Callable[[Any, int, Skip], Iterable[Any]]] = {
    ("pyarrow.parquet", "ParquetFile"): _parquet_file,
    ("pyarrow.parquet", "ParquetDataset"): _parquet_dataset,
    ("pyarrow.dataset", "Dataset"): _arrow_dataset,
    ("pyarrow.dataset", "Fragment"): _arrow_dataset,
    ("pyarrow.dataset", "Scanner"): lambda x, *_: x.to_batches(),
    ("pyarrow.ipc", "RecordBatchFileReader"): (
        lambda x, *_: map(x.get_batch, range(x.num_record_batches))
    ),
    ("polars", "LazyFrame"): lambda x, *_: x.collect_batches(),
}
"""For files and queries: from one, a limit on the rows of a part and a `Skip`, to its parts."""


def is_plain_dataset(x: Any) -> bool:
    """Whether `x` is a Hugging Face dataset whose rows are no more than its Arrow columns."""
    if not is_instance(x, "datasets", "Dataset"):
        return False
    pa = host.require("pyarrow", "arrow")
    as_stored = x.format["type"] in (None, "arrow") and x.format["columns"] == x.column_names
    return as_stored and all(arrow.holds_numbers(pa, kind) for kind in x.data.schema.types)


def _reader_of(x: Any) -> Callable[[Any, int, Skip], Iterable[Any]] | None:
    if is_plain_dataset(x):
        return _hugging_face
    # A Series is no table: one that holds examples is read row by row.
    if hasattr(type(x), "__arrow_c_stream__") and type(x).__name__ != "Series":
        return lambda x, *_: [x]
    return next((read for kind, read in _READERS.items() if is_instance(x, *kind)), None)


def is_table(x: Any) -> bool:
    return _reader_of(x) is not None


def _as_chunk(names: list[Any], columns: Iterable[Any], index: Iterable[Any] = ()) -> Chunk:
    """Without the columns in which pandas has stored an index, as a frame has no such fields."""
    if len(set(names)) < len(names):
        raise ValueError(f"The table's columns must have distinct names, got {names}.")
    return {
        name: column
        for name, column in zip(names, columns, strict=True)
        if name not in index and not re.fullmatch(r"__index_level_\d+__", str(name))
    }


def _from_frame(frame: Any, convert: Callable[[Any, str], Any]) -> Chunk:
    names = list(_as_chunk(list(frame.columns), frame.columns))
    return {name: convert(frame[name], f"Field {name!r}") for name in names}


def _from_arrow(part: Any) -> Chunk:
    index = (part.schema.pandas_metadata or {}).get("index_columns", ())
    chunk = _as_chunk(part.schema.names, part.columns, index)
    for name, column in chunk.items():
        arrow.check_field(part.schema.field(name), f"Field {name!r}")
        arrow.validate(column, f"Field {name!r}", full=False)  # Its slices would hide the damage.
    return chunk


def _parts_of(stream: Any, skip: Skip) -> Iterator[Chunk]:
    pa = host.require("pyarrow", "arrow")

    def rest_of(part: Any) -> Chunk:
        skipped = skip(len(part))
        return {name: x.slice(skipped) for name, x in _from_arrow(part).items()}

    if is_instance(stream, "pandas", "DataFrame"):  # Its own export adds the index, and loses NaN.
        yield _from_frame(stream.iloc[skip(len(stream)) :], series.from_pandas)
    elif is_instance(stream, "polars", "DataFrame"):  # Its own errors name no column.
        yield _from_frame(stream.slice(skip(len(stream))), series.from_polars)
    elif isinstance(stream, pa.Table | pa.RecordBatch):
        yield rest_of(stream)
    elif isinstance(stream, pa.ChunkedArray) and not pa.types.is_struct(stream.type):
        raise TypeError(
            f"examples is one column, of the type {stream.type}. Give it a field's name, as in "
            "pyarrow.table({'x': column})."
        )
    else:
        is_reader = isinstance(stream, pa.RecordBatchReader)
        yield from map(rest_of, stream if is_reader else pa.RecordBatchReader.from_stream(stream))


def chunks_of(table: Any, max_rows: int, skip: Skip) -> Iterator[Chunk]:
    """Reads lazily. Each chunk has from 1 to `max_rows` rows."""
    read = _reader_of(table)
    assert read, "The caller has asked `is_table`."
    for stream in read(table, max_rows, skip):
        for part in _parts_of(stream, skip):
            rows = max(map(len, part.values()), default=0)
            size = _rows_at_once(max_rows, rows, sum(x.nbytes for x in part.values()))
            for start in range(0, rows, size):
                yield {name: x.slice(start, size) for name, x in part.items()}
