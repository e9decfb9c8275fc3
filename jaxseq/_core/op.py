"""The decorator that makes an op of a kernel. `docs/contributing.md` has two examples."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxseq._base import coerce, dtypes
from jaxseq._base.indexing import where_rows
from jaxseq._base.jaxprs import resize
from jaxseq._base.tracing.transforms import PyTree
from jaxseq._core import bucketing, roles, unpacking
from jaxseq._core import levels as level_checks
from jaxseq._core.ragged import Ragged, is_batch, nest, nest_each, sizes_of, unpack
from jaxseq._core.roles import Role
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.offsets.offset_math import Levels

_Options = tuple[tuple[str, Any], ...]
# Up to this many elements, optimizing the machine code takes far longer than running it.
_MAX_UNOPTIMIZED, _UNOPTIMIZED = 2**12, {"xla_backend_optimization_level": 0}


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


def _whole(x: Any, name: str, required: bool = False) -> Any:
    if not isinstance(x, Ragged) and not required:
        return x
    values, levels = unpack(x, name)
    return nest(_own(values), levels)


def _each_leaf(fn: Callable[[Any, str], Any], tree: PyTree, name: str) -> PyTree:
    if isinstance(tree, Ragged | Array | np.ndarray):
        return fn(tree, name)
    return jax.tree.map(lambda x: fn(x, name), tree, is_leaf=unpacking.is_array_or_batch)


def _per_sequence_argument(x: Array, levels: Levels) -> Array:
    x = x if x.ndim else jnp.broadcast_to(x, len(levels[-1]) - 1)
    return x if len(levels) == 1 else where_rows(offset_math.innermost_in_use(levels), x)


def _per_sequence_result(y: Array, first: Ragged[Any]) -> Any:
    *outer, inner = first.levels
    capacity = len(first.flat_values)
    if not outer:
        return validity.mark_unreadable(y, inner, capacity)
    y = where_rows(offset_math.innermost_in_use(first.levels), y)
    bad_batch = ~validity.is_valid(inner, capacity)
    outer[-1] = validity.invalidate(outer[-1], len(y), bad_batch=bad_batch)
    return nest(validity.mark_unreadable(y, inner, capacity), outer)


class Op:
    """A compiled kernel, which takes what users pass. See `op`."""

    def __init__(
        self,
        kernel: Callable[..., Any],
        cost: float | Callable[..., float] | None,
        sizes: Callable[..., Any] | None,
        moves: bool,
        in_place: bool,
    ) -> None:
        self.kernel, self.signature = kernel, roles.declared(kernel)
        self.cost, self.sizes, self.moves, self.in_place = cost, sizes, moves, in_place
        self.roles = list(self.signature.arguments.values())
        self.first = self.roles.index(Role.BATCH) if Role.BATCH in self.roles else None
        if cost is not None and Role.ROWS in self.signature.results and sizes is None:
            raise TypeError(f"{kernel.__name__} needs sizes= to trim a result that has Rows.")

        def exact(operands: list[Any], options: _Options) -> list[Any]:
            return self._run(operands, dict(options))

        def padded(operands: list[Any], options: _Options, counts: dict[str, Any]) -> list[Any]:
            with validity.checked_on_host(True):  # A fifth less to compile.
                return self._run(operands, dict(options) | counts)

        exact.__name__ = padded.__name__ = kernel.__name__.lstrip("_")
        self._exact = jax.jit(exact, static_argnums=1)
        self._padded = jax.jit(padded, static_argnums=1)
        self._unoptimized = jax.jit(padded, static_argnums=1, compiler_options=_UNOPTIMIZED)

    def __call__(self, *args: Any, **options: Any) -> Any:
        """Arguments are positional, and options keywords."""
        if self.moves and self.first == 0 and not is_batch(args[0]):
            name = next(iter(self.signature.arguments))
            return unpacking.each_batch(
                lambda r, name: self(_whole(r, name, required=True), *args[1:], **options),
                args[0],
                name,
            )
        operands = self._checked(args)
        with jax.disable_jit(False):  # An op is compiled even then, as a primitive is.
            results = self._call_padded(operands, options) or self._exact(
                coerce.explicitly_moved(operands), tuple(options.items())
            )
        for i, role in enumerate(self.signature.results):
            if role is Role.SLOTS:  # Outside jit, so that concrete offsets stay concrete.
                results[i] = nest_each(results[i], self._first(operands).levels)
        return tuple(results) if self.signature.returns_tuple else results[0]

    def _first(self, operands: Sequence[Any]) -> Any:
        return None if self.first is None else operands[self.first]

    def _checked(self, args: Sequence[Any]) -> list[Any]:
        """The arguments as arrays and batches. The first batch is invalid wherever another is."""
        operands, batches = list(args), dict[int, _Batch]()
        pairs = list(zip(self.signature.arguments.items(), args, strict=True))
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

    def _run(self, operands: list[Any], options: dict[str, Any]) -> list[Any]:
        """The traced part: the kernel on the innermost level, and the validity of its results."""
        first, args = self._first(operands), list(operands)
        for i, role in enumerate(self.roles):
            if role is Role.BATCH:
                args[i] = nest(args[i].flat_values, [offset_math.innermost(args[i].levels)])
            elif role is Role.SEQUENCES:
                args[i] = jax.tree.map(lambda x: _per_sequence_argument(x, first.levels), args[i])
        result = self.kernel(*args, **options)
        results = result if self.signature.returns_tuple else [result]
        finish = functools.partial(self._finish, first, self._weak_dtypes(operands))
        return [
            jax.tree.map(functools.partial(finish, role), y, is_leaf=is_batch)
            for role, y in zip(self.signature.results, results, strict=True)
        ]

    def _weak_dtypes(self, operands: list[Any]) -> set[Any]:
        """The float dtypes whose every array is weakly typed, if the op only moves those."""
        pairs = zip(operands, self.roles, strict=True)
        data = jax.tree.leaves([x for x, role in pairs if self.moves and role is not Role.SHARED])
        weak = {x.dtype for x in data if dtypes.is_weak(x) and dtypes.is_inexact(x.dtype)}
        return weak - {x.dtype for x in data if not dtypes.is_weak(x)}

    def _finish(self, first: Any, weak_dtypes: set[Any], role: Role, y: Any) -> Any:
        """Gives one result the outer levels, and makes bad input visible in every part of it."""
        values = y.flat_values if is_batch(y) else y
        is_weak = values.dtype in weak_dtypes or dtypes.is_weak(values)
        if role is Role.SLOTS:
            y = validity.mark_slots(y, first.levels)
        elif role is Role.SEQUENCES:
            y = _per_sequence_result(y, first)
        elif is_batch(y):
            if role is Role.RESIZED:
                *outer, inner = first.levels
                inner = validity.inherit(y.offsets, len(values), inner, len(first.flat_values))
                levels = (*outer, inner)
            else:
                levels = validity.cascade(y.levels, len(values))
            y = nest(values if self.in_place else validity.mark_slots(values, levels), levels)
        if not is_weak:
            return y
        return nest(dtypes.weaken(y.flat_values), y.levels) if is_batch(y) else dtypes.weaken(y)

    def _call_padded(self, operands: list[Any], options: dict[str, Any]) -> list[Any] | None:
        """None unless the call is eager, and cheap even when it is padded."""
        if self.cost is None or not bucketing.is_possible(jax.tree.leaves(operands)):
            return None
        factor = 1 if callable(self.cost) else self.cost
        padder = bucketing.Padder(bucketing.BUDGET / factor)
        try:
            padded = [
                self._pad(padder, operands, *x) for x in zip(self.roles, operands, strict=True)
            ]
            static, counts = self._pad_options(options)
        except bucketing.Unpadded:
            return None
        leaves, tree = jax.tree.flatten((padded, counts))
        elements = padder.elements + _result_elements(
            self, tree, tuple(map(_type_of, leaves)), static
        )
        more = self.cost(*padded, **dict(static), **counts) if callable(self.cost) else 0
        if factor * elements + more > bucketing.BUDGET:
            return None
        padded, counts = coerce.explicitly_moved((padded, counts))
        compiled = self._unoptimized if max(elements, more) <= _MAX_UNOPTIMIZED else self._padded
        pairs = zip(self.signature.results, compiled(padded, static, counts), strict=True)
        return [
            y if role is Role.SHARED else bucketing.trim(y, self._sizes(role, operands, options))
            for role, y in pairs
        ]

    def _pad(self, padder: bucketing.Padder, operands: list[Any], role: Role, x: Any) -> Any:
        if role is Role.SHARED:
            return x
        if role is Role.FUNCTION:
            slots = len(self._first(operands).flat_values)
            if (resized := resize.with_rows(x, bucketing.bucket(slots))) is None:
                raise bucketing.Unpadded
            return resized
        if role is Role.SEQUENCES:  # A scalar must not reach the added sequences.
            batch = len(self._first(operands).levels[-1]) - 1
            x = jax.tree.map(lambda x: x if x.ndim else np.full(batch, np.asarray(x)), x)
        return padder.rows(x, fill=-(role is Role.INDICES), axes=1 + (role is Role.PADDED))

    def _pad_options(self, options: dict[str, Any]) -> tuple[_Options, dict[str, Any]]:
        static, counts = dict(options), {}
        for name, role in self.signature.options.items():
            if role is Role.SIZE:
                static[name] = jax.tree.map(bucketing.bucket, static[name])
            else:
                counts[name] = jax.tree.map(np.int32, static.pop(name))
        return tuple(static.items()), counts

    def _sizes(self, role: Role, operands: list[Any], options: dict[str, Any]) -> Any:
        """The true sizes of a result."""
        if role is Role.ROWS:
            return cast(Callable[..., Any], self.sizes)(*operands, **options)
        *outer, slots = sizes_of(self._first(operands))
        if role is Role.RESIZED:
            return (*outer, self.sizes(*operands, **options) if self.sizes else slots)
        return (slots,) if role is Role.SLOTS else tuple(outer)


def _type_of(x: Any) -> tuple[Any, ...]:
    """`jax.typeof` is slow for a NumPy array."""
    x = x if isinstance(x, np.ndarray) else jax.typeof(x)
    return x.shape, x.dtype, dtypes.is_weak(x)


@functools.lru_cache(maxsize=4096)
def _result_elements(op: Op, tree: Any, types: tuple[Any, ...], options: _Options) -> float:
    """Of a padded call. Compiling that reuses the trace."""
    padded, counts = tree.unflatten(jax.core.ShapedArray(*x) for x in types)
    results = jax.tree.leaves(op._padded.eval_shape(padded, options, counts))
    return sum(x.size if dtypes.is_numeric(x.dtype) else math.inf for x in results)


@overload
def op(kernel: Callable[..., Any], /) -> Op: ...
@overload
def op(
    *,
    cost: float | Callable[..., float] | None = None,
    sizes: Callable[..., Any] | None = None,
    moves: bool = False,
    in_place: bool = False,
) -> Callable[[Callable[..., Any]], Op]: ...
def op(
    kernel: Callable[..., Any] | None = None,
    /,
    *,
    cost: float | Callable[..., float] | None = None,
    sizes: Callable[..., Any] | None = None,
    moves: bool = False,
    in_place: bool = False,
) -> Any:
    """Compiles a kernel whose annotations say what each argument and result runs over.

    The kernel sees one level of each `Ragged` argument. The op takes batches of any depth, checks
    that the arguments fit together, and makes a result invalid wherever an input is. The other
    annotations are in `roles`. Keyword-only parameters are static options.

    Args:
        cost: Turns on shape bucketing, and so promises that more empty sequences and a longer tail
            change no value. It is the time for each element of the arguments and results, where a
            copy takes 1. Or it is a function of the kernel's arguments that gives all further work.
        sizes: For bucketing, a function of the kernel's arguments. It gives the capacity of a
            `Resized` result, by default N, or what `bucketing.trim` needs for `Rows`.
        moves: The op only moves rows. So it keeps weak types, and takes a pytree of batches for its
            first argument.
        in_place: The result overwrites an argument, so no pass over it may mark missing values.
    """
    if kernel is None:
        return lambda kernel: Op(kernel, cost, sizes, moves, in_place)
    return Op(kernel, cost, sizes, moves, in_place)
