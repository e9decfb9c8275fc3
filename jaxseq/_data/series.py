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


def _element_types(cells: Sequence[Any]) -> set[Any]:
    """The dtypes of the arrays in nested lists, and the types of the other elements."""
    found: set[Any] = set(map(type, cells))
    if found.isdisjoint(_LISTS):
        return found - {type(None)}
    nested = [x for x in cells if type(x) in _LISTS]
    arrays = {x.dtype for x in nested if type(x) is np.ndarray and x.dtype != object}
    others = (x for x in nested if type(x) is not np.ndarray or x.dtype == object)
    return arrays | _element_types(list(itertools.chain.from_iterable(others)))


def _with_elements_of(pa: Any, array: Any, cells: Sequence[Any], name: str) -> Any:
    """`array`, with the elements that `from_list` would read from `cells`.

    pyarrow guesses one type for mixed ones, and casts to it even where that truncates.
    """
    levels = [array]
    while isinstance(levels[-1], pa.ListArray):
        levels.append(levels[-1].values)
    elements = levels.pop()
    is_number = pa.types.is_integer(elements.type) or pa.types.is_floating(elements.type)
    if elements.null_count or not is_number:  # Refused later, by their place or type.
        return array
    items = lists.flatten_outer(cells, len(levels), name)[0] if levels else [list(cells)]
    array = pa.array(lists.join(items, None, name)[0])
    for level in reversed(levels):
        array = pa.ListArray.from_arrays(level.offsets, array, mask=level.is_null())
    return array


def from_pandas(series: Any, name: str) -> Any:
    """Its own export would turn every NaN into a null."""
    pa = host.require("pyarrow", "arrow")
    missing = _cells_to_skip(series, name) if series.dtype == object else None
    try:
        array = pa.array(series, mask=missing, from_pandas=False)
    except pa.ArrowException as error:
        raise TypeError(
            f"pyarrow cannot convert {name}: {error}. For cells that it does not take, such as 2-D "
            'arrays, use from_list, or give batches the rows: frame.to_dict("records").'
        ) from error
    if missing is not None and len(_element_types(cells := series.to_numpy()[~missing])) > 1:
        return _with_elements_of(pa, array, cells, name)
    return array


def from_polars(series: Any, name: str) -> Any:
    pa = host.require("pyarrow", "arrow")
    try:
        return pa.chunked_array(series)
    except pa.ArrowException as error:
        raise TypeError(
            f"{name} has the type {series.dtype}, which Arrow cannot hold. Cast it to booleans or "
            "numbers of at most 64 bits, or leave it out."
        ) from error
