"""Input past a stated limit is refused at once, with a message that names the limit."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq as js
from tests.support import lists, ragged

X, R = np.arange(6, dtype=np.float32), ragged([[1, 2], [3]], [0])
IDS, WIDE = R.astype(np.int32), js.Ragged(np.ones((4, 2), np.float32), [0, 2, 3])
STRIDES = {"dst_strides": [1], "src_strides": [1]}

TAKES_A_NUMBER = {
    "from_list levels": lambda n: js.from_list([], levels=n),
    "from_list capacity": lambda n: js.from_list([], capacity=n),
    "from_list num_sequences": lambda n: js.from_list([], num_sequences=n),
    "from_lengths": lambda n: js.from_lengths(X, [n]),
    "from_padded": lambda n: js.from_padded(X[None], [1], capacity=n),
    "from_segment_ids": lambda n: js.from_segment_ids(X, [0] * 6, n),
    "group_by": lambda n: js.group_by(X, [0] * 6, n),
    "to_padded": lambda n: js.to_padded(R, n),
    "sequence_mask": lambda n: js.sequence_mask([1], n),
    "var": lambda n: js.var(R, ddof=n),
    "padding_idx": lambda n: js.embedding_bag(X, IDS, padding_idx=n),
    "slice start": lambda n: js.slice(R, n, length=1, clip=True),
    "slice length": lambda n: js.slice(R, 0, length=n, clip=True),
    "take index": lambda n: js.take(R, [n]),
    "take capacity": lambda n: js.take(R, [0], capacity=n),
    "repeat": lambda n: js.repeat(R, n),
    "reshape": lambda n: js.reshape(R, n),
    "windows size": lambda n: js.windows(R, n),
    "windows start": lambda n: js.windows(R, 2, start=n),
    "conv1d": lambda n: js.conv1d(WIDE, np.ones((2, 2, 1)), start=n),
    "conv2d": lambda n: js.conv2d(WIDE[..., None], np.ones((2, 2, 1, 1)), padding=(0, n)),
    "conv_transpose1d": lambda n: js.conv_transpose1d(WIDE, np.ones((2, 2, 1)), stride=n),
    "pad": lambda n: js.pad(R, n),
    "repeat within": lambda n: js.repeat(R, n, axis=1),
    "as_strided shape": lambda n: js.as_strided(X, [n], [0]),
    "as_strided stride": lambda n: js.as_strided(X, [2], [n]),
    "as_strided offset": lambda n: js.as_strided(X, [2], [1], offset=n),
    "strided_copy": lambda n: js.strided_copy(X, X, [2], dst_offset=n, **STRIDES),
    "crop start": lambda n: js.crop(X, [n], [2], fill=0),
    "crop shape": lambda n: js.crop(X, [0], [n], fill=0),
    "paste": lambda n: js.paste(X, X, [n], drop=True),
    "gather index": lambda n: js.gather(X, [n], fill=0),
    "gather run": lambda n: js.gather(X, [0], run=n, fill=0),
    "spread": lambda n: js.spread(X, X[:1], [0], [0], run=n, drop=True),
    "top_k axis": lambda n: js.top_k(X, 1, axis=n),
    "batches": lambda n: next(js.batches([{"x": [1]}], capacity={"x": n}, num_sequences=1)),
    "shards": lambda n: next(
        js.batches([{"x": [1]}], capacity={"x": 1}, num_sequences=1, num_shards=n)
    ),
    "operator": lambda n: IDS + n,
    "fill": lambda n: js.max(IDS, empty=n),
}


@pytest.mark.parametrize("number", [2**31, 2**63, 2**70, -(2**70)])
@pytest.mark.parametrize("name", TAKES_A_NUMBER)
def test_a_huge_number_is_refused(name, number):
    says = r"int32|at most|at least|out of range"
    with pytest.raises((ValueError, TypeError, IndexError), match=says):
        TAKES_A_NUMBER[name](number)


def test_a_huge_k_clamps():
    assert lists(js.top_k(R, 2**70).values) == [[2, 1], [3]]
    assert js.kth_value(X, 2**70) == 0


def nested(depth):
    seqs = [1.0]
    for _ in range(depth):
        seqs = [seqs]
    return seqs


def test_32_levels_work():
    r = js.from_list(nested(32), levels=32)
    assert lists(js.reverse(r)) == nested(32)
    assert lists(js.sum(r)) == nested(31)


@pytest.mark.parametrize(
    "build",
    [
        lambda: js.from_list([], levels=33),
        lambda: js.from_list([], levels=2**30),
        lambda: js.from_list(nested(10_000), levels=10_000),
        lambda: js.from_list(nested(10_000)),
        lambda: js.Ragged(js.from_list(nested(32), levels=32), [0, 1]),
        lambda: js.from_lengths(js.from_list(nested(32), levels=32), [1]),
        lambda: js.from_segment_ids(js.from_list(nested(32), levels=32), [0], 1),
        lambda: js.group_by(js.from_list(nested(32), levels=32), [0], 1),
    ],
)
def test_more_levels_are_refused(build):
    with pytest.raises(ValueError, match="at most 32 levels"):
        build()


@pytest.mark.parametrize(
    "use",
    [
        js.from_list,
        lambda x: js.from_list(x, levels=3),
        lambda x: js.Ragged(x, [0]),
        lambda x: js.from_lengths(X, x),
        lambda x: js.gather(X, x),
        lambda x: js.sum(R, empty=x),
        lambda x: R + x,
        lambda x: js.scan(lambda c, x: (c, x), jnp.zeros(2), x),
        lambda x: js.scan(lambda c, x: (c, x), x, R),
        lambda x: next(js.batches([{"x": x}], capacity={"x": 9}, num_sequences=1)),
        lambda x: next(js.batches([{"x": [1], "y": x}], capacity={"x": 9}, num_sequences=1)),
    ],
)
def test_a_list_that_contains_itself_is_refused(use):
    endless = []
    endless += [endless, endless]
    with pytest.raises(ValueError, match="contains itself"):
        use(endless)
