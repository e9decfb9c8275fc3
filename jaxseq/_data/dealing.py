"""Deciding which examples share a batch, and which shard of it each one goes to."""

import bisect
import heapq
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from jaxseq._data import host

_BITS = 48  # Of each digit: more than any sequence in memory has elements.
_GUARD = 2 ** (_BITS - 1)
_FEW = 32  # So many examples are dealt one by one in the time that it takes to start in bulk.
Example = tuple[int, int]
"""What it demands of a shard, and the load that it adds."""


class DoesNotFit(Exception):
    """The next example is too large even for an empty shard."""


def _as_digits(first: int, others: Iterable[int]) -> int:
    for digit in others:
        first = first << _BITS | digit
    return first


def as_example(sizes: Sequence[int]) -> Example:
    """Its row and its slots are the digits of one number, so one subtraction checks them all."""
    demand = 1
    for size in sizes:
        demand = demand << _BITS | size
    return demand, sum(sizes, 1)


def _lightest(queue: list[int], steps: np.ndarray) -> np.ndarray:
    """The least key of `queue`, again and again, as each grows by the next of `steps`."""
    keys, others = [min(queue)], sorted(queue)[1:]
    # The list feeds itself through builtins, so that the interpreter takes no step for a key.
    grown = map(operator.add, steps[:-1].data, keys)
    keys.extend(map(heapq.heappushpop, itertools.repeat(others), grown))
    return np.fromiter(keys, np.int64, len(steps))


def _by_shard(owners: np.ndarray, needs: np.ndarray, count: int) -> np.ndarray:
    return np.array([np.bincount(owners, need, count) for need in needs], np.int64)


class _Chunk:
    """Many examples, from their slots `[capacities, examples]`."""

    def __init__(self, sizes: np.ndarray, shards: int) -> None:
        self.needs = np.ones((1 + len(sizes), sizes.shape[1]))  # A row, and then the slots.
        self.needs[1:] = sizes
        self.ends = [range(sizes.shape[1] + 1), *(host.offsets_of(row).data for row in sizes)]
        self.steps = (1 + sizes.sum(0)) * shards  # What each adds to the key of its shard.


class _Shards:
    """One batch as it fills. Each example goes to the least loaded shard with room."""

    def __init__(self, batch: int, capacities: Sequence[int], count: int) -> None:
        # A digit that runs out borrows from its guard.
        self.guards = _as_digits(_GUARD, [_GUARD] * len(capacities))
        self.shifts = range(_BITS * len(capacities), -1, -_BITS)
        self.rooms = [self.guards + _as_digits(batch, capacities)] * count
        self.queue = list(range(count))  # A heap of load * count + shard.

    def have_rows(self) -> list[int]:
        """The keys of the shards that have a row left."""
        rooms, shift = self.rooms, self.shifts[0]
        return [key for key in self.queue if rooms[key % len(rooms)] >> shift > _GUARD]

    def deal(self, examples: Iterable[Example]) -> tuple[list[int], Example | None]:
        """The shard of each example, up to one that fits nowhere, and that one."""
        rooms, queue, guards, count = self.rooms, self.queue, self.guards, len(self.rooms)
        owners: list[int] = []
        for demand, load in examples:
            shard = queue[0] % count
            if (left := rooms[shard] - demand) & guards == guards:
                if count > 1:
                    heapq.heapreplace(queue, queue[0] + load * count)
            else:
                fits = [key for key in queue if (rooms[key % count] - demand) & guards == guards]
                if not fits:
                    return owners, (demand, load)
                shard = min(fits) % count
                queue[queue.index(min(fits))] += load * count
                queue[:] = sorted(self.have_rows())
                left = rooms[shard] - demand
            rooms[shard] = left
            owners.append(shard)
        return owners, None

    def deal_in_bulk(self, chunk: _Chunk, start: int) -> np.ndarray:
        """`deal` from `start` on, while the least loaded shard has room, unless that is brief."""
        count, queue = len(self.rooms), self.have_rows()
        stop = len(chunk.steps) if queue else start
        rooms = [[(room >> shift) % _GUARD for room in self.rooms] for shift in self.shifts]
        for room, end in zip(rooms, chunk.ends, strict=True):  # Where even shares would fill one.
            even = len(queue) * min([room[key % count] for key in queue] or [0])
            stop = bisect.bisect(end, end[start] + even, start, stop + 1) - 1
        if stop - start < _FEW + count:
            return np.zeros(0, np.int64)
        owners: np.ndarray = _lightest(queue, chunk.steps[start:stop]) % count
        needs, kept = chunk.needs[:, start:stop], len(owners)
        taken = _by_shard(owners, needs, count)
        for digit, shard in np.argwhere(taken > rooms).tolist():
            (own,) = (owners == shard).nonzero()
            fitting = needs[digit][own].cumsum().searchsorted(rooms[digit][shard], "right")
            kept = min(kept, own[fitting])
        totals = (taken - _by_shard(owners[kept:], needs[:, kept:], count)).T.tolist()
        self.rooms = [room - _as_digits(0, x) for room, x in zip(self.rooms, totals, strict=True)]
        self.queue = sorted(key + sum(totals[key % count]) * count for key in queue)
        return owners[:kept]


def deal(
    examples: Iterator[Example], batch: int, capacities: Sequence[int], shards: int
) -> Iterator[list[int]]:
    """Yields the shard of each example of a batch, when the next fits nowhere."""
    first = next(examples, None)
    while first:
        following = itertools.chain([first], examples)
        owners, first = _Shards(batch, capacities, shards).deal(following)
        if not owners:
            raise DoesNotFit
        yield owners


def deal_chunks(
    chunks: Iterable[np.ndarray], batch: int, capacities: Sequence[int], shards: int
) -> Iterator[list[np.ndarray]]:
    """`deal` in bulk, but for the few examples that meet a full shard. All of them must fit.

    For each chunk of slots `[capacities, examples]`, yields the shards of each batch it completes.
    """
    filling, parts = _Shards(batch, capacities, shards), list[np.ndarray]()
    for sizes in chunks:
        chunk, start, done = _Chunk(sizes, shards), 0, []
        while start < sizes.shape[1]:
            parts.append(filling.deal_in_bulk(chunk, start))
            start += len(parts[-1])
            few = sizes[:, start : start + _FEW + shards].T.tolist()
            owners, left_over = filling.deal(map(as_example, few))
            parts.append(np.array(owners, np.int64))
            start += len(owners)
            if left_over:
                done.append(np.concatenate(parts))
                filling, parts = _Shards(batch, capacities, shards), []
        yield done
    yield [np.concatenate(parts)] if parts else []


def cut(chunks: Iterable[np.ndarray], batch: int, capacities: list[int]) -> Iterator[list[int]]:
    """`deal` to one shard, with no work for each example. All of them must fit.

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
