"""`scan` with other libraries' cells, and the built-in layers."""

import dataclasses

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.test_util import check_grads

import jaxseq as js
from tests.references import reference_layer, reference_step
from tests.support import (
    assert_close,
    assert_rows,
    assert_trees_close,
    lists,
    normal,
    ragged,
    random_batch,
    rows,
)

pytestmark = pytest.mark.usefixtures("unoptimized")

KEY, LENGTHS = jax.random.key(0), [0, 3, 1, 0, 2]
BATCH = random_batch(LENGTHS, (3,))
GRU, LSTM = js.GRUParams.init(KEY, 3, 4), js.LSTMParams.init(KEY, 3, 4)


def python_loop(f, init, r, reverse=False):
    """What `scan` returns, with the outputs as one array without a tail."""
    finals, outputs = [], []
    for i, seq in enumerate(rows(r)):
        carry, ys = jax.tree.map(lambda x, i=i: x[i], init), []
        for x in seq[::-1] if reverse else seq:
            carry, y = f(carry, x)
            ys.append(y)
        finals.append(carry)
        outputs += ys[::-1] if reverse else ys
    return tuple(jax.tree.map(lambda *xs: jnp.stack(xs), *items) for items in (finals, outputs))


def linen_cell():
    cell, state = nn.LSTMCell(4), (normal(5, 4), normal(5, 4, seed=1))
    return cell.init(KEY, state, normal(5, 3)), lambda w: lambda c, x: cell.apply(w, c, x), state


def nnx_cell():
    from flax import nnx

    graph, weights, rest = nnx.split(nnx.GRUCell(3, 4, rngs=nnx.Rngs(0)), nnx.Param, ...)
    return weights, lambda w: nnx.merge(graph, w, rest), normal(5, 4)


def equinox_cell():
    return eqx.nn.GRUCell(3, 4, key=KEY), lambda cell: lambda h, x: (cell(x, h),) * 2, normal(5, 4)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    "build", [linen_cell, pytest.param(nnx_cell, marks=pytest.mark.needs("flax.nnx")), equinox_cell]
)
def test_scan_runs_the_cells_of_other_libraries(build, reverse):
    weights, bind, init = build()

    def with_scan(f, init):
        final, ys = js.scan(f, init, BATCH, reverse=reverse)
        return final, ys.values[: sum(LENGTHS)]

    def results(run):
        def loss(weights, init):
            result = run(bind(weights), init)
            return sum(jnp.sin(x).sum() for x in jax.tree.leaves(result)), result

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(weights, init)

    expected = results(lambda f, init: python_loop(f, init, BATCH, reverse))
    assert_trees_close(results(with_scan), expected)
    assert_trees_close(with_scan(bind(weights), init), expected[1])


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_linen_modules_initialise_inside_map_and_scan(transform):
    class Encoder(nn.Module):
        @nn.compact
        def __call__(self, x):
            return js.scan(nn.GRUCell(4), jnp.zeros((len(x), 4)), x.map(nn.Dense(2)))[0]

    variables = transform(Encoder().init)(KEY, BATCH)
    dense, cell = variables["params"]["Dense_0"], variables["params"]["GRUCell_0"]
    expected = js.gru(js.GRUParams.from_flax(cell), BATCH @ dense["kernel"] + dense["bias"])[0]
    assert_close(transform(Encoder().apply)(variables, BATCH), expected)


@pytest.mark.parametrize("tail", [1, 40_000], ids=["one loop", "a loop for each width"])
def test_scan_takes_pytrees_with_integers_and_keys(tail):
    x = ragged([[1, 2, 3], [], [4]], tail=[np.nan] * tail)
    xs = {"x": x, "skip": x == 2}

    def run(scale):
        def f(carry, item):
            total, count, key = carry
            total = total * scale + jnp.where(item["skip"], 0, item["x"])
            return (total, count + 1, jax.random.fold_in(key, 0)), {
                "at": count,
                "total": total,
                "one": 1,
            }

        final, ys = js.scan(f, (jnp.zeros(3), jnp.zeros(3, int), jax.random.split(KEY, 3)), xs)
        return final[0].sum(), (final, ys)

    grad, (final, ys) = jax.grad(run, has_aux=True)(2.0)
    assert (grad, final[1].tolist()) == (4, [3, 0, 1])
    assert final[2][2] == jax.random.fold_in(jax.random.split(KEY, 3)[2], 0)
    assert {name: lists(y) for name, y in ys.items()} == {
        "at": [[0, 1, 2], [], [0]],
        "total": [[1, 2, 7], [], [4]],
        "one": [[1, 1, 1], [], [1]],
    }


def test_scan_without_outputs_or_carry():
    x = ragged([[1, 2], [3]])
    assert js.scan(lambda c, x: (c + x, None), jnp.zeros(2), x)[0].tolist() == [3, 3]
    doubled = jax.grad(
        lambda v: js.scan(lambda c, x: (c, 2 * x), (), x.with_values(v))[1].values.sum()
    )
    assert doubled(x.values).tolist() == [2, 2, 2]


def test_second_order_when_an_output_has_no_direct_tangent():
    r = ragged([[1, 2, 3]])

    def loss(w):  # The outputs are 0, w and w * w + 2 * w.
        return js.scan(lambda c, x: (w * (c + x), (c, x)), jnp.zeros(1), r)[1][0].values.sum()

    assert jax.grad(jax.grad(loss))(5.0) == jax.hessian(loss)(5.0) == 2


def test_a_cell_that_is_singular_off_the_data_has_finite_gradients():
    def loss(w, r):
        return js.scan(lambda c, x: (c + w * jnp.log(x - 1), c), jnp.zeros(2), r)[0].sum()

    assert_close(jax.grad(loss)(1.0, ragged([[3, 5], []], tail=[0, 1])), np.log(8))
    assert jax.grad(loss)(1.0, ragged([[], []], tail=[0, 1, 0, 1])) == 0


@pytest.mark.parametrize(
    ("batch", "size", "reverse"),
    [
        *((batch, 1, reverse) for batch in (1, 5, 6, 300) for reverse in (False, True)),
        *((40, size, size % 2 == 1) for size in (31, 32, 68, 69, 256)),
        (600, 256, True),
        (1025, 600, False),
    ],
)
def test_every_lane_width_visits_every_slot_in_order(batch, size, reverse, platform):
    rng, capacity = np.random.default_rng(batch), 12 * batch
    init = np.arange(batch)[:, None].repeat(size, 1)
    run = jax.jit(lambda r: js.scan(lambda c, x: (3 * c + x, c[-1]), init, r, reverse=reverse))
    for longest in (0, 2, 5, batch // 2, batch, 4 * batch):
        lengths = rng.integers(0, 6, batch) if longest else np.full(batch, 12)
        lengths[: batch // 40 * bool(longest)] = min(longest, 60)  # For a middle width.
        lengths[rng.integers(batch)] = longest or 12
        r = js.from_lengths(rng.integers(0, 99, capacity), lengths)
        finals, outputs = [], []
        for carry, seq in enumerate(rows(r)):
            ys = []
            for x in seq[::-1] if reverse else seq:
                ys.append(carry)
                carry = (3 * carry + int(x) + 2**31) % 2**32 - 2**31
            finals.append(carry)
            outputs.append(np.int32(ys[::-1] if reverse else ys))
        final, ys = run(r.with_values(np.asarray(r.values)[:, None].repeat(size, 1)))
        assert final.T.tolist() == [finals] * size
        assert_rows(ys, outputs)


@pytest.mark.parametrize(("reset_after", "reverse"), [(True, False), (False, True)])
def test_gradients_where_a_narrow_loop_finishes_the_long_sequences(reset_after, reverse):
    """Under vmap, where the batches must agree on the number of steps of each loop."""
    params = js.GRUParams.init(KEY, 2, 32, reset_after=reset_after)
    lengths = np.array([[3] * 30 + [90, 0], [40] + [4] * 31])
    x, direction = normal(190, 2), normal(32, 96, seed=1)

    def ours(kernel, lengths):
        moved = dataclasses.replace(params, recurrent_kernel=kernel)
        return js.gru(moved, js.from_lengths(x, lengths), reverse=reverse)[1].values.sum()

    def looped(step, lengths):
        kernel = np.float64(params.recurrent_kernel) + step * direction
        moved = dataclasses.replace(params, recurrent_kernel=kernel)
        seqs = [s[::-1] if reverse else s for s in rows(js.from_lengths(x, lengths))]
        return sum(reference_layer(moved, np.float64(s))[1].sum() for s in seqs)

    run = jax.jit(jax.vmap(jax.value_and_grad(ours), (None, 0)))
    for value, grad, counts in zip(*run(params.recurrent_kernel, lengths), lengths, strict=True):
        assert_close(value, looped(0, counts), 1e-4)
        slope = (looped(1e-5, counts) - looped(-1e-5, counts)) / 2e-5
        assert_close(np.vdot(grad, direction), slope, 1e-4)


@pytest.mark.parametrize("reset_after", [True, False])
def test_gru_from_gates_with_a_state(reset_after):
    gates = normal(3, 4, 3), normal(3, 4, 4, seed=1), normal(3, 4, seed=2), normal(3, 4, seed=3)
    params, h = js.GRUParams.from_gates(*gates, reset_after=reset_after), normal(5, 4, seed=4)
    assert_close(params.recurrent_kernel[:, 4:8], gates[1][1].T)
    final, outputs = js.gru(params, BATCH, state=h)
    expected = [
        reference_layer(params, seq, h=first) for seq, first in zip(rows(BATCH), h, strict=True)
    ]
    assert_rows(final, [pair[0] for pair in expected])
    assert_rows(outputs, [pair[1] for pair in expected])
    x, h = normal(2, 5, 3), normal(2, 5, 4, seed=1)
    assert_close(js.gru_cell(params, h, x), reference_step(params, (h, None), x)[0])


def test_check_grads_in_weights_state_and_inputs():
    def run(params, state, values):
        final, outputs = js.gru(params, BATCH.with_values(values), state=state, reverse=True)
        return final, outputs.values

    with jax.enable_x64(True):
        args = jax.tree.map(np.float64, (GRU, normal(5, 4), normal(BATCH.capacity, 3)))
        check_grads(jax.jit(run), args, order=2, modes=["fwd", "rev"])


@pytest.mark.parametrize(("layer", "params"), [(js.gru, GRU), (js.lstm, LSTM)], ids=["gru", "lstm"])
def test_streaming_equals_one_run(layer, params):
    final, outputs = layer(params, BATCH)
    state, head = layer(params, js.slice(BATCH, 0, length=1, clip=True))
    state, rest = layer(params, js.slice(BATCH, 1, length=9, clip=True), state=state)
    assert_trees_close(state, final)
    assert_rows(js.concatenate([head, rest], axis=1), rows(outputs))


@pytest.mark.parametrize("module", ["GRU", "LSTM"])
@pytest.mark.needs("torch")
def test_dense_input_matches_a_live_torch_module(module):
    import torch

    net, x = (
        getattr(torch.nn, module)(3, 4, num_layers=2, bidirectional=True, batch_first=True),
        normal(2, 5, 3),
    )
    with torch.no_grad():
        outputs, state = net(torch.tensor(x))
    assert_trees_close(js.rnn(js.rnn_from_torch(net.state_dict()), x), (state, outputs))
    assert js.rnn_from_torch(net.bfloat16().state_dict())[0][0].input_kernel.dtype == jnp.bfloat16


H, X = normal(5, 4), normal(5, 3, seed=1)


def scrambled(tree):
    """Flax starts its biases at zero."""
    return jax.tree.map(lambda w: normal(*w.shape, seed=w.size) + w, tree)


def test_from_a_linen_cell():
    cell = nn.GRUCell(4)
    variables = scrambled(cell.init(KEY, H, X))
    params = js.GRUParams.from_flax(variables["params"])
    assert_close(js.gru_cell(params, H, X), cell.apply(variables, H, X)[0])


@pytest.mark.needs("flax.nnx")
def test_from_an_nnx_cell():
    from flax import nnx

    weights, bind, _ = nnx_cell()
    weights = scrambled(weights)
    params = js.GRUParams.from_flax(nnx.to_pure_dict(weights))
    assert_close(js.gru_cell(params, H, X), bind(weights)(H, X)[0])


@pytest.mark.needs("torch")
def test_from_a_torch_cell():
    import torch

    cell = torch.nn.GRUCell(3, 4)
    params = js.GRUParams.from_torch(dict(cell.named_parameters()))
    assert_close(js.gru_cell(params, H, X), cell(torch.tensor(X), torch.tensor(H)).detach())


def test_bfloat16_rounds_only_at_the_end():
    params = js.LSTMParams.init(KEY, 3, 4, dtype=jnp.bfloat16)
    r = random_batch([300, 2], (3,)).astype(jnp.bfloat16)
    (h, _), outputs = js.lstm(params, r)
    assert (h.dtype, outputs.dtype) == (jnp.bfloat16, jnp.bfloat16)
    assert_rows(outputs, [reference_layer(params, np.float64(seq))[1] for seq in rows(r)], 2**-9)
    assert jax.eval_shape(js.gru, GRU, r)[0].dtype == np.float32


def test_a_single_lane_idles_while_a_longer_batch_runs():
    def run(lengths):
        return js.scan(
            lambda c, x: (c + x,) * 2, jnp.zeros(1), js.from_lengths(np.ones(4), lengths)
        )

    final, ys = jax.vmap(run)(np.array([[4], [1]]))
    assert (final.tolist(), ys.values.tolist()) == ([[4], [1]], [[1, 2, 3, 4], [1, 0, 0, 0]])


def test_scan_rounds_a_half_precision_carry_in_every_step():
    r = js.from_lengths(np.ones(3000, np.float16), [2990, 10])
    final, ys = js.scan(lambda c, x: (c + x, c), jnp.zeros(2, np.float16), r)
    assert (final.dtype, ys.dtype, final.tolist()) == (np.float16, np.float16, [2048, 10])


def test_precision_reaches_every_product():
    with jax.default_matmul_precision("default"):
        grad = jax.grad(lambda p: js.gru(p, BATCH, precision="highest")[0].sum())
        products = [
            line
            for line in jax.jit(grad).lower(GRU).as_text().splitlines()
            if "dot_general" in line
        ]
    assert products
    assert all("HIGHEST" in line for line in products)


def test_params_are_plain_pytrees():
    params = js.GRUParams.init(
        KEY, 3, 16, use_bias=False, reset_after=False, activation=jax.nn.relu
    )
    assert [x.shape for x in jax.tree.leaves(params)] == [(3, 48), (16, 48)]
    assert 0.24 < np.abs(params.recurrent_kernel).max() <= 0.25
    optimizer = optax.adamw(0.1)
    updated = optax.apply_updates(
        params, optimizer.update(params, optimizer.init(params), params)[0]
    )
    assert (updated.reset_after, updated.activation, updated.input_bias) == (
        False,
        jax.nn.relu,
        None,
    )


def test_vmap_over_weights():
    ensemble = jax.vmap(lambda key: js.GRUParams.init(key, 3, 4))(jax.random.split(KEY))
    finals = jax.vmap(lambda params: js.gru(params, BATCH)[0])(ensemble)
    second = jax.tree.map(lambda x: x[1], ensemble)
    assert_rows(finals[1], [reference_layer(second, seq)[0] for seq in rows(BATCH)])


@pytest.mark.parametrize("names", [("bias_ih_l0", "bias_hh_l0"), ("weight_hh_l0",)], ids=str)
@pytest.mark.parametrize("how", ["parametrization", "pruning", "weight_norm"])
@pytest.mark.needs("torch")
def test_weights_that_torch_derives_are_refused_by_name(how, names):
    import torch
    from torch.nn.utils import prune

    module, utils = torch.nn.GRU(2, 3, num_layers=2), torch.nn.utils
    for name in names:
        if how == "parametrization":
            utils.parametrize.register_parametrization(module, name, torch.nn.Tanh())
        elif how == "pruning":
            prune.random_unstructured(module, name, 0.5)
        else:
            utils.parametrizations.weight_norm(module, name)
    for load in (js.GRUParams.from_torch, js.rnn_from_torch):
        with pytest.raises(ValueError, match=rf"{names[0]}.*remove_parametrizations"):
            load(module.state_dict())
    assert js.GRUParams.from_torch(module.state_dict(), layer=1).input_bias.shape == (9,)
