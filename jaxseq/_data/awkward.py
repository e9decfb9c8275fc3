"""Awkward Arrays."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxseq._base import checks
from jaxseq._core.ragged import Ragged
from jaxseq._data import host

if TYPE_CHECKING:
    import awkward


def _depth(ak: Any, a: Any) -> int:
    """The number of ragged levels: all down to the last list of variable length."""
    kind = a.type.content
    variable: list[bool] = []
    while not isinstance(kind, ak.types.NumpyType | ak.types.UnknownType):
        is_list = isinstance(kind, ak.types.ListType | ak.types.RegularType)
        if not (is_list or isinstance(kind, ak.types.OptionType)) or kind.parameter(
            "__array__"
        ) in ("string", "bytestring"):
            variable = []
            break
        if is_list:
            variable.append(isinstance(kind, ak.types.ListType))
        kind = kind.content
    if not variable:
        raise TypeError(
            f"a must hold lists of booleans or numbers, got the type {a.type}. "
            "Of a record array, convert one field at a time."
        )
    return max((level for level, ragged in enumerate(variable, 1) if ragged), default=1)


def from_awkward(a: Any) -> Ragged[Any]:
    """Converts an Awkward Array of lists, in any layout. Runs on the host.

    Nested lists become levels, and innermost regular axes trailing axes. A missing list is an
    empty sequence, and a missing element an error.

    Example:
        >>> import awkward as ak
        >>> js.from_awkward(ak.Array([[1], None, [2, 3]])[[2, 1, 0]])
        Ragged([[2, 3], [], [1]], dtype=int32, capacity=3)
    """
    ak = host.require("awkward", "awkward")
    if not isinstance(a, ak.Array | ak.contents.Content):
        raise TypeError(f"a must be an awkward.Array, got {checks.describe(a)}.")
    array, lengths = ak.Array(a), []
    for _ in range(_depth(ak, array)):
        array = ak.to_packed(array)
        lengths.append(ak.to_numpy(ak.fill_none(ak.num(array, axis=1), 0)).astype(np.int64))
        array = ak.flatten(array, axis=1)
    values = ak.to_numpy(ak.to_packed(array))
    data = host.column(np.ma.getdata(values), lengths)
    host.refuse_nulls("a", np.ma.getmaskarray(values), data.levels)
    return host.assemble(data, "a")


def to_awkward(r: Ragged[Any]) -> awkward.Array:
    """Converts to an `awkward.Array` of B lists. Runs on the host.

    Trailing axes become regular axes. Awkward has no bfloat16, which is widened to float32.

    Example:
        >>> js.to_awkward(js.from_list([[1, 2], []], capacity=4)).tolist()
        [[1, 2], []]
    """
    ak = host.require("awkward", "awkward")
    values, levels = host.disassemble(r, "to_awkward")
    layout = ak.contents.NumpyArray(host.without_bfloat16(values))
    for offsets in reversed(levels):
        layout = ak.contents.ListOffsetArray(ak.index.Index64(offsets.astype(np.int64)), layout)
    return ak.Array(layout)
