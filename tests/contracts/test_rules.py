"""The eight rules of docs/rules.md, each over the small cases of every op in `tests/records`.

Every op goes through all of them on a CPU's kernels. An accelerator's kernels are forced onto the
device at hand, and each goes through them with one op that calls it. Rank promotion and dtype
promotion are set to raise, which is half of rule 8.
"""

import copy
import functools
import inspect
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import PartitionSpec as P

import jaxseq as js
from jaxseq._base.tracing import platform
from tests.records import RECORDS, SMALL, dense
from tests.support import (
    assert_close,
    assert_rows,
    assert_trees_close,
    count_compilations,
    kernels_of,
    missing,
    normal,
    offsets_of,
    random_batch,
    rows,
    stack,
    tail_of,
    two_devices,
)

pytestmark = pytest.mark.usefixtures("unoptimized")

CAPACITY = 13
LENGTHS, OTHER_LENGTHS = [0, 5, 0, 1, 4, 0], [2, 1, 3, 0, 0, 6]
USED = sum(LENGTHS)


@pytest.fixture(autouse=True)
def _strict():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


OTHERS = [op for op in SMALL if not op.basic]
CALLERS = """group_by, prod, max, min, var, associative_scan, windows, conv1d, top_k of slots,
conv1d strided, conv2d, conv_transpose1d, attention, attention by time, knn, matmul,
embedding_bag max, embedding_bag weighted, gru, crf_log_likelihood, ctc_decode, edit_distance,
crop, strided_copy, from_mask, attention pages, linear_attention"""
"""With the basic ops, these call every kernel that differs between a TPU and a CPU."""
CASES = [
    *((op, on) for op in SMALL for on in platform.PLATFORMS if on == "cpu" or op.basic),
    *((op, "tpu") for op in OTHERS if op.name in re.split(r",\s", CALLERS)),
]


@pytest.fixture(scope="module", params=CASES, ids=lambda case: "{} on {}".format(*case))
def case(request):
    """Module scope runs all rules on one op in a row, so that they share compiled code."""
    yield request.param
    compiled.cache_clear()
    if request.param_index % 8 == 7:
        jax.clear_caches()


@pytest.fixture
def op(case):
    with kernels_of(case[1]):
        yield case[0]


def batch(lengths=LENGTHS, row=(2,), **options):
    return random_batch(lengths, row, CAPACITY, **options)


def inputs_of(op, r, seed=0):
    """Every float argument by name. One with a row for each slot gets the tail of the batch."""
    values, inputs = np.asarray(r.values), op.arguments(r, seed)
    for name in (name for name in inputs if op.per(name) == "slot"):
        inputs[name][r.offsets[-1] :] = values.flat[-1] if values.size else 0
    return {"values": values, **inputs}


def apply(op, inputs, offsets):
    arguments = dict(inputs)
    return op(js.Ragged.unchecked(arguments.pop("values"), offsets), arguments)


def reference(op, inputs, offsets):
    arguments = dict(inputs)
    return op.on_each(arguments.pop("values"), offsets, arguments)


def loss(op, inputs, offsets):
    """A scalar that is not linear in the result, and the result."""
    result = apply(op, inputs, offsets)
    out = result.values if isinstance(result, js.Ragged) else result
    return (jnp.sin(out + 1).sum() if op.smooth else inputs["values"][:0].sum()), result


def reference_loss(op, inputs, offsets, direction, step):
    """In float64, `step` along the `direction` that some of the inputs have."""
    moved = {name: np.float64(inputs[name]) + step * np.float64(d) for name, d in direction.items()}
    return sum((np.sin(y + 1) - np.sin(1)).sum() for y in reference(op, inputs | moved, offsets))


def direction_of(inputs):
    return {name: normal(*x.shape, seed=i) for i, (name, x) in enumerate(inputs.items(), 3)}


def gradients_and_result(op):
    return jax.grad(functools.partial(loss, op), has_aux=True)


@functools.cache
def compiled(op):
    return jax.jit(gradients_and_result(op))


def run(op, r):
    return compiled(op)(inputs_of(op, r), r.offsets)


def rows_by_owner(op, grads, offsets):
    """For each argument that sequences do not share, the gradient that each of them has."""
    pers = {name: "slot" if name == "values" else op.per(name) for name in grads}
    return [
        rows(js.Ragged.unchecked(grad, offsets) if pers[name] == "slot" else grad)
        for name, grad in grads.items()
        if pers[name] != "batch"
    ]


def assert_as_reference(op):
    """The result, and the gradient of each argument by finite differences of the reference."""
    r = batch()
    inputs, (grads, result) = inputs_of(op, r), run(op, r)
    assert_rows(result, op.expected(r))
    assert not grads["values"][USED:].any()
    for name, d in direction_of(inputs).items() if op.smooth else ():
        at = [reference_loss(op, inputs, r.offsets, {name: d}, step) for step in (-1e-5, 1e-5)]
        assert grads[name].any(), name
        assert_close(np.vdot(grads[name], d), (at[1] - at[0]) / 2e-5, 1e-4)


def test_every_public_name_has_one_record_with_its_cases():
    assert sorted(record.name for record in RECORDS) == sorted(js.__all__)
    for record in RECORDS:
        assert bool(record.small) != bool(record.host or record.tested_by), record.name
        assert record.large or not record.small, record.name


@pytest.mark.unforced
def test_a_profile_shows_the_public_name(op):
    r = batch()
    jaxpr = jax.make_jaxpr(functools.partial(apply, op))(inputs_of(op, r), r.offsets)
    assert re.search(rf"jaxseq\.{op.record.name}\b", jaxpr.pretty_print(name_stack=True))


def test_the_result_and_gradients_are_those_of_the_reference(op):
    assert_as_reference(op)


@pytest.mark.parametrize(
    "other",
    [(op, on) for op in OTHERS for on in ("gpu", "tpu") if (op, on) not in CASES],
    ids=lambda other: "{} on {}".format(*other),
)
def test_the_kernels_for_an_accelerator_agree(other):
    with kernels_of(other[1]):
        assert_as_reference(other[0])


def test_every_distinct_kernel_for_a_tpu_has_a_caller(monkeypatch):
    """Two are distinct if their code, static options or fused functions differ. Sizes may."""
    kernels, choose = set(), platform._choose

    def recorded(implementations, *device):
        chosen = choose(implementations, *device)
        if chosen is not choose(implementations, "cpu"):
            unmapped = chosen.implementation if isinstance(chosen, platform._Vmapped) else chosen
            kernels.add(re.sub(r" at 0x\w+|\b\d+\b", "", repr(unmapped)))
        return chosen

    monkeypatch.setattr(platform, "_choose", recorded)
    platform._result_shapes.cache_clear()
    jax.clear_caches()
    for op in sorted(SMALL, key=lambda op: (op, "tpu") not in CASES):
        known, r = set(kernels), batch()
        with kernels_of("tpu"):
            jax.eval_shape(gradients_and_result(op), inputs_of(op, r), r.offsets)
        assert (op, "tpu") in CASES or kernels == known, f"Add {op} to CALLERS."
    assert kernels


@pytest.mark.unforced
def test_rule_1_the_gradient_of_each_argument_alone_equals_that_of_all(op):
    if not op.takes:
        pytest.skip(f"{op} has one float argument.")
    r = batch()

    @jax.jit
    def one_by_one(inputs, offsets):
        def alone(name):
            return jax.grad(lambda x: loss(op, inputs | {name: x}, offsets)[0])(inputs[name])

        return {name: alone(name) for name in inputs}

    assert_trees_close(one_by_one(inputs_of(op, r), r.offsets), run(op, r)[0])


def test_rule_1_data_parallel_gradients_equal_those_of_one_device(op):
    """Each device has its own values and lengths, and all share the weights."""
    batches = [batch(), batch(OTHER_LENGTHS, seed=1)]
    own = [inputs_of(op, r, seed) for seed, r in enumerate(batches)]
    weights = {name: own[0][name] for name in op.takes if op.per(name) == "batch"}
    own = [{name: x for name, x in inputs.items() if name not in weights} for inputs in own]

    @jax.shard_map(mesh=two_devices(), in_specs=(P(), P("d"), P("d")), out_specs=(P(), P("d")))
    def sharded(weights, *shard):
        inputs, offsets = jax.tree.map(lambda x: x[0], shard)
        value, result = loss(op, weights | inputs, offsets)
        return jax.lax.psum(value, "d"), jax.tree.map(lambda x: x[None], result)

    step = jax.jit(jax.grad(sharded, (0, 1), has_aux=True))
    (of_weights, of_own), results = step(weights, stack(own), stack([r.offsets for r in batches]))
    grads, expected = stack(
        [compiled(op)(weights | x, r.offsets) for x, r in zip(own, batches, strict=True)]
    )
    assert_trees_close(results, expected)
    assert_trees_close(of_own, {name: grads[name] for name in of_own})
    assert_trees_close(of_weights, {name: grads[name].sum(0) for name in weights})


@pytest.fixture
def compilations(monkeypatch):
    """How many programs each call of a public function or operator has compiled."""
    counts = []

    def counting(fn):
        def counted(*args, **options):
            with count_compilations() as seen:
                result = fn(*args, **options)
            counts.append(len(seen))
            return result

        return counted

    for name in (name for name in js.__all__ if inspect.isfunction(getattr(js, name))):
        monkeypatch.setattr(js, name, counting(getattr(js, name)))
    operators = "__getitem__", "__mul__", "__rtruediv__", "__matmul__", "__array_ufunc__"
    for name in ("map", "mean", *operators):
        monkeypatch.setattr(js.Ragged, name, counting(getattr(js.Ragged, name)))
    return counts, counting


@pytest.mark.unforced
def test_rules_1_and_2_an_eager_call_compiles_once_whatever_the_lengths(op, compilations):
    counts, counting = compilations
    if op.fn.__module__.startswith("jaxseq"):
        op = copy.copy(op)
        op.fn = counting(op.fn)
    first = op(batch())
    assert max(counts) <= 1
    assert_rows(first, op.expected(batch()))
    shapes = [x.shape for x in jax.tree.leaves(first)]
    for r in (batch(OTHER_LENGTHS, seed=1), batch([0] * 6)):
        with count_compilations() as seen:
            result = op(r)
        assert not seen
        assert [x.shape for x in jax.tree.leaves(result)] == shapes
        assert_rows(result, op.expected(r))


def test_rule_1_derivatives_match_finite_differences(op):
    """Reverse, forward and second order, in float64: the x64 half of rule 8."""
    if not op.smooth:
        pytest.skip(f"{op} gives integers or booleans, which have no derivative.")
    r = batch()
    inputs, offsets = jax.tree.map(np.float64, inputs_of(op, r)), np.asarray(r.offsets)
    direction = jax.tree.map(np.float64, direction_of(inputs))
    at = [reference_loss(op, inputs, offsets, direction, step) for step in (-1e-4, 0, 1e-4)]

    def along(tree):
        return sum(jnp.vdot(tree[name], d) for name, d in direction.items())

    def derivatives(inputs, offsets):
        both = jax.value_and_grad(lambda inputs: loss(op, inputs, offsets)[0])
        (_, grads), (slope, curve) = jax.jvp(both, (inputs,), (direction,))
        return along(grads), slope, along(curve)

    with jax.enable_x64(True):
        reverse, forward, second = jax.jit(derivatives)(inputs, offsets)
        assert reverse.dtype == np.float64
    assert_close(reverse, (at[2] - at[0]) / 2e-4)
    assert_close(forward, (at[2] - at[0]) / 2e-4)
    assert_close(second, (at[2] - 2 * at[1] + at[0]) / 1e-8, 1e-4)


def test_rule_1_vmap(op):
    """Over the floats alone, and that over offsets alone. The next test begins with offsets."""
    pair = [batch(tail=1), batch(OTHER_LENGTHS, seed=1, tail=1)]
    inputs, offsets = [inputs_of(op, r, i) for i, r in enumerate(pair)], [r.offsets for r in pair]
    over_floats = jax.vmap(functools.partial(apply, op), (0, None))
    result = jax.jit(jax.vmap(over_floats, (None, 0)))(stack(inputs), stack(offsets))
    singles = [stack([compiled(op)(x, cuts)[1] for x in inputs]) for cuts in offsets]
    assert_trees_close(result, stack(singles))


@pytest.mark.unforced
def test_rule_1_grad_of_shard_map_vmap_scan_and_remat(op):
    """Replicated floats beside sharded offsets, one shard of which is empty."""
    inputs = inputs_of(op, batch(tail=1))
    offsets = np.stack([offsets_of(n) for n in (LENGTHS, OTHER_LENGTHS, [0] * 6, [0] * 6)])

    @jax.shard_map(mesh=two_devices(), in_specs=(P(), P("d")), out_specs=P("d"), check_vma=True)
    def sharded(inputs, offsets):
        one = jax.checkpoint(lambda offsets: loss(op, inputs, offsets))
        return jax.lax.map(jax.vmap(one), offsets[None])

    def summed(inputs):
        losses, results = sharded(inputs, offsets)
        return losses.sum(), jax.tree.map(lambda x: x.reshape(4, *x.shape[2:]), results)

    grads, results = jax.jit(jax.grad(summed, has_aux=True))(inputs)
    singles = stack([compiled(op)(inputs, jnp.asarray(cuts)) for cuts in offsets])
    assert_trees_close(grads, jax.tree.map(lambda x: x.sum(0), singles[0]))
    assert_trees_close(results, singles[1])


@pytest.mark.unforced
def test_rule_1_exports_for_every_platform(op):
    r = batch()
    args = inputs_of(op, r), r.offsets
    exported = jax.export.export(compiled(op), platforms=["cpu", "cuda", "tpu"])(*args)
    assert "callback" not in exported.mlir_module()
    restored = jax.export.deserialize(exported.serialize())
    assert_trees_close(restored.call(*args), run(op, r))


def test_rule_2_no_array_grows_with_both_sizes(op, case):
    count, capacity = 10_007, 100_003
    r = random_batch([0] * count, (2,), capacity)
    target = "tpu" if case[1] == "tpu" else "cpu"  # Only there is `ragged_dot` native.
    traced = compiled(op).trace(inputs_of(op, r), r.offsets)
    text = traced.lower(lowering_platforms=(target,)).as_text()
    sizes = set(re.findall(r"tensor<([\dx]+)x", text))
    assert max(np.prod([int(n) for n in size.split("x")]) for size in sizes) <= 16 * capacity


def assert_inert_tail(op, row):
    grads, result = run(op, batch(row=row, tail=0))
    assert_rows(result, op.expected(batch(row=row)))
    assert all(np.isfinite(grad).all() for grad in grads.values())
    for name in ["values", *(name for name in op.takes if op.per(name) == "slot")]:
        assert not np.asarray(grads[name])[USED:].any()
    for tail in (np.nan, np.inf, -np.inf, 1e30):
        assert_trees_close(run(op, batch(row=row, tail=tail)), (grads, result), 0)


def test_rule_3_the_tail_is_inert(op):
    assert_inert_tail(op, (2,))


def test_rule_3_the_tail_is_inert_in_one_dimension(op):
    assert_inert_tail(op, ())


POISONED = [(1, 0), (1, 2), (1, 4), (3, 5), (4, 6), (4, 9)]
"""Sequences, and a slot of each."""


def poisoned(slot, poison):
    values = np.array(batch().values)
    values[slot] = poison
    return batch().with_values(values)


def test_rule_4_sequences_are_isolated(op):
    def sequences(r):
        grads, result = run(op, r)
        return [rows(result), *rows_by_owner(op, grads, r.offsets)]

    clean = sequences(batch())
    for (victim, slot), poison in itertools.product(POISONED, [np.nan, np.inf, 1e30]):
        for mine, theirs in zip(sequences(poisoned(slot, poison)), clean, strict=True):
            for i in set(range(len(LENGTHS))) - {victim}:
                assert_close(mine[i], theirs[i], 0)


def test_rule_5_empty_sequences_are_ordinary(op):
    r = batch([0] * 6)
    grads, result = run(op, r)
    assert_rows(result, op.expected(r))
    assert_close(grads["values"], np.zeros((CAPACITY, 2)), 0)
    assert all(np.isfinite(grad).all() for grad in grads.values())


@pytest.mark.parametrize(
    ("lengths", "capacity"), [([], 3), ([0, 0], 0), ([], 0)], ids=["B=0", "N=0", "both"]
)
def test_rule_5_zero_sizes_are_ordinary(op, lengths, capacity):
    r = random_batch(lengths, (2,), capacity)
    grads, result = run(op, r)
    assert_rows(result, op.expected(r))
    assert_close(grads["values"], np.zeros((capacity, 2)), 0)


@pytest.mark.parametrize("x64", [False, True], ids=["x32", "x64"])
def test_rule_6_result_dtypes_are_those_of_jnp(op, x64):
    floats = ["float16", "float32"] if x64 else ["float16", "bfloat16"]
    others = ["int64", "uint8"] if x64 else ["int8", "int32", "uint32", "bool"]
    with jax.enable_x64(x64):
        for dtype in floats + ([] if op.floats else others):
            values = jax.ShapeDtypeStruct((CAPACITY, 2), dtype)
            r = js.Ragged.unchecked(values, jax.ShapeDtypeStruct((7,), "int32"))
            result = jax.eval_shape(op, r)
            with jax.numpy_dtype_promotion("standard"):
                assert result.dtype == jax.eval_shape(op.dtype, values).dtype, dtype
            if isinstance(result, js.Ragged):
                assert result.offsets.dtype == np.int32


def test_rule_6_values_in_half_precision_and_integers(op):
    r = batch()
    half = r.with_values(np.asarray(r.values).astype(jnp.bfloat16))
    grads, result = run(op, half)
    assert_rows(result, op.expected(half), 2**-6)
    for grad in grads.values():
        assert grad.dtype == jnp.bfloat16
        assert np.isfinite(np.float32(grad)).all()
    if not op.floats:
        small = r.with_values(np.random.default_rng(0).integers(0, 3, (CAPACITY, 2), np.uint8))
        assert_rows(op(small), op.expected(small))


def test_rule_7_invalid_input_is_never_hidden(op):
    if op.name in ("group_by", "from_segment_ids", "sequence_mask"):
        pytest.skip(f"{op} takes no offsets. Its own bad input is in test_errors.")
    overrun = js.Ragged.unchecked(batch(tail=1).values, jnp.asarray(offsets_of([0, 5, 0, 1, 4, 4])))
    with pytest.raises(ValueError, match="past the capacity"):
        op(overrun)
    result = run(op, overrun)[1]
    sequences = rows(result)
    if op.name != "concatenate 0":  # It reads a second copy, which comes after the bad sequence.
        assert_close(sequences[1], op.expected(batch(tail=1))[1])
        assert sequences[-1].size
    if op.padded and op.name != "to_padded":  # These see only the padded row, which is NaN.
        assert np.isnan(sequences[-1]).any()
        return
    assert not isinstance(result, js.Ragged) or not js.is_valid(result)
    assert_close(sequences[-1], np.full_like(sequences[-1], missing(result.dtype)))


def test_rule_7_nan_is_never_swallowed(op):
    for victim, slot in POISONED:
        r = poisoned(slot, np.nan)
        with np.errstate(all="ignore"):
            expected = op.expected(r)[victim]
        assert np.isnan(rows(run(op, r)[1])[victim]).any() == np.isnan(expected).any()


def test_rule_8_checkify_finds_no_bad_index(op):
    # checkify itself fails on a mapped dynamic_update_slice, so these two are called directly.
    direct = {
        "paste": lambda r: js.paste(r.values, r.values, r.offsets[1:3]),
        "strided_copy": lambda r: dense.strided_copy(r.values, r.offsets[-1], r.values[:2]),
    }
    checked = checkify.checkify(jax.jit(direct.get(op.name, op)), checkify.index_checks)
    assert jax.jit(checked)(batch(tail=0))[0].get() is None


@pytest.mark.unforced
def test_rule_8_debug_nans(op):
    """Differentiating eagerly exposes every residual to the check."""
    r = batch(tail=0)
    with jax.debug_nans(True):
        grads, result = gradients_and_result(op)(inputs_of(op, r), r.offsets)
    assert_trees_close((grads, result), run(op, r))
    assert not isinstance(result, js.Ragged) or not tail_of(result).any()
