"""`conv1d` and `windows`, against torch on each sequence."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn import functional

import jaxseq as js
from tests.support import assert_close, assert_rows, lists, normal, random_batch, rows

pytestmark = pytest.mark.usefixtures("unoptimized")

LENGTHS = [0, 1, 2, 3, 7, 0, 12, 30]


def in_torch(x, lengths, kernel, sides, **options):
    span = options.get("dilation", 1) * (len(kernel) - 1) + 1
    return [
        functional.conv1d(functional.pad(seq.T, sides), kernel.permute(2, 1, 0), **options).T
        if len(seq) and len(seq) + sum(sides) >= span
        else x.new_zeros(0, kernel.shape[2])
        for seq in x[: sum(lengths)].split(lengths)
    ]


def assert_as_torch(lengths, shape, sides, ours, **options):
    r = random_batch(lengths, (shape[1] * options.get("groups", 1),))
    kernel = normal(*shape, seed=1) / np.sqrt(np.float32(shape[0] * shape[1]))

    def loss(values, kernel, r):
        result = js.conv1d(r.with_values(values), kernel, **ours, **options)
        return jnp.sin(result.values).sum(), result

    grads, result = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(r.values, kernel, r)
    tensors = [torch.tensor(np.float64(x), requires_grad=True) for x in (r.values, kernel)]
    expected = in_torch(tensors[0], lengths, tensors[1], sides, **options)
    assert_rows(result, [x.detach().numpy() for x in expected])
    theirs = torch.autograd.grad(torch.cat(expected).sin().sum(), tensors)
    for got, wanted in zip(grads, theirs, strict=True):
        assert_close(got / wanted.abs().max().item(), wanted / wanted.abs().max())
    return result


@pytest.mark.parametrize(
    ("shape", "sides", "ours", "options"),
    [
        ((4, 2, 3), (2, 1), {}, {}),
        ((4, 2, 3), (1, 2), {"padding": "Same"}, {}),
        ((3, 2, 3), (0, 0), {"padding": "VALID"}, {}),
        ((3, 2, 3), (6, 0), {"padding": "causal"}, {"dilation": 3}),
        ((10, 1, 4), (0, 0), {"padding": 0}, {"stride": 5}),
        ((3, 2, 4), (2, 2), {}, {"stride": 2, "dilation": 2, "groups": 2}),
        ((2, 3, 2), (5, 4), {"padding": (5, 4)}, {"stride": 3}),
        ((1, 2, 2), (3, 3), {"padding": 3}, {}),
        ((2, 1, 6), (-1, 2), {"start": 1}, {"stride": 4, "groups": 3}),
        ((31, 1, 4), (15, 15), {"padding": "same"}, {"groups": 4}),
        ((19, 2, 2), (9, 0), {"padding": [9, 0]}, {"stride": 2}),
    ],
    ids=str,
)
def test_lengths_values_and_gradients(shape, sides, ours, options, platform):
    result = assert_as_torch(LENGTHS, shape, sides, ours, **options)
    stride = options.get("stride", 1)
    assert result.capacity <= (sum(LENGTHS) + 3 + len(LENGTHS) * sum(map(abs, sides))) // stride + 8


@pytest.mark.parametrize(
    ("shape", "options"),
    [((3, 64, 8), {"stride": 2}), ((3, 1, 64), {"groups": 64}), ((3, 16, 8), {"groups": 4})],
    ids=str,
)
def test_many_blocks_of_windows(shape, options):
    assert_as_torch([700, 0, 1, 333, 500], shape, (1, 1), {}, **options)


def test_the_capacity_holds_the_worst_lengths():
    ones = js.from_lengths(np.ones((6, 1)), [1] * 6)
    for options, count in [({"stride": 4}, 1), ({"stride": 2, "padding": 4}, 4)]:
        result = js.conv1d(ones, np.ones((3, 1, 1)), **options)
        assert (result.lengths.tolist(), result.capacity) == ([count] * 6, 6 * count)


def test_kept_lengths_keep_the_offsets():
    r = random_batch(LENGTHS, (2,))
    assert js.conv1d(r, normal(4, 2, 2), padding="causal", dilation=2).offsets is r.offsets


@pytest.mark.parametrize(
    ("sides", "options"),
    [
        ((0, 0), {"stride": 2, "padding": "valid"}),
        ((0, 4), {"stride": 3, "dilation": 2}),
        ((1, 1), {"stride": 2, "start": -1}),
        ((4, 0), {"dilation": 2, "padding": "causal"}),
    ],
    ids=str,
)
def test_windows_equal_unfold(sides, options):
    r, dilation = random_batch(LENGTHS), options.get("dilation", 1)
    span = 2 * dilation + 1
    expected = [
        functional.pad(torch.tensor(seq), sides, value=9).unfold(0, span, options.get("stride", 1))
        if len(seq) and len(seq) + sum(sides) >= span
        else torch.zeros(0, span)
        for seq in rows(r)
    ]
    assert lists(js.windows(r, 3, fill=9, **options)) == [
        x[:, ::dilation].tolist() for x in expected
    ]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"stride": 0}, ValueError, "stride must be at least 1"),
        ({"dilation": 2**30}, ValueError, "span is"),
        ({"padding": "full"}, ValueError, "'valid', 'causal', 'same'"),
        ({"padding": -1}, ValueError, "padding must be at least 0"),
        ({"padding": (1, 2, 3)}, ValueError, r"\(left, right\)"),
        ({"padding": 2**29}, ValueError, "number of windows"),
        ({"padding": 1, "start": -1}, ValueError, "not both"),
        ({"groups": 2}, ValueError, "D // groups"),
    ],
)
def test_errors(options, error, message):
    r = random_batch(LENGTHS, (2,))
    with pytest.raises(error, match=message):
        js.conv1d(r, normal(3, 2, 2), **options)
    if "groups" in options:
        with pytest.raises(error, match="must divide"):
            js.conv1d(r, normal(3, 1, 3), **options)
    else:
        with pytest.raises(error, match=message.replace("number of windows", "int32")):
            js.windows(r, 3, **options)
