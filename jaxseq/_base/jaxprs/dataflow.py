"""A forward dataflow analysis of a jaxpr, which finds where it mixes the rows of its inputs.

Each array gets a set of facts. A `Dependence` is an affine map from one of its axes to an input's
rows, and a `Taint` records an event upstream, such as a reduction over rows. A primitive with no
transfer rule drops dependences. So mixing may go unseen, but a row-wise function is never reported.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from jax.extend import core


class Dependence(NamedTuple):
    """Index `i` along `axis` depends on the row `floor(start + i * step)` of the input `source`.

    With no axis, the whole array depends on the row `start`.
    """

    source: str
    axis: int | None = 0
    start: Fraction = Fraction(0)
    step: Fraction = Fraction(1)


class Taint(NamedTuple):
    """An event that the array depends on, such as a "reduction" over rows of the `sources`."""

    event: str
    sources: frozenset[str] = frozenset()


Facts = frozenset[Dependence | Taint]
Tainter = Callable[[core.JaxprEqn, set[Taint]], Iterable[Taint]]
"""Gives further taints for an equation's results, from those of its operands."""
_Result = Dependence | str | None
"""Where an operand's rows are in a result; or how they were mixed; or None if that is unknown."""

_MAX_TRACKED = 16  # For one array. Dropping the others only hides mixing.


def _moved(rows: Dependence, axis: int) -> Dependence:
    return rows._replace(axis=axis)


def _sliced(rows: Dependence, first: Any, stride: Any = 1) -> Dependence:
    """Index `i` of the result is index `first + i * stride` of the operand."""
    return rows._replace(start=rows.start + first * rows.step, step=rows.step * stride)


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


def _gather(rows: Dependence, axis: int, eqn: Any, operand: int) -> _Result:
    """Indices may read each row from itself, as in `x[arange(N), labels]`, so those say nothing."""
    numbers, (x, indices) = eqn.params["dimension_numbers"], (x.aval for x in eqn.invars)
    batch_axes = [a for a in range(eqn.outvars[0].aval.ndim) if a not in numbers.offset_dims]
    if operand:
        return _moved(rows, batch_axes[axis]) if axis < indices.ndim - 1 else None
    if axis in numbers.operand_batching_dims:
        paired = numbers.start_indices_batching_dims[numbers.operand_batching_dims.index(axis)]
        return _moved(rows, batch_axes[paired])
    if eqn.params["slice_sizes"][axis] < x.shape[axis]:
        return None
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    return _moved(rows, numbers.offset_dims[axis - sum(other < axis for other in dropped)])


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
    return None


def _transfer(rows: Dependence, eqn: Any, operand: int, result: int) -> _Result:
    """What one result of a primitive has of the `rows` in one of its operands."""
    name, params, axis = eqn.primitive.name, eqn.params, rows.axis
    old, new = eqn.invars[operand].aval.shape, eqn.outvars[result].aval.shape
    if operand and name.startswith(("scatter", "dynamic_")):
        return None
    if axis is None:  # A loop over the rows may join its results in order.
        return None if name in ("concatenate", "stack", "pad") else rows
    match name:
        case _ if name.startswith(("reduce", "argm")) and {"axes", "dimensions"} & set(params):
            axes = params.get("axes", params.get("dimensions"))
            return "reduction" if axis in axes else _without(rows, axis, axes)
        case "dot_general":
            return _dot(rows, axis, eqn, operand)
        case "conv_general_dilated":
            return _convolution(rows, axis, eqn, operand)
        case "gather":
            return _gather(rows, axis, eqn, operand)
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


def _normalized(rows: Dependence, shape: Sequence[int], count: int) -> Dependence | None:
    """In canonical form, and None if no index of the array falls on a row."""
    last = 0 if rows.axis is None else shape[rows.axis] - 1
    low, high = sorted(math.floor(rows.start + i * rows.step) for i in (0, last))
    if last < 0 or high < 0 or low >= count:
        return None
    if low == high:
        return Dependence(rows.source, None, Fraction(low))
    return rows._replace(start=Fraction(math.floor(rows.start))) if rows.step % 1 == 0 else rows


@dataclasses.dataclass(frozen=True)
class _Analysis:
    count: int
    tainter: Tainter

    def run(self, jaxpr: Any, inputs: Sequence[Facts]) -> list[Facts]:
        known = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(x: Any) -> Facts:
            return frozenset() if isinstance(x, core.Literal) else known.get(x, frozenset())

        for eqn in jaxpr.eqns:
            if any(operands := list(map(read, eqn.invars))):
                known.update(zip(eqn.outvars, self.equation(eqn, operands), strict=True))
        return list(map(read, jaxpr.outvars))

    def equation(self, eqn: Any, operands: list[Facts]) -> list[Facts]:
        """A predicate is not tracked: it may only choose a faster way, or when all rows stop."""
        name, params = eqn.primitive.name, eqn.params
        if name == "cond":
            branches = params["branches"][-1 if params.get("branches_platforms") else 0 :]
            results = (self.run(branch, operands[1:]) for branch in branches)
            return [frozenset().union(*facts) for facts in zip(*results, strict=True)]
        if name == "while":
            return self.loop(params["body_jaxpr"], operands[params["cond_nconsts"] :])
        if name == "scan":
            return self.scan(eqn, operands)
        if name == "jit" and params["name"] == "searchsorted":
            # One of its methods sorts the queries, yet each result depends on one query alone.
            given = frozenset().union(*operands)
            return [
                frozenset(x for x in facts if x in given or getattr(x, "event", None) != "sort")
                for facts in self.run(params["jaxpr"], operands)
            ]
        if name in ("jit", "remat2", "closed_call", "custom_jvp_call", "custom_vjp_call"):
            return self.run(params.get("jaxpr", params.get("call_jaxpr")), operands)
        return [self.result(eqn, operands, i) for i in range(len(eqn.outvars))]

    def result(self, eqn: Any, operands: list[Facts], result: int) -> Facts:
        taints = {x for facts in operands for x in facts if isinstance(x, Taint)}
        taints.update(self.tainter(eqn, taints))
        given = [
            (i, x) for i, facts in enumerate(operands) for x in facts if isinstance(x, Dependence)
        ]
        kept = set()
        for operand, rows in given:
            outcome = _transfer(rows, eqn, operand, result)
            if isinstance(outcome, str):
                taints.add(Taint(outcome, frozenset(rows.source for _, rows in given)))
            elif outcome:
                kept.add(_normalized(outcome, eqn.outvars[result].aval.shape, self.count))
        tracked = sorted(filter(None, kept), key=str)[:_MAX_TRACKED]
        if len({rows.start for rows in tracked if rows.axis is None}) > 1:
            taints.add(Taint("shift", frozenset(rows.source for rows in tracked)))
        return frozenset([*taints, *tracked])

    def loop(self, body: Any, operands: list[Facts]) -> list[Facts]:
        """The body takes constants and then carries, and returns the carries."""
        first = len(operands) - len(body.outvars)
        constants, carries = operands[:first], operands[first:]
        for _ in range(2):
            carries = list(map(frozenset.union, carries, self.run(body, constants + carries)))
        return carries

    def scan(self, eqn: Any, operands: list[Facts]) -> list[Facts]:
        """A step over the rows may read its own, but must not pass it on in a carry."""
        body = eqn.params["jaxpr"]
        xs = sum(x.aval.ndim > y.aval.ndim for x, y in zip(eqn.invars, body.invars, strict=True))
        ys = sum(x.aval.ndim > y.aval.ndim for x, y in zip(eqn.outvars, body.outvars, strict=True))
        first_x, carried = len(operands) - xs, len(eqn.outvars) - ys
        sliced = frozenset().union(*operands[first_x:])
        scanned = {x for x in sliced if isinstance(x, Dependence) and x.axis == 0}
        own_row = {Dependence(f"step {i}", None): rows for i, rows in enumerate(scanned)}

        def into_step(x: Any) -> Any:
            if x in scanned:
                return next(step for step, rows in own_row.items() if rows == x)
            return _moved(x, x.axis - 1) if getattr(x, "axis", None) else x

        def to_next_step(x: Any) -> Any:
            return Taint("scan", frozenset([own_row[x].source])) if x in own_row else x

        def stacked(x: Any) -> Any:
            if x in own_row:
                return own_row[x]
            return x if getattr(x, "axis", None) is None else _moved(x, x.axis + 1)

        inputs = operands[:first_x] + [frozenset(map(into_step, x)) for x in operands[first_x:]]
        for _ in range(2):
            results = self.run(body, inputs)
            for i, facts in enumerate(results[:carried], first_x - carried):
                inputs[i] |= frozenset(map(to_next_step, facts))
        finals = inputs[first_x - carried : first_x]
        return finals + [frozenset(map(stacked, facts)) for facts in results[carried:]]


def propagate(
    jaxpr: Any,
    inputs: Sequence[Iterable[Dependence | Taint]],
    count: int,
    tainter: Tainter = lambda *_: (),
) -> list[Facts]:
    """The facts about each result of `jaxpr`, given those about its inputs of `count` rows."""
    return _Analysis(count, tainter).run(jaxpr, list(map(frozenset, inputs)))
