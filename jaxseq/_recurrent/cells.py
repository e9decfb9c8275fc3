"""The GRU and LSTM equations. A state is a tuple here: `(h,)` or `(h, c)`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxseq._base import checks, coerce, dtypes
from jaxseq._base.coerce import Values
from jaxseq._base.transforms import jit
from jaxseq._recurrent.params import CellParams, GRUParams, LSTMParams, as_params

State = tuple[Array, ...]


def _add_bias(x: Array, bias: Array | None) -> Array:
    return x if bias is None else x + jnp.broadcast_to(bias, x.shape)


def _affine(x: Array, kernel: Array, bias: Array | None, precision: Any) -> Array:
    return _add_bias(jnp.dot(x, kernel, precision=precision), bias)


def _gru_step(params: GRUParams, h: Array, projected: Array, precision: Any) -> State:
    kernel, bias, split = params.recurrent_kernel, params.recurrent_bias, 2 * params.hidden_size

    def recur(h: Array, gates: slice) -> Array:
        return _affine(h, kernel[:, gates], None if bias is None else bias[gates], precision)

    recurrent = recur(h, slice(None) if params.reset_after else slice(split))
    gates = projected[..., :split] + recurrent[..., :split]
    z, r = map(params.gate_activation, jnp.split(gates, 2, -1))
    reset = r * recurrent[..., split:] if params.reset_after else recur(r * h, slice(split, None))
    return ((1 - z) * params.activation(projected[..., split:] + reset) + z * h,)


def _lstm_step(params: CellParams, h: Array, c: Array, projected: Array, precision: Any) -> State:
    recurrent = _affine(h, params.recurrent_kernel, params.recurrent_bias, precision)
    i, f, g, o = jnp.split(projected + recurrent, 4, -1)
    c = params.gate_activation(f) * c + params.gate_activation(i) * params.activation(g)
    return params.gate_activation(o) * params.activation(c), c


def step(params: CellParams, state: State, projected: Array, precision: Any) -> State:
    projected = _add_bias(projected, params.input_bias)  # Here it costs no pass of its own.
    if isinstance(params, GRUParams):
        return _gru_step(params, state[0], projected, precision)
    return _lstm_step(params, state[0], state[1], projected, precision)


def in_working_dtype(*trees: Any) -> tuple[Any, Any]:
    """Returns the dtype of the result, and `trees` in the dtype that it is computed in."""
    dtype = dtypes.of_mean(dtypes.promote(*jax.tree.leaves(trees)))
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


@jit(3)
def _cell(params: CellParams, state: State, x: Array, precision: Any) -> State:
    dtype, (params, state, x) = in_working_dtype(params, state, x)
    leading = jnp.broadcast_shapes(*(a.shape[:-1] for a in (x, *state)))
    x, *parts = (jnp.broadcast_to(a, (*leading, a.shape[-1])) for a in (x, *state))
    result = step(
        params, tuple(parts), jnp.dot(x, params.input_kernel, precision=precision), precision
    )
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
    return _cell(params, state, x, precision)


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
