"""How each primitive moves the rows of its operands: the transfer functions of `dataflow`."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from jaxseq._base.jaxprs.indices import Constant, Progression, as_progression, value_of


class Dependence(NamedTuple):
    """Index `i` along `axis` depends on the row `floor(start + i * step)` of the input `source`.

    With no axis, the whole array depends on the row `start`.
    """

    source: str
    axis: int | None = 0
    start: Fraction = Fraction(0)
    step: Fraction = Fraction(1)


Constants = Sequence[Constant | None]
"""What is known of each operand's value."""
_Result = Dependence | str | None
"""Where an operand's rows are in a result; or how they were mixed; or None if that is unknown."""

_DECOMPOSITIONS = "cholesky", "eig", "eigh", "geqrf", "geqp3", "lu", "qr", "svd"


def _moved(rows: Dependence, axis: int) -> Dependence:
    return rows._replace(axis=axis)


def _sliced(rows: Dependence, first: Any, stride: Any = 1) -> Dependence:
    """Index `i` of the result is index `first + i * stride` of the operand."""
    return rows._replace(start=rows.start + first * rows.step, step=rows.step * stride)


def _placed(row: Dependence, axis: int, first: int, size: int) -> Dependence:
    """A part that depends on a single row fills `size` indices of `axis`, from `first` on."""
    return row._replace(axis=axis, start=row.start - Fraction(first, size), step=Fraction(1, size))


def _without(rows: Dependence, axis: int, axes: Sequence[int]) -> Dependence:
    return _moved(rows, axis - sum(other < axis for other in axes))


def _reshape(rows: Dependence, axis: int, old: Sequence[int], new: Sequence[int]) -> _Result:
    """Later axes may merge into that of the rows, and split off again."""
    outer = math.prod(old[:axis])
    axes = [a for a, size in enumerate(new) if math.prod(new[:a]) == outer and size > 1]
    if not axes:
        return None
    ratio = Fraction(old[axis], new[axes[0]])
    if ratio != 1 and max(abs(rows.step), abs(rows.step) * ratio) > 1:
        return None
    return _moved(_sliced(rows, 0, ratio), axes[0])


def _dot(rows: Dependence, axis: int, eqn: Any, operand: int) -> _Result:
    contracted, batched = eqn.params["dimension_numbers"]
    if axis in contracted[operand]:
        return "product"
    if axis in batched[operand]:
        return _moved(rows, list(batched[operand]).index(axis))
    before = eqn.invars[0].aval.ndim - len(contracted[0]) if operand else len(batched[0])
    taken = (*contracted[operand], *batched[operand])
    return _moved(rows, before + axis - sum(other < axis for other in taken))


def _convolution(rows: Dependence, axis: int, eqn: Any, operand: int) -> _Result:
    inputs, kernel, result = eqn.params["dimension_numbers"]
    if operand or axis == inputs[1]:  # As under vmap, which makes a feature group of each row.
        return None
    position = inputs.index(axis)
    if position and eqn.invars[1].aval.shape[kernel[position]] > 1:
        return "convolution"
    is_whole = eqn.outvars[0].aval.shape[result[position]] == eqn.invars[0].aval.shape[axis]
    return _moved(rows, result[position]) if is_whole else None


def _unknown_index(rows: Dependence) -> _Result:
    """In a flattened array, such an index may well stay within its row."""
    return "lookup" if abs(rows.step) >= 1 else None


def _gather(rows: Dependence, axis: int, eqn: Any, operand: int, index: np.ndarray) -> _Result:
    numbers = eqn.params["dimension_numbers"]
    batch_axes = [a for a in range(eqn.outvars[0].aval.ndim) if a not in numbers.offset_dims]
    if operand:
        return _moved(rows, batch_axes[axis]) if axis < index.ndim - 1 else None
    if axis in numbers.operand_batching_dims:
        paired = numbers.start_indices_batching_dims[numbers.operand_batching_dims.index(axis)]
        return _moved(rows, batch_axes[paired])
    size = eqn.params["slice_sizes"][axis]
    start: Progression | None = Progression(0)
    if axis in numbers.start_index_map and size < eqn.invars[0].aval.shape[axis]:
        start = as_progression(index[..., numbers.start_index_map.index(axis)])
    if start is None or (start.axis is not None and size > 1):
        return _unknown_index(rows)
    if start.axis is not None:
        return _moved(_sliced(rows, start.first, start.stride), batch_axes[start.axis])
    if size == 1:
        return _sliced(rows, start.first)._replace(axis=None)
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    window_axis = numbers.offset_dims[axis - sum(other < axis for other in dropped)]
    return _moved(_sliced(rows, start.first), window_axis)


def _scatter(rows: Dependence, eqn: Any, operand: int, index: np.ndarray) -> _Result:
    """For the indices, which are operand 1, or the updates."""
    numbers, axis = eqn.params["dimension_numbers"], rows.axis
    target, _, updates = (x.aval for x in eqn.invars)
    starts = {
        target_axis: as_progression(index[..., column])
        for column, target_axis in enumerate(numbers.scatter_dims_to_operand_dims)
    }
    if axis is None:  # One row, as a loop over the rows writes it.
        for target_axis in (a for a in numbers.inserted_window_dims if a in starts):
            if (start := starts[target_axis]) and start.axis is None:
                return _placed(rows, target_axis, start.first, 1)
        return rows
    if operand == 2 and axis in numbers.update_window_dims:
        dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        window_axes = [a for a in range(target.ndim) if a not in dropped]
        target_axis = window_axes[numbers.update_window_dims.index(axis)]
        start = starts.get(target_axis, Progression(0))
        if start is None or start.axis is not None:
            return _unknown_index(rows)
        return _moved(_sliced(rows, -start.first), target_axis)
    if operand == 2:
        axis = [a for a in range(updates.ndim) if a not in numbers.update_window_dims].index(axis)
    if axis in numbers.scatter_indices_batching_dims:
        paired = numbers.scatter_indices_batching_dims.index(axis)
        return _moved(rows, numbers.operand_batching_dims[paired])
    for target_axis, start in starts.items():
        if start and start.axis == axis:  # The inverse of the progression.
            inverse = _sliced(rows, Fraction(-start.first, start.stride), Fraction(1, start.stride))
            return _moved(inverse, target_axis)
    return _unknown_index(rows)


def _dynamic_slice(rows: Dependence, axis: int, eqn: Any, start: np.ndarray) -> _Result:
    """For the array that is read, or the block that is written."""
    is_read = eqn.primitive.name == "dynamic_slice"
    block = (eqn.outvars[0] if is_read else eqn.invars[1]).aval
    slack = eqn.invars[0].aval.shape[axis] - block.shape[axis]
    if slack and np.isnan(start):
        return _unknown_index(rows)
    first = int(np.clip(start, 0, slack)) if slack else 0
    return _sliced(rows, first if is_read else -first)


def _indexed(rows: Dependence, eqn: Any, operand: int, constants: Constants) -> _Result:
    """The primitives that take indices."""
    name, axis = eqn.primitive.name, rows.axis

    def value(i: int) -> np.ndarray:
        return value_of(constants[i], eqn.invars[i].aval.shape)

    if name in ("gather", "dynamic_slice") and axis is None:
        return rows
    if name == "gather" and axis is not None:
        return _gather(rows, axis, eqn, operand, value(1))
    if name != "dynamic_slice" and not operand:  # What is not overwritten stays in place.
        return rows
    if name.startswith("scatter"):
        return _scatter(rows, eqn, operand, value(1))
    starts = len(eqn.invars) - eqn.invars[0].aval.ndim
    return None if axis is None else _dynamic_slice(rows, axis, eqn, value(starts + axis))


def _mixing(eqn: Any, axis: int) -> str | None:
    """What to call an op that combines the elements along `axis` of its operands."""
    name, params, ndim = eqn.primitive.name, eqn.params, eqn.invars[0].aval.ndim
    if name.startswith(("reduce_window", "select_and_gather")):
        return "sliding reduction" if params["window_dimensions"][axis] > 1 else None
    if name.startswith("cum"):
        return "scan" if axis == params["axis"] else None
    if name in ("sort", "top_k", "approx_top_k"):
        along = params.get("dimension", params.get("axis", params.get("reduction_dimension")))
        return "sort" if axis == along % ndim else None
    if name == "fft":
        return "Fourier transform" if axis >= ndim - len(params["fft_lengths"]) else None
    return "matrix decomposition" if name in _DECOMPOSITIONS and axis >= ndim - 2 else None


def _single_row(row: Dependence, eqn: Any, operand: int) -> _Result:
    """A loop over the rows may join its results in order."""
    name, sizes = eqn.primitive.name, [x.aval.shape for x in eqn.invars]
    if name == "stack":
        return _placed(row, eqn.params["axis"], operand, 1)
    if name == "concatenate":
        lengths = [shape[eqn.params["dimension"]] for shape in sizes]
        return _placed(row, eqn.params["dimension"], sum(lengths[:operand]), lengths[operand])
    return None if name == "pad" else row


def transfer(
    rows: Dependence, eqn: Any, operand: int, result: int, constants: Constants
) -> _Result:
    """What one result of a primitive has of the `rows` in one of its operands."""
    name, params, axis = eqn.primitive.name, eqn.params, rows.axis
    old, new = eqn.invars[operand].aval.shape, eqn.outvars[result].aval.shape
    if name.startswith(("gather", "scatter", "dynamic_")):
        return _indexed(rows, eqn, operand, constants)
    if axis is None:
        return _single_row(rows, eqn, operand)
    match name:
        case _ if name.startswith(("reduce", "argm")) and {"axes", "dimensions"} & set(params):
            axes = params.get("axes", params.get("dimensions"))
            return "reduction" if axis in axes else _without(rows, axis, axes)
        case "dot_general":
            return _dot(rows, axis, eqn, operand)
        case "conv_general_dilated":
            return _convolution(rows, axis, eqn, operand)
        case "broadcast_in_dim":
            return _moved(rows, params["broadcast_dimensions"][axis])
        case "transpose":
            return _moved(rows, list(params["permutation"]).index(axis))
        case "squeeze":
            return _without(rows, axis, params["dimensions"])
        case "reshape":
            return _reshape(rows, axis, old, new) if params["dimensions"] is None else None
        case "stack":
            return _moved(rows, axis + (axis >= params["axis"]))
        case "unstack" if axis == params["axis"]:
            return _sliced(rows, result)._replace(axis=None)
        case "unstack":
            return _without(rows, axis, [params["axis"]])
        case "rev":
            return _sliced(rows, old[axis] - 1, -1) if axis in params["dimensions"] else rows
        case "slice":
            strides = params["strides"] or [1] * len(old)
            return _sliced(rows, int(params["start_indices"][axis]), int(strides[axis]))
        case "split":
            return _sliced(rows, int(sum(params["sizes"][:result])) * (axis == params["axis"]))
        case "concatenate":
            before = sum(x.aval.shape[axis] for x in eqn.invars[:operand])
            return _sliced(rows, -before * (axis == params["dimension"]))
        case "pad":
            low, _, interior = map(int, params["padding_config"][axis])
            return _sliced(rows, Fraction(-low, interior + 1), Fraction(1, interior + 1))
    # Elementwise ops keep every axis, and most others their leading ones.
    leads = len(new) > axis and all(old[a] in (1, new[a]) for a in range(axis + 1))
    return _mixing(eqn, axis) or (rows if leads else None)


def normalized(rows: Dependence, shape: Sequence[int], count: int) -> Dependence | None:
    """In canonical form, and None if no index of the array falls on a row."""
    last = 0 if rows.axis is None else shape[rows.axis] - 1
    low, high = sorted(math.floor(rows.start + i * rows.step) for i in (0, last))
    if 0 in shape or high < 0 or low >= count:
        return None
    if low == high:
        return Dependence(rows.source, None, Fraction(low))
    return rows._replace(start=Fraction(math.floor(rows.start))) if rows.step % 1 == 0 else rows
