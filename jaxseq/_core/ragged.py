"""The `Ragged` container."""

from __future__ import annotations

import builtins
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType, SimpleNamespace
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    NoReturn,
    SupportsIndex,
    TypeAlias,
    TypeVar,
    cast,
    overload,
)

import jax
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import DTypeLike

from jaxseq._base import checks, coerce
from jaxseq._base.coerce import Values
from jaxseq._base.tracing.transforms import PyTree, jit, profiled
from jaxseq._core import display, host_indexing
from jaxseq._core import levels as level_checks
from jaxseq._kernels.offsets import offset_math
from jaxseq._kernels.offsets.offset_math import Levels

# The type of `values`: an array, or for nested data a `Ragged`. Python 3.11 has no defaults for
# type variables, but every type checker brings the module that does.
if TYPE_CHECKING:
    import typing_extensions

    V = typing_extensions.TypeVar("V", bound="Array | Ragged[Any]", default=Array, covariant=True)
else:
    V = TypeVar("V", covariant=True)
W = TypeVar("W", bound="Array | Ragged[Any]")
_KeepsLevels: TypeAlias = "slice | tuple[slice, ...] | Ragged[Any] | list[int] | np.ndarray | Array"

_lengths = jit()(offset_math.lengths)

methods = SimpleNamespace()
"""The members that are built on ops, and so lie above this module. `jaxseq` attaches them."""


def _binary(op: Any, reflected: bool = False) -> Callable[[Ragged[V], Any], Ragged[V]]:
    @profiled(f"Ragged.{op.__name__}")
    def method(self: Ragged[V], other: Any) -> Any:
        return methods.operate(op, *((other, self) if reflected else (self, other)))

    return method


def _unary(op: Any) -> Callable[[Ragged[V]], Ragged[V]]:
    return profiled(f"Ragged.{op.__name__}")(lambda self: methods.operate(op, self))


def _reduction(name: str) -> Callable[..., Any]:
    @profiled(f"Ragged.{name}")
    def method(self: Any, axis: int | Sequence[int] | None = None, **options: Any) -> Any:
        return methods.reduce(name, self, axis, **options)

    method.__name__, method.__qualname__ = name, f"Ragged.{name}"
    method.__doc__ = f"As `np.{name}`, without the tail. See `Ragged.sum` for `axis`."
    return method


class Ragged(Generic[V]):
    """A batch of B variable-length sequences in a buffer of N slots.

    Sequence `i` is `values[offsets[i]:offsets[i + 1]]`. The slots from `offsets[-1]` on are the
    *tail*: they may hold anything, and change no result or gradient. A `Ragged` is an immutable
    pytree of these two fields, so new lengths never retrace.

    Arithmetic, comparisons, bitwise operators and `@` work slot by slot, with a scalar, an array
    that matches the trailing axes, or a `Ragged` of equal offsets. In `r / r.lengths` the lengths
    broadcast along the last axis, not the sequences: for one value per sequence write
    `r / broadcast(r.lengths, r)`.

    NumPy's ufuncs, such as `np.exp(r)`, work like the operators, and can be traced too. Methods
    such as `sum` and `mean` take NumPy's `axis`.

    An eager op that keeps the lengths shares its input's offsets. So donating either batch to a
    jitted function deletes the offsets of both: donate a `jax.tree.map(jnp.copy, r)` instead.

    For a type checker, `Ragged` is a batch of one level and `Ragged[Ragged]` one of two.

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
    values: V
    offsets: Array

    @overload
    def __init__(self: Ragged[Ragged[W]], values: Ragged[W], offsets: Values) -> None: ...
    @overload
    def __init__(self: Ragged[Array], values: Values, offsets: Values) -> None: ...
    def __init__(self, values: Values | Ragged[Any], offsets: Values) -> None:
        level = coerce.as_indices(offsets, "offsets")
        if level.ndim != 1 or len(level) == 0:
            raise ValueError(
                f"offsets must have shape [B + 1], got {level.shape}. For no sequences pass [0]; "
                "build stacked batches under jax.vmap."
            )
        slots = as_values(values)
        object.__setattr__(self, "values", slots)
        object.__setattr__(self, "offsets", level_checks.as_new_offsets(level, len(slots)))

    @classmethod
    def unchecked(cls, values: Any, offsets: Any) -> Ragged[Any]:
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
        level_checks.refuse_stacked(self.offsets, "This Ragged")
        return len(self.offsets) - 1

    @property
    def capacity(self) -> int:
        """N, the number of slots."""
        level_checks.refuse_stacked(self.offsets, "This Ragged")
        return len(self.values)

    @property
    def shape(self) -> tuple[int | None, ...]:
        """B, then None for each level, then the trailing axes."""
        return (len(self), *(None for _ in self.levels), *self.flat_values.shape[1:])

    @property
    def ndim(self) -> int:
        """The length of `shape`."""
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the values."""
        return self.flat_values.dtype

    @property
    def flat_values(self) -> Array:
        """The innermost array of values."""
        values: Array | Ragged[Any] = self.values
        return values.flat_values if isinstance(values, Ragged) else values

    @property
    def levels(self) -> tuple[Array, ...]:
        """The offsets of every level, outermost first."""
        return (self.offsets, *(self.values.levels if isinstance(self.values, Ragged) else ()))

    @property
    def lengths(self) -> Array:
        """The length of each sequence, `[B]`."""
        level_checks.refuse_stacked(self.offsets, "This Ragged")
        if not coerce.is_on_host(self.offsets):
            return _lengths(self.offsets)
        host = np.asarray(self.offsets)
        return coerce.on_device(host[1:] - host[:-1], like=self.offsets)

    @property
    def segment_ids(self) -> Array:
        """The sequence of each slot, `[N]`; B in the tail."""
        return cast(Array, methods.segment_ids(self))

    @property
    def positions(self) -> Array:
        """The position of each slot in its sequence, `[N]`; 0 in the tail."""
        return cast(Array, methods.positions(self))

    @property
    def mask(self) -> Array:
        """Whether each slot is in use, `[N]`."""
        return cast(Array, methods.mask(self))

    @overload
    def with_values(self, values: Ragged[W]) -> Ragged[Ragged[W]]: ...
    @overload
    def with_values(self, values: Values) -> Ragged[Array]: ...
    def with_values(self, values: Values | Ragged[Any]) -> Ragged[Any]:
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

    def with_flat_values(self, values: Values) -> Ragged[V]:
        """Like `with_values`, for the innermost array of a nested batch.

        Example:
            >>> js.from_list([[[1], [2, 3]]], levels=2).with_flat_values([7, 8, 9])
            Ragged([[[7], [8, 9]]], dtype=int32, capacity=(2, 3))
        """
        if isinstance(self.values, Ragged):
            return Ragged.unchecked(self.values.with_flat_values(values), self.offsets)
        return cast(Ragged[V], self.with_values(values))

    @overload
    def map(self, fn: Callable[[Array], Array]) -> Ragged[V]: ...
    @overload
    def map(self, fn: Callable[[Array], PyTree]) -> PyTree: ...
    @profiled("Ragged.map")
    def map(self, fn: Callable[[Array], PyTree]) -> PyTree:
        """Applies a pure `fn`, which treats slots independently, to the `[N, ...]` values.

        A dense layer, `log` and LayerNorm qualify. A function that mixes slots, as BatchNorm and
        attention do, is refused. This batch's tail cannot put NaN into any gradient, not even that
        of the weights which `fn` closes over. The tail of another batch that `fn` closes over can:
        pass that one too, as in `map(fn, a, b)`.

        Example:
            >>> js.from_list([[1.0, 4.0], [9.0]], capacity=4).map(jnp.sqrt)
            Ragged([[1., 2.], [3.]], dtype=float32, capacity=4)
        """
        return methods.map(fn, {"This Ragged": self})

    @profiled("Ragged.astype")
    def astype(self, dtype: DTypeLike) -> Ragged[V]:
        """Casts the values as `jax.Array.astype` does.

        Example:
            >>> js.from_list([[1, 2], [3]]).astype(jnp.float32)
            Ragged([[1., 2.], [3.]], dtype=float32, capacity=3)
        """
        return cast(Ragged[V], methods.astype(self, dtype))

    @profiled("Ragged.sum")
    def sum(self, axis: int | Sequence[int] | None = None, **options: Any) -> Any:
        """As `np.sum`, without the tail. `axis` refers to `shape`.

        ============================================ ===========================================
        `axis`                                       reduces
        ============================================ ===========================================
        None                                         everything, to a scalar
        the innermost ragged axis                    each sequence, as `js.sum(r)` does
        feature axes                                 each slot, to a `Ragged`; takes `keepdims=`
        a tuple with axis 0 and every ragged axis    all slots in use
        ============================================ ===========================================

        `prod`, `mean`, `var`, `std`, `max`, `min`, `any` and `all` work alike. They take `empty=`
        and `ddof=` as the functions of those names do. `argmax`, `argmin` and `cumsum` need one
        axis, ragged or of the features.

        Example:
            >>> r = js.from_list([[1, 2], [], [6]], capacity=8)
            >>> print(r.sum(), r.mean(), r.mean(axis=1, empty=-1))
            9 3.0 [ 1.5 -1.   6. ]
        """
        return methods.reduce("sum", self, axis, **options)

    prod, mean = _reduction("prod"), _reduction("mean")
    var, std = _reduction("var"), _reduction("std")
    max, min = _reduction("max"), _reduction("min")
    any, all = _reduction("any"), _reduction("all")
    argmax, argmin, cumsum = _reduction("argmax"), _reduction("argmin"), _reduction("cumsum")

    def ravel(self) -> np.ndarray:
        """All elements as one 1-D NumPy array, without the tail. Runs on the host.

        It flattens the features too. To keep them, write `r[:].flat_values`.

        Example:
            >>> js.from_list([[1, 2], [], [3]], capacity=8).ravel()
            array([1, 2, 3], dtype=int32)
        """
        return host_indexing.trimmed(*unpack(self, "r"), "ravel")[0].ravel()

    def tolist(self) -> list[Any]:
        """Returns nested Python lists. Runs on the host.

        Example:
            >>> js.from_list([[1, 2], [], [3]], capacity=4).tolist()
            [[1, 2], [], [3]]
        """
        values, levels = host_indexing.trimmed(*unpack(self, "r"), "tolist")
        return host_indexing.as_lists(values.tolist(), levels)

    @overload
    def __getitem__(self, index: int | np.integer | tuple[builtins.slice, int]) -> V: ...
    @overload
    def __getitem__(self, index: _KeepsLevels) -> Ragged[V]: ...
    @overload
    def __getitem__(self, index: SupportsIndex | tuple[Any, ...] | EllipsisType) -> Any: ...
    @profiled("Ragged.getitem")
    def __getitem__(self, index: Any) -> Any:
        """Indexes as Python's lists do, with an entry for each axis of `shape`.

        ===================== ==================================================== =========
        index                 gives                                                traceable
        ===================== ==================================================== =========
        `r[i]`, `r[a:b]`      one sequence, or several                             no
        `r[index]`, `r[mask]` sequences by `[M]` integers or `[B]` booleans        no
        `r[:, a:b:step]`      that part of each sequence; the bounds are static    yes
        `r[:, i]`             `[B, ...]`; a missing item reads out of range        yes
        `r[keep]`             the slots where a bool `Ragged` is true              yes
        `r[positions]`        `gather(r, positions)`, for an integer `Ragged`      yes
        `r[..., j]`           a feature of each slot                               yes
        ===================== ==================================================== =========

        Example:
            >>> r = js.from_list([[1, -2, 3], [4]])
            >>> r[:, 1:].tolist(), r[r > 0].tolist(), r[:, -1].tolist()
            ([[-2, 3], []], [[1, 3], [4]], [3, 4])
        """
        return methods.getitem(self, index)

    def __iter__(self) -> Iterator[V]:
        values, levels = unpack(self, "r")
        offsets = host_indexing.offsets_on_host(levels[0], "Iteration", "Use scan or map.").tolist()
        parts = (slice(*ends) for ends in itertools.pairwise(offsets))
        return (cast(V, nest(*host_indexing.select(values, levels[1:], part))) for part in parts)

    def __repr__(self) -> str:
        return display.as_text(self.flat_values, self.levels)

    def _repr_html_(self) -> str:
        return display.as_html(self.flat_values, self.levels)

    def __reduce__(self) -> tuple[Any, ...]:
        return Ragged.unchecked, (self.values, self.offsets)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"A Ragged is immutable, so {name} cannot be set. Use with_values.")

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise TypeError(
            "A Ragged is immutable. For a changed copy use js.where(condition, new, r), "
            "js.update_slice or js.spread."
        )

    def __contains__(self, value: Any) -> NoReturn:
        raise TypeError("For `x in r` write (r == x).any(), or for each sequence js.any(r == x).")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"A Ragged is immutable, so {name} cannot be deleted.")

    def __bool__(self) -> NoReturn:
        raise TypeError("A Ragged has no truth value. Use r.any(), r.all() or len(r).")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "A Ragged is not an array. For all its elements, without the tail, use r.ravel(); for "
            "the sequences, js.to_list(r) or js.to_padded(r); for a function of each element, "
            "r.map(f)."
        )

    @profiled("Ragged.ufunc")
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return methods.ufunc(ufunc, method, *inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if not builtins.all(issubclass(kind, Ragged | np.ndarray | Array) for kind in types):
            return NotImplemented
        return methods.function(function, *args, **options)

    if not TYPE_CHECKING:  # Or a type checker would accept any name.

        def __getattr__(self, name):
            if name.startswith("_") or hasattr(Ragged, name):
                return object.__getattribute__(self, name)  # It raises the true error again.
            return methods.missing_attribute(name)

    __hash__ = None  # type: ignore[assignment]  # `object` declares a method.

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
    __eq__, __ne__ = _binary(operator.eq), _binary(operator.ne)  # type: ignore[assignment]  # Not bool.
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


def nest(values: Any, levels: Levels) -> Ragged[Any]:
    """Wraps `values` in one `Ragged` for each of `levels`, outermost first."""
    for offsets in reversed(levels):
        values = Ragged.unchecked(values, offsets)
    return cast(Ragged[Any], values)


def nest_each(tree: PyTree, levels: Levels) -> PyTree:
    """`nest` for every leaf."""
    return jax.tree.map(lambda x: nest(x, levels), tree)


def is_batch(x: Any) -> bool:
    """For `is_leaf`."""
    return isinstance(x, Ragged)


def sizes_of(x: Array | Ragged[Any]) -> tuple[int, ...]:
    """The length of an array, or B and the capacity of each level."""
    return (len(x.offsets) - 1, *sizes_of(x.values)) if isinstance(x, Ragged) else (len(x),)


def repack(values: Array, levels: Levels) -> Ragged[Any]:
    """`nest` for what has been checked, as an argument of an op, which then need not check it."""
    r = nest(values, levels)
    if levels:
        object.__setattr__(r, "_unpacked", (values, tuple(levels)))
    return r


def offsets_only(levels: Levels, capacity: int) -> Ragged[Any]:
    """A batch whose values have no features, for an op that reads none."""
    return repack(cast(Array, np.empty((capacity, 0), bool)), levels)


def as_values(values: Any) -> Array | Ragged[Any]:
    """Checks what a constructor was given as `values`."""
    if isinstance(values, Ragged):
        checks.check_levels(len(unpack(values, "values")[1]) + 1, "The depth with these values")
        return values
    array = coerce.as_array(values, "values")
    if array.ndim == 0:
        raise ValueError("values must have shape [N, ...], got a scalar.")
    return coerce.on_device(array)


def unpack(r: Any, name: str, *, validate: bool = True) -> tuple[Array, tuple[Array, ...]]:
    """Checks the argument called `name`, and returns its flat values and levels of offsets.

    NumPy values are not copied, which an op does.
    """
    if not isinstance(r, Ragged):
        raise TypeError(
            f"{name} must be a Ragged, got {checks.describe(r)}. "
            "Build one with from_list, from_lengths or from_padded."
        )
    result: tuple[Array, tuple[Array, ...]] | None = getattr(r, "_unpacked", None)
    if result:
        return result
    level_checks.refuse_stacked(r.offsets, name)
    if isinstance(r.values, Ragged):
        values, inner = unpack(r.values, f"{name}.values", validate=validate)
    else:
        values, inner = coerce.as_array(r.values, f"{name}.values", copy=False), ()
    offsets = level_checks.as_level(r.offsets, values, name)
    host = checks.concrete(offsets) if validate else None
    if host is not None:
        level_checks.validate(host, len(r.values), f"{name}.offsets")
    result = values, (offsets, *inner)
    leaves = r.flat_values, *r.levels
    if validate and all(isinstance(x, Array) and not isinstance(x, Tracer) for x in leaves):
        object.__setattr__(r, "_unpacked", result)  # These leaves can never change.
    return result


def unpack_together(
    rs: Sequence[Any], names: Sequence[str]
) -> tuple[list[Array], tuple[Array, ...]]:
    """Like `unpack`, for arguments that must have equal offsets."""
    first, levels = unpack(rs[0], names[0])
    values = [first]
    for r, name in zip(rs[1:], names[1:], strict=True):
        more, other_levels = unpack(r, name)
        levels = level_checks.common_levels(
            levels, other_levels, (len(first), len(more)), f"{names[0]} and {name}"
        )
        values.append(more)
    return values, levels
