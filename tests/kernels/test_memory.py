"""Memory and loops, as XLA plans them. Offsets are data, so this holds however skewed they are."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq as js
from jaxseq._kernels import native
from tests.support import total


def shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def batch(count, capacity, *row, dtype="float32"):
    return js.Ragged.unchecked(
        shaped(capacity, *row, dtype=dtype), shaped(count + 1, dtype="int32")
    )


def scratch(fn, *args):
    """Buffers are planned before machine code is made, so that need not be optimized."""
    compiled = jax.jit(fn).lower(*args).compile({"xla_backend_optimization_level": 0})
    return compiled.memory_analysis().temp_size_in_bytes


def size(tree):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def with_gradient(fn):
    return lambda r: jax.grad(lambda v: total(fn(r.with_values(v))) ** 2)(r.values)


WIDE, SCALARS = (4096, 2**18, 128), (4096, 2**20)
CASES = {
    "sum": (js.sum, WIDE),
    "sum of scalars": (js.sum, (65536, 2**22)),
    "max gradient": (with_gradient(js.max), WIDE),
    "var": (js.var, WIDE),
    "softmax gradient": (with_gradient(js.softmax), SCALARS),
    "cumsum": (js.cumsum, SCALARS),
    "sort": (js.sort, SCALARS),
    "top_k": (lambda r: js.top_k(r, 10), SCALARS),
    "top_k, large k": (lambda r: js.top_k(r, 100), SCALARS),
    "filter": (lambda r: js.filter(r, r > 0), SCALARS),
    "reverse": (js.reverse, WIDE),
    "attention gradient": (with_gradient(lambda r: js.attention(r, r, r)), (64, 2**16, 4, 32)),
    "linear attention": (
        lambda r: js.linear_attention(r, r, r, beta=r[..., 0]),
        (64, 2**16, 4, 32),
    ),
    "knn gradient": (with_gradient(lambda r: js.knn(r, r, 32).values), (64, 2**16, 64)),
    "gram gradient": (with_gradient(js.gram), (64, 2**16, 64)),
    "conv1d gradient": (with_gradient(lambda r: js.conv1d(r, np.ones((15, 128, 128)))), WIDE),
}


@pytest.mark.parametrize("scale", [1, 10])
@pytest.mark.parametrize("name", CASES)
def test_scratch_is_under_8_times_the_input(name, scale):
    fn, (count, capacity, *row) = CASES[name]
    r = batch(count * scale, capacity * scale, *row)
    assert scratch(fn, r) <= 8 * size(r)


@pytest.mark.parametrize("reduce", [js.sum, js.mean, js.max])
def test_a_large_product_is_not_stored_before_it_is_pooled(reduce):
    r = batch(*WIDE)
    assert scratch(lambda r: reduce(r * r), r) <= size(r) / 4


@pytest.mark.skipif(not native.suits(2**30), reason="Here large inputs go through tiles.")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_argument_is_pooled_and_a_cache_is_read_with_no_copy(dtype):
    assert scratch(js.sum, batch(*WIDE, dtype=dtype)) <= 2 * size(shaped(4096, 128))
    q, cache = batch(16, 16, 8, 64, dtype=dtype), batch(16, 2**15, 8, 64, dtype=dtype)
    assert scratch(js.attention, q, cache, cache) < size(shaped(128, 8, 64))  # One tile of keys.


def test_the_gram_of_one_tile_keeps_no_running_sum():
    assert scratch(js.gram, batch(1, 60, 8192)) <= 1.1 * size(shaped(8192, 8192))


@pytest.mark.parametrize("mode", ["sum", "max", "weighted"])
def test_embedding_bag_does_not_store_its_rows(mode):
    ids, weights = batch(4096, 2**18, dtype="int32"), batch(4096, 2**18)

    def bag(table, ids, weights):
        return js.embedding_bag(
            table, ids, **({"weights": weights} if mode == "weighted" else {"mode": mode})
        )

    assert scratch(bag, shaped(100_000, 64), ids, weights) <= 2**18 * 64 * 4 / 4


@pytest.mark.parametrize("mode", ["sum", "max", "min", "weighted"])
def test_the_gradient_of_a_bag_does_not_store_its_rows(mode):
    """They would be 1 GB."""
    ids, weights = batch(1000, 2_000_000, dtype="int32"), batch(1000, 2_000_000)

    def loss(table, factors, ids):
        options = {"weights": ids.with_values(factors)} if mode == "weighted" else {"mode": mode}
        return js.embedding_bag(table, ids, **options).sum()

    assert scratch(jax.grad(loss, (0, 1)), shaped(1000, 128), weights.values, ids) <= 131.2e6


@pytest.mark.parametrize(
    ("mode", "dtype"),
    [("sum", "float32"), ("max", "float32"), ("weighted", "float32"), ("gather", "float16")],
)
def test_lookups_in_one_table_share_one_gradient(mode, dtype):
    table, bags = shaped(2_000_000, 32, dtype=dtype), [batch(256, 8192, dtype="int32")]
    bags *= 8 if mode == "sum" else 3

    def look_up(table, ids):
        if mode == "gather":
            return js.gather(table, ids.values)
        options = {"weights": ids.astype(dtype)} if mode == "weighted" else {"mode": mode}
        return js.embedding_bag(table, ids, **options)

    def loss(table, bags):
        return sum((look_up(table, ids) ** 2).sum() for ids in bags)

    assert scratch(jax.grad(loss), table, bags) <= 265e6


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
@pytest.mark.parametrize("row", [(), (32,)], ids=str)
@pytest.mark.parametrize("mode", ["add", "set", "max"])
def test_writing_a_few_rows_of_a_donated_table_costs_those_rows(mode, row, dtype):
    """Not bfloat16: on a CPU, jax 0.10 widens the whole operand of any scatter of that."""
    table, rows = shaped(2_000_000, *row, dtype=dtype), shaped(1000, *row, dtype=dtype)
    write = jax.jit(lambda *args: js.spread(*args, mode=mode), donate_argnums=0)
    compiled = write.lower(table, rows, shaped(1000, dtype="int32")).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 32 * size(rows)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_decoding_step_never_copies_its_cache(dtype):
    if dtype == "bfloat16" and jax.__version_info__ < (0, 11):
        pytest.skip("On a CPU, jax 0.10 widens the whole operand of any scatter of bfloat16.")

    def step(keys, values, new, filled):
        keys, values = js.update_slice(keys, new, filled), js.update_slice(values, new, filled)
        return keys, values, js.attention(new, keys, values, key_lengths=filled + new.lengths)

    cache, new = (batch(16, capacity, 8, 64, dtype=dtype) for capacity in (2**18, 16))
    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(
        cache, cache, new, shaped(16, dtype="int32")
    )
    assert lowered.compile().memory_analysis().temp_size_in_bytes <= size(cache) / 8


@pytest.mark.parametrize("tokens", [16, 512])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_step_never_copies_its_pool(dtype, tokens):
    if dtype == "bfloat16" and jax.__version_info__ < (0, 11):
        pytest.skip("On a CPU, jax 0.10 widens the whole operand of any scatter of bfloat16.")

    def step(pool, new, filled, table):
        pool = js.update_slice(pool, new, filled, page_table=table)
        return pool, js.attention(
            new, pool, pool, key_lengths=filled + new.lengths, page_table=table
        )

    pool, new = shaped(2**14, 16, 8, 64, dtype=dtype), batch(16, tokens, 8, 64, dtype=dtype)
    ints = shaped(16, dtype="int32"), shaped(16, 1024, dtype="int32")
    lowered = jax.jit(step, donate_argnums=0).lower(pool, new, *ints)
    assert lowered.compile().memory_analysis().temp_size_in_bytes <= size(pool) / 8


@pytest.mark.parametrize("differentiate", [False, True])
@pytest.mark.parametrize(
    ("layer", "cls", "scale"),
    [(js.gru, js.GRUParams, 1), (js.gru, js.GRUParams, 10), (js.lstm, js.LSTMParams, 1)],
)
def test_recurrent_scratch_is_under_32_times_the_input(layer, cls, scale, differentiate):
    """The size of one sequence of 10,000 and 1,000 of length 5."""
    params, r = cls.init(jax.random.key(0), 32, 32), batch(1001 * scale, 15_000 * scale, 32)

    def loss(params, values, r):
        return (layer(params, r.with_values(values))[1].values ** 2).sum()

    assert scratch(
        jax.grad(loss, (0, 1)) if differentiate else loss, params, r.values, r
    ) <= 32 * size(r.values)


def test_scan_does_not_store_carries_going_forward():
    def run(init, r):
        return js.scan(lambda c, x: (c * x, c.sum()), init, r)

    assert scratch(run, shaped(8, 1000), batch(8, 15_000)) <= 15_000 * 1000 * 4 / 20


def computations(fn, *args):
    text = jax.jit(fn).lower(*args).compile().as_text()
    return dict(re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL))


def assert_steps_touch_little(program, elements):
    """Fails if a step of a loop makes a large array, other than by updating one in place."""
    bodies = re.findall(r"body=%([\w.-]+)", "".join(program.values()))
    assert bodies
    for line in "".join(program[body] for body in bodies).splitlines():
        made = re.search(r"= \w+\[([\d,]+)\]\S* (copy|fusion)\((?:.*calls=%([\w.-]+))?", line)
        if made and np.prod(list(map(int, made[1].split(",")))) >= elements:
            assert re.search(r" (dynamic-update-slice|scatter)\(", program.get(made[3], "")), line


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Only a CPU runs these loops.")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64", "int8"])
@pytest.mark.parametrize("count", [1000, 2**14 - 1, 2**16])
def test_serial_kernels_are_compiled_whole_and_work_in_place(count, dtype):
    def run(r):
        return js.sum(r), js.var(r), js.argmax(r), js.cumsum(r), js.reverse(r), js.filter(r, r > 0)

    with jax.enable_x64(dtype == "float64"):
        program = computations(run, batch(count, 2**7 * count, dtype=dtype))
    text = "".join(program.values())
    assert text.count(" while(") == text.count('xla_cpu_small_call="true"')
    assert_steps_touch_little(program, 1000)


@pytest.mark.parametrize(("size", "dtype"), [(2, "float32"), (256, "bfloat16")])
def test_a_recurrent_step_does_not_grow_with_the_batch(size, dtype):
    def run(init, r):
        return js.scan(lambda c, x: (jnp.tanh(c + x), c), init, r)

    args = shaped(5000, size, dtype=dtype), batch(5000, 40_000, size, dtype=dtype)
    assert_steps_touch_little(computations(run, *args), 5000 * size)
