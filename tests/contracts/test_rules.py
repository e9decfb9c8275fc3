"""The eight rules of docs/rules.md, each over the table of every public op.

Each runs on the kernels of every platform, forced onto the device at hand, and with rank promotion
and dtype promotion set to raise, which is half of rule 8.
"""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import PartitionSpec as P

import jaxseq as js
from jaxseq._base import platform
from tests import table
from tests.support import (
    assert_close,
    assert_rows,
    assert_trees_close,
    count_compilations,
    normal,
    offsets_of,
    random_batch,
    rows,
    stack,
    tail_of,
)
from tests.table import BASIC, EXEMPT, OPS

pytestmark = pytest.mark.usefixtures("unoptimized")

CAPACITY = 13
LENGTHS, OTHER_LENGTHS = [0, 5, 0, 1, 4, 0], [2, 1, 3, 0, 0, 6]
USED = sum(LENGTHS)


@pytest.fixture(autouse=True)
def _strict():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


# These only combine kernels that other ops take through all rules on a TPU's forms.
COMBINED = """
mean pool min first last std all argmin log_softmax where shift resize split unique quantile
cartesian from_mask from_lengths from_padded sequence_mask map Ragged repeat reshape gru_cell
lstm_cell lstm rnn ctc_loss ctc_align ctc_decode viterbi edit_distance
"""
OTHERS = [op for op in OPS if op.name not in BASIC]
USUAL = [(op, on) for op in OPS for on in platform.PLATFORMS if on == "cpu" or op.name in BASIC]
EXHAUSTIVE = [(op, "tpu") for op in OTHERS if op.name.split()[0] not in COMBINED.split()]


@pytest.fixture(
    scope="module",
    params=[*USUAL, *(pytest.param(case, marks=pytest.mark.exhaustive) for case in EXHAUSTIVE)],
    ids=lambda case: "{} on {}".format(*case),
)
def case(request):
    """Module scope runs all rules on one op in a row, so that they share compiled code."""
    yield request.param
    compiled.cache_clear()
    if request.param_index % 8 == 7:
        jax.clear_caches()


@pytest.fixture
def op(case):
    with platform.force(case[1]):
        yield case[0]


def batch(lengths=LENGTHS, row=(2,), **options):
    return random_batch(lengths, row, CAPACITY, **options)


def expected(op, r):
    return [op.reference(seq.astype(np.float64)) for seq in rows(r)]


def loss(op, values, offsets):
    """A scalar that is not linear in the result, and the result."""
    result = op.fn(js.Ragged.unchecked(values, offsets))
    out = result.values if isinstance(result, js.Ragged) else result
    return (jnp.sin(out + 1).sum() if op.smooth else values[:0].sum()), result


def reference_loss(op, values, offsets):
    seqs = np.split(values, offsets[1:])[:-1]
    return sum((np.sin(op.reference(seq) + 1) - np.sin(1)).sum() for seq in seqs)


def gradient_and_result(op):
    return jax.grad(functools.partial(loss, op), has_aux=True)


@functools.cache
def compiled(op):
    return jax.jit(gradient_and_result(op))


def run(op, r):
    return compiled(op)(r.values, r.offsets)


def test_every_public_name_is_in_the_table_or_exempt():
    tested = {op.name.split()[0] for op in OPS}
    assert tested | set(EXEMPT) == set(js.__all__)
    assert not tested & set(EXEMPT)


@pytest.mark.parametrize("on", ["gpu", "tpu"])
@pytest.mark.parametrize("other", OTHERS, ids=repr)
def test_the_kernels_for_an_accelerator_agree(other, on):
    r = batch()
    with platform.force(on):
        grad, result = run(other, r)
    assert_rows(result, expected(other, r))
    x, direction = np.float64(r.values), np.float64(normal(CAPACITY, 2, seed=3))
    assert not grad[USED:].any()
    if other.smooth:
        at = [
            reference_loss(other, x + h * direction, np.asarray(r.offsets)) for h in (-1e-4, 1e-4)
        ]
        assert_close(np.vdot(grad, direction), (at[1] - at[0]) / 2e-4, 1e-4)


@pytest.mark.unforced
@pytest.mark.sweep
def test_rule_1_eager_calls_compile_once(op):
    first, second = batch(), batch(OTHER_LENGTHS, seed=1)
    with count_compilations() as seen:
        assert_rows(op.fn(first), expected(op, first))
    assert len(seen) <= 1 or not op.single
    with count_compilations() as seen:
        assert_rows(op.fn(second), expected(op, second))
    assert not seen


def test_rule_1_derivatives_match_finite_differences(op):
    """Reverse, forward and second order, in float64: the x64 half of rule 8."""
    if not op.smooth:
        pytest.skip(f"{op} gives integers or booleans, which have no derivative.")
    r = batch()
    x, offsets, direction = (
        np.float64(r.values),
        np.asarray(r.offsets),
        np.float64(normal(CAPACITY, 2, seed=3)),
    )
    at = [reference_loss(op, x + step * direction, offsets) for step in (-1e-4, 0, 1e-4)]

    def derivatives(x, offsets):
        both = jax.value_and_grad(lambda x: loss(op, x, offsets)[0])
        (_, grad), (slope, curve) = jax.jvp(both, (x,), (direction,))
        return jnp.vdot(grad, direction), slope, jnp.vdot(curve, direction)

    with jax.enable_x64(True):
        reverse, forward, second = jax.jit(derivatives)(x, offsets)
        assert reverse.dtype == np.float64
    assert_close(reverse, (at[2] - at[0]) / 2e-4)
    assert_close(forward, (at[2] - at[0]) / 2e-4)
    assert_close(second, (at[2] - 2 * at[1] + at[0]) / 1e-8, 1e-4)


@pytest.mark.sweep
def test_rule_1_vmap(op):
    """Over values alone, and that over offsets alone. The next test begins with offsets."""
    pair = [batch(tail=1), batch(OTHER_LENGTHS, seed=1)]
    over_values = jax.vmap(op.fn, [js.Ragged.unchecked(0, None)])
    result = jax.jit(jax.vmap(over_values, [js.Ragged.unchecked(None, 0)]))(stack(pair))
    singles = [stack([run(op, a.with_values(b.values))[1] for b in pair]) for a in pair]
    assert_trees_close(result, stack(singles))


def test_rule_1_grad_of_shard_map_vmap_scan_and_remat(op):
    """Replicated values beside sharded offsets, one shard of which is empty."""
    values = batch(tail=1).values
    offsets = np.stack([offsets_of(n) for n in (LENGTHS, OTHER_LENGTHS, [0] * 6, [0] * 6)])
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("d")), out_specs=P("d"), check_vma=True)
    def sharded(values, offsets):
        one = jax.checkpoint(lambda offsets: loss(op, values, offsets))
        return jax.lax.map(jax.vmap(one), offsets[None])

    def summed(values):
        losses, results = sharded(values, offsets)
        return losses.sum(), jax.tree.map(lambda x: x.reshape(4, *x.shape[2:]), results)

    grad, results = jax.jit(jax.grad(summed, has_aux=True))(values)
    singles = [compiled(op)(values, jnp.asarray(cuts)) for cuts in offsets]
    assert_close(grad, sum(single[0] for single in singles))
    assert_trees_close(results, stack([single[1] for single in singles]))


@pytest.mark.unforced
@pytest.mark.sweep
def test_rule_1_exports_for_every_platform(op):
    r = batch()
    exported = jax.export.export(compiled(op), platforms=["cpu", "cuda", "tpu"])(
        r.values, r.offsets
    )
    assert "callback" not in exported.mlir_module()
    restored = jax.export.deserialize(exported.serialize())
    assert_trees_close(restored.call(r.values, r.offsets), run(op, r))


@pytest.mark.unforced
@pytest.mark.sweep
def test_rule_2_new_lengths_never_retrace(op):
    chex.clear_trace_counter()
    traced_once = jax.jit(chex.assert_max_traces(lambda r: op.fn(r), n=1))
    for lengths in (LENGTHS, OTHER_LENGTHS, [0] * 6):
        r = batch(lengths, row=())
        assert_rows(traced_once(r), expected(op, r))


@pytest.mark.sweep
def test_rule_2_no_array_grows_with_both_sizes(op):
    count, capacity = 10_007, 100_003
    shapes = (
        jax.ShapeDtypeStruct((capacity, 2), "float32"),
        jax.ShapeDtypeStruct((count + 1,), "int32"),
    )
    sizes = re.findall(r"tensor<([\dx]+)x", compiled(op).lower(*shapes).as_text())
    assert max(np.prod([int(n) for n in size.split("x")]) for size in set(sizes)) <= 16 * capacity


@pytest.mark.parametrize("row", [(), (2,)], ids=["1-D", "2-D"])
def test_rule_3_the_tail_is_inert(op, row):
    grad, result = run(op, batch(row=row, tail=0))
    assert_rows(result, expected(op, batch(row=row)))
    assert np.isfinite(grad).all()
    assert not grad[USED:].any()
    for tail in (np.nan, np.inf, -np.inf, 1e30):
        assert_trees_close(run(op, batch(row=row, tail=tail)), (grad, result), 0)


def test_rule_4_sequences_are_isolated(op):
    r = batch()
    grad, result = run(op, r)
    for victim, slot in [(1, 0), (1, 4), (3, 5), (4, 6), (4, 9)]:
        for poison in (np.nan, np.inf, 1e30):
            values = np.array(r.values)
            values[slot] = poison
            their_grad, their_result = run(op, r.with_values(values))
            for clean, dirty in [
                (result, their_result),
                (r.with_values(grad), r.with_values(their_grad)),
            ]:
                for i in set(range(len(r))) - {victim}:
                    assert_close(rows(dirty)[i], rows(clean)[i], 0)


@pytest.mark.parametrize(
    ("lengths", "capacity"),
    [([0] * 6, CAPACITY), ([], 3), ([0, 0], 0), ([], 0)],
    ids=["all empty", "B=0", "N=0", "both"],
)
@pytest.mark.sweep
def test_rule_5_empty_is_ordinary(op, lengths, capacity):
    r = random_batch(lengths, (2,), capacity)
    grad, result = run(op, r)
    assert_rows(result, expected(op, r))
    assert_close(grad, np.zeros((capacity, 2)), 0)


@pytest.mark.parametrize("x64", [False, True], ids=["x32", "x64"])
@pytest.mark.sweep
def test_rule_6_result_dtypes_are_those_of_jnp(op, x64):
    floats = ["float16", "float32"] if x64 else ["float16", "bfloat16"]
    others = ["int64", "uint8"] if x64 else ["int8", "int32", "uint32", "bool"]
    with jax.enable_x64(x64):
        for dtype in floats + ([] if op.floats else others):
            values = jax.ShapeDtypeStruct((CAPACITY, 2), dtype)
            r = js.Ragged.unchecked(values, jax.ShapeDtypeStruct((7,), "int32"))
            result = jax.eval_shape(op.fn, r)
            with jax.numpy_dtype_promotion("standard"):
                assert result.dtype == jax.eval_shape(op.dtype, values).dtype, dtype
            if isinstance(result, js.Ragged):
                assert result.offsets.dtype == np.int32


@pytest.mark.sweep
def test_rule_6_values_in_half_precision_and_integers(op):
    r = batch()
    half = r.with_values(np.asarray(r.values).astype(jnp.bfloat16))
    grad, result = run(op, half)
    assert_rows(result, expected(op, half), 2**-6)
    assert grad.dtype == jnp.bfloat16
    assert np.isfinite(np.float32(grad)).all()
    if not op.floats:
        small = r.with_values(np.random.default_rng(0).integers(0, 3, (CAPACITY, 2), np.uint8))
        assert_rows(op.fn(small), expected(op, small))


def test_rule_7_invalid_input_is_never_hidden(op):
    if op.name in ("group_by", "from_segment_ids", "sequence_mask"):
        pytest.skip(f"{op} takes no offsets. Its own bad input is in test_errors.")
    overrun = js.Ragged.unchecked(batch(tail=1).values, jnp.asarray(offsets_of([0, 5, 0, 1, 4, 4])))
    with pytest.raises(ValueError, match="past the capacity"):
        op.fn(overrun)
    result = run(op, overrun)[1]
    if isinstance(result, js.Ragged) and op.name not in ("from_padded", "from_mask"):
        assert not js.is_valid(result)
    else:
        assert_close(rows(result)[1], op.reference(np.float64(overrun.values[:5])))
        assert not op.smooth or np.isnan(rows(result)[-1]).any()


@pytest.mark.sweep
def test_rule_8_checkify_finds_no_bad_index(op):
    # checkify itself fails on a mapped dynamic_update_slice, so these two are called directly.
    direct = {
        "paste": lambda r: js.paste(r.values, r.values, r.offsets[1:3]),
        "strided_copy": lambda r: table.strided_copy(r.values, r.offsets[-1]),
    }
    checked = checkify.checkify(jax.jit(direct.get(op.name, op.fn)), checkify.index_checks)
    assert jax.jit(checked)(batch(tail=0))[0].get() is None


@pytest.mark.sweep
def test_rule_8_debug_nans(op):
    """Differentiating eagerly exposes every residual to the check."""
    r = batch(tail=0)
    with jax.debug_nans(True):
        grad, result = gradient_and_result(op)(r.values, r.offsets)
    assert_trees_close((grad, result), run(op, r))
    assert not isinstance(result, js.Ragged) or not tail_of(result).any()
