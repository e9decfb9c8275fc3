"""Runs the benchmarks, and writes results.json, results.md and chart.png."""

import argparse
import contextlib
import json
import os
import platform
import re
from pathlib import Path

import jax
import numpy as np
import torch

from benchmarks import eager, measure, report, suite, usability, variants
from benchmarks.workload import DEVICE


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "filter", nargs="?", default="", help="a regular expression for 'family name lengths'"
    )
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="where to write")
    parser.add_argument("--runs", type=int, default=5, help="of which the median counts")
    parser.add_argument("--one-core", action="store_true", help="also give the speed-up over one")
    parser.add_argument("--compare", type=Path, metavar="JSON", help="an earlier results.json")
    options = parser.parse_args()
    saved = options.compare and json.loads(options.compare.read_bytes())["workloads"]
    pattern = re.compile(options.filter, re.IGNORECASE)

    rates = measure.machine_rates()
    setup = (
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} {platform.machine()} cores; Python "
        f"{platform.python_version()}, jax {jax.__version__}, torch {torch.__version__}, NumPy "
        f"{np.__version__}; {rates[0] / 1e9:.0f} GB/s read, {rates[1] / 1e9:.0f} GFLOP/s."
    )
    lines, results = [], {"setup": setup, "workloads": []}

    def emit(text):
        lines.append(text)
        print(text, flush=True)

    emit(f"{setup}\n\n{report.HEADER}")
    with suite.one_core() if options.one_core else contextlib.nullcontext() as pool:
        for result in suite.run(pattern, rates, options.runs, pool):
            results["workloads"].append(result)
            emit(report.row(result))
        worth = variants.measure_all(pattern, options.runs) if DEVICE == "cpu" else {}
        alone = pool.apply(variants.measure_all, (pattern, options.runs)) if pool and worth else {}
    if results["workloads"]:
        emit(f"\n{report.summary(results['workloads'])}")
    if options.compare:
        emit(f"\n{report.comparison(results['workloads'], saved)}")
    if worth:
        results["variants"] = {"all cores": worth, "one core": alone}
        emit(f"\n{report.variants_table(worth, alone)}")
    if ops := list(usability.run_ops(pattern)):
        results["usability"] = ops
        emit(f"\n{report.usability_table(ops)}")
    if pattern.search("eager"):
        results["eager"] = eager.measure(options.runs)
        times = (
            f"{x:.3g} s on {name} (must: {eager.MUSTS[name]})"
            for name, x in results["eager"].items()
        )
        emit(f"\n{len(eager.ONE_LINERS)} eager one-liners take {', and '.join(times)}.")
    if pattern.search("batches"):
        results["batches"] = usability.batcher_rates()
        rates = "; ".join(f"{rate:,.0f} as {name}" for name, rate in results["batches"].items())
        emit(f"\n`batches`, examples a second: {rates}.")
    if len(results) == 2 and not results["workloads"]:
        parser.error(f"no benchmark matches {options.filter!r}")

    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    (options.out / "results.md").write_text("\n".join(lines) + "\n")
    if results["workloads"]:
        report.chart(results["workloads"], options.out / "chart.png")


if __name__ == "__main__":
    main()
