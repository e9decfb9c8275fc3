"""An optimizer's step on some rows of a large table."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxseq._base import checks, coerce, dtypes
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import pad_rows
from jaxseq._base.jaxprs import callables
from jaxseq._base.tracing.transforms import PyTree, Tree, check_replicated, jit
from jaxseq._core.op import op
from jaxseq._core.roles import Shared
from jaxseq._kernels.embedding import table_rows
from jaxseq._ops.embedding import sparse_optimizers

State = TypeVar("State")


class Optimizer(Protocol):
    """What `update_rows` needs of an optax transformation."""

    @property
    def update(self) -> Callable[..., tuple[Any, Any]]: ...


_coalesce = jit("size")(table_rows.coalesce)
_zero_after_read = jit("axis_name")(table_rows.zero_after_read)
_read = jit("axis_name")(table_rows.read)
_write = jit("axis_name")(table_rows.write)
_add = jit("axis_name")(table_rows.add)


@op
def _update_rows(program: Shared[callables.TracedFunction], args: Shared[Any]) -> Shared[Any]:
    return program(*args)


def _has_rows(leaf: Array, tables: list[Array]) -> bool:
    """A random key `[2]` has none, whatever the size of the table."""
    is_key = leaf.shape == (2,) and leaf.dtype == jnp.uint32
    return leaf.shape[:1] == tables[0].shape[:1] and not is_key


def _is_statistic(leaf: Array) -> bool:
    return leaf.ndim > 0 and dtypes.is_inexact(leaf.dtype)


def _refuse(path: Any, leaf: Array) -> ValueError:
    return ValueError(
        f"state{jax.tree_util.keystr(path)} has shape {leaf.shape} and cannot be split by the rows "
        f"of the table, as with Adafactor's column statistics, or was made for another table. Use "
        "an optimizer whose state has a row for each row, or update the table densely."
    )


def _step(
    optimizer: Optimizer, axis_name: Hashable, table: Any, state: Any, rows: Array, grads: Any
) -> Any:
    tables = jax.tree.leaves(table)
    size = table_rows.count_rows(len(tables[0]), axis_name)
    looked_up = rows
    rows, grads = _coalesce(rows, grads, size)
    if len(rows) == len(tables[0]) and any(len(rows) in x.shape[1:] for x in tables):
        # With one more row, state for each column cannot pass as state for each row.
        rows = pad_rows(rows, after=1, value=size)
        grads = jax.tree.map(lambda x: pad_rows(x, after=1), grads)

    def read(x: Array) -> Array:
        return _read(x, rows, axis_name) if _has_rows(x, tables) else x

    params, row_state = jax.tree.map(read, (table, state))
    try:
        updates, new_row_state = optimizer.update(grads, row_state, params)
    except (TypeError, ValueError) as error:
        for path, leaf in jax.tree.leaves_with_path(state):
            if _is_statistic(leaf) and leaf.shape not in [x.shape for x in tables]:
                raise _refuse(path, leaf) from error
        raise

    def write(path: Any, full: Array, old: Array, new: Array, at: Array = rows) -> Array:
        if not _has_rows(full, tables):
            if _is_statistic(full) and new is not old:
                raise _refuse(path, full)
            return new
        if new.shape != old.shape:
            raise _refuse(path, full)
        return _write(full, at, new.astype(full.dtype), axis_name)

    def apply_update(path: Any, full: Array, old: Array, step: Array | None) -> Array:
        if step is None:
            return full
        at = rows + _zero_after_read(full, looked_up, axis_name)
        is_like = jnp.shape(step) == old.shape and jnp.result_type(step) == old.dtype
        if is_like and not dtypes.is_half(old.dtype):  # Half is slow to add in place.
            return _add(full, at, step, axis_name)
        with jax.numpy_dtype_promotion("standard"):
            return write(path, full, old, old + step, at)

    new_state = jax.tree.map_with_path(write, state, row_state, new_row_state)
    has_rows = [_has_rows(x, tables) for x in jax.tree.leaves((table, state, table))]
    sparse_optimizers.check(optimizer.update, (grads, row_state, params), has_rows, size)
    return jax.tree.map_with_path(apply_update, table, params, updates), new_state


def _as_arrays(tree: PyTree, name: str) -> PyTree:
    return jax.tree.map(lambda x: coerce.as_array(x, name), tree)


def _check_shapes(table: PyTree, grads: PyTree, count: int) -> int:
    """Returns the number of rows."""
    shapes = [x.shape for x in jax.tree.leaves(table)]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        raise ValueError(f"table must be [V, ...], or a pytree of those with one V; got {shapes}.")
    wanted, got = [(count, *x[1:]) for x in shapes], [x.shape for x in jax.tree.leaves(grads)]
    if wanted != got or len({*map(jax.tree.structure, (table, grads))}) > 1:
        raise ValueError(
            f"grads must be like the table at its {count} rows, {wanted}; got {got}. Differentiate "
            "with respect to gather(table, rows, fill=0), and not the table."
        )
    for x in jax.tree.leaves((table, grads)):
        if not dtypes.is_inexact(x.dtype):
            raise TypeError(f"table and grads must hold floats, got dtype {x.dtype}.")
    return int(shapes[0][0])


def update_rows(
    optimizer: Optimizer,
    table: Tree,
    state: State,
    rows: Values,
    grads: PyTree,
    *,
    axis_name: Hashable = None,
) -> tuple[Tree, State]:
    """Takes one step of an optax optimizer on some rows. The others and their state are unchanged.

    Under `jit`, with the table and state donated, a step costs the same however large the table.
    The optimizer sees only these rows, so momentum and weight decay are lazy, as in torch's
    `SparseAdam`. One that needs the other rows, such as LAMB or `MultiSteps`, is refused.

    Args:
        optimizer: An optax transformation, or an object with such an `update`.
        table: `[V, ...]`, or a pytree of tables that share their rows.
        state: From `optimizer.init(table)`. Leaves `[V, ...]` are read and written at `rows`, and
            others such as the step count pass whole. Statistics for each column are refused.
        rows: `[M]`, as from `unique_ids`. V marks padding. A row that occurs twice takes one
            step with the summed gradient, and a traced one out of range is dropped.
        grads: `[M, ...]`: the gradient with respect to `gather(table, rows, fill=0)`.
        axis_name: Under `shard_map`, the mesh axis over which the table and state are sharded by
            rows. `rows` count in the whole table; they and `grads` are the same on all devices.

    Returns:
        The new table and state.

    Example:
        >>> import optax
        >>> table, optimizer = jnp.ones((4, 1)), optax.sgd(0.5)
        >>> state = optimizer.init(table)
        >>> table, state = js.update_rows(optimizer, table, state, [2, 4], [[1.0], [0.0]])
        >>> table.ravel().tolist()
        [1.0, 1.0, 0.5, 1.0]
    """
    if not callable(getattr(optimizer, "update", None)):
        raise TypeError(
            f"optimizer must be an optax transformation, such as optax.adam(1e-3); got "
            f"{checks.describe(optimizer)}."
        )
    table, state = _as_arrays(table, "table"), _as_arrays(state, "state")
    grads = (
        coerce.as_array(grads, "grads") if hasattr(table, "dtype") else _as_arrays(grads, "grads")
    )
    index = coerce.as_indices(rows, "rows", ndim=1)
    size = table_rows.count_rows(_check_shapes(table, grads, len(index)), axis_name)
    checks.check_range(index, size + 1, "rows", f"The table has {size}, and {size} marks padding.")
    check_replicated(index, axis_name, "rows", "Pass the axis_name to unique_ids too.")
    check_replicated(grads, axis_name, "grads", "Add them up with lax.psum.")
    args = table, state, index, grads
    program = callables.trace_function(functools.partial(_step, optimizer, axis_name), args)
    return _update_rows(program, args)
