"""torch's nested tensors and packed sequences."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from jaxseq._base import checks
from jaxseq._base.host_arrays import from_tensor
from jaxseq._core import unpacking
from jaxseq._core.ragged import Ragged
from jaxseq._data import host
from jaxseq._data.lists import from_list

if TYPE_CHECKING:
    from torch import Tensor


def _from_packed(packed: Any) -> Ragged:
    """A `PackedSequence` is time-major, with its sequences from the longest to the shortest."""
    data, widths, _, ranks = map(from_tensor, packed)
    ranks = np.arange(widths[0]) if ranks is None else ranks
    lengths = np.searchsorted(-widths, -ranks)
    times = np.arange(len(data)) - np.repeat(host.offsets_of(lengths)[:-1], lengths)
    slots = host.offsets_of(widths)[times] + np.repeat(ranks, lengths)
    return host.assemble(host.column(data[slots], [lengths]), "t")


def _from_jagged(t: Any) -> Ragged:
    if isinstance(t.shape[1], int):
        raise ValueError(
            f"The ragged axis of t must be axis 1, got shape {t.shape}. Transpose it back."
        )
    values, offsets, lengths = map(from_tensor, (t.values(), t.offsets(), t.lengths()))
    lengths = np.diff(offsets) if lengths is None else lengths  # Given only if there are holes.
    packed = host.offsets_of(lengths)
    slots = np.arange(packed[-1]) + np.repeat(offsets[: len(lengths)] - packed[:-1], lengths)
    return host.assemble(host.column(values[slots], [lengths]), "t")


def from_torch(t: Any) -> Ragged:
    """Converts a nested tensor of either layout, or a `PackedSequence` in its original order.

    Runs on the host, and does not carry gradients.

    Example:
        >>> import torch
        >>> rows = [torch.tensor([1]), torch.tensor([2, 3])]
        >>> js.from_torch(torch.nn.utils.rnn.pack_sequence(rows, enforce_sorted=False))
        Ragged([[1], [2, 3]], dtype=int32, capacity=3)
    """
    torch = host.require("torch", "torch")
    if isinstance(t, torch.nn.utils.rnn.PackedSequence):
        return _from_packed(t)
    if isinstance(t, torch.Tensor) and t.layout == torch.jagged:
        return _from_jagged(t)
    if isinstance(t, torch.Tensor) and t.is_nested:
        return from_list(t.unbind())
    raise TypeError(
        f"t must be a nested tensor or a PackedSequence, got {checks.describe(t)}. "
        "For a padded tensor use from_padded, and for a list from_list."
    )


def to_torch(r: Ragged) -> Tensor:
    """Converts a batch that is not nested to a jagged nested tensor `[B, j, ...]` on the CPU.

    Example:
        >>> js.to_torch(js.from_list([[1, 2], [3]], capacity=4)).unbind()
        (tensor([1, 2], dtype=torch.int32), tensor([3], dtype=torch.int32))
    """
    torch = host.require("torch", "torch")
    unpacking.unpack_flat(r, "r", "to_torch")
    values, (offsets,) = host.disassemble(r, "to_torch")
    if values.dtype == jnp.bfloat16:
        tensor = torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(values)
    lengths = np.diff(offsets).tolist()
    return torch.nested.nested_tensor_from_jagged(
        tensor,
        torch.from_numpy(offsets.astype(np.int64)),
        min_seqlen=min(lengths, default=0),
        max_seqlen=max(lengths, default=0),
    )
