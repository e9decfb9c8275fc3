"""`conv1d` and `windows`, against a NumPy loop over each sequence, and that against torch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq as js
from tests.support import assert_close, assert_rows, lists, normal, random_batch, rows

pytestmark = pytest.mark.usefixtures("unoptimized")

LENGTHS = [0, 1, 2, 3, 7, 0, 12, 30]


def unfold(x, size, sides, stride=1, dilation=1, fill=0):
    """`[windows, size, ...]` of one sequence."""
    count = (len(x) + sum(sides) - dilation * (size - 1) - 1) // stride + 1 if len(x) else 0
    places = np.arange(count)[:, None] * stride - sides[0] + np.arange(size) * dilation
    padded = np.concatenate([x, np.full((1, *x.shape[1:]), fill)])
    return padded[np.where((places >= 0) & (places < len(x)), places, -1)]


def convolved(x, kernel, sides, groups=1, **options):
    taps, inputs, outputs = kernel.shape
    patches = unfold(x, taps, sides, **options).reshape(-1, taps, groups, inputs)
    grouped = kernel.reshape(taps, inputs, groups, -1)
    return np.einsum("tkgd,kdgf->tgf", patches, grouped).reshape(-1, outputs)


def assert_as_numpy(lengths, shape, sides, ours, **options):
    r = random_batch(lengths, (shape[1] * options.get("groups", 1),))
    kernel = normal(*shape, seed=1) / np.sqrt(np.float32(shape[0] * shape[1]))

    def loss(values, kernel, r):
        result = js.conv1d(r.with_values(values), kernel, **ours, **options)
        return jnp.sin(result.values).sum(), result

    grads, result = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(r.values, kernel, r)
    args = [np.float64(r.values), np.float64(kernel)]

    def reference(values, kernel):
        seqs = np.split(values, r.offsets[1:])[:-1]
        return [convolved(seq, kernel, sides, **options) for seq in seqs]

    assert_rows(result, reference(*args))
    cotangent = np.cos(np.concatenate(reference(*args)))
    for i, grad in enumerate(grads):  # The result is linear in each argument.
        direction = np.float64(normal(*grad.shape, seed=2))
        change = np.concatenate(reference(*args[:i], direction, *args[i + 1 :]))
        gap = np.vdot(grad, direction) - np.vdot(cotangent, change)
        assert abs(gap) <= 1e-5 * np.linalg.norm(grad * direction)
    return result


every_geometry = pytest.mark.parametrize(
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
        ((35, 2, 2), (34, 0), {"padding": "causal"}, {}),
        ((33, 1, 2), (40, 40), {"padding": 40}, {"stride": 2, "dilation": 2, "groups": 2}),
    ],
    ids=str,
)


@pytest.mark.parametrize(
    ("size", "stride", "dilation"), [(3, 2, 1), (4, 2, 1), (5, 4, 1), (3, 3, 2), (2, 5, 1)]
)
def test_strided_same_padding_is_xlas_for_each_sequence(size, stride, dilation):
    r, kernel = random_batch(range(12), (2,)), normal(size, 2, 3)
    options = {"stride": stride, "dilation": dilation, "padding": "same"}

    def alone(x):
        layout = "NWC", "WIO", "NWC"
        return jax.lax.conv_general_dilated(
            x[None], kernel, [stride], "SAME", None, [dilation], layout
        )[0]

    expected = [np.zeros((0, 3)), *map(alone, rows(r)[1:])]
    assert_rows(jax.jit(lambda r: js.conv1d(r, kernel, **options))(r), expected)
    patches = js.windows(r, size, **options)
    assert_rows(patches.map(lambda x: jnp.einsum("nkd,kdf->nf", x, kernel)), expected)


@every_geometry
@pytest.mark.needs("torch")
def test_the_reference_equals_torch(shape, sides, ours, options):
    import torch
    from torch.nn import functional

    kernel = np.float64(normal(*shape, seed=1))
    for length in (40, 41, 45):
        x = np.float64(normal(length, shape[1] * options.get("groups", 1)))
        padded, weight = functional.pad(torch.tensor(x.T), sides), torch.tensor(kernel.T)
        expected = functional.conv1d(padded, weight, **options).T
        assert_close(convolved(x, kernel, sides, **options), expected, 1e-12)


@every_geometry
def test_lengths_values_and_gradients(shape, sides, ours, options, platform):
    result = assert_as_numpy(LENGTHS, shape, sides, ours, **options)
    stride = options.get("stride", 1)
    assert result.capacity <= (sum(LENGTHS) + 3 + len(LENGTHS) * sum(map(abs, sides))) // stride + 8


@pytest.mark.parametrize(
    ("shape", "options"),
    [((3, 64, 8), {"stride": 2}), ((3, 1, 64), {"groups": 64}), ((3, 16, 8), {"groups": 4})],
    ids=str,
)
def test_many_blocks_of_windows(shape, options):
    assert_as_numpy([700, 0, 1, 333, 500], shape, (1, 1), {}, **options)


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
    r, geometry = random_batch(LENGTHS), {k: options.get(k, 1) for k in ("stride", "dilation")}
    expected = [unfold(seq, 3, sides, fill=9, **geometry).tolist() for seq in rows(r)]
    assert lists(js.windows(r, 3, fill=9, **options)) == expected


@pytest.mark.parametrize("groups", [1, 2])
def test_the_program_does_not_grow_with_the_kernel(groups):
    def size(taps):
        def loss(values, kernel):
            return js.conv1d(js.Ragged(values, [0, 9]), kernel, groups=groups).values.sum()

        return len(str(jax.make_jaxpr(jax.grad(loss, (0, 1)))(*map(np.ones, shapes(taps)))))

    def shapes(taps):
        return (9, 2), (taps, 2 // groups, 2)

    assert size(2049) < 1.5 * size(129)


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
