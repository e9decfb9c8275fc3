"""Which implementation of a kernel runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxseq._base.tracing import loops, platform
from jaxseq._base.tracing.linear import linear
from tests.support import assert_close

on_cpu = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="It looks for the CPU's variant."
)
MARKS = {"default": 101, "serial": 102, "cpu": 103, "gpu": 104, "tpu": 105}


def marking(name):
    return lambda x: x + MARKS[name]


def kernel_with(*names, decorator=platform.kernel):
    return decorator(**{name: marking(name) for name in names})(marking("default"))


def chosen_by(kernel, x=None):
    (mark,) = set(np.ravel(jax.jit(kernel)(np.zeros(4, np.int32) if x is None else x)).tolist())
    return {mark: name for name, mark in MARKS.items()}[mark]


@pytest.mark.parametrize("decorator", [platform.kernel, platform.traced_kernel])
def test_a_forced_platform_gets_its_variant_or_the_default(decorator):
    kernel = jax.jit(kernel_with("cpu", "gpu", decorator=decorator))  # One cache for all.
    for name, expected in [("cpu", "cpu"), ("gpu", "gpu"), ("tpu", "default"), ("cpu", "cpu")]:
        with platform.force(name):
            assert chosen_by(kernel) == expected


@pytest.mark.parametrize("decorator", [platform.kernel, platform.traced_kernel])
@pytest.mark.parametrize(
    ("target", "expected"), [("cpu", "cpu"), ("cuda", "gpu"), ("rocm", "gpu"), ("tpu", "tpu")]
)
def test_each_platform_is_handed_its_own_variant_alone(target, expected, decorator):
    kernel = jax.jit(kernel_with("cpu", "gpu", "tpu", decorator=decorator))
    text = kernel.trace(np.zeros(4, np.int32)).lower(lowering_platforms=(target,)).as_text()
    assert [name for name, mark in MARKS.items() if f"<{mark}>" in text] == [expected]


@on_cpu
def test_the_serial_variant_runs_only_where_no_array_is_split():
    kernel, x = kernel_with("serial", "cpu"), np.zeros(4, np.int32)
    assert chosen_by(kernel) == chosen_by(jax.vmap(kernel)) == "serial"
    for axis_type in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2,), ("d",), (axis_type,))
        split = jax.device_put(x, NamedSharding(mesh, P("d")))
        assert chosen_by(kernel, split) == "cpu"
        manual = jax.shard_map(kernel, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
        assert chosen_by(manual, split) == "serial"


def test_a_variant_can_be_limited_to_some_shapes():
    short = platform.only_if(lambda x: len(x) < 3)(marking("gpu"))
    kernel = platform.kernel(gpu=short)(marking("default"))
    with platform.force("gpu"):
        assert [chosen_by(kernel, np.zeros(n, np.int32)) for n in (2, 3)] == ["gpu", "default"]


def test_an_unknown_platform_is_refused():
    with pytest.raises(ValueError, match="one of"), platform.force("cuda"):
        pass


def test_rules_and_loops_get_their_shard_map_types_by_themselves():
    def scale(x, times):
        return loops.fori_loop(times[0], lambda _, total: total + x, jnp.zeros(x.shape))

    def local(x, times):
        return linear(scale, scale, x, times)

    mesh = jax.make_mesh((2,), ("d",), (AxisType.Auto,))
    sharded = jax.shard_map(local, mesh=mesh, in_specs=(P(), P("d")), out_specs=P("d"))
    grad = jax.jit(jax.grad(lambda x: sharded(x, jnp.array([2, 5])).sum()))(jnp.ones(1))
    assert_close(grad, [7.0])
