"""The batcher."""

import gc
import itertools
import re
import tracemalloc

import datasets
import grain
import jax
import numpy as np
import pytest

import jaxseq as js
from tests.support import count_compilations, lists

SIZES = {"capacity": {"ids": 16, "frames": 8}, "num_sequences": 5}


def stream():
    rng = np.random.default_rng(0)
    for i in itertools.count():
        ids, frames = rng.integers(0, 9, rng.integers(9)), rng.integers(0, 9, (rng.integers(4), 2))
        yield {
            "ids": ids.tolist(),
            "frames": (frames / 2).tolist(),
            "index": i,
            "point": [i / 2, 1.0],
        }


EXAMPLES = list(itertools.islice(stream(), 60))


def unbatch(batch):
    columns = {name: lists(column) for name, column in batch.data.items()}
    for i, real in enumerate(batch.mask):
        example = {name: column[i] for name, column in columns.items()}
        if real:
            yield example
        else:
            assert not any(np.any(value) for value in example.values())


@pytest.mark.parametrize(
    "source",
    [list, iter, datasets.Dataset.from_list, lambda x: grain.MapDataset.source(x).map(dict)],
    ids=["list", "iterator", "datasets", "grain"],
)
def test_packs_greedily_in_order_into_one_shape(source):
    with count_compilations() as seen:
        batches = list(js.batches(source(EXAMPLES), **SIZES))
    assert not seen
    groups = [list(unbatch(batch)) for batch in batches]
    assert list(itertools.chain(*groups)) == EXAMPLES
    assert (
        len({str(jax.tree.map(lambda x: (type(x), x.shape, x.dtype), batch)) for batch in batches})
        == 1
    )
    assert all(type(leaf) is np.ndarray for leaf in jax.tree.leaves(batches[0]))
    assert (batches[0].data["ids"].dtype, batches[0].data["frames"].dtype) == (np.int32, np.float32)
    for group, following in itertools.pairwise(groups):
        more = [*group, following[0]]
        assert len(more) > 5 or any(
            sum(len(x[name]) for x in more) > n for name, n in SIZES["capacity"].items()
        )


def test_shards_are_whole_batches_balanced_by_element_count():
    seen = []
    for batch in js.batches(
        EXAMPLES, capacity={"ids": 60, "frames": 30}, num_sequences=20, num_shards=3
    ):
        shards = [list(unbatch(jax.tree.map(lambda x, i=i: x[i], batch))) for i in range(3)]
        loads = [sum(len(x["ids"]) + len(x["frames"]) for x in shard) for shard in shards]
        assert max(loads) - min(loads) <= 12
        seen += sorted(itertools.chain(*shards), key=lambda x: x["index"])
    assert seen == EXAMPLES


def test_an_endless_stream_takes_constant_memory():
    batches = js.batches(stream(), **SIZES)
    tracemalloc.start()
    held = []
    for _ in range(2):
        for _ in itertools.islice(batches, 500):
            pass
        gc.collect()  # Empties Python's free lists.
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[1] - held[0] < 50_000


def test_leading_empty_lists_wait_for_the_dtype():
    examples = [{"x": []}] * 5 + [{"x": np.ones((1, 3), np.int8)}]
    batches = list(js.batches(examples, capacity={"x": 2}, num_sequences=2))
    assert [(b.data["x"].dtype, b.data["x"].values.shape) for b in batches] == [
        (np.int8, (2, 3))
    ] * 3
    assert next(
        js.batches(itertools.repeat({"x": []}), capacity={"x": 2}, num_sequences=99)
    ).mask.all()
    assert list(js.batches([], capacity={"x": 2}, num_sequences=2)) == []


def test_a_source_may_reuse_its_buffer():
    def counting(buffer):
        for _ in range(3):
            buffer += 1
            yield {"x": buffer}

    (batch,) = js.batches(counting(np.zeros(1)), capacity={"x": 3}, num_sequences=3)
    assert lists(batch.data["x"]) == [[1], [2], [3]]


def test_nested_fields():
    documents = [[[1, 2], []], [], [[3]], [[4, 5, 6]]]
    batches = js.batches(({"x": x} for x in documents), capacity={"x": (3, 5)}, num_sequences=4)
    assert [[example["x"] for example in unbatch(batch)] for batch in batches] == [
        documents[:3],
        documents[3:],
    ]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"x": [1] * 5, "y": 0}, "Field 'x' of example 3 needs 5 slots, but its capacity is 4"),
        ({"x": [1]}, "Example 3 is missing the field 'y'"),
        ({"x": [1], "y": 0, "z": 0}, "Example 3 has the field 'z'"),
        ({"x": [1.5], "y": 0}, "Field 'x' of example 3 has dtype float64"),
        ({"x": [[1]], "y": 0}, "Field 'x' of example 3 has trailing shape (1,)"),
        ({"x": [1], "y": [0, 1]}, "Field 'y' of example 3 has shape (2,)"),
        ({"x": 1, "y": 0}, "Field 'x' of example 3 has a capacity, so it must be a sequence"),
        ({"x": [[1], []], "y": 0}, "Field 'x' of example 3 has elements of different shapes"),
        ({"x": [2**40], "y": 0}, "Field 'x' of example 3 holds 1099511627776"),
        ({"x": [1], "y": "a"}, "Field 'y' of example 3 must hold booleans or numbers"),
        ([1], "Example 3 must be a dict"),
    ],
)
def test_errors_name_the_example_and_the_field(bad, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        list(js.batches([{"x": [1], "y": 0}] * 3 + [bad], capacity={"x": 4}, num_sequences=2))


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"num_shards": 10**9}, "num_shards is 1000000000"),
        ({"num_sequences": 10**9}, "num_sequences is 1000000000"),
        ({"num_shards": 10**4, "num_sequences": 10**5}, "num_shards * num_sequences is"),
        ({"num_shards": 10**4, "capacity": {"x": 10**6}}, "num_shards * capacity['x'] is"),
        ({"capacity": {"x": (10**9, 4)}}, "capacity['x'] is 1000000000"),
    ],
)
def test_impossible_sizes_are_refused_at_the_call(sizes, message):
    with pytest.raises(ValueError, match=re.escape(message) + ".*at most"):
        js.batches([], **{"capacity": {"x": 1}, "num_sequences": 1} | sizes)


def test_a_batch_that_its_trailing_shape_makes_too_large_is_refused():
    stream = js.batches([{"x": np.ones((1, 2**20))}], capacity={"x": 2**30}, num_sequences=1)
    with pytest.raises(ValueError, match=r"Field 'x' would take 4194304 GiB.*Lower its capacity"):
        next(stream)


def test_open_batches_cost_nothing_until_they_open():
    tracemalloc.start()
    stream = js.batches(EXAMPLES, **SIZES, num_shards=2, open_batches=2 * 10**9)
    count, peak = sum(batch.mask.sum() for batch in stream), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == len(EXAMPLES)
    assert peak < 10**7
