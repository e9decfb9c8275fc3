"""A batch on the host, in the form that every converter shares: flat values and lengths."""

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxseq._base import checks, coerce
from jaxseq._core.ragged import Ragged, unpack


def require(module: str, extra: str) -> Any:
    """Imports an optional library."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This converter needs {module}, which comes with the extra jaxseq[{extra}]. "
            f"In the jaxseq checkout run: pip install '.[{extra}]'"
        ) from error


def offsets_of(lengths: Any, batch: int | None = None) -> np.ndarray:
    """Offsets for `lengths`, followed by empty sequences up to `batch`."""
    offsets = np.zeros((len(lengths) if batch is None else batch) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1 : len(lengths) + 1])
    offsets[len(lengths) + 1 :] = offsets[len(lengths)]
    return offsets


def padded(values: np.ndarray, size: int) -> np.ndarray:
    """A copy of `values` with zero rows added up to `size`."""
    result = np.zeros((size, *values.shape[1:]), values.dtype)
    result[: len(values)] = values
    return result


def assemble(values: np.ndarray, lengths: Sequence[Any]) -> Ragged[Any]:
    """An exact fit for flat values and the lengths of each level, outermost first."""
    result: Ragged[Any] = Ragged(coerce.as_array(values, "The data"), offsets_of(lengths[-1]))
    for level in reversed(lengths[:-1]):
        result = Ragged(result, offsets_of(level))
    return result


def disassemble(r: Ragged[Any], op: str) -> tuple[np.ndarray, list[np.ndarray]]:
    """A copy of the flat values and the offsets of each level, with every tail cut off."""
    values, levels = unpack(r, "r")

    def on_host(leaf: Any) -> np.ndarray:
        if (array := checks.concrete(leaf)) is None:
            raise TypeError(
                f"{op} runs on the host, but r is traced. Call it outside jit and vmap."
            )
        return array

    trimmed, count = [], len(r)
    for offsets in map(on_host, levels):
        trimmed.append(offsets[: count + 1].copy())
        count = offsets[count]
    return np.array(on_host(values)[:count]), trimmed


def without_bfloat16(values: np.ndarray) -> np.ndarray:
    """Widens, exactly, the float types that only JAX has."""
    return values if values.dtype.isbuiltin == 1 else values.astype(np.float32)
