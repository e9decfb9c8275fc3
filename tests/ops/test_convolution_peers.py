"""The convolutions and their gradients, beside `lax.conv` and torch on each sequence alone."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxseq as js
from jaxseq._kernels.convolution import cpu
from tests.support import assert_close, assert_rows, kernels_of, normal, random_batch, rows

pytestmark = pytest.mark.usefixtures("unoptimized")

LENGTHS = [3, 0, 1, 2, 0, 9, 10, 11, 12]  # With every remainder by a stride of up to 4.
SIDES = (3, 0), (1, 2)
# The op, the shape of a row and of the kernel, and the options.
CASES = [
    ("conv1d", (2,), (3, 2, 3), {"dilation": 2, "padding": "same"}),
    ("conv1d", (2,), (4, 2, 3), {"stride": 2, "padding": (1, 2)}),
    ("conv1d", (2,), (5, 2, 3), {"stride": 4, "padding": "same"}),
    ("conv1d", (4,), (2, 2, 6), {"stride": 3, "padding": (5, 4), "groups": 2}),
    ("conv2d", (5, 2), (3, 3, 2, 3), {"padding": "same"}),
    ("conv2d", (8, 1), (3, 3, 1, 4), {"stride": 2, "padding": "valid"}),
    ("conv2d", (6, 2), (4, 3, 2, 3), {"stride": (3, 2), "padding": "same"}),
    (
        "conv2d",
        (5, 4),
        (2, 3, 2, 2),
        {"stride": 4, "dilation": (3, 2), "padding": SIDES, "groups": 2},
    ),
    ("conv2d", (4, 3), (3, 2, 1, 6), {"padding": 1, "groups": 3}),
    ("conv2d", (7, 1), (7, 5, 1, 1), {"stride": (1, 3), "padding": (2, 0)}),
    ("conv_transpose1d", (2,), (3, 2, 3), {"padding": 1}),
    ("conv_transpose1d", (2,), (8, 2, 3), {"stride": 4, "padding": 2}),
    ("conv_transpose1d", (2,), (5, 2, 3), {"stride": 3, "output_padding": 2}),
    ("conv_transpose1d", (3,), (2, 3, 1), {"stride": 3, "padding": 3, "output_padding": 1}),
    ("conv_transpose1d", (1,), (37, 1, 2), {"stride": 2, "padding": 17}),
]
every_case = pytest.mark.parametrize(("op", "row", "shape", "options"), CASES, ids=str)
every_algorithm = pytest.mark.parametrize("algorithm", ["spaced", "im2col", "gpu"])


@contextlib.contextmanager
def running(algorithm):
    """On a CPU the sizes would choose between the first two."""
    choice = {"applies": lambda *_, **__: algorithm == "spaced"}
    jax.clear_caches()
    with (
        mock.patch.dict(vars(cpu.spaced), choice),
        kernels_of("gpu" if algorithm == "gpu" else "cpu"),
    ):
        yield
    jax.clear_caches()


def with_gradients(op, r, kernel, options):
    def loss(values, kernel):
        result = getattr(js, op)(r.with_values(values), kernel, **options)
        return jnp.sin(result.values).sum(), result

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(r.values, kernel)


def assert_agrees(ours, r, results, d_sequences, d_kernel):
    (d_values, our_d_kernel), result = ours
    assert_rows(result, results, 1e-4)
    assert_rows(r.with_values(d_values), d_sequences, 1e-4)
    assert_close(our_d_kernel, d_kernel, 1e-4)


def by_lax(op, x, kernel, stride=1, dilation=1, padding=0, groups=1, output_padding=0):
    axes = kernel.ndim - 2
    layout = ("NWC", "WIO", "NWC") if axes == 1 else ("NHWC", "HWIO", "NHWC")
    strides, dilations = (np.broadcast_to(n, axes).tolist() for n in (stride, dilation))
    convolve = functools.partial(lax.conv_general_dilated, dimension_numbers=layout)
    if op == "conv_transpose1d":
        full = convolve(x[None], kernel[::-1], [1], [(len(kernel) - 1,) * 2], strides)[0]
        full = jnp.pad(full, [(0, output_padding), (0, 0)])
        return full[padding : max(len(full) - padding, 0)][: 99 * len(x)]
    if isinstance(padding, str):
        padding = padding.upper()
    else:
        sides = np.reshape(padding, (axes if np.ndim(padding) else 1, -1))
        padding = np.broadcast_to(sides, (axes, 2)).tolist()
    result = convolve(
        x[None], kernel, strides, padding, None, dilations, feature_group_count=groups
    )
    return result[0, : 99 * len(x)]


@every_algorithm
@every_case
def test_beside_lax(op, row, shape, options, algorithm):
    r, kernel = random_batch(LENGTHS, row), normal(*shape, seed=1) / 2

    def loss(sequences, kernel):
        results = [by_lax(op, x, kernel, **options) for x in sequences]
        return sum(jnp.sin(y).sum() for y in results), results

    grads, results = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(rows(r), kernel)
    with running(algorithm):
        assert_agrees(with_gradients(op, r, kernel, options), r, results, *grads)


@pytest.mark.needs("torch")
@pytest.mark.parametrize(
    ("op", "row", "shape", "options"),
    [case for case in CASES if isinstance(case[3].get("padding", 0), int) or case in CASES[5::4]],
    ids=str,
)
def test_beside_torch(op, row, shape, options):
    import torch

    # torch refuses a sequence whose result would be empty.
    r, kernel = random_batch([7, 8, 9, 10], row), normal(*shape, seed=1) / 2
    sequences = [torch.tensor(x, requires_grad=True) for x in rows(r)]
    weights = torch.tensor(kernel, requires_grad=True)
    order = {"conv2d": (3, 2, 0, 1), "conv_transpose1d": (1, 2, 0)}[op]
    convolve = functools.partial(getattr(torch.nn.functional, op), **options)
    results = [convolve(x.movedim(-1, 0), weights.permute(order)).movedim(0, -1) for x in sequences]
    sum(y.sin().sum() for y in results).backward()
    expected = [y.detach() for y in results], [x.grad for x in sequences], weights.grad
    assert_agrees(with_gradients(op, r, kernel, options), r, *expected)


@every_case
def test_nan_does_not_cross_the_gap_between_sequences(op, row, shape, options):
    r, kernel = random_batch(LENGTHS, row), normal(*shape, seed=1)

    @jax.jit
    def run(values):
        def convolve(values):
            return getattr(js, op)(r.with_values(values), kernel, **options)

        grad = jax.grad(lambda values: jnp.sin(convolve(values).values).sum())(values)
        return convolve(values), r.with_values(grad)

    with running("spaced"):
        clean = run(r.values)
        for parity in (0, 1):
            poisoned = np.array(r.values)
            poisoned[np.asarray(r.segment_ids) % 2 == parity] = np.nan
            for got, expected in zip(run(poisoned), clean, strict=True):
                others = slice(1 - parity, None, 2)
                for a, b in zip(rows(got)[others], rows(expected)[others], strict=True):
                    np.testing.assert_array_equal(a, b)


def has_dense_convolution(target, count, row, shape, dtype=np.float32, **options):
    r = js.from_lengths(np.ones((600, *row), dtype), [600 // count] * count)
    convolve = functools.partial(js.conv1d if len(row) == 1 else js.conv2d, **options)
    traced = jax.jit(convolve).trace(r, np.ones(shape, dtype))
    return "stablehlo.convolution" in traced.lower(lowering_platforms=(target,)).as_text()


def test_a_gpu_never_calls_a_convolution_which_might_take_an_fft():
    for row, shape, options in [((8,), (3, 8, 8), {"stride": 2}), ((9, 8), (3, 3, 8, 8), {})]:
        found = [
            has_dense_convolution(on, 2, row, shape, **options) for on in ("cpu", "tpu", "cuda")
        ]
        assert found == [True, jax.__version_info__ >= (0, 12, 2), False]


def test_gaps_do_not_multiply_the_work_of_many_short_sequences():
    assert has_dense_convolution("cpu", 10, (8,), (7, 8, 8), dilation=9)
    assert not has_dense_convolution("cpu", 100, (8,), (7, 8, 8), dilation=9)


@pytest.mark.parametrize("precision", ["F32_F32_F32", lax.DotAlgorithmPreset.F32_F32_F32, "high"])
def test_any_precision_of_a_matrix_product_works(precision):
    r, kernel = random_batch([40, 30], (4,)), normal(3, 4, 4)
    expected = rows(js.conv1d(r, kernel))
    assert_rows(jax.jit(lambda r: js.conv1d(r, kernel, precision=precision))(r), expected)
    if isinstance(precision, str):
        with jax.default_matmul_precision(precision):
            assert_rows(jax.jit(js.conv1d)(r, kernel), expected)


def test_a_name_holds_for_both_axes_unless_each_has_its_own():
    r, kernel = random_batch(LENGTHS, (5, 1)), normal(3, 3, 1, 2)
    for name, sides in [("causal", [(2, 0), (2, 0)]), (("causal", "same"), [(2, 0), (1, 1)])]:
        assert_rows(js.conv2d(r, kernel, padding=name), rows(js.conv2d(r, kernel, padding=sides)))
    assert js.conv2d(r, kernel).offsets is r.offsets
    assert js.conv2d(r, normal(3, 7, 1, 2), padding="valid").shape == (9, None, 0, 2)


def test_a_transposed_convolution_may_be_cut_on_one_side_and_holds_the_worst_lengths():
    ones, kernel = js.from_lengths(np.ones((3, 1), int), [1] * 3), np.arange(4).reshape(4, 1, 1)
    full = js.conv_transpose1d(ones, kernel, stride=2)
    assert (full[..., 0].tolist(), full.capacity) == ([[0, 1, 2, 3]] * 3, 12)
    causal = js.conv_transpose1d(ones, kernel, stride=2, padding=(0, 2))
    assert (causal[..., 0].tolist(), causal.capacity) == ([[0, 1]] * 3, 6)


@pytest.mark.parametrize(
    ("op", "row", "shape", "options", "message"),
    [
        ("conv2d", (2,), (3, 3, 2, 2), {}, r"values \[N, W, C\] and a kernel \[K, KW, C, F\]"),
        ("conv2d", (5, 2), (3, 3, 1, 3), {"groups": 2}, "must divide"),
        ("conv2d", (5, 2), (3, 3, 2, 2), {"stride": (1, 2, 3)}, "one for each axis"),
        ("conv2d", (5, 2), (3, 3, 2, 2), {"padding": None}, "one for each axis"),
        ("conv2d", (5, 2), (3, 3, 2, 2), {"dilation": (1, 0)}, "dilation must be at least 1"),
        ("conv2d", (5, 2), (3, 3, 2, 2), {"padding": (0, 2**29)}, "number of windows"),
        ("conv_transpose1d", (2,), (3, 4, 2), {}, r"a kernel \[K, D, F\]"),
        ("conv_transpose1d", (2,), (3, 2, 2), {"padding": "same"}, "padding must be an int"),
        ("conv_transpose1d", (2,), (3, 2, 2), {"output_padding": -1}, "at least 0"),
        ("conv_transpose1d", (2,), (3, 2, 2), {"stride": 2**30}, "capacity with the stride"),
    ],
)
def test_errors(op, row, shape, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(js, op)(random_batch(LENGTHS, row), normal(*shape), **options)
