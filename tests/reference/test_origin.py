"""The cases of the C++ tests of Paddle, NiuTrans, MegEngine and TIM-VX, with their numbers."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq as js
from tests.references import order
from tests.support import assert_close


@pytest.mark.parametrize("offsets", [[0, 10], [0, 2, 7, 10]])
def test_paddle_sum_pooling_gradient(offsets):
    cotangent = np.arange((len(offsets) - 1) * 128, dtype=np.float32).reshape(-1, 128)
    grad = jax.grad(lambda v: (js.pool(js.Ragged(v, offsets), "SUM") * cotangent).sum())
    assert_close(grad(jnp.zeros((10, 128))), cotangent.repeat(np.diff(offsets), 0), 0)


class TestPaddleStridedMemcpy(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_crop(self):
        src = jnp.array([0, 1, 2, 0, 0, 0, 3, 4, 0, 0, 0, 0, 0, 0, 0])

        @self.variant
        def crop(offset):
            strides = {"dst_strides": (2, 1), "src_strides": (5, 1)}
            return js.strided_copy(jnp.zeros(4, int), src, (2, 2), src_offset=offset, **strides)

        assert crop(1).tolist() == [1, 2, 3, 4]

    @chex.variants(with_jit=True, without_jit=True)
    def test_concat(self):
        @self.variant
        def copy(dst, offset):
            strides = {"dst_strides": (4, 1), "src_strides": (2, 1)}
            return js.strided_copy(
                dst, jnp.array([1, 2, 3, 4]), (2, 2), dst_offset=offset, **strides
            )

        assert copy(copy(jnp.zeros(8, int), 0), 2).tolist() == [1, 2, 1, 2, 3, 4, 3, 4]


class TestNiuTransSpread(chex.TestCase):
    source = np.float32([[0, 0, 2], [2, 1, 3], [2, 2, 4]])

    def spread(self, *arrays, **options):
        return self.variant(lambda *xs: js.spread(*xs, **options))(
            *map(jnp.asarray, arrays)
        ).tolist()

    @chex.variants(with_jit=True, without_jit=True)
    def test_spread(self):
        data = np.ones((2, 4, 3))
        data[:, 1] = [[0, 1, 2], [3, 4, 5]]
        answer = np.concatenate([data, np.zeros((2, 4, 3))])
        assert self.spread(np.zeros((4, 4, 3)), data, [0, 1], [0, 1]) == answer.tolist()

    @chex.variants(with_jit=True, without_jit=True)
    def test_spread_for_copy_indexed_and_for_gather(self):
        data, answer = np.float32([[0, -1, 2], [1, 2, 0]]), [[0, -1, 4], [2, 1, 3], [3, 4, 4]]
        assert self.spread(self.source, data, [0, 2], [0, 1], mode="add") == answer
        assert self.spread(self.source, data, [0, 2], mode="add") == answer

    @chex.variants(with_jit=True, without_jit=True)
    def test_spread_for_copy_indexed_along_columns(self):
        data, answer = np.float32([[0, -1], [2, 1], [2, 0]]), [[-1, 0, 2], [3, 1, 5], [2, 2, 6]]
        assert self.spread(self.source, data, [0, 2], [1, 0], axis=1, mode="add") == answer


def check_megengine_modes(x, k):
    """In MegEngine a positive k selects the smallest."""
    largest, host = k < 0, np.asarray(x)
    indices = order(host.T, largest).T[:, : abs(k)]
    values = np.take_along_axis(host, indices, 1)
    assert_close(js.kth_value(x, abs(k), largest=largest), values[:, -1], 0)
    in_order = js.top_k(x, abs(k), largest=largest)
    assert (in_order.values.dtype, in_order.indices.dtype) == (x.dtype, np.int32)
    assert_close(in_order.values, values, 0)
    assert_close(in_order.indices, indices)
    any_order = js.top_k(x, abs(k), largest=largest, sorted=False)
    assert_close(np.sort(any_order.indices), np.sort(indices))
    assert_close(any_order.values, np.take_along_axis(host, np.asarray(any_order.indices), 1), 0)


@pytest.mark.parametrize("dtype", ["float32", "int32", "float16"])
@pytest.mark.parametrize(
    ("k", "m", "n", "row_stride"),
    [
        (1, 1, 1, 1), (-1, 1, 1, 1), (1, 23, 1, 1), (1, 23, 100, 100), (-1, 23, 100, 100),
        (5, 23, 100, 100), (-7, 23, 100, 100), (23, 3, 50001, 50001), (5, 123, 3, 3),
        (-5, 123, 3, 3), (5, 3, 1231, 2000), (3, 70000, 5, 10),
    ],
)  # fmt: skip
def test_megengine_top_k(k, m, n, row_stride, dtype):
    rng, size = np.random.default_rng(0), m * row_stride
    buffer = (
        rng.integers(-(2**31), 2**31, size) if dtype == "int32" else rng.uniform(-100, 100, size)
    )
    buffer = buffer.astype(dtype)
    x = js.as_strided(buffer, (m, n), (row_stride, 1))
    assert_close(x, buffer.reshape(m, row_stride)[:, :n], 0)
    check_megengine_modes(x, k)


@pytest.mark.parametrize("dtype", ["float32", "int32", "float16"])
@pytest.mark.parametrize(("k", "m", "n"), [(3, 1, 5), (3, 25, 4567), (8, 132, 10)])
def test_megengine_top_k_ties(k, m, n, dtype):
    x, rng = np.zeros((m, n), dtype), np.random.default_rng(23)
    for row in x:
        row[rng.choice(n, 2, replace=False)] = -1
    check_megengine_modes(x, k)


def test_tim_vx_gru_cell():
    input_kernels = [
        [-0.1201707124710083, 0.051147401332855225, -0.02161085605621338, 0.2582472562789917,
         -0.7641150951385498, 0.27272117137908936, 0.4013441801071167, -0.43467071652412415],
        [-0.34522661566734314, 0.11888366937637329, 0.6542353630065918, 0.6331415176391602,
         -0.2489457130432129, -0.47332942485809326, -0.7532100081443787, 0.46069061756134033],
        [-0.0012096166610717773, -0.05206263065338135, -0.418102502822876, -0.20800292491912842,
         -0.5549647808074951, -0.1337134838104248, 0.14222955703735352, -0.21347862482070923],
    ]  # fmt: skip
    recurrent_kernels = [
        [-0.49559473991394043, -0.10428445041179657, 0.39165210723876953, 0.38152191042900085],
        [0.03387263044714928, -0.39444485306739807, 0.4542817771434784, -0.4098765254020691],
        [-0.5441233515739441, -0.35663682222366333, -0.3120974004268646, 0.6267299056053162],
    ]
    params = js.GRUParams.from_gates(
        np.reshape(input_kernels, (3, 2, 4)), np.reshape(recurrent_kernels, (3, 2, 2))
    )
    h = js.gru_cell(params, jnp.zeros((1, 2)), jnp.array([[1.0, 2.0, 3.0, 4.0]]))
    assert_close(h, [[-0.2719525, -0.5766771]])
