"""Stores the static fields of the params classes, for pickle and `jax.export`.

JAX's activations are jitted functions, which pickle as copies that no longer equal the original.
So they are stored by name. These names are a stored format: keep reading them.
"""

import importlib
import json
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp


def _lookup(name: str) -> Any:
    module, _, path = name.partition(":")
    found = importlib.import_module(module)
    for part in path.split("."):
        found = getattr(found, part)
    return found


def _name_of(fn: Any) -> str | None:
    """`module:name` under which `fn` can be imported, preferring JAX's public modules."""
    for module in (jnp, jax.nn, jax.lax):
        for name, candidate in vars(module).items():
            if candidate is fn and not name.startswith("_"):
                return f"{module.__name__}:{name}"
    name = f"{getattr(fn, '__module__', '')}:{getattr(fn, '__qualname__', '')}"
    try:
        return name if _lookup(name) is fn else None
    except (ImportError, AttributeError, ValueError):
        return None


def encode(value: Any) -> Any:
    """A function's name if it has one; otherwise the value itself."""
    return (callable(value) and _name_of(value)) or value


def decode(value: Any) -> Any:
    return _lookup(value) if isinstance(value, str) else value


def to_bytes(static: Sequence[Any]) -> bytes:
    encoded = list(map(encode, static))
    for value in filter(callable, encoded):
        raise ValueError(
            f"The activation {value!r} cannot be exported, as it cannot be imported by name. "
            "Define it with def at the top level of a module."
        )
    return json.dumps(encoded).encode()


def from_bytes(data: bytes) -> tuple[Any, ...]:
    return tuple(map(decode, json.loads(data)))
