"""Timing, and the check that all contenders agree."""

import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.workload import DEVICE


def finish(result):
    if isinstance(result, torch.Tensor) and DEVICE == "cuda":
        torch.cuda.synchronize()
    return jax.block_until_ready(result)


def best_ms(call, repeats=9, budget=0.4):
    """The fastest of `repeats` calls, or of as many as fit the budget in seconds."""
    time.sleep(0.1)  # The previous library's threads spin for a while.
    times = []
    while len(times) < repeats and (len(times) < 2 or sum(times) < budget):
        start = time.perf_counter()
        finish(call())
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


def race(calls, runs=5, repeats=9):
    """The median of each call's `best_ms` over runs in turns, so that noise hits them alike.

    One that takes over 200 ms and five times as long as the fastest has lost, and runs only once.
    """
    times = {name: [best_ms(call, repeats)] for name, call in calls.items()}
    limit = max(200, 5 * min(times.values())[0])
    for _ in range(runs - 1):
        for name in (name for name in calls if times[name][0] < limit):
            times[name].append(best_ms(calls[name], repeats))
    return {name: statistics.median(found) for name, found in times.items()}


def compiled(fn, *args, donated=()):
    """Returns a call of the compiled `fn`, the seconds to trace and compile, and scratch MB."""
    start = time.perf_counter()
    executable = jax.jit(fn, donate_argnums=donated).lower(*args).compile()
    seconds = round(time.perf_counter() - start, 3)
    scratch = executable.memory_analysis().temp_size_in_bytes / 1e6
    return lambda: executable(*args), seconds, scratch


def compiled_cold(fn, *args, donated=()):
    """`compiled`, as the faster of two compilations from empty caches."""
    results = []
    for _ in range(2):
        jax.clear_caches()
        results.append(compiled(fn, *args, donated=donated))
    return min(results, key=lambda result: result[1])


def first_array(result):
    x = jax.tree.leaves(result)[0]
    return np.asarray(x.detach().double().cpu() if isinstance(x, torch.Tensor) else x, np.float64)


def check_agreement(calls, tolerance, shared_rows):
    """Calls each once, so that those which train stay in step."""
    expected = first_array(calls["jaxseq"]())[shared_rows[0]]
    scale = np.abs(expected[np.isfinite(expected)]).max()
    for name, call in calls.items():
        if name == "jaxseq":
            continue
        got = first_array(call())[shared_rows[1]]
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale, err_msg=name)


def machine_rates():
    """Bytes read and matrix-product FLOPs per second, from which the floors follow."""
    x, square = jnp.ones((2**14, 16, 128)), jnp.ones((2048, 2048))
    read = compiled(lambda x: sum(x[:, j] for j in range(16)), x)[0]
    product = compiled(lambda a: a @ a, square)[0]
    return 1e3 * x.nbytes / best_ms(read), 1e3 * 2 * 2048**3 / best_ms(product)


def run_workload(workload, rates, runs):
    case = workload.build()
    ours, seconds, scratch = compiled_cold(case.jaxseq, *case.args, donated=case.donated)
    calls, plain_seconds = {"jaxseq": case.whole or ours, **case.peers}, None
    if case.obvious:
        calls["obvious"], plain_seconds, _ = compiled_cold(case.obvious, *case.args)
    if case.whole_obvious:
        calls["obvious"] = case.whole_obvious
    if case.bucketed:
        calls["bucketed"] = case.bucketed
    if case.plain_programs:
        each = (compiled_cold(*plain, donated=case.donated)[1] for plain in case.plain_programs)
        plain_seconds = round(sum(each), 3)
    check_agreement(calls, case.tolerance, case.shared_rows)
    times = race(calls, runs)
    return {
        "name": workload.name,
        "lengths": workload.lengths,
        "ms": {name: round(ms, 4) for name, ms in times.items()},
        "peer": min(case.peers, key=times.get),
        "must": workload.must,
        "floor_ms": round(1e3 * max(case.bytes / rates[0], case.flops / rates[1]), 3),
        "compile_s": seconds,
        "plain_compile_s": plain_seconds,
        "scratch_mb": round(scratch, 2),
    }
