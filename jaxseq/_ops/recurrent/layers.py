"""GRU and LSTM layers over whole sequences, alone or stacked."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxseq._base import checks, coerce
from jaxseq._base.coerce import Values
from jaxseq._base.indexing import batched_like, from_blocks, iota, where_rows
from jaxseq._base.tracing.transforms import custom_jvp, jvp_of_perturbed, vary_like
from jaxseq._core import unpacking
from jaxseq._core.op import op
from jaxseq._core.ragged import Ragged
from jaxseq._core.roles import PerSlot, Shared
from jaxseq._kernels.offsets import offset_math, validity
from jaxseq._kernels.recurrence import derivatives
from jaxseq._kernels.recurrence.cells import trace_cell
from jaxseq._ops.recurrent import cells
from jaxseq._ops.recurrent.cells import State
from jaxseq._ops.recurrent.params import CellParams, GRUParams, Layer, LSTMParams, as_params

Stack = Sequence[Sequence[CellParams]]
"""For each layer, the params of its directions."""
StackState = Array | tuple[Array, Array]
"""`h` for a stack of GRUs, and `(h, c)` for one of LSTMs."""


@custom_jvp
def _project(kernel: Array, x: Array, used: Array, *, precision: Any) -> Array:
    """The input projection of every gate. The loop never reads the tail, so it is left as it is."""
    # `vmap` has to batch this just as it batches the derivative rule.
    return jnp.dot(batched_like(x, used), kernel, precision=precision)


def _project_jvp(primals: Any, tangents: Any, *, precision: Any) -> tuple[Array, Array]:
    def masked(kernel: Array, x: Array) -> Array:
        return jnp.dot(where_rows(primals[2], x), kernel, precision=precision)

    return masked(*primals[:2]), jvp_of_perturbed(masked, primals[:2], tangents[:2])


_project.defjvp(_project_jvp, symbolic_zeros=True)


def _direction(
    params: CellParams, init: State, x: Array, offsets: Array, reverse: bool, precision: Any
) -> tuple[State, Array]:
    # Weights that vary as the batch does can have their gradient stopped on a shard that is empty.
    params = vary_like(params, init, x, offsets)
    used = offset_math.in_use(offsets, len(x))
    projected = _project(params.input_kernel, x, used, precision=precision)
    step = functools.partial(cells.step, params, precision)
    cell, init, projected = trace_cell(step, init, projected, offsets)
    # Only for their types: XLA drops them.
    residuals = tuple(projected[:, : x.shape[0]] for x in cell.out_types[1])
    step_from_residuals = functools.partial(
        cells.step_from_residuals, params, params.recurrent_kernel.T, precision
    )
    recompute = trace_cell(step_from_residuals, init, (projected, residuals), offsets)[0]
    final, states = derivatives.run(cell, init, projected, offsets, reverse, recompute)
    return tuple(validity.mark_unreadable(part, offsets, len(x)) for part in final), states[0]


@op
def _run(
    r: Ragged,
    stack: Shared[Stack],
    state: Shared[State | None],
    *,
    reverse: bool,
    stacked: bool,
    precision: Any,
) -> tuple[Shared[State], PerSlot[Array]]:
    """Runs all layers. In a stack, the sequences are on the state's second axis."""
    dtype, (stack, state, x) = cells.in_working_dtype(stack, state, r.values)
    offsets = r.offsets
    finals: list[State] = []
    for layer in stack:
        outputs = []
        for backward, params in enumerate(layer):
            if state is None:
                zeros = jnp.zeros((len(offsets) - 1, params.hidden_size), x.dtype)
                init: State = (zeros,) if isinstance(params, GRUParams) else (zeros, zeros)
            else:
                init = tuple(part[len(finals)] for part in state) if stacked else state
            final, output = _direction(
                params, init, x, offsets, reverse or bool(backward), precision
            )
            finals.append(final)
            outputs.append(output)
        x = jnp.concatenate(outputs, axis=1)
    final = tuple(map(jnp.stack, zip(*finals, strict=True))) if stacked else finals[0]
    return cast(tuple[State, Array], jax.tree.map(lambda y: y.astype(dtype), (final, x)))


@op
def _run_dense(
    x: Shared[Array], stack: Shared[Stack], state: Shared[State | None], *, options: Any
) -> Shared[tuple[State, Array]]:
    r = Ragged.unchecked(from_blocks(x), iota(len(x) + 1) * x.shape[1])
    final, outputs = _run.kernel(r, stack, state, **dict(options))
    return final, outputs.reshape(*x.shape[:2], outputs.shape[1])


def _checked_run(
    stack: Stack, x: Any, state: Any, name: str, reverse: bool, precision: Any
) -> tuple[Any, Ragged | Array]:
    params, stacked = stack[0][0], name == "rnn"
    if isinstance(x, Ragged):
        values, batch, ndim = unpacking.unpack_flat(x, "x", name)[0], len(x), 2
    else:
        if isinstance(x, jax.Array | np.ndarray) and x.ndim == 3:
            checks.check_size(x.shape[0] * x.shape[1], "B * T")
        values, ndim = coerce.as_array(x, "x"), 3
        batch = len(values) if values.ndim else 0
    if values.ndim != ndim:
        raise ValueError(
            f"x must be a Ragged with values [N, I] or a dense [B, T, I], got shape {values.shape}."
        )
    cells.check_input(params, values.shape)
    if state is not None:
        state = cells.as_state(params, state, "state")
        shape = (sum(map(len, stack)),) * stacked + (batch, params.hidden_size)
        if any(part.shape != shape for part in state):
            axes = "[layers * directions, B, H]" if stacked else "[B, H]"
            got = " and ".join(str(part.shape) for part in state)
            raise ValueError(f"state must have shape {axes}, here {shape}; got {got}.")
    options = {"reverse": bool(reverse), "stacked": stacked, "precision": precision}
    if isinstance(x, Ragged):
        final, outputs = _run(x, stack, state, **options)
    else:
        final, outputs = _run_dense(values, stack, state, options=tuple(options.items()))
    return final[0] if isinstance(params, GRUParams) else final, outputs


@overload
def gru(
    params: GRUParams,
    x: Ragged,
    *,
    state: Values | None = None,
    reverse: bool = False,
    precision: lax.PrecisionLike = None,
) -> tuple[Array, Ragged]: ...
@overload
def gru(
    params: GRUParams,
    x: Values,
    *,
    state: Values | None = None,
    reverse: bool = False,
    precision: lax.PrecisionLike = None,
) -> tuple[Array, Array]: ...
def gru(
    params: GRUParams,
    x: Ragged | Values,
    *,
    state: Values | None = None,
    reverse: bool = False,
    precision: lax.PrecisionLike = None,
) -> tuple[Array, Ragged | Array]:
    """Runs a GRU along every sequence. Half precision is computed in float32.

    Args:
        params: The weights.
        x: A `Ragged` with values `[N, I]`, or a dense `[B, T, I]`.
        state: The initial state, `[B, H]`; zeros by default. An empty sequence returns it.
        reverse: Start at each sequence's own end. Outputs still line up with inputs.
        precision: Of the matrix products.

    Returns:
        The final state `[B, H]`, and the state after each element: `x` with H features.

    Example:
        >>> params = js.GRUParams.init(jax.random.key(0), 3, 4)
        >>> state, outputs = js.gru(params, js.from_lengths(jnp.ones((7, 3)), [5, 2]))
        >>> state.shape, outputs.values.shape
        ((2, 4), (7, 4))
    """
    return _checked_run(
        [[as_params(params, GRUParams, "params")]], x, state, "gru", reverse, precision
    )


@overload
def lstm(
    params: LSTMParams,
    x: Ragged,
    *,
    state: tuple[Values, Values] | None = None,
    reverse: bool = False,
    precision: lax.PrecisionLike = None,
) -> tuple[tuple[Array, Array], Ragged]: ...
@overload
def lstm(
    params: LSTMParams,
    x: Values,
    *,
    state: tuple[Values, Values] | None = None,
    reverse: bool = False,
    precision: lax.PrecisionLike = None,
) -> tuple[tuple[Array, Array], Array]: ...
def lstm(
    params: LSTMParams,
    x: Ragged | Values,
    *,
    state: tuple[Values, Values] | None = None,
    reverse: bool = False,
    precision: lax.PrecisionLike = None,
) -> tuple[tuple[Array, Array], Ragged | Array]:
    """Runs an LSTM along every sequence: as `gru`, with a state `(h, c)` of two `[B, H]` arrays.

    Example:
        >>> params = js.LSTMParams.init(jax.random.key(0), 3, 4)
        >>> (h, c), outputs = js.lstm(params, js.from_lengths(jnp.ones((7, 3)), [5, 2]))
        >>> c.shape, outputs.values.shape
        ((2, 4), (7, 4))
    """
    return _checked_run(
        [[as_params(params, LSTMParams, "params")]], x, state, "lstm", reverse, precision
    )


def _as_stack(layers: Any) -> Stack:
    if not isinstance(layers, list | tuple):
        raise TypeError(
            f"layers must be a list of params or of pairs, got {checks.describe(layers)}."
        )
    if not layers:
        raise ValueError("layers must hold at least one layer, got none.")
    stack = []
    for i, layer in enumerate(layers):
        if isinstance(layer, list | tuple) and len(layer) != 2:
            raise ValueError(
                f"layers[{i}] must be a pair (forward, backward), got {len(layer)} items."
            )
        stack.append(list(layer) if isinstance(layer, list | tuple) else [layer])
        first = stack[0][0]
        cls = LSTMParams if isinstance(first, LSTMParams) else GRUParams
        stack[i] = [as_params(params, cls, f"layers[{i}]") for params in stack[i]]
        for params in stack[i]:
            sizes = (
                (len(stack[i - 1]) * first.hidden_size if i else first.input_size),
                first.hidden_size,
            )
            if (params.input_size, params.hidden_size) != sizes:
                raise ValueError(
                    f"layers[{i}] must have input size {sizes[0]} and hidden size {sizes[1]} "
                    f"to fit the stack, got {params.input_size} and {params.hidden_size}."
                )
    return stack


@overload
def rnn(
    layers: Sequence[Layer],
    x: Ragged,
    *,
    state: Values | None = None,
    precision: lax.PrecisionLike = None,
) -> tuple[StackState, Ragged]: ...
@overload
def rnn(
    layers: Sequence[Layer],
    x: Values,
    *,
    state: Values | None = None,
    precision: lax.PrecisionLike = None,
) -> tuple[StackState, Array]: ...
def rnn(
    layers: Sequence[Layer],
    x: Ragged | Values,
    *,
    state: Values | None = None,
    precision: lax.PrecisionLike = None,
) -> tuple[StackState, Ragged | Array]:
    """Runs stacked, possibly bidirectional layers, as `torch.nn.GRU` and `torch.nn.LSTM` do.

    Args:
        layers: Params objects or `(forward, backward)` pairs, of one cell type and H.
        x: A `Ragged` with values `[N, I]`, or a dense `[B, T, I]`.
        state: `[layers * directions, B, H]`, or for LSTMs a pair `(h, c)` of those.
        precision: Of the matrix products.

    Returns:
        The final state, laid out as `state`, and the last layer's outputs, with the features of
        its directions concatenated.

    Example:
        >>> pair = [js.GRUParams.init(key, 3, 4) for key in jax.random.split(jax.random.key(0))]
        >>> state, outputs = js.rnn([pair], js.from_lengths(jnp.ones((7, 3)), [5, 1, 1]))
        >>> state.shape, outputs.values.shape
        ((2, 3, 4), (7, 8))
    """
    return _checked_run(_as_stack(layers), x, state, "rnn", False, precision)
