"""The iterator that `batches` returns. It reads, packs and pads, and can be saved and resumed."""

import inspect
import itertools
from collections.abc import Callable, Iterator
from functools import partial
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
_FINGERPRINTED = 8  # Examples. Resuming reads and converts them again.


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


_Step = tuple[Batch, Callable[[], State]]
"""A batch, and what computes the state after it. That holds until the next batch is taken."""


class _Run:
    """One pass over the source, from a state on.

    The window is the examples from the first that no batch has held to the last that was read.
    The source also keeps a few before it, for the fingerprint.
    """

    def __init__(self, examples: Any, capacity: dict[Any, tuple[int, ...]], state: State) -> None:
        arguments = state.arguments
        self.rows, self.num_shards = arguments["num_sequences"], arguments["num_shards"]
        self.shards = self.num_shards or 1
        self.items = iter([examples] if table_readers.is_table(examples) else examples)
        self.checkpoints = Checkpoints(self.items, state.source)
        self.schema = Schema([Field(*item) for item in capacity.items()], state.fields)
        self.unchecked = state.fingerprint
        self.origin = min(state.position, (state.fingerprint or {}).get("start", state.position))
        self.resumed_at = _end_of_held(state.position, state.skip)
        self.initial = state._replace(source=self.checkpoints.latest(self.origin))
        limits = [self.rows, *itertools.chain(*capacity.values())]
        skip = [*range(self.origin, state.position), *state.skip]
        self.packer = Packer(limits, self.shards, arguments["open_batches"], self.origin, skip)
        self.first = self.origin  # Of the window.
        self.ids = np.zeros(0, np.int64)  # The packer's, for the window.
        self.yielded = 0

    def state(self, source: Rows | Tables, first: int, ids: np.ndarray, yielded: int) -> State:
        """It takes the window as arguments, since an error may leave the run half updated."""
        is_done = ids < yielded * self.shards
        leading = _count_leading(is_done)
        position = first + leading
        skip = (position + np.flatnonzero(is_done[leading:])).tolist()
        stop = _end_of_held(position, skip)
        fingerprint = self.fingerprint(source, max(stop - _FINGERPRINTED, self.origin), stop)
        checkpoint = self.checkpoints.latest(min(position, fingerprint["start"]))
        types = self.schema.types()
        return State(self.initial.arguments, position, skip, types, checkpoint, fingerprint)

    def fingerprint(self, source: Rows | Tables, start: int, stop: int) -> dict[str, Any]:
        digest = resuming.digest(self.schema.fields, source.take(range(start, stop)))
        return {"start": start, "stop": stop, "sha256": digest}

    def check_fingerprint(self, source: Rows | Tables) -> None:
        if not self.unchecked:
            return
        start, stop = self.unchecked["start"], self.unchecked["stop"]
        if self.packer.count < stop or self.fingerprint(source, start, stop) != self.unchecked:
            raise ValueError(
                f"state is from other examples: the source's examples {start} to {stop - 1} differ "
                "from those that the saved stream read. Resume on the same data in the same "
                "order. Seed every shuffle and augmentation, and pass an iterator that nothing "
                "has read from. If the source has get_state, that must hold all of its state."
            )
        self.unchecked = None

    def steps(self) -> Iterator[_Step]:
        peeked = list(itertools.islice(self.items, 1))
        kind = Tables if peeked and table_readers.is_table(peeked[0]) else Rows
        items = itertools.chain(peeked, self.items) if peeked else iter(())
        source = kind(items, self.schema, self.checkpoints)
        try:
            for _ in source.read_into(self.packer):
                waits = any(self.should_wait(field, source) for field in self.schema.fields)
                if not waits and self.packer.count >= self.resumed_at:
                    yield from self.closed_batches(source)
        except TooLarge as error:
            self.check_fingerprint(source)
            if self.packer.count >= self.resumed_at:
                self.packer.close_all()
                yield from self.closed_batches(source)
            self.schema.refuse_oversized(self.packer.count, error.args)
        if isinstance(self.items, map | filter) and list(itertools.islice(self.items, 1)):
            raise RuntimeError(
                f"The source stopped after {source.count} examples, but has more: the function "
                "given to map or filter raised StopIteration. Catch it in that function."
            )
        if source.count < self.resumed_at:
            raise ValueError(
                f"The source ends after {source.count} examples, but state is from further on. "
                "Resume on the same data, and pass an iterator that nothing has read from."
            )
        self.packer.close_all()
        yield from self.closed_batches(source)

    def should_wait(self, field: Field, source: Rows | Tables) -> bool:
        if field.dtype is not None:
            return False
        if field.awaits_shape and isinstance(source, Tables):
            return source.bytes_read <= _LOOKAHEAD_BYTES
        return self.packer.count <= _LOOKAHEAD

    def closed_batches(self, source: Rows | Tables) -> Iterator[_Step]:
        self.check_fingerprint(source)
        shards, count = self.shards, self.packer.closed - self.yielded
        if not count:
            return
        for field in () if self.yielded else self.schema.fields:
            field.finalize()
            field.check_bytes(self.rows, shards)
        self.ids = np.concatenate([self.ids, self.packer.pop_ids()])
        ids = self.ids - self.yielded * shards
        if self.packer.max_open == shards == 1:  # Sorted already.
            bounds = ids.searchsorted(np.arange(count + 1))
            order: Any = range(self.first, self.first + bounds[-1])
        else:
            (order,) = np.nonzero((ids >= 0) & (ids < count * shards))
            keys = ids[order].astype(np.min_scalar_type(count * shards))  # For NumPy's radix sort.
            order = self.first + order[keys.argsort(kind="stable")]
            bounds = host.offsets_of(np.bincount(keys.astype(np.intp), minlength=count * shards))
        elements = shards * sum((field.size(self.rows) for field in self.schema.fields), 1)
        step = shards * (_GROUP_ELEMENTS // elements + 1)
        for start in range(0, count * shards, step):
            group = bounds[start : start + step + 1]
            yield from self.padded(source, order[group[0] : group[-1]], group - group[0])
        done = _count_leading(self.ids < self.yielded * shards)
        self.first, self.ids = self.first + done, self.ids[done:]
        needed = max(self.first - _FINGERPRINTED, self.origin)
        source.forget_before(needed)
        self.checkpoints.forget_before(needed)

    def padded(self, source: Rows | Tables, order: Any, bounds: np.ndarray) -> Iterator[_Step]:
        """The examples `order`, with a shard between each two `bounds`."""
        leading = ((len(bounds) - 1) // self.shards, *([self.shards] if self.num_shards else []))
        columns = []
        for field, (parts, levels) in zip(self.schema.fields, source.take(order), strict=True):
            values = field.narrowed(parts, levels, order.__getitem__)
            stacks = field.pack(values, levels, bounds, self.rows)
            column, *offsets = (x.reshape(*leading, *x.shape[1:]) for x in reversed(stacks))
            for level in offsets:
                column = map(Ragged.unchecked, column, level)
            columns.append(column)
        masks = np.arange(self.rows) < (bounds[1:] - bounds[:-1]).reshape(*leading, 1)
        names = [field.name for field in self.schema.fields]
        for mask, *data in zip(masks, *columns, strict=True):
            self.yielded += 1
            state = partial(self.state, source, self.first, self.ids, self.yielded)
            yield Batch(dict(zip(names, data, strict=True)), mask), state


def _count_leading(flags: np.ndarray) -> int:
    return len(flags) if flags.all() else int(flags.argmin())


def _end_of_held(position: int, skip: list[int]) -> int:
    """One past the last example that a batch has held."""
    return skip[-1] + 1 if skip else position


class Stream(Iterator[Batch]):
    """An iterator of `Batch`, with the methods by which grain's iterators are checkpointed."""

    def __init__(self, examples: Any, capacity: dict[Any, tuple[int, ...]], **sizes: Any) -> None:
        self._examples, self._capacity = examples, capacity
        self._arguments = {"capacity": {str(k): list(x) for k, x in capacity.items()}, **sizes}
        self._state: Callable[[], State] = partial(State, self._arguments, 0, [], {}, None, None)
        self._steps: Iterator[_Step] | None = None
        self._error: BaseException | None = None
        self._has_read = False

    def _start(self, state: State) -> Iterator[_Step]:
        try:
            run = _Run(self._examples, self._capacity, state)
        except StopIteration as error:  # The caller's loop would take it for the end.
            raise RuntimeError("The source raised StopIteration before it was read.") from error
        self._state, self._steps = partial(State, *run.initial), run.steps()
        return self._steps

    def __next__(self) -> Batch:
        if self._error is not None:
            raise RuntimeError(
                f"This stream has stopped at an error: {self._error!r}. To go on after its last "
                "batch, call stream.set_state(stream.get_state()). If the source is an iterator "
                "that cannot go back, give that state to a new stream with a new iterator."
            ) from self._error
        steps = self._steps or self._start(self._state())
        before, self._has_read = self._state, True
        try:
            batch, self._state = next(steps)
            return batch
        except StopIteration:
            raise
        except BaseException as error:  # A generator that has raised would now just end.
            self._error, self._state = error, before
            raise

    def get_state(self) -> dict[str, Any]:
        """What `set_state` needs to go on after the last batch. It is small, and fit for JSON."""
        if self._steps is None and self._error is None:
            self._start(self._state())  # For the source's own state.
        return resuming.dump(self._state())

    def set_state(self, state: dict[str, Any] | bytes) -> None:
        """Goes on from `state`, which a stream with the same source and arguments gave."""
        loaded, examples = resuming.load(state, self._arguments), self._examples
        can_seek = loaded.source is not None and resuming.is_restorable(examples)
        has_read = self._has_read
        if inspect.isgenerator(examples) and not loaded.fingerprint:  # Nothing else would show it.
            has_read = inspect.getgeneratorstate(examples) != inspect.GEN_CREATED
        if has_read and isinstance(examples, Iterator) and not can_seek:
            raise ValueError(
                "The source has been read from, and is an iterator that cannot go back. Call "
                "set_state on a new stream with a new iterator, before the first batch."
            )
        self._error = RuntimeError("set_state failed, and may have moved the source")
        self._start(loaded)
        self._error = None

    def start_prefetch(self) -> None:
        """Does nothing: the source is read on demand. Grain calls it after restoring a state."""
