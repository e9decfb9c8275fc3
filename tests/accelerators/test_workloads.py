"""Holds the bytes and the waits of the main workloads, and reports their estimated times."""

import jax
import numpy as np
import pytest

from jaxseq._base.tracing import loops
from tests.accelerators import cost
from tests.accelerators.workloads import WORKLOADS
from tests.records.shapes import array, ints


@pytest.mark.parametrize("workload", WORKLOADS, ids=repr)
def test_a_workload(workload, record_property):
    found = cost.estimate(workload.fn, *workload.args)
    operands = jax.tree.leaves((workload.args, jax.eval_shape(workload.fn, *workload.args)))
    size = sum(x.size * x.dtype.itemsize for x in operands)
    floor = cost.roofline(size, workload.flops, min(x.dtype.itemsize for x in operands))
    cells = [f"{x.bytes / 1e6:,.0f}" for x in (found, floor)]
    cells += [f"{x.flops / 1e9:,.1f}" if x.flops else "" for x in (found, floor)]
    cells += [f"{found.waits:.0f}", *(f"{1e3 * x.seconds:.3g}" for x in (found, floor))]
    record_property("row", (WORKLOADS.index(workload), workload.name, *cells))

    assert found.bytes <= 1e6 * workload.megabytes
    assert round(found.waits) <= workload.waits
    assert found.flops >= workload.flops * 0.99  # Or the estimate has missed a product.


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
