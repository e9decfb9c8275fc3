"""Next-fit bin packing of examples into batches, with greedy load balancing over shards.

Each example goes to the least loaded shard that has space for it. One that fits in none starts the
next batch. `pack` does this one example at a time. `pack_chunks` and `pack_one_shard` give the same
result for tables, with NumPy doing the work.
"""

import bisect
import heapq
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from jaxseq._data import host

_BITS = 48  # Of each counter: more than any sequence in memory has elements.
_GUARD = 2 ** (_BITS - 1)
_MIN_BULK = 32  # Fewer examples are packed faster one by one.
Example = tuple[int, int]
"""Its packed size counters, and the load that it adds to a shard."""


class DoesNotFit(Exception):
    """The next example is too large even for an empty shard."""


def _pack_counters(first: int, rest: Iterable[int]) -> int:
    for counter in rest:
        first = first << _BITS | counter
    return first


def as_example(sizes: Sequence[int]) -> Example:
    """Packs the size counters, of rows and slots, into one integer: a subtraction checks all."""
    demand = 1
    for size in sizes:
        demand = demand << _BITS | size
    return demand, sum(sizes, 1)


def _least_loaded(queue: list[int], steps: np.ndarray) -> np.ndarray:
    """Pops the least key of `queue` for each of `steps`, and pushes it back that much larger."""
    keys, rest = [min(queue)], sorted(queue)[1:]
    # `grown` reads `keys` while that is extended, so the whole loop runs in C.
    grown = map(operator.add, steps[:-1].data, keys)
    keys.extend(map(heapq.heappushpop, itertools.repeat(rest), grown))
    return np.fromiter(keys, np.int64, len(steps))


def _by_shard(shard_ids: np.ndarray, needs: np.ndarray, count: int) -> np.ndarray:
    return np.array([np.bincount(shard_ids, need, count) for need in needs], np.int64)


class _Chunk:
    """Many examples, from their slots `[capacities, examples]`."""

    def __init__(self, sizes: np.ndarray, shards: int) -> None:
        self.needs = np.ones((1 + len(sizes), sizes.shape[1]))  # A row, and then the slots.
        self.needs[1:] = sizes
        self.ends = [range(sizes.shape[1] + 1), *(host.offsets_of(row).data for row in sizes)]
        self.steps = (1 + sizes.sum(0)) * shards  # What each adds to the key of its shard.


class _OpenBatch:
    """One batch as it fills. Each example goes to the least loaded shard with space."""

    def __init__(self, batch: int, capacities: Sequence[int], count: int) -> None:
        # A counter that underflows borrows from its guard bit.
        self.guards = _pack_counters(_GUARD, [_GUARD] * len(capacities))
        self.shifts = range(_BITS * len(capacities), -1, -_BITS)
        self.free = [self.guards + _pack_counters(batch, capacities)] * count
        self.queue = list(range(count))  # A heap of load * count + shard.

    def open_shards(self) -> list[int]:
        """The keys of the shards that have a row left."""
        free, shift = self.free, self.shifts[0]
        return [key for key in self.queue if free[key % len(free)] >> shift > _GUARD]

    def pack(self, examples: Iterable[Example]) -> tuple[list[int], Example | None]:
        """The shard of each example, up to one that fits nowhere, and that one."""
        free, queue, guards, count = self.free, self.queue, self.guards, len(self.free)
        shard_ids: list[int] = []
        for demand, load in examples:
            shard = queue[0] % count
            if (remaining := free[shard] - demand) & guards == guards:
                if count > 1:
                    heapq.heapreplace(queue, queue[0] + load * count)
            else:
                fits = [key for key in queue if (free[key % count] - demand) & guards == guards]
                if not fits:
                    return shard_ids, (demand, load)
                shard = min(fits) % count
                queue[queue.index(min(fits))] += load * count
                queue[:] = sorted(self.open_shards())
                remaining = free[shard] - demand
            free[shard] = remaining
            shard_ids.append(shard)
        return shard_ids, None

    def pack_in_bulk(self, chunk: _Chunk, start: int) -> np.ndarray:
        """`pack` from `start` on, while the least loaded shard has space. May take none."""
        count, queue = len(self.free), self.open_shards()
        stop = len(chunk.steps) if queue else start
        free = [[(space >> shift) % _GUARD for space in self.free] for shift in self.shifts]
        for space, end in zip(free, chunk.ends, strict=True):  # Until an even split fills one.
            budget = len(queue) * min([space[key % count] for key in queue] or [0])
            stop = bisect.bisect(end, end[start] + budget, start, stop + 1) - 1
        if stop - start < _MIN_BULK + count:
            return np.zeros(0, np.int64)
        shard_ids: np.ndarray = _least_loaded(queue, chunk.steps[start:stop]) % count
        needs, kept = chunk.needs[:, start:stop], len(shard_ids)
        taken = _by_shard(shard_ids, needs, count)
        for counter, shard in np.argwhere(taken > free).tolist():
            (own,) = (shard_ids == shard).nonzero()
            fitting = needs[counter][own].cumsum().searchsorted(free[counter][shard], "right")
            kept = min(kept, own[fitting])
        totals = (taken - _by_shard(shard_ids[kept:], needs[:, kept:], count)).T.tolist()
        self.free = [
            space - _pack_counters(0, x) for space, x in zip(self.free, totals, strict=True)
        ]
        self.queue = sorted(key + sum(totals[key % count]) * count for key in queue)
        return shard_ids[:kept]


def pack(
    examples: Iterator[Example], batch: int, capacities: Sequence[int], shards: int
) -> Iterator[list[int]]:
    """Yields the shard of each example of a batch, when the next fits nowhere."""
    first = next(examples, None)
    while first:
        following = itertools.chain([first], examples)
        shard_ids, first = _OpenBatch(batch, capacities, shards).pack(following)
        if not shard_ids:
            raise DoesNotFit
        yield shard_ids


def pack_chunks(
    chunks: Iterable[np.ndarray], batch: int, capacities: Sequence[int], shards: int
) -> Iterator[list[np.ndarray]]:
    """`pack` in bulk, but for the few examples that find a shard full. All of them must fit.

    For each chunk of slots `[capacities, examples]`, yields the shards of each batch it completes.
    """
    current, parts = _OpenBatch(batch, capacities, shards), list[np.ndarray]()
    for sizes in chunks:
        chunk, start, done = _Chunk(sizes, shards), 0, []
        while start < sizes.shape[1]:
            parts.append(current.pack_in_bulk(chunk, start))
            start += len(parts[-1])
            few = sizes[:, start : start + _MIN_BULK + shards].T.tolist()
            shard_ids, left_over = current.pack(map(as_example, few))
            parts.append(np.array(shard_ids, np.int64))
            start += len(shard_ids)
            if left_over:
                done.append(np.concatenate(parts))
                current, parts = _OpenBatch(batch, capacities, shards), []
        yield done
    yield [np.concatenate(parts)] if parts else []


def pack_one_shard(
    chunks: Iterable[np.ndarray], batch: int, capacities: list[int]
) -> Iterator[list[int]]:
    """`pack` to one shard, with no work for each example. All of them must fit.

    For each chunk of slots `[capacities, examples]`, yields the sizes of the batches it completes.
    """
    count, taken = 0, [0] * len(capacities)  # By the batch that is open.
    for sizes in chunks:
        total, start, counts = sizes.shape[1], 0, []
        ends = [host.offsets_of(row).data for row in sizes]
        while True:
            stop = min(start + batch - count, total)
            for end, capacity, used in zip(ends, capacities, taken, strict=True):
                stop = bisect.bisect(end, end[start] + capacity - used, start, stop + 1) - 1
            count += stop - start
            if stop == total and count < batch:
                taken = [
                    used + end[stop] - end[start] for end, used in zip(ends, taken, strict=True)
                ]
                break
            counts.append(count)
            start, count, taken = stop, 0, [0] * len(capacities)
        yield counts
    yield [count] if count else []
