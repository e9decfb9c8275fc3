"""Building batches and comparing results, without going through the code under test."""

import contextlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq as js
from jaxseq._base.tracing.platform import force

# For the tests that reach a GPU's own kernels, or the default implementations that only it takes.
on_every_platform = pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"], indirect=True)


def kernels_of(platform):
    """The device's own are not forced, so that all is traced that users' programs trace."""
    return force(None if platform == jax.default_backend() else platform)


def cheap_options(cheap=True):
    """XLA's options for compiling three times as fast, or else its defaults for the same."""
    options = {"xla_cpu_parallel_codegen_split_count": 1 if cheap else 32}
    if jax.__version_info__ < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = not cheap
    return options


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def offsets_of(lengths):
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)


def ragged(seqs, tail=(), dtype=np.float32):
    """A batch of lists of scalars, followed by the given tail."""
    values = np.asarray([*itertools.chain(*seqs), *tail], dtype)
    return js.Ragged(values, offsets_of([len(seq) for seq in seqs]))


def random_batch(lengths, row=(), capacity=None, tail=np.nan, seed=0):
    offsets = offsets_of(lengths)
    values = normal(offsets[-1] + 3 if capacity is None else capacity, *row, seed=seed)
    values[offsets[-1] :] = tail
    return js.Ragged(values, offsets)


def rows(result):
    """One NumPy array for each sequence of a batch, or for each row of a dense result."""
    if not isinstance(result, js.Ragged):
        return list(np.asarray(result))
    inner = (
        rows(result.values) if isinstance(result.values, js.Ragged) else np.asarray(result.values)
    )
    return [inner[a:b] for a, b in itertools.pairwise(np.asarray(result.offsets))]


def lists(result):
    def plain(x):
        return [plain(item) for item in x] if isinstance(x, list) else x.tolist()

    return plain(rows(result))


def tail_of(r):
    count = len(r)
    for offsets in r.levels:
        count = np.asarray(offsets)[count]
    return np.asarray(r.flat_values)[count:]


def assert_close(got, expected, tolerance=1e-5):
    got, expected = np.asarray(got), np.asarray(expected)
    assert got.shape == expected.shape
    if got.dtype.kind in "biu":
        np.testing.assert_array_equal(got, expected)
    else:
        got, expected = got.astype(np.float64), expected.astype(np.float64)
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


def assert_rows(result, expected, tolerance=1e-5):
    """Compares each sequence, and checks that a ragged result is valid and has a zero tail."""
    for got, wanted in zip(rows(result), expected, strict=True):
        assert_close(got, wanted, tolerance)
    if isinstance(result, js.Ragged):
        assert result.offsets.dtype == np.int32
        assert np.asarray(result.offsets)[-1] <= result.capacity
        assert not tail_of(result).any()


def assert_trees_close(got, expected, tolerance=1e-5):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert_close(a, b, tolerance)


def values_of(result):
    return result.flat_values if isinstance(result, js.Ragged) else result


def total(result):
    return jnp.sum(values_of(result))


def gradient(fn, r):
    """The gradient of the summed `fn(r)` in the values of `r`."""
    return jax.jit(jax.grad(lambda v, r: total(fn(r.with_flat_values(v)))))(r.flat_values, r)


def stack(batches):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *batches)


def two_devices():
    return jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))


def missing(dtype):
    """What `jnp` reads out of range."""
    return np.asarray(jnp.zeros(1, dtype).at[1].get(mode="fill"))


@contextlib.contextmanager
def count_compilations():
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
