"""A batch on the host, in the form that every converter shares: flat values and offsets."""

import importlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from jaxseq._base import coerce, dtypes, host_arrays
from jaxseq._core import host_indexing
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
    offsets[1 : len(lengths) + 1] = lengths
    return offsets.cumsum()


def padded(values: np.ndarray, size: int) -> np.ndarray:
    """A copy of `values` with zero rows added up to `size`."""
    result = np.zeros((size, *values.shape[1:]), values.dtype)
    result[: len(values)] = values
    return result


def common_dtype(found: Iterable[np.dtype]) -> np.dtype:
    """The JAX dtype for data that came in several."""
    return dtypes.canonical(dtypes.promote(*map(dtypes.canonical, found)))


class Column(NamedTuple):
    """Sequences with no tail, or with no levels plain rows, in the dtype that they came in."""

    values: np.ndarray
    levels: list[np.ndarray]
    """The offsets of each level, outermost first."""

    @property
    def rows(self) -> int:
        return len(self.levels[0]) - 1 if self.levels else len(self.values)

    def take(self, index: slice | np.ndarray) -> "Column":
        slots, levels = host_indexing.locate(self.levels, index)
        return Column(self.values[slots], levels)


def column(values: np.ndarray, lengths: Sequence[Any]) -> Column:
    """From flat values and the lengths of each level, outermost first."""
    return Column(values, list(map(offsets_of, lengths)))


def refuse_nulls(
    name: str, nulls: np.ndarray, levels: Sequence[np.ndarray], first: int = 0
) -> None:
    """Refuses any flat element that `nulls` flags. The outermost rows count from `first`."""
    if not nulls.any():
        return
    slot, path = int(np.unravel_index(nulls.argmax(), nulls.shape)[0]), list[str]()
    for offsets in reversed(levels):
        sequence = int(offsets.searchsorted(slot, "right")) - 1
        path.append(f"{'sequence' if path else 'element'} {slot - offsets[sequence]}")
        slot = sequence
    path.append(f"{'sequence' if path else 'row'} {first + slot}")
    host_arrays.refuse_nulls(name, int(nulls.sum()), " of ".join(path))


def assemble(data: Column, name: str) -> Ragged[Any]:
    """An exact fit."""
    result: Any = coerce.as_array(data.values, name)
    for offsets in reversed(data.levels):
        result = Ragged(result, offsets)
    return cast(Ragged[Any], result)


def disassemble(r: Ragged[Any], op: str) -> Column:
    """A copy of the batch, with every tail removed."""
    return Column(*host_indexing.trimmed(*unpack(r, "r"), op))


def without_bfloat16(values: np.ndarray) -> np.ndarray:
    """Widens, exactly, the float types that only JAX has."""
    is_standard = np.issubdtype(values.dtype, np.number) or values.dtype == bool
    return values if is_standard else values.astype(np.float32)
