"""What holds for every op on an H100 and a TPU, forward and with its gradient."""

import re

import jax
import optax
import pytest
from jax import lax

import jaxseq as js
from tests.accelerators import h100, hlo
from tests.accelerators.gradients import with_gradient
from tests.records import LARGE
from tests.records.shapes import LOGITS, array, batch, half, ints

STEPS = 8  # Of a recurrence, for each wait.


def size(tree):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def compiled(fn, *args, **jit_options):
    """All instructions of the H100's program, and its scratch."""
    program, scratch = h100.program(fn, *args, **jit_options)
    return list(hlo.walk(program)), scratch


def for_tpu(fn, *args):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=("tpu",)).as_text()


def has_half_atomics(ops):
    return any(op.is_atomic and op.width == 2 for op in ops)


def has_unordered_sums(ops):
    return any(op.is_atomic and op.calls[0][-1].opcode in ("add", "multiply") for op in ops)


@pytest.mark.parametrize(
    ("case", "gradient"),
    [
        pytest.param(case, gradient, id=case.name + ", gradient" * gradient)
        for case in LARGE
        for gradient in [False, True][: 1 + case.smooth]
    ],
)
def test_an_op(case, gradient):
    fn, args = with_gradient(case.fn, case.args) if gradient else (case.fn, case.args)
    (ops, scratch), lowered = compiled(fn, *args), for_tpu(fn, *args)
    assert not has_half_atomics(ops)
    if not case.atomics and case.record.atomics not in ["result", "gradient"][: 1 + gradient]:
        assert not has_unordered_sums(ops)
    assert scratch <= (32 if case.recurrent else 8) * size((args, jax.eval_shape(fn, *args)))

    waits = [op for op in ops if op.waits]
    assert all(op.opcode == "while" for op in waits)
    if case.recurrent:
        for trip in (list(hlo.walk(loop.body)) for loop in waits):
            assert not any(op.opcode == "while" for op in trip)
            assert not case.products or sum(op.contracted > 0 for op in trip) >= STEPS
    elif not case.pairs:
        assert not waits
        assert case.counted or "stablehlo.while" not in lowered


@pytest.mark.parametrize("x", [LOGITS, half(LOGITS), ints(64, 50_000), array(2**18, 64)], ids=str)
def test_dense_top_k_takes_the_kernels_that_lax_does(x):
    def kernels(top_k):
        ops, _ = compiled(lambda x: top_k(x, 8), x)
        names = [op.target or op.opcode for op in ops]
        return [sum(kind in name for name in names) for kind in ("topk", "sort")]

    ours, theirs = kernels(js.top_k), kernels(lax.top_k)
    assert ours[0] == theirs[0]
    assert ours[1] <= theirs[1]


@pytest.mark.parametrize(
    "case", [case for case in LARGE if case.pairs and case.name != "knn"], ids=repr
)
def test_products_of_tiles_suit_tensor_cores(case):
    fn, args = with_gradient(case.fn, half(case.args))
    text = jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"dot_general.*\(tensor<(\w+)>, tensor<(\w+)>\) -> tensor<(\w+)>", text)
    assert products
    for types in ([x.split("x") for x in product] for product in products):
        assert [x[-1] for x in types] == ["bf16", "bf16", "f32"]
        assert {int(edge) % 16 for x in types for edge in x[-3:-1]} == {0}


@pytest.mark.parametrize("case", [x for x in LARGE if x.name in ("matmul", "gram")], ids=repr)
def test_a_tpu_takes_ragged_dot_for_all_three_products(case):
    fn, args = with_gradient(case.fn, case.args)
    assert for_tpu(fn, *args).count('chlo.ragged_dot"') == 3


def test_the_checks_see_what_they_look_for():
    def wasteful(x, index):
        x = lax.while_loop(lambda x: x[0] < 9, lambda x: x.at[index].add(1), x)
        return lax.fori_loop(0, 100, lambda _, x: x[::-1] * x, x)

    ops, _ = compiled(wasteful, array(4096, dtype="bfloat16"), ints(99))
    assert [op.waits for op in ops if op.opcode == "while"] == [True, False]
    assert has_half_atomics(ops)
    assert has_unordered_sums(ops)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("mode", ["add", "set", "max"])
def test_writing_a_few_rows_of_a_donated_table_costs_those_rows(mode, dtype):
    args = array(2_000_000, 32, dtype=dtype), array(1000, 32, dtype=dtype), ints(1000)
    _, scratch = compiled(lambda *args: js.spread(*args, mode=mode), *args, donate_argnums=0)
    assert scratch <= 8 * size(args[1:])


@pytest.mark.parametrize(("dtype", "power"), [("float32", 2), ("bfloat16", 2), ("float32", 1)])
def test_a_training_step_on_a_donated_table_costs_the_rows_it_touches(dtype, power):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.01))

    def step(table, state, ids):
        rows, local = js.unique_ids(ids, len(table))
        part = js.gather(table, rows, fill=0)
        loss = jax.value_and_grad(lambda part: (js.embedding_bag(part, local) ** power).sum())
        value, grads = loss(part)
        return value, js.update_rows(optimizer, table, state, rows, grads)

    table, ids = array(2_000_000, 32, dtype=dtype), batch(1024, 20_480, dtype="int32")
    state = jax.eval_shape(optimizer.init, table)
    ops, scratch = compiled(step, table, state, ids, donate_argnums=(0, 1))
    assert not any(op.waits for op in ops)
    assert not has_half_atomics(ops)
    assert scratch <= 8 * ids.capacity * 32 * 4
    # All that has the shape of the table is its three leaves, and one scatter into each.
    large = [op.opcode for op in ops if [shape for _, shape in op.results] == [table.shape]]
    assert set(large) == {"parameter", "scatter", "fusion"}
    assert large.count("fusion") == 3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_lookups_in_one_table_share_one_gradient(dtype):
    def loss(table, bags):
        return sum((js.embedding_bag(table, ids) ** 2).sum() for ids in bags)

    table, bags = array(2_000_000, 32, dtype=dtype), [batch(256, 8192, dtype="int32")] * 4
    assert compiled(jax.grad(loss), table, bags)[1] <= 1.1 * size(table)


@pytest.mark.parametrize("op", [js.softmax, js.std, js.argmax, js.sort])
def test_an_input_that_is_read_twice_is_computed_once(op):
    """Two copies of the computation might round differently."""
    executable = h100.build(lambda r: op(r.with_values(r.values * 1.375)), batch(4096, 2**18, 4))
    assert executable.as_text().count("constant(1.375)") == 1
