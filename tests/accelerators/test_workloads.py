"""Holds the bytes and the waits of the main workloads, and reports their estimated times."""

import jax
import numpy as np
import pytest

import jaxseq as js
from jaxseq._base.tracing import loops
from tests.accelerators import cost
from tests.accelerators.gradients import with_gradient
from tests.records.shapes import array, ints
from workloads import WORKLOADS

# The most megabytes and waits: forward and, if there is a second pair, with the gradient.
LIMITS = {
    "attention, causal documents": [(58_000, 101), (136_000, 298)],
    "attention, decoding equal lengths": [(1830, 5)],
    "attention, decoding": [(2280, 6)],
    "attention, decoding one request": [(910, 3)],
    "attention, sentences": [(1250, 14), (3290, 28)],
    "attention, one long among tiny": [(7300, 171)],
    "attention, decoding through pages": [(1830, 5)],
    "linear_attention": [(10_300, 0), (31_100, 0)],
    "linear_attention, delta rule": [(22_700, 0), (57_400, 0)],
    "matmul": [(3530, 7), (13_300, 31)],
    "softmax": [(75, 0)],
    "top_k, ragged": [(71, 0)],
    "sum": [(210, 0)],
    "embedding_bag": [(71, 0)],
    "gru, wide": [(3300, 65), (10_900, 130)],
}
CASES = [(name, i) for name, w in WORKLOADS.items() if w.h100 for i in range(len(LIMITS[name]))]


def log_normal(r):
    """Unless it has offsets, gives a batch lengths with a sigma of 0.8 that fill 95% of it."""
    if not isinstance(r, js.Ragged) or isinstance(r.offsets, np.ndarray):
        return r
    lengths = np.random.default_rng(0).lognormal(0, 0.8, len(r))
    lengths = np.round(lengths * 0.95 * r.capacity / lengths.sum())
    return js.Ragged.unchecked(r.values, np.append(0, lengths.cumsum()).astype(np.int32))


def needed_flops(name, gradient, a, b=None, *_):
    """Of the products that the result needs."""
    if name.endswith("pages"):
        return 4 * np.prod(a.values.shape[1:]) * np.prod(b.shape[:2])
    if name.startswith("linear_attention"):  # A write and a read, and one more for the delta rule.
        products = (3 if "delta" in name else 2) * (3 if gradient else 1)
        return 2 * products * np.prod(a.values.shape[1:]) * a.values.shape[2] * int(a.offsets[-1])
    if name.startswith("attention"):
        pairs = np.diff(a.offsets).astype(float) @ np.diff(b.offsets) / (1 + ("causal" in name))
        return (14 if gradient else 4) * np.prod(a.values.shape[1:]) * pairs
    if name.startswith("matmul"):
        return (6 if gradient else 2) * np.prod(b.shape[1:]) * a.offsets[-1]
    if name.startswith("gru"):
        weights = a.input_kernel.size + a.recurrent_kernel.size
        return (6 if gradient else 2) * weights * int(b.offsets[-1])
    return 0


@pytest.mark.parametrize(("name", "gradient"), CASES)
def test_a_workload(name, gradient, record_property):
    workload, (megabytes, waits) = WORKLOADS[name], LIMITS[name][gradient]
    args = tuple(map(log_normal, workload.args(*workload.h100)))
    flops = needed_flops(name, gradient, *args)
    fn, args = with_gradient(workload.fn, args) if gradient else (workload.fn, args)
    found = cost.estimate(fn, *args)
    operands = jax.tree.leaves((args, jax.eval_shape(fn, *args)))
    size = sum(x.size * x.dtype.itemsize for x in operands)
    floor = cost.roofline(size, flops, min(x.dtype.itemsize for x in operands))
    cells = [f"{x.bytes / 1e6:,.0f}" for x in (found, floor)]
    cells += [f"{x.flops / 1e9:,.1f}" if x.flops else "" for x in (found, floor)]
    cells += [f"{found.waits:.0f}", *(f"{1e3 * x.seconds:.3g}" for x in (found, floor))]
    title = name + ", with gradient" * gradient
    record_property("row", (CASES.index((name, gradient)), title, *cells))

    assert found.bytes <= 1e6 * megabytes
    assert round(found.waits) <= waits
    assert found.flops >= flops * 0.99  # Or the estimate has missed a product.


def test_a_product_costs_its_operands_and_flops():
    found = cost.estimate(lambda a, b: a @ b, array(4096, 8192), array(8192, 2048))
    assert found.flops == 2 * 4096 * 8192 * 2048
    assert found.bytes == 4 * (4096 * 8192 + 8192 * 2048 + 4096 * 2048)
    assert found.seconds == pytest.approx(found.flops / cost.FLOPS[4])


def test_a_gather_costs_the_rows_that_it_reads():
    found = cost.estimate(lambda x, index: x[index], array(10**6, 256), ints(1000))
    assert found.bytes == pytest.approx(2 * 1000 * 256 * 4, rel=0.01)


def test_nested_loops_cost_their_real_trips():
    def triangle(x, n):
        return loops.fori_loop(n, lambda i, x: loops.fori_loop(i, lambda _, x: x * x, x), x)

    found = cost.estimate(triangle, array(2**20), np.array(10, np.int32))
    assert found.waits == 45 + 2 * 10 + 1
    assert found.bytes == pytest.approx(45 * 2 * 4 * 2**20, rel=0.05)
