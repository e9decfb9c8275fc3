"""The state of a stream of batches, which users store, and checkpoints of the stream's source.

The state names examples and holds none. Packing those that are left again, in their order, gives
the batches that were open: first-fit puts an example where it does whatever went to closed ones.
"""

import copy
import hashlib
import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxseq._base import checks, dtypes
from jaxseq._data import source_states
from jaxseq._data.fields import Field, Flat

VERSION = 2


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
    """The source's own "state", encoded, at a "position" from which resuming can read."""
    fingerprint: dict[str, Any] | None
    """The "sha256" of the examples from "start" to "stop". Version 1 has none."""


def digest(fields: Sequence[Field], examples: Sequence[Flat]) -> str:
    """Hashes lengths and values, whatever dtypes or parts they came in. This is a stored format.

    Fields go by name. Each gives the lengths of its levels as int64, and then its values as int64
    or, if it has floats, as float32, since x64 may be off. All are little-endian.
    """
    result, pairs = hashlib.sha256(), zip(fields, examples, strict=True)
    for field, (parts, levels) in sorted(pairs, key=lambda pair: str(pair[0].name)):
        for offsets in levels:
            result.update(np.diff(offsets).astype("<i8").tobytes())
        for part in parts:
            result.update(_as_hashed(part, np.dtype(field.dtype)).tobytes())
    return result.hexdigest()


def _as_hashed(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if not dtypes.is_inexact(dtype):
        return values.astype("<i8")
    with np.errstate(all="ignore"):
        floats = values.astype("<c8" if dtype.kind == "c" else "<f4").ravel().view("<f4")
        floats[floats == 0] = 0  # One zero, and one NaN: its sign depends on the processor.
    floats[np.isnan(floats)] = np.nan
    return floats


class _Stored(dict[str, Any]):
    """A dict that grain's checkpoint handler can save: it calls `decode`, expecting bytes."""

    def decode(self) -> str:
        return json.dumps(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # So that no pickle names this class.


jax.tree_util.register_pytree_with_keys(  # JAX takes a subclass of dict for a leaf.
    _Stored,
    lambda x: ([(jax.tree_util.DictKey(key), x[key]) for key in sorted(x)], tuple(sorted(x))),
    lambda keys, values: _Stored(zip(keys, values, strict=True)),
)


def _checksum(content: Mapping[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(content, sort_keys=True).encode()):08x}"


def _as_json(x: Any) -> Any:
    if isinstance(x, np.generic | np.ndarray):
        return x.tolist()
    raise TypeError


def dump(state: State) -> dict[str, Any]:
    source = state.source and {**state.source, "state": source_states.encode(state.source["state"])}
    content = json.loads(json.dumps({"version": VERSION, **state._asdict(), "source": source}))
    return _Stored(content, checksum=_checksum(content))


def _load_source(source: dict[str, Any], version: int) -> dict[str, Any]:
    if version > 1:
        own = source_states.decode(source["state"])
    elif "bytes" in source:
        own = source_states.decode({"bytes": source["bytes"]})
    else:
        own = source["state"]
    return {"position": source["position"], "state": own}


def load(stored: Any, arguments: dict[str, Any]) -> State:
    if isinstance(stored, bytes):  # As grain's checkpoint handler passes it.
        try:
            stored = json.loads(stored)
        except ValueError:
            stored = {}  # Refused below, as damaged.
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
    content["source"] = content["source"] and _load_source(content["source"], content["version"])
    content.setdefault("fingerprint", None)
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
            self.start = restore["position"]
            self.source.set_state(restore["state"])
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
            return {"position": at, "state": own}
        return None
