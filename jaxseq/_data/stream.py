"""The iterator that `batches` returns. It reads, packs and pads, and can be saved and resumed."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxseq._core.ragged import Ragged
from jaxseq._data import host, resuming, table_readers
from jaxseq._data.fields import Field, Schema
from jaxseq._data.packing import Packer, TooLarge
from jaxseq._data.resuming import Checkpoints, State
from jaxseq._data.rows import Rows
from jaxseq._data.tables import Tables

# While a field has held only empty lists its dtype is unknown, and batches wait. For this many
# examples at most, so that memory stays bounded.
_LOOKAHEAD = 10_000
# If a column's type shows that any guess would be wrong, they wait while they take this many bytes.
_LOOKAHEAD_BYTES = 2**28
_GROUP_ELEMENTS = 2**18  # In the batches that are padded together, and so share their memory.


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


class _Run:
    """One pass over the source, from a state on.

    The window is the examples from the first that no batch has held to the last that was read.
    """

    def __init__(self, examples: Any, capacity: dict[Any, tuple[int, ...]], state: State) -> None:
        self.initial, arguments = state, state.arguments
        self.rows, self.num_shards = arguments["num_sequences"], arguments["num_shards"]
        self.shards = self.num_shards or 1
        self.items = iter([examples] if table_readers.is_table(examples) else examples)
        self.checkpoints = Checkpoints(self.items, state.source)
        self.schema = Schema([Field(*item) for item in capacity.items()], state.fields)
        limits = [self.rows, *itertools.chain(*capacity.values())]
        self.packer = Packer(
            limits, self.shards, arguments["open_batches"], state.position, state.skip
        )
        self.first = state.position  # Of the window.
        self.ids = np.zeros(0, np.int64)  # The packer's, for the window.
        self.yielded = 0

    def state(self) -> State:
        if not self.yielded:
            return self.initial._replace(source=self.checkpoints.latest(self.first))
        is_done = self.ids < self.yielded * self.shards
        position = self.first + _count_leading(is_done)
        done = {*(self.first + np.flatnonzero(is_done)).tolist(), *self.initial.skip}
        while position in done:
            position += 1
        skip = sorted(index for index in done if index > position)
        source = self.checkpoints.latest(position)
        return State(self.initial.arguments, position, skip, self.schema.types(), source)

    def batches(self) -> Iterator[Batch]:
        peeked = list(itertools.islice(self.items, 1))
        kind = Tables if peeked and table_readers.is_table(peeked[0]) else Rows
        source = kind(itertools.chain(peeked, self.items), self.schema, self.checkpoints)
        try:
            for _ in source.read_into(self.packer):
                if not any(self.should_wait(field, source) for field in self.schema.fields):
                    yield from self.closed_batches(source)
        except TooLarge as error:
            self.packer.close_all()
            yield from self.closed_batches(source)
            self.schema.refuse_oversized(self.packer.count, error.args)
        if source.count < max(self.initial.position, self.packer.last_skipped + 1):
            raise ValueError(
                f"The source ends after {source.count} examples, but state is from further on. "
                "Resume on the same source, from its start."
            )
        self.packer.close_all()
        yield from self.closed_batches(source)

    def should_wait(self, field: Field, source: Rows | Tables) -> bool:
        if field.dtype is not None:
            return False
        if field.awaits_shape and isinstance(source, Tables):
            return source.bytes_read <= _LOOKAHEAD_BYTES
        return self.packer.count <= _LOOKAHEAD

    def closed_batches(self, source: Rows | Tables) -> Iterator[Batch]:
        shards, count = self.shards, self.packer.closed - self.yielded
        if not count:
            return
        for field in self.schema.fields:
            field.finalize()
        self.ids = np.concatenate([self.ids, self.packer.pop_ids()])
        ids = self.ids - self.yielded * shards
        if self.packer.max_open == shards == 1:  # Sorted already.
            bounds = ids.searchsorted(np.arange(count + 1))
            order: Any = range(bounds[-1])
        else:
            (order,) = np.nonzero((ids >= 0) & (ids < count * shards))
            keys = ids[order].astype(np.min_scalar_type(count * shards))  # For NumPy's radix sort.
            order = order[keys.argsort(kind="stable")]
            bounds = host.offsets_of(np.bincount(keys.astype(np.intp), minlength=count * shards))
        elements = shards * sum((field.size(self.rows) for field in self.schema.fields), 1)
        step = shards * (_GROUP_ELEMENTS // elements + 1)
        for start in range(0, count * shards, step):
            group = bounds[start : start + step + 1]
            yield from self.padded(source, order[group[0] : group[-1]], group - group[0])
        done = _count_leading(self.ids < self.yielded * shards)
        self.first, self.ids = self.first + done, self.ids[done:]
        source.drop(done)
        self.checkpoints.forget_before(self.first)

    def padded(self, source: Rows | Tables, order: Any, bounds: np.ndarray) -> Iterator[Batch]:
        """The window's examples `order`, with a shard between each two `bounds`."""
        leading = ((len(bounds) - 1) // self.shards, *([self.shards] if self.num_shards else []))
        columns = []
        for field, (parts, levels) in zip(self.schema.fields, source.take(order), strict=True):
            values = field.narrowed(parts, levels, lambda row: self.first + order[row])
            stacks = field.pack(values, levels, bounds, self.rows)
            column, *offsets = (x.reshape(*leading, *x.shape[1:]) for x in reversed(stacks))
            for level in offsets:
                column = map(Ragged.unchecked, column, level)
            columns.append(column)
        masks = np.arange(self.rows) < (bounds[1:] - bounds[:-1]).reshape(*leading, 1)
        names = [field.name for field in self.schema.fields]
        for mask, *data in zip(masks, *columns, strict=True):
            self.yielded += 1
            yield Batch(dict(zip(names, data, strict=True)), mask)


def _count_leading(flags: np.ndarray) -> int:
    return len(flags) if flags.all() else int(flags.argmin())


class Stream(Iterator[Batch]):
    """An iterator of `Batch`, with `get_state` and `set_state` as grain's iterators have them."""

    def __init__(self, examples: Any, capacity: dict[Any, tuple[int, ...]], **sizes: Any) -> None:
        self._examples, self._capacity = examples, capacity
        self._arguments = {"capacity": {str(k): list(x) for k, x in capacity.items()}, **sizes}
        self._run: _Run | None = None
        self._batches: Iterator[Batch] | None = None

    def _current_run(self) -> _Run:
        if self._run is None:
            start = State(self._arguments, 0, [], {}, None)
            self._run = _Run(self._examples, self._capacity, start)
        return self._run

    def __next__(self) -> Batch:
        if self._batches is None:
            self._batches = self._current_run().batches()
        return next(self._batches)

    def get_state(self) -> dict[str, Any]:
        """What `set_state` needs to go on after the last batch. It is small, and fit for JSON."""
        return resuming.dump(self._current_run().state())

    def set_state(self, state: dict[str, Any]) -> None:
        """Goes on from `state`, which a stream with the same source and arguments gave."""
        loaded = resuming.load(state, self._arguments)
        can_seek = loaded.source is not None and resuming.is_restorable(self._examples)
        if self._batches is not None and isinstance(self._examples, Iterator) and not can_seek:
            raise ValueError(
                "This stream has read from its source, an iterator that cannot go back. Call "
                "set_state on a new stream with a new iterator, before the first batch."
            )
        self._run, self._batches = _Run(self._examples, self._capacity, loaded), None
