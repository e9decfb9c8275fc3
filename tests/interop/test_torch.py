"""torch's nested tensors and packed sequences."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq as js
from tests.interop.test_converters import NESTED, PAIRS, SEQS
from tests.support import lists

pytestmark = pytest.mark.needs("torch")


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.mark.parametrize("dtype", [np.int8, np.float16, jnp.bfloat16])
@pytest.mark.parametrize("data", [SEQS, PAIRS, []])
def test_a_round_trip_leaves_the_tail_behind(data, dtype):
    back = js.from_torch(js.to_torch(js.from_list(data, capacity=9, dtype=dtype)))
    assert (lists(back), back.dtype) == (data, dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64"])
def test_from_torch(torch, dtype):
    dtype, pack_sequence = getattr(torch, dtype), torch.nn.utils.rnn.pack_sequence
    seqs = [[1], [2, 3, 4], [5, 6], [7]]
    tensors = [torch.tensor(seq, dtype=dtype) for seq in seqs]
    nested = torch.nested.nested_tensor(
        tensors, layout=torch.jagged, requires_grad=dtype != torch.int64
    )
    for t in (nested, pack_sequence(tensors, enforce_sorted=False)):
        assert lists(js.from_torch(t)) == seqs
        assert js.from_torch(t).dtype.name == str(dtype)[6:].replace("64", "32")
    assert lists(js.from_torch(pack_sequence(tensors[1:]))) == seqs[1:]
    assert [t.tolist() for t in js.to_torch(js.from_torch(nested)).unbind()] == seqs


def test_from_torch_with_holes_and_a_late_start(torch):
    padded = torch.arange(8.0).reshape(2, 4)
    holes = torch.nested.narrow(
        padded, 1, torch.tensor([1, 2]), torch.tensor([2, 1]), layout=torch.jagged
    )
    assert lists(js.from_torch(holes)) == [[1, 2], [6]]
    late = torch.nested.nested_tensor_from_jagged(padded.ravel(), torch.tensor([2, 3, 5]))
    assert lists(js.from_torch(late)) == [[2], [3, 4]]


def test_errors(torch):
    with pytest.raises(TypeError, match="from_padded"):
        js.from_torch(torch.ones(2))
    with pytest.raises(ValueError, match="axis 1"):
        js.from_torch(js.to_torch(js.from_list(PAIRS)).transpose(1, 2))
    with pytest.raises(ValueError, match="nested"):
        js.to_torch(js.from_list(NESTED, levels=2))
