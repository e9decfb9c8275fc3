"""Apache Arrow list arrays."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxseq._base import checks
from jaxseq._core.ragged import Ragged
from jaxseq._data import host, series

if TYPE_CHECKING:
    import pyarrow


_PERIOD = "pandas.period"  # Dates, which are stored as ordinals.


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


def _extension_of(field: Any) -> str:
    """The name of an extension type that pyarrow does not know, and so reads as its storage."""
    name: bytes = (field.metadata or {}).get(b"ARROW:extension:name", b"")
    return name.decode()


def holds_numbers(pa: Any, kind: Any) -> bool:
    """Whether an Arrow type is booleans or numbers, in any number of lists."""
    if getattr(kind, "extension_name", None) == _PERIOD:
        return False
    if hasattr(kind, "value_field") and _extension_of(kind.value_field) == _PERIOD:
        return False
    for wrapped in ("storage_type", "value_type"):
        if hasattr(kind, wrapped):
            return holds_numbers(pa, getattr(kind, wrapped))
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_null
    return any(test(kind) for test in tests)


def _no_numbers(name: str, kind: Any, wanted: str = "booleans or numbers") -> TypeError:
    return TypeError(
        f"{name} must hold {wanted}, got the type {kind}. Encode it as numbers, or leave it out."
    )


def check_field(field: Any, name: str) -> None:
    """Refuses a column whose type shows only in its field's metadata."""
    if _extension_of(field) == _PERIOD:
        raise _no_numbers(name, _PERIOD)


def validate(array: Any, name: str, full: bool) -> None:
    pa = host.require("pyarrow", "arrow")
    try:
        array.validate(full=full)
    except pa.ArrowInvalid as error:
        raise ValueError(
            f"{name} is a malformed Arrow array: {error}. Some versions of pyarrow make these of "
            "JSON whose first list starts with null. Upgrade it, or give the reader a schema."
        ) from error


def _tensor_order(pa: Any, kind: Any) -> np.ndarray:
    """Where each element of a tensor is stored, in the shape that pyarrow gives the tensor."""
    size = math.prod(kind.shape)
    index_type = pa.fixed_shape_tensor(pa.int64(), kind.shape, permutation=kind.permutation)
    storage = pa.FixedSizeListArray.from_arrays(np.arange(size), size)
    return np.array(pa.ExtensionArray.from_storage(index_type, storage).to_numpy_ndarray()[0])


def _as_fixed_lists(pa: Any, tensors: Any) -> Any:
    """Tensors as nested fixed-size lists, in their logical order."""
    order, storage = _tensor_order(pa, tensors.type), tensors.storage
    indices = (storage.offset + np.arange(len(storage))[:, None]) * order.size + order.ravel()
    array = storage.values.take(indices.ravel())
    for size in order.shape[:0:-1]:
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return pa.FixedSizeListArray.from_arrays(array, len(order), mask=storage.is_null())


def as_column(array: Any, name: str, depth: int | None = None, first: int = 0) -> host.Column:
    """Unpacks an Arrow array. Lists below `depth` levels become trailing axes.

    By default all lists down to the last of variable length are levels. `first` is the number of
    the first row, for errors.
    """
    pa, compute = host.require("pyarrow", "arrow"), host.require("pyarrow.compute", "arrow")
    if not holds_numbers(pa, array.type):
        raise _no_numbers(name, array.type, f"{'lists of ' * (depth != 0)}booleans or numbers")
    validate(array, name, full=True)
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
    if series.is_instance(a, "pandas", "Series"):
        a = series.from_pandas(a, "a")
    elif series.is_instance(a, "polars", "Series"):
        a = series.from_polars(a, "a")
    elif not isinstance(a, pa.Array | pa.ChunkedArray):
        a = pa.chunked_array(a)
    return host.assemble(as_column(a, "a"), "a")


def to_arrow(r: Ragged[Any]) -> pyarrow.ListArray:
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
