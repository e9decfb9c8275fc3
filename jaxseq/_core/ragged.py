"""The `Ragged` container."""

from __future__ import annotations

import builtins
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import DTypeLike

from jaxseq._core import checks, display, dtypes, operators, program, slotwise
from jaxseq._core import offsets as offset_math
from jaxseq._core.arrays import any_set
from jaxseq._core.transforms import jit, vary_like

_lengths = jit()(offset_math.lengths)
_used = jit(1)(offset_math.used)
_positions = jit(1)(offset_math.positions)


def _binary(op: Any, reflected: bool = False) -> Callable[[Ragged, Any], Ragged]:
    def method(self: Ragged, other: Any) -> Ragged:
        if not isinstance(other, Ragged) and not operators.is_operand(other):
            return NotImplemented  # type: ignore[no-any-return]
        return _operate(op, *((other, self) if reflected else (self, other)))

    return method


def _unary(op: Any) -> Callable[[Ragged], Ragged]:
    return lambda self: _operate(op, self)


class Ragged:
    """A batch of B variable-length sequences in a buffer of N slots.

    Sequence `i` is `values[offsets[i]:offsets[i + 1]]`. The slots from `offsets[-1]` on are the
    *tail*: they may hold anything, and change no result or gradient. A `Ragged` is an immutable
    pytree of these two fields, so new lengths never retrace.

    Arithmetic, comparisons, bitwise operators and `@` work slot by slot, with a scalar, an array
    that matches the trailing axes, or a `Ragged` of equal offsets. Indexing and iteration need
    concrete offsets.

    Args:
        values: `[N, ...]`, or for nested data a `Ragged` of N sequences.
        offsets: `[B + 1]` integers that start at 0, never decrease and end at or below N.

    Example:
        >>> r = js.Ragged(jnp.array([1, 2, 3, 99]), [0, 2, 2, 3])
        >>> r * 10
        Ragged([[10, 20], [], [30]], dtype=int32, capacity=4)
        >>> r[0]
        Array([1, 2], dtype=int32)
    """

    __slots__ = ("__weakref__", "_unpacked", "offsets", "values")
    values: Any
    offsets: Array

    def __init__(self, values: checks.Values | Ragged, offsets: checks.Values) -> None:
        cuts = checks.as_indices(offsets, "offsets")
        if cuts.ndim != 1 or len(cuts) == 0:
            raise ValueError(
                f"offsets must have shape [B + 1], got {cuts.shape}. For no sequences pass [0]; "
                "build stacked batches under jax.vmap."
            )
        slots = as_values(values)
        host = checks.concrete(cuts)
        if host is None:
            cuts = _invalidate_unless_valid(cuts, len(slots))
        else:
            offset_math.validate(host, len(slots), "offsets")
        object.__setattr__(self, "values", slots)
        object.__setattr__(self, "offsets", checks.on_device(cuts))

    @classmethod
    def unchecked(cls, values: Any, offsets: Any) -> Ragged:
        """Builds a `Ragged` of any two leaves, for `in_axes`, `in_specs` and export.

        Example:
            >>> r = js.from_list([[1, 2], [3]])
            >>> two = js.Ragged.unchecked(jnp.stack([r.values, -r.values]), r.offsets)
            >>> jax.vmap(js.sum, in_axes=(js.Ragged.unchecked(0, None),))(two).tolist()
            [[3, 3], [-3, -3]]
        """
        self = object.__new__(cls)
        object.__setattr__(self, "values", values)
        object.__setattr__(self, "offsets", offsets)
        return self

    def __len__(self) -> int:
        _refuse_stacked(self.offsets, "This Ragged")
        return len(self.offsets) - 1

    @property
    def capacity(self) -> int:
        """N, the number of slots."""
        _refuse_stacked(self.offsets, "This Ragged")
        return len(self.values)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the values."""
        return np.dtype(self.flat_values.dtype)

    @property
    def flat_values(self) -> Array:
        """The innermost array of values."""
        return self.values.flat_values if isinstance(self.values, Ragged) else self.values

    @property
    def levels(self) -> tuple[Array, ...]:
        """The offsets of every level, outermost first."""
        return (self.offsets, *(self.values.levels if isinstance(self.values, Ragged) else ()))

    @property
    def lengths(self) -> Array:
        """The length of each sequence, `[B]`."""
        _refuse_stacked(self.offsets, "This Ragged")
        host = checks.concrete(self.offsets)
        if host is None:
            return _lengths(self.offsets)
        return checks.on_device(host[1:] - host[:-1])

    @property
    def segment_ids(self) -> Array:
        """The sequence of each slot, `[N]`; B in the tail."""
        return offset_math.segment_ids(self.offsets, self.capacity)

    @property
    def positions(self) -> Array:
        """The place of each slot in its sequence, `[N]`; 0 in the tail."""
        return _positions(self.offsets, self.capacity)

    @property
    def mask(self) -> Array:
        """Whether each slot is in use, `[N]`."""
        return _used(self.offsets, self.capacity)

    def with_values(self, values: checks.Values | Ragged) -> Ragged:
        """Returns the same sequences with other `[N, ...]` values, whose tail is kept as given.

        Example:
            >>> r = js.from_list([[1.0, 2.0], [3.0]], capacity=4)
            >>> jax.grad(lambda v: js.mean(r.with_values(v)).sum())(r.values).tolist()
            [0.5, 0.5, 1.0, 0.0]
        """
        slots = as_values(values)
        if len(slots) != self.capacity:
            raise ValueError(
                f"values has {len(slots)} slots, but the capacity is {self.capacity}. "
                "To change it, build Ragged(values, r.offsets)."
            )
        return Ragged.unchecked(slots, self.offsets)

    def with_flat_values(self, values: checks.Values) -> Ragged:
        """Like `with_values`, for the innermost array of a nested batch.

        Example:
            >>> js.from_list([[[1], [2, 3]]], levels=2).with_flat_values([7, 8, 9])
            Ragged([[[7], [8, 9]]], dtype=int32, capacity=(2, 3))
        """
        if isinstance(self.values, Ragged):
            return Ragged.unchecked(self.values.with_flat_values(values), self.offsets)
        return self.with_values(values)

    def map(self, fn: Callable[[Array], Array]) -> Ragged:
        """Applies a pure `fn`, which treats slots independently, to the `[N, ...]` values.

        A dense layer, `log` and LayerNorm qualify; BatchNorm does not. The tail cannot put NaN
        into any gradient, not even that of the weights which `fn` closes over.

        Example:
            >>> js.from_list([[1.0, 4.0], [9.0]], capacity=4).map(jnp.sqrt)
            Ragged([[1., 2.], [3.]], dtype=float32, capacity=4)
        """
        values, levels = unpack(self, "This Ragged")
        values = vary_like(values, levels)
        program.initialise(fn, values)
        traced = program.trace(fn, values)
        shape = getattr(traced.out_types, "shape", None)
        if shape is None or shape[:1] != values.shape[:1]:
            got = f"a {type(traced.out_types).__name__}" if shape is None else f"shape {shape}"
            raise ValueError(
                f"fn must return one array with a row for each of the {len(values)} slots, got "
                f"{got}. To reduce sequences, use pool."
            )
        return nest(slotwise.apply(traced, values, levels), levels)  # type: ignore[no-any-return]

    def astype(self, dtype: DTypeLike) -> Ragged:
        """Casts the values as `jax.Array.astype` does.

        Example:
            >>> js.from_list([[1, 2], [3]]).astype(jnp.float32)
            Ragged([[1., 2.], [3.]], dtype=float32, capacity=3)
        """
        return _operate(_cast(dtypes.canonical(dtype)), self)

    def __getitem__(self, index: int | builtins.slice) -> Any:
        offsets = host_offsets(self, "Indexing", "Use take, which can be traced.")
        if isinstance(index, slice):
            rows = np.arange(len(self))[index]
            starts, lengths = offsets[rows], np.diff(offsets)[rows]
            return _select(self.values, starts, lengths)
        if isinstance(index, bool) or np.ndim(index) or not hasattr(index, "__index__"):
            raise TypeError(
                f"A Ragged is indexed by an int or a slice, got {checks.describe(index)}. "
                "Use take for several sequences, and slice for a part of each."
            )
        row = operator.index(index)
        if not -len(self) <= row < len(self):
            raise IndexError(f"Index {row} is out of range for {len(self)} sequences.")
        row %= len(self)
        return _rows(self.values, slice(int(offsets[row]), int(offsets[row + 1])))

    def __iter__(self) -> Iterator[Any]:
        offsets = host_offsets(self, "Iteration", "Use scan or map.").tolist()
        return (_rows(self.values, slice(*ends)) for ends in itertools.pairwise(offsets))

    def __repr__(self) -> str:
        return display.as_text(self.flat_values, self.levels)

    def _repr_html_(self) -> str:
        return display.as_html(self.flat_values, self.levels)

    def __reduce__(self) -> tuple[Any, ...]:
        return Ragged.unchecked, (self.values, self.offsets)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"A Ragged is immutable, so {name} cannot be set. Use with_values.")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"A Ragged is immutable, so {name} cannot be deleted.")

    def __bool__(self) -> NoReturn:
        raise TypeError("A Ragged has no truth value. Use any(r), all(r) or len(r).")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("A Ragged is not an array. Use r.values, to_padded(r) or to_list(r).")

    __hash__ = None  # type: ignore[assignment]
    __array_ufunc__ = None  # Makes NumPy arrays defer to the reflected operators.

    __add__, __radd__ = _binary(operator.add), _binary(operator.add, True)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, True)
    __mul__, __rmul__ = _binary(operator.mul), _binary(operator.mul, True)
    __truediv__, __rtruediv__ = _binary(operator.truediv), _binary(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv), _binary(operator.floordiv, True)
    __mod__, __rmod__ = _binary(operator.mod), _binary(operator.mod, True)
    __pow__, __rpow__ = _binary(operator.pow), _binary(operator.pow, True)
    __matmul__, __rmatmul__ = _binary(operator.matmul), _binary(operator.matmul, True)
    __and__, __rand__ = _binary(operator.and_), _binary(operator.and_, True)
    __or__, __ror__ = _binary(operator.or_), _binary(operator.or_, True)
    __xor__, __rxor__ = _binary(operator.xor), _binary(operator.xor, True)
    __lshift__, __rlshift__ = _binary(operator.lshift), _binary(operator.lshift, True)
    __rshift__, __rrshift__ = _binary(operator.rshift), _binary(operator.rshift, True)
    __eq__, __ne__ = _binary(operator.eq), _binary(operator.ne)  # type: ignore[assignment]
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)
    __neg__, __pos__ = _unary(operator.neg), _unary(operator.pos)
    __abs__, __invert__ = _unary(operator.abs), _unary(operator.invert)


_KEYS = jax.tree_util.GetAttrKey("values"), jax.tree_util.GetAttrKey("offsets")
jax.tree_util.register_pytree_with_keys(
    Ragged,
    lambda r: (((_KEYS[0], r.values), (_KEYS[1], r.offsets)), None),
    lambda _, leaves: Ragged.unchecked(*leaves),
    lambda r: ((r.values, r.offsets), None),
)
jax.export.register_pytree_node_serialization(
    Ragged,
    serialized_name="jaxseq.Ragged",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: None,
)


def nest(values: Any, levels: Sequence[Array]) -> Any:
    """Wraps `values` in one `Ragged` for each of `levels`, outermost first."""
    for offsets in reversed(levels):
        values = Ragged.unchecked(values, offsets)
    return values


def as_values(values: Any) -> Any:
    """Checks what a constructor was given as `values`."""
    if isinstance(values, Ragged):
        unpack(values, "values")
        return values
    array = checks.as_array(values, "values")
    if array.ndim == 0:
        raise ValueError("values must have shape [N, ...], got a scalar.")
    return checks.on_device(array)


def _refuse_stacked(offsets: Any, name: str) -> None:
    if getattr(offsets, "ndim", 1) > 1:
        raise ValueError(
            f"{name} is a stack of batches (its offsets have shape {offsets.shape}), which is for "
            "transport only. Map over the leading axis with jax.vmap."
        )


@jit(1)
def _invalidate_unless_valid(offsets: Array, capacity: int) -> Array:
    return offset_math.invalidate(offsets, ~offset_math.is_valid(offsets, capacity), capacity)


def unpack(r: Any, name: str, *, validate: bool = True) -> tuple[Array, tuple[Array, ...]]:
    """Checks the argument called `name`, and returns its flat values and levels of offsets."""
    if not isinstance(r, Ragged):
        raise TypeError(
            f"{name} must be a Ragged, got {checks.describe(r)}. "
            "Build one with from_list, from_lengths or from_padded."
        )
    if known := getattr(r, "_unpacked", None):
        return known  # type: ignore[no-any-return]
    _refuse_stacked(r.offsets, name)
    if isinstance(r.values, Ragged):
        values, inner = unpack(r.values, f"{name}.values", validate=validate)
    else:
        values, inner = checks.as_array(r.values, f"{name}.values"), ()
    offsets = checks.as_indices(r.offsets, f"{name}.offsets", ndim=1)
    if values.ndim == 0 or len(offsets) == 0:
        raise ValueError(
            f"{name} needs values [N, ...] and offsets [B + 1], got shapes {values.shape} and "
            f"{offsets.shape}."
        )
    if isinstance(offsets, jax.Array) and any(jax.typeof(offsets).sharding.spec):
        raise ValueError(
            f"{name}.offsets are split over a mesh axis, which cuts them at the wrong places. Give "
            "each shard its own offsets: batches(..., num_shards=) with shard_map(jax.vmap(f))."
        )
    host = checks.concrete(offsets) if validate else None
    if host is not None:
        offset_math.validate(host, len(r.values), f"{name}.offsets")
    result = values, (offsets, *inner)
    leaves = r.flat_values, *r.levels
    if validate and all(isinstance(x, Array) and not isinstance(x, Tracer) for x in leaves):
        object.__setattr__(r, "_unpacked", result)  # These leaves can never change.
    return result


def host_offsets(r: Ragged, action: str, fix: str) -> np.ndarray:
    """The outermost offsets as a NumPy array, for an action that cannot be traced."""
    offsets = checks.concrete(unpack(r, "r")[1][0])
    if offsets is None:
        raise TypeError(f"{action} needs concrete offsets, but these are traced. {fix}")
    return offsets


@jit(2)
def _invalidate_unless_equal(offsets: Array, other: Array, capacity: int) -> Array:
    return offset_math.invalidate(offsets, any_set(offsets != other), capacity)


def common_levels(
    first: Sequence[Array], second: Sequence[Array], capacities: tuple[int, int], names: str
) -> tuple[Array, ...]:
    """The levels that two arguments must share; invalid ones if traced offsets differ."""
    shared = len(first) == len(second) and all(map(operator.is_, first, second))
    if shared and capacities[0] == capacities[1]:
        return tuple(first)
    sizes = [[len(offsets) - 1 for offsets in levels] for levels in (first, second)]
    if sizes[0] != sizes[1] or capacities[0] != capacities[1]:
        raise ValueError(
            f"{names} must have equal offsets and capacity, got {sizes[0]} sequences in "
            f"{capacities[0]} slots and {sizes[1]} sequences in {capacities[1]} slots."
        )
    levels, limits = [], offset_math.capacities(first, capacities[0])
    for mine, theirs, capacity in zip(first, second, limits, strict=True):
        if mine is not theirs:
            a, b = checks.concrete(mine), checks.concrete(theirs)
            if a is None or b is None:
                mine = _invalidate_unless_equal(mine, theirs, capacity)
            elif (a != b).any():
                at = int((a != b).argmax())
                raise ValueError(
                    f"{names} must have equal offsets, but offset {at} is {a[at]} in one and "
                    f"{b[at]} in the other. Build one from the other with with_values."
                )
        levels.append(mine)
    return tuple(levels)


def unpack_together(
    rs: Sequence[Any], names: Sequence[str]
) -> tuple[list[Array], tuple[Array, ...]]:
    """Like `unpack`, for arguments that must have equal offsets."""
    first, levels = unpack(rs[0], names[0])
    values = [first]
    for r, name in zip(rs[1:], names[1:], strict=True):
        more, theirs = unpack(r, name)
        levels = common_levels(levels, theirs, (len(first), len(more)), f"{names[0]} and {name}")
        values.append(more)
    return values, levels


@functools.cache
def _cast(dtype: np.dtype) -> Callable[[Array], Array]:
    return lambda x: x.astype(dtype)


def _operate(op: Any, *operands: Any) -> Ragged:
    ragged = tuple(isinstance(x, Ragged) for x in operands)
    batches = [x for x in operands if isinstance(x, Ragged)]
    values, levels = unpack_together(batches, ["The operand", "the other"][: len(batches)])
    flat = [values.pop(0) if isinstance(x, Ragged) else x for x in operands]
    return nest(operators.apply(op, flat, ragged, levels), levels)  # type: ignore[no-any-return]


def _rows(values: Any, index: slice | np.ndarray) -> Any:
    """`values[index]`. Concrete values are cut on the host, where new lengths compile nothing."""
    if isinstance(values, Ragged):
        offsets = host_offsets(values, "Indexing", "Use take, which can be traced.")
        return _select(values.values, offsets[:-1][index], np.diff(offsets)[index])
    if isinstance(values, Tracer):
        return values[index]
    return checks.on_device(np.asarray(values)[index])


def _select(values: Any, starts: np.ndarray, lengths: np.ndarray) -> Ragged:
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    slots = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)
    return Ragged(_rows(values, slots), offsets)
