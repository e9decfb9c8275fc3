"""The decorator that makes an op of a kernel. `docs/contributing.md` has two examples."""

import functools
from collections.abc import Callable
from typing import Any, overload

import jax
import jax.numpy as jnp
from jax import Array

from jaxseq._base import coerce, dtypes
from jaxseq._base.indexing import where_rows
from jaxseq._core import bucketing, roles, unpacking
from jaxseq._core.operands import checked
from jaxseq._core.ragged import Ragged, is_batch, nest, nest_each, repack, unpack
from jaxseq._core.roles import Role
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.offsets.offset_math import Levels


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


def _raise_if_out_of_memory(results: Any) -> None:
    """On a CPU a failed allocation shows only later, and then `np.asarray` aborts Python."""
    for y in jax.tree.leaves(results):
        if y.size >= 2**24 and coerce.is_on_host(y):
            y.block_until_ready()


class Op:
    """A compiled kernel, which takes what users pass. See `op`."""

    def __init__(
        self,
        kernel: Callable[..., Any],
        cost: bucketing.Cost | None,
        sizes: Callable[..., Any] | None,
        moves: bool,
        in_place: bool,
    ) -> None:
        self.kernel, self.signature = kernel, roles.declared(kernel)
        self.cost, self.moves, self.in_place = cost, moves, in_place
        if cost is not None and Role.ROWS in self.signature.results and sizes is None:
            raise TypeError(f"{kernel.__name__} needs sizes= to trim a result that has Rows.")

        def run(operands: list[Any], options: tuple[tuple[str, Any], ...]) -> list[Any]:
            return self._run(operands, dict(options))

        run.__name__ = kernel.__name__.lstrip("_")
        self._exact = jax.jit(run, static_argnums=1)
        self._padded = (
            None if cost is None else bucketing.Bucketed(run, self.signature, cost, sizes)
        )

    def __call__(self, *args: Any, **options: Any) -> Any:
        """Arguments are positional, and options keywords."""
        if self.moves and self.signature.first == 0 and not is_batch(args[0]):

            def on_leaf(r: Any, name: str) -> Any:
                return self(repack(*unpack(r, name)), *args[1:], **options)

            return unpacking.each_batch(on_leaf, args[0], next(iter(self.signature.arguments)))
        operands = checked(self.signature.arguments, args)
        # These are for debugging the user's code. To them an op is a primitive, and stays cached.
        with jax.disable_jit(False), jax.check_tracer_leaks(False):
            results = self._padded(operands, options) if self._padded else None
            if results is None:
                results = self._exact(coerce.explicitly_moved(operands), tuple(options.items()))
                _raise_if_out_of_memory(results)
        for i, role in enumerate(self.signature.results):
            if role is Role.SLOTS:  # Outside jit, so that concrete offsets stay concrete.
                results[i] = nest_each(results[i], self.signature.first_batch(operands).levels)
        return tuple(results) if self.signature.returns_tuple else results[0]

    def _run(self, operands: list[Any], options: dict[str, Any]) -> list[Any]:
        """The traced part: the kernel on the innermost level, and the validity of its results."""
        first, args = self.signature.first_batch(operands), list(operands)
        for i, role in enumerate(self.signature.arguments.values()):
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
        pairs = zip(operands, self.signature.arguments.values(), strict=True)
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


@overload
def op(kernel: Callable[..., Any], /) -> Op: ...
@overload
def op(
    *,
    cost: bucketing.Cost | None = None,
    sizes: Callable[..., Any] | None = None,
    moves: bool = False,
    in_place: bool = False,
) -> Callable[[Callable[..., Any]], Op]: ...
def op(
    kernel: Callable[..., Any] | None = None,
    /,
    *,
    cost: bucketing.Cost | None = None,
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
            `Resized` result, by default N, or for `Rows` the leading sizes of an array, or
            B and the capacities of a batch.
        moves: The op only moves rows. So it keeps weak types, and takes a pytree of batches for its
            first argument.
        in_place: The result overwrites an argument, so no pass over it may mark missing values.
    """
    if kernel is None:
        return lambda kernel: Op(kernel, cost, sizes, moves, in_place)
    return Op(kernel, cost, sizes, moves, in_place)
