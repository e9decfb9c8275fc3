"""Apache Arrow list arrays."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxseq._base import checks
from jaxseq._core.ragged import Ragged
from jaxseq._data import host

if TYPE_CHECKING:
    import pyarrow


def _plain(pa: Any, array: Any) -> Any:
    """Strips extension types and dictionary encoding."""
    if isinstance(array, pa.ExtensionArray):
        return _plain(pa, array.storage)
    return array.dictionary_decode() if isinstance(array, pa.DictionaryArray) else array


def _is_list(pa: Any, array: Any) -> bool:
    kinds = (
        pa.ListType,
        pa.LargeListType,
        pa.FixedSizeListType,
        pa.ListViewType,
        pa.LargeListViewType,
    )
    return isinstance(array.type, kinds)


def from_arrow(a: Any) -> Ragged[Any]:
    """Converts an Arrow array or chunked column of lists. Runs on the host.

    Nested lists become levels, and innermost fixed-size lists trailing axes. A null list is an
    empty sequence, and a null element an error.

    Example:
        >>> import pyarrow as pa
        >>> js.from_arrow(pa.array([[1], [2, 3], None, [4]])[1:])
        Ragged([[2, 3], [], [4]], dtype=int32, capacity=3)
    """
    pa = host.require("pyarrow", "arrow")
    if not isinstance(a, pa.Array | pa.ChunkedArray):
        raise TypeError(
            f"a must be an Arrow array or one column of a table, got {checks.describe(a)}."
        )
    array = _plain(pa, a.combine_chunks() if isinstance(a, pa.ChunkedArray) else a)
    lists = []
    while _is_list(pa, array):
        lists.append(array)
        array = _plain(
            pa, array.flatten()
        )  # Unlike .values, this skips what slices and nulls hide.
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_null
    if not lists or not any(test(array.type) for test in tests):
        raise TypeError(f"a must hold lists of booleans or numbers, got the type {a.type}.")
    elements = [array]
    while len(lists) > 1 and isinstance(lists[-1].type, pa.FixedSizeListType):
        elements.insert(0, lists.pop())
    if nulls := sum(part.null_count for part in elements):
        raise ValueError(
            f"a has {nulls} null elements, which a Ragged cannot hold. Fill or drop them."
        )
    values = (
        np.zeros(0, np.float32)
        if len(array) == 0 and tests[-1](array.type)
        else array.to_numpy(zero_copy_only=False)
    )
    values = values.reshape(len(elements[0]), *(part.type.list_size for part in elements[:-1]))
    length_of = host.require("pyarrow.compute", "arrow").list_value_length
    return host.assemble(values, [length_of(level).fill_null(0).to_numpy() for level in lists])


def to_arrow(r: Ragged[Any]) -> "pyarrow.ListArray":
    """Converts to a `pyarrow.ListArray` of B lists. Runs on the host.

    Trailing axes become fixed-size lists. Arrow has no bfloat16, which is widened to float32.

    Example:
        >>> js.to_arrow(js.from_list([[1, 2], []], capacity=4)).to_pylist()
        [[1, 2], []]
    """
    pa = host.require("pyarrow", "arrow")
    values, levels = host.disassemble(r, "to_arrow")
    checks.check_real(values.dtype, "r")
    array = pa.array(host.without_bfloat16(values).reshape(-1))
    for axis in range(values.ndim - 1, 0, -1):
        kind, count = pa.list_(array.type, values.shape[axis]), math.prod(values.shape[:axis])
        array = pa.Array.from_buffers(kind, count, [None], children=[array])
    for offsets in reversed(levels):
        array = pa.ListArray.from_arrays(offsets, array)
    return array
