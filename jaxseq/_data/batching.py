"""Packing a stream of examples into batches of one fixed shape."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from jaxseq._base import checks
from jaxseq._data.stream import Stream

# Far beyond any real batch. The packer takes time and memory for each shard and each sequence.
_MAX_SHARDS, _MAX_SEQUENCES = 2**20, 2**26


class _Table(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


def _capacities(name: Any, capacity: Any) -> tuple[int, ...]:
    given = capacity if isinstance(capacity, list | tuple) and capacity else [capacity]
    checks.check_levels(len(given), f"The number of levels in capacity[{name!r}]")
    return tuple(checks.as_size(size, f"capacity[{name!r}]") for size in given)


def _check_totals(capacity: dict[Any, tuple[int, ...]], rows: int, shards: int | None) -> None:
    totals = [("num_shards", shards or 1, _MAX_SHARDS, "shards")]
    times, factor = ("num_shards * ", shards) if shards else ("", 1)
    totals.append((f"{times}num_sequences", factor * rows, _MAX_SEQUENCES, "sequences"))
    for name, (*outer, slots) in capacity.items():
        label = f"{times}capacity[{name!r}]"
        totals += [(label, factor * size, _MAX_SEQUENCES, "sequences") for size in outer]
        totals.append((label, factor * slots, checks.MAX_SIZE, "slots"))
    for label, total, limit, unit in totals:
        if total > limit:
            raise ValueError(
                f"{label} is {total}, but a batch may have at most {limit} {unit}. "
                "Use smaller batches."
            )


def batches(
    examples: Iterable[Any] | _Table,
    *,
    capacity: Mapping[Any, int | Sequence[int]],
    num_sequences: int,
    num_shards: int | None = None,
    open_batches: int = 1,
) -> Stream:
    """Packs examples into batches that all have the same shapes.

    It reads lazily and works in NumPy, so it suits endless streams and compiles nothing. No
    example is dropped or truncated.

    The first batch fixes each field's dtype. Until then integers and floats mix into floats, and
    afterwards a float among integers is an error. A table's columns keep their dtypes, but a
    Hugging Face dataset's get those of its Python rows.

    An empty list fits any field. While a field has held only empty lists, `batches` reads up to
    10,000 examples ahead to learn its dtype, and then assumes float32. For a typed column whose
    trailing axes have no size yet, it reads up to 256 MB ahead.

    A batch has at most 2**20 shards. Over all shards, it has at most 2**26 sequences at each level,
    and each field at most 2**31 - 2 slots and 64 GiB. Consecutive batches of a table may be parts
    of one buffer, of about a megabyte.

    Args:
        examples: Any iterable of dicts with the same fields, each of one trailing shape. Or a
            table, whose columns are the fields: an Arrow table, stream, dataset or `ParquetFile`,
            a pandas or polars frame, a Hugging Face dataset, or an iterable of these. A table
            gives the batches that its rows would, and is read and packed in bulk.
        capacity: The slots for each ragged field; for a nested one, a number for each level.
        num_sequences: The rows of a batch.
        num_shards: Gives every leaf a leading shard axis, for `shard_map(jax.vmap(f))`. Sizes are
            then per shard, and each example goes to the shard with the fewest elements.
        open_batches: Packs by first fit: an example goes to the oldest of this many batches that
            has space, and the oldest is yielded when none has. With 1 the order is kept. More
            fill the capacity better, and take the memory of that many batches.

    Returns:
        An iterator of `Batch`. Its `get_state()` gives a small dict that JSON can store. After
        `set_state(state)`, a stream with the same source and arguments yields the batches that
        would have followed. It refuses a source whose last examples before that point differ.
        After an error, every `next` raises until `set_state` is called.

    Example:
        >>> rows = [{"ids": [1, 2], "y": 0}, {"ids": [3], "y": 1}, {"ids": [4, 5], "y": 1}]
        >>> for data, mask in js.batches(rows, capacity={"ids": 4}, num_sequences=2):
        ...     print(data["ids"], data["y"], mask)
        Ragged([[1, 2], [3]], dtype=int32, capacity=4) [0 1] [ True  True]
        Ragged([[4, 5], []], dtype=int32, capacity=4) [1 0] [ True False]
        >>> first, second = (js.batches(rows, capacity={"ids": 4}, num_sequences=2) for _ in "12")
        >>> _ = next(first)
        >>> second.set_state(first.get_state())
        >>> next(second).data["ids"].tolist()
        [[4, 5], []]
    """
    if not isinstance(capacity, Mapping):
        raise TypeError(
            f"capacity must map each ragged field to its slots, as in {{'tokens': 4096}}; "
            f"got {capacity!r}."
        )
    shards = None if num_shards is None else checks.as_size(num_shards, "num_shards", minimum=1)
    rows = checks.as_size(num_sequences, "num_sequences", minimum=1)
    capacities = {name: _capacities(name, sizes) for name, sizes in capacity.items()}
    _check_totals(capacities, rows, shards)
    return Stream(
        examples,
        capacities,
        num_sequences=rows,
        num_shards=shards,
        open_batches=checks.as_size(open_batches, "open_batches", minimum=1),
    )
