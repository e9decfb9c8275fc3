"""Deciding which examples share a batch, and which shard of it each one goes to."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

_BITS = 64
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
        if (rooms[shard] - demand) & guards == guards:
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
        rooms[shard] -= demand
        owners.append(shard)
    if owners:
        yield owners


def as_demands(sizes: np.ndarray) -> Iterator[tuple[int, int]]:
    """What `deal` takes, for the slots `[capacities, examples]`."""
    demands = np.broadcast_to(as_demand(sizes.astype(object)), sizes.shape[1])
    return zip(demands.tolist(), (1 + sizes.sum(0)).tolist(), strict=True)


def cut(chunks: Iterable[np.ndarray], batch: int, capacities: Sequence[int]) -> Iterator[Any]:
    """`deal` to one shard, by a search for each batch. Every example of the chunks must fit."""
    limits = np.array([batch, *capacities])
    room = limits
    for sizes in chunks:
        ends = np.zeros((len(limits), sizes.shape[1] + 1), np.int64)
        ends[0, 1:], ends[1:, 1:] = 1, sizes
        ends, start = ends.cumsum(1), 0
        while True:
            most = zip(ends, ends[:, start] + room, strict=True)
            stop = min(row.searchsorted(end, "right") for row, end in most) - 1
            room, start = room - (ends[:, stop] - ends[:, start]), stop
            if stop == sizes.shape[1] and room[0]:
                break
            yield np.zeros(batch - room[0], int)
            room = limits
    if room[0] < batch:
        yield np.zeros(batch - room[0], int)
