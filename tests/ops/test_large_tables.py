"""`unique_ids` and `update_rows`."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxseq as js
from tests.support import assert_close, assert_trees_close, count_compilations, lists, normal

pytestmark = pytest.mark.usefixtures("unoptimized")

ROWS, WIDTH = 40, 3
TABLE = normal(ROWS, WIDTH)
OPTIMIZERS = {
    "momentum": optax.sgd(0.1, momentum=0.9, nesterov=True),
    "adamw, scheduled": optax.adamw(optax.linear_schedule(0.1, 0.01, 3), weight_decay=0.1),
    "clipped": optax.chain(optax.clip_by_global_norm(0.5), optax.adagrad(0.1)),
    "clipped last": optax.chain(optax.adamw(0.1), optax.clip_by_global_norm(0.05)),
    "injected": optax.inject_hyperparams(optax.rmsprop)(jnp.array([0.1, 0.2, 0.3])),
    "if finite": optax.apply_if_finite(optax.adam(0.1, mu_dtype=jnp.bfloat16), 3),
}


def bags(seed):
    """With repeats, an empty bag and a tail of bad ids. No id is 30 or more."""
    ids = np.random.default_rng(seed).integers(0, 30, 16) // (1 + seed % 2)
    return js.from_lengths(np.append(ids, [35, -9, 999]), [5, 0, 1, 10])


def loss(table, ids):
    return jnp.sin(js.embedding_bag(table, ids)).sum()


def make_step(optimizer, capacity=None):
    def step(table, state, ids):
        rows, local = js.unique_ids(ids, len(table), capacity=capacity)
        value, grads = jax.value_and_grad(loss)(js.gather(table, rows, fill=0), local)
        return *js.update_rows(optimizer, table, state, rows, grads), value

    return step


def bits(x):
    return np.asarray(x).view(np.uint8)


def test_unique_ids_of_a_pytree(platform):
    deep = js.Ragged(js.from_list([[9, 2], [77], [-1]]), [0, 1])  # The last two are in its tail.
    ids = {"bags": js.from_list([[7, 2], []], capacity=3), "deep": deep, "x": np.uint8([[7], [0]])}
    for run in (js.unique_ids, jax.jit(js.unique_ids, static_argnums=1)):
        rows, local = run(ids, 10)
        assert (rows.dtype, rows.tolist()) == (np.int32, [0, 2, 7, 9, *[10] * 5])
        assert (lists(local["bags"]), lists(local["deep"])) == ([[2, 1], []], [[[3, 1]]])
        assert (local["x"].tolist(), local["deep"].flat_values[2:].any()) == ([[2], [0]], False)
    assert js.unique_ids([1, 1, 0], 2)[0].tolist() == [0, 1]
    assert js.unique_ids([1], 2, capacity=3)[0].tolist() == [1, 2, 2]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (optax.adagrad(0.1), lambda optim, x: optim.Adagrad(x, 0.1, initial_accumulator_value=0.1)),
        (optax.adam(0.1), lambda optim, x: optim.SparseAdam(x, 0.1)),
    ],
    ids=["adagrad", "adam"],
)
@pytest.mark.needs("torch")
def test_steps_equal_those_of_torch(ours, theirs, platform):
    import torch

    bag = torch.nn.EmbeddingBag.from_pretrained(torch.tensor(TABLE), False, mode="sum", sparse=True)
    peer, step = (
        theirs(torch.optim, bag.parameters()),
        jax.jit(make_step(ours), donate_argnums=(0, 1)),
    )
    table, state = jnp.array(TABLE), ours.init(TABLE)
    for ids in map(bags, range(6)):
        table, state, _ = step(table, state, ids)
        peer.zero_grad()
        bag(
            *(torch.tensor(x.tolist()) for x in (ids.values[:16], ids.offsets[:-1]))
        ).sin().sum().backward()
        with torch.sparse.check_sparse_tensor_invariants():
            peer.step()
    assert_close(table, bag.weight.detach(), 2e-5)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_steps_equal_optax_on_the_touched_rows_and_leave_the_others(name):
    def has_rows(x):
        return x.shape[:1] == (ROWS,)

    optimizer, start = OPTIMIZERS[name], TABLE.copy()
    start[30:33] = [[-0.0], [np.nan], [1e-42]]
    step, ours = jax.jit(make_step(optimizer)), (start, optimizer.init(jnp.asarray(start)))
    expected = jax.tree.map(np.array, ours)
    for ids in map(bags, range(4)):
        rows = np.unique(ids.values[:16])
        before, ours = ours, step(*ours, ids)[:2]
        params, state = jax.tree.map(lambda x, rows=rows: x[rows] if has_rows(x) else x, expected)
        grads = jax.grad(loss)(expected[0], ids)[rows]
        updates, state = optimizer.update(grads, state, params)
        for whole, new in zip(
            *map(jax.tree.leaves, (expected, (params + updates, state))), strict=True
        ):
            whole[rows if has_rows(whole) else ...] = new
        assert_trees_close(ours, expected, 2**-7 if name == "if finite" else 1e-5)
        for old, new in zip(*map(jax.tree.leaves, (before, ours)), strict=True):
            if has_rows(old):
                assert_close(np.delete(bits(new), rows, 0), np.delete(bits(old), rows, 0))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rows_may_repeat_in_any_order_and_spare_gradients_do_not_count(dtype, platform):
    optimizer, table = OPTIMIZERS["clipped"], jnp.asarray(TABLE, dtype)
    update = jax.jit(functools.partial(js.update_rows, optimizer, table, optimizer.init(table)))
    grads = np.float32([[1], [np.nan], [2], [4], [np.nan]]).repeat(WIDTH, 1).astype(dtype)
    expected = update(np.array([3, 7]), grads[[2, 0]] + grads[[2, 3]] * np.array([[0], [1]], dtype))
    assert_trees_close(update(np.array([7, ROWS, 3, 7, -1]), grads), expected, 1e-6)
    grads = np.stack([grads[2], grads[0] + grads[3], grads[1]])
    assert_trees_close(update(np.array([3, 7, ROWS]), grads), expected, 1e-6)


def test_several_tables_and_state_with_one_number_for_each_row():
    def update(grads, state, params):
        state = state + (grads["w"] ** 2).mean(1)
        return {"w": -grads["w"] / jnp.sqrt(state + 1)[:, None], "b": -grads["b"]}, state

    tables, grads = (
        {"w": np.zeros((3, 2)), "b": np.zeros(3)},
        {"w": np.ones((1, 2)), "b": np.ones(1)},
    )
    got = js.update_rows(types.SimpleNamespace(update=update), tables, np.full(3, 2.0), [1], grads)
    assert_trees_close(
        got, ({"w": np.outer([0, -0.5, 0], [1, 1]), "b": np.array([0, -1, 0])}, np.array([2, 3, 2]))
    )


def test_a_random_key_is_not_taken_for_two_rows():
    def update(grads, key, params):
        return grads, jax.random.split(key)[0]

    key, table = jax.random.PRNGKey(0), jnp.zeros((2, 3))
    _, state = js.update_rows(types.SimpleNamespace(update=update), table, key, [1], table[:1])
    assert_close(state, jax.random.split(key)[0])


@pytest.mark.parametrize(
    ("optimizer", "shape", "count"),
    [
        (optax.adafactor(0.1), (300, 128), 200),
        (optax.adafactor(0.1), (300, 128), 5),
        (optax.adafactor(0.1), (128, 128), 128),
        (optax.adafactor(0.1), (300, 4), 5),
        (optax.sm3(0.1), (9, 4), 5),
        (optax.sm3(0.1), (4, 4), 4),
        (optax.sm3(0.1), (4, 4), 2),
    ],
)
def test_state_that_cannot_be_split_is_refused(optimizer, shape, count):
    table = jnp.ones(shape)
    with pytest.raises(ValueError, match="cannot be split by the rows"):
        js.update_rows(optimizer, table, optimizer.init(table), np.arange(count), table[:count])


def every_second_step():
    def update(grads, state, params):
        total, emits = state[0] + grads, state[1] % 2 == 1
        return jnp.where(emits, -total, 0), (jnp.where(emits, 0, total), state[1] + 1)

    return optax.GradientTransformation(lambda x: (jnp.zeros_like(x), jnp.int32(0)), update)


def trace_step(optimizer, capacity):
    def step(table):
        grads = jnp.ones((capacity, WIDTH))
        return js.update_rows(optimizer, table, optimizer.init(table), np.arange(capacity), grads)

    return jax.eval_shape(step, TABLE)[0]


REFUSED = {
    "MultiSteps": (optax.MultiSteps(optax.sgd(1), 2), "every n-th step"),
    "apply_every": (optax.chain(optax.adam(1), optax.apply_every(2)), "every n-th step"),
    "by hand": (every_second_step(), "every n-th step"),
    "block rms": (optax.chain(optax.clip_by_block_rms(1), optax.sgd(1)), "number of rows"),
    "muon": (optax.contrib.muon(0.1), "number of rows"),
    "adaptive clip": (optax.adaptive_grad_clip(0.1), "norm of the parameters"),
    "lamb": (optax.lamb(0.1), "norm of the parameters"),
    "lars": (optax.lars(0.1), "norm of the parameters"),
    "parameter rms": (optax.scale_by_param_block_rms(), "norm of the parameters"),
}
ACCEPTED = {
    **{name: getattr(optax, name)(0.1) for name in ("adabelief", "lion", "nadamw", "radam")},
    **{name: getattr(optax, name)(0.1) for name in ("adadelta", "amsgrad", "novograd", "yogi")},
    "cyclic rate": optax.inject_hyperparams(optax.adam)(lambda step: 0.1 * (step % 5)),
    "restarts": optax.sgd(optax.join_schedules([optax.cosine_decay_schedule(1, 5)] * 2, [5])),
    "clipped elements": optax.chain(optax.zero_nans(), optax.clip(1), optax.centralize()),
}


@pytest.mark.parametrize("capacity", [1, 16, ROWS])
@pytest.mark.parametrize("name", REFUSED)
def test_an_optimizer_that_needs_the_other_rows_is_refused(name, capacity):
    with pytest.raises(ValueError, match=REFUSED[name][1]):
        trace_step(REFUSED[name][0], capacity)


@pytest.mark.parametrize("name", ACCEPTED)
def test_other_optimizers_are_accepted(name):
    assert trace_step(ACCEPTED[name], 16).shape == TABLE.shape


@pytest.mark.parametrize("capacity", [16, ROWS])
def test_a_clipped_step_is_that_of_dense_optax_whatever_the_capacity(capacity):
    optimizer, table = OPTIMIZERS["clipped"], jnp.asarray(TABLE)
    got = jax.jit(make_step(optimizer, capacity))(table, optimizer.init(table), bags(0))[0]
    updates = optimizer.update(jax.grad(loss)(table, bags(0)), optimizer.init(table))[0]
    assert_close(got, table + updates)


@pytest.mark.parametrize(
    ("ids", "capacity", "error", "message"),
    [
        ([[1, 2], [3, ROWS]], None, IndexError, "ids holds 40"),
        ([[1, 2], [-1, 3]], None, IndexError, "do not wrap"),
        ([[1, 2], [3, 39]], 3, ValueError, "capacity is 3, but 4 rows"),
    ],
)
def test_bad_ids_raise_or_read_nan_and_touch_no_other_row(ids, capacity, error, message, platform):
    optimizer, ids = optax.adamw(0.1), js.from_list(ids)
    step, state = make_step(optimizer, capacity), optimizer.init(TABLE)
    with pytest.raises(error, match=message):
        step(TABLE, state, ids)
    table, _, value = jax.jit(step)(TABLE, state, ids)
    assert np.isnan(value)
    assert np.isfinite(table).all()
    assert np.flatnonzero((table != TABLE).any(1)).tolist() == [1, 2, 3]


def test_an_eager_step_compiles_once_and_sees_a_traced_rate():
    def step(rate, rows):
        return js.update_rows(optax.sgd(rate), TABLE, optax.sgd(1).init(TABLE), rows, TABLE[:2])[0]

    step(0.5, [1, 2])
    with count_compilations() as seen:
        table = step(0.5, [7, 5])
    assert not seen
    assert_close(table[5], TABLE[5] - TABLE[1] / 2)
    assert_close(step(0.25, [7, 5])[5], TABLE[5] - TABLE[1] / 4)
    assert_close(jax.grad(lambda rate: step(rate, [3, 3]).sum())(0.5), -TABLE[:2].sum())


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("adamw, scheduled", "float32"), ("clipped", "float32"), ("momentum", "float16")],
)
def test_a_donated_step_costs_the_same_with_ten_times_the_rows(name, dtype):
    def cost(rows):
        table, optimizer = jax.ShapeDtypeStruct((rows, 32), dtype), OPTIMIZERS[name]
        step = jax.jit(make_step(optimizer), donate_argnums=(0, 1))
        compiled = step.lower(table, jax.eval_shape(optimizer.init, table), bags(0)).compile()
        whole = [x for x in compiled.as_text().splitlines() if f"[{rows},32]" in x.split("(%")[0]]
        assert not [x for x in whole if " copy(" in x]
        memory = compiled.memory_analysis()
        return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes

    assert cost(200_000) == cost(2_000_000) < 100_000


@pytest.mark.parametrize(("count", "dtype"), [(20, "float16"), (2000, "float32")])
def test_a_gradient_that_ignores_the_rows_does_not_copy_the_table(count, dtype):
    def step(table, ids):
        rows, local = js.unique_ids(ids, len(table))
        part = js.gather(table, rows, fill=0)
        value, grads = jax.value_and_grad(lambda x: js.embedding_bag(x, local).sum())(part)
        return value, js.update_rows(optax.identity(), table, (), rows, grads)

    args = jax.ShapeDtypeStruct((2_000_000, 32), dtype), js.from_list([list(range(count))])
    memory = jax.jit(step, donate_argnums=0).lower(*args).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2000 * count


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"optimizer": optax.adam}, TypeError, "optax transformation"),
        ({"rows": [ROWS + 1]}, IndexError, "rows holds 41"),
        ({"rows": [-1]}, IndexError, "do not wrap"),
        ({"grads": TABLE}, ValueError, "not the table"),
        ({"table": np.int32(TABLE)}, TypeError, "must hold floats"),
        ({"table": 1.0}, ValueError, r"table must be \[V"),
        ({"state": optax.adam(0.1).init(TABLE[:1])}, ValueError, "another table"),
    ],
)
def test_errors(changes, error, message):
    args = {"optimizer": optax.adam(0.1), "table": TABLE, "rows": [1], "grads": TABLE[:1]}
    with pytest.raises(error, match=message):
        js.update_rows(**{**args, "state": optax.adam(0.1).init(TABLE), **changes})
