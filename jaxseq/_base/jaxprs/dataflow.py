"""A forward dataflow analysis of a jaxpr, which finds where it mixes the rows of its inputs.

Each array gets a set of facts. A `Dependence` is an affine map from one of its axes to an input's
rows, a `Taint` records an event upstream, such as a reduction over rows, and a `Constant` holds the
values of an index. A primitive with no transfer function is taken to keep its leading axes.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from jaxseq._base.jaxprs import indices, replay
from jaxseq._base.jaxprs.dependence import Dependence, normalized, transfer
from jaxseq._base.jaxprs.indices import Constant


class Taint(NamedTuple):
    """An event that the array depends on, such as a "reduction" over rows of the `sources`."""

    event: str
    sources: frozenset[str] = frozenset()


Fact = Dependence | Taint | Constant
Facts = frozenset[Fact] | set[Fact]
"""Those of a `jax.Ref` are a mutable set, to which every write adds."""
Tainter = Callable[[core.JaxprEqn, set[Taint]], Iterable[Taint]]
"""Gives further taints for an equation's results, from those of its operands."""

_MAX_TRACKED = 16  # For one array. Dropping the others only hides mixing.


def _only(kind: Any, *operands: Facts) -> frozenset[Any]:
    return frozenset(x for facts in operands for x in facts if isinstance(x, kind))


def _varying(*operands: Facts) -> Facts:
    """For a value that may be any of several, and so is no constant."""
    return _only(Dependence | Taint, *operands)


@dataclasses.dataclass(frozen=True)
class _Analysis:
    count: int
    tainter: Tainter

    def run(self, jaxpr: Any, inputs: Sequence[Facts]) -> list[Facts]:
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        known |= zip(jaxpr.constvars, map(constant, getattr(jaxpr, "consts", ())), strict=False)

        def read(x: Any) -> Facts:
            return constant(x.val) if isinstance(x, core.Literal) else known.get(x, frozenset())

        for eqn in jaxpr.eqns:
            results = self.equation(eqn, list(map(read, eqn.invars)))
            known.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def equation(self, eqn: Any, operands: list[Facts]) -> list[Facts]:
        name, params = eqn.primitive.name, eqn.params
        if name == "cond":
            return self.cond(params, operands)
        if name == "while":  # Its predicate is not tracked: it may only say when all rows are done.
            return self.loop(params["body_jaxpr"], operands[params["cond_nconsts"] :])
        if name == "scan" or hasattr(params.get("_prim"), "extensives"):
            return self.scan(eqn, getattr(params.get("_prim"), "params", params)["jaxpr"], operands)
        if name in ("new_ref", "get", "swap", "addupdate", "freeze"):
            return self.access(eqn, operands)
        if (
            name == "jit"
            and params["name"] == "searchsorted"
            and not _only(Dependence, operands[0])
        ):
            # One of its methods sorts the queries, yet each result depends on one query alone.
            return [_varying(*operands)]
        # Tracing one of jaxseq's kernels costs time, and shows nothing unless rows go in.
        kernels = bool(_only(Dependence, *operands))
        if (body := replay.body_of(eqn, kernels=kernels)) is not None:
            return self.run(body, operands)
        return [self.result(eqn, operands, i) for i in range(len(eqn.outvars))]

    def result(self, eqn: Any, operands: list[Facts], result: int) -> Facts:
        taints = set(_only(Taint, *operands))
        taints.update(self.tainter(eqn, taints))
        constants = [next(iter(_only(Constant, facts)), None) for facts in operands]
        given = [(i, x) for i, facts in enumerate(operands) for x in _only(Dependence, facts)]
        kept = set()
        for operand, rows in given:
            outcome = transfer(rows, eqn, operand, result, constants)
            if isinstance(outcome, str):
                taints.add(Taint(outcome, frozenset(rows.source for _, rows in given)))
            elif outcome:
                kept.add(normalized(outcome, eqn.outvars[result].aval.shape, self.count))
        tracked = sorted(filter(None, kept), key=str)[:_MAX_TRACKED]
        if len({rows.start for rows in tracked if rows.axis is None}) > 1:
            taints.add(Taint("shift", frozenset(rows.source for rows in tracked)))
        return frozenset([*taints, *tracked, *filter(None, [indices.fold(eqn, constants)])])

    def cond(self, params: Any, operands: list[Facts]) -> list[Facts]:
        """Of the branches for each platform, the last is the default."""
        branches = params["branches"][-1 if params.get("branches_platforms") else 0 :]
        results = (self.run(branch, operands[1:]) for branch in branches)
        return [_varying(operands[0], *facts) for facts in zip(*results, strict=True)]

    def access(self, eqn: Any, operands: list[Facts]) -> list[Facts]:
        """A `jax.Ref`. Through an index into one, only taints are tracked."""
        if eqn.primitive.name == "new_ref":
            return [set(_varying(*operands))]
        shapes = {x.aval.shape for x in (*eqn.invars, *eqn.outvars)}
        ref, kinds = operands[0], Dependence | Taint if len(shapes) == 1 else Taint
        before = _only(kinds, ref)
        ref |= _only(kinds, *operands[1:])
        return [before] * len(eqn.outvars)

    def loop(self, body: Any, operands: list[Facts]) -> list[Facts]:
        """The body takes constants and then carries, and returns the carries."""
        first = len(operands) - len(body.outvars)
        constants, carries = operands[:first], list(map(_varying, operands[first:]))
        for _ in range(2):
            carries = list(map(_varying, carries, self.run(body, constants + carries)))
        return carries

    def scan(self, eqn: Any, body: Any, operands: list[Facts]) -> list[Facts]:
        """A step over the rows may read its own, but must not pass it on in a carry or a ref."""
        xs = sum(x.aval.ndim > y.aval.ndim for x, y in zip(eqn.invars, body.invars, strict=True))
        ys = sum(x.aval.ndim > y.aval.ndim for x, y in zip(eqn.outvars, body.outvars, strict=True))
        first_x, carried = len(operands) - xs, len(eqn.outvars) - ys
        first_carry = first_x - carried
        scanned = {x for x in _only(Dependence, *operands[first_x:]) if x.axis == 0}
        own_row = {Dependence(f"step {i}", None): rows for i, rows in enumerate(scanned)}

        def into_step(x: Any) -> Any:
            if x in scanned:
                return next(step for step, rows in own_row.items() if rows == x)
            return x._replace(axis=x.axis - 1) if getattr(x, "axis", None) else x

        def to_next_step(x: Any) -> Any:
            return Taint("scan", frozenset([own_row[x].source])) if x in own_row else x

        def stacked(x: Any) -> Any:
            if x in own_row:
                return own_row[x]
            return x if getattr(x, "axis", None) is None else x._replace(axis=x.axis + 1)

        carries = list(map(_varying, operands[first_carry:first_x]))
        steps = [frozenset(map(into_step, _varying(x))) for x in operands[first_x:]]
        for _ in range(2):
            results = self.run(body, [*operands[:first_carry], *carries, *steps])
            passed_on = (frozenset(map(to_next_step, x)) for x in results[:carried])
            carries = list(map(_varying, carries, passed_on))
            for ref in (x for x in operands if isinstance(x, set)):
                ref |= set(map(to_next_step, ref))
        return [*carries, *(frozenset(map(stacked, _varying(x))) for x in results[carried:])]


def constant(x: Any) -> Facts:
    """The facts about an array whose values are at hand. Those of a tracer are not."""
    is_known = not isinstance(x, jax.core.Tracer) and indices.is_index(jax.typeof(x))
    return frozenset([Constant(lambda: x)] if is_known else [])


def propagate(
    jaxpr: Any, inputs: Sequence[Iterable[Fact]], count: int, tainter: Tainter = lambda *_: ()
) -> list[Facts]:
    """The dependences and taints of each result, given facts about inputs of `count` rows."""
    return list(map(_varying, _Analysis(count, tainter).run(jaxpr, list(map(frozenset, inputs)))))
