"""The weights of GRU and LSTM layers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxseq._base import checks, coerce, dtypes, narrowing
from jaxseq._ops.recurrent import importers, storage

Activation = Callable[[Array], Array]
_WEIGHTS = ("input_kernel", "recurrent_kernel", "input_bias", "recurrent_bias")


@dataclasses.dataclass(frozen=True)
class CellParams:
    """What the two params classes share. The field names and layouts are a stored format."""

    gates: ClassVar[int]

    input_kernel: Array
    recurrent_kernel: Array
    input_bias: Array | None = None
    recurrent_bias: Array | None = None
    _: dataclasses.KW_ONLY
    activation: Activation = jnp.tanh
    gate_activation: Activation = jax.nn.sigmoid

    @property
    def input_size(self) -> int:
        """I, the size of an input."""
        return self.input_kernel.shape[-2]

    @property
    def hidden_size(self) -> int:
        """H, the size of the state."""
        return self.recurrent_kernel.shape[-2]

    @classmethod
    def from_torch(
        cls,
        state_dict: Mapping[str, Any],
        *,
        layer: int = 0,
        reverse: bool = False,
        activation: Activation = jnp.tanh,
        gate_activation: Activation = jax.nn.sigmoid,
    ) -> Self:
        """From one layer and direction of a `torch.nn.GRU` or `LSTM`, or from its cell.

        Example:
            >>> state_dict = {"weight_ih_l0": np.ones((12, 3)), "weight_hh_l0": np.ones((12, 4))}
            >>> js.GRUParams.from_torch(state_dict).input_kernel.shape
            (3, 12)
        """
        weights = importers.from_torch(state_dict, cls.gates, layer, reverse)
        return cls._of(weights, activation, gate_activation)

    @classmethod
    def from_flax(
        cls,
        params: Mapping[str, Any],
        *,
        activation: Activation = jnp.tanh,
        gate_activation: Activation = jax.nn.sigmoid,
    ) -> Self:
        """From a linen cell's `variables["params"]`, or an NNX one's pure dict.

        `GRUCell`, `LSTMCell` and `OptimizedLSTMCell` work. An LSTM's carry there is `(c, h)`.

        Example:
            >>> from flax import nnx
            >>> cell = nnx.LSTMCell(3, 4, rngs=nnx.Rngs(0))
            >>> js.LSTMParams.from_flax(nnx.to_pure_dict(nnx.state(cell, nnx.Param))).hidden_size
            4
        """
        weights = importers.from_flax(params, cls.gates)
        return cls._of(weights, activation, gate_activation)

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: storage.encode(value) for name, value in vars(self).items()}
        return type(self), (None, None), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: storage.decode(value) for name, value in state.items()})

    @classmethod
    def _of(
        cls,
        weights: Sequence[Any],
        activation: Activation,
        gate_activation: Activation,
        **flags: Any,
    ) -> Self:
        static: dict[str, Any] = {name: bool(flag) for name, flag in flags.items()}
        return cls(*weights, activation=activation, gate_activation=gate_activation, **static)

    @classmethod
    def _shapes(cls, input_size: int, hidden_size: int) -> list[tuple[int, ...]]:
        """Of the `_WEIGHTS`."""
        width = cls.gates * hidden_size
        return [(input_size, width), (hidden_size, width), (width,), (width,)]

    @classmethod
    def _uniform(
        cls, key: Array, input_size: int, hidden_size: int, use_bias: bool, dtype: DTypeLike
    ) -> list[Array]:
        inputs = checks.as_size(input_size, "input_size")
        size = checks.as_size(hidden_size, "hidden_size", 1)
        if not dtypes.is_inexact(jnp.dtype(dtype)):
            raise TypeError(f"dtype must be a float type, got {jnp.dtype(dtype)}.")
        dtype = narrowing.as_dtype(dtype)
        shapes, bound = cls._shapes(inputs, size)[: 4 if use_bias else 2], size**-0.5
        keys = zip(jax.random.split(key, 4), shapes, strict=False)
        return [jax.random.uniform(key, shape, dtype, -bound, bound) for key, shape in keys]


_Class = TypeVar("_Class", bound=type[CellParams])


def _register(cls: _Class) -> _Class:
    static = [field.name for field in dataclasses.fields(cls) if field.name not in _WEIGHTS]
    jax.tree_util.register_dataclass(cls, data_fields=_WEIGHTS, meta_fields=static)
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"jaxseq.{cls.__name__}",
        serialize_auxdata=storage.to_bytes,
        deserialize_auxdata=storage.from_bytes,
        from_children=lambda meta, weights: cls(*weights, **dict(zip(static, meta, strict=True))),
    )
    return cls


@_register
@dataclasses.dataclass(frozen=True)
class GRUParams(CellParams):
    """The weights of one GRU layer: a pytree that optax updates as it is.

    The gate order is z, r, n. Importers take torch tensors, NumPy or JAX arrays, and are traceable,
    so gradients flow back to the other library's layout. All constructors take the two activations.

    Attributes:
        input_kernel: `[I, 3H]`.
        recurrent_kernel: `[H, 3H]`.
        input_bias: `[3H]` or None.
        recurrent_bias: `[3H]` or None.
        activation: Static. Of the candidate n.
        gate_activation: Static. Of z and r.
        reset_after: Static. Whether r scales the recurrent product, as in torch, or the state
            before that product.

    Example:
        >>> params = js.GRUParams(jnp.zeros((3, 12)), jnp.zeros((4, 12)))
        >>> params.input_size, params.hidden_size
        (3, 4)
    """

    gates: ClassVar[int] = 3

    reset_after: bool = dataclasses.field(default=True, kw_only=True)

    @classmethod
    def init(
        cls,
        key: Array,
        input_size: int,
        hidden_size: int,
        *,
        reset_after: bool = True,
        use_bias: bool = True,
        dtype: DTypeLike = jnp.float32,
        activation: Activation = jnp.tanh,
        gate_activation: Activation = jax.nn.sigmoid,
    ) -> Self:
        """Draws all weights uniformly within `1 / sqrt(H)` of zero.

        Example:
            >>> js.GRUParams.init(jax.random.key(0), 3, 4).input_kernel.shape
            (3, 12)
        """
        weights = cls._uniform(key, input_size, hidden_size, use_bias, dtype)
        return cls._of(weights, activation, gate_activation, reset_after=reset_after)

    @classmethod
    def from_gates(
        cls,
        input_kernels: Sequence[Any],
        recurrent_kernels: Sequence[Any],
        input_biases: Sequence[Any] | None = None,
        recurrent_biases: Sequence[Any] | None = None,
        *,
        reset_after: bool = True,
        activation: Activation = jnp.tanh,
        gate_activation: Activation = jax.nn.sigmoid,
    ) -> Self:
        """From `(z, r, n)` triples of `[H, I]`, `[H, H]`, `[H]` and `[H]` arrays, as in TIM-VX.

        Example:
            >>> js.GRUParams.from_gates([jnp.ones((4, 3))] * 3, [jnp.eye(4)] * 3).hidden_size
            4
        """
        weights = importers.from_gates(
            input_kernels, recurrent_kernels, input_biases, recurrent_biases
        )
        return cls._of(weights, activation, gate_activation, reset_after=reset_after)

    @classmethod
    def from_keras(
        cls,
        kernel: Any,
        recurrent_kernel: Any,
        bias: Any = None,
        *,
        reset_after: bool = True,
        activation: Activation = jnp.tanh,
        gate_activation: Activation = jax.nn.sigmoid,
    ) -> Self:
        """From a Keras GRU's `get_weights()`: `[I, 3H]`, `[H, 3H]` and the bias.

        The bias is `[2, 3H]` with `reset_after`, and `[3H]` without.

        Example:
            >>> js.GRUParams.from_keras(np.ones((3, 12)), np.ones((4, 12))).hidden_size
            4
        """
        weights = importers.from_keras(kernel, recurrent_kernel, bias, cls.gates, bool(reset_after))
        return cls._of(weights, activation, gate_activation, reset_after=reset_after)

    @classmethod
    def from_onnx(
        cls,
        W: Any,
        R: Any,
        B: Any = None,
        *,
        direction_index: int = 0,
        linear_before_reset: int = 0,
        activation: Activation = jnp.tanh,
        gate_activation: Activation = jax.nn.sigmoid,
    ) -> Self:
        """From an ONNX GRU node's `[dirs, 3H, I]`, `[dirs, 3H, H]` and `[dirs, 6H]` weights.

        Example:
            >>> js.GRUParams.from_onnx(np.ones((1, 12, 3)), np.ones((1, 12, 4))).reset_after
            False
        """
        weights = importers.from_onnx(W, R, B, cls.gates, direction_index)
        return cls._of(weights, activation, gate_activation, reset_after=linear_before_reset)


@_register
@dataclasses.dataclass(frozen=True)
class LSTMParams(CellParams):
    """The weights of one LSTM layer, as `GRUParams` but with the gates i, f, g, o.

    Attributes:
        input_kernel: `[I, 4H]`.
        recurrent_kernel: `[H, 4H]`.
        input_bias: `[4H]` or None.
        recurrent_bias: `[4H]` or None.
        activation: Static. Of the candidate g, and of the cell state in the output.
        gate_activation: Static. Of i, f and o.

    Example:
        >>> js.LSTMParams(jnp.zeros((3, 16)), jnp.zeros((4, 16))).hidden_size
        4
    """

    gates: ClassVar[int] = 4

    @classmethod
    def init(
        cls,
        key: Array,
        input_size: int,
        hidden_size: int,
        *,
        use_bias: bool = True,
        dtype: DTypeLike = jnp.float32,
        activation: Activation = jnp.tanh,
        gate_activation: Activation = jax.nn.sigmoid,
    ) -> Self:
        """Draws all weights uniformly within `1 / sqrt(H)` of zero.

        Example:
            >>> js.LSTMParams.init(jax.random.key(0), 3, 4).input_kernel.shape
            (3, 16)
        """
        weights = cls._uniform(key, input_size, hidden_size, use_bias, dtype)
        return cls._of(weights, activation, gate_activation)

    @classmethod
    def from_keras(
        cls,
        kernel: Any,
        recurrent_kernel: Any,
        bias: Any = None,
        *,
        activation: Activation = jnp.tanh,
        gate_activation: Activation = jax.nn.sigmoid,
    ) -> Self:
        """From a Keras LSTM's `get_weights()`: `[I, 4H]`, `[H, 4H]` and `[4H]`.

        Example:
            >>> js.LSTMParams.from_keras(np.ones((3, 16)), np.ones((4, 16))).hidden_size
            4
        """
        weights = importers.from_keras(kernel, recurrent_kernel, bias, cls.gates, False)
        return cls._of(weights, activation, gate_activation)

    @classmethod
    def from_onnx(
        cls,
        W: Any,
        R: Any,
        B: Any = None,
        *,
        direction_index: int = 0,
        activation: Activation = jnp.tanh,
        gate_activation: Activation = jax.nn.sigmoid,
    ) -> Self:
        """From an ONNX LSTM node's `[dirs, 4H, I]`, `[dirs, 4H, H]` and `[dirs, 8H]` weights.

        The node must have no peepholes, `clip` or `input_forget`.

        Example:
            >>> js.LSTMParams.from_onnx(np.ones((1, 16, 3)), np.ones((1, 16, 4))).input_size
            3
        """
        weights = importers.from_onnx(W, R, B, cls.gates, direction_index)
        return cls._of(weights, activation, gate_activation)


Layer: TypeAlias = GRUParams | LSTMParams | Sequence[GRUParams | LSTMParams]
"""The params of one direction, or a `(forward, backward)` pair."""


def rnn_from_torch(state_dict: Mapping[str, Any]) -> list[Layer]:
    """Imports all layers of a `torch.nn.GRU` or `torch.nn.LSTM`, for `rnn`.

    Returns:
        A params object for each layer, or a `(forward, backward)` pair if bidirectional.

    Example:
        >>> state_dict = {"weight_ih_l0": np.ones((16, 3)), "weight_hh_l0": np.ones((16, 4))}
        >>> [type(layer).__name__ for layer in js.rnn_from_torch(state_dict)]
        ['LSTMParams']
    """
    gates, depth, bidirectional = importers.torch_layout(state_dict)
    load = (GRUParams if gates == GRUParams.gates else LSTMParams).from_torch
    if not bidirectional:
        return [load(state_dict, layer=i) for i in range(depth)]
    return [
        (load(state_dict, layer=i), load(state_dict, layer=i, reverse=True)) for i in range(depth)
    ]


def as_params(params: Any, cls: type[CellParams], name: str) -> CellParams:
    """Checks the class and shapes. Unflattening cannot, as leaves may then be placeholders."""
    if not isinstance(params, cls):
        raise TypeError(f"{name} must be a {cls.__name__}, got {checks.describe(params)}.")
    shapes = [getattr(getattr(params, field), "shape", None) for field in _WEIGHTS]
    inputs, size = (shape[0] if shape else 0 for shape in shapes[:2])
    for field, shape, expected in zip(_WEIGHTS, shapes, cls._shapes(inputs, size), strict=True):
        if shape != expected and not (field.endswith("bias") and getattr(params, field) is None):
            raise ValueError(
                f"{name}.{field} must have shape {expected} for H = {size}, got {shape}. "
                "Run stacked params under jax.vmap."
            )
    checked: CellParams = jax.tree.map(lambda x: coerce.as_array(x, name), params)
    return checked
