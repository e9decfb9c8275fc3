"""Packing a stream of examples into batches of one fixed shape."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxseq._base import checks
from jaxseq._core.ragged import nest
from jaxseq._data import host, tables
from jaxseq._data.fields import Field
from jaxseq._data.rows import Rows

# While a field has held only empty lists its dtype is unknown, and batches wait. For this many
# examples at most, so that memory stays bounded.
_LOOKAHEAD = 10_000
# If a column's type shows that any guess would be wrong, they wait while they take this many bytes.
_LOOKAHEAD_BYTES = 2**28


class _Table(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


class Batch(NamedTuple):
    """What `batches` yields: a pytree of NumPy arrays.

    Attributes:
        data: A `Ragged` for each field with a capacity, and `[num_sequences, ...]` for the others.
        mask: Which of the `num_sequences` rows are real examples. The rest are empty or zero.

    Example:
        >>> batch = next(js.batches([{"x": [1, 2]}], capacity={"x": 4}, num_sequences=2))
        >>> batch.mask
        array([ True, False])
    """

    data: dict[Any, Any]
    mask: np.ndarray | jax.Array


jax.export.register_namedtuple_serialization(Batch, serialized_name="jaxseq.Batch")


def _padded(
    source: Rows | tables.Tables, plan: np.ndarray, first: int, batch: int, shards: int | None
) -> Iterator[Batch]:
    """The batches of the examples from `first` on. `plan` has a running shard id for each."""
    step = shards or 1
    counts = np.bincount(plan, minlength=(plan[-1] // step + 1) * step)
    # NumPy has a radix sort for narrow integers.
    order = (
        plan.astype(np.min_scalar_type(len(counts))).argsort(kind="stable") if step > 1 else None
    )
    indices = range(first, first + len(plan)) if order is None else first + order
    bounds, stacks = host.offsets_of(counts), {}
    for field, (parts, levels) in zip(source.fields, source.take(len(plan), order), strict=True):
        values = field.narrowed(parts, levels, indices)
        stacks[field.name] = field.pack(values, levels, bounds, batch)
    masks = np.arange(batch) < counts[:, None]
    for start in range(0, len(counts), step):
        at = slice(start, start + step) if shards else start
        data = {name: nest(xs[-1][at], [x[at] for x in xs[:-1]]) for name, xs in stacks.items()}
        yield Batch(data, masks[at])


def _pack(examples: Any, ragged: list[Field], batch: int, shards: int | None) -> Iterator[Batch]:
    found = tables.as_source(examples, ragged)
    source = found if isinstance(found, tables.Tables) else Rows(found, ragged)
    waiting: list[tuple[np.ndarray, int]] = []

    def release() -> Iterator[Batch]:
        for field in source.fields:
            field.finalize()
        for plan, first in waiting:
            yield from _padded(source, plan, first, batch, shards)
        waiting.clear()

    def should_wait(field: Field) -> bool:
        if field.dtype is not None:
            return False
        if field.awaits_shape and isinstance(source, tables.Tables):
            return source.bytes_read <= _LOOKAHEAD_BYTES
        return count <= _LOOKAHEAD

    count = 0
    for plan in source.plans(batch, shards or 1):
        waiting.append((plan, count))
        count += len(plan)
        if not any(map(should_wait, ragged)):
            yield from release()
    yield from release()


def _ragged_field(name: Any, capacity: Any) -> Field:
    given = capacity if isinstance(capacity, list | tuple) and capacity else [capacity]
    checks.check_levels(len(given), f"The number of levels in capacity[{name!r}]")
    return Field(name, tuple(checks.as_size(size, f"capacity[{name!r}]") for size in given))


def batches(
    examples: Iterable[Any] | _Table,
    *,
    capacity: Mapping[Any, int | Sequence[int]],
    num_sequences: int,
    num_shards: int | None = None,
) -> Iterator[Batch]:
    """Packs examples greedily, in order, into batches that all have the same shapes.

    It reads lazily and works in NumPy, so it suits endless streams and compiles nothing. No
    example is dropped or truncated.

    Args:
        examples: Any iterable of dicts with the same fields, each of one trailing shape. Or a
            table, whose columns are the fields: an Arrow table, stream, dataset or `ParquetFile`,
            a pandas or polars frame, a Hugging Face dataset, or an iterable of these. A table
            gives the batches that its rows would, and is read and packed in bulk.
        capacity: The slots for each ragged field; for a nested one, a number for each level.
        num_sequences: The rows of a batch.
        num_shards: Gives every leaf a leading shard axis, for `shard_map(jax.vmap(f))`. Sizes are
            then per shard, and each example goes to the shard with the fewest elements.

    Example:
        >>> rows = [{"ids": [1, 2], "y": 0}, {"ids": [3], "y": 1}, {"ids": [4, 5], "y": 1}]
        >>> for data, mask in js.batches(rows, capacity={"ids": 4}, num_sequences=2):
        ...     print(data["ids"], data["y"], mask)
        Ragged([[1, 2], [3]], dtype=int32, capacity=4) [0 1] [ True  True]
        Ragged([[4, 5], []], dtype=int32, capacity=4) [1 0] [ True False]
    """
    if not isinstance(capacity, Mapping):
        raise TypeError(
            f"capacity must map each ragged field to its slots, as in {{'tokens': 4096}}; "
            f"got {capacity!r}."
        )
    ragged = [_ragged_field(*item) for item in capacity.items()]
    shards = None if num_shards is None else checks.as_size(num_shards, "num_shards", minimum=1)
    return _pack(examples, ragged, checks.as_size(num_sequences, "num_sequences", 1), shards)
