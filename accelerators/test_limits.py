"""The limits of docs/devices.md, on every case, forward and with its gradient."""

import re

import jax
import numpy as np
import optax
import pytest

import jaxseq as js
from accelerators import h100, tpu
from accelerators.cases import CASES, array, batch, ints, with_gradient
from jaxseq._base import loops, platform

STEPS = 8  # Of a recurrence, for each wait.
TRIP = 32  # Launches in one trip of a loop over pairs.

MISSES = {
    # One product of all taps would meet the limit, with scratch of K times the input.
    "conv1d K=31, gradient": {"launches": 41},
    # Exact sums for both operands take a reduction and a sort, where atomics alone would drift.
    "cartesian, gradient": {"launches": 37},
    # Exact sums read the heads of bags apart, and sort the ids. The weights go through both.
    "embedding_bag weighted, gradient": {"moves": 13},
    # Checking the offsets, which marks an overrun in the result, takes launches of its own.
    "map": {"launches": 9},
    "map, gradient": {"launches": 13},
    "group_by, gradient": {"launches": 13},
    # Each of the three products reads its own tiles, where padding reads its operands once.
    "gram, gradient": {"moves": 14},
}
"""Limits that are not met, and the counts that must not grow instead."""

DO_NOT_COMPUTE = """
Batch Decoded GRUParams LSTMParams TopK check rnn_from_torch batches from_list to_list from_arrow
to_arrow from_awkward to_awkward from_torch to_torch
"""

# What may differ between runs on a GPU, as in docs/devices.md: the result, or only the gradient.
UNORDERED = """
sum mean pool var std prod softmax log_softmax logsumexp embedding_bag scatter_add update_rows
ctc_align ctc_decode crf_log_likelihood viterbi
"""
UNORDERED_GRADIENT = """
gather take take_along repeat broadcast cartesian windows conv1d attention knn ctc_loss
"""


def test_every_op_that_computes_has_a_case():
    assert {case.name.split()[0] for case in CASES} == set(js.__all__) - set(DO_NOT_COMPUTE.split())


def size(tree):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def per_step(program, steps):
    return sum(loop.launches for loop in program.loops) / steps


def measure(fn, args, gradient):
    fn, args = with_gradient(fn, args) if gradient else (fn, args)
    moved = size((args, jax.eval_shape(fn, *args)))
    return h100.count(h100.build(fn, *args)), tpu.count(fn, *args), moved


@pytest.mark.parametrize(
    ("case", "gradient"),
    [
        pytest.param(case, gradient, id=case.name + ", gradient" * gradient)
        for case in CASES
        for gradient in [False, True][: 1 + case.smooth]
    ],
)
def test_limits(case, gradient, request, record_property):
    gpu, lowered, moved = measure(case.ours, case.args, gradient)
    their_gpu, their_lowered, _ = measure(case.theirs, case.args, gradient)
    counts = {"launches": gpu.launches, "moves": lowered.moves}
    limits = {
        "launches": max(1.5 * their_gpu.launches, their_gpu.launches + 6),
        "moves": max(1.5 * their_lowered.moves, their_lowered.moves + 4),
    }
    cells = {
        "launches": f"{gpu.launches} / {their_gpu.launches}",
        "moves": f"{lowered.moves} / {their_lowered.moves}",
        "sorts": f"{gpu.sorts} / {their_gpu.sorts}" if gpu.sorts + their_gpu.sorts else "",
        "scratch": f"{gpu.scratch / 1e6:.0f} / {their_gpu.scratch / 1e6:.0f}",
    }
    if case.pairs:  # Padding takes a few launches, and their size is what counts.
        cells["launches"] = f"{gpu.launches} + {per_step(gpu, 1):.0f} a trip"
        del counts["launches"]
    elif gpu.loops:
        cells["launches"] = f"{per_step(gpu, STEPS):.1f} / {per_step(their_gpu, 1):.0f} a step"
    missed = [name for name in counts if counts[name] > limits[name]]
    cells |= {name: f"**{cells[name]}**" for name in missed}
    record_property(
        "cells", {**cells, "name": case.name, "place": CASES.index(case), "gradient": gradient}
    )

    known = MISSES.get(request.node.callspec.id, {})
    assert missed == list(known)
    assert all(counts[name] <= most for name, most in known.items())
    assert not gpu.half_atomics
    may_differ = (UNORDERED + UNORDERED_GRADIENT * gradient).split()
    assert not gpu.unordered_sums or case.name.split()[0] in may_differ or "spread add" in case.name
    assert gpu.scratch <= (32 if case.recurrent else 8) * moved
    if case.recurrent:
        assert gpu.waits == len(gpu.loops)
        assert not case.products or min(loop.products for loop in gpu.loops) >= STEPS
        assert per_step(gpu, STEPS) <= 1.5 * per_step(their_gpu, 1)
    elif case.pairs:
        assert gpu.waits <= 2 * len(gpu.loops)  # Over rows of tiles, and along them.
        assert max(loop.launches for loop in gpu.loops) <= TRIP
    else:
        assert not gpu.waits
        assert not lowered.loops
    if case.name.startswith(("top_k", "kth_value")) and "ragged" not in case.name:
        assert gpu.top_ks == their_gpu.top_ks
        assert gpu.sorts <= their_gpu.sorts


def test_sentences_take_a_handful_of_trips(monkeypatch):
    """Runs a GPU's loop without `jit`, so that its bounds can be read."""
    lengths, bounds, repeat = (
        np.random.default_rng(0).lognormal(3, 0.8, 256).astype(int),
        [],
        loops.repeat,
    )

    def counted(steps, *others):
        if not isinstance(steps, jax.core.Tracer):
            bounds.append(int(steps))
        return repeat(steps, *others)

    r = js.from_lengths(np.ones((lengths.sum(), 12, 32), np.float32), lengths)
    monkeypatch.setattr(loops, "repeat", counted)
    with platform.force("gpu"), jax.disable_jit():
        js.attention(r, r, r)
    assert 1 < bounds[0] == len(bounds) - 1
    assert sum(bounds[1:]) <= 8


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.pairs and case.name != "knn"], ids=repr
)
def test_products_of_tiles_suit_tensor_cores(case):
    fn, args = with_gradient(case.ours, case.args)
    text = jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    shapes = [shape.split("x") for shape in re.findall(r"tensor<([\dx]+)x", "".join(products))]
    assert products
    assert min(int(shape[0]) for shape in shapes) >= 32  # Lanes.
    assert {int(edge) % 16 for shape in shapes for edge in shape[-2:]} == {0}


def test_the_counts_see_what_they_look_for():
    def wasteful(x, index):
        x = jax.lax.while_loop(lambda x: x[0] < 9, lambda x: x.at[index].add(1), x)
        return jax.lax.fori_loop(0, 100, lambda _, x: x[::-1] * x, x.sort())

    args = array(4096, dtype="bfloat16"), ints(99)
    program = h100.count(h100.build(wasteful, *args))
    assert (program.waits, len(program.loops), program.sorts) == (1, 2, 1)
    assert program.launches > 100
    assert program.half_atomics
    assert program.unordered_sums
    assert tpu.count(wasteful, *args) == tpu.Program(moves=2, loops=2)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("mode", ["add", "set", "max"])
def test_writing_a_few_rows_of_a_donated_table_costs_those_rows(mode, dtype):
    args = array(2_000_000, 32, dtype=dtype), array(1000, 32, dtype=dtype), ints(1000)
    executable = h100.build(lambda *args: js.spread(*args, mode=mode), *args, donate_argnums=0)
    assert h100.count(executable).scratch <= 8 * size(args[1:])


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
    executable = h100.build(step, table, state, ids, donate_argnums=(0, 1))
    program = h100.count(executable)
    assert (program.waits, bool(program.half_atomics)) == (0, False)
    assert program.scratch <= 8 * ids.capacity * 32 * 4
    # All that has the shape of the table is its three leaves, and one scatter into each.
    text = executable.as_text()
    assert set(re.findall(r"= \w+\[2000000,32\]\S* ([\w-]+)\(", text)) == {
        "parameter",
        "scatter",
        "fusion",
    }
    assert len(re.findall(r"= \w+\[2000000,32\]\S* fusion\(", text)) == 3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_lookups_in_one_table_share_one_gradient(dtype):
    def loss(table, bags):
        return sum((js.embedding_bag(table, ids) ** 2).sum() for ids in bags)

    table, bags = array(2_000_000, 32, dtype=dtype), [batch(256, 8192, dtype="int32")] * 4
    assert h100.count(h100.build(jax.grad(loss), table, bags)).scratch <= 1.1 * size(table)


@pytest.mark.parametrize("op", [js.softmax, js.std, js.argmax, js.sort])
def test_an_input_that_is_read_twice_is_computed_once(op):
    """Two copies of the computation might round differently."""
    executable = h100.build(lambda r: op(r.with_values(r.values * 1.375)), batch(4096, 2**18, 4))
    assert executable.as_text().count("constant(1.375)") == 1
