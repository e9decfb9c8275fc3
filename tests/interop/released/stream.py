"""Stores a stream's state, and what followed it: `python stream.py FILE`. None is written again."""

import itertools
import json
import math
import sys
from pathlib import Path

import numpy as np

import jaxseq as js


class Source:
    """An iterator with a state of its own, as a dict or as bytes."""

    def __init__(self, as_bytes):
        self.as_bytes, self.index = as_bytes, 0

    def __iter__(self):
        return self

    def __next__(self):
        if (i := self.index) == 60:
            raise StopIteration
        self.index += 1
        return {"index": i, "x": [[0.5 if i == 0 else i] * 2] * (1 + i * i % 11 % 7)}

    def get_state(self):
        return bytes([self.index]) if self.as_bytes else {"index": self.index}

    def set_state(self, state):
        self.index = state[0] if self.as_bytes else state["index"]


class Typed(Source):
    """Its state has every type that JSON would change. Since version 2."""

    def get_state(self):
        values = np.int16(self.index), np.array([[1.5, 2]], np.float32), b"\xff", -math.inf
        return {0: self.index, (1, "a"): [values, None, True]}

    def set_state(self, state):
        self.index = state[0]
        assert repr(state) == repr(self.get_state())


SOURCES = {
    "list": lambda: list(Source(False)),
    "dict": lambda: Source(False),
    "bytes": lambda: Source(True),
    "typed": lambda: Typed(False),
}


def stream(source):
    sizes = {"capacity": {"x": 8}, "num_sequences": 4, "num_shards": 2, "open_batches": 3}
    return js.batches(SOURCES[source](), **sizes)


def describe(batches):
    return [[data["index"].tolist(), str(data["x"].values.dtype)] for data, _ in batches]


if __name__ == "__main__":
    stored = {}
    for source in SOURCES:
        batches = stream(source)
        list(itertools.islice(batches, 5))
        stored[source] = {"state": batches.get_state(), "rest": describe(batches)}
    Path(sys.argv[1]).write_text(json.dumps(stored) + "\n")
