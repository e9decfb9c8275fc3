"""A setting inside a jitted function holds for kernels and rules that are traced later."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq as js
from tests.records import SMALL
from tests.support import assert_trees_close, random_batch, total

R = random_batch([3, 0, 4], (2,), tail=0)
CONVOLUTIONS = "conv1d", "conv2d", "conv_transpose1d"
PRODUCTS = "attention", "matmul", "gram", "knn", *CONVOLUTIONS, "gru", "lstm", "rnn", "scan"


def with_gradient(op, setting):
    """The gradient is of a jitted function, and so is traced after the setting has ended."""

    @jax.jit
    def loss(values, arguments):
        with setting():
            return total(op(R.with_values(values), arguments)).astype(np.float32)

    return jax.jit(jax.value_and_grad(loss, (0, 1))), (R.values, op.arguments(R))


@pytest.mark.parametrize("target", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize("op", [op for op in SMALL if op.record.name in PRODUCTS], ids=repr)
def test_every_product_has_the_precision_of_the_call(op, target):
    def precisions(inside, outside):
        fn, args = with_gradient(op, lambda: jax.default_matmul_precision(inside))
        with jax.default_matmul_precision(outside):
            text = fn.trace(*args).lower(lowering_platforms=(target,)).as_text()
        products = re.findall(r"(?:dot_general|ragged_dot|convolution).*", text)
        return sorted("HIGHEST" in product for product in products)

    assert precisions("highest", None) == precisions("highest", "highest")


@pytest.mark.parametrize("name", ["sum", "softmax", "cumsum", "sort", "reverse", "gram"])
def test_x64_inside_a_jitted_function(name):
    def run(r):
        with jax.enable_x64(True):
            result = getattr(js, name)(r.astype(np.float64))
            assert result.dtype == np.float64
            return result.astype(np.float32)

    assert_trees_close(jax.jit(run)(R), getattr(js, name)(R))


def test_attention_and_its_gradient_under_x64_inside_a_jitted_function():
    def loss(r, dtype):
        return jnp.sum(js.attention(*[r.astype(dtype)] * 3).values ** 2).astype(np.float32)

    def inside(values):
        with jax.enable_x64(True):
            return jax.grad(lambda x: loss(R.with_values(x), np.float64))(values)

    expected = jax.grad(lambda x: loss(R.with_values(x), np.float32))(R.values)
    assert_trees_close(jax.jit(inside)(R.values), expected)
