"""All workloads, and a process that times them on one core."""

import contextlib
import os
from multiprocessing import get_context

from benchmarks import measure

# These register their workloads, in the order in which they run.
from benchmarks import pooling, ordering, movement, recurrent  # noqa: F401  # isort: skip
from benchmarks import convolution, graphs, tables, alignment  # noqa: F401  # isort: skip
from benchmarks import attention, linear_attention, pairs  # noqa: F401  # isort: skip
from benchmarks import model, generation, steps, unpadded  # noqa: F401  # isort: skip
from benchmarks.workload import BENCHMARKS


def _time_jaxseq(index, runs):
    case = BENCHMARKS[index].build()
    call = case.whole or measure.compiled(case.jaxseq, *case.args, donated=case.donated)[0]
    return measure.race({"jaxseq": call}, runs)["jaxseq"]


@contextlib.contextmanager
def one_core():
    """XLA sizes its thread pool once, by the cores that a process may use. Linux only."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        pool = get_context("spawn").Pool(1)
    finally:
        os.sched_setaffinity(0, cores)
    with pool:
        yield pool


def run(pattern, rates, runs, pool):
    """Yields the result of each workload that matches. `pool` is from `one_core`, or None."""
    for index, workload in enumerate(BENCHMARKS):
        if pattern.search(f"{workload.family} {workload.name} {workload.lengths or 'dense'}"):
            alone = pool and pool.apply(_time_jaxseq, (index, runs))
            result = measure.run_workload(workload, rates, runs)
            yield result | {"speed_up": alone and alone / result["ms"]["jaxseq"]}
