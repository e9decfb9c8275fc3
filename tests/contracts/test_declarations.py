"""What the author of an op gets from `@op`."""

import jax
import jax.numpy as jnp
import pytest
from jax import Array

import jaxseq as js
from jaxseq import Ragged
from jaxseq._core.op import op
from jaxseq._core.roles import Count, PerSequence, PerSlot, Rows, Shared
from tests.support import assert_close, count_compilations, lists

R = js.from_list([[1.0, 2.0], [3.0]], capacity=5)


def no_role(r: Ragged, x: Array) -> PerSlot[Array]: ...
def no_annotation(r: Ragged, x) -> PerSlot[Array]: ...
def no_result(r: Ragged) -> tuple[PerSlot[Array], Array]: ...
def no_batch(x: Shared[Array]) -> PerSlot[Array]: ...
def no_sizes(x: Rows[Array]) -> Rows[Array]: ...


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (no_role, "its argument x"),
        (no_annotation, "its argument x"),
        (no_result, "its result"),
        (no_batch, "no Ragged argument"),
        (no_sizes, "needs sizes="),
    ],
)
def test_what_is_not_declared_is_an_error_at_once(kernel, message):
    with pytest.raises(TypeError, match=message):
        op(cost=1)(kernel)


def test_a_kernel_sees_the_true_sizes_by_default():
    @op
    def share(r: Ragged) -> PerSequence[Array]:
        return js.sum(r) / len(r)

    assert share(R).tolist() == [1.5, 1.5]


def test_a_padded_kernel_gets_a_true_size_as_a_count():
    @op(cost=1)
    def share(r: Ragged, *, batch: Count[int]) -> PerSequence[Array]:
        return js.sum(r) / batch

    assert share(R, batch=2).tolist() == [1.5, 1.5]
    with count_compilations() as seen:
        assert share(R[:1], batch=1).tolist() == [3]
    assert not seen


@op(cost=1)
def affine(r: Ragged, gain: PerSequence[Array], bias: PerSlot[Array]) -> PerSlot[Array]:
    return jnp.where(r.mask, r.values * js.broadcast(gain, r).values + bias, 0)


@pytest.mark.parametrize("run", [affine, jax.jit(affine)], ids=["eager", "jit"])
def test_arguments_for_each_sequence_and_slot(run):
    assert lists(run(R, jnp.array([2, 3]), R)) == [[3, 6], [12]]
    assert lists(run(R, 2, R.values)) == [[3, 6], [9]]
    nested = Ragged(R, [0, 2])
    assert lists(run(nested, js.sum(nested), nested)) == [[[4, 8], [12]]]
    with pytest.raises(ValueError, match="gain must have one row for each of the 2 sequences"):
        run(R, jnp.ones(3), R)


def test_an_argument_with_other_offsets_is_bad_input():
    other = Ragged(R.values, [0, 1, 3])
    with pytest.raises(ValueError, match="r and bias must have equal offsets"):
        affine(R, 1, other)
    assert_close(js.sum(jax.jit(affine)(R, 1, R)), [6, 6])
    assert not js.is_valid(jax.jit(affine)(R, 1, other))
