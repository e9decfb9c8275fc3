"""Deciding which examples share a batch, and which shard of it each one goes to."""

import bisect
import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxseq._data import host

_BITS = 48  # Of each digit: more than any sequence in memory has elements.
_GUARD = 2 ** (_BITS - 1)


class DoesNotFit(Exception):
    """The next example is too large even for an empty shard."""


def as_demand(sizes: Iterable[Any]) -> Any:
    """The slots that an example needs of each capacity, as the digits of one number.

    One subtraction then checks them all. `sizes` may be object arrays, for many examples at once.
    """
    demand = 1  # The row that it takes.
    for size in sizes:
        demand = demand << _BITS | size
    return demand


def deal(
    examples: Iterable[tuple[int, int]], batch: int, capacities: Sequence[int], shards: int
) -> Iterator[list[int]]:
    """Gives each example, a demand and a load, to the least loaded shard with room.

    When none has any, yields the shard of each example since the last time.
    """
    limits = [batch, *capacities][::-1]
    guards = sum(_GUARD << _BITS * i for i in range(len(limits)))  # A digit that runs out borrows.
    empty = guards + sum(limit << _BITS * i for i, limit in enumerate(limits))
    rooms, queue, owners = [empty] * shards, list(range(shards)), list[int]()
    for demand, load in examples:
        shard = queue[0] % shards  # Its entries are load * shards + shard.
        if (left := rooms[shard] - demand) & guards == guards:
            if shards > 1:
                heapq.heapreplace(queue, queue[0] + load * shards)
        else:
            fits = [key for key in queue if (rooms[key % shards] - demand) & guards == guards]
            if not fits:
                if owners:
                    yield owners
                if (empty - demand) & guards != guards:
                    raise DoesNotFit
                rooms, queue, owners, fits = [empty] * shards, list(range(shards)), [], [0]
            shard = min(fits) % shards
            queue[queue.index(min(fits))] += load * shards
            queue.sort()
            left = rooms[shard] - demand
        rooms[shard] = left
        owners.append(shard)
    if owners:
        yield owners


def as_demands(sizes: np.ndarray) -> Iterator[tuple[int, int]]:
    """What `deal` takes, for the slots `[capacities, examples]`."""
    demands = np.broadcast_to(as_demand(sizes.astype(object)), sizes.shape[1])
    return zip(demands.tolist(), (1 + sizes.sum(0)).tolist(), strict=True)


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
