"""A source's own state as JSON, and back. Plain JSON would change its keys, tuples and arrays.

This is a stored format. Lists, and the scalars that JSON has, stay as they are. Any other value
becomes a dict with one key, which names its type.
"""

import base64
import math
from typing import Any

import numpy as np

from jaxseq._base import checks


def encode(x: Any) -> Any:
    if isinstance(x, np.ndarray | np.generic):
        array = np.asarray(x)
        if not array.dtype.hasobject and np.dtype(array.dtype.str) == array.dtype:
            kind = "array" if isinstance(x, np.ndarray) else "scalar"
            return {kind: [array.dtype.str, list(array.shape), _as_text(array.tobytes())]}
    elif isinstance(x, float) and not math.isfinite(x):
        return {"float": str(x)}
    elif x is None or isinstance(x, int | float | str):
        return x
    elif isinstance(x, bytes):
        return {"bytes": _as_text(x)}
    elif isinstance(x, list):
        return [encode(item) for item in x]
    elif isinstance(x, tuple):
        return {"tuple": [encode(item) for item in x]}
    elif isinstance(x, dict):
        return {"dict": [[encode(key), encode(item)] for key, item in x.items()]}
    raise TypeError(
        f"The source's state holds {checks.describe(x)}, which JSON cannot store. Let its "
        "get_state return bytes, or dicts, lists and tuples of numbers, text and NumPy arrays."
    )


def _as_text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def decode(stored: Any) -> Any:
    if isinstance(stored, list):
        return [decode(item) for item in stored]
    if not isinstance(stored, dict):
        return stored
    ((kind, content),) = stored.items()
    if kind == "bytes":
        return base64.b64decode(content)
    if kind in ("array", "scalar"):
        dtype, shape, data = content
        array = np.ndarray(shape, dtype, bytearray(base64.b64decode(data)))
        return array if kind == "array" else array[()]
    return {"float": float, "tuple": tuple, "dict": dict}[kind](decode(content))
