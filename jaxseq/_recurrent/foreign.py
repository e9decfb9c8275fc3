"""Other libraries' weight layouts, turned into the four weights of a params class."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxseq._base import checks, coerce

Weights = tuple[Array, Array, Array | None, Array | None]
_TORCH_KEY = re.compile(r"(weight|bias)_(ih|hh)_l(\d+)(_reverse)?")


def _as_weight(x: Any, name: str, shape: Sequence[int | str]) -> Array:
    """Checks an array against a shape in which a name stands for any size."""
    array = jnp.asarray(coerce.as_array(x, name))
    sizes = zip(array.shape, shape, strict=False)
    if array.ndim != len(shape) or any(
        isinstance(want, int) and got != want for got, want in sizes
    ):
        raise ValueError(
            f"{name} must have shape [{', '.join(map(str, shape))}], got {list(array.shape)}."
        )
    return array


def _entry(mapping: Any, key: str, name: str) -> Any:
    if not isinstance(mapping, Mapping):
        raise TypeError(f"{name} must be a dict of weights, got {checks.describe(mapping)}.")
    if key not in mapping:
        raise ValueError(
            f"{name} has no key {key!r}; it has {sorted(map(str, mapping))}. "
            "Pass the entries of the recurrent module itself, without a prefix."
        )
    return mapping[key]


def _swap_first_gates(x: Array | None) -> Any:
    """From the gate order r, z, n of torch and Flax to z, r, n."""
    if x is None:
        return None
    r, z, n = jnp.split(x, 3, axis=-1)
    return jnp.concatenate([z, r, n], axis=-1)


def _in_gru_order(weights: Weights) -> Weights:
    return tuple(map(_swap_first_gates, weights))


def from_gates(kernels: Any, recurrent: Any, biases: Any, recurrent_biases: Any) -> Weights:
    def join(triple: Any, name: str, shape: Sequence[int | str]) -> Array:
        if not hasattr(triple, "__len__") or len(triple) != 3:
            raise ValueError(f"{name} must be three arrays, for the gates z, r and n.")
        first = _as_weight(triple[0], f"{name}[0]", shape)
        return jnp.concatenate(
            [_as_weight(triple[i], f"{name}[{i}]", first.shape) for i in range(3)]
        ).T

    kernel = join(kernels, "input_kernels", ("H", "I"))
    size = kernel.shape[1] // 3
    return (
        kernel,
        join(recurrent, "recurrent_kernels", (size, size)),
        None if biases is None else join(biases, "input_biases", (size,)),
        None if recurrent_biases is None else join(recurrent_biases, "recurrent_biases", (size,)),
    )


def torch_layout(state_dict: Any) -> tuple[int, int, bool]:
    """The number of gates and of layers in a torch module, and whether it is bidirectional."""
    _refuse_projections(state_dict)
    rows, size = _as_weight(
        _entry(state_dict, "weight_hh_l0", "state_dict"), "weight_hh_l0", ("G*H", "H")
    ).shape
    if rows not in (3 * size, 4 * size):
        raise ValueError(
            f"weight_hh_l0 must be [3H, H] for a GRU or [4H, H] for an LSTM, got {[rows, size]}."
        )
    matches = []
    for key in state_dict:
        if not (match := _TORCH_KEY.fullmatch(key)):
            raise ValueError(f"state_dict has the key {key!r}, which no torch GRU or LSTM has.")
        matches.append(match)
    return rows // size, max(int(m[3]) for m in matches) + 1, any(m[4] for m in matches)


def _refuse_projections(state_dict: Any) -> None:
    if isinstance(state_dict, Mapping) and any(
        str(key).startswith("weight_hr_") for key in state_dict
    ):
        raise ValueError("state_dict has weight_hr entries: torch's proj_size is not supported.")


def from_torch(state_dict: Any, gates: int, layer: int, reverse: bool) -> Weights:
    _refuse_projections(state_dict)
    suffix = f"_l{checks.as_size(layer, 'layer')}{'_reverse' if reverse else ''}"
    if suffix == "_l0" and isinstance(state_dict, Mapping) and "weight_hh" in state_dict:
        suffix = ""  # A GRUCell or LSTMCell.

    def get(key: str, *shape: int | str) -> Array:
        return _as_weight(_entry(state_dict, key + suffix, "state_dict"), key + suffix, shape).T

    size = len(get("weight_hh", f"{gates}H", "H"))
    width = gates * size
    recurrent, kernel = get("weight_hh", width, size), get("weight_ih", width, "I")
    has_bias = any(str(key).startswith("bias_") for key in state_dict)
    biases = (get("bias_ih", width), get("bias_hh", width)) if has_bias else (None, None)
    weights = kernel, recurrent, biases[0], biases[1]
    return _in_gru_order(weights) if gates == 3 else weights


def from_keras(kernel: Any, recurrent: Any, bias: Any, reset_after: bool) -> Weights:
    size = len(_as_weight(recurrent, "recurrent_kernel", ("H", "3H")))
    kernels = (
        _as_weight(kernel, "kernel", ("I", 3 * size)),
        _as_weight(recurrent, "recurrent_kernel", (size, 3 * size)),
    )
    if bias is None:
        return *kernels, None, None
    if reset_after:
        both = _as_weight(bias, "bias, with reset_after=True,", (2, 3 * size))
        return *kernels, both[0], both[1]
    return *kernels, _as_weight(bias, "bias, with reset_after=False,", (3 * size,)), None


def from_onnx(kernel: Any, recurrent: Any, bias: Any, direction: int) -> Weights:
    directions, _, size = _as_weight(recurrent, "R", ("directions", "3H", "H")).shape
    if not 0 <= checks.as_int(direction, "direction_index") < directions:
        raise ValueError(f"direction_index is {direction}, but R has {directions} directions.")
    kernels = (
        _as_weight(kernel, "W", (directions, 3 * size, "I"))[direction].T,
        _as_weight(recurrent, "R", (directions, 3 * size, size))[direction].T,
    )
    if bias is None:
        return *kernels, None, None
    both = _as_weight(bias, "B", (directions, 6 * size))[direction]
    return *kernels, both[: 3 * size], both[3 * size :]


def from_flax(params: Any) -> Weights:
    def get(layer: str, key: str, *shape: int | str) -> Array:
        name = f"params[{layer!r}]"
        return _as_weight(
            _entry(_entry(params, layer, "params"), key, name), f"{name}[{key!r}]", shape
        )

    if isinstance(params, Mapping) and {"dense_i", "dense_h"} & set(params):  # NNX.
        size = len(get("dense_h", "kernel", "H", "3H"))
        kernel, recurrent = (
            get("dense_i", "kernel", "I", 3 * size),
            get("dense_h", "kernel", size, 3 * size),
        )
        first, second = (
            None if params[layer].get("bias") is None else get(layer, "bias", 3 * size)
            for layer in ("dense_i", "dense_h")
        )
        return _in_gru_order((kernel, recurrent, first, second))

    inputs, size = get("iz", "kernel", "I", "H").shape

    def join(side: str, key: str, *shape: int) -> Array:
        return jnp.concatenate([get(side + gate, key, *shape) for gate in "zrn"], axis=-1)

    # Of the recurrent layers only the candidate's has a bias.
    recurrent_bias = jnp.pad(get("hn", "bias", size), (2 * size, 0))
    return (
        join("i", "kernel", inputs, size),
        join("h", "kernel", size, size),
        join("i", "bias", size),
        recurrent_bias,
    )
