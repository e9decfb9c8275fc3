"""The state of a stream of batches, which users store, and checkpoints of the stream's source.

The state names examples and holds none. Packing those that are left again, in their order, gives
the batches that were open: first-fit puts an example where it does whatever went to closed ones.
"""

import base64
import copy
import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxseq._base import checks

VERSION = 1


class State(NamedTuple):
    """These names are the stored format."""

    arguments: dict[str, Any]
    position: int
    """The index of the first example that no batch has held."""
    skip: list[int]
    """The later ones that a batch has held."""
    fields: dict[str, Any]
    """The "dtype" and trailing "shape" of each, once a batch has fixed them."""
    source: dict[str, Any] | None
    """The source's own "state", or "bytes" in base64, at a "position" at or before this one."""


def _checksum(content: Mapping[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(content, sort_keys=True).encode()):08x}"


def _as_json(x: Any) -> Any:
    if isinstance(x, np.generic | np.ndarray):
        return x.tolist()
    raise TypeError(
        f"The source's state holds {checks.describe(x)}, which JSON cannot store. Let its "
        "get_state return bytes, or dicts and lists of numbers and text."
    )


def dump(state: State) -> dict[str, Any]:
    content = json.loads(json.dumps({"version": VERSION, **state._asdict()}, default=_as_json))
    return {**content, "checksum": _checksum(content)}


def load(stored: Any, arguments: dict[str, Any]) -> State:
    if not isinstance(stored, Mapping):
        raise TypeError(
            f"state must be the dict that get_state returned, got {checks.describe(stored)}. "
            "If it is JSON, pass json.loads(state)."
        )
    content = {name: x for name, x in stored.items() if name != "checksum"}
    if isinstance(version := content.get("version"), int) and version > VERSION:
        raise ValueError(
            f"state has version {version}, and this jaxseq reads up to {VERSION}. Upgrade jaxseq."
        )
    try:
        content = json.loads(json.dumps(content, default=_as_json))
        is_intact = stored.get("checksum") == _checksum(content)
    except (TypeError, ValueError):
        is_intact = False
    if not is_intact:
        raise ValueError(
            "state is damaged, or is not from the get_state of a stream of batches: its checksum "
            "is missing or wrong. Store the whole dict as JSON, or resume from an earlier one."
        )
    state = State(*(content[name] for name in State._fields))
    for name, given in arguments.items():
        if state.arguments[name] != given:
            raise ValueError(
                f"state is from batches with {name}={state.arguments[name]}, but this stream has "
                f"{name}={given}. Resume with the same arguments."
            )
    return state


def is_restorable(items: Any) -> bool:
    return hasattr(items, "get_state") and hasattr(items, "set_state")


class Checkpoints:
    """The states of an iterator that has `get_state` and `set_state`, by examples read."""

    def __init__(self, items: Any, restore: dict[str, Any] | None) -> None:
        self.source: Any = items if is_restorable(items) else None
        self.saved: list[tuple[int, Any]] = []
        self.start = 0  # The index of the first example that `items` will give.
        if self.source is not None and restore:
            self.start, is_bytes = restore["position"], "bytes" in restore
            own = base64.b64decode(restore["bytes"]) if is_bytes else restore["state"]
            self.source.set_state(copy.deepcopy(own))
        self.save(self.start)

    def save(self, position: int) -> None:
        if self.source is not None:
            try:
                self.saved.append((position, copy.deepcopy(self.source.get_state())))
            except NotImplementedError:  # Grain's base class makes every iterator define it.
                self.source = None

    def forget_before(self, position: int) -> None:
        while len(self.saved) > 1 and self.saved[1][0] <= position:
            del self.saved[0]

    def latest(self, position: int) -> dict[str, Any] | None:
        """The last one from which the example at `position` can be read."""
        for at, own in (x for x in reversed(self.saved) if x[0] <= position):
            if isinstance(own, bytes):
                return {"position": at, "bytes": base64.b64encode(own).decode()}
            return {"position": at, "state": own}
        return None
