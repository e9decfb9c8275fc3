"""The GRU and LSTM cells. A state is a tuple here: `(h,)` or `(h, c)`.

With input kernel W, recurrent kernel U, and biases left out:

    GRU     z = s(x Wz + h Uz)    r = s(x Wr + h Ur)
            n = tanh(x Wn + r * (h Un)), or without `reset_after` tanh(x Wn + (r * h) Un)
            h' = (1 - z) * n + z * h
    LSTM    i, f, g, o = split(x W + h U)
            c' = s(f) * c + s(i) * tanh(g)    h' = s(o) * tanh(c')

`s` is the gate activation, by default the sigmoid.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import checks, coerce, dtypes
from jaxseq._base.coerce import Values
from jaxseq._base.tracing.transforms import custom_jvp, jvp_of_perturbed
from jaxseq._core.op import op
from jaxseq._core.roles import Shared
from jaxseq._ops.recurrent.params import CellParams, GRUParams, LSTMParams, as_params

State = tuple[Array, ...]
Multiply = Callable[[Array, slice], Array]
"""Multiplies by some columns of the recurrent kernel."""


def _add_bias(x: Array, bias: Array | None) -> Array:
    return x if bias is None else x + jnp.broadcast_to(bias, x.shape)


def _gru_step(params: GRUParams, h: Array, projected: Array, multiply: Multiply) -> State:
    size, bias = params.hidden_size, params.recurrent_bias

    def recurrent_gates(h: Array, first: int, last: int) -> list[Array]:
        columns = slice(first * size, last * size)
        total = _add_bias(multiply(h, columns), None if bias is None else bias[columns])
        return jnp.split(total, last - first, -1)

    xz, xr, xn = jnp.split(projected, 3, -1)
    hz, hr, *hn = recurrent_gates(h, 0, 3 if params.reset_after else 2)
    z, r = params.gate_activation(xz + hz), params.gate_activation(xr + hr)
    reset = r * hn[0] if params.reset_after else recurrent_gates(r * h, 2, 3)[0]
    return ((1 - z) * params.activation(xn + reset) + z * h,)


def _lstm_step(
    params: CellParams, h: Array, c: Array, projected: Array, multiply: Multiply
) -> State:
    recurrent = _add_bias(multiply(h, slice(None)), params.recurrent_bias)
    i, f, g, o = jnp.split(projected + recurrent, 4, -1)
    c = params.gate_activation(f) * c + params.gate_activation(i) * params.activation(g)
    return params.gate_activation(o) * params.activation(c), c


def _step(params: CellParams, state: State, projected: Array, multiply: Multiply) -> State:
    projected = _add_bias(projected, params.input_bias)  # Here it costs no pass of its own.
    if isinstance(params, GRUParams):
        return _gru_step(params, state[0], projected, multiply)
    return _lstm_step(params, state[0], state[1], projected, multiply)


def step(params: CellParams, precision: Any, state: State, projected: Array) -> tuple[State, State]:
    """Returns the new state, and the products with the recurrent kernel that led to it."""
    products = []

    def multiply(h: Array, columns: slice) -> Array:
        products.append(jnp.dot(h, params.recurrent_kernel[:, columns], precision=precision))
        return products[-1]

    return _step(params, state, projected, multiply), tuple(products)


@custom_jvp
def _saved_product(product: Array, h: Array, transposed: Array, *, precision: Any) -> Array:
    """Returns the saved `product`, with the derivative of `h @ transposed.T`."""
    return product


def _saved_product_jvp(primals: Any, tangents: Any, *, precision: Any) -> tuple[Array, Array]:
    multiply = functools.partial(jnp.inner, precision=precision)
    dot = jvp_of_perturbed(multiply, primals[1:], tangents[1:])
    return _saved_product(*primals, precision=precision), dot


_saved_product.defjvp(_saved_product_jvp, symbolic_zeros=True)


def step_from_residuals(
    params: CellParams, transposed: Array, precision: Any, state: State, inputs: Any
) -> tuple[State, None]:
    """`step` from its input and its products, for derivatives, which then need not repeat those.

    The gradient multiplies by the `transposed` kernel. On CPU, having that in memory is several
    times as fast for a few rows.
    """
    projected, products = inputs[0], iter(inputs[1])

    def multiply(h: Array, columns: slice) -> Array:
        return _saved_product(next(products), h, transposed[columns], precision=precision)

    return _step(params, state, projected, multiply), None


def in_working_dtype(*trees: Any) -> tuple[Any, Any]:
    """Returns the dtype of the result, and `trees` in the dtype that it is computed in."""
    dtype = dtypes.promote_to_float(*jax.tree.leaves(trees))
    return dtype, jax.tree.map(lambda x: x.astype(dtypes.accumulator(dtype)), trees)


def as_state(params: CellParams, state: Any, name: str) -> State:
    """Turns what a caller passed as the state into a tuple of arrays."""
    if isinstance(params, GRUParams):
        return (coerce.as_array(state, name),)
    if not isinstance(state, tuple | list) or len(state) != 2:
        raise TypeError(f"{name} must be a pair (h, c) for an LSTM, got {checks.describe(state)}.")
    return tuple(coerce.as_array(part, name) for part in state)


def check_input(params: CellParams, shape: tuple[int, ...]) -> None:
    if shape[-1:] != (params.input_size,):
        raise ValueError(
            f"x must have {params.input_size} features, the input size of the params, on its last "
            f"axis; got shape {shape}."
        )


@op
def _cell(
    params: Shared[CellParams], state: Shared[State], x: Shared[Array], *, precision: Any
) -> Shared[State]:
    dtype, (params, state, x) = in_working_dtype(params, state, x)
    leading = jnp.broadcast_shapes(*(a.shape[:-1] for a in (x, *state)))
    x, *parts = (jnp.broadcast_to(a, (*leading, a.shape[-1])) for a in (x, *state))
    projected = jnp.dot(x, params.input_kernel, precision=precision)
    result, _ = step(params, precision, tuple(parts), projected)
    return tuple(part.astype(dtype) for part in result)


def _checked_cell(cls: type[CellParams], params: Any, state: Any, x: Any, precision: Any) -> State:
    params = as_params(params, cls, "params")
    state, x = as_state(params, state, "The state"), coerce.as_array(x, "x")
    check_input(params, x.shape)
    for part in state:
        leading = zip(part.shape[-2::-1], x.shape[-2::-1], strict=False)
        if part.shape[-1:] != (params.hidden_size,) or any(
            a != b and 1 not in (a, b) for a, b in leading
        ):
            raise ValueError(
                f"The state must have shape {(*x.shape[:-1], params.hidden_size)}: the leading "
                f"axes of x and the hidden size. Got {part.shape}."
            )
    return _cell(params, state, x, precision=precision)


def gru_cell(
    params: GRUParams, h: Values, x: Values, *, precision: lax.PrecisionLike = None
) -> Array:
    """One GRU step: `(1 - z) * n + z * h`.

    Args:
        params: The weights.
        h: The state, `[..., H]`.
        x: The input, `[..., I]`.
        precision: Of the matrix products.

    Returns:
        The new state, `[..., H]`.

    Example:
        >>> params = js.GRUParams.init(jax.random.key(0), 3, 4)
        >>> js.gru_cell(params, jnp.zeros((2, 4)), jnp.ones((2, 3))).shape
        (2, 4)
    """
    return _checked_cell(GRUParams, params, h, x, precision)[0]


def lstm_cell(
    params: LSTMParams,
    state: tuple[Values, Values],
    x: Values,
    *,
    precision: lax.PrecisionLike = None,
) -> tuple[Array, Array]:
    """One LSTM step, as in torch.

    Args:
        params: The weights.
        state: `(h, c)`, each `[..., H]`.
        x: The input, `[..., I]`.
        precision: Of the matrix products.

    Returns:
        The new `(h, c)`.

    Example:
        >>> params = js.LSTMParams.init(jax.random.key(0), 3, 4)
        >>> h, c = js.lstm_cell(params, (jnp.zeros(4), jnp.zeros(4)), jnp.ones(3))
        >>> h.shape
        (4,)
    """
    h, c = _checked_cell(LSTMParams, params, state, x, precision)
    return h, c
