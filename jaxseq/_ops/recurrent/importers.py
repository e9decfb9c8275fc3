"""Converting other libraries' weight layouts to the four weights of a params class."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array

from jaxseq._base import checks, coerce

Weights = tuple[Array, Array, Array | None, Array | None]
# For a GRU's three gates and an LSTM's four, each named by a letter. Keras has our order.
_GATE_ORDERS = {
    3: {"jaxseq": "zrn", "torch": "rzn", "onnx": "zrn", "nnx": "rzn"},
    4: {"jaxseq": "ifgo", "torch": "ifgo", "onnx": "iofg", "nnx": "ifgo"},
}
_TORCH_KEY = re.compile(r"(weight|bias)_(ih|hh)_l(\d+)(_reverse)?")
_DERIVED_KEY = re.compile(
    r"(parametrizations\.)?(?P<name>(weight|bias)_(ih|hh)(?P<suffix>(_l\d+(_reverse)?)?+))[._].+"
)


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


def _reordered(weights: Weights, gates: int, library: str) -> Weights:
    """Moves the gates from the order of `library` to ours."""
    source, target = _GATE_ORDERS[gates][library], _GATE_ORDERS[gates]["jaxseq"]
    if source == target:
        return weights

    def reorder(x: Array) -> Array:
        parts = dict(zip(source, jnp.split(x, gates, axis=-1), strict=True))
        return jnp.concatenate([parts[gate] for gate in target], axis=-1)

    return cast(Weights, jax.tree.map(reorder, weights))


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
    _refuse_derived(state_dict)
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


def _refuse_derived(state_dict: Any, suffix: str | None = None) -> None:
    """Refuses weights, of any layer or of those with `suffix`, that torch computes from others."""
    if not isinstance(state_dict, Mapping):
        return
    keys = [
        match[0]
        for match in map(_DERIVED_KEY.fullmatch, map(str, state_dict))
        if match and match["name"] not in state_dict and suffix in (None, match["suffix"])
    ]
    if keys:
        raise ValueError(
            f"state_dict has {keys} in place of plain weights, from a parametrization, pruning or "
            "weight_norm. Make them plain first, with torch's remove_parametrizations, "
            "prune.remove or remove_weight_norm."
        )


def from_torch(state_dict: Any, gates: int, layer: int, reverse: bool) -> Weights:
    _refuse_projections(state_dict)
    suffix = f"_l{checks.as_size(layer, 'layer')}{'_reverse' if reverse else ''}"
    _refuse_derived(state_dict, suffix)
    _refuse_derived(state_dict, "")
    if suffix == "_l0" and isinstance(state_dict, Mapping) and "weight_hh" in state_dict:
        suffix = ""  # A GRUCell or LSTMCell.

    def get(key: str, *shape: int | str) -> Array:
        return _as_weight(_entry(state_dict, key + suffix, "state_dict"), key + suffix, shape).T

    size = len(get("weight_hh", f"{gates}H", "H"))
    width = gates * size
    recurrent, kernel = get("weight_hh", width, size), get("weight_ih", width, "I")
    has_bias = any(str(key).startswith("bias_") for key in state_dict)
    biases = (get("bias_ih", width), get("bias_hh", width)) if has_bias else (None, None)
    return _reordered((kernel, recurrent, biases[0], biases[1]), gates, "torch")


def from_keras(kernel: Any, recurrent: Any, bias: Any, gates: int, two_biases: bool) -> Weights:
    size = len(_as_weight(recurrent, "recurrent_kernel", ("H", f"{gates}H")))
    kernels = (
        _as_weight(kernel, "kernel", ("I", gates * size)),
        _as_weight(recurrent, "recurrent_kernel", (size, gates * size)),
    )
    if bias is None:
        return *kernels, None, None
    name = f"bias, with reset_after={two_biases}," if gates == 3 else "bias"
    if two_biases:
        both = _as_weight(bias, name, (2, gates * size))
        return *kernels, both[0], both[1]
    return *kernels, _as_weight(bias, name, (gates * size,)), None


def from_onnx(kernel: Any, recurrent: Any, bias: Any, gates: int, direction: int) -> Weights:
    directions, _, size = _as_weight(recurrent, "R", ("directions", f"{gates}H", "H")).shape
    if not 0 <= checks.as_int(direction, "direction_index") < directions:
        raise ValueError(f"direction_index is {direction}, but R has {directions} directions.")
    width = gates * size
    both = None if bias is None else _as_weight(bias, "B", (directions, 2 * width))[direction]
    weights = (
        _as_weight(kernel, "W", (directions, width, "I"))[direction].T,
        _as_weight(recurrent, "R", (directions, width, size))[direction].T,
        None if both is None else both[:width],
        None if both is None else both[width:],
    )
    return _reordered(weights, gates, "onnx")


def from_flax(params: Any, gates: int) -> Weights:
    def get(layer: str, key: str, *shape: int | str) -> Array:
        name = f"params[{layer!r}]"
        return _as_weight(
            _entry(_entry(params, layer, "params"), key, name), f"{name}[{key!r}]", shape
        )

    layers = set(params) if isinstance(params, Mapping) else set()
    is_fused = bool(layers & {"dense_i", "dense_h"})  # As in NNX. Else each gate has two layers.
    if is_fused:
        size = len(get("dense_h", "kernel", "H", f"{gates}H"))
        sides, width = (["dense_i"], ["dense_h"]), gates * size
    else:
        names = _GATE_ORDERS[gates]["jaxseq"]
        sides = [f"i{x}" + "_" * (f"i{x}_" in layers) for x in names], [f"h{x}" for x in names]
        size = width = get(sides[0][0], "kernel", "I", "H").shape[1]
    inputs = len(get(sides[0][0], "kernel", "I", width))

    def kernel(side: list[str], rows: int) -> Array:
        return jnp.concatenate([get(layer, "kernel", rows, width) for layer in side], axis=-1)

    def bias(side: list[str]) -> Array | None:
        """Flax gives some gates none."""
        found = {x: get(x, "bias", width) for x in side if params[x].get("bias") is not None}
        if not found:
            return None
        zeros = jnp.zeros_like(next(iter(found.values())))
        return jnp.concatenate([found.get(layer, zeros) for layer in side])

    weights = kernel(sides[0], inputs), kernel(sides[1], size), bias(sides[0]), bias(sides[1])
    return _reordered(weights, gates, "nnx") if is_fused else weights
