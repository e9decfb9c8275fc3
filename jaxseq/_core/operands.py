"""Turns what a user passed to an op into arrays and batches that fit together."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxseq._base import coerce
from jaxseq._base.tracing.transforms import PyTree
from jaxseq._core import levels as level_checks
from jaxseq._core import unpacking
from jaxseq._core.ragged import Ragged, nest, unpack
from jaxseq._core.roles import Role
from jaxseq._kernels.offsets.offset_math import Levels


def _own(values: Any) -> Any:
    """JAX may read a NumPy buffer after the call has returned, when the caller may change it."""
    return values.copy() if isinstance(values, np.ndarray) else values


@dataclasses.dataclass
class _Batch:
    """A batch argument while it is checked. The arguments that go with it may make it invalid."""

    name: str
    values: Array
    levels: Levels

    def per_slot(self, x: Any, name: str) -> Array:
        if isinstance(x, Ragged):
            x, levels = unpack(x, name)
            capacities, names = (len(self.values), len(x)), f"{self.name} and {name}"
            self.levels = level_checks.common_levels(self.levels, levels, capacities, names)
        return _with_rows(coerce.as_array(x, name), len(self.values), "slots", name)

    def per_sequence(self, x: Any, name: str) -> Array:
        x, self.levels = unpacking.one_per_sequence(x, self.levels, name)
        x = coerce.as_array(x, name)
        return _with_rows(x, len(self.levels[-1]) - 1, "sequences", name) if x.ndim else x


def _with_rows(x: Array, count: int, unit: str, name: str) -> Array:
    if x.shape[:1] != (count,):
        raise ValueError(
            f"{name} must have one row for each of the {count} {unit}, got shape {x.shape}."
        )
    return x


def _whole(x: Any, name: str) -> Any:
    if not isinstance(x, Ragged):
        return x
    values, levels = unpack(x, name)
    return nest(_own(values), levels)


def _each_leaf(fn: Callable[[Any, str], Any], tree: PyTree, name: str) -> PyTree:
    if isinstance(tree, Ragged | Array | np.ndarray):
        return fn(tree, name)
    return jax.tree.map(lambda x: fn(x, name), tree, is_leaf=unpacking.is_array_or_batch)


def checked(arguments: Mapping[str, Role], args: Sequence[Any]) -> list[Any]:
    """The first batch comes out invalid wherever another is."""
    operands, batches = list(args), dict[int, _Batch]()
    pairs = list(zip(arguments.items(), args, strict=True))
    for i, ((name, role), x) in enumerate(pairs):
        if role is Role.BATCH:
            batches[i] = latest = _Batch(name, *unpack(x, name))
        elif role is Role.SLOTS:
            operands[i] = _each_leaf(latest.per_slot, x, name)
        elif role is Role.ROWS:
            operands[i] = _each_leaf(_whole, x, name)
    if not batches:
        return operands
    first, *others = batches.values()
    for i, ((name, role), x) in enumerate(pairs):
        if role is Role.SEQUENCES:
            operands[i] = _each_leaf(first.per_sequence, x, name)
    for other in others:
        first.levels = level_checks.paired(first.levels, other.levels, first.name, other.name)
        first.levels = level_checks.inherit(
            first.levels, len(first.values), other.levels, len(other.values)
        )
    first.levels = level_checks.cascade(first.levels, len(first.values))
    for i, batch in batches.items():
        operands[i] = nest(_own(batch.values), batch.levels)
    return operands
