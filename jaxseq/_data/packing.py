"""First-fit bin packing of examples into batches, from their lengths alone.

An example goes to the oldest open batch that has space, and there to the least loaded shard that
has. If none has, it opens a batch, and the oldest closes if too many are open.
"""

import bisect
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from jaxseq._data import host

# A shard's free rows and slots are bit fields of one integer, so one subtraction checks them all:
# a field that underflows borrows from its guard bit.
_BITS = 48
_GUARD = 2 ** (_BITS - 1)
_MIN_RUN, _MAX_RUN = 16, 1024  # For which it pays to test the older batches with NumPy.
_LOAD, _ID, _FREE = range(3)  # A shard is a list of these.
_Ends = Sequence[tuple[Sequence[int], int]]
"""For rows and for each capacity: the prefix sums over the examples, and its bit field's shift."""


class TooLarge(Exception):
    """The next example, whose sizes are the arguments, exceeds even an empty shard."""


def _as_bit_fields(rows: int, slots: Iterable[int]) -> int:
    for count in slots:
        rows = rows << _BITS | count
    return rows


class Packer:
    """Gives each example the id `batch * shards + shard`, or -1 if its index is in `skip`."""

    def __init__(
        self, limits: Sequence[int], shards: int, max_open: int, first: int, skip: Collection[int]
    ) -> None:
        """`limits` has a shard's rows, and then its capacities. Indices start at `first`."""
        self.shards, self.max_open = shards, max_open
        self.count, self.skip, self.last_skipped = first, set(skip), max(skip, default=-1)
        self.guards = _as_bit_fields(_GUARD, [_GUARD] * len(limits[1:]))
        self.empty = self.guards + _as_bit_fields(limits[0], limits[1:])
        self.shifts = range(_BITS * len(limits[1:]), -1, -_BITS)
        self.open: list[list[list[int]]] = []  # Oldest first, each with its shards sorted by load.
        self.closed = 0
        self.ids: list[int] = []  # Run-length encoded.
        self.repeats: list[int] = []

    def pop_ids(self) -> np.ndarray:
        """Those of the examples since the last call."""
        ids = np.array(self.ids, np.int64)
        ids = ids if set(self.repeats) <= {1} else ids.repeat(self.repeats)
        self.ids, self.repeats = [], []
        return ids

    def close_all(self) -> None:
        self.closed, self.open = self.closed + len(self.open), []

    def _open_batch(self) -> list[list[int]]:
        first = (self.closed + len(self.open)) * self.shards
        self.open.append([[0, i, self.empty] for i in range(first, first + self.shards)])
        if len(self.open) > self.max_open:
            self.closed += 1
            del self.open[0]
        return self.open[-1]

    def _first_fit(self, sizes: Sequence[int]) -> int:
        demand, guards = _as_bit_fields(1, sizes), self.guards
        for batch in self.open:
            for shard in batch:
                if (shard[_FREE] - demand) & guards == guards:
                    shard[_FREE] -= demand
                    if self.shards > 1:
                        batch.remove(shard)
                        shard[_LOAD] += sum(sizes, 1)
                        bisect.insort(batch, shard)
                    return shard[_ID]
        if (self.empty - demand) & guards != guards:
            raise TooLarge(*sizes)
        self._open_batch()
        return self._first_fit(sizes)

    def add(self, sizes: Sequence[int]) -> None:
        """One example, by the slots that it needs of each capacity."""
        self.ids.append(-1 if self.count in self.skip else self._first_fit(sizes))
        self.repeats.append(1)
        self.count += 1

    def _run_end(self, free: int, ends: _Ends, start: int) -> int:
        """Where the examples from `start` on have used up `free`."""
        stop = len(ends[0][0]) - 1
        for end, shift in ends:
            stop = bisect.bisect(end, end[start] + (free >> shift) % _GUARD, start, stop + 1) - 1
        return stop

    def _add_run(self, sizes: np.ndarray, ends: _Ends, start: int) -> int:
        """Adds those from `start` on that follow the last into its batch. Returns their end."""
        age = self.ids[-1] - self.closed
        shard = self.open[age][0]
        stop = self._run_end(shard[_FREE], ends, start)
        if age:  # The run ends at the first example that an older batch has space for.
            if stop - start < _MIN_RUN:
                return start
            stop = min(stop, start + _MAX_RUN)
            older = [[(x[_FREE] >> n) % _GUARD for n in self.shifts] for (x,) in self.open[:age]]
            if free := [x[1:] for x in older if x[0]]:
                fits = (sizes[:, start:stop] <= np.array(free, int)[..., None]).all(1).any(0)
                stop = start + int(fits.argmax()) if fits.any() else stop
        shard[_FREE] -= sum((end[stop] - end[start]) << shift for end, shift in ends)
        self.repeats[-1] += stop - start
        self.count += stop - start
        return stop

    def _add_whole_batches(self, ends: _Ends, start: int) -> int:
        """Closes the one open batch, and adds all that the examples from `start` on fill."""
        first, counts = start, []
        while start < (stop := self._run_end(self.empty, ends, start)) < len(ends[0][0]) - 1:
            counts.append(stop - start)
            start = stop
        self.close_all()
        self.ids += range(self.closed, self.closed + len(counts))
        self.repeats += counts
        self.closed, self.count = self.closed + len(counts), self.count + start - first
        return start

    def add_all(self, sizes: np.ndarray) -> None:
        """`add` for each column of `sizes`. With one shard it takes whole runs at a time."""
        start, total = 0, sizes.shape[1]
        sums = range(total + 1), *(host.offsets_of(row).data for row in sizes)
        ends = list(zip(sums, self.shifts, strict=True))
        singly = 1 if self.shards == 1 else total
        while start < total:
            for example in sizes[:, start : start + singly].T.tolist():
                self.add(example)
            start += singly
            if start < total and self.count > self.last_skipped + 1:
                stop = self._add_run(sizes, ends, start)
                if self.max_open == 1 and stop < total:
                    stop = self._add_whole_batches(ends, stop)
                is_scattered = self.max_open > 1 and stop - start < _MIN_RUN
                start, singly = stop, _MIN_RUN if is_scattered else 1
