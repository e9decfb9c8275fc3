"""The columns of pandas and polars, as Arrow arrays."""

import itertools
import sys
from collections.abc import Sequence
from operator import length_hint
from typing import Any

import numpy as np

from jaxseq._base import host_arrays
from jaxseq._data import host, lists

_LISTS = list, tuple, np.ndarray


def is_instance(x: Any, library: str, kind: str) -> bool:
    module = sys.modules.get(library)  # Whoever has one of its objects has imported it.
    return module is not None and isinstance(x, getattr(module, kind))


def _cells_to_skip(series: Any, name: str) -> np.ndarray:
    """The missing cells, and the empty ones, as an `np.array([])` would make integers floats."""
    cells, missing = series.to_numpy(), np.asarray(series.isna())
    if np.ma.MaskedArray in set(map(type, cells)):
        for cell in cells:  # pyarrow would drop their masks.
            host_arrays.refuse_masked(cell, name)
    skipped = missing | (np.fromiter(map(length_hint, cells, itertools.repeat(1)), int) == 0)
    return missing if skipped.all() else skipped


def _lists_of(cells: Sequence[Any]) -> list[Any]:
    return [x for x in cells if type(x) in _LISTS]


def _is_typed(x: Any) -> bool:
    return type(x) is np.ndarray and x.dtype != object


def _element_types(cells: Sequence[Any]) -> set[Any]:
    """The dtypes of the arrays in nested lists, and the types of the other elements."""
    found: set[Any] = set(map(type, cells))
    if found.isdisjoint(_LISTS):
        return found - {type(None)}
    nested = _lists_of(cells)
    arrays = {x.dtype for x in nested if _is_typed(x)}
    others = (x for x in nested if not _is_typed(x))
    return arrays | _element_types(list(itertools.chain.from_iterable(others)))


def _from_mixed(pa: Any, cells: Sequence[Any], name: str) -> Any:
    """As `from_list` reads them. pyarrow would cast to a type that it guesses, and may truncate."""
    if not _lists_of(cells):
        return pa.array(lists.join([list(cells)], None, name)[0])
    if any(_lists_of(x) for x in _lists_of(cells) if not _is_typed(x)):
        items, (lengths,) = lists.flatten_outer(cells, 2, name)
        values = _from_mixed(pa, items, name)
    else:
        flat, lengths = lists.join(lists.flatten_outer(cells, 1, name)[0], None, name)
        values = pa.array(flat)
    return pa.LargeListArray.from_arrays(host.offsets_of(lengths), values)


def from_pandas(series: Any, name: str) -> Any:
    """Its own export would turn every NaN into a null."""
    pa = host.require("pyarrow", "arrow")
    missing = _cells_to_skip(series, name) if series.dtype == object else None
    try:
        if missing is not None and len(_element_types(series.to_numpy()[~missing])) > 1:
            return _from_mixed(pa, series.to_numpy(), name)
        return pa.array(series, mask=missing, from_pandas=False)
    except pa.ArrowException as error:
        raise TypeError(
            f"pyarrow cannot convert {name}: {error}. For cells that it does not take, such as 2-D "
            'arrays, use from_list, or give batches the rows: frame.to_dict("records").'
        ) from error


def from_polars(series: Any, name: str) -> Any:
    pa = host.require("pyarrow", "arrow")
    try:
        return pa.chunked_array(series)
    except pa.ArrowException as error:
        raise TypeError(
            f"{name} has the type {series.dtype}, which Arrow cannot hold. Cast it to booleans or "
            "numbers of at most 64 bits, or leave it out."
        ) from error
