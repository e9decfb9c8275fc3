"""Four simulated devices, and two real processes."""

import functools
import itertools
import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxseq as js
from examples import data_parallel
from tests.contracts import distributed_worker, sharded_table
from tests.records import SMALL
from tests.support import (
    assert_close,
    assert_rows,
    assert_trees_close,
    gradient,
    normal,
    offsets_of,
    ragged,
    random_batch,
    stack,
    total,
    two_devices,
)

pytestmark = pytest.mark.usefixtures("unoptimized")


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    mesh = jax.make_mesh((4,), ("d",), (request.param,))
    with jax.set_mesh(mesh):
        yield mesh


@pytest.fixture(scope="module")
def on_one_device():
    """For each number of examples, the loss and gradients. With 3, a shard is empty."""

    def loss(params, batch):
        return data_parallel.summed_loss(params, batch) / batch.mask.sum()

    run, params = jax.jit(jax.value_and_grad(loss)), data_parallel.init_params()
    sizes = {"capacity": {"tokens": 1024}, "num_sequences": 16}
    return {
        n: run(params, next(js.batches(data_parallel.examples(n), **sizes)))
        for n in distributed_worker.COUNTS
    }


def test_data_parallel_training_equals_one_device(on_one_device, mesh):
    assert_trees_close(distributed_worker.results(mesh), list(on_one_device.values()))


def test_two_processes_equal_one_device(on_one_device, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.contracts.distributed_worker", address]
    env = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    paths = [tmp_path / f"{i}.npz" for i in (0, 1)]
    workers = [subprocess.Popen([*command, str(i), paths[i]], env=env) for i in (0, 1)]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for path, half in zip(paths, np.split(sharded_table.on_one_device()[0], 2), strict=True):
        with np.load(path) as got:
            assert_trees_close(list(got.values()), [*on_one_device.values(), half])


def test_a_sharded_table_trains_as_on_one_device(mesh, platform):
    got, program = sharded_table.sharded(mesh)
    with jax.set_mesh(None):
        assert_trees_close(got, sharded_table.on_one_device())
    assert f"[{sharded_table.ROWS}," not in program.as_text()
    assert program.memory_analysis().temp_size_in_bytes < got[0].nbytes / 4


def test_a_sharded_table_needs_the_same_rows_on_every_device(mesh):
    def run(fn):
        sharded = jax.shard_map(fn, in_specs=P("d"), out_specs=P("d"))
        return jax.jit(sharded)(jax.device_put(np.arange(8), P("d")))

    def update(x, rows, grads):
        return js.update_rows(optax.identity(), 1.0 * x, (), rows, grads, axis_name="d")[0]

    assert (
        run(lambda x: js.gather(x, [1, 7], run=2, fill=-1, axis_name="d")).tolist()
        == [1, 2, 7, -1] * 4
    )
    for name, fn in [
        ("index", lambda x: js.gather(x, x, axis_name="d")),
        ("rows", lambda x: update(x, x, np.ones(2))),
        ("grads", lambda x: update(x, [0, 1], 1.0 * x)),
    ]:
        with pytest.raises(ValueError, match=f"{name} must be the same on all devices"):
            run(fn)


def test_each_shard_may_update_its_own_rows_with_a_shared_step_count(mesh):
    optimizer, table, rows, grads = optax.adam(0.1), normal(8, 2), np.array([0, 5, 8]), normal(3, 2)
    with jax.set_mesh(None):
        carry = jax.tree.map(np.asarray, (table, optimizer.init(table)))
        expected = js.update_rows(optimizer, *carry, rows, grads)
    specs = jax.tree.map(lambda x: P("d") if x.ndim else P(), carry)

    @jax.shard_map(in_specs=specs, out_specs=specs)
    def step(shard, state):
        return js.update_rows(optimizer, shard, state, rows - 2 * jax.lax.axis_index("d"), grads)

    assert_trees_close(jax.jit(step)(*jax.device_put(carry, specs)), expected)


@pytest.mark.parametrize("op", [js.sum, js.max, js.prod, js.softmax])
def test_replicated_values_with_sharded_offsets(mesh, op):
    values, offsets = normal(6), np.stack([offsets_of(n) for n in ([1, 5], [0, 0], [3, 1], [2, 2])])

    def local(values, offsets):
        return jax.tree.leaves(op(js.Ragged(values, offsets[0])))[0] ** 2

    sharded = jax.shard_map(local, in_specs=(P(), P("d")), out_specs=P("d"))
    got = jax.jit(jax.grad(lambda v, o: sharded(v, o).sum()))(
        values, jax.device_put(offsets, P("d"))
    )
    assert_close(
        got,
        sum(
            gradient(lambda r: local(r.values, r.offsets[None]), js.Ragged(values, o))
            for o in offsets
        ),
    )


def test_callables_may_close_over_replicated_or_sharded_weights(mesh):
    r = ragged([[1, 2], [3]], [np.nan])

    def local(shared, own):
        final, _ = js.scan(lambda c, x: (c * shared + x * own[0], None), jnp.zeros(2), r)
        return final + js.sum(r.map(lambda v: v * shared * own[0]))

    sharded = jax.shard_map(local, in_specs=(P(), P("d")), out_specs=P("d"))
    grads = jax.jit(jax.grad(lambda *w: sharded(*w).sum(), (0, 1)))(
        2.0, jax.device_put(np.arange(4.0), P("d"))
    )
    assert_trees_close(grads, (7 * 6, np.full(4, 19)))


def test_second_derivative_in_a_replicated_weight(mesh):
    def local(w, values):
        return js.scan(
            lambda c, x: (jnp.sin(c * w + x), None), jnp.ones(1), js.Ragged(values, [0, 3])
        )[0]

    def looped(w):
        carry = 1.0
        for x in values.reshape(4, 3).T:
            carry = jnp.sin(carry * w + x)
        return carry.sum()

    values, sharded = normal(12), jax.shard_map(local, in_specs=(P(), P("d")), out_specs=P("d"))
    second = jax.jit(jax.grad(jax.grad(lambda w, x: sharded(w, x).sum())))
    assert_close(second(0.7, jax.device_put(values, P("d"))), jax.grad(jax.grad(looped))(0.7))


def test_vmap_over_a_sharded_stack_needs_no_shard_map(mesh):
    batch = next(
        js.batches(
            ({"x": [1.0 * i] * i} for i in range(4)),
            capacity={"x": 40},
            num_sequences=1,
            num_shards=4,
        )
    )
    got = jax.jit(jax.vmap(lambda r: js.sum(js.softmax(r) * r)))(
        jax.device_put(batch.data["x"], P("d"))
    )
    assert_close(np.sort(np.ravel(got)), [0, 1, 2, 3])


@pytest.mark.parametrize("op", [js.sum, js.max, js.var, js.softmax, js.cumsum, js.reverse])
def test_features_may_be_split_over_devices(mesh, op):
    r = js.Ragged(normal(300, 8), offsets_of([200, 0, 7, 90]))

    def run(values, offsets):
        def loss(values):
            return total(op(js.Ragged(values, offsets)) ** 2)

        return jax.value_and_grad(loss)(values)

    got = jax.jit(run)(jax.device_put(r.values, P(None, "d")), r.offsets)
    assert_trees_close(got, jax.jit(run)(r.values, r.offsets), 1e-4)


@pytest.mark.parametrize(
    ("name", "platform"),
    [
        *itertools.product(
            ["softmax", "sort", "embedding_bag weighted", "strided_copy"], ["cpu", "gpu", "tpu"]
        ),
        *itertools.product(["attention", "knn", "matmul", "gram"], ["cpu"]),
        *itertools.product(["conv1d", "conv2d", "conv_transpose1d", "pad"], ["cpu"]),
        *itertools.product(["conv1d strided", "ctc_loss", "viterbi", "scan", "gru"], ["cpu"]),
    ],
    indirect=["platform"],
)
def test_every_platform_maps_over_a_sharded_stack(name, mesh, platform):
    (op,) = (op for op in SMALL if op.name == name)
    batches = [random_batch([i, 5, 0, 2], (2,), 300, seed=i) for i in range(4)]
    stacks = stack([(r, op.arguments(r)) for r in batches])
    got = jax.jit(jax.vmap(op))(*jax.device_put(stacks, P("d")))
    for i, r in enumerate(batches):
        mine = jax.tree.map(lambda x, i=i: np.asarray(x)[i], got)
        assert_rows(mine, op.expected(r))


@pytest.mark.parametrize("convolve", [js.conv1d, js.conv_transpose1d])
@pytest.mark.parametrize(
    "specs", [(P("d"), P()), (P(None, None, "d"), P()), (P(), P(None, None, "d"))], ids=str
)
def test_a_convolution_may_be_split_by_batch_input_or_output(mesh, platform, convolve, specs):
    args, offsets = (normal(4, 100, 8), normal(3, 8, 4) / 4), offsets_of([60, 0, 30])

    @jax.jit
    @functools.partial(jax.grad, argnums=(0, 1))
    def run(stacked, kernel):
        results = jax.vmap(lambda x: convolve(js.Ragged(x, offsets), kernel, stride=2))(stacked)
        return jnp.sin(results.values).sum()

    assert_trees_close(run(*jax.device_put(args, specs)), run(*args), 1e-4)


def test_heads_may_be_split_over_devices(mesh):
    values, offsets = normal(30, 4, 3), offsets_of([20, 0, 7])

    @jax.jit
    @jax.grad
    def run(values):
        r = js.Ragged(values, offsets)
        return total(js.attention(r, r, r, score_mod=lambda s, h, i, j: s + h * j / 9) ** 2)

    assert_close(run(jax.device_put(values, P(None, "d"))), run(values), 1e-4)


def test_linear_attention_and_a_paged_cache_keep_their_heads_split(mesh):
    offsets, table = offsets_of([20, 0, 7]), np.arange(9, dtype=np.int32).reshape(3, 3)

    @jax.jit
    @functools.partial(jax.grad, argnums=(0, 1), has_aux=True)
    def run(values, pool):
        r = js.Ragged(values, offsets)
        state, mixed = js.linear_attention(r, r, r, log_decay=-abs(r[..., 0]), beta=r[..., 1])
        pool = js.update_slice(pool, mixed, 1, page_table=table)
        out = js.attention(r, pool, pool, key_lengths=r.lengths + 1, page_table=table).values
        return (out**2).sum() + state.sum(), (out, state)

    args = normal(30, 4, 3) / 2, normal(9, 8, 4, 3)
    got = run(*jax.device_put(args, (P(None, "d"), P(None, None, "d"))))
    assert_trees_close(got, run(*args), 1e-4)
    assert [x.sharding.spec[1] for x in got[1]] == ["d", "d"]


def test_splitting_one_global_batch_is_caught(mesh):
    r = jax.device_put(
        js.from_lengths(np.ones(16), [1, 1, 1, 1, 4, 4, 4]), NamedSharding(mesh, P("d"))
    )
    split = jax.shard_map(
        lambda r: (js.is_valid(r)[None], js.sum(r)), in_specs=P("d"), out_specs=P("d")
    )
    valid, sums = jax.jit(split)(r)
    assert valid.tolist() == [True, False, False, False]  # Only the first piece starts at 0.
    assert_close(sums, [1, np.nan, np.nan, np.nan])
    if mesh.explicit_axes:
        with pytest.raises(ValueError, match="Give each shard its own offsets"):
            jax.jit(js.sum)(r)
    else:
        assert_close(jax.jit(js.sum)(r), [1, 1, 1, 1, 4, 4, 4])


@pytest.mark.parametrize(
    "window",
    [
        lambda x, at: js.crop(x, at, (2,), fill=x[0]),
        lambda x, at: js.paste(x, x[:2] ** 2, at),
        lambda x, at: jnp.nan_to_num(js.as_strided(x, (2,), (1,), offset=at[0])),
    ],
    ids=["crop", "paste", "as_strided"],
)
def test_a_window_may_overhang_on_one_device_alone(window):
    x, starts = np.float32([1, 2, 3, 4]), np.int32([1, 3])

    def loss(x, at):
        return (window(x, at) ** 2).sum(keepdims=True)

    sharded = jax.shard_map(loss, mesh=two_devices(), in_specs=(P(), P("d")), out_specs=P("d"))
    alone = jax.jit(jax.grad(lambda x, at: loss(x, at)[0]))
    grad = jax.jit(jax.grad(lambda x: sharded(x, starts).sum()))(x)
    assert_close(grad, alone(x, starts[:1]) + alone(x, starts[1:]))
