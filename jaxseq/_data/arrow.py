"""Apache Arrow list arrays."""

import itertools
import math
import sys
from operator import length_hint
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxseq._base import checks, host_arrays
from jaxseq._core.ragged import Ragged
from jaxseq._data import host

if TYPE_CHECKING:
    import pyarrow


def _decoded(pa: Any, array: Any) -> Any:
    """Undoes encodings, and extension types other than the tensor."""
    if isinstance(array, pa.DictionaryArray):
        return _decoded(pa, array.dictionary_decode())
    if isinstance(array, pa.RunEndEncodedArray):
        return _decoded(pa, pa.compute.run_end_decode(array))
    if not isinstance(array, pa.ExtensionArray) or isinstance(array, pa.FixedShapeTensorArray):
        return array
    is_bool = array.type.extension_name == "arrow.bool8"
    return array.storage.cast(pa.bool_()) if is_bool else _decoded(pa, array.storage)


def _is_list(pa: Any, kind: Any) -> bool:
    sizes = pa.ListType | pa.LargeListType | pa.FixedSizeListType
    return isinstance(kind, sizes | pa.ListViewType | pa.LargeListViewType)


def holds_numbers(pa: Any, kind: Any) -> bool:
    """Whether an Arrow type is booleans or numbers, in any number of lists."""
    for wrapped in ("storage_type", "value_type"):
        if hasattr(kind, wrapped):
            return holds_numbers(pa, getattr(kind, wrapped))
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_null
    return any(test(kind) for test in tests)


def _tensor_order(pa: Any, kind: Any) -> np.ndarray:
    """Where each element of a tensor is stored, in the shape that pyarrow gives the tensor."""
    size, of_places = (
        math.prod(kind.shape),
        pa.fixed_shape_tensor(pa.int64(), kind.shape, permutation=kind.permutation),
    )
    storage = pa.FixedSizeListArray.from_arrays(np.arange(size), size)
    return np.array(pa.ExtensionArray.from_storage(of_places, storage).to_numpy_ndarray()[0])


def _as_fixed_lists(pa: Any, tensors: Any) -> Any:
    """Tensors as nested fixed-size lists, in their logical order."""
    order, storage = _tensor_order(pa, tensors.type), tensors.storage
    places = (storage.offset + np.arange(len(storage))[:, None]) * order.size + order.ravel()
    array = storage.values.take(places.ravel())
    for size in order.shape[:0:-1]:
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return pa.FixedSizeListArray.from_arrays(array, len(order), mask=storage.is_null())


def as_column(array: Any, name: str, depth: int | None = None, first: int = 0) -> host.Column:
    """Takes an Arrow array apart. Lists below `depth` levels become trailing axes.

    By default all lists down to the last of variable length are levels. `first` is the number of
    the first row, for errors.
    """
    pa, compute = host.require("pyarrow", "arrow"), host.require("pyarrow.compute", "arrow")
    if not holds_numbers(pa, array.type):
        raise TypeError(
            f"{name} must hold {'lists of ' * (depth != 0)}booleans or numbers, got the type "
            f"{array.type}. Encode it as numbers, or leave it out."
        )
    if isinstance(array, pa.ChunkedArray):  # Combining would copy even a lone chunk.
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    lists = []
    while True:
        array = _decoded(pa, array)
        if isinstance(array, pa.FixedShapeTensorArray):
            array = _as_fixed_lists(pa, array)
        if not _is_list(pa, array.type):
            break
        lists.append(array)
        array = array.flatten()  # Unlike .values, this skips what slices and nulls hide.
    lengths = [compute.list_value_length(x).fill_null(0).to_numpy() for x in lists]
    fixed = [getattr(x.type, "list_size", None) for x in lists]
    if depth is None:
        depth = max((level for level, size in enumerate(fixed, 1) if size is None), default=1)
    unknown = pa.types.is_null(array.type)
    while unknown and len(lists) < depth:  # Only nulls are left, and they stand for lists.
        lists.append(array)
        lengths.append(np.zeros(len(array), np.int32))
        array = array[:0]
    if len(lists) < depth:
        raise TypeError(
            f"{name} must hold lists{' of lists' * (depth - 1)} of booleans or numbers, but has "
            f"{len(lists)} levels of {array.type}."
        )
    offsets = list(map(host.offsets_of, lengths))
    for level, part in enumerate([*lists, array][depth:], depth):
        if part.null_count:
            nulls = part.is_null().to_numpy(zero_copy_only=False)
            host.refuse_nulls(name, nulls, offsets[:level], first)
    row = []
    for counts, size in zip(lengths[depth:], fixed[depth:], strict=False):
        if len(counts) and counts.min() != counts.max():
            raise ValueError(
                f"{name} has lists of both {counts.min()} and {counts.max()} elements where one "
                "shape is needed. Give it one capacity for each level that varies."
            )
        row.append(int(counts[0]) if len(counts) else size or 0)
    values = np.zeros(0, np.float32) if unknown else array.to_numpy(zero_copy_only=False)
    return host.Column(values.reshape(len([*lists, array][depth]), *row), offsets[:depth])


def is_pandas(x: Any, kind: str) -> bool:
    pandas = sys.modules.get("pandas")  # Whoever has a frame has imported it.
    return pandas is not None and isinstance(x, getattr(pandas, kind))


def _cells_to_skip(series: Any, name: str) -> np.ndarray:
    """The missing cells, and the empty ones, as an `np.array([])` would make integers floats."""
    cells, missing = series.to_numpy(), np.asarray(series.isna())
    if np.ma.MaskedArray in set(map(type, cells)):
        for cell in cells:  # pyarrow would drop their masks.
            host_arrays.refuse_masked(cell, name)
    skipped = missing | (np.fromiter(map(length_hint, cells, itertools.repeat(1)), int) == 0)
    return missing if skipped.all() else skipped


def from_series(series: Any, name: str) -> Any:
    """A pandas Series in Arrow. Its own export would turn every NaN into a null."""
    pa = host.require("pyarrow", "arrow")
    missing = _cells_to_skip(series, name) if series.dtype == object else None
    try:
        return pa.array(series, mask=missing, from_pandas=False)
    except pa.ArrowException as error:
        raise TypeError(
            f"pyarrow cannot convert {name}: {error}. For cells that it does not take, such as 2-D "
            'arrays, use from_list, or give batches the rows: frame.to_dict("records").'
        ) from error


def from_arrow(a: Any) -> Ragged[Any]:
    """Converts a column of lists: Arrow's, or any with its PyCapsule interface. Runs on the host.

    That includes a pandas or polars Series. Nested lists become levels, and innermost fixed-size
    lists and tensors trailing axes. A null list is an empty sequence, and a null element an error.

    Example:
        >>> import pyarrow as pa
        >>> js.from_arrow(pa.array([[1], [2, 3], None, [4]])[1:])
        Ragged([[2, 3], [], [4]], dtype=int32, capacity=3)
    """
    pa = host.require("pyarrow", "arrow")
    is_table = hasattr(type(a), "columns")
    if is_table or not (hasattr(a, "__arrow_c_array__") or hasattr(a, "__arrow_c_stream__")):
        raise TypeError(
            f"a must be an Arrow array or one column of a table, got {checks.describe(a)}."
        )
    if not isinstance(a, pa.Array | pa.ChunkedArray):
        a = from_series(a, "a") if is_pandas(a, "Series") else pa.chunked_array(a)
    return host.assemble(as_column(a, "a"), "a")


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
