"""Packing a stream of examples into batches of one fixed shape."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxseq._base import checks
from jaxseq._data.fields import Field, NestedField, RaggedField

# While a field has held only empty lists its dtype is unknown, and batches wait. For this many
# examples at most, so that memory stays bounded.
_LOOKAHEAD = 10_000


class Batch(NamedTuple):
    """What `batches` yields: a pytree of NumPy arrays.

    Example:
        >>> batch = next(js.batches([{"x": [1, 2]}], capacity={"x": 4}, num_sequences=2))
        >>> batch.mask
        array([ True, False])
    """

    data: dict[Any, Any]
    """A `Ragged` for each field with a capacity, and `[num_sequences, ...]` for the others."""
    mask: np.ndarray | jax.Array
    """Which of the `num_sequences` rows are real examples. The rest are empty or zero."""


jax.export.register_namedtuple_serialization(Batch, serialized_name="jaxseq.Batch")


class _Shard:
    """The examples chosen for one shard, and the room that is left."""

    __slots__ = ("indices", "items", "load", "room")

    def __init__(self, room: list[int]) -> None:
        self.room = room
        self.load = 0
        self.indices: list[int] = []
        self.items: list[Any] = []  # Flat: a list for each example would keep the collector busy.

    def add(self, index: int, row: list[Any], sizes: list[int]) -> bool:
        room = [*map(operator.sub, self.room, sizes)]
        for left in room:
            if left < 0:
                return False
        self.room = room
        self.load += sum(sizes)
        self.indices.append(index)
        self.items += row
        return True


_LOAD = operator.attrgetter("load")


class _Packer:
    def __init__(self, ragged: list[RaggedField], batch: int, shards: int | None) -> None:
        self.ragged, self.batch, self.shards = ragged, batch, shards
        self.fields: list[Field] = []
        self.names: set[Any] = set()
        self.room = [batch, *(size for field in ragged for size in field.capacities)]

    def check_fields(self, example: Any, index: int) -> None:
        """Learns the fields from the first example, and holds the others to them."""
        if not isinstance(example, Mapping):
            raise TypeError(
                f"Example {index} must be a dict of fields, got {checks.describe(example)}."
            )
        if index == 0:
            known = {field.name for field in self.ragged}
            self.fields = [*self.ragged, *(Field(name) for name in example if name not in known)]
            self.names = {field.name for field in self.fields}
        for name in self.names - example.keys():
            raise ValueError(
                f"Example {index} is missing the field {name!r}; it has {list(example)}."
            )
        for name in example.keys() - self.names:
            raise ValueError(f"Example {index} has the field {name!r}, which example 0 is missing.")

    def groups(self, examples: Iterable[Any]) -> Iterator[list[_Shard]]:
        """Gives each example to the least loaded shard with room, until none has any."""
        group: list[_Shard] = []
        for index, example in enumerate(examples):
            if type(example) is not dict or example.keys() != self.names or not index:
                self.check_fields(example, index)
            row, sizes = [], [1]  # What it takes of each entry of `room`.
            for field in self.fields:
                row.append(field.read(example[field.name], index, sizes))
            for shard in sorted(group, key=_LOAD) if self.shards else group:
                if shard.add(index, row, sizes):
                    break
            else:
                if group:
                    yield group
                group = [_Shard(self.room) for _ in range(self.shards or 1)]
                if not group[0].add(index, row, sizes):
                    self.refuse(index, sizes)
        if group:
            yield group

    def refuse(self, index: int, sizes: list[int]) -> None:
        owners = [field for field in self.ragged for _ in field.capacities]
        for field, size, capacity in zip(owners, sizes[1:], self.room[1:], strict=True):
            if size > capacity:
                raise ValueError(
                    f"{field.label(index)} needs {size} slots, but its capacity is {capacity}. "
                    "Raise the capacity, or shorten or filter out the example."
                )

    def pack(self, shard: _Shard) -> Batch:
        step = len(self.fields)
        data = {
            field.name: field.pack(shard.items[i::step], shard.indices, self.batch)
            for i, field in enumerate(self.fields)
        }
        return Batch(data, np.arange(self.batch) < len(shard.indices))

    def release(self, waiting: list[list[_Shard]]) -> Iterator[Batch]:
        for field in self.ragged:
            if field.dtype is None:
                field.dtype = field.guess
        while waiting:
            shards = list(map(self.pack, waiting.pop(0)))
            yield (
                jax.tree.map(lambda *parts: np.stack(parts), *shards) if self.shards else shards[0]
            )

    def run(self, examples: Iterable[Any]) -> Iterator[Batch]:
        waiting: list[list[_Shard]] = []
        for group in self.groups(examples):
            waiting.append(group)
            if group[0].indices[-1] >= _LOOKAHEAD or all(f.dtype is not None for f in self.ragged):
                yield from self.release(waiting)
        yield from self.release(waiting)


def _ragged_field(name: Any, capacity: Any) -> RaggedField:
    given = capacity if isinstance(capacity, list | tuple) and capacity else [capacity]
    checks.check_levels(len(given), f"The number of levels in capacity[{name!r}]")
    sizes = tuple(checks.as_size(size, f"capacity[{name!r}]") for size in given)
    return (NestedField if len(sizes) > 1 else RaggedField)(name, sizes)


def batches(
    examples: Iterable[Mapping[Any, Any]],
    *,
    capacity: Mapping[Any, int | Sequence[int]],
    num_sequences: int,
    num_shards: int | None = None,
) -> Iterator[Batch]:
    """Packs examples greedily, in order, into batches that all have the same shapes.

    It reads lazily and works in NumPy, so it suits endless streams and compiles nothing. No
    example is dropped or cut.

    Args:
        examples: Any iterable of dicts with the same fields, each of one dtype and trailing shape.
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
    return _Packer(ragged, checks.as_size(num_sequences, "num_sequences", 1), shards).run(examples)
